//! Shards that write side by side.

use mightyetl_connectors::mysql::ExistingRows;
use mightyetl_core::testkit::{ShardedLog, check_twins};

use super::*;
use crate::support::on_both;

/// Has each shard in turn write a row of `t (id, a)`, in a run of its own.
async fn write_in_turn(db: &MySqlDatabase, existing_rows: ExistingRows, turns: &[(u32, Op, Type, &str)]) {
    let log = ShardedLog::new(2);
    for (id, (shard, op, ty, a)) in (1..).zip(turns) {
        let mut batch = Batch::new(format!("lane {shard}"));
        extend(&mut batch, &table_of([Column::new("a", ty.clone())]), id, &[(*op, format!("{id},{a}"))]);
        log.append(*shard, batch);
        let target = MySqlTarget::new(db.url()).existing_rows(existing_rows);
        run(Pipeline::new("shards", log.member(0..2)).to(target)).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn twins_keep_one_table_between_them() {
    on_both(async |db| {
        let read = async || db.query("SELECT id, amount, late, note FROM twins");
        check_twins(|| MySqlTarget::new(db.url()), read).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_is_replaced_once_before_any_shard_writes() {
    on_both(async |db| {
        db.execute("CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (9, 'theirs')");
        let turns = [(0, Op::Insert, Type::Text, "ours"), (1, Op::Read, Type::Text, "ours")];
        write_in_turn(&db, ExistingRows::Replace, &turns).await;
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,ours", "2,ours"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn text_in_a_column_that_another_shard_took_for_numbers_stays_as_it_is() {
    on_both(async |db| {
        let turns = [(0, Type::Int64, "5"), (1, Type::Text, "null"), (1, Type::Text, "007"), (0, Type::Int64, "6")];
        write_in_turn(&db, ExistingRows::Refuse, &turns.map(|(shard, ty, a)| (shard, Op::Insert, ty, a))).await;
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,5", "2,null", "3,007", "4,6"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn strings_gain_no_quotes_when_another_shard_mixes_types() {
    on_both(async |db| {
        let turns = [(0, Type::Text, "x"), (1, Type::Json, "\"y\""), (1, Type::Json, "5"), (0, Type::Text, "z")];
        write_in_turn(&db, ExistingRows::Refuse, &turns.map(|(shard, ty, a)| (shard, Op::Insert, ty, a))).await;
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,x", "2,y", "3,5", "4,z"]);
    })
    .await;
}
