//! The second stage: a source that answers each `read` record with what the steps make of it.

use super::job::{Milestone, Note};
use super::record::Record;
use super::scribe::{self, Scribe};
use super::stage::Shift;
use super::{MigrationStatus, PATIENCE, Stage};
use crate::engine::try_steps;
use crate::{Batch, Result};

/// Its position is how many of the extract's notices have been through the steps.
const NOTICES: &str = "notices";

pub(super) async fn run(shift: &Shift<'_>) -> Result<()> {
    let (plan, partition) = (shift.plan, shift.partitions.start);
    let mut cursor = shift.cursor(partition, &[shift.from.position(&super::stage::lane(partition))]).await?;
    let mut scribe = Scribe::new(plan.staging.as_ref(), cursor.lane.clone(), plan.job.run);
    let mut notices = shift.from.position(NOTICES).map_or(0, |position| position.offset.0);
    let usual = shift.out.context().limits().batch_rows;
    let batch_rows = plan.steps.iter().filter_map(|step| step.batch_rows()).fold(usual, usize::min).max(1);
    let (first_round, mut passed) = (plan.job.round(Milestone::Transformed), None);
    while !shift.job(|job| job.has_reached(Milestone::Transformed, first_round)) {
        let (round, is_fed) = shift.job(|job| (job.round(Milestone::Transformed), job.has_ended(Stage::Extract)));
        if shift.is_first() {
            pass_notices(shift, &mut notices).await?;
        }
        let values = cursor.next(PATIENCE).await?;
        let records = shift.waiting(&values, MigrationStatus::Read)?;
        for records in records.chunks(batch_rows) {
            answer(shift, records, &mut scribe).await?;
        }
        if is_fed && passed != Some(round) && cursor.is_through(round).await? {
            let mut scribe = Scribe::new(plan.staging.as_ref(), "", plan.job.run);
            scribe.note(Note::Passed { milestone: Milestone::Transformed, partition, round })?;
            scribe.batch.forget("");
            shift.out.send(scribe.batch).await?;
            passed = Some(round);
        }
    }
    Ok(())
}

async fn answer(shift: &Shift<'_>, records: &[(u64, Record<'_>)], scribe: &mut Scribe) -> Result<()> {
    let mut read = Batch::new(scribe.batch.lane().clone());
    for (offset, record) in records {
        shift.unpack(record, *offset, &mut read).await?;
    }
    if read.len() != records.len() {
        return Err(super::record::damaged());
    }
    let made = try_steps(read, &shift.plan.steps, shift.out.context()).await?;
    let rejected = made.trace.as_ref().map_or(&[][..], |trace| &trace.rejected);
    let mut changes: Vec<_> = made.iter().filter(|change| !change.op().is_notice()).collect();
    changes.sort_by_key(|change| change.entry.origin);
    let mut rest = &changes[..];
    for (origin, (offset, record)) in (0..).zip(records) {
        let own = rest.split_off(..rest.partition_point(|change| change.entry.origin <= origin)).unwrap_or_default();
        scribe.offset = (*offset).into();
        match rejected.binary_search_by_key(&origin, |rejected| rejected.origin).map(|index| &rejected[index]) {
            Ok(rejected) => {
                let mut answer = record.answer(MigrationStatus::TransformationFailed);
                answer.reason = Some(scribe::reason(&rejected.by, rejected.error.cause(), rejected.error.column()));
                scribe.record(&answer, [])?;
            }
            Err(_) => scribe.record(&record.answer(MigrationStatus::Transformed), own.iter().copied())?,
        }
    }
    let mut batch = scribe.batch.take();
    batch.mark(batch.lane().clone(), shift.position(scribe.offset.0));
    batch.set_more_follows(true);
    shift.out.send(batch).await
}

async fn pass_notices(shift: &Shift<'_>, done: &mut u64) -> Result<()> {
    let new = shift.job(|job| job.notices(Stage::Extract).get(*done as usize..).unwrap_or_default().to_vec());
    if new.is_empty() {
        return Ok(());
    }
    let mut read = Batch::new(NOTICES);
    (*done + 1..).zip(&new).try_for_each(|(offset, notice)| notice.push(offset, &mut read))?;
    *done += new.len() as u64;
    let mut scribe = Scribe::new(shift.plan.staging.as_ref(), NOTICES, shift.plan.job.run);
    scribe.offset = (*done).into();
    let made = try_steps(read, &shift.plan.steps, shift.out.context()).await?;
    for change in made.iter().filter(|change| !change.op().is_record()) {
        scribe.notice(Stage::Transform, change, new[change.entry.origin as usize].after)?;
    }
    scribe.batch.mark(NOTICES, scribe.offset);
    shift.out.send(scribe.batch).await
}
