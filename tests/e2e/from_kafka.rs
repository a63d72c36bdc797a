//! The Kafka source as a consumer group: every change once, whatever happens to its instances.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use mightyetl_test_servers::{Database, Kafka, Postgres, eventually};

use crate::load::{counters, under_load};
use crate::support::{Job, Running, Signal, kafka_target};

/// Fails a change that is applied twice, or after a later one.
const GUARD: &str = "
    CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN IF NEW.n <= OLD.n THEN RAISE 'a change came twice'; END IF; RETURN NEW; END $$;
    CREATE TRIGGER guard BEFORE UPDATE ON counters FOR EACH ROW EXECUTE FUNCTION guard();
    ALTER TABLE counters ENABLE ALWAYS TRIGGER guard";

/// Its groups give up on a silent instance quickly.
fn broker() -> Kafka {
    Kafka::builder().setting("group.min.session.timeout.ms", "1000").start()
}

fn consumer(kafka: &Kafka, producer: &Job, targets: &str) -> Job {
    let (brokers, prefix) = (kafka.brokers(), &producer.name);
    Job::new(&format!(
        "extract:
  - type: kafka
    config: {{ brokers: '{brokers}', topic_prefix: {prefix}, properties: {{ session.timeout.ms: 2500 }} }}
consume: [{targets}]
limits: {{ batch_rows: 20, commit_interval: 20ms, max_backoff: 500ms, startup_patience: 2min }}
"
    ))
}

fn into(db: &Database) -> String {
    format!("{{ type: postgres, config: {{ url: '{}' }} }}", db.url())
}

/// Prints a process's log if the test fails meanwhile.
struct ShowsLog<'a>(&'a mut Running);

impl Drop for ShowsLog<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.stderr());
        }
    }
}

fn start_with_shards(job: &Job) -> Running {
    let mut running = job.start("run");
    running.await_log("phase: streaming");
    running
}

#[track_caller]
fn assert_same(source: &Database, replica: &Database, query: &str) {
    assert!(!source.query(query).is_empty());
    assert_eq!(replica.query(query), source.query(query));
}

#[test]
fn instances_deliver_each_change_once_through_kills_freezes_and_rebalances() {
    fn transaction(rng: &mut Rng) -> String {
        format!("{}; INSERT INTO visits VALUES ({})", counters::transaction(rng), rng.u32(..1000))
    }
    let (kafka, source, replica) = (broker(), Postgres::shared().database(), Postgres::shared().database());
    // Without a key, a repeated row would show.
    let tables =
        format!("{}; CREATE TABLE visits (page int); ALTER TABLE visits REPLICA IDENTITY FULL", counters::TABLE);
    source.execute(&tables);
    replica.execute(&format!("{tables}; {GUARD}"));
    let producer = Job::postgres(&source.url(), "mode: follow", &kafka_target(&kafka, ""));
    let producing = producer.start_caught_up();
    let job = consumer(&kafka, &producer, &format!("{}, {}", into(&replica), kafka_target(&kafka, "")));
    let total = |db: &Database| db.value("SELECT coalesce(sum(n), 0) FROM counters").parse::<u64>().unwrap();
    // Only if every shard has a live owner.
    let await_all_shards = |after: &str, running: &mut Running| {
        let rows = |db: &Database| db.query("SELECT id, n FROM counters ORDER BY id");
        let numbers = |row: &Vec<Option<String>>| [0, 1].map(|at| row[at].as_ref().unwrap().parse::<u64>().unwrap());
        let goal: Vec<_> = rows(&source).iter().map(numbers).collect();
        let running = ShowsLog(running);
        eventually(&format!("every shard to go on after {after}"), || {
            running.0.assert_alive();
            let held: std::collections::HashMap<_, _> = rows(&replica).iter().map(|row| numbers(row).into()).collect();
            goal.iter().all(|[id, n]| held.get(id) >= Some(n))
        });
    };

    under_load(&source, 1, transaction, |rng| {
        let mut first = start_with_shards(&job);
        eventually("the first rows", || total(&replica) > 0);
        let second = start_with_shards(&job);
        sleep(Duration::from_millis(rng.u64(..300)));
        second.kill();
        await_all_shards("a kill", &mut first);

        let mut third = start_with_shards(&job);
        first.signal(Signal::STOP);
        sleep(Duration::from_millis(100));
        await_all_shards("a freeze", &mut third);
        // It wakes up believing that it still has its shards.
        first.signal(Signal::CONT);
        await_all_shards("a thaw", &mut first);
        third.terminate().expect_code(0);
        await_all_shards("a stop", &mut first);
        first.kill();
    });

    producing.terminate().expect_code(0);
    producer.run("run --until-caught-up").expect_code(0);
    assert!(job.status()["log"]["lag_records"].is_u64());
    for running in [(); 2].map(|()| job.start("run --until-caught-up")) {
        running.wait().expect_code(0);
    }
    assert_same(&source, &replica, "SELECT * FROM counters ORDER BY id");
    assert_same(&source, &replica, "SELECT * FROM visits ORDER BY page");
    assert!(counters::assert_each_change_once(&source, &kafka, &job.name) > 300);
    assert_eq!(job.status()["log"]["lag_records"], 0);
    producer.run("drop").expect_code(0);
}

#[test]
fn a_truncate_keeps_its_place_in_every_partition_across_instances_and_kills() {
    let (kafka, source, replica) = (broker(), Postgres::shared().database(), Postgres::shared().database());
    source.execute("CREATE TABLE item (id int PRIMARY KEY, round int); CREATE TABLE log (round int); ALTER TABLE log REPLICA IDENTITY FULL");
    let producer = Job::postgres(&source.url(), "mode: follow", &kafka_target(&kafka, ""));
    producer.run("run --until-caught-up").expect_code(0);
    let job = consumer(&kafka, &producer, &into(&replica));
    // No round has a key of another, so any row that outlives its truncate stays to be seen.
    let play = |rounds: std::ops::Range<u32>| {
        for round in rounds {
            source.execute(&format!(
                "TRUNCATE item, log;
                 INSERT INTO item SELECT {round} * 1000 + id, {round} FROM generate_series(1, 200) id;
                 INSERT INTO log VALUES ({round})"
            ));
        }
        producer.run("run --until-caught-up").expect_code(0);
    };
    let finish = || {
        for running in [(); 2].map(|()| job.start("run --until-caught-up")) {
            running.wait().expect_code(0);
        }
        assert_same(&source, &replica, "SELECT * FROM item ORDER BY id");
        assert_same(&source, &replica, "SELECT * FROM log");
    };
    play(0..2);
    finish();

    play(2..12);
    let (mut first, second) = (job.start("run"), job.start("run"));
    let round = || replica.value("SELECT coalesce(max(round), 0) FROM item").parse::<u32>().unwrap();
    let mut await_round = |wanted| {
        eventually("a later round", || {
            first.assert_alive();
            round() >= wanted
        })
    };
    await_round(4);
    second.kill();
    await_round(8);
    first.kill();
    finish();
    producer.run("drop").expect_code(0);
}
