use std::collections::BTreeSet;
use std::time::Duration;

use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use mightyetl_core::{Context, Pipeline, Target};
use mightyetl_kafka::{Delivery, KafkaTarget};
use mightyetl_test_servers::{Kafka, unique};
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::support::*;

async fn contents(name: &str) -> Contents {
    let topic = format!("{name}.kit.{name}");
    let records = tokio::task::spawn_blocking(move || read(&topic)).await.unwrap();
    let changes = records.iter().filter(|record| record.value.is_some()).map(|record| {
        let event = record.json();
        let id = event["after"]["id"].as_i64().or(event["before"]["id"].as_i64());
        (id.unwrap(), event["after"]["value"].as_str().map(Into::into))
    });
    Contents::Changes(changes.collect())
}

#[tokio::test]
async fn exactly_once_passes_the_test_kit() {
    check_target(Guarantee::ExactlyOnce, |_| target(), contents).await;
}

#[tokio::test]
async fn at_least_once_passes_the_test_kit() {
    check_target(Guarantee::AtLeastOnce, |_| target().delivery(Delivery::AtLeastOnce), contents).await;
}

#[tokio::test]
async fn a_newer_writer_shuts_out_an_older_one_whichever_producer_has_the_turn() {
    for commits in 1..=2 {
        let (name, table) = (unique("fence"), table("s", "t"));
        let (mut older, mut newer) = (target().partitions(1), target());
        open(&mut older, &name).await;
        for id in 0..commits {
            store(&mut older, &inserts(&table, id..id + 1, "older"), &at(id + 1)).await.unwrap();
        }
        older.write(&inserts(&table, 10..20, "older")).await.unwrap();
        assert_eq!(open(&mut newer, &name).await, at(commits));
        assert!(store(&mut older, &inserts(&table, 20..30, "older"), &at(30)).await.unwrap_err().is_transient());
        older.close().await;
        store(&mut newer, &inserts(&table, commits..5, "newer"), &at(5)).await.unwrap();
        assert_eq!(ids(&read(&format!("{name}.s.t"))), [0, 1, 2, 3, 4]);
    }
}

#[tokio::test]
async fn closing_aborts_the_open_transaction() {
    let (name, mut target) = (unique("close"), target());
    open(&mut target, &name).await;
    // More than all queues hold, so that some of it has reached the broker.
    target.write(&inserts(&table("s", "t"), 0..200, &"x".repeat(100_000))).await.unwrap();
    target.close().await;
    assert!(read(&format!("{name}.s.t")).is_empty());
}

#[tokio::test]
async fn k1_a_full_queue_waits_and_loses_nothing() {
    let name = unique("queue");
    let target = target().partitions(1).property("queue.buffering.max.messages", 50);
    deliver(target, &name, &inserts(&table("s", "t"), 0..3000, "a")).await.unwrap();
    assert!(ids(&read(&format!("{name}.s.t"))).into_iter().eq(0..3000));
}

#[tokio::test]
async fn k1_no_checkpoint_passes_a_record_that_failed() {
    // Only the in-process broker can fail one request and take the next.
    let cluster = MockCluster::new(1).unwrap();
    let mut target = KafkaTarget::new(cluster.bootstrap_servers()).delivery(Delivery::AtLeastOnce);
    let table = table("s", "t");
    open(&mut target, "mock").await;
    store(&mut target, &inserts(&table, 0..10, "a"), &at(10)).await.unwrap();
    cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED]);
    let error = store(&mut target, &inserts(&table, 10..20, "a"), &at(20)).await.unwrap_err();
    assert!(!error.is_transient() && error.remedy().unwrap().contains("Write"), "{error}");
    assert!(store(&mut target, &inserts(&table, 20..30, "a"), &at(30)).await.is_err());
    assert_eq!(open(&mut target, "mock").await, at(10));
}

#[tokio::test]
async fn k1_a_refused_batch_does_not_count_as_delivered_because_the_next_one_was() {
    // Like a real partition that has not heard of a producer, the in-process broker takes any batch as the first.
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("gap.s.t", 1, 1).unwrap();
    let mut target =
        KafkaTarget::new(cluster.bootstrap_servers()).delivery(Delivery::AtLeastOnce).property("batch.num.messages", 1);
    let table = table("s", "t");
    open(&mut target, "gap").await;
    store(&mut target, &inserts(&table, 0..1, "a"), &at(1)).await.unwrap();
    cluster.broker_round_trip_time(1, Duration::from_millis(500)).unwrap();
    cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION]);
    let error = store(&mut target, &inserts(&table, 1..3, "a"), &at(3)).await.unwrap_err();
    assert!(error.is_transient() && error.cause().contains("without confirming"), "{error}");
    cluster.broker_round_trip_time(1, Duration::ZERO).unwrap();
    assert_eq!(ids(&read_from(&cluster.bootstrap_servers(), "gap.s.t")), [0, 2]);
    assert_eq!(open(&mut target, "gap").await, at(1));
}

#[tokio::test]
async fn the_in_process_broker_works_with_default_settings() {
    let cluster = MockCluster::new(1).unwrap();
    let target = || KafkaTarget::new(cluster.bootstrap_servers());
    assert!(target().check(&Context::new("mock")).await.is_empty());
    deliver(target(), "mock", &inserts(&table("s", "t"), 0..10, "a")).await.unwrap();
    assert_eq!(read_from(&cluster.bootstrap_servers(), "mock.s.t").len(), 10);
    assert_eq!(open(&mut target(), "mock").await, at(1));
}

#[tokio::test]
async fn k2_expired_records_and_a_broker_crash_end_in_a_replay_in_order() {
    let (kafka, table) = (Kafka::builder().start(), table("s", "t"));
    let target = |delivery| KafkaTarget::new(kafka.brokers()).partitions(1).delivery(delivery);

    let mut expiring = target(Delivery::AtLeastOnce).property("message.timeout.ms", 3000);
    open(&mut expiring, "expiry").await;
    store(&mut expiring, &inserts(&table, 0..10, "a"), &at(10)).await.unwrap();
    kafka.pause();
    let error = store(&mut expiring, &inserts(&table, 10..20, "a"), &at(20)).await.unwrap_err();
    kafka.resume();
    assert!(error.is_transient(), "{error}");
    assert!(store(&mut expiring, &inserts(&table, 20..30, "a"), &at(30)).await.is_err());
    assert_eq!(open(&mut expiring, "expiry").await, at(10));
    expiring.close().await;

    let script = Script((0..100).map(|batch| inserts(&table, batch * 200..batch * 200 + 200, "a")).collect());
    let (halfway, reached) = std::sync::mpsc::channel();
    let brake = mightyetl_core::for_each_batch(move |batch| {
        _ = halfway.send(batch.iter().next().map_or(0, |change| change.offset().0));
        async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(())
        }
    });
    let state = tempfile::tempdir().unwrap();
    let pipeline = Pipeline::new("crash", script).state(state.path()).limits(|limits| limits.queue_bytes = 1);
    let run = pipeline.to(target(Delivery::ExactlyOnce)).to(brake).run();
    std::thread::scope(|threads| {
        let kafka = &kafka;
        threads.spawn(move || {
            assert!(reached.iter().any(|offset| offset > 10_000));
            kafka.crash();
            kafka.start_again();
        });
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        threads.spawn(move || runtime().block_on(run).unwrap());
    });
    assert!(ids(&read_from(&kafka.brokers(), "crash.s.t")).into_iter().eq(0..20_000));
    let seen: BTreeSet<_> = ids(&read_from(&kafka.brokers(), "expiry.s.t")).into_iter().collect();
    assert!(seen.iter().copied().eq(0..seen.len() as u64) && (10..=20).contains(&seen.len()));
}
