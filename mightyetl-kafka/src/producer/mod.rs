//! Sends records and commits them with their checkpoint. Every call blocks.
//!
//! There are two producers. [`direct`] writes whole record batches, at a fraction of the CPU time. [`librdkafka`] takes
//! each record by itself, and serves whoever sets a property that only librdkafka knows.
//!
//! A broker answers a commit before it has finished with it, and turns the same transactional id away meanwhile. So
//! two ids take turns. One transaction is open at a time, which keeps every partition in order.
//!
//! Fencing needs two rules. A writer fences the first id before the second, and commits through the first before the
//! second. Of two writers that open at once, the one that lost the first id then never commits at all.

pub(crate) mod direct;
pub(crate) mod librdkafka;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mightyetl_core::{Error, Result};

use crate::client::{Cluster, Topic};

/// How long a step may go on failing, or stay unanswered, before the pipeline starts over from its checkpoint.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) trait Producer {
    /// Records, in the form that it takes them in.
    type Load: Send + 'static;

    /// Shuts out every older writer, and ends whatever transaction it left open.
    fn fence(&mut self) -> Result<()>;

    /// Hears of topics before their first record.
    fn meet(&mut self, _cluster: &Cluster, _topics: &[Topic]) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, load: Self::Load) -> Result<()>;

    /// Makes everything that was sent durable, and then or with it `last`, which has the checkpoint.
    fn commit(&mut self, last: Self::Load) -> Result<()>;

    /// Hears that another transaction is likely to follow the last at once.
    fn expect_more(&mut self) -> Result<()> {
        Ok(())
    }

    /// Hears that it has had nothing to do for a while.
    fn idle(&mut self) -> Result<()>;
}

/// Tells a blocked producer that the target is closing.
#[derive(Clone, Default)]
pub(crate) struct Stop(Arc<AtomicBool>);

impl Stop {
    pub(crate) fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::transient("the Kafka target was closed")) } else { Ok(()) }
    }
}
