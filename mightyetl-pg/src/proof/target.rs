//! What only a target's table is asked.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::proof::{Fix, TargetProof, TargetRows, Terms};
use mightyetl_core::{Result, Table, async_trait};
use serde::Deserialize;

use super::{PgRows, list};
use crate::Connection;
use crate::error::from_sql;
use crate::sql::{ident, literal, select};
use crate::target::schema;

pub(crate) struct Replica(pub(crate) Connection);

#[async_trait]
impl TargetProof for Replica {
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn TargetRows + 'a>> {
        Ok(Box::new(PgRows::open(&self.0, &schema::destination(&table.name), table, "true").await?))
    }

    async fn complete(&self, tables: &[Arc<Table>]) -> Result<Vec<Result<String>>> {
        schema::complete(&self.0, tables).await
    }
}

#[async_trait]
impl TargetRows for PgRows<'_> {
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

    async fn mend(&self, terms: &Terms, fixes: &[Fix<'_>]) -> Result<()> {
        let written = self.write(terms, fixes).await;
        let ended = self.client.batch_execute(if written.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        written.and(ended.map_err(from_sql))
    }

    async fn number_from(&self, column: &str, next: i128) -> Result<i128> {
        self.advance(column, next).await
    }
}

impl PgRows<'_> {
    /// Rows are updated in place, which keeps the target's own columns and the rows that refer to them.
    async fn write(&self, terms: &Terms, fixes: &[Fix<'_>]) -> Result<()> {
        #[derive(Deserialize)]
        struct Place {
            id: i64,
            part: u32,
            place: String,
        }
        if fixes.is_empty() {
            return Ok(());
        }
        let (name, from, id) = (&self.stored.name, self.from(), self.id(terms));
        let copies = |fix: &Fix<'_>| fix.wanted.map_or(0, |wanted| wanted.checksum.rows);
        let among = |keep: &dyn Fn(&Fix<'_>) -> bool| {
            let keys: Vec<_> = fixes.iter().filter(|fix| keep(fix)).map(|fix| (fix.id, fix.key)).collect();
            (!keys.is_empty()).then(|| self.clauses(&self.among(terms, &keys)))
        };
        // The users' triggers expect the database's own path.
        self.client.batch_execute("SET LOCAL search_path TO DEFAULT").await.map_err(from_sql)?;

        if let Some(surplus) = among(&|fix| fix.held > copies(fix)) {
            let kept = list(fixes.iter().map(|fix| format!("('{}'::int8, {})", fix.id, copies(fix))));
            let delete = format!(
                "DELETE FROM {from} WHERE (tableoid, ctid) IN (SELECT part, place FROM (
                    SELECT t.tableoid AS part, t.ctid AS place, {id} AS id,
                        row_number() OVER (PARTITION BY {id}) AS nth {surplus}) found
                    JOIN (VALUES {kept}) kept (id, copies) USING (id) WHERE nth > copies)"
            );
            self.client.batch_execute(&delete).await.map_err(from_sql)?;
        }

        let mut places = HashMap::new();
        if let Some(kept) = among(&|fix| !self.table.key.is_empty() && fix.held > 0 && fix.wanted.is_some()) {
            let query = format!("SELECT {id} AS id, t.tableoid::int8 AS part, t.ctid AS place {kept}");
            places.extend(select::<Place>(self.client, &query).await?.into_iter().map(|found| (found.id, found)));
        }
        let statements = fixes.iter().filter_map(|fix| {
            let cells = self.stored.fields.iter().zip(&fix.wanted?.values).filter(|(field, _)| !field.generated);
            if let Some(Place { part, place, .. }) = places.get(&fix.id) {
                let cells = cells.filter(|(field, _)| !field.always_identity);
                let set = list(
                    cells.map(|(field, cell)| format!("{} = {}", ident(&field.name), field.assigned(cell.as_deref()))),
                );
                let place = literal(place);
                return (!set.is_empty())
                    .then(|| format!("UPDATE {from} SET {set} WHERE tableoid = {part} AND ctid = {place}"));
            }
            let lacking = copies(fix).checked_sub(fix.held).filter(|&lacking| lacking > 0)?;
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
