//! What only a source is asked.

use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::proof::{Activity, Layout, Rows, Selection, Sink, SourceProof, SourceRows};
use mightyetl_core::{Catalog, Error, Offset, Result, Resume, Table, async_trait};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::{READING, Reader, session};
use crate::mysql::catalog::Definition;
use crate::mysql::error::Doing;
use crate::mysql::source::Origin;
use crate::mysql::value::places;

/// Small ranges are read at nearly the same moment at both ends, and are quick to read again.
const LEAST_RANGE_BYTES: u64 = 4 << 20;
const MOST_RANGES: u64 = 256;
const REPLICA_PATIENCE: Duration = Duration::from_secs(30);

pub(in crate::mysql) struct Original {
    origin: Origin,
    conn: Mutex<Conn>,
}

impl Original {
    pub(in crate::mysql) async fn new(origin: Origin) -> Result<Self> {
        let mut conn = origin.settings().connect().await?;
        let isolation = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
        conn.query_drop(isolation).await.doing("setting up the session")?;
        Ok(Self { origin, conn: session(conn).await? })
    }

    /// The sessions that are committing, each with the seconds that it has been at it.
    async fn committing(&self) -> Result<Vec<(u64, i64)>> {
        let query = "SELECT ID, TIME FROM information_schema.PROCESSLIST
            WHERE COMMAND NOT LIKE 'Binlog%' AND COMMAND <> 'Daemon' AND (LOWER(STATE) LIKE '%semi-sync ack%'
                OR LOWER(STATE) IN ('commit', 'commit implicit', 'waiting for handler commit'))";
        self.conn.lock().await.query(query).await.doing("looking for commits")
    }
}

#[async_trait]
impl SourceProof for Original {
    fn catalog(&self) -> &Catalog {
        self.origin.catalog()
    }

    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn SourceRows + 'a>> {
        let definition =
            self.origin.definition(&table.name).ok_or_else(|| Error::transient("the table was dropped"))?;
        let fields = places(definition, table)?.into_iter().map(|place| &definition.columns[place]);
        let filter = self.origin.filter(&table.name).unwrap_or("TRUE");
        let reader = Reader::new(&self.conn, definition, fields, filter, self.origin.zero_dates())?;
        Ok(Box::new(OriginalRows { reader, definition }))
    }

    async fn position(&self) -> Result<Offset> {
        self.origin.position().await
    }

    fn reached(&self, held: &Resume, tables: &[Arc<Table>]) -> Result<Option<Offset>> {
        self.origin.reached(held, tables)
    }

    /// A commit is in the binlog before queries show it, and for long if it waits for a semi-synchronous replica.
    async fn await_commits(&self) -> Result<()> {
        let (mut waiting, started) = (self.committing().await?, Instant::now());
        while !waiting.is_empty() {
            if started.elapsed() > REPLICA_PATIENCE {
                return Err(Error::transient(format!(
                    "a commit has waited {REPLICA_PATIENCE:?} for a replica or a disk"
                )));
            }
            sleep(Duration::from_millis(2)).await;
            // A busy session is always committing, but never one transaction for as long as this has waited.
            let least = started.elapsed().as_secs() as i64 - 1;
            let still = self.committing().await?;
            waiting.retain(|(id, _)| still.iter().any(|(other, seconds)| other == id && *seconds >= least));
        }
        Ok(())
    }

    async fn is_running(&self) -> Result<bool> {
        self.origin.is_running().await
    }
}

struct OriginalRows<'a> {
    reader: Reader<'a>,
    definition: &'a Definition,
}

#[async_trait]
impl Rows for OriginalRows<'_> {
    fn layout(&self) -> Layout {
        self.reader.layout()
    }

    async fn read(&self, selection: Selection<'_>, out: &mut Sink<'_>) -> Result<()> {
        self.reader.read(selection, "", out).await
    }
}

#[async_trait]
impl SourceRows for OriginalRows<'_> {
    async fn split(&self, column: usize) -> Result<Vec<String>> {
        let count = i128::from((self.definition.size.bytes / LEAST_RANGE_BYTES).min(MOST_RANGES));
        let (name, table) = (&self.reader.columns[column].name, &self.reader.name);
        let query = format!("SELECT FLOOR(MIN({name})), FLOOR(MAX({name})) FROM {table}");
        let ends: Option<(Option<String>, Option<String>)> =
            self.reader.conn.lock().await.query_first(query).await.doing(READING)?;
        let bounds = || {
            let (least, most) = ends?;
            let (least, most) = (least?.parse::<i128>().ok()?, most?.parse::<i128>().ok()?);
            let step = most.checked_sub(least)?.checked_div(count)?;
            Some((1..count).map(|index| (least + step * index).to_string()).collect())
        };
        Ok(bounds().unwrap_or_default())
    }

    /// The servers do not tell which tables an open transaction has written to. A read that sees its rows does.
    async fn activity(&self) -> Result<Activity> {
        let Reader { conn, columns, .. } = &self.reader;
        let cells: Vec<_> = columns.iter().map(|column| format!("IFNULL(CRC32({}), -1)", column.name)).collect();
        let sum = format!("CRC32(CONCAT_WS(',', {}))", cells.join(", "));
        let query = format!("SELECT COUNT(*), IFNULL(SUM({sum}), 0) {}", self.reader.clauses());
        let version = async || {
            let found: Option<(u64, i128)> = conn.lock().await.query_first(&query).await.doing(READING)?;
            Ok::<_, Error>(found.unwrap_or_default())
        };
        let committed = version().await?;
        conn.lock().await.query_drop("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED").await.doing(READING)?;
        let written = version().await?;
        // A write that commits between the two reads is no open one. It shows in the version.
        let open_writers = u64::from(written != committed && version().await? == committed);

        let mut activity = Activity { open_writers, version: written, ..Activity::default() };
        if let Some(column) = columns.iter().find(|column| column.field.auto_increment) {
            let next = self.reader.next_number(self.definition).await?;
            activity.next_numbers.insert(column.field.name.clone(), next.unwrap_or(1));
        }
        Ok(activity)
    }
}
