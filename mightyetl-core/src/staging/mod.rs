//! Staged mode: a finite job as three stages, which meet only in a topic.
//!
//! Extract appends a `read` record for each entity, transform answers it with `transformed` or `transformation_failed`,
//! and load with `loaded` or `loading_failed`. Each stage is a pipeline of its own that writes its records in one
//! transaction with its position, so a crash repeats none. A second topic holds the job's notes: the definitions of
//! tables, and which partitions each stage has got through. That is how a stage knows that it has ended.

pub(crate) mod census;
pub(crate) mod extract;
pub(crate) mod job;
pub(crate) mod load;
mod mend;
mod record;
pub(crate) mod resend;
mod scribe;
pub(crate) mod stage;
mod transform;

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::census::{Entities, Failure, Passage};
pub use self::resend::Resent;
use crate::{Context, Error, LetterStore, Result, Target};

/// One third of a staged job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// From the source to the topic. One process runs it.
    Extract,
    /// From the topic through the steps, and back. Any number of processes share it.
    Transform,
    /// From the topic to the targets. Any number of processes share it.
    Load,
}

impl Stage {
    /// All three, in order.
    pub const ALL: [Self; 3] = [Self::Extract, Self::Transform, Self::Load];
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|stage| stage.to_string() == name);
        found.ok_or_else(|| Error::config("the stages are extract, transform and load"))
    }
}

/// How far an entity has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigrationStatus {
    /// It waits for the steps.
    Read,
    /// It waits for the targets.
    Transformed,
    /// A step rejected it, or the source could not parse it.
    TransformationFailed,
    /// Every target holds what the steps made of it, which may be nothing.
    Loaded,
    /// A target rejected it.
    LoadingFailed,
}

impl MigrationStatus {
    /// Whether it waits for a retry.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::TransformationFailed | Self::LoadingFailed)
    }
}

impl fmt::Display for MigrationStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The two topics of a staged job, in some broker.
#[async_trait]
pub trait Staging: Send + Sync + 'static {
    /// The name of a topic.
    fn topic(&self, topic: Topic) -> String;

    /// The columns that make an entity's id, or none for the table's key.
    fn key(&self) -> &[String];

    /// Fails if the topics could not be used or created, and changes nothing.
    async fn check(&self) -> Result<()>;

    /// How many partitions the entities' topic has, or `None` if a topic is missing and is not to be created.
    async fn partitions(&self, create: bool) -> Result<Option<u32>>;

    /// A target for [`Op::Publish`](crate::Op::Publish) that commits its checkpoint with the records, and has a
    /// [twin](Target::twin). Each `role` has a checkpoint of its own. A key always goes to the same partition.
    fn writer(&self, role: &str) -> Box<dyn Target>;

    /// Where the load keeps what a target rejects until that is in the topic. It has a [twin](LetterStore::twin).
    fn rejects(&self) -> Box<dyn LetterStore>;

    /// Reads a partition's committed records, from an offset on. It fails if any of them has expired.
    async fn read(&self, topic: Topic, partition: u32, from: u64) -> Result<Box<dyn Reader>>;

    /// Joins the processes of a stage, which deal out a topic's partitions among themselves.
    async fn join(&self, stage: Stage, topic: Topic, pipeline: &Context) -> Result<Box<dyn Member>>;

    /// Keeps a partition from being dealt to another process for a while, until the result is dropped.
    fn occupy(&self, stage: Stage, partition: u32) -> Box<dyn Any + Send + Sync>;

    /// Deletes the notes, the [rejects](Self::rejects) and perhaps the `entities`. Says in a line each what it deleted.
    async fn remove(&self, entities: bool) -> Result<Vec<String>>;
}

/// One of the topics of a [`Staging`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// The entities' records, keyed by their ids.
    Entities,
    /// The job's notes, in one partition.
    Notes,
}

/// Reads one partition. It is not used again after a call that failed or was dropped.
#[async_trait]
pub trait Reader: Send + Sync {
    /// The next few records as offset and value. It waits no longer than `patience` for the first.
    async fn next(&mut self, patience: Duration) -> Result<Vec<(u64, Vec<u8>)>>;

    /// The offset below which it has given every committed record.
    fn position(&self) -> u64;

    /// The offset after the last record that can be read now, or with `open` after those of open transactions too.
    async fn end(&mut self, open: bool) -> Result<u64>;
}

/// A process's place among those of its stage.
#[async_trait]
pub trait Member: Send + Sync {
    /// The partitions that are this process's, as that changes. The sender is dropped if the place is lost.
    fn partitions(&self) -> watch::Receiver<BTreeSet<u32>>;

    /// Hands its partitions to the others.
    async fn leave(self: Box<Self>);
}

/// How long a reader with nothing to do waits before it looks at the notes again.
const PATIENCE: Duration = Duration::from_millis(50);

/// Shows `take` each record up to the partition's present end. To be `complete`, it waits for open transactions, which
/// hide all later records.
async fn read_to_end(
    reader: &mut dyn Reader,
    complete: bool,
    mut take: impl FnMut(u64, &[u8]) -> Result<()> + Send,
) -> Result<()> {
    let end = reader.end(complete).await?;
    while reader.position() < end {
        reader.next(PATIENCE).await?.iter().try_for_each(|(offset, value)| take(*offset, value))?;
    }
    Ok(())
}
