//! A source in memory whose shards a test deals out by hand.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::{Batch, Catalog, Context, Feed, Group, Offset, Phase, Result, Resume, Shard, Source};

/// Batches in shards, which grow while the instances of a pipeline read them. Clones have the same ones.
#[derive(Clone, Debug)]
pub struct ShardedLog(watch::Sender<Contents>);

#[derive(Debug, Default)]
struct Contents {
    shards: Vec<Vec<Batch>>,
    has_ended: bool,
}

impl ShardedLog {
    /// A log with this many shards, all empty.
    pub fn new(shards: u32) -> Self {
        Self(watch::Sender::new(Contents { shards: vec![Vec::new(); shards as usize], has_ended: false }))
    }

    /// Adds a batch to a shard. No other shard may have its lane.
    pub fn append(&self, shard: u32, mut batch: Batch) {
        batch.seal();
        self.0.send_modify(|log| log.shards[shard as usize].push(batch));
    }

    /// Makes it finite: a source ends once it has sent what is there.
    pub fn end(&self) {
        self.0.send_modify(|log| log.has_ended = true);
    }

    /// The source for one instance, which has these shards at first. Nothing keeps two from having the same.
    pub fn member(&self, shards: impl IntoIterator<Item = u32>) -> Member {
        let assigned = watch::Sender::new(shards.into_iter().collect());
        Member { log: self.clone(), assigned, shard: None, ends: Arc::default(), has_rival: false }
    }
}

/// One instance's source of a [`ShardedLog`]. Clones are the same member.
#[derive(Clone, Debug)]
pub struct Member {
    log: ShardedLog,
    assigned: watch::Sender<BTreeSet<u32>>,
    shard: Option<Shard>,
    /// Each shard's last batch when it joined.
    ends: Arc<[Option<Batch>]>,
    has_rival: bool,
}

impl Member {
    /// Gives it these shards instead of those that it has.
    pub fn assign(&self, shards: impl IntoIterator<Item = u32>) {
        self.assigned.send_replace(shards.into_iter().collect());
    }

    /// Has it stand by for ever if it is opened in one piece, as when another instance is running.
    pub fn with_rival(self) -> Self {
        Self { has_rival: true, ..self }
    }
}

#[async_trait]
impl Source for Member {
    async fn open(&mut self, pipeline: &Context) -> Result<Catalog> {
        if self.has_rival && self.shard.is_none() {
            pipeline.report(|status| status.phase = Phase::Standby);
            std::future::pending::<()>().await;
        }
        Ok(Catalog::default())
    }

    async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
        let mut log = self.log.0.subscribe();
        let mut sent = vec![0; log.borrow().shards.len()];
        loop {
            let (mut batches, has_ended) = (Vec::new(), log.borrow_and_update().has_ended);
            for (index, sent) in (0..).zip(&mut sent) {
                if self.shard.is_none_or(|shard| shard.index == index) {
                    let all = &log.borrow().shards[index as usize];
                    batches.extend_from_slice(&all[std::mem::replace(sent, all.len())..]);
                }
            }
            for batch in batches {
                out.send(batch).await?;
            }
            if has_ended {
                return Ok(());
            }
            out.caught_up();
            _ = log.changed().await;
        }
    }

    fn group(&self) -> Option<Box<dyn Group>> {
        Some(Box::new(self.clone()))
    }
}

#[async_trait]
impl Group for Member {
    async fn count(&mut self, _: &Context) -> Result<u32> {
        Ok(self.log.0.borrow().shards.len() as u32)
    }

    async fn join(&mut self, _: &Context) -> Result<watch::Receiver<BTreeSet<u32>>> {
        self.ends = self.log.0.borrow().shards.iter().map(|batches| batches.last().cloned()).collect();
        Ok(self.assigned.subscribe())
    }

    fn source(&self, shard: Shard) -> Box<dyn Source> {
        Box::new(Self { shard: Some(shard), ..self.clone() })
    }

    async fn has_caught_up(&self, shard: Shard, held: &Resume) -> Result<bool> {
        let reached = |batch: &Batch| -> Option<Offset> { Some(held.position(batch.lane())?.offset) };
        Ok(self.ends[shard.index as usize].iter().all(|last| reached(last) >= last.last_offset()))
    }

    async fn leave(&mut self) {}
}
