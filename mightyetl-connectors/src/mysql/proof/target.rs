//! What only a target is asked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mightyetl_core::proof::{Fix, Layout, Rows, Selection, Sink, TargetProof, TargetRows};
use mightyetl_core::{Column, Context, Error, Result, Row, Table, TableName, Type, async_trait};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::sync::Mutex;

use super::{Reader, Stored, rules, session};
use crate::mysql::catalog::{self, Field, Kind};
use crate::mysql::error::Doing;
use crate::mysql::settings::Server;
use crate::mysql::target::complete;
use crate::mysql::target::plan::{Options, Plan};
use crate::mysql::types::{self, ZeroDates};
use crate::mysql::value::Codec;

pub(in crate::mysql) struct Replica {
    conn: Mutex<Conn>,
    server: Server,
    database: String,
    pipeline: Context,
}

impl Replica {
    pub(in crate::mysql) async fn new(conn: Conn, server: Server, database: &str, pipeline: &Context) -> Result<Self> {
        Ok(Self { conn: session(conn).await?, server, database: database.into(), pipeline: pipeline.clone() })
    }

    async fn plan(&self, table: &Arc<Table>) -> Result<Plan> {
        Plan::load(&mut *self.conn.lock().await, self.server, &self.database, table, Options::default()).await
    }
}

#[async_trait]
impl TargetProof for Replica {
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn TargetRows + 'a>> {
        let plan = self.plan(&Arc::new(table.clone())).await?;
        let fields = plan.columns.iter().map(|slot| &slot.field);
        let mut reader = Reader::new(&self.conn, &plan.definition, fields, "TRUE", ZeroDates::Reject)?;
        for (index, (stored, column)) in reader.columns.iter_mut().zip(&table.columns).enumerate() {
            stored.read_back_as(&column.ty)?;
            // Such a row could not be looked up, and so would pass unreported.
            stored.is_vital = table.key.contains(&index);
        }
        Ok(Box::new(ReplicaRows { reader, plan, is_locking: AtomicBool::new(false) }))
    }

    async fn columns(&self, table: &TableName) -> Result<Vec<Column>> {
        let name = [TableName::new(&self.database, &table.name)];
        let found = catalog::read_tables(&mut *self.conn.lock().await, self.server, &name).await?;
        Ok(found.iter().flat_map(|it| &it.columns).map(|field| types::column(field, ZeroDates::Reject)).collect())
    }

    async fn complete(&self, tables: &[Arc<Table>]) -> Result<Vec<Result<String>>> {
        // A foreign key needs the unique indexes of other tables.
        let mut outcomes = complete(&mut *self.conn.lock().await, self.server, &self.pipeline, tables).await?;
        for table in tables {
            match self.plan(table).await {
                Ok(plan) => outcomes.extend(rules::complete(&mut *self.conn.lock().await, &plan).await?),
                Err(error) => outcomes.push(Err(error)),
            }
        }
        Ok(outcomes)
    }
}

impl Stored {
    /// Undoes what the target does to put a value of this type into a column of bytes or bits.
    fn read_back_as(&mut self, given: &Type) -> Result<()> {
        let name = &self.name;
        let (value, kind) = match (&self.field.kind, given) {
            (_, Type::Bytes | Type::Bits { .. }) => return Ok(()),
            (Kind::Binary(16), Type::Uuid) => {
                let hyphenate = |hex, place| format!("INSERT({hex}, {place}, 0, '-')");
                ([9, 14, 19, 24].into_iter().fold(format!("LOWER(HEX({name}))"), hyphenate), Kind::Text)
            }
            (Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob, _) => (name.clone(), Kind::Text),
            (Kind::Bit(_), _) => (format!("CAST({name} AS UNSIGNED)"), Kind::BigInt),
            _ => return Ok(()),
        };
        let field = Field { unsigned: true, ..Field::new("", kind) };
        (self.value, self.codec) = (value, Codec::new(&field, ZeroDates::Reject)?);
        (self.storage.ty, self.storage.searchable) = (types::column(&field, ZeroDates::Reject).ty, false);
        Ok(())
    }
}

struct ReplicaRows<'a> {
    reader: Reader<'a>,
    plan: Plan,
    /// Whether a repair's transaction is open.
    is_locking: AtomicBool,
}

#[async_trait]
impl Rows for ReplicaRows<'_> {
    fn layout(&self) -> Layout {
        self.reader.layout()
    }

    async fn read(&self, selection: Selection<'_>, out: &mut Sink<'_>) -> Result<()> {
        self.reader.read(selection, if self.is_locking.load(Relaxed) { " FOR UPDATE" } else { "" }, out).await
    }
}

#[async_trait]
impl TargetRows for ReplicaRows<'_> {
    fn refusal(&self, row: Row<'_>) -> Option<Error> {
        let mut cells = self.plan.columns.iter().zip(row.cells());
        cells.find_map(|(slot, cell)| slot.literal(cell, &mut String::new()).err())
    }

    /// The read that follows locks its rows, and at this level also the gaps where the missing ones belong.
    async fn lock(&self) -> Result<()> {
        self.is_locking.store(true, Relaxed);
        // The timeout keeps a repair that is frozen from holding up the pipeline for ever.
        let begin =
            "SET @idle = @@wait_timeout, wait_timeout = 600; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; BEGIN";
        self.run(begin).await
    }

    async fn mend(&self, fixes: &[Fix<'_>]) -> Result<()> {
        self.is_locking.store(false, Relaxed);
        let written = self.write(fixes).await;
        let end = if written.is_ok() { "COMMIT" } else { "ROLLBACK" };
        written.and(self.run(&format!("{end}; SET wait_timeout = @idle")).await)
    }

    async fn number_from(&self, column: usize, next: i128) -> Result<i128> {
        if !self.plan.columns[column].field.auto_increment {
            return Err(Error::fatal("the column numbers new rows in the source, and not in the target")
                .with_remedy("make it the table's AUTO_INCREMENT column"));
        }
        // The server keeps the counter past the column's own values.
        let held = async || Ok::<_, Error>(self.reader.next_number(&self.plan.definition).await?.unwrap_or(1));
        if held().await? < next {
            self.run(&format!("ALTER TABLE {} AUTO_INCREMENT = {next}", self.plan.sql)).await?;
        }
        held().await
    }
}

impl ReplicaRows<'_> {
    async fn run(&self, sql: &str) -> Result<()> {
        self.reader.conn.lock().await.query_drop(sql).await.doing("writing to the target")
    }

    /// Rows are updated in place, which keeps the target's own columns.
    async fn write(&self, fixes: &[Fix<'_>]) -> Result<()> {
        let table = &self.plan.sql;
        for Fix { held, wanted, .. } in fixes.iter().filter(|fix| fix.held.count > fix.wanted.count) {
            let (condition, surplus) = (self.identifying(&held.values)?, held.count - wanted.count);
            self.run(&format!("DELETE FROM {table} WHERE {condition} LIMIT {surplus}")).await?;
        }
        for Fix { held, wanted, .. } in fixes.iter().filter(|fix| fix.wanted.count > 0) {
            let assignments = self.assignments(&wanted.values)?;
            if held.count > 0 && !self.plan.key.is_empty() {
                let condition = self.identifying(&held.values)?;
                self.run(&format!("UPDATE {table} SET {assignments} WHERE {condition}")).await?;
            }
            for _ in held.count..wanted.count {
                self.run(&format!("INSERT INTO {table} SET {assignments}")).await?;
            }
        }
        Ok(())
    }

    /// The condition for the target's rows that have the key of this one, or without a key all its values.
    fn identifying(&self, values: &[Option<String>]) -> Result<String> {
        let (key, mut sql) = (&self.plan.key, String::from("TRUE"));
        for index in (0..values.len()).filter(|index| key.is_empty() || key.contains(index)) {
            sql.push_str(" AND ");
            self.plan.columns[index].condition(values[index].as_deref().into(), true, &mut sql)?;
        }
        Ok(sql)
    }

    fn assignments(&self, values: &[Option<String>]) -> Result<String> {
        let written = self.plan.columns.iter().zip(values).filter(|(slot, _)| slot.field.generated.is_none());
        let assignments = written.map(|(slot, value)| {
            let mut sql = format!("{} = ", slot.sql);
            slot.literal(value.as_deref().into(), &mut sql).map(|()| sql)
        });
        Ok(assignments.collect::<Result<Vec<_>>>()?.join(", "))
    }
}
