//! What needs servers of its own. Starting one takes a second or two, so each test takes several cases in turn.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use mightyetl_connectors::mysql::{Mode, MySqlSource};
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Error, Op, Pipeline};
use mightyetl_test_servers::{Flavour, MySql};
use tokio::sync::Barrier;

use super::copy::hand_over_under_writes;
use super::{Before, DEADLINE, Job, assert_says, eventually, finish, numbers, user_with};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, v INT)";

#[tokio::test(flavor = "multi_thread")]
async fn m1_m2_m3_m4_m6_m7_m9_on_mysql_without_gtids() {
    let server = MySql::builder(Flavour::MySql).gtids(false).option("binlog_row_metadata", "FULL").start();
    hand_over_under_writes(&server.database(), &["LOCK TABLES ON DB.*", "RELOAD ON *.*"]).await;
    let db = server.database();
    let url = user_with(&db, "follower", &["SELECT, REPLICATION CLIENT, REPLICATION SLAVE ON *.*"]);
    let problems = Pipeline::new("job", MySqlSource::new(url)).to(Recorder::default()).check().await;
    assert_says(&problems[0], "lock", "GRANT RELOAD");
    one_after_the_other(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn m1_m2_m3_m4_m5_m7_m9_on_mariadb() {
    let server = MySql::builder(Flavour::MariaDb).option("binlog_row_metadata", "FULL").start();
    one_after_the_other(&server).await;
    m5_each_domain_has_its_position_and_deleting_one_stops_it(&server).await;
    m5_a_promoted_replica_goes_on_and_another_server_does_not(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn m4_m5_m9_on_mysql_with_gtids() {
    let server = MySql::builder(Flavour::MySql).start();
    m9_xa_rows_wait_for_their_commit(&server).await;
    m4_a_quiet_table_outlives_a_purge_and_a_gap_stops_it(&server).await;
    m5_a_log_that_was_written_anew_stops_it(&server).await;
    m5_a_promoted_replica_goes_on_and_another_server_does_not(&server).await;
}

async fn one_after_the_other(server: &MySql) {
    m1_wrong_settings_are_listed(server).await;
    m12_the_servers_defaults_change_no_value(server).await;
    s1_a_lock_puts_several_readers_on_the_snapshot(server).await;
    m2_the_log_labels_rows_between_two_alters(server).await;
    m3_m9_savepoints_end_nothing_and_what_was_rolled_back_is_left_out(server).await;
    m7_compressed_events_are_read(server).await;
    m9_xa_rows_wait_for_their_commit(server).await;
    m4_a_quiet_table_outlives_a_purge_and_a_gap_stops_it(server).await;
    it_goes_on_after_the_server_restarts(server).await;
    m4_a_damaged_event_stops_it(server).await;
    m5_a_log_that_was_written_anew_stops_it(server).await;
}

async fn begun(server: &MySql) -> Job {
    let db = server.database();
    db.execute(TABLE);
    let mut job = Job::begun(&db, Mode::CopyAndFollow).await;
    // It owns the database from here on.
    job.db = db;
    job
}

async fn m1_wrong_settings_are_listed(server: &MySql) {
    let db = server.database();
    db.execute("SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_image = MINIMAL");
    let problems = Pipeline::new("job", MySqlSource::new(db.url())).to(Recorder::default()).check().await;
    db.execute("SET GLOBAL binlog_format = ROW, GLOBAL binlog_row_image = FULL");
    assert_eq!(problems.len(), 2, "{problems:#?}");
    assert_says(&problems[0], "binlog_format is MIXED", "binlog_format = ROW");
    assert_says(&problems[1], "binlog_row_image is MINIMAL", "binlog_row_image = FULL");
}

async fn m12_the_servers_defaults_change_no_value(server: &MySql) {
    let db = server.database();
    db.execute("CREATE TABLE t (s TIMESTAMP NULL, d DATETIME, c CHAR(3))");
    let insert = "SET time_zone = '+02:00'; INSERT INTO t VALUES ('2024-05-01 12:00:00', '2024-05-01 12:00:00', 'a')";
    db.execute(&format!("{insert}; SET GLOBAL time_zone = '-07:30', GLOBAL sql_mode = PAD_CHAR_TO_FULL_LENGTH"));
    let mut job = Job::new(&db, Mode::CopyAndFollow);
    let copied = job.news().await;
    db.execute(insert);
    let news = [copied, job.news().await].concat();
    db.execute("SET GLOBAL time_zone = DEFAULT, GLOBAL sql_mode = DEFAULT");
    assert_eq!(news, ["read", "insert"].map(|op| format!("{op} t s=2024-05-01 10:00:00+00 d=2024-05-01 12:00:00 c=a")));
}

async fn s1_a_lock_puts_several_readers_on_the_snapshot(server: &MySql) {
    let db = server.database();
    db.execute("CREATE TABLE a SELECT 1 n; CREATE TABLE b SELECT 1 n");
    let url =
        user_with(&db, "locker", &["SELECT, LOCK TABLES ON DB.*", "REPLICATION CLIENT, REPLICATION SLAVE ON *.*"]);
    // Neither table's row passes before the other's has been read.
    let both = Arc::new(Barrier::new(2));
    let meet = |both: Arc<Barrier>| async move {
        both.wait().await;
        Ok(())
    };
    let a = Before::new(|change| change.op == Op::Read && change.table.name == "a", meet(both.clone()));
    let b = Before::new(|change| change.op == Op::Read && change.table.name == "b", meet(both));
    let job = Job::new(&db, Mode::CopyAndFollow);
    finish(job.pipeline(MySqlSource::new(url).copy_jobs(2)).transform(a).transform(b)).await.unwrap();
    assert_eq!(job.count(Op::Read), 2);
}

async fn m2_the_log_labels_rows_between_two_alters(server: &MySql) {
    let db = server.database();
    db.execute(TABLE);
    let mut job = Job::begun(&db, Mode::Follow).await;
    db.execute(
        "ALTER TABLE t ADD c ENUM('a', 'b') AFTER id; INSERT INTO t VALUES (1, 'b', 10);
        ALTER TABLE t ADD d INT UNSIGNED FIRST, DROP v; INSERT INTO t VALUES (4294967295, 2, 'a')",
    );
    assert_eq!(job.news().await, ["insert t id=1 c=b v=10", "insert t d=4294967295 id=2 c=a"]);
}

async fn m7_compressed_events_are_read(server: &MySql) {
    let job = begun(server).await;
    let compress = match server.flavour() {
        Flavour::MySql => "SET binlog_transaction_compression = ON",
        Flavour::MariaDb => "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
    };
    job.db.execute(&format!("{compress}; INSERT INTO t SELECT n, 0 FROM {}; UPDATE t SET v = 1", numbers(3000)));
    finish(job.pipeline(job.source()).limits(|limits| limits.batch_rows = 100)).await.unwrap();
    assert_eq!((job.count(Op::Insert), job.count(Op::Update)), (3000, 3000));
    job.assert_has("t");
}

/// With GTIDs, MySQL refuses such a transaction.
async fn m3_m9_savepoints_end_nothing_and_what_was_rolled_back_is_left_out(server: &MySql) {
    let db = server.database();
    db.execute("CREATE TABLE t (n INT); CREATE TABLE plain (n INT) ENGINE = MyISAM");
    for batch_rows in [1, 4096] {
        db.execute("TRUNCATE t");
        let mut job = Job::new(&db, Mode::Follow);
        job.recorder = Recorder::default().splitting();
        job.news().await;
        db.execute(
                "INSERT INTO t VALUES (0); BEGIN; INSERT INTO t VALUES (1), (2); SAVEPOINT a; INSERT INTO t VALUES (-1), (-2);
                SAVEPOINT b; INSERT INTO t VALUES (-3); INSERT INTO plain VALUES (9); ROLLBACK TO b; INSERT INTO t VALUES (-4);
                ROLLBACK TO A; INSERT INTO t VALUES (3); SAVEPOINT c; INSERT INTO t VALUES (4); COMMIT; INSERT INTO t VALUES (5)",
            );
        finish(job.pipeline(job.source()).limits(|limits| limits.batch_rows = batch_rows)).await.unwrap();
        let mut expected: Vec<_> = (0..6).map(|n| format!("insert t n={n}")).collect();
        expected.insert(1, "insert plain n=9".into());
        assert_eq!(job.news().await, expected);
    }
}

async fn m9_xa_rows_wait_for_their_commit(server: &MySql) {
    let mut job = begun(server).await;
    let prepare = |id: u32| {
        let session = job.db.session();
        session
            .execute(&format!("XA START 'x{id}'; INSERT INTO t VALUES ({id}, 0); XA END 'x{id}'; XA PREPARE 'x{id}'"));
        session
    };
    let (first, second) = (prepare(1), prepare(2));
    job.db.execute("XA START 'y'; INSERT INTO t VALUES (3, 0); XA END 'y'; XA COMMIT 'y' ONE PHASE");
    assert_eq!(job.news().await, ["insert t id=3 v=0"]);
    first.execute("XA ROLLBACK 'x1'; FLUSH BINARY LOGS");
    second.execute("XA COMMIT 'x2'");
    assert_eq!(job.news().await, ["insert t id=2 v=0"]);
    assert!(!job.recorder.checkpoint().encode().contains("prepared"));

    // Each is read on a connection of its own, and a backlog of them must not use up the server's.
    const MANY: u32 = 30;
    (10..10 + MANY).for_each(|id| {
        first.execute(&format!(
            "XA START 'z'; INSERT INTO t VALUES ({id}, 0); XA END 'z'; XA PREPARE 'z'; XA COMMIT 'z'"
        ));
    });
    let readers = "SELECT 1 FROM information_schema.PROCESSLIST WHERE COMMAND LIKE 'Binlog Dump%'";
    let before = server.query(readers).len();
    assert_eq!(job.news().await.len(), MANY as usize);
    assert!(server.query(readers).len() < before + 10);
}

async fn purge(server: &MySql) {
    server.execute("FLUSH BINARY LOGS");
    purge_closed_files(server).await;
}

async fn purge_closed_files(server: &MySql) {
    // A file stays while a reader that has just left, or MariaDB's recovery, may still need it.
    eventually("the old files are gone", || {
        let files = server.query("SHOW BINARY LOGS");
        server.execute(&format!("PURGE BINARY LOGS TO '{}'", files.last().unwrap()[0].as_ref().unwrap()));
        files.len() == 1
    })
    .await;
}

async fn m4_a_quiet_table_outlives_a_purge_and_a_gap_stops_it(server: &MySql) {
    let (mut job, elsewhere) = (begun(server).await, server.database());
    elsewhere.execute(&format!("{TABLE}; INSERT INTO t VALUES (1, 1); FLUSH BINARY LOGS"));
    assert_eq!(job.news().await, [""; 0]);
    purge_closed_files(server).await;
    job.db.execute("INSERT INTO t VALUES (1, 1)");
    assert_eq!(job.news().await, ["insert t id=1 v=1"]);

    job.db.execute("INSERT INTO t VALUES (2, 2)");
    purge(server).await;
    assert_says(&job.failure().await, "", "--again");
    finish(job.pipeline(job.source()).again()).await.unwrap();
    assert_eq!(job.news().await, ["truncate t", "read t id=1 v=1", "read t id=2 v=2"]);
}

async fn it_goes_on_after_the_server_restarts(server: &MySql) {
    let mut job = begun(server).await;
    job.db.execute("INSERT INTO t VALUES (1, 1)");
    let running = job.pipeline(job.source()).limits(|limits| limits.max_backoff = Duration::from_millis(50)).spawn();
    running.caught_up().await.unwrap();
    server.restart();
    job.db.execute("INSERT INTO t VALUES (2, 2)");
    eventually("it reconnects", || job.count(Op::Insert) == 2).await;
    running.stop().await.unwrap();

    let lag = async |job: &Job| job.pipeline(job.source()).log_status().await.unwrap().unwrap().lag_bytes;
    job.db.execute("INSERT INTO t VALUES (3, 3)");
    assert!(lag(&job).await > 0);
    assert_eq!(job.news().await, ["insert t id=1 v=1", "insert t id=2 v=2", "insert t id=3 v=3"]);
    assert_eq!(lag(&job).await, 0);
}

async fn m4_a_damaged_event_stops_it(server: &MySql) {
    const VALUE: u32 = 0x7a5b_6c4d;
    let job = begun(server).await;
    job.db.execute(&format!("INSERT INTO t VALUES (1, {VALUE})"));
    let file = server.data_dir().join(server.query("SHOW BINARY LOGS").pop().unwrap().remove(0).unwrap());
    let at = std::fs::read(&file).unwrap().windows(4).rposition(|bytes| bytes == VALUE.to_le_bytes()).unwrap();
    std::fs::File::options().write(true).open(file).unwrap().write_all_at(&[0], at as u64).unwrap();
    assert_says(&job.failure().await, "checksum", "");
    assert_eq!(job.count(Op::Insert), 0);
}

async fn m5_a_log_that_was_written_anew_stops_it(server: &MySql) {
    let mut job = begun(server).await;
    let reset = if server.flavour() == Flavour::MySql { "RESET BINARY LOGS AND GTIDS" } else { "RESET MASTER" };
    server.execute(reset);
    finish(job.pipeline(job.source()).again()).await.unwrap();
    job.db.execute("SET timestamp = 1000000000; INSERT INTO t VALUES (1, 1)");
    job.news().await;
    // The same GTIDs and offsets, for other transactions.
    job.db.execute(&format!("{reset}; INSERT INTO t VALUES (2, 2); INSERT INTO t VALUES (3, 3)"));
    assert_says(&job.failure().await, "restored", "--again");
}

async fn m5_each_domain_has_its_position_and_deleting_one_stops_it(server: &MySql) {
    let mut job = begun(server).await;
    for (id, domain) in [(1, 9), (2, 0), (3, 9)] {
        job.db.execute(&format!("SET gtid_domain_id = {domain}; INSERT INTO t VALUES ({id}, 0)"));
        assert_eq!(job.news().await, [format!("insert t id={id} v=0")]);
    }
    let running = job.pipeline(job.source()).limits(|limits| limits.max_backoff = Duration::from_millis(50)).spawn();
    running.caught_up().await.unwrap();
    purge(server).await;
    job.db.execute("FLUSH BINARY LOGS DELETE_DOMAIN_ID = (9); INSERT INTO t VALUES (4, 0)");
    let ended = tokio::time::timeout(DEADLINE, running.wait()).await.expect("it goes on");
    assert_says(&ended.unwrap_err(), "domain", "--again");
}

async fn m5_a_promoted_replica_goes_on_and_another_server_does_not(primary: &MySql) {
    let mariadb = primary.flavour() == Flavour::MariaDb;
    let logs_updates = if mariadb { "log_slave_updates" } else { "log_replica_updates" };
    let replica = MySql::builder(primary.flavour()).option("server_id", "77").option(logs_updates, "ON").start();
    primary.execute(if mariadb { "RESET MASTER" } else { "RESET BINARY LOGS AND GTIDS" });
    let mut job = begun(primary).await;
    job.db.execute("INSERT INTO t VALUES (1, 1)");
    job.news().await;

    let (name, url) = (job.db.name().to_owned(), replica.url(job.db.name()));
    replica.execute(&format!("SET sql_log_bin = 0; CREATE DATABASE {name}"));
    assert_says(&job.run(MySqlSource::new(&url)).await.unwrap_err(), "lacks transactions", "--again");
    replica.execute(&format!("SET sql_log_bin = 0; DROP DATABASE {name}"));

    let (port, password) = (primary.port(), primary.password());
    replica.execute(&match mariadb {
        true => format!(
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root',
            MASTER_PASSWORD = '{password}', MASTER_USE_GTID = slave_pos; START REPLICA"
        ),
        false => format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root',
            SOURCE_PASSWORD = '{password}', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1; START REPLICA"
        ),
    });
    let mut copying = Job::begun(&job.db, Mode::CopyAndFollow).await;
    job.db.execute("INSERT INTO t VALUES (2, 2)");
    let session = replica.session();
    eventually("it has replicated", || {
        session.try_query(&format!("SELECT 1 FROM {name}.t")).is_ok_and(|rows| rows.len() == 2)
    })
    .await;
    session.execute(&format!("STOP REPLICA; RESET REPLICA ALL; INSERT INTO {name}.t VALUES (3, 3)"));
    assert_eq!(job.news_of(MySqlSource::new(&url)).await, ["insert t id=2 v=2", "insert t id=3 v=3"]);

    // A copy was under way, from a snapshot with a row that the replica never got.
    job.db.execute("INSERT INTO t VALUES (0, 0)");
    copying.pipeline(copying.source()).copy_again("t").await.unwrap();
    let recorder = copying.recorder.clone();
    let fail = Before::new(|change| change.op == Op::Read && change.after[0].as_deref() == Some("2"), async move {
        let has_it = || recorder.changes().iter().any(|change| change.after.first() == Some(&Some("0".into())));
        eventually("that row has arrived", has_it).await;
        Err(Error::fatal("the primary is gone"))
    });
    let slowly = copying.pipeline(copying.source());
    let slowly = slowly.limits(|limits| (limits.batch_rows, limits.commit_interval) = (1, Duration::ZERO));
    finish(slowly.transform(fail)).await.unwrap_err();
    copying.db = replica.existing_database(&name);
    copying.news().await;
    copying.assert_has("t");
}
