//! Finds the rows that a server refuses, so that the rest can be written.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Batch, Change, Context, Error, Result, Sequel};

/// A search among rows that are tried together behind a savepoint.
///
/// The server does not say which row it refused, so after a refusal each half is tried by itself, in order.
pub struct Culprits<'a> {
    rows: &'a [Change<'a>],
    pipeline: &'a Context,
    follows: &'a mut bool,
    /// What to write in place of a row, if anything, by its index.
    revised: HashMap<usize, Option<Batch>>,
    tried: Range<usize>,
    pending: Vec<Range<usize>>,
}

impl<'a> Culprits<'a> {
    /// `follows` says that a change was rejected since the pipeline handed these over, and is set if another is.
    pub fn new(rows: &'a [Change<'a>], pipeline: &'a Context, follows: &'a mut bool) -> Self {
        let pending = Vec::from_iter(std::iter::once(0..rows.len()));
        Self { rows, pipeline, follows, revised: HashMap::new(), tried: 0..0, pending }
    }

    /// The rows to try next. They count as written unless [`split`](Self::split) or [`reject`](Self::reject) follows.
    pub fn next_part(&mut self) -> Result<Option<Vec<Change<'_>>>> {
        while let Some(range) = self.pending.pop() {
            for index in range.clone().take_while(|_| *self.follows) {
                let Some(change) = self.current(index) else { continue };
                match self.pipeline.sequel(change)? {
                    Sequel::Write => {}
                    Sequel::Upsert => _ = self.revised.insert(index, Some(Batch::upserting(self.rows[index])?)),
                    Sequel::Withhold => _ = self.revised.insert(index, None),
                }
            }
            self.tried = range;
            if self.part().next().is_some() {
                return Ok(Some(self.part().collect()));
            }
        }
        Ok(None)
    }

    /// Says that the server refused one of several rows, and that all are undone.
    pub fn split(&mut self) {
        let middle = self.tried.start.midpoint(self.tried.end);
        self.pending.extend([middle..self.tried.end, self.tried.start..middle]);
    }

    /// Says that the server refused the only row.
    pub fn reject(&mut self, error: Error) -> Result<()> {
        *self.follows = true;
        self.part().next().map_or(Ok(()), |change| self.pipeline.reject_in_order(change, error))
    }

    fn part(&self) -> impl Iterator<Item = Change<'_>> {
        self.tried.clone().filter_map(|index| self.current(index))
    }

    fn current(&self, index: usize) -> Option<Change<'_>> {
        match self.revised.get(&index) {
            None => Some(self.rows[index]),
            Some(batch) => batch.as_ref()?.iter().next(),
        }
    }
}
