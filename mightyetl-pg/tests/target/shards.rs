//! Shards that write side by side.

use std::sync::Arc;

use mightyetl_core::testkit::{ShardedLog, check_twins};
use mightyetl_core::{Batch, Cell, Column, DeadLetters, Op, Pipeline, Table, TableName, Type};
use mightyetl_pg::{ExistingRows, PgLetters, PgTarget};
use mightyetl_test_servers::Database;

use crate::support::{assert_says, database, rows, run};

/// Appends to a shard a row of `t (id, a)`, whose id is also its offset.
fn append(log: &ShardedLog, shard: u32, op: Op, id: u64, (ty, a): (Type, Option<&str>)) {
    let columns = [Column::new("id", Type::Int32), Column::new("a", ty)];
    let table = Arc::new(Table::new(TableName::new("", "t"), columns).with_key([0]));
    let mut batch = Batch::new(format!("lane {shard}"));
    batch.push(op, &table, id, [Cell::Value(&id.to_string()), a.map_or(Cell::Null, Cell::Value)]).unwrap();
    log.append(shard, batch);
}

fn pipeline(log: &ShardedLog, db: &Database, existing_rows: ExistingRows) -> Pipeline {
    Pipeline::new("shards", log.member(0..2)).to(PgTarget::new(db.url()).existing_rows(existing_rows))
}

#[tokio::test(flavor = "multi_thread")]
async fn twins_keep_one_table_between_them() {
    let db = database("");
    check_twins(|| PgTarget::new(db.url()), async || db.query("SELECT id, amount, late, note FROM twins")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rows_of_another_shard_are_not_taken_for_a_users() {
    let theirs = "INSERT INTO t VALUES (9, 'theirs')";
    for (before, existing_rows) in [("", ExistingRows::Refuse), (theirs, ExistingRows::Replace)] {
        let (db, log) =
            (database(&format!("CREATE TABLE t (id int PRIMARY KEY, a text); {before}")), ShardedLog::new(2));
        for (shard, op) in [(0, Op::Insert), (1, Op::Read)] {
            append(&log, shard, op, u64::from(shard) + 1, (Type::Text, Some("ours")));
            run(pipeline(&log, &db, existing_rows)).await.unwrap();
        }
        assert_eq!(rows(&db, "TABLE t"), ["1,ours", "2,ours"]);
    }
    let (db, log) = (database(&format!("CREATE TABLE t (id int PRIMARY KEY, a text); {theirs}")), ShardedLog::new(2));
    append(&log, 1, Op::Read, 1, (Type::Text, None));
    assert_says(&run(pipeline(&log, &db, ExistingRows::Refuse)).await.unwrap_err(), "already has rows", "empty it");
}

#[tokio::test(flavor = "multi_thread")]
async fn text_in_a_column_that_another_shard_took_for_numbers_stays_as_it_is() {
    let (db, log) = (database(""), ShardedLog::new(2));
    let running = pipeline(&log, &db, ExistingRows::Refuse).spawn();
    let steps = [
        (0, Type::Int64, Some("5"), "bigint"),
        (1, Type::Text, None, "bigint"),
        (1, Type::Text, Some("007"), "text"),
        (0, Type::Int64, Some("6"), "text"),
    ];
    for (id, (shard, ty, value, has)) in (1..).zip(steps) {
        append(&log, shard, Op::Insert, id, (ty, value));
        run(Pipeline::new("shards", log.member([])).to(PgTarget::new(db.url()))).await.unwrap();
        assert_eq!(rows(&db, "SELECT DISTINCT pg_typeof(a) FROM t"), [has]);
    }
    running.stop().await.unwrap();
    assert_eq!(rows(&db, "TABLE t"), ["1,5", "2,null", "3,007", "4,6"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_keep_their_dead_letters_in_one_table() {
    let (db, log) =
        (database("CREATE TABLE t (id int PRIMARY KEY, a text CONSTRAINT c CHECK (a = ''))"), ShardedLog::new(2));
    (0..2).for_each(|shard| append(&log, shard, Op::Insert, u64::from(shard) + 1, (Type::Text, Some("x"))));
    let lettered =
        || pipeline(&log, &db, ExistingRows::Refuse).dead_letters(DeadLetters::new(PgLetters::new(db.url())));
    assert_eq!(run(lettered()).await.unwrap().dead_letters, 2);
    assert_eq!(rows(&db, "SELECT pipeline FROM mightyetl.dead_letters"), ["shards#0", "shards#1"]);
    db.execute("ALTER TABLE t DROP CONSTRAINT c");
    assert_eq!(lettered().retry().await.unwrap().delivered, 2);
    assert_eq!(rows(&db, "TABLE t"), ["1,x", "2,x"]);
}
