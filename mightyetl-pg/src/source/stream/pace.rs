//! When to read from the replication socket.

use std::time::Duration;

use mightyetl_core::Result;

use crate::replication::WalStream;

#[derive(Default)]
pub(super) struct Pace {
    pub(super) behind: bool,
}

impl Pace {
    /// Cancel-safe.
    pub(super) async fn fill(&mut self, stream: &mut WalStream, behind: bool) -> Result<()> {
        if behind && stream.is_tcp() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        stream.fill().await.map(drop)
    }
}
