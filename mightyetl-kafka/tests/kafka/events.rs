//! What the source makes of records that say too little by themselves.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mightyetl_core::{Cell, ErrorKind, Pipeline, Result, for_each};
use mightyetl_kafka::KafkaSource;
use mightyetl_test_servers::unique;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tempfile::TempDir;

use crate::support::{brokers, create_topic};

/// A topic of one partition, and a pipeline that reads it.
struct Topic {
    name: String,
    producer: FutureProducer,
    state: TempDir,
}

impl Topic {
    async fn new() -> Self {
        let name = unique("events");
        create_topic(&name, ("cleanup.policy", "delete")).await;
        let producer = ClientConfig::new().set("bootstrap.servers", brokers()).create().unwrap();
        Self { name, producer, state: TempDir::new().unwrap() }
    }

    /// An empty key or value is null.
    async fn send(&self, key: &str, value: &str, header: Option<&str>) {
        let mut record = FutureRecord::<str, str>::to(&self.name);
        [record.key, record.payload] = [key, value].map(|text| Some(text).filter(|text| !text.is_empty()));
        record.headers = header.map(|key| OwnedHeaders::new().insert(Header { key, value: Some("{}") }));
        self.producer.send(record, Duration::from_secs(30)).await.unwrap();
    }

    /// Runs anew from where the last run ended, and shows each change with its table's key.
    async fn read(&self) -> Result<Vec<String>> {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let shown = seen.clone();
        let target = for_each(move |change| {
            let cells = change.after().or(change.before()).into_iter().flat_map(|row| row.cells());
            let cells: Vec<_> = cells.filter_map(Cell::value).collect();
            let (op, table) = (change.op(), change.table());
            let line = format!("{} {} {:?} {}", op.as_str(), table.name, table.key, cells.join("|"));
            shown.lock().unwrap().extend((!op.is_notice()).then_some(line));
            Ok(())
        });
        let pipeline = Pipeline::new(&self.name, KafkaSource::new(brokers()).topics([&self.name]));
        pipeline.state(self.state.path()).to(target).until_caught_up().run().await?;
        Ok(std::mem::take(&mut seen.lock().unwrap()))
    }
}

fn event(op: &str, before: &str, after: &str) -> String {
    let source = r#"{"version":"3.7.1.Final","connector":"postgresql","schema":"public","table":"item","txId":7}"#;
    format!(r#"{{"before":{before},"after":{after},"source":{source},"op":"{op}"}}"#)
}

#[tokio::test]
async fn a_run_that_starts_at_a_tombstone_or_a_truncate_reads_it_as_any_other_would() {
    let (topic, [one, two]) = (Topic::new().await, [r#"{"id":1}"#, r#"{"id":2}"#]);
    topic.send(one, &event("c", "null", r#"{"id":1,"a":"x"}"#), None).await;
    topic.send(one, &event("d", one, "null"), None).await;
    assert_eq!(topic.read().await.unwrap(), ["insert public.item [0] 1|x", "delete public.item [0] 1"]);

    topic.send(one, "", None).await;
    assert_eq!(topic.read().await.unwrap(), [""; 0]);
    // As compaction leaves them, with no event near enough to name the table.
    for _ in 0..10 {
        topic.send(two, "", None).await;
    }
    assert_eq!(topic.read().await.unwrap(), ["delete public.item [0] 2"; 10]);
    topic.send(two, "", None).await;
    assert_eq!(topic.read().await.unwrap(), ["delete public.item [0] 2"]);

    topic.send("", &event("t", "null", "null"), None).await;
    assert_eq!(topic.read().await.unwrap(), ["truncate public.item [0] "]);
}

#[tokio::test]
async fn a_new_key_without_its_large_value_is_rejected() {
    let topic = Topic::new().await;
    let row = r#"{"id":2,"body":"__debezium_unavailable_value"}"#;
    topic.send(r#"{"id":2}"#, &event("c", "null", row), Some("__debezium.oldkey")).await;
    let error = topic.read().await.unwrap_err();
    assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("body")), "{error}");
    assert!(error.position().unwrap().contains("offset 0") && error.remedy().unwrap().contains("IDENTITY FULL"));
}

#[tokio::test]
async fn wrong_settings_are_refused_before_any_record() {
    let source = || KafkaSource::new(brokers()).topics(["any"]);
    for (source, cause) in [
        (source().column_type("at", "timestmp"), "unknown type timestmp"),
        (source().format(mightyetl_kafka::RecordFormat::Avro), "needs a schema registry"),
        (source().table("public."), "`table`"),
    ] {
        let error = Pipeline::new("wrong", source).to(for_each(|_| Ok(()))).run().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.cause().contains(cause), "{error}");
    }
}
