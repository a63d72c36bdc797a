//! A commit's changes, sorted by table.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::apply::HeldBatches;
use mightyetl_core::value::ValueChanges;
use mightyetl_core::{Batch, Cell, Change, Context, Error, Op, Result, Table, TableName};
use schemars::JsonSchema;
use serde::Deserialize;

use super::history::History;

/// What a warehouse's table holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The source's current rows.
    #[default]
    #[serde(alias = "merge")]
    Mirror,
    /// A row for every change.
    Append,
}

/// The changes that a warehouse has taken and not yet written.
#[derive(Default)]
pub(crate) struct Held {
    batches: HeldBatches,
    history: Option<History>,
}

/// What happens to one table under one definition, in this order.
pub(crate) struct Run<'a> {
    pub(crate) table: &'a Arc<Table>,
    /// What it wipes out is in no run.
    pub(crate) truncate: Option<Change<'a>>,
    pub(crate) rows: Vec<Change<'a>>,
    /// Whether the source says that the table is [whole](Op::Ready).
    pub(crate) is_ready: bool,
    /// Such a run has nothing else, and its table no columns.
    pub(crate) is_dropped: bool,
}

impl Held {
    /// Holds each change as a new row of its table's [history](super::history).
    pub(crate) fn history() -> Self {
        Self { history: Some(History::default()), ..Self::default() }
    }

    pub(crate) fn new(mode: Mode) -> Self {
        if mode == Mode::Append { Self::history() } else { Self::default() }
    }

    /// Holds a batch, and rejects the changes of rows that fail `check`, which sees them as the source sent them.
    pub(crate) fn push(
        &mut self,
        batch: &Batch,
        pipeline: &Context,
        mut check: impl FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(history) = &mut self.history {
            let mut screened = HeldBatches::default();
            screened.screen(batch, pipeline, check)?;
            self.batches.push(history.convert(screened.changes(), batch.lane())?);
            return Ok(());
        }
        let batch = ValueChanges::refuse(batch, |change, error| pipeline.reject(change, error))?;
        self.batches.screen(&batch, pipeline, |it| check_key(it, &it.table().key).and_then(|()| check(it)))
    }

    /// Takes what is held, and goes on in the same mode.
    pub(crate) fn take(&mut self) -> Self {
        Self { batches: std::mem::take(&mut self.batches), history: None }
    }

    pub(crate) fn size(&self) -> usize {
        self.batches.size()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The runs, each table's in order.
    pub(crate) fn runs(&self) -> Vec<Run<'_>> {
        let mut tables: Vec<Vec<Run<'_>>> = Vec::new();
        let mut places = HashMap::<&TableName, usize>::new();
        let mut latest = None;
        let is_of_table = |change: &Change<'_>| !matches!(change.op(), Op::Message | Op::Publish);
        for change in self.batches.changes().filter(is_of_table) {
            let (op, table) = (change.op(), change.table());
            let (place, is_known) = match latest {
                Some((last, place)) if Arc::ptr_eq(last, table) => (place, true),
                _ => (*places.entry(&table.name).or_insert(tables.len()), false),
            };
            latest = Some((table, place));
            tables.resize_with(tables.len().max(place + 1), Vec::new);
            let runs = &mut tables[place];
            let mut truncate = None;
            if op == Op::Truncate {
                let wiped = runs.drain(runs.iter().rposition(|run| run.is_dropped).map_or(0, |at| at + 1)..);
                // The pipeline's own truncate may be declined, and must not stand in for the source's.
                truncate = wiped.filter_map(|run| run.truncate).find(|it| !it.starts_copy()).or(Some(change));
            }
            let is_dropped = op == Op::Drop;
            let goes_on = |run: &Run<'_>| !run.is_dropped && (is_known || run.table == table);
            if is_dropped || !runs.last().is_some_and(goes_on) {
                runs.push(Run { table, truncate, rows: Vec::new(), is_ready: false, is_dropped });
            }
            let run = runs.last_mut().expect("there is a run by now");
            run.is_ready |= op == Op::Ready;
            run.rows.extend(op.is_row().then_some(change));
        }
        tables.into_iter().flatten().collect()
    }
}

/// Refuses a change that does not say which row it is of.
pub(crate) fn check_key(change: Change<'_>, key: &[usize]) -> Result<()> {
    let lacks = |&&index: &&usize| {
        let (old, new) = (change.before().map(|row| row.cell(index)), change.after().map(|row| row.cell(index)));
        old.or(new).and_then(|cell| cell.value()).is_none() || new.is_some_and(|cell| cell == Cell::Null)
    };
    key.iter().find(lacks).map_or(Ok(()), |&index| {
        Err(Error::record("the change has no value in a column of the key")
            .in_column(&change.table().columns[index].name)
            .with_remedy("use a key that is never NULL and that the source sends with each change, or append mode"))
    })
}
