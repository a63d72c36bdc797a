use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::{
    Batch, Catalog, Checkpoint, Column, Context, Feed, Holds, Offset, Op, Pipeline, Result, Resume, Source, Table,
    TableName, Target, Type, async_trait,
};
use mightyetl_kafka::KafkaTarget;
use mightyetl_test_servers::Kafka;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, TopicPartitionList};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Record {
    pub partition: i32,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(String, Option<String>)>,
}

impl Record {
    pub fn json(&self) -> Value {
        self.value.as_ref().map_or(Value::Null, |value| serde_json::from_str(value).unwrap())
    }
}

pub fn brokers() -> String {
    Kafka::shared().brokers()
}

pub fn target() -> KafkaTarget {
    KafkaTarget::new(brokers())
}

/// With a property that only librdkafka's own producer honours.
pub fn through_librdkafka(target: KafkaTarget) -> KafkaTarget {
    target.property("linger.ms", 1)
}

/// Leads a target through each of the two producers.
pub const PRODUCERS: [fn(KafkaTarget) -> KafkaTarget; 2] = [|target| target, through_librdkafka];

pub fn table(schema: &str, name: &str) -> Arc<Table> {
    let columns = [Column::new("id", Type::Int64).required(), Column::new("value", Type::Text)];
    Arc::new(Table::new(TableName::new(schema, name), columns).with_key([0]))
}

/// Inserts into `table`, each at the offset after its id.
pub fn inserts(table: &Arc<Table>, ids: Range<u64>, value: &str) -> Batch {
    let mut batch = Batch::new("log");
    ids.for_each(|id| batch.push(Op::Insert, table, id + 1, [id.to_string().as_str(), value]).unwrap());
    batch
}

pub fn at(offset: u64) -> Checkpoint {
    let mut checkpoint = Checkpoint::default();
    checkpoint.set("log".into(), Some(Offset::from(offset).into()));
    checkpoint
}

/// Tries again after a transient error, as the engine does: a broker that was paused takes a while to lead again.
pub async fn open(target: &mut KafkaTarget, name: &str) -> Checkpoint {
    let opened = match target.open(&Context::new(name)).await {
        Err(error) if error.is_transient() => target.open(&Context::new(name)).await,
        opened => opened,
    };
    let Holds::Checkpoint(held) = opened.unwrap() else { panic!("no checkpoint") };
    held
}

pub async fn store(target: &mut KafkaTarget, batch: &Batch, checkpoint: &Checkpoint) -> Result<()> {
    target.write(batch).await?;
    target.commit(checkpoint).await?.await
}

/// Opens, writes, commits and closes.
pub async fn deliver(mut target: KafkaTarget, name: &str, batch: &Batch) -> Result<()> {
    target.open(&Context::new(name)).await?;
    let stored = store(&mut target, batch, &at(1)).await;
    target.close().await;
    stored
}

/// A pipeline whose source lists these tables and sends nothing.
pub fn listing(name: &str, tables: &[Arc<Table>], target: KafkaTarget) -> Pipeline {
    struct Listing(Vec<Arc<Table>>);

    #[async_trait]
    impl Source for Listing {
        async fn open(&mut self, _: &Context) -> Result<Catalog> {
            Ok(Catalog { tables: self.0.clone(), ..Catalog::default() })
        }

        async fn check(&self, _: &Context) -> Result<Catalog, Vec<mightyetl_core::Error>> {
            Ok(Catalog { tables: self.0.clone(), ..Catalog::default() })
        }

        async fn run(&mut self, _: Resume, _: &Feed) -> Result<()> {
            Ok(())
        }
    }
    Pipeline::new(name, Listing(tables.into())).to(target)
}

fn config(brokers: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers);
    config
}

pub async fn create_topic(name: &str, setting: (&str, &str)) {
    let admin: AdminClient<DefaultClientContext> = config(&brokers()).create().unwrap();
    let topic = NewTopic::new(name, 1, TopicReplication::Fixed(1)).set(setting.0, setting.1);
    admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    mightyetl_test_servers::eventually("the topic shows", || !topics(name).is_empty());
}

/// The topics whose names contain `part`, with their counts of partitions.
pub fn topics(part: &str) -> Vec<(String, usize)> {
    let consumer: BaseConsumer = config(&brokers()).create().unwrap();
    let metadata = consumer.fetch_metadata(None, PATIENCE).unwrap();
    let found = metadata.topics().iter().filter(|topic| topic.name().contains(part));
    let mut found: Vec<_> = found.map(|topic| (topic.name().into(), topic.partitions().len())).collect();
    found.sort();
    found
}

pub fn checkpoint_topic(name: &str) -> String {
    topics(&format!("mightyetl-checkpoint.{name}")).remove(0).0
}

pub fn read(topic: &str) -> Vec<Record> {
    read_from(&brokers(), topic)
}

/// All committed records, in order within each partition. It fails if a transaction stays open.
pub fn read_from(brokers: &str, topic: &str) -> Vec<Record> {
    let mut config = config(brokers);
    let everything: BaseConsumer = config.clone().set("isolation.level", "read_uncommitted").create().unwrap();
    config.set("group.id", "tests").set("enable.auto.commit", "false").set("enable.partition.eof", "true");
    let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
    let metadata = consumer.fetch_metadata(None, PATIENCE).unwrap();
    let Some(found) = metadata.topics().iter().find(|found| found.name() == topic) else { return Vec::new() };
    let mut partitions = TopicPartitionList::new();
    for partition in found.partitions() {
        let end = |client: &BaseConsumer| Some(client.fetch_watermarks(topic, partition.id(), PATIENCE).ok()?.1);
        let settled = (0..400).any(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt.min(50)));
            end(&consumer).is_some_and(|stable| Some(stable) == end(&everything))
        });
        assert!(settled, "an open transaction holds up the consumers of {topic}");
        partitions.add_partition_offset(topic, partition.id(), rdkafka::Offset::Beginning).unwrap();
    }
    consumer.assign(&partitions).unwrap();
    let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let (mut records, mut unfinished) = (Vec::new(), partitions.count());
    while unfinished > 0 {
        match consumer.poll(PATIENCE).expect("a record or the end of a partition") {
            Err(KafkaError::PartitionEOF(_)) => unfinished -= 1,
            record => {
                let record = record.unwrap();
                let headers = record.headers().into_iter().flat_map(Headers::iter);
                let headers = headers.map(|header| (header.key.into(), text(header.value))).collect();
                let (key, value) = (text(record.key()), text(record.payload()));
                records.push(Record { partition: record.partition(), key, value, headers });
            }
        }
    }
    records
}

/// The `id` of each new row.
pub fn ids(records: &[Record]) -> Vec<u64> {
    records.iter().map(|record| record.json()["after"]["id"].as_u64().unwrap()).collect()
}
