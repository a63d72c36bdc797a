//! What sources and targets know about the pipeline that they are in.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::{Notify, watch};

use crate::descriptor::{duration, positive};
use crate::{Batch, Catalog, Status};

/// The bounds on a pipeline's batches, memory and patience.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// A batch is full at this many changes. Default: 4,096.
    #[serde(deserialize_with = "positive")]
    pub batch_rows: usize,
    /// A batch is full at this many bytes. Default: 256 KiB.
    #[serde(deserialize_with = "positive")]
    pub batch_bytes: usize,
    /// The source waits while this many bytes are queued for the targets. A larger batch passes alone.
    /// Default: 8 MiB.
    #[serde(deserialize_with = "positive")]
    pub queue_bytes: u32,
    /// How long a target may put off a commit while a backlog lasts. Without one it commits at once.
    /// Default: 500 ms.
    #[serde(deserialize_with = "duration")]
    pub commit_interval: Duration,
    /// The longest pause between attempts after transient errors. Default: 5 s.
    #[serde(deserialize_with = "duration")]
    pub max_backoff: Duration,
    /// How long transient errors are retried before the pipeline has opened once, since a wrong address looks like
    /// one. Afterwards they are retried for ever. Default: 5 s.
    #[serde(deserialize_with = "duration")]
    pub startup_patience: Duration,
    /// How long the targets get to commit after a stop. Default: 30 s.
    #[serde(deserialize_with = "duration")]
    pub stop_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            batch_rows: 4096,
            batch_bytes: 256 << 10,
            queue_bytes: 8 << 20,
            commit_interval: Duration::from_millis(500),
            max_backoff: Duration::from_secs(5),
            startup_patience: Duration::from_secs(5),
            stop_timeout: Duration::from_secs(30),
        }
    }
}

impl Limits {
    /// Whether a batch should be sent before it grows any more.
    #[inline]
    pub fn is_full(&self, batch: &Batch) -> bool {
        batch.len() >= self.batch_rows || batch.size() >= self.batch_bytes
    }
}

/// The pipeline, as its source and targets see it.
#[derive(Clone, Debug)]
pub struct Context {
    name: Arc<str>,
    pub(crate) limits: Limits,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) status: watch::Sender<Status>,
    /// Whether the targets may get other tables than the catalog lists.
    pub(crate) has_steps: bool,
    nudges: Arc<Notify>,
}

impl Context {
    /// The context of a pipeline with this name, for calling a source or a target by hand.
    pub fn new(name: &str) -> Self {
        let status = watch::Sender::new(Status::default());
        Self {
            name: name.into(),
            limits: Limits::default(),
            catalog: Arc::default(),
            status,
            has_steps: false,
            nudges: Arc::default(),
        }
    }

    /// The pipeline's name, under which its ends keep whatever they store.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The pipeline's bounds.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// What the source said of itself when it opened. Changes may still come from other tables.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Whether the pipeline has steps, so that targets may get other tables and rows than the source has.
    pub fn has_steps(&self) -> bool {
        self.has_steps
    }

    /// Asks the source to say how far it has got, even if it has no change to send, as someone is waiting for that.
    pub fn nudge(&self) {
        self.nudges.notify_one();
    }

    /// Resolves after a [`nudge`](Self::nudge).
    pub async fn nudged(&self) {
        self.nudges.notified().await;
    }

    /// Updates the pipeline's status.
    pub fn report(&self, update: impl FnOnce(&mut Status)) {
        self.status.send_modify(update);
    }
}
