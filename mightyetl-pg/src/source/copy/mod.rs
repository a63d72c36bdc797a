//! Copies tables under one snapshot, in parallel across and within them.
//!
//! A table is cut into ranges of its key, and that plan is durable before any row is sent. Each range is read in key
//! order into a lane of its own, whose position holds the last key, so a restart goes on from the very row. The first
//! snapshot is gone by then: the rest is read under a new one, and the stream, which still starts at the first, brings
//! all ranges to the same state. Rows without a key cannot be brought together so, and their table starts over.

mod crew;
mod plan;
mod progress;
mod range;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use mightyetl_core::{Batch, Error, Feed, Op, Phase, Result};
use serde::Deserialize;

use self::plan::TableCopy;
use super::catalog::{self, Definition};
use super::ledger::{Ledger, Stage, wipe_lane};
use super::session::{Session, log_end, select_one};
use super::shape::Shape;
use super::slot::{self, Snapshot};
use super::{Mode, shape};
use crate::Connection;
use crate::error::from_sql;
use crate::replication::Scan;
use crate::sql::literal;

const DEFAULT_JOBS: usize = 4;
const LOCK_PATIENCE: &str = "1s";

/// The snapshot, as the transaction that first imported it offers it to the other readers.
#[derive(Deserialize)]
struct Moment {
    name: String,
    time_us: i64,
    #[serde(skip)]
    lsn: u64,
}

/// Copies every table that is pending or half copied, and returns once all of it is durable.
pub(super) async fn run(session: &Session, ledger: &mut Ledger, snapshot: Option<Snapshot>, out: &Feed) -> Result<()> {
    out.context().report(|status| status.phase = Phase::Copying);
    let (first, moment) = first_reader(session, snapshot, out).await?;
    let survey = catalog::survey(&first, session).await?;
    let (mut tables, mut gone) = (Vec::new(), Vec::new());
    for (name, entry) in &mut ledger.tables {
        if matches!(entry.stage, Stage::Pending { .. } | Stage::Copying(_)) {
            match survey.tables.get(name) {
                Some(table) if table.published.is_some() || session.config.mode == Mode::Copy => {
                    // The table that the targets know by this name is gone, and this one's columns are not its columns.
                    gone.extend((table.oid != entry.footprint.oid).then(|| name.clone()));
                    tables.push(table);
                }
                found => {
                    entry.stage = Stage::Left;
                    gone.extend(found.is_none().then(|| name.clone()));
                }
            }
        }
    }

    // TRUNCATE and a rewriting ALTER TABLE ignore snapshots: until a table is locked, they can make it look empty.
    let locks: String = tables.iter().map(|table| format!("SELECT FROM {} LIMIT 0;", table.in_from())).collect();
    let locked = first.batch_execute(&locks).await;
    // From here on another connection that queued behind an ALTER TABLE, itself waiting for the first reader, would wait
    // for ever, and the table's users with it.
    let impatient = session.settings().clone().with_parameter("lock_timeout", LOCK_PATIENCE);
    let now = catalog::survey(&*impatient.connect().await?, session).await?;
    if let Some(table) = tables.iter().find(|table| now.tables.get(&table.name) != Some(**table)) {
        return Err(changed(table));
    }
    locked.map_err(from_sql)?;

    let jobs = session.config.copy_jobs.unwrap_or(DEFAULT_JOBS);
    let held = out.durable().borrow().clone();
    let copies = plan::make(session, &first, ledger, &survey, &tables, &moment, &held, jobs).await?;
    let ranges: Vec<_> = copies.iter().flat_map(|copy| copy.ranges(&held)).collect();
    let locks = format!("SET LOCAL lock_timeout = '{LOCK_PATIENCE}'; {locks}");
    let mut readers = join_all((0..jobs.min(ranges.len())).map(|_| reader(session, &moment.name, &locks))).await;
    // The role may have a limit on its connections, and fewer readers only take longer.
    if readers.iter().any(Result::is_ok) {
        readers.retain(Result::is_ok);
    }
    let readers = readers.into_iter().collect::<Result<_>>()?;
    // Each of them now holds the snapshot and the locks.
    first.batch_execute("COMMIT").await.map_err(from_sql)?;
    drop(first);

    shape::notify_dropped(gone, moment.lsn, out).await?;
    ledger.save(out, None).await?;
    shape::announce_all(&copies.iter().map(|copy| copy.shape.clone()).collect::<Vec<_>>(), moment.lsn, out).await?;
    wipe(&copies, &moment, out).await?;
    copies.iter().for_each(|copy| copy.progress.add(0, out.context()));

    crew::read(ranges, readers, session.config.copy_jobs.is_none(), out).await?;
    out.flush().await?;
    if session.config.mode == Mode::Copy {
        // With no stream to follow, the tables are as whole as they will be.
        let tables = tables.iter().map(|table| Ok(Shape::of(session, table)?.table)).collect::<Result<Vec<_>>>()?;
        shape::notify_ready(&tables, moment.lsn, out).await?;
    }
    Ok(())
}

async fn first_reader(session: &Session, snapshot: Option<Snapshot>, out: &Feed) -> Result<(Connection, Moment)> {
    // Only a new slot ties a snapshot to a place in the log. This one is gone as soon as the snapshot is imported.
    let mut exporter = None;
    let snapshot = match snapshot {
        None if session.config.mode != Mode::Copy => {
            let (replication, name) = (exporter.insert(slot::connect(session).await?), slot::temporary_name(session));
            Some(slot::create(session, replication, &name, true, out.context()).await?)
        }
        snapshot => snapshot,
    };
    let first = session.settings().connect().await?;
    let begun = first.batch_execute(&begin(snapshot.as_ref().map(|snapshot| &*snapshot.name))).await;
    begun.map_err(from_sql).map_err(snapshot_lost)?;
    let moment = "SELECT pg_export_snapshot() AS name, (extract(epoch FROM now()) * 1e6)::int8 AS time_us";
    let mut moment: Moment = select_one(&first, moment).await?;
    moment.lsn = match snapshot {
        Some(snapshot) => snapshot.lsn,
        None => log_end(&first).await?,
    };
    Ok((first, moment))
}

async fn reader(session: &Session, snapshot: &str, locks: &str) -> Result<Scan> {
    let mut reader = Scan::connect(session.settings()).await?;
    reader.execute(&begin(Some(snapshot))).await.map_err(snapshot_lost)?;
    reader.execute(locks).await?;
    Ok(reader)
}

fn begin(snapshot: Option<&str>) -> String {
    let import = snapshot.map_or(String::new(), |name| format!("SET TRANSACTION SNAPSHOT {};", literal(name)));
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {import}")
}

/// The import fails if the exporting connection has been cut.
fn snapshot_lost(error: Error) -> Error {
    Error::transient(format!("cannot take up the snapshot: {}", error.cause()))
}

/// Empties, in one change so that their foreign keys allow it, the tables that a round copies anew.
async fn wipe(copies: &[Arc<TableCopy>], moment: &Moment, out: &Feed) -> Result<()> {
    let mut rounds = BTreeMap::new();
    for copy in copies.iter().filter(|copy| copy.plan.wipe) {
        let batch = rounds.entry(copy.plan.round).or_insert_with(|| Batch::new(wipe_lane(copy.plan.round)));
        batch.begin(copy.transaction.clone());
        batch.start(Op::Truncate, &copy.shape.table, 1.into()).at(moment.lsn).finish()?;
    }
    for batch in rounds.into_values() {
        out.send(batch).await?;
    }
    Ok(())
}

fn changed(table: &Definition) -> Error {
    Error::transient("a table was altered or emptied while the snapshot was being taken").in_table(&table.name)
}
