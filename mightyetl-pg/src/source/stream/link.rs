//! The replication connection, and what the server is told over it.

use std::collections::VecDeque;
use std::time::Duration;

use mightyetl_core::{Error, Feed, Offset, Result, Resume};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

use super::WAL;
use crate::Lsn;
use crate::clock::now_us;
use crate::replication::{Replication, WalStream};

const REPORT_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::source) struct Link {
    /// A connection that is not streaming yet. It may hold a temporary slot, or an exported snapshot.
    pub(in crate::source) idle: Option<Replication>,
    stream: Option<(WalStream, Interval)>,
    /// Whether the slot may move.
    pub(super) acknowledges: bool,
    pub(super) received: u64,
    /// For each batch that is not yet durable: where it ends, and when its first change committed.
    under_way: VecDeque<(Offset, i64)>,
}

impl Link {
    pub(super) fn attach(&mut self, stream: WalStream) {
        let mut ticks = interval_at(Instant::now() + REPORT_EVERY, REPORT_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        (self.stream, self.received) = (Some((stream, ticks)), 0);
    }

    /// The stream, and the timer for reports.
    #[inline]
    pub(super) fn parts(&mut self) -> Result<&mut (WalStream, Interval)> {
        self.stream.as_mut().ok_or_else(|| Error::transient("the replication stream is closed"))
    }

    pub(super) fn sent(&mut self, end: Offset, commit_time_us: i64) {
        self.under_way.push_back((end, commit_time_us));
    }

    /// Waits for `work`, reporting meanwhile. The server's own request for a report would be stuck behind unread data.
    pub(super) async fn during<T>(&mut self, out: &Feed, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        while let Some((_, ticks)) = &mut self.stream {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.report(out, false).await?,
                done = &mut work => return done,
            }
        }
        work.await
    }

    pub(super) async fn report(&mut self, out: &Feed, ask_reply: bool) -> Result<()> {
        let durable = durable_offset(&out.durable().borrow());
        while self.under_way.pop_front_if(|(end, _)| *end <= durable).is_some() {}
        let lag = self.under_way.front().map_or(0, |(_, committed_us)| now_us().saturating_sub(*committed_us).max(0));
        out.context().report(|status| status.log.get_or_insert_default().lag_seconds = Some(lag as f64 / 1e6));
        self.acknowledge(durable, ask_reply).await
    }

    /// Acknowledges for the last time, and frees the slot.
    pub(in crate::source) async fn close(&mut self, durable: &Resume) {
        let closed = async {
            if let Some(idle) = self.idle.take() {
                idle.cancel().await;
            }
            self.acknowledge(durable_offset(durable), false).await?;
            self.stream.take().expect("it has just been used").0.finish().await
        };
        // The checkpoint is what counts. A slot that stays behind it only retains more log.
        if let Ok(Err(error)) = timeout(2 * REPORT_EVERY, closed).await {
            tracing::debug!("the last acknowledgement may not have arrived: {error}");
        }
        self.stream = None;
    }

    /// The first number of an offset inside a transaction is its commit LSN, from which the server sends it again.
    async fn acknowledge(&mut self, durable: Offset, ask_reply: bool) -> Result<()> {
        let flushed = Lsn(if self.acknowledges { durable.0 } else { 0 });
        let received = Lsn(self.received);
        self.parts()?.0.report(received, flushed, ask_reply).await
    }
}

fn durable_offset(durable: &Resume) -> Offset {
    durable.position(WAL).map_or(Offset::default(), |position| position.offset)
}
