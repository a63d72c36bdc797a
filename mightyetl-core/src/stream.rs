//! Consuming a pipeline as a `Stream`, with explicit acknowledgement.

use std::ops::Deref;
use std::pin::Pin;
use std::task::{self, Poll};

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::{mpsc, oneshot};

use crate::{Batch, Checkpoint, Context, Durable, Error, Handle, Holds, Pipeline, Result, Target};

impl Pipeline {
    /// Runs it as a task, with the returned stream as one more target. Delivery is at least once.
    pub fn stream(self) -> Deliveries {
        let (sender, receiver) = mpsc::channel(1);
        let handle = self.to(StreamTarget { sender, unconfirmed: Vec::new() }).spawn();
        let deliveries = stream::unfold(receiver, async |mut receiver| Some((Ok(receiver.recv().await?), receiver)));
        let ending = stream::once(std::future::ready(handle.clone()))
            .filter_map(async |handle| handle.wait().await.err().map(Err));
        Deliveries { items: deliveries.chain(ending).boxed(), handle }
    }
}

/// A pipeline's batches, and then its error if it fails. Dropping the stream stops the pipeline.
pub struct Deliveries {
    items: BoxStream<'static, Result<Delivery>>,
    handle: Handle,
}

impl Deliveries {
    /// The next batch, or `None` once the pipeline has ended.
    pub async fn next(&mut self) -> Option<Result<Delivery>> {
        self.items.next().await
    }

    /// The pipeline behind it. After a stop, go on acknowledging until the stream ends.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Stream for Deliveries {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        self.items.poll_next_unpin(context)
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        self.handle.request_stop();
    }
}

/// A batch that awaits acknowledgement. Dropped without one, it is delivered again, as is all that came after it.
#[derive(Debug)]
#[must_use = "a batch is delivered again unless it is acknowledged"]
pub struct Delivery {
    batch: Batch,
    acknowledged: oneshot::Sender<()>,
}

impl Delivery {
    /// Says that the batch is done with. Any order will do: the checkpoint passes only an unbroken run of them.
    pub fn ack(self) {
        // If nobody listens, the pipeline has restarted and will deliver the batch again.
        _ = self.acknowledged.send(());
    }
}

impl Deref for Delivery {
    type Target = Batch;

    fn deref(&self) -> &Batch {
        &self.batch
    }
}

struct StreamTarget {
    sender: mpsc::Sender<Delivery>,
    unconfirmed: Vec<oneshot::Receiver<()>>,
}

#[async_trait]
impl Target for StreamTarget {
    async fn open(&mut self, _: &Context) -> Result<Holds> {
        self.unconfirmed.clear();
        Ok(Holds::StateFolder)
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let (acknowledged, unconfirmed) = oneshot::channel();
        self.unconfirmed.push(unconfirmed);
        // A stream that is gone drops the delivery, which fails the commit that would pass it.
        _ = self.sender.send(Delivery { batch: batch.clone(), acknowledged }).await;
        Ok(())
    }

    async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
        let unconfirmed = std::mem::take(&mut self.unconfirmed);
        Ok(Durable::after(async {
            for acknowledged in unconfirmed {
                acknowledged.await.map_err(|_| Error::transient("a delivery was dropped without `ack`"))?;
            }
            Ok(())
        }))
    }

    fn name(&self) -> &str {
        "stream"
    }

    fn splits_transactions(&self) -> bool {
        true
    }
}
