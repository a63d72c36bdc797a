//! Watching and stopping a pipeline that runs as a task.

use tokio::sync::watch;

use crate::{Error, Outcome, Result, Status};

/// A running pipeline. Dropping every handle leaves it running.
#[derive(Clone, Debug)]
pub struct Handle {
    status: watch::Receiver<Status>,
    stop: watch::Sender<bool>,
    outcome: watch::Receiver<Option<Result<Outcome>>>,
}

impl Handle {
    pub(crate) fn spawn(
        status: watch::Receiver<Status>,
        stop: watch::Sender<bool>,
        run: impl Future<Output = Result<Outcome>> + Send + 'static,
    ) -> Self {
        let (ended, outcome) = watch::channel(None);
        tokio::spawn(async move { ended.send_replace(Some(run.await)) });
        Self { status, stop, outcome }
    }

    /// What it is doing now.
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Waits until all that the source held at the start is durable in every target.
    pub async fn caught_up(&self) -> Result<()> {
        if self.status.clone().wait_for(|status| status.caught_up).await.is_ok() {
            return Ok(());
        }
        self.wait().await?;
        Err(Error::fatal("the pipeline was stopped before it caught up"))
    }

    /// Tells it to commit what it has and stop, and waits for that.
    pub async fn stop(&self) -> Result<Outcome> {
        self.request_stop();
        self.wait().await
    }

    /// Waits for it to end.
    pub async fn wait(&self) -> Result<Outcome> {
        let ended = self.outcome.clone().wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Err(Error::fatal("the pipeline panicked, or its runtime shut down")))
    }

    pub(crate) fn request_stop(&self) {
        self.stop.send_replace(true);
    }
}
