//! What only a target's table is asked.

use std::sync::Arc;

use mightyetl_core::proof::{Fix, TargetProof, TargetRows};
use mightyetl_core::{Column, Error, Result, Row, Table, TableName, async_trait};

use super::{PgRows, describe, list};
use crate::Connection;
use crate::error::from_sql;
use crate::sql::ident;
use crate::target::schema;

pub(crate) struct Replica(pub(crate) Connection, pub(crate) schema::Origin);

#[async_trait]
impl TargetProof for Replica {
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn TargetRows + 'a>> {
        let rows = PgRows::open(&self.0, &self.1.destination(&table.name), table, "true").await?;
        Ok(Box::new(PgRows { is_target: true, ..rows }))
    }

    async fn columns(&self, table: &TableName) -> Result<Vec<Column>> {
        describe::columns(&self.0, &self.1.destination(table)).await
    }

    async fn complete(&self, tables: &[Arc<Table>]) -> Result<Vec<Result<String>>> {
        schema::complete(&self.0, &self.1, tables).await
    }
}

#[async_trait]
impl TargetRows for PgRows<'_> {
    fn refusal(&self, row: Row<'_>) -> Option<Error> {
        let (field, _) = self.stored.fields.iter().zip(row.cells()).find(|(field, cell)| {
            let text = cell.value().unwrap_or_default();
            text.contains('\0') || field.base_type == "jsonb" && text.replace("\\\\", "").contains("\\u0000")
        })?;
        Some(Error::record("Postgres cannot hold a NUL character").in_column(&field.name))
    }

    async fn lock(&self) -> Result<()> {
        // The timeouts keep a repair that is stuck, or frozen, from holding up the pipeline for ever.
        let lock = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1min';
            SET LOCAL idle_in_transaction_session_timeout = '10min'; SET CONSTRAINTS ALL DEFERRED;
            LOCK TABLE {} IN SHARE ROW EXCLUSIVE MODE",
            self.from()
        );
        self.client.batch_execute(&lock).await.map_err(from_sql)
    }

    async fn mend(&self, fixes: &[Fix<'_>]) -> Result<()> {
        let written = self.write(fixes).await;
        let ended = self.client.batch_execute(if written.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        written.and(ended.map_err(from_sql))
    }

    async fn number_from(&self, column: usize, next: i128) -> Result<i128> {
        self.advance(&self.stored.fields[column].name, next).await
    }
}

impl PgRows<'_> {
    /// Rows are updated in place, which keeps the target's own columns and the rows that refer to them.
    async fn write(&self, fixes: &[Fix<'_>]) -> Result<()> {
        if fixes.is_empty() {
            return Ok(());
        }
        let (name, from) = (&self.stored.name, self.from());
        // The users' triggers expect the database's own path.
        self.client.batch_execute("SET LOCAL search_path TO DEFAULT").await.map_err(from_sql)?;

        let surplus: Vec<_> =
            fixes.iter().flat_map(|fix| fix.held.places.iter().skip(fix.wanted.count as usize)).collect();
        if !surplus.is_empty() {
            let places = surplus.iter().map(|place| format!("({place})")).collect::<Vec<_>>().join(" OR ");
            self.client.batch_execute(&format!("DELETE FROM {from} WHERE {places}")).await.map_err(from_sql)?;
        }

        let statements = fixes.iter().filter(|fix| fix.wanted.count > 0).filter_map(|fix| {
            let cells = self.stored.fields.iter().zip(&fix.wanted.values).filter(|(field, _)| !field.generated);
            if let Some(place) = fix.held.places.first().filter(|_| !self.table.key.is_empty()) {
                let cells = cells.filter(|(field, _)| !field.always_identity);
                let set = list(
                    cells.map(|(field, cell)| format!("{} = {}", ident(&field.name), field.assigned(cell.as_deref()))),
                );
                return (!set.is_empty()).then(|| format!("UPDATE {from} SET {set} WHERE {place}"));
            }
            let lacking = fix.wanted.count.checked_sub(fix.held.count).filter(|&lacking| lacking > 0)?;
            Some(format!(
                "INSERT INTO {name} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM generate_series(1, {lacking})",
                list(cells.clone().map(|(field, _)| ident(&field.name))),
                list(cells.map(|(field, cell)| field.assigned(cell.as_deref())))
            ))
        });
        // As one statement, so that rows may refer to each other.
        let parts = list(statements.enumerate().map(|(index, statement)| format!("fix{index} AS ({statement})")));
        if !parts.is_empty() {
            self.client.batch_execute(&format!("WITH {parts} SELECT")).await.map_err(from_sql)?;
        }
        Ok(())
    }
}
