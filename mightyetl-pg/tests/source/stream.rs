//! Following the log.

use std::sync::Mutex;
use std::time::Duration;

use mightyetl_core::testkit::{Recorder, check_source};
use mightyetl_core::{Op, Pipeline, TableName};
use mightyetl_pg::{Mode, PgSource, Tables};
use mightyetl_test_servers::{Postgres, Proxy, eventually};

use crate::support::*;

const ITEMS: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";

/// A case whose slot exists, and what it then delivers of `changes`.
async fn follow(schema: &str, changes: &str) -> (Case, Vec<String>) {
    let case = Case::new(schema);
    assert_eq!(case.run(case.follower()).await, [""; 0]);
    case.db.execute(changes);
    let seen = case.run(case.follower()).await;
    (case, seen)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stream_passes_the_kit() {
    let (db, slots) = (Postgres::shared().database(), Mutex::new(Vec::new()));
    db.execute(&format!("{ITEMS}; CREATE PUBLICATION p FOR TABLE t"));
    db.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", db.name()));
    db.execute(
        "INSERT INTO t SELECT g, 'a' FROM generate_series(1, 5) g; UPDATE t SET v = 'b' WHERE id = 1;
        BEGIN; DELETE FROM t WHERE id = 2; UPDATE t SET id = 9 WHERE id = 3; COMMIT; TRUNCATE t",
    );
    let delivered = check_source(async |name| {
        db.execute(&format!("SELECT pg_copy_logical_replication_slot('{}', '{name}')", db.name()));
        let mut slots = slots.lock().unwrap();
        slots.push(name.to_owned());
        if let Some(finished) = slots.len().checked_sub(9) {
            db.execute(&format!("SELECT pg_drop_replication_slot('{}')", slots[finished]));
        }
        || PgSource::new(db.url()).mode(Mode::Follow).publication("p")
    })
    .await;
    let shown: Vec<_> = delivered.iter().filter(|change| change.op != Op::Ready).map(show).collect();
    assert_eq!(
        shown[5..],
        ["insert t (5,a)", "update t (1,b)", "delete t (2,~)", "update t (3,~) (9,a)", "truncate t"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn p1_an_unchanged_large_value_is_filled_only_from_a_whole_old_row() {
    let schema = format!(
        "CREATE TABLE a (id int PRIMARY KEY, n int, body text); CREATE TABLE b (LIKE a INCLUDING ALL);
        ALTER TABLE b REPLICA IDENTITY FULL; INSERT INTO a VALUES (1, 1, {LARGE}); INSERT INTO b TABLE a"
    );
    let (case, seen) = follow(&schema, "UPDATE a SET n = 2; UPDATE b SET n = 2").await;
    let body = case.db.value("SELECT body FROM b");
    assert_eq!(seen, ["update a (1,2,~)".into(), format!("update b (1,1,{body}) (1,2,{body})")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p2_columns_that_were_not_sent_are_not_nulls() {
    let schema = "CREATE TABLE a (v text, x int, y int, PRIMARY KEY (y, x)); CREATE TABLE b (LIKE a INCLUDING ALL);
        ALTER TABLE b REPLICA IDENTITY FULL; INSERT INTO a VALUES (NULL, 1, 2); INSERT INTO b TABLE a";
    let (case, seen) = follow(schema, "DELETE FROM a; DELETE FROM b").await;
    assert_eq!(seen, ["delete a (~,1,2)", "delete b (null,1,2)"]);
    assert!(case.target.changes().iter().all(|change| change.key == [2, 1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn p3_a_table_without_a_usable_identity_is_refused_and_stays_writable() {
    for schema in [
        "CREATE TABLE t (id int)",
        "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)",
        "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
        "CREATE TABLE t (id int) PARTITION BY HASH (id);
            CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0); ALTER TABLE t REPLICA IDENTITY FULL",
    ] {
        let case = Case::new(schema);
        assert_says(&case.fails(case.follower()).await, "no usable replica identity", "REPLICA IDENTITY FULL");
        assert_eq!(case.leftovers(), "0 slots, 0 publications");
        case.db.execute("INSERT INTO t VALUES (1); UPDATE t SET id = 2");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn p4_a_key_change_carries_the_old_key_and_an_identity_index_is_the_key() {
    let schema = format!(
        "CREATE TABLE a (id int PRIMARY KEY, body text); INSERT INTO a VALUES (1, {LARGE});
        CREATE TABLE b (id int PRIMARY KEY, code text NOT NULL UNIQUE); INSERT INTO b VALUES (1, 'x');
        ALTER TABLE b REPLICA IDENTITY USING INDEX b_code_key"
    );
    let (case, seen) = follow(&schema, "UPDATE a SET id = 2; UPDATE b SET id = 2; DELETE FROM b").await;
    assert_eq!(seen, ["update a (1,~) (2,~)", "update b (2,x)", "delete b (~,x)"]);
    assert_eq!(case.target.changes().last().unwrap().key, [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p5_changes_come_in_commit_order_and_once_whatever_their_own_lsn() {
    let (case, _) = follow(ITEMS, "SELECT").await;
    let first = case.session("BEGIN; INSERT INTO t VALUES (1, 'first')").await;
    case.db.execute("INSERT INTO t VALUES (2, 'second')");
    assert_eq!(case.run(case.follower()).await, ["insert t (2,second)"]);
    first.batch_execute("COMMIT").await.unwrap();

    // One COPY logs many rows at one LSN. The crash falls among them.
    case.db.execute("COPY t (id) FROM PROGRAM 'seq 3 102'");
    let valve = Valve::new(&case.target, 3);
    crash(eager(Pipeline::new(case.db.name(), case.follower()).to(valve.clone()), 5), || valve.await_blocked()).await;
    assert!((3..100).contains(&case.seen().len()));
    case.run(case.follower()).await;
    let copied = (3..=102).map(|id| format!("insert t ({id},null)"));
    assert!(case.seen()[1..].iter().cloned().eq(["insert t (1,first)".into()].into_iter().chain(copied)));
}

#[tokio::test(flavor = "multi_thread")]
async fn p6_the_slot_never_passes_what_the_slowest_target_lacks() {
    let (case, slow) = (Case::new(ITEMS), Recorder::default().splitting());
    let both = |valve: &Valve| eager(case.pipeline(case.follower()).to(valve.clone()), 5);
    within(both(&Valve::new(&slow, 0)).until_caught_up().run()).await.unwrap();
    case.db.execute("INSERT INTO t SELECT generate_series(1, 30)");
    let (end, valve) = (case.log_end(), Valve::new(&slow, 1));
    crash(both(&valve), || {
        eventually("the fast target has it all", || case.seen().len() == 30);
        std::thread::sleep(Duration::from_millis(2500));
    })
    .await;
    let commit = slow.checkpoint().get("wal").unwrap().offset;
    assert!(slow.changes().len() < 30 && commit.1 > 0 && case.confirmed() <= commit.0 && commit.0 < end);
    valve.open();
    within(both(&valve).until_caught_up().run()).await.unwrap();
    assert_eq!((case.seen().len(), slow.changes()), (30, case.target.changes()));
}

#[tokio::test(flavor = "multi_thread")]
async fn p7_a_slot_that_a_server_crash_moved_back_repeats_nothing() {
    let server = Postgres::builder().start();
    let case = Case::on(server.database(), ITEMS);
    case.run(case.follower()).await;
    case.db.execute("INSERT INTO t VALUES (1, 'a'); INSERT INTO t VALUES (2, 'b')");
    case.run(case.follower()).await;
    let acknowledged = case.confirmed();
    assert_eq!(case.target.checkpoint().get("wal").unwrap().offset, acknowledged.into());
    case.db.execute("INSERT INTO t VALUES (3, 'c')");
    server.crash();
    server.start_again();
    assert!(case.confirmed() <= acknowledged);
    assert_eq!(case.run(case.follower()).await, ["insert t (3,c)"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p8_a_target_that_blocks_past_the_servers_timeout_keeps_its_connection() {
    let (case, _) = follow(ITEMS, "SELECT").await;
    case.db.execute("INSERT INTO t SELECT g, repeat('x', 500) FROM generate_series(1, 40000) g");
    let valve = Valve::new(&case.target, 0);
    let handle = eager(Pipeline::new(case.db.name(), case.follower()).to(valve.clone()), 100).spawn();
    valve.await_blocked();
    let sender = case.slot("active_pid");
    tokio::time::sleep(Duration::from_secs(9)).await;
    assert_eq!(case.slot("active_pid"), sender);
    let log = handle.status().log.unwrap();
    assert!(
        log.lag_bytes > 20_000_000 && log.retained_bytes >= log.lag_bytes && log.lag_seconds > Some(5.0),
        "{log:?}"
    );
    valve.open();
    within(handle.caught_up()).await.unwrap();
    assert_eq!((case.count(Op::Insert), handle.status().last_error), (40000, None));
}

#[tokio::test(flavor = "multi_thread")]
async fn p9_an_idle_table_does_not_hold_the_log_back() {
    let case = Case::new(&format!("{ITEMS}; CREATE TABLE busy (n int)"));
    let handle = case.start(case.follower().tables(["t"])).await;
    case.db.execute("INSERT INTO busy SELECT generate_series(1, 1000)");
    Postgres::shared().database().execute("CREATE TABLE elsewhere AS SELECT generate_series(1, 1000)");
    let end = case.log_end();
    eventually("the slot moves on", || case.confirmed() >= end);
    handle.stop().await.unwrap();
    assert!(case.target.checkpoint().get("wal").unwrap().offset.0 >= case.confirmed());
    assert_eq!(case.seen(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p12_a_cut_or_silent_link_is_replaced_and_the_busy_slot_kept() {
    let case = Case::new(ITEMS);
    let proxy = Proxy::to(case.db.server().port());
    let handle = case.start(PgSource::new(case.db.url_at(proxy.port())).mode(Mode::Follow)).await;
    proxy.cut();
    case.db.execute("INSERT INTO t VALUES (1, 'cut')");
    case.await_change("insert t (1,cut)");
    proxy.silence();
    case.db.execute("INSERT INTO t VALUES (2, 'silent')");
    case.await_change("insert t (2,silent)");
    handle.stop().await.unwrap();
    assert_eq!(case.seen().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn p13_a_publication_is_never_made_under_an_existing_slot() {
    let (case, _) = follow(ITEMS, "INSERT INTO t VALUES (1, 'a')").await;
    case.db.execute(&format!("DROP PUBLICATION {}; INSERT INTO t VALUES (2, 'b')", case.db.name()));
    assert_says(&case.fails(case.follower()).await, "does not exist", "--again");
    assert_eq!(case.leftovers(), "1 slots, 0 publications");

    // Made by hand, it is still younger than the second row.
    case.db.execute(&format!("CREATE PUBLICATION {} FOR TABLE t", case.db.name()));
    assert!(case.fails(case.follower()).await.cause().contains("publication"));
    assert_eq!(case.seen(), ["insert t (1,a)"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p14_a_huge_transaction_and_a_huge_value_pass_in_bounded_batches() {
    let (case, _) = follow(ITEMS, "SELECT").await;
    case.db.execute("INSERT INTO t SELECT g, repeat('x', CASE g WHEN 7 THEN 30000000 ELSE 100 END) FROM generate_series(1, 50000) g");
    let state = tempfile::tempdir().unwrap();
    let mut stream = Pipeline::new(case.db.name(), case.follower()).state(state.path()).until_caught_up().stream();
    let (mut rows, mut oversized) = (0, Vec::new());
    while let Some(batch) = within(stream.next()).await {
        let batch = batch.unwrap();
        rows += batch.iter().filter(|change| change.op() == Op::Insert).count();
        oversized.extend((batch.size() > 1 << 20).then(|| batch.size() / 1_000_000));
        batch.ack();
    }
    assert_eq!((rows, oversized), (50000, vec![30]));
}

#[tokio::test(flavor = "multi_thread")]
async fn p15_work_that_is_rolled_back_or_still_open_never_arrives() {
    let case = Case::new(ITEMS);
    if case.version() >= 13 {
        // Small enough that a server which was asked to stream open transactions would do so.
        case.db.execute(&format!("ALTER DATABASE {} SET logical_decoding_work_mem = '64kB'", case.db.name()));
    }
    case.run(case.follower()).await;
    let open = case.session("BEGIN; INSERT INTO t SELECT generate_series(10000, 15000)").await;
    case.db.execute(
        "BEGIN; INSERT INTO t VALUES (1, 'kept'); SAVEPOINT s; INSERT INTO t SELECT generate_series(2, 5000);
        ROLLBACK TO s; INSERT INTO t VALUES (2, 'too'); COMMIT",
    );
    assert_eq!(case.run(case.follower()).await, ["insert t (1,kept)", "insert t (2,too)"]);
    open.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!(case.run(case.follower()).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p16_each_row_keeps_the_schema_that_it_was_written_under() {
    let changes = "BEGIN; INSERT INTO t VALUES (1, 'a'); ALTER TABLE t DROP v, ADD b int; INSERT INTO t VALUES (2, 7);
        COMMIT; ALTER TABLE t RENAME id TO code";
    let (case, _) = follow(ITEMS, changes).await;
    let seen: Vec<_> =
        case.target.changes().iter().map(|it| format!("{} {:?} {:?}", show(it), it.columns, it.key)).collect();
    let expected = [
        r#"schema t ["id", "v"] [0]"#,
        r#"ready t ["id", "v"] [0]"#,
        r#"schema t ["id", "v"] [0]"#,
        r#"insert t (1,a) ["id", "v"] [0]"#,
        r#"schema t ["id", "b"] [0]"#,
        r#"insert t (2,7) ["id", "b"] [0]"#,
        r#"schema t ["code", "b"] [0]"#,
        r#"ready t ["code", "b"] [0]"#,
    ];
    assert_eq!(seen, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn p19_a_truncate_comes_in_order_for_each_table() {
    let schema = format!("{ITEMS}; CREATE TABLE child (id int PRIMARY KEY REFERENCES t)");
    let changes =
        "BEGIN; INSERT INTO t VALUES (1); TRUNCATE t RESTART IDENTITY CASCADE; INSERT INTO t VALUES (2); COMMIT";
    let (_, seen) = follow(&schema, changes).await;
    assert_eq!(seen, ["insert t (1,null)", "truncate t", "truncate child", "insert t (2,null)"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p23_messages_and_origins_are_passed_on() {
    let case = Case::new("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY, v mood)");
    case.run(case.follower()).await;
    let origin = case.db.name();
    case.db.execute(&format!(
        "BEGIN; SELECT pg_logical_emit_message(true, 'lost', 'x'), pg_logical_emit_message(false, 'p', 'y'); ROLLBACK;
        SELECT pg_replication_origin_create('{origin}'), pg_replication_origin_session_setup('{origin}');
        BEGIN; INSERT INTO t VALUES (1, 'ok'); SELECT pg_logical_emit_message(true, 'q', '\\x00ff'::bytea); COMMIT"
    ));
    let origins = mightyetl_core::filter(|change| {
        assert_eq!(change.transaction().origin.is_some(), change.transaction().id.is_some());
        Ok(true)
    });
    within(case.pipeline(case.follower()).transform(origins).until_caught_up().run()).await.unwrap();
    match case.version() {
        14.. => assert_eq!(case.seen(), [r"message (p,\x79)", "insert t (1,ok)", r"message (q,\x00ff)"]),
        _ => assert_eq!(case.seen(), ["insert t (1,ok)"], "pgoutput has messages only from 14"),
    }
    assert_eq!(case.run(case.follower()).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn p24_any_name_works() {
    let table = r#""Sales.EU"."Or""der'\""#;
    let case = Case::new(&format!(
        r#"CREATE SCHEMA "Sales.EU"; CREATE TABLE {table} ("select" int PRIMARY KEY); INSERT INTO {table} VALUES (1)"#
    ));
    let source = || case.source().tables([Tables::new(table).columns(["select"])]).publication("My'Pub, \"x\"");
    case.run(source()).await;
    case.db.execute(&format!("UPDATE {table} SET \"select\" = 2"));
    case.run(source()).await;
    assert_eq!(case.seen(), ["read Or\"der'\\ (1)", "update Or\"der'\\ (1) (2)"]);
    assert!(case.target.changes().iter().all(|change| change.table == TableName::new("Sales.EU", "Or\"der'\\")));
    assert_says(&case.fails(source().slot("No-Such")).await, "cannot name a replication slot", "a-z");
}
