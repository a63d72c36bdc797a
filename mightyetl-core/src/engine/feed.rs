//! The source's end of the queues to the targets.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::{Counts, steps};
use crate::copy::SharedTarget;
use crate::{Batch, Context, Error, Op, Phase, Result, Resume, Table, Transform};

/// What a target's writer takes from its queue.
#[derive(Clone)]
pub(super) enum Item {
    /// A batch keeps its share of the queue's bytes until the slowest target has written it.
    Batch(Arc<(Batch, OwnedSemaphorePermit)>),
    /// Asks for a commit of everything before it. Barriers are numbered from 1.
    Barrier(u64),
    /// A finite source has sent everything.
    Finished,
}

/// A call that the writer makes to a shared target, ahead of its queue.
pub(super) type Request = Box<dyn FnOnce(&mut dyn SharedTarget) -> BoxFuture<'_, Result<()>> + Send>;

/// The writers' queues, which all get the same items in the same order.
pub(super) struct Queues {
    pub(super) senders: Vec<mpsc::UnboundedSender<Item>>,
    pub(super) barriers: u64,
    /// The number of the latest batch.
    pub(super) batches: u64,
    /// How many records this attempt has sent.
    pub(super) records: u64,
}

/// Barriers that the writers have made durable, and the one that stands for having caught up.
#[derive(Default)]
pub(super) struct Barriers {
    pub(super) passed: Vec<u64>,
    pub(super) caught_up: Option<u64>,
    /// Whether the source wants the run to end there.
    pub(super) ends_run: bool,
}

/// How much of its queue a writer has made durable, for the targets that [follow](crate::Target::follows_others) it.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) items: u64,
    /// Whether it will get no further.
    pub(super) ended: bool,
}

impl Barriers {
    pub(super) fn all_passed(&self, barrier: u64) -> bool {
        self.passed.iter().all(|&passed| passed >= barrier)
    }
}

/// Takes a source's batches to the targets, and tells it what they hold. Clones feed the same pipeline.
#[derive(Clone)]
pub struct Feed {
    pub(super) context: Context,
    pub(super) transforms: Arc<[Arc<dyn Transform>]>,
    pub(super) room: Arc<Semaphore>,
    /// How many batches have had to wait for room.
    pub(super) waits: Arc<AtomicU64>,
    pub(super) queues: Arc<Mutex<Queues>>,
    pub(super) barriers: watch::Sender<Barriers>,
    pub(super) progress: watch::Sender<Vec<Progress>>,
    pub(super) durable: watch::Sender<Resume>,
    /// Where the attempt began.
    pub(super) from: Arc<Resume>,
    pub(super) counts: Arc<Counts>,
    /// `None` unless the one target can be shared.
    pub(super) requests: Option<mpsc::UnboundedSender<Request>>,
    pub(super) has_company: Arc<AtomicBool>,
}

impl Feed {
    /// The pipeline that it feeds.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Transforms a batch and queues it for every target, waiting for room. Cancelled, it queues nothing.
    ///
    /// Batches of one lane are sent one after the other. Those of different lanes may be sent at once.
    pub async fn send(&self, mut batch: Batch) -> Result<()> {
        batch.seal();
        let held = self.from.position(batch.lane()).map(|position| position.offset);
        let (last, rows) = (batch.last_offset(), count_rows(&batch) + batch.unparsed.len() as u64);
        let (passed, traced) =
            (steps::pass(batch, held, &self.transforms, &self.context).await?, self.context.keeps_letters());
        let share = passed.size(traced).min(self.context.limits.queue_bytes as usize);
        self.waits.fetch_add(u64::from(self.room.available_permits() < share), Ordering::Relaxed);
        let permit = self.room.clone().acquire_many_owned(share as u32).await.map_err(|_| ended())?;
        self.counts.read(&passed, held, last, &self.context);
        self.enqueue(|queues| {
            let read_before = queues.records;
            (queues.batches, queues.records) = (queues.batches + 1, read_before + rows);
            let batch = match traced {
                true => passed.traced(|trace| (trace.number, trace.read_before) = (queues.batches, read_before)),
                false => passed.batch,
            };
            Item::Batch(Arc::new((batch, permit)))
        });
        if rows > 0 {
            self.leave_start();
        }
        spread(rows as usize);
        Ok(())
    }

    /// Each call of the result says whether the targets could take more: no batch has waited for room since the last.
    pub(crate) fn watch_pace(&self) -> impl FnMut() -> bool {
        let waits = || self.waits.load(Ordering::Relaxed);
        let mut seen = waits();
        move || std::mem::replace(&mut seen, waits()) == seen && self.room.available_permits() > 0
    }

    /// Waits until everything sent so far is durable in every target. Not to be called in mid-transaction.
    pub async fn flush(&self) -> Result<()> {
        let barrier = self.barrier();
        self.barriers.subscribe().wait_for(|barriers| barriers.all_passed(barrier)).await.map_err(|_| ended())?;
        Ok(())
    }

    /// Has the targets finish, and waits for that, for a source that has to see what they reject in doing so.
    pub(crate) async fn finish(&self) -> Result<()> {
        self.enqueue(|_| Item::Finished);
        self.flush().await
    }

    /// Says that all that the source held when the run began has been sent.
    pub fn caught_up(&self) {
        self.leave_start();
        let barrier = self.barrier();
        self.barriers.send_modify(|barriers| _ = barriers.caught_up.get_or_insert(barrier));
    }

    /// Says that it has [caught up](Self::caught_up), and ends the run once that is durable. Unlike a source that has
    /// finished, this one is run again the next time. It never resolves.
    pub async fn end_run(&self) {
        self.barriers.send_modify(|barriers| barriers.ends_run = true);
        self.caught_up();
        std::future::pending().await
    }

    /// What the targets hold durably, as it changes. A source acknowledges no more than this.
    pub fn durable(&self) -> watch::Receiver<Resume> {
        self.durable.subscribe()
    }

    /// Gives a phase to a source that delivers without having reported one.
    fn leave_start(&self) {
        self.context.report(|status| {
            if status.phase == Phase::Starting {
                status.phase = if self.context.catalog.finite { Phase::Copying } else { Phase::Streaming };
            }
        });
    }

    /// Whether other instances can copy into the targets too.
    pub(crate) fn is_shared(&self) -> bool {
        self.requests.is_some()
    }

    /// Whether another instance was seen to copy rows.
    pub(crate) fn has_company(&self) -> bool {
        self.has_company.load(Ordering::Relaxed)
    }

    pub(crate) fn note_company(&self) {
        self.has_company.store(true, Ordering::Relaxed);
    }

    /// Calls the shared target between two writes. If that fails it never resolves: the attempt ends with the error.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut dyn SharedTarget) -> BoxFuture<'_, Result<T>> + Send + 'static,
    ) -> T {
        let (answer, answered) = oneshot::channel();
        _ = self.requests.as_ref().expect("the target is shared").send(Box::new(|target| {
            let call = call(target);
            Box::pin(async { call.await.map(|value| _ = answer.send(value)) })
        }));
        match answered.await {
            Ok(value) => value,
            Err(_) => std::future::pending().await,
        }
    }

    /// The tables whose definitions the steps make of these. A step's `reshape` need not know that.
    pub(crate) async fn destinations(&self, tables: &[Arc<Table>]) -> Result<Vec<Arc<Table>>> {
        let mut batch = Batch::new("");
        tables.iter().try_for_each(|table| batch.start(Op::Schema, table, 1.into()).finish())?;
        batch.seal();
        let batch = steps::pass(batch, None, &self.transforms, &self.context).await?.batch;
        Ok(batch.iter().filter(|change| change.op() == Op::Schema).map(|change| change.table().clone()).collect())
    }

    fn barrier(&self) -> u64 {
        self.enqueue(|queues| {
            queues.barriers += 1;
            Item::Barrier(queues.barriers)
        })
    }

    /// Queues an item for every writer, and returns the number of the latest barrier.
    pub(super) fn enqueue(&self, item: impl FnOnce(&mut Queues) -> Item) -> u64 {
        let mut queues = self.queues.lock().expect("nothing panics under this lock");
        let item = item(&mut queues);
        for sender in &queues.senders {
            // A writer that is gone has failed, and the engine is about to end this attempt with its error.
            _ = sender.send(item.clone());
        }
        queues.barriers
    }

    /// Lets the writers finish what is queued, even if the source has kept a clone.
    pub(super) fn close(&self) {
        self.room.close();
        self.queues.lock().expect("nothing panics under this lock").senders.clear();
    }
}

fn ended() -> Error {
    Error::transient("the pipeline no longer takes batches")
}

pub(super) fn count_rows(batch: &Batch) -> u64 {
    batch.entries.iter().filter(|entry| entry.op.is_record()).count() as u64
}

/// Lets another thread run the task that this one has just woken, ahead of long work on some `rows`.
///
/// Tokio keeps the last woken task for the waker's own thread, so a source and a target that both have work would take
/// turns on one core. A spawned task takes that place instead.
pub(super) fn spread(rows: usize) {
    const WORTH_A_THREAD: usize = 200;
    if rows >= WORTH_A_THREAD {
        tokio::spawn(async {});
    }
}
