//! What a verification finds, and what it does not take for a difference.

use std::time::Duration;

use mightyetl_core::steps::Rename;
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Batch, Op, Output, Pipeline, Result, Transform, async_trait, filter};
use mightyetl_pg::{Mode, PgSource, PgTarget, Tables};
use mightyetl_test_servers::{Postgres, eventually};

use crate::support::{BUSY_TABLES, BUSY_WRITES, NONE, Pair, Writer, findings, session, within};

const SMALL: &str = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');";

#[tokio::test(flavor = "multi_thread")]
async fn heavy_writes_and_hot_rows_raise_no_alarm() {
    let pair = Pair::new(BUSY_TABLES);
    let running = pair.start().await;
    let writer = Writer::start(&pair.source, BUSY_WRITES).await;
    for _ in 0..4 {
        let verification = pair.verify().await;
        assert_eq!(findings(&verification), NONE);
        assert!(verification.passed() && verification.tables[0].rows >= 20_000);
    }
    writer.stop().await;
    let quiet = pair.verify().await;
    assert!(quiet.passed() && quiet.tables.iter().all(|table| table.unsettled == 0), "{quiet:?}");
    pair.assert_ends_equal(running, &["accounts", "flags", "queue", "events"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_that_is_behind_is_waited_for() {
    let pair = Pair::new(SMALL);
    let _running = pair.start().await;
    let blocker = session(&pair.target, "BEGIN; LOCK t IN EXCLUSIVE MODE").await;
    pair.source.execute("UPDATE t SET v = 'x' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3)");
    let mut verification = std::pin::pin!(pair.verify());
    assert!(tokio::time::timeout(Duration::from_secs(4), &mut verification).await.is_err());
    drop(blocker);
    let verification = verification.await;
    assert_eq!((findings(&verification).len(), verification.tables[0].unsettled), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_row_that_never_holds_still_is_unsettled() {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, n int, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 0, repeat('x', 9000))",
    );
    let _running = pair.start().await;
    // The log leaves the large value out of each update, so none puts it right.
    pair.target.execute("UPDATE t SET large = 'wrong'");
    let writer = Writer::start(&pair.source, &["UPDATE t SET n = n + 1"]).await;
    let verification = pair.repair().await;
    assert_eq!((findings(&verification).len(), verification.tables[0].unsettled), (0, 1));
    writer.stop().await;
    assert_eq!(findings(&pair.verify().await), ["t different 1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_waits_for_a_standby_is_no_difference() {
    let server = Postgres::builder().setting("synchronous_commit", "local").setting("synchronous_standby_names", "s");
    let pair = Pair::on(server.start().database(), Postgres::shared().database(), SMALL);
    let _running = pair.start().await;
    let writer = session(&pair.source, "SET synchronous_commit = on").await;
    let commit = tokio::spawn(async move { writer.batch_execute("INSERT INTO t VALUES (3)").await });
    eventually("the replica to be ahead", || pair.target.value("SELECT count(*) FROM t") == "3");
    assert_eq!(pair.source.value("SELECT count(*) FROM t"), "2");
    let release = async {
        tokio::time::sleep(Duration::from_secs(4)).await;
        pair.source.execute("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    };
    assert_eq!(findings(&tokio::join!(pair.repair(), release).0), NONE);
    commit.await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn s8_s9_differences_are_found_in_every_range_of_a_large_table() {
    let mut pair = Pair::new(
        "CREATE TABLE t (a int, b text, pad text, PRIMARY KEY (a, b)) WITH (fillfactor = 10);
        INSERT INTO t SELECT g / 100 - 5, (g % 100)::text, repeat('x', 40) FROM generate_series(0, 29999) g",
    );
    pair.mode = Mode::Copy;
    pair.run().await;
    let equal = pair.verify().await;
    assert_eq!((equal.passed(), equal.tables[0].rows), (true, 30_000));

    pair.target
        .execute("INSERT INTO t VALUES (-9, ''), (2000000000, 'z'); UPDATE t SET pad = '' WHERE a = 150 AND b = '7'");
    assert_eq!(findings(&pair.verify().await), ["t extra -9|", "t different 150|7", "t extra 2000000000|z"]);

    // More than are held or listed at once.
    pair.target.execute("DELETE FROM t WHERE a < 245");
    let table = pair.verify().await.tables.remove(0);
    assert_eq!((table.missing, table.extra, table.different, table.differences.len()), (25_000, 1, 0, 100));
}

#[tokio::test(flavor = "multi_thread")]
async fn s9_the_ends_may_collate_and_encode_differently() {
    let target = Postgres::shared().database_with("ENCODING 'LATIN1'");
    target.execute(&format!("CREATE TABLE t (k text COLLATE {} PRIMARY KEY, v text)", target.collation()));
    let mut pair = Pair::on(
        Postgres::shared().database(),
        target,
        "CREATE TABLE t (k text PRIMARY KEY, v text) WITH (fillfactor = 10);
        INSERT INTO t SELECT (ARRAY['a', 'B', 'é', '_'])[g % 4 + 1] || g, repeat('ü', 20) FROM generate_series(1, 20000) g",
    );
    pair.mode = Mode::Copy;
    pair.run().await;
    assert_eq!(findings(&pair.verify().await), NONE);
    pair.target.execute("DELETE FROM t WHERE k = 'é2'; UPDATE t SET k = 'b1' WHERE k = 'B1'");
    assert_eq!(
        findings(&pair.repair().await),
        ["t missing B1 repaired", "t extra b1 repaired", "t missing é2 repaired"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn wider_types_are_equal_and_hide_nothing() {
    let mut pair = Pair::new(
        r#"CREATE TABLE t (id int2 PRIMARY KEY, n numeric(6,2), f float4, c char(3), d date, j json, a numeric(4,1)[], m money);
        INSERT INTO t SELECT g, 100.5, 1e6, 'a', '2024-05-01', '{"b":1,  "a":2}', '{1,20.5}', 1234.5 FROM generate_series(1, 7) g;
        INSERT INTO t (id, f) VALUES (8, '-Infinity'), (9, 'NaN'), (10, 0.1)"#,
    );
    pair.target.execute(
        "CREATE TABLE t (own text DEFAULT 'mine', m numeric(12,4), a numeric(8,3)[], j jsonb, d timestamp, c char(9),
            f float8, n numeric(12,4), id int8 PRIMARY KEY)",
    );
    pair.mode = Mode::Copy;
    pair.run().await;
    assert_eq!(findings(&pair.verify().await), NONE);
    pair.target.execute(
        "UPDATE t SET n = 100.5001 WHERE id = 1; UPDATE t SET f = 1000000.001 WHERE id = 2;
        UPDATE t SET c = 'a   b' WHERE id = 3; UPDATE t SET d = d + '1 s' WHERE id = 4;
        UPDATE t SET a = '{10,20.5}' WHERE id = 5; UPDATE t SET own = 'changed' WHERE id IN (1, 7);
        INSERT INTO t (id) VALUES (9e18)",
    );
    let mut expected: Vec<_> = (1..=5).map(|id| format!("t different {id} repaired")).collect();
    expected.push("t extra 9000000000000000000 repaired".into());
    assert_eq!(findings(&pair.repair().await), expected);
    assert_eq!(pair.target.value("SELECT count(*) FROM t WHERE own = 'changed'"), "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_without_the_key_may_hold_duplicates_and_nulls() {
    let mut pair = Pair::new(SMALL);
    pair.target.execute("CREATE TABLE t (id text, v text)");
    pair.mode = Mode::Copy;
    pair.run().await;
    let keys = pair.target.query("SELECT conname FROM pg_constraint WHERE conrelid = 't'::regclass AND contype = 'p'");
    keys.iter()
        .flatten()
        .flatten()
        .for_each(|key| pair.target.execute(&format!("ALTER TABLE t DROP CONSTRAINT {key}")));
    pair.target
        .execute("ALTER TABLE t ALTER id DROP NOT NULL; INSERT INTO t VALUES (NULL, 'n'), ('x', 'x'), ('2', 'c')");
    assert_eq!(findings(&pair.repair().await), ["t extra  repaired", "t extra 2 repaired", "t extra x repaired"]);
    assert_eq!(pair.target.value("SELECT string_agg(id || v, ' ' ORDER BY id) FROM t"), "1a 2b");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_chosen_rows_and_columns_count() {
    let mut pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, v text, secret text);
        INSERT INTO t SELECT g, 'v', 's' FROM generate_series(1, 9) g",
    );
    pair.tables = vec![Tables::new("t").columns(["id", "v"]).filter("id % 2 = 0 -- even")];
    if pair.source.server().version() < 15 {
        pair.mode = Mode::Copy;
    }
    let _running = pair.start().await;
    let equal = pair.verify().await;
    assert_eq!((equal.passed(), equal.tables[0].rows), (true, 4));
    pair.target.execute("INSERT INTO t VALUES (3, 'v'); DELETE FROM t WHERE id = 4");
    assert_eq!(findings(&pair.repair().await), ["t extra 3 repaired", "t missing 4 repaired"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopped_pipeline_is_named_instead_of_its_lag() {
    let pair = Pair::new(SMALL);
    let error = within(pair.pipeline().verify()).await.unwrap_err();
    assert!(error.cause().contains("not yet written to postgres"), "{error}");
    pair.run().await;
    assert!(pair.verify().await.passed());

    pair.source.execute("INSERT INTO t VALUES (3); CREATE TABLE young (id int PRIMARY KEY)");
    let verification = pair.repair().await;
    let expected = [
        "t: the pipeline is not running, so what postgres lacks may only be waiting for it",
        "young: the copy to postgres is unfinished",
    ];
    assert_eq!(findings(&verification), expected);
    assert!(!verification.passed());
    assert_eq!(pair.target.value("SELECT count(*) FROM t"), "2");
}

/// Lets no row pass.
struct Dam;

#[async_trait]
impl Transform for Dam {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        if input.iter().any(|change| change.op() == Op::Read) {
            std::future::pending::<()>().await;
        }
        input.iter().try_for_each(|change| out.keep(change))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unfinished_copy_is_named_instead_of_its_rows() {
    for mode in [Mode::Copy, Mode::CopyAndFollow] {
        let pair = Pair { mode, ..Pair::new(SMALL) };
        let running = pair.pipeline().transform(Dam).spawn();
        eventually("the copy to begin", || !running.status().copies.is_empty());
        let said = match within(pair.pipeline().verify()).await {
            Ok(verification) => findings(&verification).concat(),
            Err(error) => error.cause().to_owned(),
        };
        assert!(said.ends_with("the copy to postgres is unfinished"), "{said}");
        assert!(!within(pair.pipeline().cutover()).await.unwrap().is_safe());
        within(running.stop()).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_table_or_column_fails() {
    let mut pair = Pair::new(&format!("{SMALL} CREATE TABLE u (id int PRIMARY KEY)"));
    pair.mode = Mode::Copy;
    pair.run().await;
    pair.target.execute("ALTER TABLE t DROP v; DROP TABLE u");
    assert_eq!(
        findings(&pair.verify().await),
        ["t: there is no column v in public.t", "u: there is no table public.u"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_may_depend_on_more_than_the_row_is_named() {
    let pair = Pair::new(SMALL);
    pair.run().await;
    let stepped = || pair.pipeline().transform(Rename::new().column("v", "w")).transform(filter(|_| Ok(true)));
    for error in [stepped().verify().await.unwrap_err(), stepped().cutover().await.unwrap_err()] {
        assert!(error.cause().contains("cannot be verified, as what step 2 makes"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_target_is_verified_or_named() {
    let (pair, second, recorder) = (Pair::new(SMALL), Postgres::shared().database(), Recorder::default());
    let pipeline = || pair.pipeline().to(recorder.clone()).to(PgTarget::new(second.url()));
    let running = pipeline().spawn();
    within(running.caught_up()).await.unwrap();
    second.execute("DELETE FROM t WHERE id = 2");
    let verification = within(pipeline().verify()).await.unwrap();
    let missing: Vec<_> = verification.tables.iter().map(|table| (&*table.target, table.missing)).collect();
    assert_eq!((missing, verification.unreadable.len()), (vec![("postgres", 0), ("postgres-2", 1)], 1));

    let error = pair.reader().to(recorder).verify().await.unwrap_err();
    assert!(error.cause().contains("no target can be read back"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn select_on_the_chosen_columns_and_xmin_is_enough() {
    let pair = Pair::new(&format!("{SMALL} ALTER TABLE t ADD secret text"));
    let (name, port) = (pair.source.name(), pair.source.server().port());
    pair.source.execute(&format!("CREATE ROLE {name} LOGIN PASSWORD 'pw'; GRANT SELECT (id, v, xmin) ON t TO {name}"));
    let pipeline = || {
        let source = PgSource::new(format!("postgres://{name}:pw@127.0.0.1:{port}/{name}")).mode(Mode::Copy);
        Pipeline::new(name, source.tables([Tables::new("t").columns(["id", "v"])])).to(PgTarget::new(pair.target.url()))
    };
    let cutover = within(pipeline().cutover()).await.unwrap();
    assert!(cutover.is_safe(), "{cutover:?}");
    pair.target.execute("DELETE FROM t WHERE id = 1");
    assert_eq!(findings(&within(pipeline().repair()).await.unwrap()), ["t missing 1 repaired"]);
}
