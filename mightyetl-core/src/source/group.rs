//! A source that the instances of a pipeline divide among themselves.

use std::collections::BTreeSet;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::{Context, Result, Resume, Source};

/// One of the fixed parts into which a [`Group`] divides its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shard {
    /// Which one it is, from 0.
    pub index: u32,
    /// How many there are.
    pub count: u32,
}

/// Deals out a source's shards to the instances of a pipeline.
///
/// Each shard runs by itself, with a [twin](crate::Target::twin) of each target, and has its own checkpoints and dead
/// letters. A shard that moves is stopped here and opened there, which shuts out the older writer. So the group need
/// not prevent two instances from believing for a while that they have the same shard.
#[async_trait]
pub trait Group: Send + Sync + 'static {
    /// How many shards there are. A run calls it first. Another number than in earlier runs stops the pipeline.
    async fn count(&mut self, pipeline: &Context) -> Result<u32>;

    /// Joins, and tells which shards are this instance's, as that changes. It may have none.
    ///
    /// Dropping the sender says that the membership is lost. The engine then stops its shards, leaves and joins again.
    async fn join(&mut self, pipeline: &Context) -> Result<watch::Receiver<BTreeSet<u32>>>;

    /// An unopened source of one shard, whose `open` waits for nobody. No two shards have a lane or a row in common.
    fn source(&self, shard: Shard) -> Box<dyn Source>;

    /// Whether all that another instance's shard had when this one joined is durable in every target. `held` has the
    /// shard's checkpoints, with an empty one for each target that has none.
    async fn has_caught_up(&self, shard: Shard, held: &Resume) -> Result<bool>;

    /// Gives up its shards, which have stopped. It also follows a `count` or `join` that failed or was dropped.
    async fn leave(&mut self);
}
