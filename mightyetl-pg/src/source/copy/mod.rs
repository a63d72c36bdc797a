//! Takes one snapshot, and copies the waiting tables under it.

mod table;

use futures_util::future::join_all;
use mightyetl_core::copy::{Copier, Moment};
use mightyetl_core::{Error, Feed, Phase, Result};
use serde::Deserialize;

use super::Mode;
use super::catalog::{self, Definition};
use super::ledger::Ledger;
use super::session::{Session, log_end, past_visible, select_one};
use super::slot::{self, Snapshot};
use crate::Connection;
use crate::error::from_sql;
use crate::replication::Scan;
use crate::sql::literal;

const LOCK_PATIENCE: &str = "1s";

/// The snapshot, as the transaction that first imported it offers it to the other readers.
#[derive(Deserialize)]
struct Exported {
    name: String,
    time_us: i64,
}

/// Copies every table that is pending or half copied, and returns once all of it is durable.
pub(super) async fn run(session: &Session, ledger: &mut Ledger, snapshot: Option<Snapshot>, out: &Feed) -> Result<()> {
    if !out.context().is_partner() {
        out.context().report(|status| status.phase = Phase::Copying);
    }
    let (first, exported, moment) = first_reader(session, snapshot, out).await?;
    let survey = catalog::survey(&first, session).await?;
    let mut copier = Copier::new(ledger, moment, session.config.mode, session.config.copy_jobs, out);
    let mut tables = Vec::new();
    for name in copier.waiting() {
        match survey.tables.get(&name) {
            Some(table) if table.published.is_some() || session.config.mode == Mode::Copy => {
                if table.oid != copier.entry(&name).footprint.oid {
                    copier.replaced(&name);
                }
                tables.push(table);
            }
            found => copier.leave(&name, found.is_none()),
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

    table::add_all(session, &first, &survey, &tables, &mut copier).await?;
    let locks = format!("SET LOCAL lock_timeout = '{LOCK_PATIENCE}'; {locks}");
    let mut readers = join_all((0..copier.readers()).map(|_| reader(session, &exported, &locks))).await;
    // The role may have a limit on its connections, and fewer readers only take longer.
    if readers.iter().any(Result::is_ok) {
        readers.retain(Result::is_ok);
    }
    let readers = readers.into_iter().collect::<Result<_>>()?;
    // Each of them now holds the snapshot and the locks.
    first.batch_execute("COMMIT").await.map_err(from_sql)?;
    drop(first);
    copier.run(readers).await
}

/// Returns the reader, the name by which others import its snapshot, and where that stands.
async fn first_reader(
    session: &Session,
    snapshot: Option<Snapshot>,
    out: &Feed,
) -> Result<(Connection, String, Moment)> {
    // Only a new slot ties a snapshot to a place in the log. This one is gone as soon as the snapshot is imported.
    let (mut exporter, is_partner) = (None, out.context().is_partner());
    let snapshot = match snapshot {
        None if session.config.mode != Mode::Copy && !is_partner => {
            let (replication, name) = (exporter.insert(slot::connect(session).await?), slot::temporary_name(session));
            Some(slot::create(session, replication, &name, true, out.context()).await?)
        }
        snapshot => snapshot,
    };
    let first = session.settings().connect().await?;
    let begun = first.batch_execute(&begin(snapshot.as_ref().map(|snapshot| &*snapshot.name))).await;
    begun.map_err(from_sql).map_err(snapshot_lost)?;
    let export = "SELECT pg_export_snapshot() AS name, (extract(epoch FROM now()) * 1e6)::int8 AS time_us";
    let Exported { name, time_us } = select_one(&first, export).await?;
    let at = match snapshot {
        Some(snapshot) => snapshot.lsn,
        None if is_partner => past_visible(&first).await?,
        None => log_end(&first).await?,
    };
    Ok((first, name, Moment { at, detail: None, time_us }))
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

fn changed(table: &Definition) -> Error {
    Error::transient("a table was altered or emptied while the snapshot was being taken").in_table(&table.name)
}
