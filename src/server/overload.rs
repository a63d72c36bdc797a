//! Bounds on what requests may hold: their number, the bytes of their bodies, and the time to send them.
//!
//! Bytes are charged as they arrive, not as they are announced, so a client that stalls holds only what it has sent.
//! The first [`FREE_BYTES`] of a body are bounded by the number of requests alone, so small batches pass while large
//! ones use up the budget. Nothing waits for room: a queue would only move the memory elsewhere.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Config;
use super::problem::Problem;
use crate::Result;
use crate::admission::Code;

const FREE_BYTES: usize = 64 << 10;
/// Each so many bytes of a body earn it another second.
const BYTES_PER_SECOND: f64 = 256.0 * 1024.0;

#[derive(Clone)]
pub(super) struct Bounds {
    pub(super) connections: usize,
    pub(super) timeout: Duration,
    requests: Arc<Semaphore>,
    kibibytes: Arc<Semaphore>,
}

/// A request's share of the bounds, which dropping it gives back.
pub(super) struct Share {
    _request: OwnedSemaphorePermit,
    kibibytes: OwnedSemaphorePermit,
}

impl Bounds {
    pub(super) fn new(config: &Config, payload_limit: usize) -> Result<Self> {
        let connections = config.number("server.max-connections", "SERVER_MAX_CONNECTIONS", 512, 1..=1_000_000)?;
        let timeout =
            config.number("server.timeout-milliseconds", "SERVER_TIMEOUT_MILLISECONDS", 30_000, 1..=3_600_000)?;
        let (least, most) = (payload_limit as u64, 1 << 36);
        let default = (4 * least).max(64 << 20);
        let bytes = config.number("server.max-bytes-in-flight", "SERVER_MAX_BYTES_IN_FLIGHT", default, least..=most)?;
        Ok(Self {
            connections: connections as usize,
            timeout: Duration::from_millis(timeout),
            requests: Arc::new(Semaphore::new(connections as usize)),
            kibibytes: Arc::new(Semaphore::new(bytes.div_ceil(1024) as usize)),
        })
    }

    /// Reads a body of at most `limit` bytes, and stops at the first sign of more.
    pub(super) async fn read(&self, body: Body, limit: usize) -> Result<(Vec<u8>, Share), Problem> {
        let announced = body.size_hint();
        if announced.lower() > limit as u64 {
            return Err(Code::PayloadTooLarge.into());
        }
        let most = announced.upper().map_or(limit, |upper| upper.min(limit as u64) as usize);
        let mut share = Share { _request: take(&self.requests, 1)?, kibibytes: take(&self.kibibytes, 0)? };
        let (mut chunks, mut bytes, started) = (body.into_data_stream(), Vec::new(), Instant::now());
        loop {
            let deadline = started + self.timeout + Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_SECOND);
            let next = timeout_at(deadline.min(Instant::now() + self.timeout), chunks.next());
            let Some(chunk) = next.await.map_err(|_| Problem::TIMEOUT)? else { return Ok((bytes, share)) };
            let chunk = chunk.map_err(|_| Code::InvalidJson)?;
            let needed = bytes.len() + chunk.len();
            if needed > limit {
                return Err(Code::PayloadTooLarge.into());
            }
            if needed > bytes.capacity() {
                let capacity = (2 * needed).max(FREE_BYTES).min(most).max(needed);
                let charged = capacity.saturating_sub(FREE_BYTES).div_ceil(1024);
                share.kibibytes.merge(take(&self.kibibytes, charged.saturating_sub(share.kibibytes.num_permits()))?);
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
    }

    /// Waits until no request holds a share, and refuses those that come later.
    pub(super) async fn close(&self) {
        let _all = self.requests.acquire_many(self.connections as u32).await;
        self.requests.close();
    }
}

fn take(from: &Arc<Semaphore>, amount: usize) -> Result<OwnedSemaphorePermit, Code> {
    from.clone().try_acquire_many_owned(amount as u32).map_err(|_| Code::TargetUnavailable)
}

impl Share {
    /// A response body that keeps the share until it is sent, as a client may also be slow to read.
    pub(super) fn keep_for(self, text: String) -> Bytes {
        struct Kept(String, #[expect(dead_code)] Share);
        impl AsRef<[u8]> for Kept {
            fn as_ref(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }
        Bytes::from_owner(Kept(text, self))
    }
}
