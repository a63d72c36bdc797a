//! librdkafka's producer, which honours every property.
//!
//! rdkafka's own `flush` looks only every 100 ms, so waiting is done here.

use std::time::{Duration, Instant};

use mightyetl_core::Result;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::{PATIENCE, Producer, Stop};
use crate::client::{Cluster, Connection, Observer, Topic};
use crate::format::{Place, Record, Records};

/// How long one blocking call may keep a stop waiting.
const SLICE: Duration = Duration::from_secs(1);

pub(crate) struct Librdkafka {
    clients: Vec<BaseProducer<Observer>>,
    turn: usize,
    transactional: bool,
    in_transaction: bool,
    stop: Stop,
}

impl Librdkafka {
    /// Makes a client for each transactional id, or one without, and fences no one.
    pub(crate) fn new(connection: &Connection, ids: &[String], queue_kbytes: usize, stop: Stop) -> Result<Self> {
        let (transactional, queue) = (!ids.is_empty(), queue_kbytes.to_string());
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
        let client = |id: Option<&String>| {
            let mut fixed = vec![
                ("enable.idempotence", "true"),
                ("acks", "all"),
                // The observer has to see successes too.
                ("delivery.report.only.error", "false"),
                ("allow.auto.create.topics", "false"),
            ];
            fixed.extend(id.map(|id| ("transactional.id", id.as_str())));
            connection.client(&defaults, &fixed)
        };
        let clients =
            if transactional { ids.iter().map(Some).map(client).collect::<Result<_>>()? } else { vec![client(None)?] };
        Ok(Self { clients, turn: 0, transactional, in_transaction: false, stop })
    }

    /// Queues a copy of a record, waiting while the queue is full.
    fn queue(&self, record: Record<'_>, partition: Option<i32>) -> Result<()> {
        let (client, topic) = (&self.clients[self.turn], &record.topic.name);
        let headers = record.headers().fold(None, |headers: Option<OwnedHeaders>, (key, value)| {
            Some(headers.unwrap_or_default().insert(Header { key, value }))
        });
        let mut record =
            BaseRecord { partition, key: record.key, payload: record.value, headers, ..BaseRecord::to(topic) };
        while let Err((error, refused)) = client.send(record) {
            if error.rdkafka_error_code() != Some(Code::QueueFull) {
                return Err(explain(client, &format!("cannot write to the Kafka topic {topic}"), &error));
            }
            let queued = client.in_flight_count();
            self.poll()?;
            if client.in_flight_count() == queued {
                std::thread::sleep(Duration::from_micros(500));
            }
            record = refused;
        }
        Ok(())
    }

    /// Takes in what librdkafka has to say, and fails if a record did or if it is time to stop.
    fn poll(&self) -> Result<()> {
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
        self.stop.check()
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
                Err(KafkaError::Transaction(error)) if error.is_retriable() && started.elapsed() < PATIENCE => {
                    self.poll()?
                }
                outcome => return outcome.map_err(|error| explain(client, doing, &error)),
            }
        }
    }
}

impl Producer for Librdkafka {
    type Load = Records;

    fn fence(&mut self) -> Result<()> {
        let mut clients = self.clients.iter().filter(|_| self.transactional);
        clients.try_for_each(|client| {
            self.resume(client, "cannot start Kafka transactions", || client.init_transactions(SLICE))
        })
    }

    /// A refusal by a new topic would cost a replay, and librdkafka would take up to a second to look for it.
    fn meet(&mut self, cluster: &Cluster, topics: &[Topic]) -> Result<()> {
        topics.iter().try_for_each(|topic| cluster.await_leaders(topic))?;
        self.clients.iter().for_each(|client| _ = client.client().fetch_metadata(None, SLICE));
        self.poll()
    }

    fn send(&mut self, records: Records) -> Result<()> {
        let client = &self.clients[self.turn];
        if self.transactional && !self.in_transaction {
            client.begin_transaction().map_err(|error| explain(client, "cannot begin a Kafka transaction", &error))?;
            self.in_transaction = true;
        }
        // Newer records must not follow one that failed.
        self.poll()?;
        records.iter().try_for_each(|record| match record.place {
            Place::ByKey => self.queue(record, None),
            Place::First => self.queue(record, Some(0)),
            Place::Everywhere => {
                // librdkafka may have heard of more partitions than the topic had at first.
                let metadata = client.client().fetch_metadata(Some(&record.topic.name), PATIENCE);
                let metadata =
                    metadata.map_err(|error| explain(client, "cannot list a Kafka topic's partitions", &error))?;
                let known = metadata.topics().first().map_or(0, |topic| topic.partitions().len());
                (0..known.max(record.topic.partitions) as i32)
                    .try_for_each(|partition| self.queue(record, Some(partition)))
            }
        })
    }

    fn commit(&mut self, last: Records) -> Result<()> {
        if !self.transactional {
            self.confirm()?;
        }
        self.send(last)?;
        self.confirm()?;
        if self.transactional {
            let client = &self.clients[self.turn];
            self.resume(client, "cannot commit a Kafka transaction", || client.commit_transaction(SLICE))?;
            (self.in_transaction, self.turn) = (false, 1 - self.turn);
        }
        Ok(())
    }

    fn idle(&mut self) -> Result<()> {
        self.poll()
    }
}

/// Aborts an open transaction, which would hold consumers up until it timed out.
impl Drop for Librdkafka {
    fn drop(&mut self) {
        let client = &self.clients[self.turn];
        if self.in_transaction {
            client.purge(PurgeConfig::default().queue());
            _ = client.flush(SLICE * 2);
            _ = client.abort_transaction(SLICE * 2);
        }
    }
}

fn explain(client: &BaseProducer<Observer>, doing: &str, error: &KafkaError) -> mightyetl_core::Error {
    // The reason is often among the events that are still queued.
    client.poll(Duration::from_millis(10));
    client.context().explain(doing, error)
}
