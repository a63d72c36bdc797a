//! Sends failed entities round again, by appending a copy of the record that the failed stage was given.
//!
//! Its writer shuts out any other retry before it reads the topic, and an entity that has been sent is no longer
//! failed. So a retry that is run twice, or killed and run again, sends each entity once.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::census::{Fate, Fates};
use super::job::{Job, Note};
use super::mend::{self, Unread};
use super::record::{self, Effect, Lacks, Record};
use super::scribe::Scribe;
use super::{MigrationStatus, PATIENCE, Stage, Staging, Topic, stage};
use crate::{Checkpoint, Context, Error, Result, Source, Target};

/// What [`Pipeline::resend_failed`](crate::Pipeline::resend_failed) did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Resent {
    /// Entities that wait for the steps again.
    pub to_transform: u64,
    /// Entities that wait for the targets again.
    pub to_load: u64,
    /// Why records that the source could not parse were not sent, if some were not.
    pub unread: Option<Error>,
    /// Those of the last two stages that had been run before.
    pub stages: Vec<Stage>,
}

/// A record to send again.
struct Pick {
    attempt: u32,
    lacks: Lacks,
    /// Tells the picks of one entity, and whether this is its last.
    entity: (u64, bool),
}

/// The retry's own writer.
pub(super) struct Sender {
    writer: Box<dyn Target>,
    pub(super) scribe: Scribe,
    /// The earliest stage that it has written for since its last commit.
    pub(super) from: Option<Stage>,
}

impl Sender {
    pub(super) async fn commit(&mut self) -> Result<()> {
        let Some(from) = self.from.take() else { return Ok(()) };
        self.scribe.note(Note::Retried { from })?;
        self.writer.write(&self.scribe.batch.take()).await?;
        self.writer.commit(&Checkpoint::default()).await?.await
    }
}

pub(crate) async fn resend(staging: &dyn Staging, source: &mut Box<dyn Source>, context: &Context) -> Result<Resent> {
    let (name, mut resent) = (context.name(), Resent::default());
    if Job::read(staging, name, false).await?.partitions()? == 0 {
        return Ok(resent);
    }
    let mut writer = staging.writer("retry");
    stage::open(writer.as_mut(), &Context::new(name)).await?;
    let job = Job::read(staging, name, false).await?;
    let mut sender = Sender { writer, scribe: Scribe::new(staging, "", job.run), from: None };
    let (mut unread, mut begun) = (Unread::default(), BTreeSet::new());
    for partition in 0..job.partitions()? {
        let (fates, mut picks) = (Fates::read(staging, &job, partition, true).await?, BTreeMap::new());
        for fates in fates.entities() {
            fates.iter().for_each(|fate| unread.consider(fate));
            begun.extend(fates.iter().filter_map(last_stage));
            match pick(fates, &mut picks) {
                Some(Stage::Transform) => resent.to_transform += 1,
                Some(_) => resent.to_load += 1,
                None => {}
            }
        }
        drop(fates);
        copy(staging, partition, picks, &mut sender).await?;
    }
    let (mended, refusal) = mend::mend(staging, &job, source, context, unread, &mut sender).await?;
    sender.writer.close().await;
    (resent.to_transform, resent.unread) = (resent.to_transform + mended, refusal);
    let has_run = |stage: &Stage| job.has_ended(*stage) || begun.last() >= Some(stage);
    resent.stages = [Stage::Transform, Stage::Load].into_iter().filter(has_run).collect();
    Ok(resent)
}

/// The last stage after the extract that has dealt with a record.
fn last_stage(fate: &Fate) -> Option<Stage> {
    match fate.status {
        MigrationStatus::Loaded | MigrationStatus::LoadingFailed => Some(Stage::Load),
        _ if fate.read_at.is_none() || (fate.status, fate.attempt) == (MigrationStatus::Read, 1) => None,
        _ => Some(Stage::Transform),
    }
}

/// Picks, by their offsets, the records to send again for one entity, and says to which stage.
///
/// Changes that amend a failed one are sent again after it, even if they were loaded: it would undo them.
fn pick(fates: &[Fate], picks: &mut BTreeMap<u64, Pick>) -> Option<Stage> {
    let fates = &fates[fates.iter().position(|fate| fate.status.is_failure() && fate.read_at.is_some())?..];
    let is_ordered = fates[0].effect.is_some();
    if is_ordered && fates.iter().any(|fate| fate.status <= MigrationStatus::Transformed) {
        return None;
    }
    let is_wanted = |fate: &&Fate| fate.status.is_failure() || fate.effect == Some(Effect::Amends);
    let wanted: Vec<_> = fates.iter().filter(is_wanted).collect();
    let from_steps = |fate: &Fate| fate.status == MigrationStatus::TransformationFailed;
    let any_from_steps = wanted.iter().any(|fate| from_steps(fate));
    let offset = |fate: &Fate| match from_steps(fate) || is_ordered && any_from_steps {
        true => fate.read_at,
        false => Some(fate.transformed_at),
    };
    let last = wanted.iter().filter_map(|fate| offset(fate)).max();
    for (index, fate) in wanted.iter().enumerate() {
        let Some(offset) = offset(fate) else { continue };
        let failed = fate.failed.as_ref().filter(|_| offset == fate.transformed_at && (index == 0 || !is_ordered));
        let lacks = failed.map(|failed| failed.lacks.clone()).unwrap_or_default();
        let entity = (fates[0].number, Some(offset) == last);
        picks.insert(offset, Pick { attempt: fate.attempt + 1, lacks, entity });
    }
    Some(if any_from_steps { Stage::Transform } else { Stage::Load })
}

async fn copy(staging: &dyn Staging, partition: u32, mut picks: BTreeMap<u64, Pick>, to: &mut Sender) -> Result<()> {
    let Some((&first, _)) = picks.first_key_value() else { return Ok(()) };
    let (mut reader, mut half_sent) = (staging.read(Topic::Entities, partition, first).await?, HashSet::new());
    while picks.last_key_value().is_some_and(|(&last, _)| reader.position() <= last) {
        for (offset, value) in reader.next(PATIENCE).await? {
            let Some(Pick { attempt, lacks, entity: (entity, is_last) }) = picks.remove(&offset) else { continue };
            let mut record = Record::decode(&value)?;
            (record.attempt, record.lacks, record.time_ms) = (attempt, lacks, record::now_ms());
            to.scribe.record(&record, [])?;
            let stage = if record.migration_status == MigrationStatus::Read { Stage::Transform } else { Stage::Load };
            to.from = to.from.into_iter().chain([stage]).min();
            _ = if is_last { half_sent.remove(&entity) } else { half_sent.insert(entity) };
        }
        if half_sent.is_empty() && to.scribe.batch.size() >= COMMIT_BYTES {
            to.commit().await?;
        }
    }
    if picks.is_empty() { to.commit().await } else { Err(record::damaged()) }
}

const COMMIT_BYTES: usize = 4 << 20;
