//! When to read from the replication socket.
//!
//! The server sends each message by itself. While the reader keeps up, every one of them goes through the whole TCP
//! stack, which costs the server more than decoding it did. Once the receive window is closed they are only appended
//! to a queue, and leave in large segments. So during a backlog the reader stays a few milliseconds behind the
//! server, which then works twice as fast. It reads in small pieces, since one that emptied the server's queue would
//! open the window again. Without a backlog it reads at once.

use std::ops::Range;
use std::time::{Duration, Instant};

use mightyetl_core::Result;
use socket2::SockRef;
use tokio::time::sleep;

use crate::clock::now_us;
use crate::replication::{Replication, WalStream};

/// How far behind to stay: enough to keep the window closed, and too little to fill the server's send buffer.
const LEAD_US: Range<i64> = 8_000..11_000;
/// Messages of this size fill segments by themselves, and the send buffer within the lead.
const LARGE_MESSAGE: usize = 8 << 10;
/// A transaction that is sent this long after it committed is part of a backlog.
const BACKLOG_US: i64 = 50_000;
/// A small window closes soon, but on a longer round trip than [`NEARBY`] it would limit the rate itself.
const SMALL_WINDOW: usize = 64 << 10;
const NEARBY: Duration = Duration::from_micros(600);

#[derive(Default)]
pub(super) struct Pace {
    /// Whether the server is working through a backlog.
    pub(super) behind: bool,
    /// When the server sent the latest message, by its own clock.
    sent_us: i64,
    /// The bytes of a message, averaged over the latest few.
    usual_size: usize,
    /// The least that a message has seemed to take, which stands for the link's delay and the clocks' difference.
    quickest_us: Option<i64>,
}

impl Pace {
    #[inline]
    pub(super) fn received(&mut self, sent_us: i64, size: usize) {
        (self.sent_us, self.usual_size) = (sent_us, self.usual_size - self.usual_size / 16 + size / 16);
    }

    pub(super) fn begin(&mut self, commit_time_us: i64) {
        self.behind = self.sent_us.saturating_sub(commit_time_us) > BACKLOG_US;
    }

    /// Cancel-safe.
    pub(super) async fn fill(&mut self, stream: &mut WalStream) -> Result<()> {
        let took = now_us().saturating_sub(self.sent_us);
        let quickest = *self.quickest_us.insert(self.quickest_us.map_or(took, |quickest| quickest.min(took)));
        let queued = took.saturating_sub(quickest);
        // A Unix socket has no segments to merge, and its small buffer would stall the server.
        if !self.behind || self.usual_size >= LARGE_MESSAGE || stream.socket().is_none() {
            return stream.fill(usize::MAX).await.map(drop);
        }
        if queued < LEAD_US.start {
            sleep(Duration::from_micros((LEAD_US.end - queued) as u64)).await;
        }
        stream.fill(SMALL_WINDOW).await.map(drop)
    }
}

/// Whether a round trip to the server is short. A busy machine makes some look long, so it tries a few.
pub(super) async fn is_nearby(replication: &mut Replication) -> Result<bool> {
    for _ in 0..8 {
        let asked = Instant::now();
        replication.query("SHOW port").await?;
        match asked.elapsed() {
            took if took < NEARBY => return Ok(true),
            took if took > 25 * NEARBY => break,
            _ => {}
        }
    }
    Ok(false)
}

pub(super) fn narrow_window(stream: &WalStream) {
    if let Some(Err(error)) = stream.socket().map(|socket| SockRef::from(socket).set_recv_buffer_size(SMALL_WINDOW)) {
        tracing::debug!("cannot size the receive buffer: {error}");
    }
}
