//! Tells the topic what the targets have done.
//!
//! The targets and the topic cannot commit together, and a target skips in a replay what it has, even if it rejected
//! that. So a rejection is first a dead letter, which is durable before the target's checkpoint passes it, and the
//! letter goes only once its `loading_failed` record is in the topic. An entity that every checkpoint has passed
//! without a letter is loaded. The reporter has a position of its own, from which a replay starts if it is behind.

use std::collections::{BTreeMap, VecDeque};

use super::super::job::{Milestone, Note};
use super::super::record::{self, Lacks, Record};
use super::super::scribe::{self, Scribe};
use super::super::stage::{self, Cursor, Shift};
use super::super::{MigrationStatus, PATIENCE, Topic};
use crate::dead_letters::Letter;
use crate::{Checkpoint, Context, Result, Target};

pub(super) struct Reporter<'a> {
    shift: &'a Shift<'a>,
    writer: Box<dyn Target>,
    reported: Checkpoint,
    scribe: Scribe,
    /// By partition, the answers that are due once the targets are past these offsets.
    expected: BTreeMap<u32, VecDeque<(u64, Record<'static>)>>,
}

/// What the targets have rejected of one entity.
#[derive(Default)]
struct Rejection {
    letters: Vec<String>,
    reason: Option<String>,
    lacks: Lacks,
}

impl<'a> Reporter<'a> {
    pub(super) async fn open(shift: &'a Shift<'a>) -> Result<Self> {
        let (plan, pipeline) = (shift.plan, shift.out.context());
        let (mut writer, context) = (plan.staging.writer("load"), Context::new(pipeline.name()));
        let context = pipeline.shard().map_or(context.clone(), |shard| context.for_shard(shard));
        let held = stage::open(writer.as_mut(), &context).await?;
        let reported = if held.epoch == plan.job.run { held } else { Checkpoint::default() };
        let reported = Checkpoint { epoch: plan.job.run, ..reported };
        let scribe = Scribe::new(plan.staging.as_ref(), "", plan.job.run);
        Ok(Self { shift, writer, reported, scribe, expected: BTreeMap::new() })
    }

    /// Reads a partition from the first entity that a target or the topic has yet to hear of.
    pub(super) async fn cursor(&self, partition: u32) -> Result<Cursor> {
        let (lane, from) = (stage::lane(partition), &self.shift.from);
        let after = [self.reported.get(&lane), from.position(&lane)];
        self.shift.cursor(partition, &after[..if from.is_lasting() { 2 } else { 1 }]).await
    }

    /// Hears of a record on its way to the targets.
    pub(super) fn expect(&mut self, partition: u32, offset: u64, record: &Record<'_>) {
        let mut answer = record.answer(MigrationStatus::Loaded);
        answer.filtered = record.changes.is_none();
        self.expected.entry(partition).or_default().push_back((offset, answer));
    }

    /// Answers every record that the targets are past, and then notes a milestone for each partition.
    pub(super) async fn report(&mut self, milestone: Option<(Milestone, u64)>) -> Result<()> {
        let (shift, mut letters) = (self.shift, Vec::new());
        let (durable, context) = (shift.out.durable().borrow().clone(), shift.out.context());
        for partition in shift.partitions.clone() {
            if let Some(held) = durable.position(&stage::lane(partition)) {
                self.answer(partition, held.offset.0, &mut letters).await?;
            }
            if let Some((milestone, round)) = milestone {
                self.scribe.note(Note::Passed { milestone, partition, round })?;
            }
        }
        if self.scribe.batch.is_empty() {
            return Ok(());
        }
        self.writer.write(&self.scribe.batch.take()).await?;
        self.writer.commit(&self.reported).await?.await?;
        if let Some(ledger) = &context.letters {
            letters.iter().for_each(|id| ledger.forget(id));
        }
        context.save_rejected().await
    }

    async fn answer(&mut self, partition: u32, held: u64, letters: &mut Vec<String>) -> Result<()> {
        let (lane, mut rejections) = (stage::lane(partition), BTreeMap::<u64, Rejection>::new());
        if let Some(ledger) = &self.shift.out.context().letters {
            ledger.each(|letter| {
                if let Some((offset, nth)) = place(letter, &lane).filter(|(offset, _)| *offset <= held) {
                    rejections.entry(offset).or_default().add(letter, nth);
                }
            });
        }
        let expected = self.expected.entry(partition).or_default();
        let reported = self.reported.get(&lane).map(|position| position.offset.0);
        while let Some((offset, mut answer)) = expected.pop_front_if(|(offset, _)| *offset <= held) {
            answer.time_ms = record::now_ms();
            match rejections.remove(&offset) {
                Some(rejection) => self.scribe.record(&rejection.answer(&answer, letters), [])?,
                None if Some(offset) > reported => self.scribe.record(&answer, [])?,
                None => {}
            }
            self.shift.plan.gaps.remove(&lane, offset);
            self.reported.advance(&lane, &self.shift.position(offset));
        }
        self.answer_late(partition, rejections, letters).await
    }

    /// Answers for the records that a target took, held back, and rejected after all.
    async fn answer_late(
        &mut self,
        partition: u32,
        mut rejections: BTreeMap<u64, Rejection>,
        letters: &mut Vec<String>,
    ) -> Result<()> {
        // After a crash, those that were not answered yet are about to be replayed.
        let reported = self.reported.get(&stage::lane(partition)).map(|position| position.offset.0);
        rejections.retain(|offset, _| Some(*offset) <= reported);
        let Some((&first, _)) = rejections.first_key_value() else { return Ok(()) };
        let mut reader = self.shift.plan.staging.read(Topic::Entities, partition, first).await?;
        while rejections.last_key_value().is_some_and(|(&last, _)| reader.position() <= last) {
            for (offset, value) in reader.next(PATIENCE).await? {
                if let Some(rejection) = rejections.remove(&offset) {
                    self.scribe.record(&rejection.answer(&Record::decode(&value)?, letters), [])?;
                }
            }
        }
        if rejections.is_empty() { Ok(()) } else { Err(record::damaged()) }
    }

    pub(super) async fn close(mut self) {
        self.writer.close().await;
    }
}

impl Rejection {
    fn add(&mut self, letter: &Letter, nth: u32) {
        self.letters.push(letter.id.clone());
        for (target, fate) in &letter.targets {
            self.reason.get_or_insert_with(|| scribe::reason(&fate.by, &fate.reason, fate.column.as_deref()));
            self.lacks.entry(target.clone()).or_default().insert(nth);
        }
    }

    fn answer(self, record: &Record<'_>, letters: &mut Vec<String>) -> Record<'static> {
        let mut answer = record.answer(MigrationStatus::LoadingFailed);
        (answer.reason, answer.lacks) = (self.reason, self.lacks);
        letters.extend(self.letters);
        answer
    }
}

/// The offset of a letter's record if that is in `lane`, and which of the record's changes it is about.
fn place(letter: &Letter, lane: &str) -> Option<(u64, u32)> {
    let (offset, rest) = letter.id.strip_prefix(lane)?.strip_prefix('@')?.split_once(":0#")?;
    Some((offset.parse().ok()?, rest.split_once('~')?.0.parse().ok()?))
}
