//! The third stage: a source that gives the targets what was transformed, and tells the topic what became of it.
//!
//! The partitions meet twice. No row is written before the tables are emptied, if they have to be. And no target hears
//! that the job has finished before every row is written: only then can it add foreign keys, or give up on an entry
//! whose parent has not come.

mod report;
mod target;

use futures_util::future::try_join_all;

use self::report::Reporter;
pub(crate) use self::target::{Gaps, Loading};
use super::job::Milestone;
use super::stage::{Cursor, Shift};
use super::{MigrationStatus, PATIENCE, Stage};
use crate::{Batch, Error, Op, Result};

pub(super) async fn run(shift: &Shift<'_>) -> Result<()> {
    let first_round = shift.plan.job.round(Milestone::Loaded);
    shift.out.context().report(|status| {
        // This is how targets tell a table that is being filled.
        status
            .copies
            .extend(shift.plan.job.catalog().tables.iter().map(|it| (it.name.to_string(), Default::default())));
    });
    let mut reporter = Reporter::open(shift).await?;
    let mut cursors = try_join_all(shift.partitions.clone().map(|partition| reporter.cursor(partition))).await?;
    let empties = shift.plan.job.header.as_ref().is_some_and(|header| header.empties);
    let mut told = 0;
    if empties {
        prepare(shift, &mut reporter, &mut told).await?;
    }
    let (mut written, mut loaded, mut patience) = (None, None, PATIENCE);
    while !shift.job(|job| job.has_reached(Milestone::Loaded, first_round)) {
        let (round, is_fed) = shift.job(|job| (job.round(Milestone::Loaded), job.has_ended(Stage::Transform)));
        if loaded.is_some_and(|loaded| loaded != round) {
            return Err(Error::transient("a retry has sent further entities"));
        }
        if !empties {
            refuse_truncates(shift)?;
            announce(shift, &mut told).await?;
        }
        let values = try_join_all(cursors.iter_mut().map(|cursor| cursor.next(patience))).await?;
        patience = if values.iter().all(Vec::is_empty) { PATIENCE } else { Default::default() };
        for (cursor, values) in cursors.iter().zip(values) {
            send(shift, cursor, &values, &mut reporter).await?;
        }
        reporter.report(None).await?;

        if is_fed
            && written != Some(round)
            && try_join_all(cursors.iter_mut().map(|it| it.is_through(round))).await?.into_iter().all(|is| is)
        {
            shift.out.flush().await?;
            reporter.report(Some((Milestone::Written, round))).await?;
            written = Some(round);
        }
        if written == Some(round) && loaded.is_none() && shift.job(|job| job.has_reached(Milestone::Written, round)) {
            tell(shift, "endings", 0, |op| matches!(op, Op::Ready | Op::Drop)).await?;
            shift.out.finish().await?;
            reporter.report(Some((Milestone::Loaded, round))).await?;
            loaded = Some(round);
        }
    }
    reporter.close().await;
    Ok(())
}

async fn send(
    shift: &Shift<'_>,
    cursor: &Cursor,
    values: &[(u64, Vec<u8>)],
    reporter: &mut Reporter<'_>,
) -> Result<()> {
    let records = shift.waiting(values, MigrationStatus::Transformed)?;
    let mut batch = Batch::new(cursor.lane.clone());
    for (index, (offset, record)) in records.iter().enumerate() {
        let first = batch.len() as u32;
        shift.unpack(record, *offset, &mut batch).await?;
        shift.plan.gaps.set(&cursor.lane, *offset, first, &record.lacks);
        reporter.expect(cursor.partition, *offset, record);
        if index + 1 == records.len() || shift.out.context().limits().is_full(&batch) {
            batch.mark(cursor.lane.clone(), shift.position(*offset));
            batch.set_more_follows(true);
            shift.out.send(batch.take()).await?;
        }
    }
    Ok(())
}

/// Waits until the first partition has had the tables emptied.
async fn prepare(shift: &Shift<'_>, reporter: &mut Reporter<'_>, told: &mut usize) -> Result<()> {
    if shift.is_first() {
        tracing::info!("this job may empty tables, so the load waits until all is transformed");
        shift.wait_for(|job| job.has_reached(Milestone::Transformed, 0)).await;
        announce(shift, told).await?;
        shift.out.flush().await?;
        reporter.report(Some((Milestone::Prepared, 0))).await?;
    }
    shift.wait_for(|job| job.has_reached(Milestone::Prepared, 0)).await;
    Ok(())
}

async fn announce(shift: &Shift<'_>, told: &mut usize) -> Result<()> {
    *told = tell(shift, "notices", *told, |op| matches!(op, Op::Schema | Op::Truncate)).await?;
    Ok(())
}

/// Has the first partition send some of the notices after the first `told`, and says how many there are.
async fn tell(shift: &Shift<'_>, lane: &str, told: usize, wanted: fn(Op) -> bool) -> Result<usize> {
    let mut batch = Batch::new(lane);
    let count = shift.job(|job| {
        let notices = job.notices(Stage::Transform);
        let mut new = (1..).zip(notices).skip(told).filter(|(_, notice)| shift.is_first() && wanted(notice.op));
        new.try_for_each(|(offset, notice)| notice.push(offset, &mut batch)).map(|()| notices.len())
    })?;
    if !batch.is_empty() {
        batch.set_more_follows(true);
        shift.out.send(batch).await?;
    }
    Ok(count)
}

fn refuse_truncates(shift: &Shift<'_>) -> Result<()> {
    shift.job(|job| match job.notices(Stage::Transform).iter().find(|notice| notice.op == Op::Truncate) {
        None => Ok(()),
        Some(notice) => Err(Error::fatal("the source has started a table over, of which rows may have been loaded")
            .in_table(&notice.table.name)
            .with_remedy("start over with `mightyetl run FILE --again`")),
    })
}
