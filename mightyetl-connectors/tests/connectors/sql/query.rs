//! Queries that are read once.

use mightyetl_connectors::sqlite::SqliteTarget;
use mightyetl_core::testkit::check_source;
use mightyetl_core::{ErrorKind, Outcome, Source, Type};
use mightyetl_pg::PgTarget;

use super::*;

const ALL: &str = "SELECT * FROM t; -- every row";

fn numbers(count: usize) -> [Db; 2] {
    Db::both(&format!("CREATE TABLE t (id integer); {}", fill(count, "n * 10")))
}

async fn types(source: SqlSource) -> Vec<Type> {
    let catalog = { source }.open(&Context::new("job")).await.unwrap();
    catalog.tables[0].columns.iter().map(|column| column.ty.clone()).collect()
}

#[tokio::test]
async fn it_passes_the_kit_with_a_key_a_cursor_or_neither() {
    let options: [fn(SqlSource) -> SqlSource; 3] = [|it| it, |it| it.key(["id"]), |it| it.cursor("id")];
    let [sqlite, postgres] = numbers(3);
    for (db, options) in [(&sqlite, &options[..]), (&postgres, &options[1..2])] {
        for option in options {
            let changes = check_source(async |_| || option(db.source(ALL).table("t"))).await;
            assert_eq!(changes.iter().flat_map(|it| it.after.iter().flatten()).collect::<Vec<_>>(), ["10", "20", "30"]);
        }
    }
}

#[tokio::test]
async fn with_a_key_each_target_gets_each_row_once_though_the_data_changes() {
    for db in numbers(8) {
        let (source, [behind, ahead, late]) = (|| db.source(ALL).key(["ID"]), <[Recorder; 3]>::default());
        killed_after(2, source(), &behind).await;
        killed_after(6, source(), &ahead).await;
        db.execute("DELETE FROM t WHERE id IN (10, 60); INSERT INTO t VALUES (31), (32), (33), (65)");
        pipeline(source(), &[&behind, &ahead, &late]).run().await.unwrap();
        assert_eq!(recorded(&behind).join(" "), "10 20 30 31 32 33 40 50 65 70 80");
        assert_eq!(recorded(&ahead).join(" "), "10 20 30 40 50 60 65 70 80");
        assert_eq!(recorded(&late).join(" "), "20 30 31 32 33 40 50 65 70 80");
    }
}

#[tokio::test]
async fn without_a_key_it_resumes_only_past_the_same_rows() {
    for db in numbers(5) {
        let [behind, ahead] = <[Recorder; 2]>::default();
        killed_after(2, db.source(ALL), &behind).await;
        killed_after(4, db.source(ALL), &ahead).await;
        let sound = Recorder::default();
        killed_after(2, db.source(ALL), &sound).await;
        pipeline(db.source(ALL), &[&sound]).run().await.unwrap();
        assert_eq!(recorded(&sound).join(" "), "10 20 30 40 50");

        db.execute("DELETE FROM t WHERE id = 30");
        let error = pipeline(db.source(ALL), &[&behind, &ahead]).run().await.unwrap_err();
        assert!(error.cause().contains("no longer gives the rows"), "{error}");
        assert_eq!(recorded(&ahead).len(), 4);
    }
}

#[tokio::test]
async fn starting_again_empties_the_table_first_and_another_query_does_not_resume() {
    let (db, copy) = (Db::sqlite("CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2)"), Db::sqlite(""));
    let job = |query| pipeline(db.source(query), &[]).to(SqliteTarget::new(copy.path()));
    assert_eq!(job(ALL).run().await.unwrap(), Outcome::Finished);
    assert_eq!(job(ALL).run().await.unwrap(), Outcome::AlreadyFinished);
    let other = "SELECT id FROM t WHERE id > 1";
    assert!(job(other).run().await.unwrap_err().cause().contains("another source"));
    job(other).again().run().await.unwrap();
    assert_eq!(copy.texts("SELECT id || '' FROM job"), ["2"]);
}

#[tokio::test]
async fn a_key_that_is_null_or_repeated_stops_every_run() {
    for (values, cause) in [("(1), (2), (2), (3)", "same key"), ("(1), (2), (3), (NULL)", "is NULL")] {
        for db in Db::both(&format!("CREATE TABLE t (id integer); INSERT INTO t VALUES {values}")) {
            let target = Recorder::default();
            for _ in 0..2 {
                let error = pipeline(db.source(ALL).key(["id"]), &[&target]).run().await.unwrap_err();
                assert!(error.cause().contains(cause), "{error}");
            }
        }
    }
}

#[tokio::test]
async fn keys_that_only_the_database_takes_for_equal_are_not_passed_over() {
    let db = Db::sqlite("CREATE TABLE t (id text COLLATE NOCASE); INSERT INTO t VALUES ('a'), ('b'), ('B')");
    let target = Recorder::default();
    killed_after(2, db.source(ALL).key(["id"]), &target).await;
    assert!(pipeline(db.source(ALL).key(["id"]), &[&target]).run().await.unwrap_err().cause().contains("same key"));
}

#[tokio::test]
async fn postgres_values_reach_postgres_and_sqlite_exactly() {
    let db = Db::postgres(
        r"CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t AS SELECT 9223372036854775807 AS id, 'ok'::mood AS mood,
            12345678901234567890.10::numeric(30, 2) AS amount, '\x00ff'::bytea AS raw, 'NaN'::float8 AS nan, true AS flag,
            '2024-05-01 12:00+02'::timestamptz AS at, ARRAY['a b', NULL] AS tags, 1234.5::money AS price, NULL::int AS nil",
    );
    assert_eq!(types(db.source(ALL)).await[..4], [Type::Int64, Type::Text, Type::Decimal(Some((30, 2))), Type::Bytes]);
    let (replica, file, back) = (Db::postgres(""), Db::sqlite(""), Recorder::default());
    let job = pipeline(db.source(ALL).table("t").key(["id"]), &[]).to(PgTarget::new(replica.url()));
    job.to(SqliteTarget::new(file.path())).run().await.unwrap();
    assert_eq!(replica.texts("SELECT t::text FROM t"), db.texts("SELECT t::text FROM t"));
    pipeline(file.source(ALL), &[&back]).run().await.unwrap();
    let row = r#"9223372036854775807 ok 12345678901234567890.10 \x00ff NaN t 2024-05-01 10:00:00+00 {"a b",NULL} 1234.50 NULL"#;
    assert_eq!(recorded(&back), [row]);
}

#[tokio::test]
async fn sqlite_values_keep_their_meaning_or_are_rejected() {
    let db = Db::sqlite(
        "CREATE TABLE t (n INT, r REAL, d DECIMAL(5, 2), at DATETIME, loose);
        INSERT INTO t VALUES (1, 1e20, 1.005, 17, '007'), (2, 0.1, 3, 'noon', 1.0)",
    );
    let query = "SELECT *, n + 1, n * r FROM t";
    let expected =
        [Type::Int64, Type::Float64, Type::Decimal(None), Type::Text, Type::Text, Type::Int64, Type::Float64];
    assert_eq!(types(db.source(query)).await, expected);
    let target = Recorder::default();
    pipeline(db.source(query), &[&target]).run().await.unwrap();
    assert_eq!(recorded(&target), ["1 1e+20 1.005 17 007 2 1e+20", "2 0.1 3 noon 1.0 3 0.2"]);

    for (column, value) in
        [("n", "1.5"), ("n", "'many'"), ("d", "'free'"), ("at", "x'00'"), ("at", "CAST(x'ff' AS TEXT)")]
    {
        db.execute(&format!("DELETE FROM t; INSERT INTO t ({column}) VALUES ({value})"));
        let error = pipeline(db.source(ALL), &[&Recorder::default()]).run().await.unwrap_err();
        assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some(column)), "{error}");
    }
}

#[tokio::test]
async fn check_describes_without_running_and_nothing_can_write() {
    for db in numbers(1) {
        let check = async |source| pipeline(source, &[&Recorder::default()]).check().await;
        let endless = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n FROM s) SELECT count(*) AS n FROM s";
        assert!(check(db.source(endless).key(["n"])).await.is_empty());
        for (source, cause) in [
            (db.source("DELETE FROM t RETURNING id"), "more than read"),
            (db.source("SELECT 1; DELETE FROM t"), "more than one"),
            (db.source(r#"SELECT "idd" FROM t"#), "idd"),
            (db.source("SELECT id, id FROM t"), "two columns"),
            (db.source("SELECT id FROM t WHERE id = $1"), "nothing fills"),
            (db.source(ALL).key(["code"]), "does not select"),
            (db.source(ALL).interval(Duration::from_secs(1)), "need a `cursor`"),
        ] {
            let problems = check(source).await;
            assert!(problems[0].cause().contains(cause), "{problems:?}");
        }
    }
    let db = Db::postgres("CREATE SEQUENCE s");
    let error = pipeline(db.source("SELECT nextval('s')"), &[&Recorder::default()]).run().await.unwrap_err();
    assert!(error.cause().contains("read-only"), "{error}");
}

#[tokio::test]
async fn a_missing_file_is_an_error_and_stays_missing() {
    let db = Db::Sqlite(tempfile::tempdir().unwrap());
    let error = pipeline(db.source(ALL), &[&Recorder::default()]).run().await.unwrap_err();
    assert!(error.cause().contains("no SQLite file") && !db.path().exists(), "{error}");
}

#[tokio::test]
async fn one_file_can_be_source_and_target() {
    let db = Db::sqlite(&format!("CREATE TABLE t (id int, body text); {}", fill(2000, "n, hex(zeroblob(500))")));
    let job = Pipeline::new("copy", db.source(ALL)).limits(|limits| limits.queue_bytes = 1);
    job.to(SqliteTarget::new(db.path())).run().await.unwrap();
    assert_eq!(db.texts("SELECT count(DISTINCT id) || ' ' || count(*) FROM copy"), ["2000 2000"]);
}
