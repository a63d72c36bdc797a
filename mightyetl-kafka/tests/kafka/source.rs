//! The Kafka source: positions, gaps, truncates and the life of its group.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Batch, Context, ErrorKind, Op, Outcome, Phase, Pipeline, Result, Table, Target};
use mightyetl_kafka::{KafkaSource, KafkaTarget, Start};
use mightyetl_test_servers::{eventually, unique};
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::support::{at, brokers, deliver, ids, inserts, read, table, target, topics};

/// A prefix with the table `s.item`, and a pipeline that records what is written there.
struct Scene {
    prefix: String,
    topic: String,
    table: Arc<Table>,
    partitions: u32,
    recorder: Recorder,
}

impl Scene {
    fn new(partitions: u32) -> Self {
        let prefix = unique("source");
        let topic = format!("{prefix}.s.item");
        Self { prefix, topic, table: table("s", "item"), partitions, recorder: Recorder::default() }
    }

    fn target(&self) -> KafkaTarget {
        target().partitions(self.partitions)
    }

    async fn insert(&self, ids: Range<u64>) {
        deliver(self.target(), &self.prefix, &inserts(&self.table, ids, "v")).await.unwrap();
    }

    async fn truncate(&self) {
        let mut batch = Batch::new("log");
        batch.start(Op::Truncate, &self.table, 1.into()).finish().unwrap();
        deliver(self.target(), &self.prefix, &batch).await.unwrap();
    }

    fn source(&self) -> KafkaSource {
        KafkaSource::new(brokers()).topic_prefix(&self.prefix).property("topic.metadata.refresh.interval.ms", 500)
    }

    fn name(&self) -> String {
        self.prefix.replace("source", "reader")
    }

    fn pipeline(&self, source: KafkaSource) -> Pipeline {
        Pipeline::new(&self.name(), source).to(self.recorder.clone())
    }

    async fn catch_up(&self) -> Result<Outcome> {
        self.pipeline(self.source()).until_caught_up().run().await
    }

    /// The sorted ids between one truncate and the next.
    fn seen(&self) -> Vec<Vec<u64>> {
        let mut changes = self.recorder.changes();
        changes.retain(|change| !change.op.is_notice());
        let runs = changes.split(|change| change.op == Op::Truncate);
        runs.map(|run| sorted(run.iter().map(|change| change.after[0].as_ref().unwrap().parse().unwrap()))).collect()
    }

    async fn add_partition(&self) {
        let count = self.partitions as usize + 1;
        let more = NewPartitions::new(&self.topic, count);
        admin().create_partitions([&more], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("the partition", || topics(&self.topic)[0].1 == count);
    }

    async fn delete_topic(&self) {
        admin().delete_topics(&[&self.topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("the topic to go", || topics(&self.topic).is_empty());
    }

    /// Does to one partition what retention would.
    async fn expire(&self, partition: i32, before: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(&self.topic, partition, Offset::Offset(before)).unwrap();
        admin().delete_records(&offsets, &AdminOptions::new()).await.unwrap().elements()[0].error().unwrap();
    }
}

fn admin() -> AdminClient<DefaultClientContext> {
    ClientConfig::new().set("bootstrap.servers", brokers()).create().unwrap()
}

fn sorted(ids: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut ids: Vec<_> = ids.into_iter().collect();
    ids.sort_unstable();
    ids
}

#[tokio::test]
async fn it_resumes_from_the_checkpoint_and_never_reads_an_aborted_record() {
    let scene = Scene::new(3);
    scene.insert(0..50).await;
    assert_eq!(scene.catch_up().await.unwrap(), Outcome::CaughtUp);
    scene.insert(50..60).await;
    let mut aborted = scene.target();
    aborted.open(&Context::new(&scene.prefix)).await.unwrap();
    aborted.write(&inserts(&scene.table, 1000..4000, &"x".repeat(1000))).await.unwrap();
    aborted.close().await;
    let lag = async || scene.pipeline(scene.source()).log_status().await.unwrap().unwrap().lag_records.unwrap();
    assert!(lag().await > 10);
    scene.catch_up().await.unwrap();
    scene.catch_up().await.unwrap();
    assert_eq!((scene.seen(), lag().await), (vec![sorted(0..60)], 0));

    let tool: BaseConsumer = (ClientConfig::new().set("bootstrap.servers", brokers()))
        .set("group.id", format!("mightyetl.{}", scene.name()))
        .create()
        .unwrap();
    let (mut asked, patience) = (TopicPartitionList::new(), Duration::from_secs(30));
    asked.add_partition(&scene.topic, 1);
    let end = tool.fetch_watermarks(&scene.topic, 1, patience).unwrap().1;
    assert_eq!(tool.committed_offsets(asked, patience).unwrap().elements()[0].offset(), Offset::Offset(end));
}

#[tokio::test]
async fn removed_records_and_a_topic_made_anew_stop_it() {
    let scene = Scene::new(1);
    scene.insert(0..5).await;
    scene.catch_up().await.unwrap();
    scene.insert(5..10).await;
    scene.expire(0, 8).await;
    let error = scene.catch_up().await.unwrap_err();
    assert!(error.cause().contains("offsets 6 to 7 of partition 0"), "{error}");

    for shorter_or_longer in [0..2, 0..20] {
        scene.delete_topic().await;
        scene.insert(shorter_or_longer).await;
        let error = scene.catch_up().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Fatal && error.cause().contains("made anew"), "{error}");
    }
    assert_eq!(scene.seen(), [sorted(0..5)]);
    scene.pipeline(scene.source()).again().until_caught_up().run().await.unwrap();
    assert_eq!(scene.seen(), [sorted((0..5).chain(0..20))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_made_anew_under_a_running_pipeline_stops_it() {
    let scene = Scene::new(1);
    scene.insert(0..5).await;
    let running = scene.pipeline(scene.source()).spawn();
    running.caught_up().await.unwrap();
    scene.delete_topic().await;
    scene.insert(100..120).await;
    eventually("the pipeline to stop", || running.status().phase == Phase::Failed || scene.seen() != [sorted(0..5)]);
    assert_eq!(scene.seen(), [sorted(0..5)]);
    assert!(running.wait().await.unwrap_err().cause().contains("made anew"));
}

#[tokio::test(flavor = "multi_thread")]
async fn from_the_latest_records_it_misses_no_later_one_nor_a_new_partition_or_topic() {
    let scene = Scene::new(2);
    let latest = || scene.pipeline(scene.source().start(Start::Latest));
    scene.insert(0..10).await;
    latest().until_caught_up().run().await.unwrap();
    scene.add_partition().await;
    scene.insert(10..30).await;

    let running = latest().spawn();
    running.caught_up().await.unwrap();
    assert_eq!(scene.seen(), [sorted(10..30)]);
    deliver(scene.target(), &scene.prefix, &inserts(&table("s", "other"), 30..40, "v")).await.unwrap();
    eventually("the new topic's rows", || scene.seen() == [sorted(10..40)]);
    running.stop().await.unwrap();
}

#[tokio::test]
async fn a_truncate_comes_once_between_the_rows_of_all_partitions() {
    let scene = Scene::new(3);
    scene.insert(0..30).await;
    scene.truncate().await;
    scene.truncate().await;
    scene.insert(30..60).await;
    scene.catch_up().await.unwrap();
    scene.truncate().await;
    scene.catch_up().await.unwrap();
    assert_eq!(scene.seen(), [sorted(0..30), vec![], sorted(30..60), vec![]]);
}

#[tokio::test]
async fn a_truncate_that_a_partition_lacks_is_refused_unless_truncates_are_off() {
    let scene = Scene::new(2);
    scene.truncate().await;
    scene.add_partition().await;
    scene.insert(0..30).await;
    let source = || scene.source().property("session.timeout.ms", 6000);
    let error = scene.pipeline(source()).until_caught_up().run().await.unwrap_err();
    assert!(error.cause().contains("is missing from partition 2"), "{error}");
    scene.pipeline(source().truncates(false)).until_caught_up().run().await.unwrap();
    assert_eq!(scene.seen(), [sorted(0..30)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_without_twins_has_one_active_instance_and_drop_waits_for_it() {
    let scene = Scene::new(3);
    scene.insert(0..10).await;
    let pipeline = || scene.pipeline(scene.source());
    let first = pipeline().spawn();
    first.caught_up().await.unwrap();
    let second = pipeline().spawn();
    eventually("the standby", || second.status().phase == Phase::Standby);
    assert!(pipeline().remove().await.unwrap_err().cause().contains("is running"));
    first.stop().await.unwrap();
    scene.insert(10..20).await;
    eventually("the takeover", || scene.seen() == [sorted(0..20)]);
    second.stop().await.unwrap();

    assert_eq!(pipeline().remove().await.unwrap().len(), 3);
    eventually("its topic to go", || topics(&scene.name()).is_empty());
    assert_eq!(topics(&scene.topic).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_are_fixed_by_the_first_run() {
    let scene = Scene::new(3);
    let run = async |source| Pipeline::new(&scene.name(), source).to(target()).until_caught_up().run().await;
    scene.insert(0..100).await;
    run(scene.source().shards(2)).await.unwrap();
    scene.add_partition().await;
    scene.insert(100..200).await;
    assert!(run(scene.source().shards(4)).await.unwrap_err().cause().contains("shards at 2"));
    run(scene.source()).await.unwrap();
    assert_eq!(sorted(ids(&read(&format!("{}.s.item", scene.name())))), sorted(0..200));
}

#[tokio::test]
async fn check_and_preview_leave_nothing_behind() {
    let scene = Scene::new(2);
    let problems = async |source| {
        let problems = scene.pipeline(source).check().await;
        problems.iter().map(|problem| problem.cause().to_owned()).collect::<Vec<_>>().join("\n")
    };
    assert!(problems(scene.source()).await.contains("no Kafka topic matches"));
    assert!(problems(scene.source().topics([&scene.topic])).await.contains("does not exist"));
    let wrong = problems(KafkaSource::new("").shards(0).property("group.id", "x")).await;
    assert!(["`brokers`", "`shards`", "`group.id`", "no topics"].iter().all(|part| wrong.contains(part)), "{wrong}");

    let mut open = scene.target();
    open.open(&Context::new(&scene.prefix)).await.unwrap();
    crate::support::store(&mut open, &inserts(&scene.table, 0..7, "v"), &at(7)).await.unwrap();
    open.close().await;
    assert_eq!(problems(scene.source()).await, "");
    let preview = async |rows| scene.pipeline(scene.source()).preview(rows, |_| Ok(())).await.unwrap();
    assert_eq!((preview(3).await, preview(100).await), (3, 7));
    assert!(topics(&scene.name()).is_empty());
}
