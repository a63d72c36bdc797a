//! For [tables that only grow](mightyetl_core::Context::tables_only_grow): a definition may be older than the table,
//! which other shards change too.

use mightyetl_core::{Batch, Result, Table};
use mysql_async::Conn;

use super::Tables;
use super::columns::{Wanted, holds, same};
use super::record::{self, Record};
use crate::mysql::catalog::Definition;
use crate::mysql::target::plan::find;

impl Tables {
    /// The session that runs DDL.
    pub(in crate::mysql::target) fn conn(&mut self) -> &mut Conn {
        &mut self.conn
    }

    /// Reads what is stored of the tables. No record may be waiting for a commit.
    pub(in crate::mysql::target) async fn reload(&mut self) -> Result<()> {
        self.records = record::load(&mut self.conn, self.pipeline.name()).await?;
        self.deeds = record::load(&mut self.conn, self.pipeline.name()).await?;
        Ok(())
    }

    /// Whether a batch tells more about the type of a column than its definition does.
    pub(in crate::mysql::target) fn learns_from(&self, batch: &Batch) -> bool {
        self.vacancies.as_ref().is_some_and(|vacancies| vacancies.are_filled_by(batch))
    }

    /// Has the tables prepared anew for [that](Self::learns_from).
    pub(in crate::mysql::target) fn learn(&mut self, batch: &Batch) {
        for table in self.vacancies.iter_mut().flat_map(|vacancies| vacancies.fill(batch)) {
            self.current.remove(&table);
        }
    }

    /// Adds to a definition what the table has gained, so that following it takes nothing away.
    pub(super) fn merge(
        &self,
        table: &Table,
        wanted: &mut Vec<Wanted>,
        record: &mut Record,
        existing: &Definition,
    ) -> Result<()> {
        let Some(vacancies) = &self.vacancies else { return Ok(()) };
        // Only in order would ids tell of columns that were dropped or renamed.
        wanted.iter_mut().chain(&mut record.columns).for_each(|column| column.id = None);
        let mut gone = Vec::new();
        for was in &record.columns {
            match table.columns.iter().position(|column| column.name == was.name) {
                Some(index) => {
                    let column = &mut wanted[index];
                    column.default.clone_from(&was.default);
                    // Text holds anything, but may itself be a guess from no value.
                    let is_wider = !same(&was.ty, &column.ty) && holds(&was.ty, &column.ty) && !column.inferred;
                    if is_wider || vacancies.is_vacant(&table.name, &table.columns[index]) {
                        (column.source, column.ty) = (was.source.clone(), was.ty.clone());
                        column.collation.clone_from(&was.collation);
                    }
                }
                None if find(existing, table, &was.name)?.is_some() => {
                    wanted.push(Wanted { nullable: !record.key.contains(&was.name), ..was.clone() });
                }
                None => gone.push(was.name.clone()),
            }
        }
        record.columns.retain(|column| !gone.contains(&column.name));
        Ok(())
    }
}
