//! Puts one fault between the engine and a target.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::{Batch, Checkpoint, Context, Durable, Error, Holds, Pipeline, Result, Target};

/// Generous, as it only turns a hang into a failure that names its fault.
const RUN_DEADLINE: Duration = Duration::from_secs(180);
const STEPS_AT_ONCE: usize = 2;

/// A fault that strikes at one step of one run.
pub(crate) struct Fault {
    /// The name of the run's pipeline, which no other run has.
    pub(crate) name: String,
    step: usize,
    /// Whether the process dies. Otherwise the call fails, whatever it did, and the same objects are reopened.
    crashes: bool,
    steps_seen: AtomicUsize,
    struck: OnceLock<&'static str>,
    pub(crate) crashed: Notify,
}

impl Fault {
    fn new(step: usize, crashes: bool) -> Arc<Self> {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let name = format!("kit_{now:x}_{}", RUNS.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { name, step, crashes, steps_seen: 0.into(), struck: OnceLock::new(), crashed: Notify::new() })
    }

    pub(crate) fn none() -> Arc<Self> {
        Self::new(usize::MAX, false)
    }

    /// Calls `run` with each kind of fault at each step, until a run has fewer steps than that.
    pub(crate) async fn at_every_step(run: impl AsyncFn(Arc<Fault>)) {
        for first in (0..).step_by(STEPS_AT_ONCE) {
            let steps = first..first + STEPS_AT_ONCE;
            let faults: Vec<_> = steps.flat_map(|step| [true, false].map(|crashes| Self::new(step, crashes))).collect();
            join_all(faults.iter().map(|fault| run(fault.clone()))).await;
            if faults.iter().all(|fault| fault.struck.get().is_none()) {
                return;
            }
        }
    }

    /// Runs a pipeline to its end, and returns false if it crashed first.
    pub(crate) async fn survived_by(&self, pipeline: Pipeline) -> bool {
        tokio::select! {
            outcome = pipeline.until_caught_up().run() => match outcome {
                Ok(_) => true,
                Err(error) => panic!("the pipeline failed {self}: {error}"),
            },
            () = self.crashed.notified() => false,
            () = tokio::time::sleep(RUN_DEADLINE) => panic!("the pipeline hangs {self}"),
        }
    }

    pub(crate) fn before<T: Target>(self: &Arc<Self>, target: T) -> Faulty<T> {
        Faulty { target, fault: self.clone() }
    }

    async fn pass(&self, place: &'static str) -> Result<()> {
        if self.steps_seen.fetch_add(1, Ordering::Relaxed) != self.step {
            return Ok(());
        }
        _ = self.struck.set(place);
        if self.crashes {
            self.crashed.notify_one();
            std::future::pending::<()>().await;
        }
        Err(Error::transient("the test kit lost a reply"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.crashes { "crash" } else { "lost reply" };
        match self.struck.get() {
            Some(place) => write!(f, "after a {kind} {place} (step {} of {})", self.step, self.name),
            None => write!(f, "without any fault ({})", self.name),
        }
    }
}

pub(crate) struct Faulty<T> {
    target: T,
    fault: Arc<Fault>,
}

#[async_trait]
impl<T: Target> Target for Faulty<T> {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.target.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        self.fault.pass("before a write").await?;
        self.target.write(batch).await?;
        self.fault.pass("at the end of a write").await
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        self.fault.pass("before a commit").await?;
        let durable = self.target.commit(at).await?;
        self.fault.pass("during a commit").await?;
        let fault = self.fault.clone();
        Ok(Durable::after(async move {
            durable.await?;
            fault.pass("between a commit and its acknowledgement").await
        }))
    }

    async fn reached(&mut self, at: &Checkpoint) -> Result<()> {
        self.target.reached(at).await
    }

    fn name(&self) -> &str {
        self.target.name()
    }

    fn awaited(&mut self, why: crate::Awaited) {
        self.target.awaited(why);
    }

    fn splits_transactions(&self) -> bool {
        self.target.splits_transactions()
    }

    fn guards_rows(&self) -> bool {
        self.target.guards_rows()
    }

    async fn close(&mut self) {
        self.target.close().await;
    }
}
