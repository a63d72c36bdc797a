//! Reads one range of a table through COPY.

use std::borrow::Cow;
use std::sync::Arc;

use futures_util::TryStreamExt;
use mightyetl_core::{Batch, Cell, Error, Feed, Lane, Offset, Op, Position, Result};
use tokio_postgres::Client;

use super::plan::TableCopy;
use crate::error::from_sql;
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
    pub(super) async fn read(&self, reader: &Client, out: &Feed) -> Result<()> {
        self.table.progress.start_range();
        let planning =
            format!("SET LOCAL enable_sort = {}; SET LOCAL max_parallel_workers_per_gather = 0", self.table.may_sort);
        reader.batch_execute(&planning).await.map_err(from_sql)?;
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
    async fn read_part(&self, start: &Position, next: Option<&Position>, reader: &Client, out: &Feed) -> Result<()> {
        let TableCopy { shape, plan, progress, .. } = &*self.table;
        let key_of = |position: &Position| position.detail.is_some().then(|| ledger::decode(position)).transpose();
        let after = key_of(start)?.or_else(|| Some(plan.bounds[self.index.checked_sub(1)?].clone()));
        let last = next.map_or(Ok(None), key_of)?.or_else(|| plan.bounds.get(self.index).cloned());
        let lines =
            reader.copy_out(&self.table.statement(after.as_deref(), last.as_deref())).await.map_err(from_sql)?;
        let mut lines = std::pin::pin!(lines);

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
        // The server sends each row as one message. A result that is cut short is an error, not an end.
        while let Some(line) = lines.try_next().await.map_err(from_sql)? {
            let line = shape.text(&line)?.strip_suffix('\n').ok_or_else(|| Error::fatal("COPY sent part of a row"))?;
            count += 1;
            let mut draft =
                batch.start(Op::Read, &shape.table, next.map_or(count.into(), |next| next.offset)).at(self.table.lsn);
            for (index, field) in fields(line).take(shape.table.columns.len()).enumerate() {
                match field {
                    Some(text) => shape.push(&mut draft, index, &text)?,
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
                    let fields: Vec<_> = fields(line).collect();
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

/// The fields of a row in COPY's text format. `None` is NULL.
#[inline]
fn fields(line: &str) -> impl Iterator<Item = Option<Cow<'_, str>>> {
    let escapes = memchr::memchr(b'\\', line.as_bytes()).is_some();
    let mut start = 0;
    memchr::memchr_iter(b'\t', line.as_bytes()).chain([line.len()]).map(move |end| {
        let field = &line[std::mem::replace(&mut start, end + 1)..end];
        if escapes { unescape(field) } else { Some(Cow::Borrowed(field)) }
    })
}

fn unescape(field: &str) -> Option<Cow<'_, str>> {
    if field == "\\N" {
        return None;
    }
    let (mut text, mut rest) = (String::new(), field);
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let mut chars = escaped.chars();
        text.reserve(rest.len());
        text.push_str(plain);
        text.extend(chars.next().map(|c| match c {
            'b' => '\x08',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            other => other,
        }));
        rest = chars.as_str();
    }
    Some(if text.is_empty() { Cow::Borrowed(rest) } else { Cow::Owned(text + rest) })
}
