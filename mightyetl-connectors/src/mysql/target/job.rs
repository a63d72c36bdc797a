//! Runs the statements that write rows. Any warning is an error, since it tells of a value that was changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use mightyetl_core::{Context, Error, Result, TableName};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Value};

use super::plan::Plan;
use crate::mysql::error::{Doing, classify, refusal};

/// Below any `max_allowed_packet` in use.
const PACKET_BYTES: usize = 128 << 10;

pub(super) enum Job {
    /// LOAD DATA LOCAL turns errors into warnings, and skips the rows whose keys are taken.
    Load { plan: Arc<Plan>, sql: String, data: Bytes, rows: u64 },
    /// One MariaDB statement with the parameters of many rows.
    Bulk { plan: Arc<Plan>, sql: String, rows: Vec<Vec<Value>> },
    /// Statements with semicolons between them.
    Script { sql: String, steps: Vec<Step> },
}

/// One statement of a script.
pub(super) struct Step {
    pub(super) plan: Arc<Plan>,
    pub(super) expect: Expect,
}

/// How many rows a statement should find.
pub(super) enum Expect {
    Any,
    /// Fewer are drift.
    Counted(u64),
    /// Fewer are an error.
    All(u64),
}

/// How many updates and deletes found no row, by table.
#[derive(Default)]
pub(super) struct Missing(BTreeMap<TableName, u64>);

impl Missing {
    pub(super) fn report(self, pipeline: &Context) {
        for (table, count) in self.0 {
            tracing::warn!(%table, "{count} updates or deletes found no row in the target");
            pipeline.report(|status| *status.rows_missing.entry(table.to_string()).or_default() += count);
        }
    }
}

/// After an error the transaction may hold some of the rows, and altered ones.
pub(super) async fn run(conn: &mut Conn, jobs: Vec<Job>) -> Result<Missing> {
    let mut missing = Missing::default();
    for job in jobs {
        match job {
            Job::Load { plan, sql, data, rows } => {
                load(conn, sql, data, rows).await.map_err(|error| error.in_table(&plan.table.name))?;
            }
            Job::Bulk { plan, sql, rows } => {
                bulk(conn, sql, rows).await.map_err(|error| error.in_table(&plan.table.name))?;
            }
            Job::Script { sql, steps } => script(conn, sql, &steps, &mut missing).await?,
        }
    }
    Ok(missing)
}

async fn load(conn: &mut Conn, sql: String, data: Bytes, rows: u64) -> Result<()> {
    let starts = (0..data.len()).step_by(PACKET_BYTES);
    let packets = starts.map(move |start| Ok(data.slice(start..data.len().min(start + PACKET_BYTES))));
    conn.set_infile_handler(async move { Ok(stream::iter(packets).boxed()) });
    conn.query_drop(sql).await.map_err(classify)?;
    took(conn, rows).await
}

async fn bulk(conn: &mut Conn, sql: String, rows: Vec<Vec<Value>>) -> Result<()> {
    let count = rows.len() as u64;
    conn.exec_batch(sql, rows).await.map_err(classify)?;
    took(conn, count).await
}

/// Fails unless the last statement has stored this many rows unchanged.
async fn took(conn: &mut Conn, rows: u64) -> Result<()> {
    match (conn.affected_rows(), conn.get_warnings()) {
        (loaded, 0) if loaded == rows => Ok(()),
        (loaded, 0) => Err(Error::record(format!("the server took {loaded} of {rows} rows"))),
        _ => Err(warning(conn).await?),
    }
}

async fn script(conn: &mut Conn, sql: String, steps: &[Step], missing: &mut Missing) -> Result<()> {
    let blame = |error: Error, step: &Step| error.in_table(&step.plan.table.name);
    let mut results = conn.query_iter(sql).await.map_err(|error| blame(classify(error), &steps[0]))?;
    let (mut warned, mut short) = (None, None);
    for (index, step) in steps.iter().enumerate() {
        if index > 0 {
            // The driver tells of a statement's error only on moving past it.
            results.next().await.map_err(|error| blame(classify(error), &steps[index - 1]))?;
        }
        // An update that changes nothing affects no row.
        let info = results.info();
        let matched = info.strip_prefix("Rows matched: ").and_then(|rest| rest.split(' ').next()?.parse().ok());
        let found = matched.unwrap_or(results.affected_rows());
        match step.expect {
            Expect::Counted(rows) if found < rows => {
                *missing.0.entry(step.plan.table.name.clone()).or_default() += rows - found;
            }
            Expect::All(rows) if found < rows => short = Some(step),
            _ => {}
        }
        warned = warned.or((results.warnings() > 0).then_some(step));
    }
    results.drop_result().await.map_err(|error| blame(classify(error), &steps[steps.len() - 1]))?;
    match (warned, short) {
        (Some(step), _) => Err(blame(warning(conn).await?, step)),
        (_, Some(step)) => Err(blame(Error::record("a row to update is missing"), step)),
        (None, None) => Ok(()),
    }
}

/// The server keeps only the warnings of its last statement.
async fn warning(conn: &mut Conn) -> Result<Error> {
    let first: Option<(String, u16, String)> =
        conn.query_first("SHOW WARNINGS LIMIT 1").await.doing("reading the server's warnings")?;
    Ok(match first {
        Some((_, code, message)) => refusal(code, &message),
        None => Error::record("the server would not store a value unchanged")
            .with_remedy("correct the row, convert it in a step, or change the target's table"),
    })
}
