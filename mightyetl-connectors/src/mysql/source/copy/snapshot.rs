//! Puts several connections on one snapshot, and ties it to a place in the log.
//!
//! A snapshot cannot be shared, so each reader takes its own, and they are alike if nothing was committed in between.
//! Where the server can show that, no lock is taken. Otherwise one is held for the few round trips that it takes, and
//! each kind can do harm. A flush that meets a long query keeps everyone off that query's table until it ends, even
//! after the flush has given up. A LOCK TABLES that holds one table and waits for another deadlocks with a writer of
//! both, and the server ends the writer's transaction. So the ways are tried in the order of their harm.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use mightyetl_core::{Context, Error, Phase, Result, TableName};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::time::sleep;

use crate::mysql::catalog::Definition;
use crate::mysql::error::Doing;
use crate::mysql::source::place::Place;
use crate::mysql::source::session::{DENIED, LEASE, Session, hold, is_one_of};
use crate::mysql::sql;

/// The shortest wait that the servers know. Writers queue behind a lock that is waited for.
const IMPATIENT: &str = "SET lock_wait_timeout = 1";
const TIMED_OUT: [u16; 2] = [1205, 1213];
/// Between two attempts, for those writers to get their work done.
const REST: Duration = Duration::from_secs(1);
/// How often to look for a moment without a commit, with all readers and with one.
const TRIES: usize = 20;
const TRIES_ALONE: usize = 200;
/// Below this a table is read by one reader.
const BYTES_PER_READER: u64 = 4 << 20;

pub(super) struct Snapshot {
    /// Each also keeps DDL off the tables: TRUNCATE and ALTER TABLE ignore snapshots.
    pub(super) readers: Vec<Conn>,
    /// Of those tables that exist.
    pub(super) definitions: Vec<Definition>,
    /// `None` in `mode: copy`, and for a partner.
    pub(super) place: Option<Place>,
    /// It holds no transaction from this number on.
    pub(super) at: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Unlocked,
    OneReader,
    LockTables,
    Flush,
}

enum Locked {
    By(Conn),
    Busy,
    Denied,
}

/// What the readers' snapshots were found to be.
enum Taken {
    Alike(Option<Place>),
    Unsure,
    /// Without a lock, this server cannot say.
    Unknowable,
}

pub(super) async fn take(session: &Session, names: &[TableName], jobs: usize, pipeline: &Context) -> Result<Snapshot> {
    loop {
        let (mut pin, definitions) = session.pin(names).await?;
        let names: Vec<_> = definitions.iter().map(|definition| definition.name.clone()).collect();
        let useful: u64 = definitions.iter().map(|definition| definition.size.bytes / BYTES_PER_READER + 1).sum();
        let mut readers = connect(session, jobs.min(useful as usize).max(1)).await?;
        let (taken, past) = match pipeline.is_partner() {
            true => (Taken::Alike(None), overlap(session, &mut readers).await?),
            false => (align(session, &names, &mut readers).await?, 1),
        };
        if let Taken::Alike(_) = taken {
            try_join_all(readers.iter_mut().map(|reader| hold(reader, &names))).await?;
        }
        pin.query_drop("COMMIT").await.doing("ending a transaction")?;
        if let Taken::Alike(place) = taken {
            let place = with_gtids(session, place).await?;
            return Ok(Snapshot { readers, definitions, at: place.as_ref().map_or(past, Place::number), place });
        }
        drop(readers);
        tracing::info!(pipeline = pipeline.name(), "the snapshot waits for a moment without an open write");
        pipeline.report(|status| status.phase = Phase::Waiting);
        sleep(REST).await;
    }
}

async fn connect(session: &Session, count: usize) -> Result<Vec<Conn>> {
    let connect = async || {
        let mut conn = session.another().await?;
        // A reader that queued behind an ALTER TABLE, itself waiting for us, would wait for ever. Whatever a key
        // holds must be good in a condition.
        let setup = format!(
            "{IMPATIENT}, character_set_results = binary, sql_mode = CONCAT(@@sql_mode, ',ALLOW_INVALID_DATES');
            SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        );
        conn.query_drop(setup).await.doing("setting up a reader")?;
        Ok(conn)
    };
    let mut readers = join_all((0..count).map(|_| connect())).await;
    // The user may have a limit on its connections, and fewer readers only take longer.
    if readers.iter().any(Result::is_ok) {
        readers.retain(Result::is_ok);
    }
    readers.into_iter().collect()
}

/// Starts the readers' snapshots. It may leave fewer readers.
async fn align(session: &Session, names: &[TableName], readers: &mut Vec<Conn>) -> Result<Taken> {
    use Way::{Flush, LockTables, OneReader, Unlocked};
    let ways: &[Way] = match (session.server.is_mariadb(), names.len()) {
        // Its LOCK TABLES need not wait, and one reader is always right.
        (true, _) => &[Unlocked, LockTables, OneReader],
        (false, 0..=1) => &[Unlocked, LockTables, Flush, OneReader],
        (false, _) => &[Unlocked, Flush, OneReader, LockTables],
    };
    let mut denials = 0;
    for &way in ways {
        let locked = match way {
            Unlocked | OneReader => {
                let (count, tries) = if way == OneReader { (1, TRIES_ALONE) } else { (readers.len(), TRIES) };
                for _ in 0..tries {
                    match begin(session, &mut readers[..count], false).await? {
                        Taken::Unsure => {}
                        Taken::Unknowable => break,
                        alike => {
                            readers.truncate(count);
                            return Ok(alike);
                        }
                    }
                }
                continue;
            }
            LockTables | Flush => lock(session, names, way).await?,
        };
        match locked {
            Locked::By(mut holder) => {
                let taken = begin(session, readers, true).await;
                // If this fails, the lock may have ended early with its connection.
                holder.query_drop("UNLOCK TABLES").await.doing("unlocking the tables")?;
                return taken;
            }
            Locked::Busy => {}
            Locked::Denied => denials += 1,
        }
    }
    if denials == 2 && !session.gtids { Err(cannot_lock(session)) } else { Ok(Taken::Unsure) }
}

/// A partner's rows overlap the stream anyway, so it needs only a place that is past its snapshots.
async fn overlap(session: &Session, readers: &mut [Conn]) -> Result<u64> {
    start(readers).await?;
    if !session.config.follows() {
        return Ok(1);
    }
    // Each of these may be visible before it counts as executed.
    let owned = if session.gtids && !session.server.is_mariadb() {
        global(session, "gtid_owned").await?
    } else {
        String::new()
    };
    Ok(Place::end(session).await?.number() + owned.matches('#').count() as u64)
}

pub(in crate::mysql::source) fn cannot_lock(session: &Session) -> Error {
    let database = sql::ident(session.settings.database());
    Error::fatal("without GTIDs a copy takes a short lock, and the user may take none").with_remedy(format!(
        "set gtid_mode = ON, or GRANT RELOAD, PROCESS ON *.* or LOCK TABLES ON {database}.* to the user"
    ))
}

async fn lock(session: &Session, names: &[TableName], way: Way) -> Result<Locked> {
    const LONG_QUERIES: &str = "SELECT 1 FROM information_schema.PROCESSLIST
        WHERE COMMAND IN ('Query', 'Execute') AND TIME > 1 AND STATE <> 'User lock'";
    let mut conn = match session.another().await {
        // It may be one connection too many.
        Err(error) if error.is_transient() => return Ok(Locked::Busy),
        conn => conn?,
    };
    // Should this process freeze, the server ends the lock.
    conn.query_drop(format!("{IMPATIENT}, wait_timeout = {}", LEASE.as_secs())).await.doing("locking the tables")?;
    let tables = names.iter().map(|name| format!("{} READ", sql::table(name))).collect::<Vec<_>>().join(", ");
    let (statement, tries) = match way {
        Way::Flush if conn.query_first::<u8, _>(LONG_QUERIES).await.doing("looking for long queries")?.is_some() => {
            return Ok(Locked::Busy);
        }
        Way::Flush => ("FLUSH TABLES WITH READ LOCK".to_owned(), 1),
        _ if names.is_empty() => ("DO 0".to_owned(), 1),
        _ if session.server.is_mariadb() => (format!("LOCK TABLES {tables} NOWAIT"), TRIES_ALONE),
        _ => (format!("LOCK TABLES {tables}"), 1),
    };
    for _ in 0..tries {
        match conn.query_drop(&statement).await {
            Err(error) if is_one_of(&error, &DENIED) => return Ok(Locked::Denied),
            Err(error) if is_one_of(&error, &TIMED_OUT) => {}
            locked => return locked.doing("locking the tables").map(|()| Locked::By(conn)),
        }
    }
    Ok(Locked::Busy)
}

async fn start(readers: &mut [Conn]) -> Result<()> {
    let start = readers.iter_mut().map(|reader| reader.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT"));
    try_join_all(start).await.doing("taking the snapshot").map(drop)
}

async fn begin(session: &Session, readers: &mut [Conn], locked: bool) -> Result<Taken> {
    let (follows, mariadb) = (session.config.follows(), session.server.is_mariadb());
    let sure = locked || readers.len() == 1 && !follows;
    if !sure && (!session.gtids || session.variable("log_bin") != "ON") {
        return Ok(Taken::Unknowable);
    }
    let before = if sure || mariadb { None } else { settled_gtids(session).await? };
    start(readers).await?;
    if sure && !follows {
        return Ok(Taken::Alike(None));
    }

    if mariadb {
        let first = snapshot_place(&mut readers[0]).await?;
        for reader in readers[1..].iter_mut().filter(|_| !locked) {
            if first.0.is_empty() || snapshot_place(reader).await? != first {
                return Ok(Taken::Unsure);
            }
        }
        return Ok(Taken::Alike(follows.then(|| Place::in_file(session, &first.0, first.1))));
    }
    let place = if follows { Some(Place::end(session).await?) } else { None };
    let unmoved = locked || before.is_some() && before == settled_gtids(session).await?;
    Ok(if unmoved { Taken::Alike(place) } else { Taken::Unsure })
}

/// MySQL's GTIDs, unless a transaction is between getting one and having it counted, and so may or may not be visible.
async fn settled_gtids(session: &Session) -> Result<Option<String>> {
    match global(session, "gtid_owned").await?.is_empty() {
        true => global(session, "gtid_executed").await.map(Some),
        false => Ok(None),
    }
}

async fn global(session: &Session, name: &str) -> Result<String> {
    Ok(session.query::<String>(&format!("SELECT @@GLOBAL.{name}")).await.doing("reading the GTIDs")?.concat())
}

/// The file and offset that MariaDB gives a snapshot.
async fn snapshot_place(reader: &mut Conn) -> Result<(String, u64)> {
    let mut earlier = None;
    loop {
        let status = reader.query::<(String, String), _>("SHOW SESSION STATUS LIKE 'Binlog\\_snapshot\\_%'").await;
        let mut status = status.doing("asking for the snapshot's place")?;
        status.sort();
        let [(_, file), (_, offset)] = &status[..] else { return Ok((String::new(), 0)) };
        let place = (file.clone(), offset.parse().unwrap_or(0));
        // Twice, so that another session's SHOW STATUS at that instant cannot pass for ours.
        if earlier.replace(place.clone()).as_ref() == Some(&place) {
            return Ok(place);
        }
    }
}

/// MariaDB reads through the file to find the GTIDs of an offset, so that waits until no lock is held.
async fn with_gtids(session: &Session, mut place: Option<Place>) -> Result<Option<Place>> {
    if let Some(place) = place.as_mut().filter(|_| session.server.is_mariadb()) {
        let query = format!("SELECT BINLOG_GTID_POS({}, {})", sql::literal(&place.file), place.offset);
        let gtids =
            session.query::<Option<String>>(&query).await.doing("finding the snapshot's GTIDs")?.pop().flatten();
        let gtids = gtids.ok_or_else(|| Error::transient(format!("the server knows no GTIDs for {place}")))?;
        place.gtids = Some(gtids.parse()?);
    }
    Ok(place)
}
