//! Reads a query once, in the order of its key.
//!
//! A position holds the last key, so each key is sent once however the data changes between runs. That needs the key
//! to be unique: a position is never set between two rows that show the same one, and the database is asked about
//! the rows that it alone takes for equal, such as 1.0 and 1.00.

use mightyetl_core::{Batch, Error, Feed, Offset, Op, Position, Result};

use super::database::{Connection, Parameter};
use super::plan::{LANE, Plan, detail, position, send};

/// `starts` is where the targets stand, in order.
pub(super) async fn read(plan: &Plan, starts: &[Position], out: &Feed) -> Result<()> {
    let mut connection = plan.database.connect(false).await?;
    for (index, start) in starts.iter().enumerate().filter(|(_, start)| start.offset != Offset::END) {
        read_part(plan, &mut *connection, start, starts.get(index + 1), out).await?;
    }
    connection.close().await;
    Ok(())
}

/// Reads from `start` to the end, or else to `next`, where another target stands.
///
/// The rows between two targets need not be as many as they were. They all take the offset of the target ahead, which
/// so skips exactly those. The one behind counts its way there in the second number.
async fn read_part(
    plan: &Plan,
    connection: &mut dyn Connection,
    start: &Position,
    next: Option<&Position>,
    out: &Feed,
) -> Result<()> {
    let (mut conditions, mut parameters) = (vec!["true".to_owned()], Vec::new());
    if let Some(after) = detail::<Vec<Parameter>>(start)? {
        check_boundary(plan, connection, &after).await?;
        conditions.push(plan.compare(">", &after, &mut parameters));
    }
    if let Some(last) = next.map_or(Ok(None), detail::<Vec<Parameter>>)? {
        conditions.push(plan.compare("<=", &last, &mut parameters));
    }
    connection.start(&plan.select(&conditions.join(" AND ")), &parameters, &plan.selected).await?;

    // Long strides leave room for a third target to count between the two.
    let stride = if next.is_some_and(|next| next.offset.0 > start.offset.0) { 1 << 32 } else { 1 };
    let (mut batch, mut key, mut reached) = (Batch::new(LANE), Vec::new(), start.offset);
    let (limits, mut count, mut in_batch) = (out.context().limits(), start.offset.0, 0);
    while let Some(rows) = connection.next().await? {
        for (index, row) in rows.batch.iter().filter_map(|change| change.after()).enumerate() {
            let full_at = (in_batch >= limits.batch_rows || limits.is_full(&batch)).then(|| key.clone());
            if !plan.follow(&rows, index, row, &mut key)? {
                return Err(not_unique());
            }
            if let Some(last) = full_at {
                reached = next.map_or(count.into(), |_| Offset(reached.0, reached.1.saturating_add(stride)));
                // If no offset is left between two targets, the rest of the way is one transaction.
                let is_cramped = next.is_some_and(|next| reached >= next.offset);
                batch.set_mid_transaction(is_cramped);
                send(&mut batch, if is_cramped { start.clone() } else { position(reached, &last) }, true, out).await?;
                in_batch = 0;
            }
            (count, in_batch) = (count + 1, in_batch + 1);
            let offset = next.map_or(count.into(), |next| next.offset);
            plan.push(&mut batch, Op::Read, (offset, count), row, rows.faults_of(index).next())?;
        }
    }
    send(&mut batch, next.cloned().unwrap_or(Offset::END.into()), true, out).await
}

/// Fails if going on after `key` would pass over a row.
async fn check_boundary(plan: &Plan, connection: &mut dyn Connection, key: &[Parameter]) -> Result<()> {
    let mut parameters = Vec::new();
    let condition = format!("{} OR {}", plan.compare("=", key, &mut parameters), plan.any_null());
    connection.start(&format!("{} LIMIT 2", plan.select(&condition)), &parameters, &plan.selected).await?;
    let mut found = 0;
    while let Some(rows) = connection.next().await? {
        for (index, row) in rows.batch.iter().filter_map(|change| change.after()).enumerate() {
            plan.follow(&rows, index, row, &mut Vec::new())?;
            found += 1;
        }
    }
    if found > 1 { Err(not_unique()) } else { Ok(()) }
}

fn not_unique() -> Error {
    Error::fatal("two rows of the query have the same key")
        .with_remedy("remove one, or set `key` to columns that tell the rows apart, or leave it out")
}
