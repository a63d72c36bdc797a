//! Queries that are read again for what is new.

use mightyetl_connectors::sql::Lookback;
use mightyetl_connectors::sqlite::SqliteTarget;
use mightyetl_core::Outcome;
use mightyetl_pg::PgTarget;

use super::*;

const TABLE: &str = "CREATE TABLE t (id integer, at integer)";
const ALL: &str = "SELECT * FROM t";

/// Changes the source, runs, and returns the rows that came of it, sorted.
async fn news(db: &Db, sql: &str, source: SqlSource, target: &Recorder) -> Vec<String> {
    db.execute(sql);
    let before = recorded(target).len();
    assert_eq!(Pipeline::new("job", source).to(target.clone()).run().await.unwrap(), Outcome::CaughtUp);
    let mut news = recorded(target).split_off(before);
    news.sort();
    news
}

#[tokio::test]
async fn each_run_reads_what_is_new_even_at_an_equal_cursor() {
    for db in Db::both(TABLE) {
        let target = Recorder::default();
        let news = async |sql| news(&db, sql, db.source(ALL).cursor("at"), &target).await;
        assert_eq!(news("").await, [""; 0]);
        assert_eq!(news("INSERT INTO t VALUES (5, 9), (6, 10), (7, 10)").await, ["5 9", "6 10", "7 10"]);
        assert_eq!(news("").await, [""; 0]);
        assert_eq!(news("INSERT INTO t VALUES (1, 10), (7, 10), (2, 11)").await, ["1 10", "2 11", "7 10"]);
        assert_eq!(news("").await, [""; 0]);
    }
}

#[tokio::test]
async fn keyed_rows_are_upserted() {
    let db = Db::postgres(&format!("{TABLE}; INSERT INTO t VALUES (1, 1), (2, 1)"));
    let copies = Db::both("");
    for change in ["", "UPDATE t SET at = 2 WHERE id = 1; INSERT INTO t VALUES (3, 1)"] {
        db.execute(change);
        let job = pipeline(db.source(ALL).key(["id"]).cursor("at"), &[]).to(SqliteTarget::new(copies[0].path()));
        job.to(PgTarget::new(copies[1].url())).run().await.unwrap();
    }
    for copy in copies {
        assert_eq!(copy.texts("SELECT id || ' ' || at FROM job ORDER BY id"), ["1 2", "2 1", "3 1"]);
    }
}

#[tokio::test]
async fn a_lookback_finds_rows_that_commit_late_and_repeats_none() {
    let minutes = Lookback::Time(Duration::from_mins(10));
    for (ty, before, lookback) in [("integer", "", Lookback::Amount(10)), ("timestamp", "2024-05-01 10:", minutes)] {
        for db in Db::both(&format!("CREATE TABLE t (id integer, at {ty})")) {
            let target = Recorder::default();
            let news = async |rows: &[u8]| {
                let rows: Vec<_> = rows.iter().map(|n| format!("({n}, '{before}{n}')")).collect();
                let sql = format!("INSERT INTO t VALUES {}", rows.join(", "));
                let news = news(&db, &sql, db.source(ALL).cursor("at").lookback(lookback), &target).await;
                news.iter().map(|row| &row[..2]).collect::<Vec<_>>().join(" ")
            };
            assert_eq!(news(&[10, 20, 30, 35]).await, "10 20 30 35");
            assert_eq!(news(&[15, 25, 31, 36]).await, "25 31 36");
        }
    }
}

#[tokio::test]
async fn more_equal_cursors_than_a_position_lists() {
    let db = Db::sqlite(TABLE);
    let (keyed, keyless) = (Recorder::default(), Recorder::default());
    let source = || db.source(ALL).cursor("at");
    for (sql, count) in [(&*fill(2500, "n, 1"), 2500), ("", 0), ("INSERT INTO t VALUES (9000, 1)", 1)] {
        assert_eq!(news(&db, sql, source().key(["id"]), &keyed).await.len(), count);
        assert_eq!(news(&db, "", source(), &keyless).await.len(), count);
    }
    assert!(keyed.checkpoint().encode().len() < 500);
    let again = news(&db, "UPDATE t SET id = 0 WHERE id = 7", source().key(["id"]), &keyed).await;
    assert_eq!((again.len(), again[0].as_str()), (2501, "0 1"));
    let error = pipeline(source(), &[&keyless]).run().await.unwrap_err();
    assert!(error.remedy().unwrap().contains("set `key`"), "{error}");
    assert_eq!(news(&db, "", source().key(["id"]), &keyless).await.len(), 2501);
}

#[tokio::test]
async fn targets_at_different_places_miss_nothing() {
    for change in ["", "DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (9, 1)"] {
        let db = Db::sqlite(&format!("{TABLE}; {}", fill(6, "n, n / 3")));
        let (source, [behind, ahead]) = (|| db.source(ALL).key(["id"]).cursor("at"), <[Recorder; 2]>::default());
        killed_after(2, source(), &behind).await;
        killed_after(4, source(), &ahead).await;
        db.execute(change);
        pipeline(source(), &[&behind, &ahead]).run().await.unwrap();
        let ids = |target| recorded(target).iter().map(|row| &row[..1]).collect::<String>();
        let expected = if change.is_empty() { ["123456", "123456"] } else { ["124596", "12344596"] };
        assert_eq!([ids(&behind), ids(&ahead)], expected);
    }
}

#[tokio::test]
async fn a_null_cursor_stops_a_later_run_too() {
    for db in Db::both(TABLE) {
        let target = Recorder::default();
        news(&db, "INSERT INTO t VALUES (1, 1)", db.source(ALL).cursor("at"), &target).await;
        db.execute("INSERT INTO t VALUES (2, NULL)");
        let error = pipeline(db.source(ALL).cursor("at"), &[&target]).run().await.unwrap_err();
        assert!(error.cause().contains("cursor of a row is NULL"), "{error}");
        assert_eq!(news(&db, "UPDATE t SET at = 2 WHERE id = 2", db.source(ALL).cursor("at"), &target).await, ["2 2"]);
    }
}

#[tokio::test]
async fn a_sqlite_cursor_is_compared_as_what_it_is() {
    let (db, target) = (Db::sqlite("CREATE TABLE t (at)"), Recorder::default());
    for (value, text) in [("9", "9"), ("10.5", "10.5"), ("11", "11"), ("'1'", "1"), ("'2'", "2")] {
        let sql = format!("INSERT INTO t VALUES ({value})");
        assert_eq!(news(&db, &sql, db.source(ALL).cursor("at"), &target).await, [text]);
    }
}

#[tokio::test]
async fn with_an_interval_it_keeps_reading() {
    let (db, target) = (Db::postgres(&format!("{TABLE}; INSERT INTO t VALUES (1, 1)")), Recorder::default());
    let handle = pipeline(db.source(ALL).cursor("at").interval(Duration::from_millis(5)), &[&target]).spawn();
    handle.caught_up().await.unwrap();
    db.execute("INSERT INTO t VALUES (2, 1)");
    let arrival = async {
        while recorded(&target).len() < 2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(2), arrival).await.unwrap();
    handle.stop().await.unwrap();
    assert_eq!(recorded(&target), ["1 1", "2 1"]);
}
