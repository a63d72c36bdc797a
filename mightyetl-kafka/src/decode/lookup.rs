//! Looks things up in Kafka, beside the source's own reading. Every call blocks.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::Duration;

use mightyetl_core::{Error, Result};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::client::{Closer, Connection, Observer};
use crate::source::{Record, explain};

/// How long a request, or an open transaction, is waited for.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Lookup {
    connection: Connection,
    /// It writes nothing. Unlike a consumer, it closes at once.
    probe: BaseProducer<Observer>,
    closer: Closer,
}

impl Lookup {
    pub(super) fn new(connection: &Connection) -> Result<Self> {
        let fixed = [("isolation.level", "read_uncommitted"), ("allow.auto.create.topics", "false")];
        Ok(Self { connection: connection.clone(), probe: connection.client(&[], &fixed)?, closer: Closer::default() })
    }

    /// Each topic, with its number of partitions.
    pub(super) fn topics(&self) -> Result<HashMap<String, usize>> {
        let metadata = self.answer(self.probe.client().fetch_metadata(None, PATIENCE), "cannot list Kafka's topics")?;
        Ok(metadata.topics().iter().map(|topic| (topic.name().into(), topic.partitions().len())).collect())
    }

    /// A partition's end, counting the records of open transactions.
    pub(super) fn end(&self, topic: &str, partition: i32) -> Result<i64> {
        Ok(self.answer(self.probe.client().fetch_watermarks(topic, partition, PATIENCE), &reading(topic))?.1)
    }

    /// Gives `take` the committed records from an offset on, up to the end or to an open transaction. Returns the
    /// offset of that.
    pub(super) fn read(
        &self,
        topic: &str,
        partition: i32,
        from: i64,
        mut take: impl FnMut(&Record<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<i64> {
        let fixed = [("enable.partition.eof", "true"), ("auto.offset.reset", "earliest"), ("fetch.wait.max.ms", "10")];
        let consumer = self.connection.reader(topic, &fixed)?;
        let failed = |error| explain(&consumer, &reading(topic), &error);
        let mut read = || {
            let (start, end) = consumer.fetch_watermarks(topic, partition, PATIENCE).map_err(failed)?;
            let (mut list, mut next) = (TopicPartitionList::new(), from.max(start));
            list.add_partition_offset(topic, partition, Offset::Offset(next)).map_err(failed)?;
            consumer.assign(&list).map_err(failed)?;
            while next < end {
                match consumer.poll(PATIENCE) {
                    Some(Ok(it)) if it.offset() >= end || take(&Record::of(topic, &it))?.is_break() => break,
                    Some(Ok(message)) => next = message.offset() + 1,
                    Some(Err(KafkaError::PartitionEOF(_))) => break,
                    // librdkafka insists on a group, though this reader never joins it.
                    Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {}
                    Some(Err(error)) => return Err(failed(error)),
                    None => return Err(Error::transient(format!("{}: timed out", reading(topic)))),
                }
            }
            Ok(end)
        };
        let end = read();
        self.closer.close(consumer);
        end
    }

    fn answer<T>(&self, answer: Result<T, KafkaError>, doing: &str) -> Result<T> {
        // What librdkafka logs piles up otherwise.
        while self.probe.in_flight_count() > 0 {
            self.probe.poll(Duration::ZERO);
        }
        answer.map_err(|error| self.probe.context().explain(doing, &error))
    }
}

fn reading(topic: &str) -> String {
    format!("cannot read the Kafka topic {topic}")
}
