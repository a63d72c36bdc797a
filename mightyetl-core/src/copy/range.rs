//! Reads one range of a table.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::ledger::Plan;
use super::notices::Schema;
use super::progress::Progress;
use super::{decode, encode};
use crate::{Batch, Draft, Feed, Lane, Offset, Op, Position, Result, Resume, Table, Transaction};

/// A connection that sees a copy's snapshot.
#[async_trait]
pub trait Reader: Send + Sized + 'static {
    /// All that it needs to know of a table.
    type Query: Send + Sync + 'static;

    /// Adds the rows with the keys after `after`, up to and including `last`, in the order of the key if the table is
    /// [ordered](super::Found::ordered). It [sends](Rows::send) them whenever they [are many](Rows::is_full).
    async fn read(
        &mut self,
        query: &Self::Query,
        after: Option<&[String]>,
        last: Option<&[String]>,
        rows: &mut Rows<'_>,
    ) -> Result<()>;

    /// Lets go of the snapshot.
    async fn close(self) {}
}

/// All that the readers need to know of one table.
pub(super) struct TableCopy<Q> {
    pub(super) schema: Schema,
    pub(super) plan: Plan,
    pub(super) lanes: Vec<Lane>,
    pub(super) transaction: Transaction,
    pub(super) at: u64,
    pub(super) progress: Progress,
    pub(super) ordered: bool,
    pub(super) query: Q,
}

impl<Q> TableCopy<Q> {
    /// The ranges that some target still lacks.
    pub(super) fn ranges(self: &Arc<Self>, held: &Resume) -> Vec<Range<Q>> {
        let range = |(index, lane): (usize, &Lane)| {
            let mut starts: Vec<_> =
                held.checkpoints().map(|held| held.get(lane).cloned().unwrap_or_default()).collect();
            starts.retain(|position| position.offset < Offset::END);
            starts.sort_by_key(|position| position.offset);
            starts.dedup_by_key(|position| position.offset);
            (!starts.is_empty()).then(|| Range { table: self.clone(), index, lane: lane.clone(), starts })
        };
        self.lanes.iter().enumerate().filter_map(range).collect()
    }
}

/// The detail of a position in a range.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reached {
    /// The last key. Empty at the start and at the end.
    key: Vec<String>,
    /// The latest snapshot under which a partner read rows of the range, or 0.
    pub(super) overlap_until: u64,
}

impl Reached {
    /// A range that no partner has read stores only its key.
    pub(super) fn at(position: &Position) -> Result<Self> {
        match &position.detail {
            None => Ok(Self::default()),
            Some(detail) if detail.starts_with('[') => Ok(Self { key: decode(position)?, overlap_until: 0 }),
            Some(_) => decode(position),
        }
    }

    fn position(&self, offset: Offset) -> Position {
        match self.overlap_until {
            0 if self.key.is_empty() => offset.into(),
            0 => Position::new(offset, encode(&self.key)),
            _ => Position::new(offset, encode(self)),
        }
    }

    fn key(&self) -> Option<&[String]> {
        Some(&*self.key).filter(|key| !key.is_empty())
    }
}

/// A row's offset counts the range's rows. The end of the range is [`Offset::END`], with the count as its second
/// number.
pub(super) struct Range<Q> {
    pub(super) table: Arc<TableCopy<Q>>,
    pub(super) index: usize,
    pub(super) lane: Lane,
    /// Where the targets that lack some of it stand, in order.
    pub(super) starts: Vec<Position>,
}

impl<Q: Send + Sync> Range<Q> {
    pub(super) async fn read(&self, reader: &mut impl Reader<Query = Q>, out: &Feed) -> Result<()> {
        self.table.progress.start();
        for (index, start) in self.starts.iter().enumerate() {
            let read = self.read_part(start, self.starts.get(index + 1), reader, out).await;
            read.map_err(
                |error| if error.table().is_some() { error } else { error.in_table(&self.table.schema.table.name) },
            )?;
        }
        self.table.progress.add(self.index, 0, true, out.context());
        Ok(())
    }

    /// Reads from `start` to the end of the range, or else to `next`, where another target stands.
    ///
    /// Under a new snapshot, the rows between two targets need not be as many as they were. They all take the offset
    /// of the target ahead, which so skips exactly those. The one behind counts its way there in the second number.
    async fn read_part(
        &self,
        start: &Position,
        next: Option<&Position>,
        reader: &mut impl Reader<Query = Q>,
        out: &Feed,
    ) -> Result<()> {
        let TableCopy { schema, plan, progress, transaction, at, query, ordered, .. } = &*self.table;
        let (from, to) = (Reached::at(start)?, next.map(Reached::at).transpose()?.unwrap_or_default());
        let after = from.key().or_else(|| Some(&plan.bounds[self.index.checked_sub(1)?]));
        let last = to.key().or_else(|| Some(plan.bounds.get(self.index)?));
        let overlap_until = from.overlap_until.max(if out.context().is_partner() { *at } else { 0 });

        let mut batch = Batch::new(self.lane.clone());
        batch.begin(transaction.clone());
        let (table, range, count) = (&schema.table, self.index, start.offset.0);
        let (at, ordered) = (*at, *ordered);
        let mut rows = Rows { batch, table, at, ordered, start, next, count, overlap_until, progress, range, out };
        reader.read(query, after, last, &mut rows).await?;
        let end = Reached { key: Vec::new(), overlap_until }.position(Offset(Offset::END.0, rows.count));
        rows.send_at(next.cloned().unwrap_or(end), false).await
    }
}

/// Takes a [`Reader`]'s rows to the targets.
pub struct Rows<'a> {
    batch: Batch,
    table: &'a Arc<Table>,
    at: u64,
    ordered: bool,
    start: &'a Position,
    next: Option<&'a Position>,
    count: u64,
    overlap_until: u64,
    progress: &'a Progress,
    range: usize,
    out: &'a Feed,
}

impl Rows<'_> {
    /// Starts the next row.
    #[inline]
    pub fn start(&mut self) -> Draft<'_> {
        let offset = self.next_offset();
        self.batch.start(Op::Read, self.table, offset).at(self.at)
    }

    /// Counts a row that the reader adds to the [batch](Self::batch) itself, or rejects there, and gives its offset.
    #[inline]
    pub fn next_offset(&mut self) -> Offset {
        self.count += 1;
        self.next.map_or(self.count.into(), |next| next.offset)
    }

    /// The rows that are not yet sent.
    #[inline]
    pub fn batch(&mut self) -> &mut Batch {
        &mut self.batch
    }

    /// Whether it is time to [send](Self::send).
    #[inline]
    pub fn is_full(&self) -> bool {
        self.out.context().limits().is_full(&self.batch)
    }

    /// Sends the rows so far. `key` is that of the last, in the form in which the reader wants it back.
    pub async fn send(&mut self, key: Vec<String>) -> Result<()> {
        let from = self.start.offset;
        let offset = self.next.map_or(self.count.into(), |_| Offset(from.0, from.1 + self.count - from.0));
        if self.next.is_some_and(|next| offset >= next.offset) {
            // No offset is left between the two, so the rest of the way is one transaction.
            return self.send_at(self.start.clone(), true).await;
        }
        let key = if self.ordered { key } else { Vec::new() };
        self.send_at(Reached { key, overlap_until: self.overlap_until }.position(offset), false).await
    }

    async fn send_at(&mut self, position: Position, mid_transaction: bool) -> Result<()> {
        let batch = &mut self.batch;
        batch.mark(batch.lane().clone(), position);
        batch.set_mid_transaction(mid_transaction);
        batch.set_more_follows(true);
        let rows = batch.len() + batch.unparsed.len();
        self.out.send(batch.take()).await?;
        self.progress.add(self.range, rows as u64, false, self.out.context());
        Ok(())
    }
}
