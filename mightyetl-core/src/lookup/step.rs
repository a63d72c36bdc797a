//! Runs the lookups of a batch, and then joins their answers to its records in order.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;

use super::cache::Cache;
use super::join::Join;
use super::{Found, Lookup, LookupOptions, NoMatch};
use crate::steps::{names_table, repeated, unsent};
use crate::{Batch, Cell, Change, Column, Error, ErrorKind, Op, Output, Result, Table, Transform, value};

/// Changes that share an offset share a batch, so a batch's answers are all in memory at once.
const MAX_BATCH_BYTES: usize = 128 << 20;
/// Enough that the last lookups of a batch seldom run alone.
const ROWS_PER_SLOT: usize = 16;

/// A step that runs a [`Lookup`] for each record, and adds the columns that it finds.
///
/// Lookups run concurrently, and records keep their order. A delete is not looked up, nor is an update that leaves
/// every field unsent: their found columns are unchanged. [`LookupOptions`] has the rest.
pub struct LookupStep<L> {
    name: String,
    fields: Vec<String>,
    lookup: L,
    options: LookupOptions,
    /// Shared by the lanes, whose batches may come at once.
    slots: Semaphore,
    cache: Cache,
    join: Mutex<Join>,
}

/// What is known of one change. `None` if there was nothing to look up.
type Answer = Option<Result<Arc<Found>>>;

impl<L: Lookup> LookupStep<L> {
    /// The step `name`, which gives `lookup` these columns of each record, in this order.
    pub fn new(
        name: &str,
        fields: impl IntoIterator<Item = impl Into<String>>,
        lookup: L,
        options: LookupOptions,
    ) -> Self {
        Self {
            name: name.into(),
            fields: fields.into_iter().map(Into::into).collect(),
            lookup,
            slots: Semaphore::new(options.concurrency.into()),
            cache: Cache::new(options.cache, options.cache_ttl),
            join: Mutex::new(Join::new(options.clone())),
            options,
        }
    }

    /// Says that at most this many lookups can be made in a second, so that batches stay a few seconds long.
    pub fn paced(mut self, per_second: f64) -> Self {
        let usual = self.rows_at_once();
        self.options.batch_rows.get_or_insert(((2.0 * per_second) as usize).clamp(1, usual));
        self
    }

    fn rows_at_once(&self) -> usize {
        self.options.batch_rows.unwrap_or(ROWS_PER_SLOT * usize::from(self.options.concurrency)).max(1)
    }

    fn selects(&self, table: &Table) -> bool {
        self.options.table.as_deref().is_none_or(|option| names_table(option, &table.name))
    }

    fn applies(&self, change: Change<'_>) -> bool {
        !matches!(change.op(), Op::Message | Op::Publish | Op::Drop) && self.selects(change.table())
    }

    fn places(&self, table: &Table) -> Result<Vec<usize>> {
        self.fields.iter().map(|field| table.find_column(field)).collect()
    }

    /// The values to look up, as the one row of a batch.
    fn values(&self, change: Change<'_>) -> Result<Option<Batch>> {
        let Some(row) = change.after().filter(|_| self.applies(change)) else { return Ok(None) };
        let (table, places) = (row.table(), self.places(row.table())?);
        let cells = places.iter().map(|&place| row.cell(place));
        if change.op() == Op::Update
            && let Some(missing) = cells.clone().position(|cell| cell == Cell::Unchanged)
        {
            // Where records are dropped, only a lookup can tell whether this one is.
            let needless = self.options.no_match != NoMatch::Drop && cells.clone().all(|cell| cell == Cell::Unchanged);
            return if needless { Ok(None) } else { Err(unsent(&self.fields[missing])) };
        }
        let mut fields = Table::new(table.name.clone(), places.iter().map(|&place| table.columns[place].clone()));
        // Outside an update, an unchanged cell is a key that a JSON record lacks.
        let mut cells: Vec<_> = cells.map(|cell| cell.value().map(Cow::Borrowed)).collect();
        // An attribute is an array as soon as one entry repeats it, which must not change what the others look up.
        for (column, cell) in fields.columns.iter_mut().zip(&mut cells).filter(|_| repeated::has_entries(table)) {
            if let Some(element) = repeated::element(&column.ty).cloned() {
                *column = Column::new(&column.name, element);
                if let Some(Cow::Borrowed(array)) = *cell {
                    *cell = value::elements(array, b',').next().transpose()?;
                }
            }
        }
        let mut values = Batch::new(change.batch.lane().clone());
        values.push(Op::Read, &Arc::new(fields), change.offset(), cells.iter().map(Option::as_deref))?;
        Ok(Some(values))
    }

    async fn answer(&self, change: Change<'_>) -> Result<Option<Arc<Found>>> {
        let Some(values) = self.values(change)? else { return Ok(None) };
        let values = values.iter().next().and_then(Change::after).expect("the batch has the one row");
        let find = async {
            let _slot = self.slots.acquire().await.expect("the semaphore is never closed");
            let found = self.lookup.find(values).await?;
            Found::check_size(found.size()).map(|()| found)
        };
        self.cache.get(values, find).await.map(Some)
    }

    async fn answers(&self, input: &Batch) -> Result<Vec<Answer>> {
        let changes: Vec<_> = input.iter().collect();
        let changes = &changes;
        // Out of order, so that one slow lookup does not hold up those behind it.
        let mut lookups = stream::iter(0..changes.len())
            .map(|index| async move { (index, self.answer(changes[index]).await.transpose()) })
            .buffer_unordered(self.options.concurrency.into());
        let (mut answers, mut bytes) = (vec![None; changes.len()], 0);
        while let Some((index, answer)) = lookups.next().await {
            match &answer {
                Some(Ok(found)) => bytes += found.size(),
                Some(Err(error)) if error.kind() != ErrorKind::Record => return Err(error.clone()),
                _ => {}
            }
            if bytes > MAX_BATCH_BYTES {
                return Err(too_large());
            }
            answers[index] = answer;
        }
        Ok(answers)
    }
}

#[async_trait]
impl<L: Lookup> Transform for LookupStep<L> {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        let mut answers = self.answers(input).await?;
        let mut join = self.join.lock().expect("nothing panics under this lock");
        // Learning first gives the whole batch one table.
        for answer in answers.iter_mut().flatten() {
            if let Some(error) = answer.as_ref().ok().and_then(|found| join.learn(found).err()) {
                *answer = Err(error);
            }
        }
        let mut bytes = 0;
        for (change, answer) in input.iter().zip(answers) {
            if !self.applies(change) {
                out.keep(change)?;
                continue;
            }
            match answer.transpose().and_then(|found| join.emit(change, found.as_deref(), out)) {
                Ok(emitted) => bytes += emitted,
                Err(error) if error.kind() == ErrorKind::Record => out.reject(change, error)?,
                Err(error) => return Err(error),
            }
            if bytes > MAX_BATCH_BYTES {
                return Err(too_large());
            }
        }
        Ok(())
    }

    fn reshape(&self, table: &Arc<Table>) -> Result<Option<Arc<Table>>> {
        if self.selects(table) { self.places(table).map(|_| None) } else { Ok(Some(table.clone())) }
    }

    fn batch_rows(&self) -> Option<usize> {
        Some(self.rows_at_once())
    }

    fn name(&self) -> &str {
        &self.name
    }
}

fn too_large() -> Error {
    Error::fatal("the lookups of one batch find more than 128 MiB")
        .with_remedy("lower `lookup.batch_rows`, or narrow the lookup")
}
