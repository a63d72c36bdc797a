//! The thread that owns an open target's clients, so that nothing blocks the async runtime.
//!
//! It does what it is told in order and stops at the first error, so a commit never follows a failed write.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use mightyetl_core::{Checkpoint, Error, Result, Table};
use rdkafka::producer::BaseRecord;
use tokio::sync::{Mutex, mpsc as async_mpsc, oneshot};

use super::producers::Producers;
use super::{Settings, checkpoint};
use crate::client::{Cluster, Topic, on_thread};
use crate::format::Records;

/// Records are handed over once they reach this size.
pub(super) const BUFFER_BYTES: usize = 256 << 10;
/// How far encoding may run ahead of the thread, as it does during a commit.
const BYTES_AHEAD: usize = 3 << 20;
const SPARE_BUFFERS: usize = BYTES_AHEAD / BUFFER_BYTES;

enum Command {
    Prepare(Vec<String>, oneshot::Sender<Vec<Topic>>),
    Send(Records),
    Commit(&'static str, String, oneshot::Sender<()>),
}

pub(super) struct Worker {
    commands: mpsc::Sender<Command>,
    /// The weight of each buffer that librdkafka has taken, with one that it has done with.
    sent: async_mpsc::UnboundedReceiver<(usize, Option<Records>)>,
    spare: Vec<Records>,
    bytes_ahead: usize,
    failure: Failure,
    stop: StopOnDrop,
    /// The mutex only makes it `Sync`.
    ended: Mutex<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
}

/// Why the thread ended. It is set before any channel closes.
#[derive(Clone, Default)]
struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    fn get(&self) -> Error {
        self.0.get().cloned().unwrap_or_else(|| Error::fatal("the thread of a Kafka client ended unexpectedly"))
    }

    fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.0.set(error.clone()))
    }
}

#[derive(Default)]
struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Worker {
    /// Connects, checks the topics of `tables`, fences older writers, and only then reads the checkpoint.
    pub(super) async fn open(settings: Settings, tables: Vec<Arc<Table>>) -> Result<(Self, Checkpoint)> {
        let (commands, inbox) = mpsc::channel();
        let (outbox, sent) = async_mpsc::unbounded_channel();
        let (opened, held) = oneshot::channel();
        let (failure, stop) = (Failure::default(), StopOnDrop::default());
        let (noted, stopped) = (failure.clone(), stop.0.clone());
        let ended = on_thread(move || {
            let (mut clients, held) = Clients::open(settings, &tables, stopped)?;
            _ = opened.send(held);
            clients.serve(&inbox, &outbox, &noted)
        });
        let Ok(held) = held.await else { return Err(ended.await.err().unwrap_or_else(|| failure.get())) };
        let ended = Mutex::new(Box::pin(ended) as _);
        Ok((Self { commands, sent, spare: Vec::new(), bytes_ahead: 0, failure, stop, ended }, held))
    }

    /// Describes topics, after creating those that are missing.
    pub(super) async fn prepare(&mut self, names: Vec<String>) -> Result<Vec<Topic>> {
        let (reply, topics) = oneshot::channel();
        self.tell(Command::Prepare(names, reply))?;
        topics.await.map_err(|_| self.failure.get())
    }

    /// An empty buffer, once the thread is not too far behind.
    pub(super) async fn buffer(&mut self) -> Result<Records> {
        while self.bytes_ahead >= BYTES_AHEAD || !self.sent.is_empty() {
            let (taken, free) = self.sent.recv().await.ok_or_else(|| self.failure.get())?;
            self.bytes_ahead -= taken;
            if let Some(mut records) = free.filter(|_| self.spare.len() < SPARE_BUFFERS) {
                records.clear(2 * BUFFER_BYTES);
                self.spare.push(records);
            }
        }
        Ok(self.spare.pop().unwrap_or_default())
    }

    pub(super) fn send(&mut self, records: Records) -> Result<()> {
        self.bytes_ahead += weight(&records);
        self.tell(Command::Send(records))
    }

    /// Commits all that was sent, with this record for the checkpoint topic.
    pub(super) fn commit(&self, key: &'static str, value: String) -> Result<impl Future<Output = Result<()>> + use<>> {
        let (reply, committed) = oneshot::channel();
        self.tell(Command::Commit(key, value, reply))?;
        let failure = self.failure.clone();
        Ok(async move { committed.await.map_err(|_| failure.get()) })
    }

    /// Waits until the thread has let go of everything. Dropping the worker ends it too, without the wait.
    pub(super) async fn close(self) {
        drop((self.stop, self.commands));
        _ = self.ended.into_inner().await;
    }

    fn tell(&self, command: Command) -> Result<()> {
        self.commands.send(command).map_err(|_| self.failure.get())
    }
}

/// The memory that a buffer stands for, however few bytes its records have.
fn weight(records: &Records) -> usize {
    1024 + records.size() + 64 * records.len()
}

struct Clients {
    settings: Settings,
    producers: Producers,
    cluster: Cluster,
}

impl Clients {
    fn open(settings: Settings, tables: &[Arc<Table>], stop: Arc<AtomicBool>) -> Result<(Self, Checkpoint)> {
        let producers = Producers::new(&settings, stop)?;
        let cluster = Cluster::connect(&settings.connection)?;
        settings.survey(&cluster, tables)?.into_iter().try_for_each(|topic| topic.map(drop))?;
        let topic = &settings.checkpoint_topic;
        let layout = checkpoint::layout(&settings.layout);
        cluster.ensure(std::slice::from_ref(topic), &layout)?.iter().try_for_each(checkpoint::lasts_in)?;
        producers.poll()?;
        producers.refresh();
        producers.fence()?;
        let held = checkpoint::read(&settings.connection, &cluster, topic, true)?;
        Ok((Self { settings, producers, cluster }, held.unwrap_or_default()))
    }

    fn serve(
        &mut self,
        inbox: &mpsc::Receiver<Command>,
        outbox: &async_mpsc::UnboundedSender<(usize, Option<Records>)>,
        failure: &Failure,
    ) -> Result<()> {
        loop {
            match inbox.recv_timeout(Duration::from_millis(500)) {
                Ok(Command::Prepare(names, reply)) => {
                    let topics = failure.note(self.cluster.ensure(&names, &self.settings.layout))?;
                    self.producers.refresh();
                    _ = reply.send(topics);
                }
                Ok(Command::Send(records)) => {
                    _ = outbox.send((weight(&records), failure.note(self.producers.send(records))?));
                }
                Ok(Command::Commit(key, value, reply)) => {
                    let record = BaseRecord::to(&self.settings.checkpoint_topic).partition(0);
                    failure.note(self.producers.commit(record.key(key.as_bytes()).payload(value.as_bytes())))?;
                    _ = reply.send(());
                    self.cluster.poll();
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    failure.note(self.producers.poll())?;
                    self.cluster.poll();
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }
}
