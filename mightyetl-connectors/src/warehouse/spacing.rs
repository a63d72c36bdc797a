//! Keeps a warehouse's commits apart, as each costs it time and its user money.
//!
//! The engine begins no commit while one is pending, and goes on writing. So a commit does its work at once, and then
//! stays pending for the rest of the interval.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

/// A commit without rows only moves the position, which is not worth keeping a warehouse awake for.
const IDLE_FACTOR: u32 = 30;

/// What has happened since the last commit.
#[derive(Clone, Copy, Default)]
struct Since {
    wrote: bool,
    is_awaited: bool,
}

pub(crate) struct Spacing {
    interval: Duration,
    since: watch::Sender<Since>,
}

impl Spacing {
    pub(crate) fn new(interval: Duration) -> Self {
        Self { interval, since: watch::Sender::default() }
    }

    pub(crate) fn wrote(&self) {
        self.since.send_if_modified(|since| !std::mem::replace(&mut since.wrote, true));
    }

    /// Ends the pause under way, and spares the next commit its own.
    pub(crate) fn hurry(&self) {
        self.since.send_modify(|since| since.is_awaited = true);
    }

    /// The pause after a commit.
    pub(crate) fn pause(&self) -> impl Future<Output = mightyetl_core::Result<()>> + Send + use<> {
        let Since { wrote, is_awaited } = self.since.send_replace(Since::default());
        let (mut since, interval, start) = (self.since.subscribe(), self.interval, Instant::now());
        async move {
            if !is_awaited && !interval.is_zero() {
                let time = if wrote { interval } else { interval.saturating_mul(IDLE_FACTOR) };
                let is_cut_short = since.wait_for(|since| since.is_awaited || (since.wrote && !wrote));
                _ = timeout(time.saturating_sub(start.elapsed()), is_cut_short).await;
            }
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_longer_when_idle_and_ends_when_someone_waits() {
        let spacing = Spacing::new(Duration::from_secs(10));
        let seconds = async |before: fn(&Spacing), after_a_second: fn(&Spacing)| {
            before(&spacing);
            let (start, pause) = (Instant::now(), spacing.pause());
            let later = async { (tokio::time::sleep(Duration::from_secs(1)).await, after_a_second(&spacing)) };
            tokio::join!(async { pause.await.map(|()| start.elapsed().as_secs()).unwrap() }, later).0
        };
        assert_eq!(seconds(|_| (), |_| ()).await, 300);
        assert_eq!(seconds(|_| (), Spacing::wrote).await, 1);
        assert_eq!(seconds(Spacing::wrote, Spacing::wrote).await, 10);
        assert_eq!(seconds(Spacing::wrote, Spacing::hurry).await, 1);
        assert_eq!(seconds(Spacing::wrote, |_| ()).await, 0);
    }
}
