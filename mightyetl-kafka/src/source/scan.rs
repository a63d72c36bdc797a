//! Reads a topic once, outside any pipeline.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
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
///
/// An offset `from` that has been removed stands for the beginning. Returns the sum of the partitions' ends.
pub(crate) fn scan_from(
    connection: &Connection,
    topic: &str,
    only: Option<i32>,
    from: i64,
    mut take: impl FnMut(&Record<'_>) -> Result<ControlFlow<()>>,
) -> Result<i64> {
    let consumer = connection.reader(topic, &[("enable.partition.eof", "true"), ("auto.offset.reset", "earliest")])?;
    let doing = format!("cannot read the Kafka topic {topic}");
    let failed = |error| explain(&consumer, &doing, &error);
    let metadata = consumer.fetch_metadata(Some(topic), PATIENCE).map_err(failed)?;
    let (mut partitions, mut ends, mut total) = (TopicPartitionList::new(), BTreeMap::new(), 0);
    for found in metadata.topics() {
        match found.error().map(Code::from) {
            None | Some(Code::UnknownTopicOrPartition) => {}
            Some(code) => return Err(failed(KafkaError::MetadataFetch(code))),
        }
        for index in found.partitions().iter().map(|it| it.id()).filter(|it| only.is_none_or(|only| only == *it)) {
            let (low, end) = consumer.fetch_watermarks(topic, index, PATIENCE).map_err(failed)?;
            total += end;
            if from.max(low) < end {
                ends.insert(index, end);
                partitions.add_partition_offset(topic, index, Offset::Offset(from.max(low))).map_err(failed)?;
            }
        }
    }
    consumer.assign(&partitions).map_err(failed)?;
    while !ends.is_empty() {
        match consumer.poll(PATIENCE) {
            Some(Ok(message)) => {
                let record = Record::of(topic, &message);
                if ends.get(&record.partition).is_none_or(|&end| record.offset >= end) {
                    ends.remove(&record.partition);
                } else if take(&record)?.is_break() {
                    break;
                }
            }
            Some(Err(KafkaError::PartitionEOF(index))) => _ = ends.remove(&index),
            // librdkafka insists on a group, though this reader never joins it.
            Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) => {}
            Some(Err(error)) => return Err(failed(error)),
            None => return Err(consumer.context().transient(&format!("{doing}: timed out"))),
        }
    }
    Ok(total)
}
