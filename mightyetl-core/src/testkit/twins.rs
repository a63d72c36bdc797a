//! Checks that the twins of a database target keep one table between them.

use std::sync::Arc;

use super::ShardedLog;
use crate::{Batch, Cell, Column, Op, Outcome, Pipeline, Table, TableName, Target, Type};

const SHARDS: u32 = 4;
const ROWS_IN_BATCH: u64 = 100;

/// Has shards fill the table `twins` while they move between two instances, which for a while both have them. Their
/// definitions differ in age: later ones have a wider `amount`, a `note`, and values in the column `late`.
///
/// `read` gives the table's `id`, `amount`, `late` and `note`, in any order.
pub async fn check_twins<T: Target>(make: impl Fn() -> T, read: impl AsyncFn() -> Vec<Vec<Option<String>>>) {
    let log = ShardedLog::new(SHARDS);
    let (mut expected, mut sent) = (Vec::new(), [0; SHARDS as usize]);
    let mut append = |shard: u32, is_new: bool| {
        let (table, mut batch) = (table(is_new), Batch::new(format!("lane {shard}")));
        for _ in 0..ROWS_IN_BATCH {
            sent[shard as usize] += 1;
            let offset = sent[shard as usize];
            let id = offset * u64::from(SHARDS) + u64::from(shard);
            let amount = if is_new { id << 32 } else { id };
            let row = [Some(id), Some(amount), is_new.then_some(7), is_new.then_some(8)];
            let row = row.map(|number| number.map(|number| number.to_string()));
            let cells = row.iter().take(table.columns.len()).map(|it| it.as_deref().map_or(Cell::Null, Cell::Value));
            // A shard that begins with a copy must not take the others' rows for a user's.
            let op = if shard.is_multiple_of(2) { Op::Insert } else { Op::Read };
            batch.push(op, &table, offset, cells).expect("the row suits its table");
            expected.push(row.to_vec());
        }
        log.append(shard, batch);
    };
    let pipeline = |member| Pipeline::new("twins", member).to(make());
    let catch_up = async |shards: &[u32]| {
        let outcome = pipeline(log.member(shards.iter().copied())).until_caught_up().run().await;
        assert_eq!(outcome.expect("an instance catches up"), Outcome::CaughtUp);
    };

    (0..SHARDS).for_each(|shard| append(shard, false));
    let first = log.member(0..SHARDS);
    let running = pipeline(first.clone()).spawn();
    running.caught_up().await.expect("shards make their table together");
    // Shards that stay on the old definition write on with what they knew of the table.
    append(1, true);
    catch_up(&[]).await;
    (0..SHARDS).for_each(|shard| append(shard, shard == 1));
    catch_up(&[]).await;
    assert_eq!(running.status().last_error, None, "shards got in each other's way");

    let second = pipeline(log.member([0, 1])).spawn();
    for round in 0..6 {
        (0..SHARDS).for_each(|shard| append(shard, shard == 1 || round > shard + 1));
        if round == 2 {
            second.caught_up().await.expect("an instance takes shards from one that does not know");
            first.assign([2, 3]);
        }
    }
    log.end();
    for instance in [running, second] {
        assert_eq!(instance.wait().await.expect("an instance finishes"), Outcome::Finished);
    }
    let mut rows = read().await;
    rows.sort();
    expected.sort();
    assert_eq!(rows.len(), expected.len(), "rows were lost or repeated");
    assert!(rows == expected, "rows were altered");

    pipeline(log.member([])).remove().await.expect("the checkpoints can be removed");
    let (target, context) = (make(), crate::Context::new("twins"));
    for context in (0..SHARDS).map(|index| context.for_shard(crate::Shard { index, count: SHARDS })) {
        assert_eq!(target.peek(&context).await.expect("it answers"), None, "a shard's checkpoint was left");
    }
}

fn table(is_new: bool) -> Arc<Table> {
    let mut amount = Column::new("amount", if is_new { Type::Int64 } else { Type::Int32 });
    amount.declared_type = if is_new { "bigint" } else { "integer" }.into();
    // As records without a schema have it: text until it has had a value.
    let late = Column::new("late", if is_new { Type::Int64 } else { Type::Text });
    let note = is_new.then(|| Column::new("note", Type::Text));
    let columns = [Column::new("id", Type::Int64), amount, late].into_iter().chain(note);
    Arc::new(Table::new(TableName::new("", "twins"), columns).with_key([0]))
}
