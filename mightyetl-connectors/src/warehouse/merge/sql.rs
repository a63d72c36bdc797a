//! The statements for one layout, with no I/O.

use std::sync::Arc;

use mightyetl_core::{Column, Table, Type};

use super::Warehouse;
use super::layout::{Layout, Patches, STEP};

pub(super) struct Sql<'a> {
    warehouse: &'a dyn Warehouse,
    layout: &'a Layout,
    pub(super) changes: Arc<Table>,
    /// The user's table, and its step column, as identifiers.
    pub(super) table: String,
    step: String,
}

impl<'a> Sql<'a> {
    pub(super) fn new(warehouse: &'a dyn Warehouse, change_table: &str, layout: &'a Layout) -> Self {
        let (table, step) = (warehouse.table(&layout.name), warehouse.quote(&warehouse.fold(STEP)));
        Self { warehouse, layout, changes: layout.change_table(change_table, warehouse), table, step }
    }

    /// The columns that the user's table needs.
    pub(super) fn needed(&self) -> impl Iterator<Item = Column> {
        let step = Column::new(self.warehouse.fold(STEP), Type::Int64);
        self.layout.columns.iter().map(|field| field.column()).chain([step])
    }

    pub(super) fn column(&self, index: usize) -> String {
        self.warehouse.quote(&self.layout.columns[index].name)
    }

    pub(super) fn create(&self) -> String {
        let columns = list(self.needed().map(|column| self.definition(&column)), ", ");
        format!("CREATE TABLE IF NOT EXISTS {} ({columns}) {}", self.table, self.warehouse.table_options())
    }

    pub(super) fn add(&self, column: &Column) -> String {
        format!("ALTER TABLE {} ADD COLUMN {}", self.table, self.definition(column))
    }

    pub(super) fn create_changes(&self) -> String {
        let staged = |it: &Column| format!("{} {}", self.warehouse.quote(&it.name), self.warehouse.staged_type(it));
        let columns = list(self.changes.columns.iter().map(staged), ", ");
        format!("CREATE TABLE IF NOT EXISTS {} ({columns})", self.change_table())
    }

    pub(super) fn count(&self, step: u64) -> String {
        format!(
            "SELECT count(DISTINCT {}) FROM {} WHERE {} = {step}",
            self.staged(1),
            self.change_table(),
            self.staged(0)
        )
    }

    pub(super) fn clear_changes(&self, step: u64) -> String {
        format!("DELETE FROM {} WHERE {} <= {step}", self.change_table(), self.staged(0))
    }

    pub(super) fn empty(&self, step: u64) -> String {
        format!("DELETE FROM {} WHERE {}", self.table, self.is_older("", step))
    }

    pub(super) fn fill(&self, step: u64, fence: &str, column: usize) -> String {
        let (table, rows, is_older) = (&self.table, self.loaded(step, fence), self.is_older("t.", step));
        let (name, number) = (self.column(column), column + 1);
        format!("MERGE INTO {table} t USING ({rows}) s ON {is_older} WHEN MATCHED THEN UPDATE SET {name} = s.c{number}")
    }

    /// Applies a load, unless that has been done or the condition `fence` is false.
    pub(super) fn merge(&self, step: u64, fence: &str, patches: &Patches) -> String {
        let (table, own, key, all) = (&self.table, &self.step, &self.layout.key, 0..self.layout.columns.len());
        let names = list(all.clone().map(|index| self.column(index)), ", ");
        let values = list(all.clone().map(|index| format!("s.c{}", index + 1)), ", ");
        let insert = format!("THEN INSERT ({names}, {own}) VALUES ({values}, {step})");
        if key.is_empty() {
            let rows =
                self.loaded(step, &format!("{fence} AND NOT EXISTS (SELECT 1 FROM {table} WHERE {own} = {step})"));
            return format!("MERGE INTO {table} t USING ({rows}) s ON t.{own} = s.step WHEN NOT MATCHED {insert}");
        }

        // The value of column `index` in the row `from`, where `is_wanted` and the change left it out.
        let patched = |index: usize, change: &str, is_wanted: &str, from: &str| {
            let (number, name) = (index + 1, self.column(index));
            match patches.unsent.contains(&index) {
                true => format!(
                    "CASE WHEN {is_wanted} AND substr({change}.unsent, {number}, 1) = '1' \
                     THEN {from}.{name} ELSE {change}.c{number} END"
                ),
                false => format!("{change}.c{number}"),
            }
        };
        let mut rows = self.loaded(step, fence);
        if patches.moves {
            let is_found = format!("p.{} IS NOT NULL", self.column(key[0]));
            let cells = all.clone().map(|index| format!("{} AS c{}", patched(index, "c", &is_found, "p"), index + 1));
            let on = key.iter().enumerate().map(|(at, &index)| format!("p.{} = c.k{}", self.column(index), at + 1));
            rows = format!(
                "SELECT CASE WHEN {is_found} THEN 'put' ELSE c.op END AS op, c.unsent AS unsent, {} \
                 FROM ({rows}) c LEFT JOIN {table} p ON {} AND {}",
                list(cells, ", "),
                list(on, " AND "),
                self.is_older("p.", step),
            );
        }
        let on = list(key.iter().map(|&index| format!("t.{} = s.c{}", self.column(index), index + 1)), " AND ");
        let set = all.filter(|index| !key.contains(index));
        let set = set.map(|index| format!("{} = {}", self.column(index), patched(index, "s", "s.op = 'patch'", "t")));
        let (set, is_older) = (list(set.chain([format!("{own} = {step}")]), ", "), self.is_older("t.", step));
        format!(
            "MERGE INTO {table} t USING ({rows}) s ON {on} \
             WHEN MATCHED AND {is_older} AND s.op = 'delete' THEN DELETE \
             WHEN MATCHED AND {is_older} THEN UPDATE SET {set} \
             WHEN NOT MATCHED AND s.op = 'put' {insert}"
        )
    }

    /// The rows of one load in the user's types, each once however often it was loaded.
    fn loaded(&self, step: u64, condition: &str) -> String {
        let columns = self.changes.columns.iter().enumerate();
        let columns =
            columns.map(|(index, column)| format!("{} AS {}", self.staged(index), column.name.to_lowercase()));
        let line = self.warehouse.quote(&self.changes.columns[1].name);
        format!(
            "SELECT {} FROM (SELECT *, row_number() OVER (PARTITION BY {line} ORDER BY {line}) AS nth \
             FROM {} WHERE {} = {step} AND {condition}) d WHERE nth = 1",
            list(columns, ", "),
            self.change_table(),
            self.staged(0),
        )
    }

    /// A row without a step was there before the pipeline.
    fn is_older(&self, alias: &str, step: u64) -> String {
        format!("coalesce({alias}{}, 0) < {step}", self.step)
    }

    fn staged(&self, index: usize) -> String {
        let column = &self.changes.columns[index];
        self.warehouse.unstage(column, &self.warehouse.quote(&column.name))
    }

    fn change_table(&self) -> String {
        self.warehouse.table(&self.changes.name.name)
    }

    fn definition(&self, column: &Column) -> String {
        format!("{} {}", self.warehouse.quote(&column.name), self.warehouse.column_type(column))
    }
}

fn list(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}
