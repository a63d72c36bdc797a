//! The way back from a change that the steps made to the record that the source gave.

use std::fmt::Write;
use std::sync::Arc;

use super::{Letter, Order};
use crate::{Batch, Catalog, Cell, Change, Error, Offset, Op, Row, Table, TableName};

/// How much of a key's value a message shows.
const KEY_CHARACTERS: usize = 64;

/// Text that a source could not make a row of.
#[derive(Clone)]
pub(crate) struct Unparsed {
    pub(crate) offset: Offset,
    /// How many changes of its batch come before it.
    pub(crate) after: u32,
    pub(crate) text: String,
    pub(crate) error: Error,
}

/// A record that a step rejected.
pub(crate) struct Rejected {
    pub(crate) origin: u32,
    pub(crate) by: String,
    pub(crate) error: Error,
}

/// What travels with a batch in a pipeline that keeps dead letters.
pub(crate) struct Trace {
    /// Grows in the order in which the targets get batches, and from run to run.
    pub(crate) number: u64,
    /// How many records the run had read before this batch.
    pub(crate) read_before: u64,
    pub(crate) source: Batch,
    /// In the order of the records.
    pub(crate) rejected: Vec<Rejected>,
    /// How many changes the steps made of each record.
    pub(crate) outputs: Vec<u32>,
    /// In a retry, each record's letter and its place in the first run.
    pub(crate) retried: Vec<(String, Order)>,
}

impl Trace {
    pub(super) fn order(&self, origin: u32) -> Order {
        // Even ranks are for what the source could not parse.
        self.retried.get(origin as usize).map_or((self.number, u64::from(origin) * 2 + 1), |(_, order)| *order)
    }

    /// A letter for a record, with the id that it gets in every replay.
    pub(super) fn letter(&self, origin: u32, catalog: &Catalog) -> Letter {
        let record = self.source.get(origin);
        let nth = origin as usize - self.source.entries.partition_point(|entry| entry.offset < record.offset());
        let mut letter = Letter::of(record, catalog);
        letter.id = match self.retried.get(origin as usize) {
            Some((id, _)) => id.clone(),
            None => self.id(record.offset(), nth, &letter),
        };
        (letter.at, letter.keys) = (place(record, catalog), keys(record, catalog.finite));
        letter
    }

    /// A letter for the `index`th text that the source could not parse.
    pub(super) fn unparsed(&self, index: usize, catalog: &Catalog) -> Letter {
        let (source, unparsed) = (&self.source, &self.source.unparsed[index]);
        let near = source.entries.get(unparsed.after as usize).or(source.entries.last());
        let named = |table: &&Arc<Table>| unparsed.error.table().is_none_or(|name| table.name.to_string() == name);
        let near = near.map(|entry| &source.tables[entry.table as usize]).filter(named);
        let table = near.or_else(|| catalog.tables.iter().find(named)).cloned();
        let table =
            table.unwrap_or_else(|| Table::new(TableName::new("", unparsed.error.table().unwrap_or("")), []).into());
        let mut letter = Letter::unparsed(&unparsed.text, &table, catalog);
        let nth = source.unparsed[..index].iter().rev().take_while(|other| other.offset == unparsed.offset).count();
        letter.id = self.id(unparsed.offset, nth, &letter);
        let offset = || format!("{}, offset {}", source.lane(), unparsed.offset);
        letter.at = unparsed.error.position().map_or_else(offset, str::to_owned);
        letter
    }

    fn id(&self, offset: Offset, nth: usize, letter: &Letter) -> String {
        format!("{}@{offset}#{nth}~{:08x}", self.source.lane(), letter.checksum())
    }
}

/// Adds to a record's error who rejected it and where the record is.
pub(crate) fn blame(error: Error, by: &str, change: Change<'_>, catalog: &Catalog) -> Error {
    let error = error.context(format!("{by} rejected a record")).at(place(change, catalog));
    let error = if error.table().is_some() || change.op() == Op::Message {
        error
    } else {
        error.in_table(&change.table().name)
    };
    match error.remedy() {
        Some(_) => error,
        None => {
            error.with_remedy("mend the cause and run again, or set such records aside with `on_error: dead_letter`")
        }
    }
}

/// The file and line, or the key.
fn place(change: Change<'_>, catalog: &Catalog) -> String {
    let (table, position) = (change.table(), change.log_position());
    if catalog.system == "file" && position > 0 {
        return format!("{} line {position}", change.batch.lane());
    }
    match change.after().or(change.before()).filter(|_| change.op().is_row() && !table.key.is_empty()) {
        Some(row) => {
            let part = |&index: &usize| {
                let value = row.cell(index).value().unwrap_or("NULL");
                let shown: String = value.chars().take(KEY_CHARACTERS).collect();
                let more = if shown.len() < value.len() { "..." } else { "" };
                format!("{}={}{more}", table.columns[index].name, shown.escape_debug())
            };
            format!("key {}", table.key.iter().map(part).collect::<Vec<_>>().join(" "))
        }
        None if catalog.finite && position > 0 => format!("record {position}"),
        None => change.offset().to_string(),
    }
}

/// Names the rows that a change is of: two if it changes a key. In a stream, a row without a key goes by its values.
pub(crate) fn keys(change: Change<'_>, finite: bool) -> Vec<String> {
    let table = change.table();
    if !change.op().is_row() || finite && table.key.is_empty() {
        return Vec::new();
    }
    let key = |row: Row<'_>| {
        let cell = |index| match (row.cell(index), change.before()) {
            (Cell::Unchanged, Some(before)) => before.cell(index),
            (cell, _) => cell,
        };
        let all = if table.key.is_empty() { 0..table.columns.len() } else { 0..0 };
        let values = table.key.iter().copied().chain(all).map(|index| cell(index).value());
        let mut key = String::new();
        for part in [Some(table.name.schema.as_str()), Some(&table.name.name)].into_iter().chain(values) {
            match part {
                Some(text) => _ = write!(key, "{}:{text}", text.len()),
                None => key.push('-'),
            }
        }
        key
    };
    let mut keys: Vec<_> = change.before().into_iter().chain(change.after()).map(key).collect();
    keys.dedup();
    keys
}
