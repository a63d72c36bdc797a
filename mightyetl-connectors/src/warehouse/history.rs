//! A table's changes as rows of a table without a key.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use mightyetl_core::value::{Timestamp, write_timestamp};
use mightyetl_core::{Batch, Cell, Change, Column, Error, Lane, Op, Result, Table, TableName, Type};
use serde_json::{Map, Value};

const ADDED: [(&str, Type); 6] = [
    ("_op", Type::Text),
    ("_lane", Type::Text),
    ("_offset", Type::Text),
    ("_time", Type::TimestampTz { precision: 6 }),
    ("_before", Type::Text),
    ("_unchanged", Type::Text),
];

/// The definition of a table's history. An earlier change never had a later column, so there is no backfill.
pub(crate) fn table(source: &Table) -> Table {
    let own = source.columns.iter().cloned().map(|mut column| {
        (column.nullable, column.backfill) = (true, None);
        column
    });
    Table::new(source.name.clone(), own.chain(ADDED.map(|(name, ty)| Column::new(name, ty))))
}

/// Turns changes into rows.
#[derive(Default)]
pub(crate) struct History {
    /// Each table's latest definition, and its history's.
    tables: HashMap<TableName, (Arc<Table>, Arc<Table>)>,
}

impl History {
    /// An insert for each change of a row and each truncate. Notices stay notices.
    pub(crate) fn convert<'a>(&mut self, changes: impl Iterator<Item = Change<'a>>, lane: &Lane) -> Result<Batch> {
        let mut batch = Batch::new(lane.clone());
        let (mut offset, mut time, mut time_us) = (String::new(), String::new(), 0);
        for change in changes {
            let (op, at) = (change.op(), change.offset());
            if op.is_notice() {
                let table = if op == Op::Drop { change.table() } else { self.table(change.table())? };
                batch.start(op, table, at).finish()?;
            }
            if !op.is_row() && op != Op::Truncate {
                continue;
            }
            offset.clear();
            _ = write!(offset, "{:020}:{:020}", at.0, at.1);
            if std::mem::replace(&mut time_us, change.transaction().time_us) != time_us {
                time = timestamp(time_us);
            }
            let (columns, row) = (&change.table().columns, change.after().or(change.before()));
            let names = columns.iter().map(|column| column.name.as_str());
            let before = change.after().and(change.before()).map(|before| {
                let sent = names.clone().zip(before.cells()).filter(|(_, cell)| *cell != Cell::Unchanged);
                Value::from(Map::from_iter(sent.map(|(name, cell)| (name.into(), cell.value().into())))).to_string()
            });
            let unsent = names.zip(change.after().into_iter().flat_map(|row| row.cells()));
            let unsent: Vec<_> = unsent.filter(|(_, cell)| *cell == Cell::Unchanged).map(|(name, _)| name).collect();
            let unsent = (!unsent.is_empty()).then(|| Value::from(unsent).to_string());
            let own = (0..columns.len()).map(|index| row.and_then(|row| row.cell(index).value()));
            let time = (time_us != 0).then_some(time.as_str());
            let added = [Some(op.as_str()), Some(&**lane), Some(&offset), time, before.as_deref(), unsent.as_deref()];
            batch.push(Op::Insert, self.table(change.table())?, at, own.chain(added))?;
        }
        Ok(batch)
    }

    fn table(&mut self, source: &Arc<Table>) -> Result<&Arc<Table>> {
        if !self.tables.get(&source.name).is_some_and(|(known, _)| Arc::ptr_eq(known, source)) {
            let is_added = |column: &&Column| ADDED.iter().any(|(name, _)| column.name.eq_ignore_ascii_case(name));
            if let Some(column) = source.columns.iter().find(is_added) {
                return Err(Error::fatal("the history of changes has a column of its own with this name")
                    .in_table(&source.name)
                    .in_column(&column.name)
                    .with_remedy("add a `rename` step"));
            }
            self.tables.insert(source.name.clone(), (source.clone(), Arc::new(table(source))));
        }
        Ok(&self.tables[&source.name].1)
    }
}

fn timestamp(epoch_us: i64) -> String {
    const DAY: i64 = 86_400_000_000;
    let mut text = String::new();
    let at = Timestamp { days: epoch_us.div_euclid(DAY) as i32, micros: epoch_us.rem_euclid(DAY) };
    write_timestamp(at, "+00", &mut text);
    text
}
