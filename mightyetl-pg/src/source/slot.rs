//! The replication slot: making it, proving that it continues a checkpoint, and measuring what it retains.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use mightyetl_core::{Context, Error, LogStatus, Phase, Result};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::session::{LEASE, LOG_END, Session, fingerprint, select};
use crate::Lsn;
use crate::error::from_sql;
use crate::replication::Replication;
use crate::sql::{ident, literal};

#[derive(Debug, Deserialize)]
pub(super) struct Slot {
    plugin: Option<String>,
    database: Option<String>,
    /// Whether the server has discarded log or catalog rows that it needs.
    pub(super) lost: bool,
    /// It sends the transactions that commit from here on.
    pub(super) confirmed: Option<u64>,
    pub(super) active: bool,
    retained_from: Option<u64>,
    bytes_left: Option<i64>,
    log_end: u64,
}

pub(super) async fn find(session: &Session, name: &str) -> Result<Option<Slot>> {
    // Through JSON, a column that this version lacks is simply null.
    let query = format!(
        "SELECT plugin, database, active, confirmed_flush_lsn - '0/0' AS confirmed,
            restart_lsn - '0/0' AS retained_from, (j->>'safe_wal_size')::int8 AS bytes_left, {LOG_END} AS log_end,
            (j->>'wal_status' = 'lost' OR j->>'invalidation_reason' IS NOT NULL) IS TRUE AS lost
        FROM pg_replication_slots s, to_jsonb(s) j WHERE slot_name = {}",
        literal(name)
    );
    Ok(select(&session.sql, &query).await?.pop())
}

impl Slot {
    /// Why this slot belongs to something else, if it does.
    pub(super) fn unsuitable(&self, session: &Session) -> Option<Error> {
        let cause = match (&self.plugin, &self.database) {
            (_, Some(database)) if *database != session.server.database => format!("belongs to database {database}"),
            (Some(plugin), _) if plugin == "pgoutput" => return None,
            (Some(plugin), _) => format!("uses the plug-in {plugin}, and not pgoutput"),
            (None, _) => "is a physical slot".into(),
        };
        Some(Error::fatal(format!("slot {} {cause}", session.slot)).with_remedy("set `slot` to another name"))
    }
}

/// The error for changes that can no longer be read.
pub(super) fn gap(cause: impl std::fmt::Display) -> Error {
    Error::fatal(format!("{cause}, so changes since the checkpoint may be missing")).with_remedy(
        "start over with `mightyetl run FILE --again`, which copies the tables anew (in `mode: follow` it accepts the gap)",
    )
}

/// Returns where the slot stands, if it has every change from `least` on.
pub(super) fn continues(session: &Session, slot: Option<&Slot>, least: Option<u64>, furthest: u64) -> Result<u64> {
    let name = &session.slot;
    let Some(slot) = slot else {
        return Err(gap(format!(
            "slot {name} is gone: it was dropped, or this server is a restored backup or a standby that did not have it"
        )));
    };
    if slot.lost {
        return Err(gap(format!("the server has invalidated slot {name}, as it does past max_slot_wal_keep_size")));
    }
    let confirmed = slot.confirmed.ok_or_else(|| Error::transient(format!("slot {name} is still being created")))?;
    if let Some(least) = least.filter(|&least| confirmed > least) {
        return Err(gap(format!(
            "slot {name} is at {}, past the checkpoint at {}: it was re-created, or something else has read from it",
            Lsn(confirmed),
            Lsn(least)
        )));
    }
    if furthest > slot.log_end {
        return Err(gap(format!(
            "the server's log ends at {}, before the checkpoint at {}: it was restored or failed over",
            Lsn(slot.log_end),
            Lsn(furthest)
        )));
    }
    Ok(confirmed)
}

pub(super) async fn connect(session: &Session) -> Result<Replication> {
    let lease = LEASE.as_millis().to_string();
    Replication::connect(&session.settings().clone().with_parameter("wal_sender_timeout", &lease)).await
}

/// The server's timeline, if its history has the log up to `position` of the timeline `held`.
pub(super) async fn timeline(replication: &mut Replication, held: Option<(u32, u64)>) -> Result<u32> {
    let current = field(&replication.query("IDENTIFY_SYSTEM").await?, 1)?.parse().map_err(|_| unexpected())?;
    let Some((timeline, position)) = held.filter(|&(timeline, _)| timeline != current) else { return Ok(current) };
    let history =
        if current > timeline { replication.query(&format!("TIMELINE_HISTORY {current}")).await? } else { vec![] };
    let fork = field(&history, 1).unwrap_or_default().lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.parse() == Ok(timeline)).then(|| words.next()?.parse::<Lsn>().ok())?
    });
    match fork {
        Some(fork) if position <= fork.0 => Ok(current),
        Some(fork) => {
            Err(gap(format!("the server was promoted at {fork}, before the checkpoint at {}", Lsn(position))))
        }
        None => Err(gap(format!(
            "the server is on timeline {current}, which does not come from the checkpoint's {timeline}"
        ))),
    }
}

/// A view of the database that holds exactly the transactions that commit before `lsn`.
///
/// Other sessions can import it until its connection is next used.
#[derive(Clone)]
pub(super) struct Snapshot {
    pub(super) name: String,
    pub(super) lsn: u64,
}

pub(super) async fn create(
    session: &Session,
    replication: &mut Replication,
    name: &str,
    temporary: bool,
    pipeline: &Context,
) -> Result<Snapshot> {
    let kind = match (temporary, session.server.version) {
        (true, _) => "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
        (false, 17..) => "LOGICAL pgoutput (SNAPSHOT 'export', FAILOVER true)",
        (false, _) => "LOGICAL pgoutput EXPORT_SNAPSHOT",
    };
    let command = format!("CREATE_REPLICATION_SLOT {} {kind}", ident(name));
    let mut creating = std::pin::pin!(replication.query(&command));
    let created = match timeout(Duration::from_secs(1), &mut creating).await {
        Ok(created) => created,
        Err(_) => {
            tracing::info!(pipeline = pipeline.name(), "waiting for the source's open write transactions to end");
            let mut phase = Phase::Waiting;
            pipeline.report(|status| std::mem::swap(&mut status.phase, &mut phase));
            let created = creating.await;
            pipeline.report(|status| status.phase = phase);
            created
        }
    }?;
    let lsn = field(&created, 1)?.parse::<Lsn>().map_err(|_| unexpected())?;
    Ok(Snapshot { name: field(&created, 2)?.to_owned(), lsn: lsn.0 })
}

/// A name for a slot that lives only as long as its connection.
pub(super) fn temporary_name(session: &Session) -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let unique = fingerprint(&(SystemTime::now(), std::process::id(), MADE.fetch_add(1, Ordering::Relaxed)));
    format!("{:.40}_tmp_{unique:x}", session.slot)
}

pub(super) async fn drop_slot(session: &Session) -> Result<()> {
    let statement = format!("SELECT pg_drop_replication_slot({})", literal(&session.slot));
    session.sql.batch_execute(&statement).await.map_err(from_sql)
}

pub(super) async fn remove(session: &Session, made: bool) -> Result<Option<String>> {
    let name = &session.slot;
    if find(session, name).await?.is_none() {
        return Ok(None);
    }
    if !made {
        return Ok(Some(format!(
            "left slot {name}, which the pipeline did not make; it retains log until SELECT pg_drop_replication_slot('{name}')"
        )));
    }
    drop_slot(session).await?;
    Ok(Some(format!("removed slot {name}")))
}

/// Turns looks at a slot into figures with a rate.
#[derive(Default)]
pub(super) struct Gauge {
    /// Recent looks: when, and how much the slot could still take.
    looks: std::collections::VecDeque<(Instant, i64)>,
}

impl Gauge {
    /// The server frees a slot's log in steps, a quarter of a minute or more apart.
    const WINDOW: Duration = Duration::from_secs(60);

    pub(super) fn read(&mut self, slot: &Slot) -> LogStatus {
        let behind = |lsn: Option<u64>| lsn.map_or(0, |lsn| slot.log_end.saturating_sub(lsn));
        let mut status = LogStatus::default();
        (status.lag_bytes, status.retained_bytes) = (behind(slot.confirmed), behind(slot.retained_from));
        status.lag_seconds = (status.lag_bytes == 0).then_some(0.0);
        status.bytes_left = if slot.lost { Some(0) } else { slot.bytes_left.map(|left| left.max(0) as u64) };
        if let Some(left) = slot.bytes_left {
            self.looks.retain(|(at, _)| at.elapsed() < Self::WINDOW);
            if let Some(&(at, earlier)) = self.looks.front().filter(|(_, earlier)| *earlier > left) {
                status.seconds_left = Some(left.max(0) as f64 * at.elapsed().as_secs_f64() / (earlier - left) as f64);
            }
            self.looks.push_back((Instant::now(), left));
        }
        status
    }
}

pub(super) async fn measure(session: &Session) -> Result<Option<LogStatus>> {
    let mut gauge = Gauge::default();
    let mut look = async || Ok(find(session, &session.slot).await?.map(|slot| gauge.read(&slot)));
    match look().await? {
        // A rate takes two looks.
        Some(first) if first.bytes_left.is_some() => {
            sleep(Duration::from_secs(1)).await;
            look().await
        }
        first => Ok(first),
    }
}

fn field(rows: &[Vec<Option<String>>], index: usize) -> Result<&str> {
    rows.first().and_then(|row| row.get(index)?.as_deref()).ok_or_else(unexpected)
}

fn unexpected() -> Error {
    Error::fatal("the server's reply to a replication command has an unexpected form")
}
