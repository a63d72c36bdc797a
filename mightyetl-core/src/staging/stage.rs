//! What the two stages that read the topic have in common: their source, its group, and following the notes.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use super::job::Job;
use super::load::Gaps;
use super::record::Record;
use super::{Member, MigrationStatus, PATIENCE, Reader, Stage, Staging, Topic, load, transform};
use crate::{
    Batch, Catalog, Checkpoint, Context, Error, Feed, Group, Holds, Lane, Offset, Phase, Position, Result, Resume,
    Shard, Source, Target, Transform,
};

/// What a process knows when it starts a stage.
pub(crate) struct Plan {
    pub(crate) stage: Stage,
    pub(crate) staging: Arc<dyn Staging>,
    /// The process ends when the round of these notes does.
    pub(crate) job: Job,
    pub(crate) steps: Vec<Arc<dyn Transform>>,
    pub(crate) gaps: Gaps,
}

/// The source of a stage, for one partition or for all.
pub(crate) struct StageSource {
    plan: Arc<Plan>,
    shard: Option<Shard>,
    member: Option<Box<dyn Member>>,
    occupancy: Option<Box<dyn Any + Send + Sync>>,
}

impl StageSource {
    pub(crate) fn new(plan: Arc<Plan>) -> Self {
        Self { plan, shard: None, member: None, occupancy: None }
    }

    async fn part(&mut self) {
        self.occupancy = None;
        if let Some(member) = self.member.take() {
            member.leave().await;
        }
    }
}

#[async_trait]
impl Source for StageSource {
    async fn open(&mut self, pipeline: &Context) -> Result<Catalog> {
        // Targets that cannot write side by side are left to whoever is dealt the one partition of the notes.
        if self.shard.is_none() {
            let member = self.member.insert(self.plan.staging.join(self.plan.stage, Topic::Notes, pipeline).await?);
            let mut ours = member.partitions();
            if ours.borrow().is_empty() {
                pipeline.report(|status| status.phase = Phase::Standby);
            }
            ours.wait_for(|ours| !ours.is_empty()).await.map_err(|_| displaced())?;
        }
        self.occupancy = Some(self.plan.staging.occupy(self.plan.stage, self.shard.map_or(0, |shard| shard.index)));
        let catalog = self.plan.job.catalog();
        // The transform's target is the topic, which has no use for the tables.
        Ok(if self.plan.stage == Stage::Load { catalog } else { Catalog { tables: Vec::new(), ..catalog } })
    }

    async fn run(&mut self, from: Resume, out: &Feed) -> Result<()> {
        let (plan, notes) = (&*self.plan, watch::Sender::new(self.plan.job.clone()));
        let partitions = self.shard.map_or(0..plan.job.partitions()?, |shard| shard.index..shard.index + 1);
        let shift = Shift { plan, partitions, notes: &notes, from, out };
        let ours = self.member.as_ref().map(|member| member.partitions());
        let lost = async {
            match ours {
                Some(mut ours) => _ = ours.wait_for(BTreeSet::is_empty).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            done = transform::run(&shift), if plan.stage == Stage::Transform => done,
            done = load::run(&shift), if plan.stage == Stage::Load => done,
            failed = follow(plan, &notes) => failed,
            () = lost => Err(displaced()),
        }
    }

    fn group(&self) -> Option<Box<dyn Group>> {
        Some(Box::new(Self::new(self.plan.clone())))
    }

    async fn close(&mut self, _: &Resume) {
        self.part().await;
    }
}

#[async_trait]
impl Group for StageSource {
    async fn count(&mut self, _: &Context) -> Result<u32> {
        self.plan.job.partitions()
    }

    async fn join(&mut self, pipeline: &Context) -> Result<watch::Receiver<BTreeSet<u32>>> {
        Ok(self.member.insert(self.plan.staging.join(self.plan.stage, Topic::Entities, pipeline).await?).partitions())
    }

    fn source(&self, shard: Shard) -> Box<dyn Source> {
        Box::new(Self { shard: Some(shard), ..Self::new(self.plan.clone()) })
    }

    async fn has_caught_up(&self, _: Shard, _: &Resume) -> Result<bool> {
        Ok(false)
    }

    async fn leave(&mut self) {
        self.part().await;
    }
}

/// Keeps the notes up to date. It ends only with an error.
async fn follow(plan: &Plan, notes: &watch::Sender<Job>) -> Result<()> {
    let mut reader = plan.staging.read(Topic::Notes, 0, plan.job.position).await?;
    loop {
        for (offset, note) in reader.next(4 * PATIENCE).await? {
            let mut taken = Ok(());
            notes.send_modify(|job| taken = job.take(offset, &note));
            taken?;
            if notes.borrow().run != plan.job.run {
                return Err(Error::fatal("the job was started over while this stage was running")
                    .with_remedy("run the stage again"));
            }
        }
    }
}

/// One attempt at some partitions.
pub(super) struct Shift<'a> {
    pub(super) plan: &'a Plan,
    pub(super) partitions: Range<u32>,
    notes: &'a watch::Sender<Job>,
    pub(super) from: Resume,
    pub(super) out: &'a Feed,
}

impl Shift<'_> {
    pub(super) fn job<T>(&self, look: impl FnOnce(&Job) -> T) -> T {
        look(&self.notes.borrow())
    }

    pub(super) async fn wait_for(&self, is_so: impl FnMut(&Job) -> bool + Send) {
        _ = self.notes.subscribe().wait_for(is_so).await;
    }

    /// Whether it has the partition that also sees to the tables themselves.
    pub(super) fn is_first(&self) -> bool {
        self.partitions.start == 0
    }

    /// A position that only these topics have.
    pub(super) fn position(&self, offset: u64) -> Position {
        Position::new(offset, self.plan.job.header.as_ref().map_or(0, |header| header.made_ms).to_string())
    }

    /// Reads a partition after the least of some positions.
    pub(super) async fn cursor(&self, partition: u32, after: &[Option<&Position>]) -> Result<Cursor> {
        let lane = lane(partition);
        let is_strange = |held: &Position| held.detail != self.position(0).detail;
        if after.iter().copied().chain([self.from.furthest(&lane)]).flatten().any(is_strange) {
            return Err(Error::fatal("a checkpoint is from an earlier staging topic of this name")
                .with_remedy("remove both with `mightyetl drop FILE` and start anew"));
        }
        let from = after.iter().map(|after| after.map_or(0, |after| after.offset.0 + 1)).min().unwrap_or(0);
        let reader = self.plan.staging.read(Topic::Entities, partition, from).await?;
        Ok(Cursor { partition, lane, reader, end: None })
    }

    /// The records among `values` that wait for this stage, each with its offset.
    pub(super) fn waiting<'v>(
        &self,
        values: &'v [(u64, Vec<u8>)],
        status: MigrationStatus,
    ) -> Result<Vec<(u64, Record<'v>)>> {
        let mut records = Vec::new();
        for (offset, value) in values {
            let record = Record::decode(value)?;
            if record.migration_status == status && self.job(|job| job.counts(&record)) {
                records.push((*offset, record));
            }
        }
        Ok(records)
    }

    /// Adds a record's changes to a batch.
    pub(super) async fn unpack(&self, record: &Record<'_>, offset: u64, batch: &mut Batch) -> Result<()> {
        for change in record.changes()? {
            // A transaction does not show in all its partitions at the same moment.
            let table = loop {
                match self.job(|job| job.definitions.get(change.definition).cloned()) {
                    Some(table) => break table,
                    None => self.wait_for(|job| job.definitions.contains_key(change.definition)).await,
                }
            };
            change.push(&table, Offset(offset, 0), batch)?;
        }
        Ok(())
    }
}

/// A stage's place in one partition.
pub(super) struct Cursor {
    pub(super) partition: u32,
    pub(super) lane: Lane,
    reader: Box<dyn Reader>,
    /// A round, and the offset that all its records are below.
    end: Option<(u64, u64)>,
}

impl Cursor {
    pub(super) async fn next(&mut self, patience: Duration) -> Result<Vec<(u64, Vec<u8>)>> {
        self.reader.next(patience).await
    }

    /// Whether it has given all of a round, which the stage before has got through.
    pub(super) async fn is_through(&mut self, round: u64) -> Result<bool> {
        if self.end.is_none_or(|(known, _)| known != round) {
            self.end = Some((round, self.reader.end(true).await?));
        }
        Ok(self.end.is_some_and(|(_, end)| self.reader.position() >= end))
    }
}

pub(super) fn lane(partition: u32) -> Lane {
    format!("partition-{partition}").into()
}

/// Opens one of the staging's writers outside an engine.
pub(super) async fn open(writer: &mut dyn Target, context: &Context) -> Result<Checkpoint> {
    match writer.open(context).await? {
        Holds::Checkpoint(held) => Ok(held),
        _ => Err(Error::fatal("the staging's writer keeps no checkpoint")),
    }
}

fn displaced() -> Error {
    Error::transient("another process has taken over this stage")
}
