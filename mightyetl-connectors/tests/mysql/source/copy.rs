//! Snapshots and ranges.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use mightyetl_connectors::mysql::{Mode, MySqlSource, Tables};
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Batch, Checkpoint, Context, Durable, Error, Holds, Op, Phase, Pipeline, Result, Target};
use mightyetl_test_servers::{Flavour, MySqlDatabase};

use super::{Before, Job, eventually, finish, numbers, user_with};
use crate::support::on_both;

/// Loses its connection after each few commits of rows.
struct Flaky {
    recorder: Recorder,
    every: usize,
    commits: usize,
    has_rows: bool,
    failures: Arc<AtomicUsize>,
}

impl Flaky {
    fn pipeline(job: &Job, source: MySqlSource, rows: usize, every: usize) -> (Pipeline, Arc<AtomicUsize>) {
        let (recorder, failures) = (job.recorder.clone(), Arc::new(AtomicUsize::new(0)));
        let flaky = Self { recorder, every, commits: 0, has_rows: false, failures: failures.clone() };
        let pipeline = Pipeline::new("job", source).to(flaky).limits(|limits| {
            (limits.batch_rows, limits.commit_interval, limits.max_backoff) =
                (rows, Default::default(), Default::default());
        });
        (pipeline, failures)
    }
}

#[mightyetl_core::async_trait]
impl Target for Flaky {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        (self.commits, self.has_rows) = (0, false);
        self.recorder.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let has_rows = batch.iter().any(|change| change.op() == Op::Read);
        if has_rows && self.commits >= self.every {
            self.failures.fetch_add(1, Ordering::Relaxed);
            return Err(Error::transient("the line is down"));
        }
        self.has_rows |= has_rows;
        self.recorder.write(batch).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint) -> Result<Durable> {
        self.commits += usize::from(std::mem::take(&mut self.has_rows));
        self.recorder.commit(checkpoint).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn s8_s9_a_copy_resumes_after_a_key_of_any_kind() {
    on_both(async |db| {
        let keys = [
            ("a INT, b INT", "a, b", "(1,1), (1,9), (2,1), (2,9), (3,0)"),
            ("a VARCHAR(5) COLLATE utf8mb4_general_ci", "a", "('a'), ('B'), ('c'), ('D''\\\\'), ('é'), ('😀')"),
            ("a CHAR(3) COLLATE latin1_german2_ci", "a", "(''), ('ä'), ('af'), ('ad'), ('€')"),
            ("a VARCHAR(3) CHARSET utf16", "a", "('a'), ('B'), ('ĉ')"),
            ("a VARBINARY(2)", "a", "(''), (X'00'), (X'0000'), (X'7f'), (X'ff')"),
            ("a ENUM('z', 'm', 'a'), b BIGINT UNSIGNED", "a, b", "('z',1), ('m',18446744073709551614), ('m',18446744073709551615), ('a',0)"),
            ("a DATETIME(6), b TIME(1)", "a, b", "('2020-01-01','-00:00:00.5'), ('2020-01-01','100:00:00'), ('2020-01-01','101:00:00'), ('2020-01-01 00:00:00.000001','0:00:00')"),
            ("a DECIMAL(30,2)", "a", "(-1.5), (1234567890123456789012345.01), (1234567890123456789012345.02)"),
        ];
        let mut rows = 0;
        for (index, (columns, key, values)) in keys.iter().enumerate() {
            db.execute(&format!("CREATE TABLE t{index} ({columns}, PRIMARY KEY ({key})); INSERT INTO t{index} VALUES {values}"));
            rows += db.query(&format!("SELECT 1 FROM t{index}")).len();
        }
        let job = Job::new(&db, Mode::Copy);
        let (pipeline, failures) = Flaky::pipeline(&job, job.source().copy_jobs(1), 1, 1);
        finish(pipeline).await.unwrap();
        assert!(failures.load(Ordering::Relaxed) >= rows / 2);

        let whole = Job::begun(&db, Mode::Copy).await;
        let read = |job: &Job| {
            let changes = job.recorder.changes().into_iter().filter(|change| change.op == Op::Read);
            let mut read: Vec<_> = changes.map(|change| (change.table, change.after)).collect();
            read.sort();
            read
        };
        assert_eq!((read(&job), rows), (read(&whole), whole.count(Op::Read)));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn s9_large_tables_are_cut_into_ranges_that_meet() {
    on_both(async |db| {
        let keys = [
            ("signed", "BIGINT", "IF(n = 0, 9000000000000000000, n - 5)"),
            ("texts", "VARCHAR(40) COLLATE utf8mb4_general_ci", "CONCAT('k-', IF(n % 2, MD5(n), UPPER(MD5(n))))"),
            ("bytes", "BINARY(16)", "UNHEX(MD5(n))"),
            ("days", "DATE", "'2000-01-01' + INTERVAL n DAY"),
        ];
        for (table, ty, key) in keys {
            // Each row takes a page of its own, and sends little.
            db.execute(&format!(
                "CREATE TABLE {table} (k {ty} PRIMARY KEY, filler MEDIUMTEXT);
                INSERT INTO {table} SELECT {key}, REPEAT('x', 9000) FROM {}; ANALYZE TABLE {table}",
                numbers(1200)
            ));
        }
        let job = Job::new(&db, Mode::Copy);
        job.run(job.source().tables([Tables::new("*").columns(["k"])]).copy_jobs(3)).await.unwrap();
        let ranges = job.recorder.checkpoint().lanes().filter(|(lane, _)| lane.starts_with("copy:")).count();
        assert!(ranges >= 2 * keys.len(), "{ranges} ranges");
        for (table, ..) in keys {
            assert_eq!(super::replay(&job.recorder.changes(), table).len(), 1200, "{table}");
        }
        assert_eq!(job.count(Op::Read), 1200 * keys.len());
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_needs_only_select_and_takes_any_table() {
    on_both(async |db| {
        db.execute(
            "CREATE TABLE a (id INT PRIMARY KEY, v INT, secret INT); CREATE TABLE b (v INT) ENGINE = MyISAM;
            CREATE TABLE c (id INT, FOREIGN KEY (id) REFERENCES a (id) ON DELETE CASCADE);
            INSERT INTO a VALUES (1, 1, 0), (2, 2, 0); INSERT INTO b VALUES (7), (7)",
        );
        let source = || MySqlSource::new(user_with(&db, "reader", &["SELECT ON DB.*"]));
        let tables = [Tables::new("a").columns(["id", "v"]).filter("v > 1"), "b".into(), "c".into()];
        let mut news = Job::new(&db, Mode::Copy).news_of(source().tables(tables).mode(Mode::Copy)).await;
        news.sort();
        assert_eq!(news, ["read a id=2 v=2", "read b v=7", "read b v=7"]);
    })
    .await;
}

/// Copies while a writer is at work, as users with each of these grants.
pub(super) async fn hand_over_under_writes(db: &MySqlDatabase, locks: &[&str]) {
    const TABLES: [&str; 3] = ["a", "b", "c"];
    db.execute(&TABLES.map(|table| format!("CREATE TABLE {table} (n INT)")).join(";"));
    let (writer, done) = (db.session(), Arc::new(AtomicBool::new(false)));
    let writing = std::thread::spawn({
        let done = done.clone();
        move || {
            for n in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                let inserts = TABLES.map(|table| format!("INSERT INTO {table} VALUES ({n});")).concat();
                writer.execute(&format!("BEGIN; {inserts} COMMIT"));
            }
        }
    });
    let mut jobs = Vec::new();
    for lock in locks {
        let url = user_with(db, "follower", &["SELECT ON DB.*", "REPLICATION CLIENT, REPLICATION SLAVE ON *.*", lock]);
        for _ in 0..2 {
            let job = Job::new(db, Mode::CopyAndFollow);
            job.run(MySqlSource::new(&url).copy_jobs(3)).await.unwrap();
            jobs.push(job);
        }
    }
    done.store(true, Ordering::Relaxed);
    writing.join().unwrap();
    for mut job in jobs {
        job.news().await;
        // With no key, a row from both the copy and the log would be there twice.
        TABLES.iter().for_each(|table| job.assert_has(table));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn m6_readers_and_the_log_meet_at_one_snapshot_with_a_lock_or_without() {
    on_both(async |db| hand_over_under_writes(&db, &["LOCK TABLES ON DB.*", "USAGE ON *.*"]).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn s6_a_table_cannot_be_emptied_under_its_copy() {
    on_both(async |db| {
        db.execute(&format!(
            "CREATE TABLE large (id INT PRIMARY KEY, v TEXT); CREATE TABLE small (id INT PRIMARY KEY);
            INSERT INTO large SELECT n, 'x' FROM {}; INSERT INTO small VALUES (1)",
            numbers(100)
        ));
        let (job, session) = (Job::new(&db, Mode::Copy), db.session());
        let wait = if db.flavour() == Flavour::MariaDb { 0 } else { 1 };
        let empty = Before::new(|change| change.op == Op::Read, async move {
            session.try_execute(&format!("SET lock_wait_timeout = {wait}; TRUNCATE small")).unwrap_err();
            Ok(())
        });
        let pipeline = job.pipeline(job.source().copy_jobs(1)).limits(|limits| limits.batch_rows = 1);
        finish(pipeline.transform(empty)).await.unwrap();
        assert_eq!(job.count(Op::Read), 101);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_instance_is_a_standby() {
    on_both(async |db| {
        db.execute("CREATE TABLE t (id INT PRIMARY KEY)");
        let job = Job::new(&db, Mode::CopyAndFollow);
        let active = job.pipeline(job.source()).spawn();
        active.caught_up().await.unwrap();
        let standby = job.pipeline(job.source()).spawn();
        eventually("it waits", || standby.status().phase == Phase::Standby).await;
        active.stop().await.unwrap();
        db.execute("INSERT INTO t VALUES (1)");
        eventually("it takes over", || job.count(Op::Insert) + job.count(Op::Read) == 1).await;
        standby.stop().await.unwrap();
    })
    .await;
}
