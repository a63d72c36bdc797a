//! Reads a topic once, outside any pipeline.

use std::time::Duration;

use mightyetl_core::Result;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::decoder::Record;
use super::desk::explain;
use crate::client::Connection;

/// How long reading may go on without progress.
const PATIENCE: Duration = Duration::from_secs(30);

/// Gives `take` each committed record of a topic, or of one of its partitions, up to the end or to an open
/// transaction. It blocks, and joins no group. A topic that does not exist has no records.
pub(crate) fn scan(
    connection: &Connection,
    topic: &str,
    only: Option<i32>,
    mut take: impl FnMut(&Record<'_>) -> Result<()>,
) -> Result<()> {
    let consumer = connection.reader(topic, &[("enable.partition.eof", "true"), ("auto.offset.reset", "earliest")])?;
    let doing = format!("cannot read the Kafka topic {topic}");
    let failed = |error| explain(&consumer, &doing, &error);
    let metadata = consumer.fetch_metadata(Some(topic), PATIENCE).map_err(failed)?;
    let (mut partitions, mut ends) = (TopicPartitionList::new(), std::collections::BTreeMap::new());
    for found in metadata.topics() {
        match found.error().map(Code::from) {
            None | Some(Code::UnknownTopicOrPartition) => {}
            Some(code) => return Err(failed(KafkaError::MetadataFetch(code))),
        }
        for index in found.partitions().iter().map(|it| it.id()).filter(|it| only.is_none_or(|only| only == *it)) {
            ends.insert(index, consumer.fetch_watermarks(topic, index, PATIENCE).map_err(failed)?.1);
            partitions.add_partition_offset(topic, index, Offset::Beginning).map_err(failed)?;
        }
    }
    consumer.assign(&partitions).map_err(failed)?;
    while !ends.is_empty() {
        match consumer.poll(PATIENCE) {
            Some(Ok(message)) => {
                let record = Record::of(topic, &message);
                match ends.get(&record.partition) {
                    Some(&end) if record.offset < end => take(&record)?,
                    _ => _ = ends.remove(&record.partition),
                }
            }
            Some(Err(KafkaError::PartitionEOF(index))) => _ = ends.remove(&index),
            // librdkafka insists on a group, though this reader never joins it.
            Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {}
            Some(Err(error)) => return Err(failed(error)),
            None => return Err(consumer.context().transient(&format!("{doing}: timed out"))),
        }
    }
    Ok(())
}
