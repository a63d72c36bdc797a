//! Counting entities by their latest status, and one entity's history.
//!
//! An entity's records share a partition, so the partitions are counted one by one, and memory holds a few words for
//! each record of the source in one of them.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use serde::Serialize;

use super::job::Job;
use super::record::{Effect, Lacks, Record};
use super::{MigrationStatus, Stage, Staging, Topic, read_to_end};
use crate::Result;

/// How many entities of a staged job have each status as their latest.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Entities {
    /// Those that wait for the steps.
    pub read: u64,
    /// Those that wait for the targets.
    pub transformed: u64,
    /// Those that a step rejected, or that the source could not parse.
    pub transformation_failed: u64,
    /// Those that every target holds.
    pub loaded: u64,
    /// Those that a target rejected.
    pub loading_failed: u64,
    /// How many of the loaded ones the steps kept nothing of.
    pub filtered: u64,
    /// How many of those that failed to be transformed the source could not parse.
    pub unparsed: u64,
    /// The stages that have nothing left to do.
    pub ended: Vec<Stage>,
    /// Why entities have failed, the most common reason first.
    pub failures: Vec<Failure>,
}

/// The entities that have failed for one reason.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// Their status.
    pub migration_status: MigrationStatus,
    /// Who rejected them, and why.
    pub reason: String,
    /// How many they are.
    pub entities: u64,
    /// The id of one of them.
    pub example: String,
}

/// One record in an entity's history, without its values.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Passage {
    /// The status that it gave the entity.
    pub migration_status: MigrationStatus,
    /// When, in milliseconds since 1970.
    pub time_ms: u64,
    /// The source's table.
    pub table: String,
    /// Which of the source's records it is about, from 1. Several may have one id.
    pub number: u64,
    /// 1, and one more with each retry.
    pub attempt: u32,
    /// Where the source has it.
    pub at: Option<String>,
    /// Who rejected it, and why.
    pub reason: Option<String>,
    /// Whether the steps kept nothing of it.
    pub filtered: bool,
}

impl Entities {
    /// The count of one status.
    pub fn count(&self, status: MigrationStatus) -> u64 {
        match status {
            MigrationStatus::Read => self.read,
            MigrationStatus::Transformed => self.transformed,
            MigrationStatus::TransformationFailed => self.transformation_failed,
            MigrationStatus::Loaded => self.loaded,
            MigrationStatus::LoadingFailed => self.loading_failed,
        }
    }

    /// How many entities have been read so far.
    pub fn total(&self) -> u64 {
        self.read + self.transformed + self.loaded + self.failed()
    }

    /// How many wait for a retry.
    pub fn failed(&self) -> u64 {
        self.transformation_failed + self.loading_failed
    }
}

/// What has become of one record of the source.
pub(super) struct Fate {
    /// A hash of its table and id.
    entity: (u64, u64),
    pub(super) number: u64,
    pub(super) attempt: u32,
    pub(super) status: MigrationStatus,
    pub(super) effect: Option<Effect>,
    filtered: bool,
    /// Whether the source could not parse it at first.
    pub(super) was_unparsed: bool,
    /// The offsets of its latest `read` and `transformed` records.
    pub(super) read_at: Option<u64>,
    pub(super) transformed_at: u64,
    pub(super) failed: Option<Box<Failed>>,
}

pub(super) struct Failed {
    pub(super) id: String,
    pub(super) table: String,
    reason: String,
    pub(super) lacks: Lacks,
}

/// The fates in one partition, by entity and then in the order of the source.
pub(super) struct Fates(Vec<Fate>);

impl Fates {
    pub(super) async fn read(staging: &dyn Staging, job: &Job, partition: u32, complete: bool) -> Result<Self> {
        let (mut fates, hashers) = (HashMap::<u64, Fate>::new(), (RandomState::new(), RandomState::new()));
        let mut reader = staging.read(Topic::Entities, partition, 0).await?;
        read_to_end(reader.as_mut(), complete, |offset, value| {
            let record = Record::decode(value)?;
            if job.counts(&record) {
                let name = (&record.table, &record.id);
                let new = || Fate::new((hashers.0.hash_one(name), hashers.1.hash_one(name)), &record);
                fates.entry(record.number).or_insert_with(new).take(offset, record);
            }
            Ok(())
        })
        .await?;
        let mut fates: Vec<_> = fates.into_values().collect();
        fates.sort_unstable_by_key(|fate| (fate.entity, fate.number));
        Ok(Self(fates))
    }

    /// For each entity, the fates that still matter: a whole row that is loaded makes up for those before it.
    pub(super) fn entities(&self) -> impl Iterator<Item = &[Fate]> {
        let settles = |fate: &Fate| {
            fate.status == MigrationStatus::Loaded && fate.effect == Some(Effect::Replaces) && !fate.filtered
        };
        self.0.chunk_by(|a, b| a.entity == b.entity).map(move |all| &all[all.iter().rposition(settles).unwrap_or(0)..])
    }
}

impl Fate {
    fn new(entity: (u64, u64), first: &Record<'_>) -> Self {
        Self {
            entity,
            number: first.number,
            attempt: 0,
            status: MigrationStatus::Read,
            effect: first.effect,
            filtered: false,
            was_unparsed: first.text.is_some(),
            read_at: None,
            transformed_at: 0,
            failed: None,
        }
    }

    fn take(&mut self, offset: u64, record: Record<'_>) {
        let Record { migration_status: status, attempt, id, table, reason, lacks, filtered, .. } = record;
        // The load may tell of a rejection twice, or after it took the entity for loaded.
        if (attempt, status) < (self.attempt, self.status) {
            return;
        }
        let earlier = self.failed.take().filter(|_| attempt == self.attempt);
        (self.attempt, self.status, self.filtered) = (attempt, status, filtered);
        match status {
            MigrationStatus::Read => self.read_at = Some(offset),
            MigrationStatus::Transformed => self.transformed_at = offset,
            MigrationStatus::Loaded => {}
            MigrationStatus::TransformationFailed | MigrationStatus::LoadingFailed => {
                let (id, table, reason) = (id.into(), table.into(), reason.unwrap_or_default());
                let failed = self.failed.insert(Box::new(Failed { id, table, reason, lacks }));
                for (target, parts) in earlier.into_iter().flat_map(|earlier| earlier.lacks) {
                    failed.lacks.entry(target).or_default().extend(parts);
                }
            }
        }
    }
}

pub(crate) async fn count(staging: &dyn Staging, job: &Job) -> Result<Entities> {
    let ended = Stage::ALL.into_iter().filter(|stage| job.has_ended(*stage)).collect();
    let (mut counts, mut failures) = (Entities { ended, ..Entities::default() }, BTreeMap::new());
    for partition in 0..job.partitions()? {
        // The notes were read first, so a stage that has ended by them shows all its records.
        for fates in Fates::read(staging, job, partition, job.has_ended(Stage::Load)).await?.entities() {
            // A failure is never hidden behind another record with the same id.
            let rank = |fate: &&Fate| (!fate.status.is_failure(), fate.status, fate.filtered);
            let fate = fates.iter().min_by_key(rank).expect("an entity has a record");
            counts.unparsed += u64::from(fate.read_at.is_none());
            counts.filtered += u64::from(fate.filtered);
            *match fate.status {
                MigrationStatus::Read => &mut counts.read,
                MigrationStatus::Transformed => &mut counts.transformed,
                MigrationStatus::TransformationFailed => &mut counts.transformation_failed,
                MigrationStatus::Loaded => &mut counts.loaded,
                MigrationStatus::LoadingFailed => &mut counts.loading_failed,
            } += 1;
            if let Some(failed) = &fate.failed {
                let known = failures.entry((fate.status, failed.reason.clone()));
                let (count, example) = known.or_insert_with(|| (0, (fate.number, failed.id.clone())));
                *count += 1;
                if fate.number < example.0 {
                    *example = (fate.number, failed.id.clone());
                }
            }
        }
    }
    let failure = |((migration_status, reason), (entities, (_, example)))| Failure {
        migration_status,
        reason,
        entities,
        example,
    };
    counts.failures = failures.into_iter().map(failure).collect();
    counts.failures.sort_by_key(|failure| std::cmp::Reverse(failure.entities));
    Ok(counts)
}

pub(crate) async fn history(staging: &dyn Staging, job: &Job, id: &str) -> Result<Vec<Passage>> {
    let mut history = Vec::new();
    for partition in 0..job.partitions()? {
        let mut reader = staging.read(Topic::Entities, partition, 0).await?;
        read_to_end(reader.as_mut(), job.has_ended(Stage::Load), |_, value| {
            let record = Record::decode(value)?;
            if record.id == id && job.counts(&record) {
                let Record { migration_status, time_ms, table, number, attempt, at, reason, filtered, .. } = record;
                let table = table.into();
                history.push(Passage { migration_status, time_ms, table, number, attempt, at, reason, filtered });
            }
            Ok(())
        })
        .await?;
        if !history.is_empty() {
            break;
        }
    }
    Ok(history)
}
