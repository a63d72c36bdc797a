//! Takes the rows that an end reads through the steps, and hashes them.
//!
//! A row has two 64-bit hashes: one of all its cells, and its *id*, which is that of its key, or of the whole row in a
//! table without one. Neither leaves the process.

use std::sync::Arc;

use super::Key;
use super::forms::{Form, hash};
use super::route::Route;
use crate::{Batch, Draft, Error, Offset, Op, Result, Row, Table, Transform, transform};

/// Small enough to stay in the processor's cache.
const BATCH_BYTES: usize = 128 << 10;
/// How many characters name a row that has no key.
const ROW_LABEL: usize = 200;

/// What one end's rows go through.
#[derive(Clone, Copy)]
pub(super) struct Way<'a> {
    pub(super) route: &'a Route,
    pub(super) forms: &'a [Form],
    /// `None` for the target, whose rows have been through them.
    pub(super) steps: Option<&'a [Arc<dyn Transform>]>,
}

/// What came of a row that was read.
pub(super) enum Seen<'a> {
    Row(Hashed<'a>),
    /// The source or a step rejects it. Its id and key are known if the steps leave the key alone.
    Rejected(Option<(u64, Key)>, Error),
}

pub(super) struct Hashed<'a> {
    pub(super) id: u64,
    pub(super) hash: u64,
    pub(super) version: u64,
    pub(super) row: Row<'a>,
    pub(super) place: Option<&'a String>,
    forms: &'a [Form],
}

pub(super) type Visit<'a> = &'a mut (dyn FnMut(Seen<'_>) + Send);

/// Where [`Rows::read`](super::Rows::read) puts rows. For each it calls [`start`](Self::start), fills and finishes the
/// draft, and awaits [`pass`](Self::pass).
pub struct Sink<'a> {
    way: Way<'a>,
    table: &'a Arc<Table>,
    batch: Batch,
    places: Vec<String>,
    /// By index in the batch.
    rejected: Vec<(u32, Error)>,
    visit: Visit<'a>,
}

impl<'a> Sink<'a> {
    pub(super) fn new(way: Way<'a>, visit: Visit<'a>) -> Self {
        let table = if way.steps.is_some() { &way.route.source } else { &way.route.result };
        Self { way, table, batch: Batch::new("verify"), places: Vec::new(), rejected: Vec::new(), visit }
    }

    /// Starts a row. Its `version` changes with every write to it, even one that restores earlier values. That is
    /// needed only for suspects, and is 0 where the server has no such thing.
    #[inline]
    pub fn start(&mut self, version: u64) -> Draft<'_> {
        self.batch.start(Op::Read, self.table, Offset::default()).at(version)
    }

    /// Says how the end finds the last row again while it holds a lock. It does so for every row or for none.
    pub fn place(&mut self, place: &str) {
        self.places.push(place.into());
    }

    /// Says that the last row has a value that cannot be read, for which its cell only stands in. A source rejects such
    /// a row, and in a target it equals no other.
    pub fn reject(&mut self, error: Error) {
        self.rejected.push((self.batch.len() as u32 - 1, error));
    }

    /// Hands on the rows so far, if they are enough.
    #[inline]
    pub async fn pass(&mut self) -> Result<()> {
        if self.batch.size() < BATCH_BYTES { Ok(()) } else { self.flush().await }
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        let (Way { route, forms, steps }, mut read) = (self.way, self.batch.take());
        let (mut rejected, places) = (std::mem::take(&mut self.rejected), std::mem::take(&mut self.places));
        let mut stepped = None;
        for (index, step) in steps.unwrap_or_default().iter().enumerate() {
            let (output, refusals) =
                transform::run(step.as_ref(), stepped.as_mut().unwrap_or(&mut read), false).await?;
            rejected.extend(refusals.into_iter().map(|(origin, error)| {
                let (place, name) = error.step().unwrap_or((0, step.name()));
                let by = transform::label(&steps.unwrap_or_default()[..index], place, name);
                (origin, error.context(by))
            }));
            stepped = Some(output);
        }
        rejected.sort_by_key(|(origin, _)| *origin);
        rejected.dedup_by_key(|(origin, _)| *origin);

        let (key, mut buffer) = (&route.result.key, Vec::new());
        for change in stepped.as_ref().unwrap_or(&read) {
            let (origin, Some(row)) = (change.entry.origin, change.after()) else { continue };
            let is_rejected = rejected.binary_search_by_key(&origin, |(origin, _)| *origin).is_ok();
            if is_rejected && steps.is_some() {
                continue;
            }
            buffer.clear();
            row.cells().zip(forms).for_each(|(cell, form)| form.write(cell.value(), &mut buffer));
            buffer.extend(is_rejected.then_some(0));
            let hash = hash(&buffer);
            let id = if key.is_empty() { hash } else { self.way.id(row, key, &mut buffer) };
            let (version, place) = (change.log_position(), places.get(origin as usize));
            (self.visit)(Seen::Row(Hashed { id, hash, version, row, place, forms }));
        }
        for (origin, error) in rejected.into_iter().filter(|_| steps.is_some()) {
            let known = route.key_origins().zip(read.get(origin).after());
            let known = known.map(|(at, row)| (self.way.id(row, &at, &mut buffer), key_text(row, &at, key, forms)));
            (self.visit)(Seen::Rejected(known, error));
        }
        Ok(())
    }
}

impl Way<'_> {
    /// The id of a row that has the key's cells `at` these indexes.
    #[inline]
    fn id(&self, row: Row<'_>, at: &[usize], buffer: &mut Vec<u8>) -> u64 {
        buffer.clear();
        for (&at, &column) in at.iter().zip(&self.route.result.key) {
            self.forms[column].write(row.cell(at).value(), buffer);
        }
        hash(buffer)
    }
}

fn key_text(row: Row<'_>, at: &[usize], key: &[usize], forms: &[Form]) -> Key {
    let texts = at.iter().zip(key).map(|(&at, &column)| forms[column].key(row.cell(at).value().unwrap_or_default()));
    texts.map(str::to_owned).collect()
}

impl Hashed<'_> {
    /// Its key, or without one the start of its text, such as `(1,,"a b")`.
    pub(super) fn key(&self) -> Key {
        let key = &self.row.table().key;
        if !key.is_empty() {
            return key_text(self.row, key, key, self.forms);
        }
        let start = |text: &str| text.chars().take(ROW_LABEL).collect::<String>();
        let cells = self.row.cells().map(|cell| match cell.value().map(start) {
            Some(text) if text.is_empty() || text.contains([',', '"', '(', ')', ' ']) => {
                format!("\"{}\"", text.replace('"', "\"\""))
            }
            text => text.unwrap_or_default(),
        });
        vec![start(&format!("({})", cells.collect::<Vec<_>>().join(",")))]
    }
}

/// Stands for some rows, in any order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Checksum {
    pub(super) rows: u64,
    sum: u64,
}

impl Checksum {
    #[inline]
    pub(super) fn add(&mut self, hash: u64) {
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(hash));
    }
}
