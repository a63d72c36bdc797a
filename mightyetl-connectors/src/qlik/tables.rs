//! Which tables are whole, so that the app never reads part of a copy.

use std::collections::BTreeSet;

use mightyetl_core::{Batch, Checkpoint, Context, Error, Op, Position, Result, Table, TableName, Type, apply};
use serde::{Deserialize, Serialize};

/// The lane of the mirror's checkpoint that holds them, so that they commit with the rows. The number is its format.
const LANE: &str = "qlik:tables";
const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    /// Its rows have yet to come.
    Announced,
    Copying,
    Whole,
}

/// What it takes to write a table's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) name: TableName,
    pub(super) columns: Vec<String>,
    /// The indexes of the columns whose 1 and 0 stand for true and false.
    pub(super) booleans: Vec<usize>,
    stage: Stage,
}

impl Entry {
    fn of(table: &Table, stage: Stage) -> Self {
        let columns = table.columns.iter().map(|column| column.name.clone()).collect();
        let booleans = (0..table.columns.len()).filter(|&at| table.columns[at].ty == Type::Bool).collect();
        Self { name: table.name.clone(), columns, booleans, stage }
    }
}

#[derive(Debug, Default)]
pub(super) struct Tables {
    entries: Vec<Entry>,
    /// Those that may differ from what the app last read.
    changed: BTreeSet<TableName>,
}

impl Tables {
    /// Takes them out of the mirror's checkpoint. Whether Qlik has their rows is not known.
    pub(super) fn take_from(held: &mut Checkpoint, pipeline: &Context) -> Result<Self> {
        let Some(stored) = held.get(LANE).cloned() else { return Ok(Self::default()) };
        held.set(LANE.into(), None);
        let entries = stored.detail.filter(|_| stored.offset.0 == FORMAT);
        let mut entries: Vec<Entry> = entries.and_then(|json| serde_json::from_str(&json).ok()).ok_or_else(|| {
            Error::fatal("the list of tables in the state folder has a format unknown to this release")
                .with_remedy("run the release of mightyETL that wrote it, or a later one")
        })?;
        // A copy that nobody will finish would hold the others back for ever.
        let listed = &pipeline.catalog().tables;
        entries.retain(|entry| entry.stage == Stage::Whole || listed.is_empty() || is_listed(entry, pipeline));
        Ok(Self { changed: entries.iter().map(|entry| entry.name.clone()).collect(), entries })
    }

    /// The checkpoint to store in the mirror.
    pub(super) fn put_in(&self, at: &Checkpoint) -> Checkpoint {
        let (mut at, json) = (at.clone(), serde_json::to_string(&self.entries).expect("plain data"));
        at.set(LANE.into(), Some(Position::new(FORMAT, json)));
        at
    }

    /// Forgets all rows. A job that now finds none for a table still has to empty its file.
    pub(super) fn start_again(&mut self, pipeline: &Context) {
        self.entries.retain(|entry| pipeline.catalog().finite && is_listed(entry, pipeline));
        self.entries.iter_mut().for_each(|entry| entry.stage = Stage::Announced);
        self.changed = self.entries.iter().map(|entry| entry.name.clone()).collect();
    }

    pub(super) fn note(&mut self, batch: &Batch, pipeline: &Context) {
        for change in apply::first_of_runs(batch) {
            let table = change.table();
            let known = self.entries.iter().position(|entry| entry.name == table.name);
            let stage = known.map_or(Stage::Announced, |at| self.entries[at].stage);
            let stage = match change.op() {
                Op::Message | Op::Publish => continue,
                Op::Drop => {
                    self.entries.retain(|entry| entry.name != table.name || entry.stage == Stage::Whole);
                    continue;
                }
                Op::Schema => stage,
                Op::Ready => Stage::Whole,
                Op::Read if pipeline.is_copied(&table.name) && !pipeline.is_retry() => Stage::Copying,
                Op::Truncate if change.starts_copy() => Stage::Announced,
                _ if stage == Stage::Copying => stage,
                _ => Stage::Whole,
            };
            match known {
                Some(at) => self.entries[at] = Entry::of(table, stage),
                None => self.entries.push(Entry::of(table, stage)),
            }
            self.changed.insert(table.name.clone());
        }
    }

    /// The tables that have changed since this was last asked, unless the app must not read them yet.
    ///
    /// One that is being copied holds back all, as a load script reads them together.
    pub(super) fn take_changed(&mut self, at: &Checkpoint, pipeline: &Context) -> Vec<Entry> {
        let is_partial = |entry: &Entry| match entry.stage {
            Stage::Announced => pipeline.is_copied(&entry.name),
            stage => stage == Stage::Copying,
        };
        if !at.is_finished() && (pipeline.catalog().finite || self.entries.iter().any(is_partial)) {
            return Vec::new();
        }
        let changed = std::mem::take(&mut self.changed);
        let is_due =
            |entry: &&Entry| changed.contains(&entry.name) && (at.is_finished() || entry.stage == Stage::Whole);
        self.entries.iter().filter(is_due).cloned().collect()
    }
}

fn is_listed(entry: &Entry, pipeline: &Context) -> bool {
    pipeline.catalog().tables.iter().any(|table| table.name == entry.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        let sample = r#"[{"name":{"schema":"s","name":"t"},"columns":["id","paid"],"booleans":[1],"stage":"whole"}]"#;
        let stored = |format: u64| {
            let mut held = Checkpoint::default();
            held.set(LANE.into(), Some(Position::new(format, sample)));
            held
        };
        let (mut held, pipeline) = (stored(1), Context::new("test"));
        let mut tables = Tables::take_from(&mut held, &pipeline).unwrap();
        assert_eq!((held.clone(), tables.put_in(&held)), (Checkpoint::default(), stored(1)));
        assert_eq!(tables.take_changed(&held, &pipeline)[0].columns, ["id", "paid"]);
        assert!(Tables::take_from(&mut stored(2), &pipeline).is_err());
    }
}
