//! Reading topics as a `read_committed` consumer does.

use std::time::Duration;

use mightyetl_test_servers::{Kafka, eventually};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Record {
    pub partition: i32,
    pub key: Option<String>,
    pub value: Option<String>,
    /// As `name=value`.
    pub headers: Vec<String>,
}

/// All that a topic holds once no transaction is open on it, in order within each partition. It need not exist.
pub fn records(kafka: &Kafka, topic: &str) -> Vec<Record> {
    let [committed, everything] = ["read_committed", "read_uncommitted"].map(|isolation| -> BaseConsumer {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", kafka.brokers()).set("isolation.level", isolation);
        config.set("group.id", "tests").set("enable.auto.commit", "false");
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10").create().unwrap()
    });
    let metadata = committed.fetch_metadata(None, PATIENCE).unwrap();
    let Some(found) = metadata.topics().iter().find(|found| found.name() == topic) else { return Vec::new() };
    let mut partitions = TopicPartitionList::new();
    for partition in found.partitions().iter().map(|partition| partition.id()) {
        // The broker answers a commit before it has marked the partitions.
        let end = |consumer: &BaseConsumer| consumer.fetch_watermarks(topic, partition, PATIENCE).map(|(_, end)| end);
        eventually("no open transaction", || matches!((end(&everything), end(&committed)), (Ok(a), Ok(b)) if a <= b));
        partitions.add_partition_offset(topic, partition, Offset::Beginning).unwrap();
    }
    committed.assign(&partitions).unwrap();

    let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8(bytes.into()).unwrap());
    let (mut read, mut unfinished) = (Vec::new(), found.partitions().iter().map(|it| it.id()).collect::<Vec<_>>());
    while !unfinished.is_empty() {
        match committed.poll(6 * PATIENCE).expect("the end of every partition") {
            Err(KafkaError::PartitionEOF(finished)) => unfinished.retain(|&partition| partition != finished),
            record => {
                let record = record.unwrap();
                let headers = record.headers().into_iter().flat_map(Headers::iter);
                let headers = headers.map(|it| format!("{}={}", it.key, text(it.value).unwrap_or_default())).collect();
                let (key, value) = (text(record.key()), text(record.payload()));
                read.push(Record { partition: record.partition(), key, value, headers });
            }
        }
    }
    read
}

/// The values of [`records`] as JSON, without tombstones.
pub fn events(kafka: &Kafka, topic: &str) -> Vec<Value> {
    let values = records(kafka, topic).into_iter().filter_map(|record| record.value);
    values.map(|value| serde_json::from_str(&value).unwrap()).collect()
}
