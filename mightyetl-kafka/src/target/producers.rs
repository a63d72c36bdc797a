//! Sends records and commits them with their checkpoint. Every call blocks.
//!
//! A broker answers a commit before it has finished with it, and turns the same producer's next transaction away
//! meanwhile, whereupon librdkafka sleeps for a fixed 20 ms. So two producers take turns. One transaction is open at
//! a time, which keeps every partition in order.
//!
//! Fencing needs two rules. A writer fences the first producer before the second, and commits through the first before
//! the second. Of two writers that open at once, the one that lost the first producer then never commits at all.
//!
//! rdkafka's own `flush` looks only every 100 ms, so waiting is done here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mightyetl_core::{Error, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer, PurgeConfig};

use super::{Delivery, Settings};
use crate::client::{Observer, lend};
use crate::format::{EVERY_PARTITION, Records};

/// How long one blocking call may keep a stop waiting.
const SLICE: Duration = Duration::from_secs(1);
/// A run that meets a full queue is offered again, so it should be short.
const LONGEST_RUN: usize = 128;
/// One slow record keeps its whole buffer, so the queue's own limit does not bound these.
const MOST_LENT: usize = 48;
const TRANSACTION_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Producers {
    clients: Vec<BaseProducer<Observer>>,
    /// Buffers with records that may be under way.
    lent: Vec<Arc<Records>>,
    turn: usize,
    transactional: bool,
    in_transaction: bool,
    stop: Arc<AtomicBool>,
}

impl Producers {
    /// Makes the clients, without fencing anyone.
    pub(super) fn new(settings: &Settings, stop: Arc<AtomicBool>) -> Result<Self> {
        let transactional = settings.delivery == Delivery::ExactlyOnce;
        let queue = settings.queue_kbytes.to_string();
        let mut defaults = vec![
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            // Records arrive in bursts, so this fills batches. In a transaction it passes while partitions are added.
            ("linger.ms", if transactional { "2" } else { "1" }),
            ("queue.buffering.max.kbytes", &queue),
            ("queue.buffering.max.messages", "32768"),
        ];
        // With transactions, their own timeout of a minute applies.
        defaults.extend((!transactional).then_some(("message.timeout.ms", "60000")));
        let client = |id: Option<String>| {
            let mut fixed = vec![
                ("enable.idempotence", "true"),
                ("acks", "all"),
                // The observer has to see successes too.
                ("delivery.report.only.error", "false"),
                ("allow.auto.create.topics", "false"),
            ];
            fixed.extend(id.as_deref().map(|id| ("transactional.id", id)));
            settings.connection.client(&defaults, &fixed)
        };
        let clients = match transactional {
            true => (0..2)
                .map(|turn| client(Some(format!("{}.{turn}", settings.checkpoint_topic))))
                .collect::<Result<_>>()?,
            false => vec![client(None)?],
        };
        Ok(Self { clients, lent: Vec::new(), turn: 0, transactional, in_transaction: false, stop })
    }

    /// Shuts out every older writer, and ends whatever transaction it left open.
    pub(super) fn fence(&self) -> Result<()> {
        let mut clients = self.clients.iter().filter(|_| self.transactional);
        clients.try_for_each(|client| {
            self.resume(client, "cannot start Kafka transactions", || client.init_transactions(SLICE)).map_err(
                |error| match error.remedy() {
                    Some(_) => error,
                    None => error.with_remedy(
                        "with fewer than three brokers, lower their `transaction.state.log.replication.factor` and \
                         `transaction.state.log.min.isr`; without transactions, set `delivery: at_least_once`",
                    ),
                },
            )
        })
    }

    /// Learns of new topics now. librdkafka would take up to a second to look for them.
    pub(super) fn refresh(&self) {
        self.clients.iter().for_each(|client| _ = client.client().fetch_metadata(None, SLICE));
    }

    /// Queues records, waiting while the queue is full. Returns a buffer that librdkafka has done with, if it has one.
    pub(super) fn send(&mut self, records: Records) -> Result<Option<Records>> {
        self.begin()?;
        let (records, mut next) = (Arc::new(records), 0);
        while next < records.len() {
            let run = next..next + records.plain_from(next, LONGEST_RUN);
            if run.is_empty() {
                self.send_special(&records, next)?;
                next += 1;
                continue;
            }
            let client = &mut self.clients[self.turn];
            let refused =
                |client: &_, code| refusal(client, records.get(next).topic, &KafkaError::MessageProduction(code));
            next += lend(client, &records, run.clone()).map_err(|code| refused(client, code))?;
            if next < run.end {
                self.make_room()?;
            }
        }
        self.lent.push(records);
        loop {
            match self.lent.iter().position(|buffer| Arc::strong_count(buffer) == 1) {
                Some(free) => return Ok(Arc::into_inner(self.lent.remove(free))),
                None if self.lent.len() < MOST_LENT => return Ok(None),
                None => self.make_room()?,
            }
        }
    }

    fn begin(&mut self) -> Result<()> {
        let client = &self.clients[self.turn];
        if self.transactional && !self.in_transaction {
            client.begin_transaction().map_err(|error| explain(client, "cannot begin a Kafka transaction", &error))?;
            self.in_transaction = true;
        }
        // Newer records must not follow one that failed.
        self.poll()
    }

    /// Queues a record that has headers, or goes to every partition.
    fn send_special(&self, records: &Records, index: usize) -> Result<()> {
        let (client, record) = (&self.clients[self.turn], records.get(index));
        let queue =
            |partition| self.queue(BaseRecord { partition, headers: records.headers(index), ..records.get(index) });
        if record.partition != Some(EVERY_PARTITION) {
            return queue(record.partition);
        }
        let metadata = client.client().fetch_metadata(Some(record.topic), TRANSACTION_PATIENCE);
        let metadata = metadata.map_err(|error| explain(client, "cannot list a Kafka topic's partitions", &error))?;
        match metadata.topics().first().map_or(0, |topic| topic.partitions().len()) {
            0 => Err(Error::transient(format!("the Kafka topic {} has no partitions", record.topic))),
            partitions => (0..partitions as i32).map(Some).try_for_each(queue),
        }
    }

    /// Queues a copy of one record.
    fn queue(&self, record: BaseRecord<'_, [u8], [u8]>) -> Result<()> {
        let (client, BaseRecord { topic, partition, key, payload, headers, .. }) = (&self.clients[self.turn], record);
        let mut record =
            BaseRecord { partition, key, payload, headers, ..BaseRecord::with_opaque_to(topic, Arc::default()) };
        while let Err((error, refused)) = client.send(record) {
            if error.rdkafka_error_code() != Some(Code::QueueFull) {
                return Err(refusal(client, topic, &error));
            }
            self.make_room()?;
            record = refused;
        }
        Ok(())
    }

    /// Takes in a delivery report, or else waits a moment for one.
    fn make_room(&self) -> Result<()> {
        let queued = self.clients[self.turn].in_flight_count();
        self.poll()?;
        if self.clients[self.turn].in_flight_count() == queued {
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }

    /// Makes everything that was sent durable, and with it `checkpoint`.
    pub(super) fn commit(&mut self, checkpoint: BaseRecord<'_, [u8], [u8]>) -> Result<()> {
        if !self.transactional {
            self.confirm()?;
        }
        self.begin()?;
        self.queue(checkpoint)?;
        self.confirm()?;
        if self.transactional {
            let client = &self.clients[self.turn];
            self.resume(client, "cannot commit a Kafka transaction", || client.commit_transaction(SLICE))?;
            (self.in_transaction, self.turn) = (false, 1 - self.turn);
        }
        Ok(())
    }

    /// Takes in what librdkafka has to say, and fails if a record did or if it is time to stop.
    pub(super) fn poll(&self) -> Result<()> {
        for client in &self.clients {
            // A call takes in one event.
            let mut before = i32::MAX;
            while let waiting = client.in_flight_count()
                && (1..before).contains(&waiting)
            {
                client.poll(Duration::ZERO);
                before = waiting;
            }
            client.context().healthy()?;
        }
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Error::transient("the Kafka target was closed")),
            false => Ok(()),
        }
    }

    /// Waits until the brokers have every record. Each stays in the count until `poll` has seen its fate.
    fn confirm(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            let done = self.clients[self.turn].in_flight_count() == 0;
            self.poll()?;
            if done {
                return Ok(());
            }
            std::thread::sleep((started.elapsed() / 16).clamp(Duration::from_micros(200), Duration::from_millis(10)));
        }
    }

    /// Repeats a call that goes on where its timeout left it.
    fn resume(&self, client: &BaseProducer<Observer>, doing: &str, call: impl Fn() -> KafkaResult<()>) -> Result<()> {
        let started = Instant::now();
        loop {
            match call() {
                Err(KafkaError::Transaction(error))
                    if error.is_retriable() && started.elapsed() < TRANSACTION_PATIENCE =>
                {
                    self.poll()?;
                }
                outcome => return outcome.map_err(|error| explain(client, doing, &error)),
            }
        }
    }
}

/// Aborts an open transaction, which would hold consumers up until it timed out.
impl Drop for Producers {
    fn drop(&mut self) {
        let client = &self.clients[self.turn];
        if self.in_transaction {
            client.purge(PurgeConfig::default().queue());
            _ = client.flush(SLICE * 2);
            _ = client.abort_transaction(SLICE * 2);
        }
    }
}

fn refusal(client: &BaseProducer<Observer>, topic: &str, error: &KafkaError) -> Error {
    explain(client, &format!("cannot write to the Kafka topic {topic}"), error)
}

fn explain(client: &BaseProducer<Observer>, doing: &str, error: &KafkaError) -> Error {
    // The reason is often among the events that are still queued.
    client.poll(Duration::from_millis(10));
    client.context().explain(doing, error)
}
