//! Waiting for a target to catch up with a moment in the source, without waiting for ever.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::SourceProof;
use crate::engine::Outlet;
use crate::{Context, Error, Offset, Result, Resume, Table};

const POLL: Duration = Duration::from_millis(100);
/// How long a running pipeline may be standing still before it counts as stuck.
const STALL: Duration = Duration::from_secs(120);

/// One target's distance from the source.
pub(super) struct Lag<'a> {
    context: &'a Context,
    pub(super) source: &'a dyn SourceProof,
    pub(super) outlet: &'a Outlet,
    quiet_from: Option<Offset>,
    /// Why the target is not catching up, so that each further table does not wait to find that out.
    given_up: OnceLock<Error>,
}

impl<'a> Lag<'a> {
    pub(super) fn new(
        context: &'a Context,
        source: &'a dyn SourceProof,
        outlet: &'a Outlet,
        quiet_from: Option<Offset>,
    ) -> Self {
        Self { context, source, outlet, quiet_from, given_up: OnceLock::new() }
    }

    /// Where the target stands. It fails unless these tables are copied in full.
    pub(super) async fn reached(&self, tables: &[Arc<Table>]) -> Result<Offset> {
        let (catalog, target) = (self.source.catalog(), &self.outlet.name);
        let Some(held) = self.outlet.peek(self.context).await?.filter(|held| !held.lanes.is_empty()) else {
            return Err(Error::fatal(format!("the pipeline has not yet written to {target}"))
                .with_remedy("start it with `mightyetl run FILE`"));
        };
        if *held.source != *catalog.identity {
            return Err(Error::fatal(format!("{target} was filled from {}, not {}", held.source, catalog.identity))
                .with_remedy("connect to that source"));
        }
        let unfinished = catalog.finite && !held.finished;
        let reached = self.source.reached(&Resume { held: vec![Arc::new(held)], lasting: true }, tables)?;
        reached.filter(|_| !unfinished).ok_or_else(|| {
            Error::fatal(format!("the copy to {target} is unfinished"))
                .with_remedy("let `mightyetl run FILE` finish it; `mightyetl status FILE` shows how far it is")
        })
    }

    /// A position past every change that the source has committed by now.
    pub(super) async fn goal(&self) -> Result<Offset> {
        match self.quiet_from {
            Some(position) => Ok(position),
            None => self.source.position().await,
        }
    }

    /// Waits until the target has reached the present [`goal`](Self::goal), and returns that.
    pub(super) async fn catch_up(&self, tables: &[Arc<Table>]) -> Result<Offset> {
        let goal = self.goal().await?;
        // Between two attempts a pipeline is not active, for as long as it backs off.
        let absence = self.context.limits.max_backoff + Duration::from_secs(1);
        let (mut last, mut moved, mut seen) = (Offset::default(), Instant::now(), Instant::now());
        loop {
            let reached = self.reached(tables).await?;
            if reached >= goal {
                return Ok(goal);
            }
            if let Some(error) = self.given_up.get() {
                return Err(error.clone());
            }
            if reached != last {
                (last, moved) = (reached, Instant::now());
            }
            if self.source.is_running().await? {
                seen = Instant::now();
            }
            let target = &self.outlet.name;
            if seen.elapsed() > absence {
                let cause = format!("the pipeline is not running, so what {target} lacks may only be waiting for it");
                _ = self.given_up.set(Error::fatal(cause).with_remedy("start it with `mightyetl run FILE`"));
            } else if moved.elapsed() > STALL {
                let cause = format!("the pipeline has committed nothing to {target} for {STALL:?}");
                _ = self.given_up.set(Error::fatal(cause).with_remedy("see why with `mightyetl status FILE`"));
            }
            sleep(POLL).await;
        }
    }
}
