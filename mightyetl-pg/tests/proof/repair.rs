//! Mending what differs, beside a pipeline that runs on.

use mightyetl_pg::{Mode, PgTarget};
use mightyetl_test_servers::eventually;

use crate::support::{BUSY_TABLES, BUSY_WRITES, NONE, Pair, Writer, findings, session};

#[tokio::test(flavor = "multi_thread")]
async fn planted_differences_are_named_and_mended_under_writes() {
    let pair = Pair::new(BUSY_TABLES);
    let running = pair.start().await;
    pair.target.execute(
        "DELETE FROM accounts WHERE id = 10001; UPDATE accounts SET note = NULL WHERE id = 10002;
        INSERT INTO accounts VALUES (99999, 0);
        DELETE FROM events WHERE ctid IN (SELECT ctid FROM events WHERE kind = 20 LIMIT 3);
        INSERT INTO events VALUES (30, 'old'), (99, NULL)",
    );
    let writer = Writer::start(&pair.source, BUSY_WRITES).await;
    let planted = [
        "accounts missing 10001",
        "accounts different 10002",
        "accounts extra 99999",
        "events extra (99,)",
        "events missing (20,old) x3",
        "events extra (30,old)",
    ];
    let found = pair.verify().await;
    assert_eq!(findings(&found), planted);
    assert!(!found.passed() && !format!("{found:?}").contains("99999"));
    let repaired = pair.repair().await;
    assert_eq!(findings(&repaired), planted.map(|line| format!("{line} repaired")));
    assert!(repaired.passed());
    assert_eq!(findings(&pair.verify().await), NONE);
    writer.stop().await;

    pair.source.execute(
        "UPDATE accounts SET balance = 5 WHERE id = 10001; DELETE FROM accounts WHERE id = 10002;
        INSERT INTO accounts VALUES (99999, 7); DELETE FROM events WHERE kind IN (20, 30)",
    );
    assert_eq!(findings(&pair.verify().await), NONE);
    pair.assert_ends_equal(running, &["accounts", "flags", "queue", "events"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_changes_before_its_repair_is_left_to_the_pipeline() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'a')");
    let running = pair.start().await;
    pair.target.execute("UPDATE t SET v = 'wrong'");
    let blocker = session(&pair.target, "BEGIN; LOCK t IN EXCLUSIVE MODE").await;
    let repair = tokio::spawn({
        let pipeline = pair.pipeline();
        async move { pipeline.repair().await }
    });
    let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND mode = 'ShareRowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    eventually("the repair to wait for its lock", || pair.target.value(waiting) == "1");
    pair.source.execute("UPDATE t SET v = 'newer' WHERE id = 1; DELETE FROM t WHERE id = 2");
    drop(blocker);
    assert!(repair.await.unwrap().unwrap().passed());
    pair.assert_ends_equal(running, &["t"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn r8_any_key_and_any_value_can_be_mended() {
    let pair = Pair::new(
        r#"CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE duo AS (a int, b int); CREATE DOMAIN code AS char(4);
        CREATE TABLE "O'dd ""one""" ("k ey" text PRIMARY KEY, t text, id duo, m money, b bytea, a text[], p point, i inet, yes bool);
        INSERT INTO "O'dd ""one""" VALUES (E'it''s \\ "x"\n', '', '(,)', -1234.5, '\x00ff', '{NULL,"a,b"}', '(1,2)', '10.0.0.1', true);
        INSERT INTO "O'dd ""one""" VALUES ('', NULL), ('null', '');
        CREATE TABLE pairs (u uuid, m mood, c code, at timestamptz, b bit(2), v int, PRIMARY KEY (u, m, c, at, b));
        INSERT INTO pairs VALUES (md5('')::uuid, 'glad', 'ab', '2024-05-01 10:00:00.000001+00', '10', 1);
        CREATE TABLE made (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
        INSERT INTO made (n) VALUES (1), (2);
        CREATE TABLE parts (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF parts DEFAULT;
        INSERT INTO parts VALUES (1, 1), (11, 1)"#,
    );
    pair.target.execute(
        "CREATE TABLE made (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
        CREATE TABLE parts (id int PRIMARY KEY, v int) PARTITION BY HASH (id);
        CREATE TABLE p0 PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    );
    let running = pair.start().await;
    assert_eq!(findings(&pair.verify().await), NONE);
    pair.target.execute(
        r#"DELETE FROM "O'dd ""one""" WHERE yes; UPDATE "O'dd ""one""" SET t = CASE WHEN t IS NULL THEN '' END;
        UPDATE pairs SET v = 2; DELETE FROM made WHERE id = 1; UPDATE made SET n = 9; UPDATE parts SET v = 2 WHERE id = 11"#,
    );
    let expected = [
        "O'dd \"one\" different ",
        "O'dd \"one\" different null",
        "O'dd \"one\" missing it's \\ \"x\"\n",
        "made missing 1",
        "made different 2",
        "pairs different d41d8cd9-8f00-b204-e980-0998ecf8427e|glad|ab|2024-05-01 10:00:00.000001+00|10",
        "parts different 11",
    ];
    assert_eq!(findings(&pair.repair().await), expected.map(|line| format!("{line} repaired")));
    pair.assert_ends_equal(running, &[r#""O'dd ""one""""#, "pairs", "made", "parts"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_keys_do_not_stop_a_repair() {
    let mut pair = Pair::new(
        "CREATE TABLE parents (id int PRIMARY KEY, boss int REFERENCES parents);
        CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents);
        INSERT INTO parents VALUES (1, 2), (2, 1); INSERT INTO children VALUES (1, 1)",
    );
    pair.mode = Mode::Copy;
    // Unlike a superuser, an owner cannot switch foreign keys off.
    let (name, port) = (pair.target.name(), pair.target.server().port());
    pair.target.execute(&format!("CREATE ROLE {name} LOGIN PASSWORD 'pw'; ALTER DATABASE {name} OWNER TO {name}"));
    let pipeline = || pair.reader().to(PgTarget::new(format!("postgres://{name}:pw@127.0.0.1:{port}/{name}")));
    let cutover = pipeline().cutover().await.unwrap();
    assert!(cutover.is_safe(), "{cutover:?}");
    pair.target.execute("TRUNCATE children, parents");
    let expected = ["children missing 1 repaired", "parents missing 1 repaired", "parents missing 2 repaired"];
    assert_eq!(findings(&pipeline().repair().await.unwrap()), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_that_the_target_refuses_says_why() {
    let mut pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)");
    pair.mode = Mode::Copy;
    pair.run().await;
    pair.target.execute("UPDATE t SET v = 2; ALTER TABLE t ADD CONSTRAINT even CHECK (v % 2 = 0)");
    let verification = pair.repair().await;
    let [difference, problem] = &findings(&verification)[..] else { panic!("{verification:?}") };
    assert_eq!(difference, "t different 1");
    assert!(problem.contains("cannot repair") && problem.contains("even") && !verification.passed(), "{problem}");
}
