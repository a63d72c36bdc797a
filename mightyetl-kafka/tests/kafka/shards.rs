//! Shards that write side by side.

use mightyetl_core::testkit::ShardedLog;
use mightyetl_core::{Batch, Op, Outcome, Pipeline};
use mightyetl_test_servers::unique;

use crate::support::{ids, read, table, target, topics};

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_is_taken_over_lands_once_and_drop_removes_every_checkpoint() {
    let (name, log, table) = (unique("shards"), ShardedLog::new(2), table("s", "t"));
    let append = |round: u64| {
        for shard in 0..2 {
            let (mut batch, id) = (Batch::new(format!("lane {shard}")), round * 2 + u64::from(shard));
            batch.push(Op::Insert, &table, round + 1, [id.to_string().as_str(), "x"]).unwrap();
            log.append(shard, batch);
        }
    };
    let pipeline = |member| Pipeline::new(&name, member).to(target());
    append(0);
    let member = log.member(0..2);
    let first = pipeline(member.clone()).spawn();
    first.caught_up().await.unwrap();
    let second = pipeline(log.member([1])).spawn();
    second.caught_up().await.unwrap();
    (1..5).for_each(append);
    member.assign([0]);
    log.end();
    for instance in [first, second] {
        assert_eq!(instance.wait().await.unwrap(), Outcome::Finished);
    }
    let mut ids = ids(&read(&format!("{name}.s.t")));
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..10));

    assert_eq!(pipeline(log.member([])).remove().await.unwrap().len(), 3);
    mightyetl_test_servers::eventually("they go", || topics(&format!("mightyetl-checkpoint.{name}")).is_empty());
}
