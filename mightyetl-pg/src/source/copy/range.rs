//! Reads one range of a table.

use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Error, Feed, Lane, Offset, Op, Position, Result};

use super::plan::TableCopy;
use crate::replication::Scan;
use crate::source::ledger;

/// A row's offset counts the range's rows, and a position's detail is the last key. The end of the range is
/// [`Offset::END`], with the count as its second number.
pub(super) struct Range {
    pub(super) table: Arc<TableCopy>,
    pub(super) index: usize,
    pub(super) lane: Lane,
    /// Where the targets that lack some of it stand, in order.
    pub(super) starts: Vec<Position>,
}

impl Range {
    pub(super) async fn read(&self, reader: &mut Scan, out: &Feed) -> Result<()> {
        self.table.progress.start_range();
        let planning =
            format!("SET LOCAL enable_sort = {}; SET LOCAL max_parallel_workers_per_gather = 0", self.table.may_sort);
        reader.execute(&planning).await?;
        for (index, start) in self.starts.iter().enumerate() {
            let read = self.read_part(start, self.starts.get(index + 1), reader, out).await;
            read.map_err(
                |error| if error.table().is_some() { error } else { error.in_table(&self.table.shape.table.name) },
            )?;
        }
        self.table.progress.finish_range(out.context());
        Ok(())
    }

    /// Reads from `start` to the end of the range, or else to `next`, where another target stands.
    ///
    /// Under a new snapshot, the rows between two targets need not be as many as they were. They all take the offset
    /// of the target ahead, which so skips exactly those. The one behind counts its way there in the second number.
    async fn read_part(&self, start: &Position, next: Option<&Position>, reader: &mut Scan, out: &Feed) -> Result<()> {
        let TableCopy { shape, plan, progress, .. } = &*self.table;
        let key_of = |position: &Position| position.detail.is_some().then(|| ledger::decode(position)).transpose();
        let after = key_of(start)?.or_else(|| Some(plan.bounds[self.index.checked_sub(1)?].clone()));
        let last = next.map_or(Ok(None), key_of)?.or_else(|| plan.bounds.get(self.index).cloned());
        reader.start(&self.table.statement(after.as_deref(), last.as_deref())).await?;

        let mut batch = Batch::new(self.lane.clone());
        batch.begin(self.table.transaction.clone());
        let send = async |batch: &mut Batch, position: Position, mid_transaction: bool| {
            batch.mark(self.lane.clone(), position);
            batch.set_mid_transaction(mid_transaction);
            batch.set_more_follows(true);
            let rows = batch.len();
            out.send(batch.take()).await?;
            progress.add(rows, out.context());
            Ok::<_, Error>(())
        };
        let (limits, mut count) = (out.context().limits(), start.offset.0);
        while let Some(fields) = reader.next_row().await? {
            count += 1;
            let mut draft =
                batch.start(Op::Read, &shape.table, next.map_or(count.into(), |next| next.offset)).at(self.table.lsn);
            for (index, field) in fields.clone().enumerate() {
                match field? {
                    Some(bytes) => shape.push(&mut draft, index, shape.text(bytes)?)?,
                    None => draft.push(Cell::Null),
                }
            }
            draft.finish()?;
            if limits.is_full(&batch) {
                let offset =
                    next.map_or(count.into(), |_| Offset(start.offset.0, start.offset.1 + count - start.offset.0));
                if next.is_some_and(|next| offset >= next.offset) {
                    // No offset is left between the two, so the rest of the way is one transaction.
                    send(&mut batch, start.clone(), true).await?;
                } else if self.table.ordered {
                    let fields = fields.map(|field| field?.map(|bytes| shape.text(bytes)).transpose());
                    let fields = fields.collect::<Result<Vec<_>>>()?;
                    let key: Vec<_> = shape.table.key.iter().map(|&index| &fields[index]).collect();
                    send(&mut batch, Position::new(offset, ledger::encode(&key)), false).await?;
                } else {
                    send(&mut batch, offset.into(), false).await?;
                }
            }
        }
        send(&mut batch, next.cloned().unwrap_or(Offset(Offset::END.0, count).into()), false).await
    }
}
