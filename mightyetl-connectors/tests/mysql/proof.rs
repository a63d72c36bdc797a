//! `verify`, `repair` and `cutover` between engines.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mightyetl_connectors::mysql::{Mode, MySqlSource, MySqlTarget, Tables};
use mightyetl_core::proof::{Cutover, Verification};
use mightyetl_core::steps::{Condition, Filter, PhpToJson, Rename};
use mightyetl_core::{DeadLetters, Pipeline};
use mightyetl_pg::{PgSource, PgTarget};
use mightyetl_test_servers::{Database, Flavour, MySql, MySqlDatabase, Postgres, eventually};

use crate::support::on_both;

const NONE: [&str; 0] = [];

async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(150), Box::pin(work)).await.expect("it hangs")
}

fn from_mysql(db: &MySqlDatabase, mode: Mode) -> Pipeline {
    Pipeline::new(db.name(), MySqlSource::new(db.url()).mode(mode))
}

fn from_postgres(db: &Database, mode: Mode) -> Pipeline {
    Pipeline::new(db.name(), PgSource::new(db.url()).mode(mode))
}

/// Each difference as `table kind key`, and each problem as `table: cause`.
fn findings(verification: &Verification) -> Vec<String> {
    let mut findings = Vec::new();
    for table in &verification.tables {
        findings.extend(table.differences.iter().map(|found| {
            let fate = [(found.repaired, " repaired"), (found.rejected.is_some(), " rejected")];
            let fate: String = fate.iter().filter_map(|(holds, word)| holds.then_some(*word)).collect();
            format!("{} {} {}{fate}", table.table.name, found.kind, found.key.join("|"))
        }));
        findings.extend(table.problem.iter().map(|problem| format!("{}: {problem}", table.table.name)));
    }
    findings
}

async fn verify(pipeline: Pipeline) -> Vec<String> {
    findings(&within(pipeline.verify()).await.unwrap())
}

async fn repair(pipeline: Pipeline) -> Vec<String> {
    findings(&within(pipeline.repair()).await.unwrap())
}

async fn cutover(pipeline: Pipeline) -> Cutover {
    within(pipeline.cutover()).await.unwrap()
}

async fn assert_safe(pipeline: Pipeline) {
    let cutover = cutover(pipeline).await;
    assert!(cutover.is_safe(), "{cutover:?}");
}

fn mended(table: &str, ids: impl IntoIterator<Item = usize>) -> Vec<String> {
    ids.into_iter().map(|id| format!("{table} different {id} repaired")).collect()
}

/// A statement for each change, which makes it in a row of its own.
fn one_each(changes: &[&str]) -> String {
    changes.iter().zip(1..).map(|(change, id)| format!("UPDATE t SET {change} WHERE id = {id};")).collect()
}

const MYSQL_TYPES: &str = r#"
    CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, flag tinyint(1), big bigint unsigned, d decimal(30,10), f float,
        g double, c char(5), v varchar(9) CHARACTER SET latin1, b varbinary(4), bits bit(3), day date, at datetime(6),
        stamp timestamp(3) NULL, span time(1), y year, e enum('x','y'), s set('p','q'), j json, twice int AS (flag * 2));
    INSERT INTO t (flag, big, d, f, g, c, v, b, bits, day, at, stamp, span, y, e, s, j)
        SELECT 2, 18446744073709551615, 1.5, 0.1, 1e23, 'a', 'é', x'00ff', 5, '2024-05-01', '2024-05-01 10:00:00.5',
            '2024-05-01 10:00:00.25', '-838:59:58.5', 2024, 'y', 'p,q', '{"bb": 1.50, "a": ["é", 1e2, null]}'
        FROM (SELECT 1 UNION SELECT 2 UNION SELECT 3) a, (SELECT 1 UNION SELECT 2 UNION SELECT 3) b;
    INSERT INTO t (id) VALUES (10), (40); DELETE FROM t WHERE id = 40;"#;

#[tokio::test(flavor = "multi_thread")]
async fn mysql_to_postgres_hides_no_difference_and_numbers_on() {
    on_both(async |source| {
        let target = Postgres::shared().database();
        source.execute(MYSQL_TYPES);
        let pipeline = || from_mysql(&source, Mode::Copy).to(PgTarget::new(target.url()));
        within(pipeline().run()).await.unwrap();
        assert_eq!(verify(pipeline()).await, NONE);
        let changes = [
            "flag = 1",
            "big = big - 1",
            "d = d + 1e-10",
            "g = 1.0000000000000001e23",
            "v = 'É'",
            "at = at + '1 microsecond'",
            "stamp = stamp + '1 hour'",
            "span = -span",
            r#"j = '{"bb": 1.5, "a": ["é", 100]}'"#,
            "v = ''",
        ];
        target.execute(&one_each(&changes));
        assert_eq!(repair(pipeline()).await, mended("t", 1..=10));
        assert_safe(pipeline()).await;
        assert_eq!(target.value("INSERT INTO t DEFAULT VALUES RETURNING id"), "41");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_to_mysql_hides_no_difference_and_numbers_on() {
    on_both(async |target| {
        let source = Postgres::shared().database();
        source.execute(
            r#"CREATE TABLE t (id serial PRIMARY KEY, up bool, n numeric, d numeric(8,3), f float4, c char(4), v text,
                b bytea, at timestamptz, clock time, span interval, u uuid, j jsonb, list int[], m money);
            INSERT INTO t SELECT g, true, 1.50, 2.5, 0.1, 'a', 'é ', '\x00ff', '2024-05-01 10:00:00.5+02', '24:00', '1 mon',
                md5('')::uuid, '{"b": 1.0, "a": 2}', '{1,NULL}', 12.5 FROM generate_series(1, 7) g;
            INSERT INTO t (id) VALUES (8); SELECT setval('t_id_seq', 40);
            CREATE TABLE bag (v text, f float8); INSERT INTO bag VALUES ('a', 0.1), ('a', 0.1), ('b', NULL)"#,
        );
        let pipeline = || from_postgres(&source, Mode::Copy).to(MySqlTarget::new(target.url()));
        within(pipeline().run()).await.unwrap();
        assert_eq!(verify(pipeline()).await, NONE);
        let changes =
            ["up = 2", "n = '1.5'", "v = 'é'", "v = 'E '", "at = at + INTERVAL 2 HOUR", "clock = 0", "at = '0000-00-00'"];
        target.execute(&format!("SET sql_mode = ''; {}", one_each(&changes)));
        target.execute("UPDATE bag SET v = 'A' WHERE v = 'a' LIMIT 1");
        let mut expected = vec!["bag extra (A,0.1) repaired".into(), "bag missing (a,0.1) repaired".into()];
        expected.extend(mended("t", 1..=7));
        assert_eq!(repair(pipeline()).await, expected);
        assert_safe(pipeline()).await;
        assert_eq!(target.value("INSERT INTO t () VALUES (); SELECT max(id) FROM t"), "41");

        source.execute("INSERT INTO t (id, f) VALUES (9, 'NaN'), (10, 1)");
        assert_eq!(repair(pipeline()).await, ["t missing 9 rejected", "t missing 10 repaired", "t extra 41 repaired"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mysql_and_mariadb_verify_each_other_whatever_the_key() {
    for [from, to] in [[Flavour::MySql, Flavour::MariaDb], [Flavour::MariaDb, Flavour::MySql]] {
        let (source, target) = (MySql::shared(from).database(), MySql::shared(to).database());
        source.execute(MYSQL_TYPES);
        source.execute(
            r"CREATE TABLE words (k varchar(9) CHARACTER SET latin1, b varbinary(2), day datetime(3), PRIMARY KEY (k, b, day));
            INSERT INTO words VALUES ('é', x'ff', '2024-05-01'), ('?\\'':a', '', '2024-05-01 00:00:00.5')",
        );
        let pipeline = || from_mysql(&source, Mode::Copy).to(MySqlTarget::new(target.url()));
        within(pipeline().run()).await.unwrap();
        assert_eq!(verify(pipeline()).await, NONE);
        target.execute(&one_each(&["f = 0.10000001", "j = '[]'", "c = 'A'"]));
        target.execute("UPDATE words SET k = 'É' WHERE b = x'ff'; DELETE FROM words WHERE b = ''");
        let mut expected = mended("t", 1..=3);
        expected.extend([
            r"words extra É|\xff|2024-05-01 00:00:00 repaired".into(),
            r"words missing é|\xff|2024-05-01 00:00:00 repaired".into(),
            r"words missing ?\':a|\x|2024-05-01 00:00:00.5 repaired".into(),
        ]);
        assert_eq!(repair(pipeline()).await, expected);
        assert_safe(pipeline()).await;
        assert_eq!(target.value("INSERT INTO t () VALUES (); SELECT max(id) FROM t"), "41");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_legacy_migration_is_verified_through_its_steps() {
    on_both(async |source| {
        let (target, state) = (Postgres::shared().database(), tempfile::tempdir().unwrap());
        source.execute(
            r#"SET sql_mode = ''; CREATE TABLE old (owner_id int PRIMARY KEY, live int, data text, day date);
            INSERT INTO old VALUES (1, 1, 'a:1:{s:1:"k";i:5;}', NULL), (2, 0, 'N;', NULL), (3, 1, 'a:1:{', NULL),
                (4, 1, 'i:1;', '0000-00-00'), (5, 1, 's:1:"\0";', NULL), (6, 1, 'b:1;', NULL), (7, 1, 'b:0;', NULL)"#,
        );
        target.execute("CREATE TABLE new (product_id bigint PRIMARY KEY, live bool, data jsonb, day timestamp)");
        let pipeline = || {
            Pipeline::new(
                source.name(),
                MySqlSource::new(source.url())
                    .mode(Mode::Copy)
                    .tables([Tables::new("old").filter("owner_id <> 7 -- ?")]),
            )
            .transform(Filter::new().column("live", Condition::new().equals("1")))
            .transform(PhpToJson::new(["data"]))
            .transform(Rename::new().column("owner_id", "product_id").rename_table("old", "new"))
            .to(PgTarget::new(target.url()))
            .state(state.path())
            .dead_letters(DeadLetters::default())
        };
        within(pipeline().run()).await.unwrap();
        target.execute(r#"UPDATE new SET data = '{"k": "5"}' WHERE product_id = 1; INSERT INTO new VALUES (2), (7)"#);
        let expected = [
            "old missing 3 rejected",
            "old missing 4 rejected",
            "old different 1 repaired",
            "old extra 2 repaired",
            "old missing 5 rejected",
            "old extra 7 repaired",
        ];
        assert_eq!(repair(pipeline()).await, expected);
        assert_eq!(target.value("SELECT string_agg(data::text, ' ' ORDER BY product_id) FROM new"), r#"{"k": 5} true"#);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn differences_are_found_in_every_range_of_unsigned_keys() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), Postgres::shared().database());
    source.execute(
        "CREATE TABLE t (id bigint unsigned PRIMARY KEY, pad text);
        INSERT INTO t SELECT seq * 6148914691236517, repeat('x', 3000) FROM seq_1_to_3000; ANALYZE TABLE t",
    );
    let pipeline = || from_mysql(&source, Mode::Copy).to(PgTarget::new(target.url()));
    within(pipeline().run()).await.unwrap();
    target.execute(
        "INSERT INTO t VALUES (-1), (99999999999999999999); UPDATE t SET pad = '' WHERE id / 6148914691236517 % 500 = 1",
    );
    let table = within(pipeline().verify()).await.unwrap().tables.remove(0);
    assert_eq!((table.rows, table.missing, table.extra, table.different), (3000, 0, 2, 6), "{table:?}");
}

const BUSY_TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, up int); INSERT INTO t VALUES (1, 0), (2, 1), (3, 0), (4, 0)";

/// Values change back and keys come and go, while one row is really missing and one really extra.
async fn assert_only_real_differences(
    pipeline: impl Fn() -> Pipeline,
    write: impl Fn(&str) + Sync,
    spoil: impl Fn(&str),
) {
    let running = pipeline().spawn();
    within(running.caught_up()).await.unwrap();
    spoil("DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (5, 0)");
    let (stop, runtime) = (AtomicBool::new(false), tokio::runtime::Handle::current());
    let found = tokio::task::block_in_place(|| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    write("INSERT INTO t VALUES (6, 0), (7, 0)");
                    write("UPDATE t SET up = 1 - up WHERE id < 3");
                    write("DELETE FROM t WHERE id > 5");
                    std::thread::sleep(Duration::from_millis(2));
                }
            });
            let found = runtime.block_on(tokio::time::timeout(Duration::from_secs(150), pipeline().repair()));
            stop.store(true, Relaxed);
            found
        })
    });
    assert_eq!(findings(&found.unwrap().unwrap()), ["t missing 3 repaired", "t extra 5 repaired"]);
    assert_eq!(verify(pipeline()).await, NONE);
    assert_eq!(running.status().last_error, None);
    within(running.stop()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_mysql_raise_no_alarm() {
    for [from, to] in [[Flavour::MySql, Flavour::MariaDb], [Flavour::MariaDb, Flavour::MySql]] {
        let (source, target) = (MySql::shared(from).database(), MySql::shared(to).database());
        source.execute(BUSY_TABLE);
        let pipeline = || from_mysql(&source, Mode::CopyAndFollow).to(MySqlTarget::new(target.url()));
        assert_only_real_differences(pipeline, |sql| source.execute(sql), |sql| target.execute(sql)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_postgres_raise_no_alarm_in_mysql() {
    let (source, target) = (Postgres::shared().database(), MySql::shared(Flavour::MySql).database());
    source.execute(BUSY_TABLE);
    let pipeline = || from_postgres(&source, Mode::CopyAndFollow).to(MySqlTarget::new(target.url()));
    assert_only_real_differences(pipeline, |sql| source.execute(sql), |sql| target.execute(sql)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cutover_waits_for_writes_to_mysql_to_stop() {
    on_both(async |source| {
        let target = Postgres::shared().database();
        source.execute(BUSY_TABLE);
        let pipeline = || from_mysql(&source, Mode::CopyAndFollow).to(PgTarget::new(target.url()));
        within(pipeline().until_caught_up().run()).await.unwrap();
        let refusal = |cutover: Cutover| {
            assert!(cutover.done.is_empty() && cutover.obstacles.len() == 1, "{cutover:?}");
            cutover.obstacles[0].cause().to_owned()
        };

        let mut attempt = tokio::spawn(cutover(pipeline()));
        let refused = loop {
            source.execute("UPDATE t SET up = up + 1 WHERE id = 1");
            if let Ok(refused) = tokio::time::timeout(Duration::from_millis(50), &mut attempt).await {
                break refused.unwrap();
            }
        };
        assert!(refusal(refused).starts_with("writes have not stopped"));

        let open = source.session();
        open.execute("BEGIN; UPDATE t SET up = NULL WHERE id = 4");
        assert!(refusal(cutover(pipeline()).await).ends_with("is still open"));
        open.execute("COMMIT; BEGIN; SELECT * FROM t");
        assert_safe(pipeline()).await;
        assert_eq!(target.value("SELECT count(up) FROM t"), "3");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cutover_gives_mysql_the_rules_or_says_which_it_cannot() {
    on_both(async |target| {
        let source = Postgres::shared().database();
        source.execute(
            r#"CREATE TABLE "Parents" (id int PRIMARY KEY, name text CONSTRAINT named CHECK (name ~ '^a'));
            CREATE TABLE kids (id int PRIMARY KEY, parent int REFERENCES "Parents" ON DELETE CASCADE,
                total numeric(5,2) CHECK (total > 0 AND total <= 99.5));
            INSERT INTO "Parents" VALUES (1, 'a'); INSERT INTO kids VALUES (1, 1, 5)"#,
        );
        let pipeline = || from_postgres(&source, Mode::Copy).to(MySqlTarget::new(target.url()));
        within(pipeline().run()).await.unwrap();
        target.execute("DELETE FROM Parents");
        let obstacles = cutover(pipeline()).await.obstacles;
        let expected = ["named cannot be translated", "kids_parent_fkey", "is not equal"];
        let named = obstacles.iter().zip(expected).all(|(error, cause)| error.cause().contains(cause));
        assert!(named && obstacles.len() == 3, "{obstacles:?}");

        target.execute("ALTER TABLE Parents ADD CONSTRAINT named CHECK (name LIKE 'a%')");
        assert_eq!(repair(pipeline()).await, ["Parents missing 1 repaired"]);
        assert_safe(pipeline()).await;
        assert!(cutover(pipeline()).await.done.iter().all(|line| !line.contains("ALTER")));
        for refused in ["(2, 9, 1)", "(2, 1, 0)", "(2, 1, 99.6)"] {
            assert!(target.try_execute(&format!("INSERT INTO kids VALUES {refused}")).is_err(), "{refused}");
        }
        assert_eq!(target.value("DELETE FROM Parents; SELECT count(*) FROM kids"), "0");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cutover_carries_mariadbs_rules_to_mysql() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), MySql::shared(Flavour::MySql).database());
    source.execute(
        "CREATE TABLE a (id int PRIMARY KEY, CHECK (id > 0));
        CREATE TABLE b (id int PRIMARY KEY, CHECK (id < 9), FOREIGN KEY (id) REFERENCES a (id))",
    );
    for _ in 0..2 {
        assert_safe(from_mysql(&source, Mode::Copy).to(MySqlTarget::new(target.url()))).await;
    }
    target.execute("INSERT INTO a VALUES (1), (9); INSERT INTO b VALUES (1)");
    for refused in ["a VALUES (0)", "b VALUES (2)", "b VALUES (9)"] {
        assert!(target.try_execute(&format!("INSERT INTO {refused}")).is_err(), "{refused}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn values_that_are_stored_as_bytes_or_bits_are_read_back() {
    let (source, target) = (Postgres::shared().database(), MySql::shared(Flavour::MySql).database());
    source.execute(
        "CREATE TABLE t (id uuid PRIMARY KEY, v text, up bool, n int); INSERT INTO t VALUES (md5('')::uuid, 'é', true, 5)",
    );
    target.execute("CREATE TABLE t (id binary(16) PRIMARY KEY, v blob, up bit(1), n bit(8))");
    let pipeline = || from_postgres(&source, Mode::Copy).to(MySqlTarget::new(target.url()));
    within(pipeline().run()).await.unwrap();
    assert_eq!(verify(pipeline()).await, NONE);
    target.execute("UPDATE t SET v = x'ff'");
    assert_eq!(repair(pipeline()).await, ["t different d41d8cd9-8f00-b204-e980-0998ecf8427e repaired"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_waits_for_a_replica_is_no_difference() {
    let server = MySql::builder(Flavour::MariaDb).start();
    let (source, target) = (server.database(), Postgres::shared().database());
    source.execute(BUSY_TABLE);
    let pipeline = || from_mysql(&source, Mode::CopyAndFollow).to(PgTarget::new(target.url()));
    let running = pipeline().spawn();
    within(running.caught_up()).await.unwrap();
    source.execute(
        "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 3000;
        SET GLOBAL rpl_semi_sync_master_enabled = ON",
    );
    let writer = source.session();
    let commit = std::thread::spawn(move || writer.execute("INSERT INTO t VALUES (9, 0)"));
    eventually("the replica to be ahead", || target.value("SELECT count(*) FROM t") == "5");
    assert_eq!(repair(pipeline()).await, NONE);
    commit.join().unwrap();
    assert_eq!(target.value("SELECT count(*) FROM t"), "5");
}

#[tokio::test(flavor = "multi_thread")]
async fn more_keys_than_memory_holds_are_matched_up() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), Postgres::shared().database());
    source.execute(
        "CREATE TABLE t (k varchar(2600) CHARACTER SET ascii PRIMARY KEY, n int);
        INSERT INTO t SELECT concat(seq, repeat('x', 2500)), seq FROM seq_1_to_1800",
    );
    let pipeline = || from_mysql(&source, Mode::Copy).to(PgTarget::new(target.url()));
    within(pipeline().run()).await.unwrap();
    target.execute("UPDATE t SET n = 0 WHERE n > 7");
    let table = within(pipeline().verify()).await.unwrap().tables.remove(0);
    assert_eq!((table.missing, table.extra, table.different), (0, 0, 1793), "{table:?}");
}
