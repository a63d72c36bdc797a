//! What happens to changes on their way.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Batch, Cell, Change, Draft, Error, Op, Result, Table, Transaction};

/// A step between the source and the targets.
///
/// It sees a change again after a restart, and should then give the same result. It may be called for several
/// lanes at once.
#[async_trait]
pub trait Transform: Send + Sync + 'static {
    /// Puts into `out`, in order, whatever should come of `input`. A change that it leaves out is filtered.
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()>;
}

/// What a [`Transform`] makes of one batch.
pub struct Output {
    batch: Batch,
    transaction: Option<Transaction>,
}

impl Output {
    /// Passes a change on as it is.
    pub fn keep(&mut self, change: Change<'_>) -> Result<()> {
        let cells = change.before().into_iter().chain(change.after()).flat_map(|row| row.cells());
        self.emit(change, change.op(), change.table(), cells)
    }

    /// Passes a change on with each value of one column replaced, in the old row as in the new.
    ///
    /// NULL and unchanged cells stay as they are. A change without rows, or a message, is kept. A table without that
    /// column is an error, so that a misspelt name cannot let values through.
    pub fn edit(
        &mut self,
        change: Change<'_>,
        column: &str,
        mut replace: impl FnMut(&str) -> Result<String>,
    ) -> Result<()> {
        if !matches!(change.op(), Op::Read | Op::Insert | Op::Update | Op::Delete) {
            return self.keep(change);
        }
        let table = change.table();
        let place = |error: Error| error.in_table(&table.name).in_column(column).at(change.offset());
        let edited = table.column(column).ok_or_else(|| place(Error::fatal("there is no such column to edit")))?;
        let mut draft = self.start(change, change.op(), table);
        for row in change.before().into_iter().chain(change.after()) {
            for (index, cell) in row.cells().enumerate() {
                match cell {
                    Cell::Value(text) if index == edited => draft.push(Cell::Value(&replace(text).map_err(place)?)),
                    other => draft.push(other),
                }
            }
        }
        draft.finish()
    }

    /// Adds a change that comes of `cause`, at its position. `cells` is as for [`Batch::push`].
    pub fn emit<'c>(
        &mut self,
        cause: Change<'_>,
        op: Op,
        table: &Arc<Table>,
        cells: impl IntoIterator<Item = impl Into<Cell<'c>>>,
    ) -> Result<()> {
        let mut draft = self.start(cause, op, table);
        cells.into_iter().for_each(|cell| draft.push(cell.into()));
        draft.finish()
    }

    fn start<'o>(&'o mut self, cause: Change<'_>, op: Op, table: &'o Arc<Table>) -> Draft<'o> {
        if self.transaction.as_ref() != Some(cause.transaction()) {
            self.batch.begin(self.transaction.insert(cause.transaction().clone()).clone());
        }
        self.batch.start(op, table, cause.offset()).at(cause.log_position())
    }
}

/// Runs one step over a sealed batch. Positions pass through whatever the step keeps.
pub(crate) async fn apply(transform: &dyn Transform, input: Batch) -> Result<Batch> {
    let mut out = Output { batch: Batch::new(input.lane().clone()), transaction: None };
    out.batch.text.reserve(input.text.len());
    transform.apply(&input, &mut out).await?;
    out.batch.marks = input.marks;
    out.batch.mid_transaction = input.mid_transaction;
    out.batch.more_follows = input.more_follows;
    Ok(out.batch)
}

/// A step that calls `step` with each change.
pub fn map(step: impl Fn(Change<'_>, &mut Output) -> Result<()> + Send + Sync + 'static) -> impl Transform {
    Closure(step)
}

/// A step that keeps the changes for which `keep` is true.
pub fn filter(keep: impl Fn(Change<'_>) -> Result<bool> + Send + Sync + 'static) -> impl Transform {
    map(move |change, out| if keep(change)? { out.keep(change) } else { Ok(()) })
}

struct Closure<F>(F);

#[async_trait]
impl<F: Fn(Change<'_>, &mut Output) -> Result<()> + Send + Sync + 'static> Transform for Closure<F> {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        input.iter().try_for_each(|change| (self.0)(change, out))
    }
}
