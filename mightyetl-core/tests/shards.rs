//! Instances that divide a source into shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use mightyetl_core::testkit::{Member, Recorder, ShardedLog};
use mightyetl_core::{
    Batch, Column, DeadLetters, Error, Op, Outcome, Phase, Pipeline, Table, TableName, Type, filter, for_each,
};

/// Appends rows to each shard, with ids that tell the shard, from the offset after `from`.
fn fill(log: &ShardedLog, shards: u32, from: u64, rows: u64) {
    let table = Arc::new(Table::new(TableName::new("", "t"), [Column::new("id", Type::Int64)]).with_key([0]));
    for shard in 0..shards {
        let mut batch = Batch::new(format!("lane {shard}"));
        for offset in from + 1..=from + rows {
            batch.push(Op::Insert, &table, offset, [(u64::from(shard) * 1000 + offset).to_string().as_str()]).unwrap();
        }
        log.append(shard, batch);
    }
}

fn filled(shards: u32, rows: u64) -> ShardedLog {
    let log = ShardedLog::new(shards);
    fill(&log, shards, 0, rows);
    log
}

fn pipeline(member: Member, target: &Recorder) -> Pipeline {
    Pipeline::new("test", member).to(target.clone())
}

/// Each shard's rows come once and in order, this many times over.
#[track_caller]
fn assert_has(target: &Recorder, shards: u64, rows: u64, times: usize) {
    let mut ids: Vec<u64> = target.changes().iter().map(|it| it.after[0].as_ref().unwrap().parse().unwrap()).collect();
    ids.sort_by_key(|id| id / 1000);
    let of_shard = |shard| (1..=rows).map(|offset| shard * 1000 + offset).collect::<Vec<_>>().repeat(times);
    assert_eq!(ids, (0..shards).flat_map(of_shard).collect::<Vec<_>>());
}

/// The clock is paused, so this waits until nothing more happens.
async fn settle() {
    tokio::time::sleep(Duration::from_secs(60)).await;
}

#[tokio::test(start_paused = true)]
async fn shards_move_between_instances_and_each_row_lands_once() {
    let (log, target) = (filled(4, 10), Recorder::default().with_twins());
    let (a, b) = (log.member(0..4), log.member([]));
    let (first, second) = (pipeline(a.clone(), &target).spawn(), pipeline(b.clone(), &target).spawn());
    second.caught_up().await.unwrap();
    assert_eq!((first.status().phase, second.status().phase), (Phase::Streaming, Phase::Standby));

    // The first has not heard that it has lost two shards.
    b.assign([2, 3]);
    for round in 1..4 {
        fill(&log, 4, round * 10, 10);
        settle().await;
    }
    a.assign([0, 1]);
    fill(&log, 4, 40, 10);
    settle().await;
    assert_eq!(second.stop().await.unwrap(), Outcome::Stopped);
    a.assign(0..4);
    fill(&log, 4, 50, 10);
    log.end();
    assert_eq!(first.wait().await.unwrap(), Outcome::Finished);
    assert_has(&target, 4, 60, 1);
}

#[tokio::test(start_paused = true)]
async fn a_run_ends_only_once_the_shards_of_others_are_done_too() {
    for (is_finite, outcome) in [(true, Outcome::Finished), (false, Outcome::CaughtUp)] {
        let (log, target) = (filled(3, 5), Recorder::default().with_twins());
        let start = |shards: &[u32]| {
            let pipeline = pipeline(log.member(shards.iter().copied()), &target);
            if is_finite { pipeline.spawn() } else { pipeline.until_caught_up().spawn() }
        };
        if is_finite {
            log.end();
        }
        let first = start(&[0, 1]);
        assert!(tokio::time::timeout(Duration::from_secs(60), first.wait()).await.is_err());
        assert!(!first.status().caught_up);
        assert_eq!(start(&[2]).wait().await.unwrap(), outcome);
        assert_eq!(first.wait().await.unwrap(), outcome);
        assert_eq!((first.status().rows_read, first.status().caught_up), (10, true));
        assert_eq!(first.status().rows_written["recorder"], 10);
        assert_has(&target, 3, 5, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn again_starts_every_shard_over_but_not_while_an_instance_runs() {
    let (log, target) = (filled(3, 5), Recorder::default().with_twins());
    log.end();
    assert_eq!(pipeline(log.member(0..3), &target).run().await.unwrap(), Outcome::Finished);
    assert_eq!(pipeline(log.member([1]), &target).run().await.unwrap(), Outcome::AlreadyFinished);
    let refused = pipeline(log.member(0..3).with_rival(), &target).again().run().await.unwrap_err();
    assert_eq!(refused.cause(), "the pipeline is running");

    // It gets to only one shard, and a later run without `again` does the rest.
    let partial = pipeline(log.member([0]), &target).again().spawn();
    settle().await;
    assert_eq!(partial.stop().await.unwrap(), Outcome::Stopped);
    assert_eq!(pipeline(log.member(0..3), &target).run().await.unwrap(), Outcome::Finished);
    assert_has(&target, 3, 5, 2);
}

#[tokio::test]
async fn another_division_never_starts_over_unasked() {
    let (state, target) = (tempfile::tempdir().unwrap(), Recorder::default().with_twins());
    let divided = |shards| pipeline(filled(shards, 5).member(0..shards), &target).state(state.path()).until_caught_up();
    let whole = || divided(2).to(for_each(|_| Ok(())));
    let refuses = async |pipeline: Pipeline, cause: &str| {
        let error = pipeline.run().await.unwrap_err();
        assert!(error.cause().ends_with(cause) && error.remedy().unwrap().contains("--again"), "{error}");
    };
    divided(2).run().await.unwrap();
    refuses(divided(3), "has run in 2 shards, and would now run in 3 shards").await;
    refuses(whole(), "has run in 2 shards, and would now run in one piece").await;
    assert_has(&target, 2, 5, 1);
    whole().again().run().await.unwrap();
    refuses(divided(2), "has run in one piece, and would now run in 2 shards").await;
    divided(2).again().run().await.unwrap();
    divided(2).run().await.unwrap();
    assert_has(&target, 2, 5, 3);
}

#[tokio::test(start_paused = true)]
async fn an_error_in_one_shard_ends_the_run_and_the_next_resumes_all() {
    let (log, target) = (filled(3, 5), Recorder::default().with_twins());
    let step = filter(|change| match change.after().unwrap().get::<u64>("id")? {
        1003 => Err(Error::fatal("no such luck")),
        _ => Ok(true),
    });
    let error = pipeline(log.member(0..3), &target).transform(step).run().await.unwrap_err();
    assert!(error.cause().contains("no such luck"), "{error}");
    pipeline(log.member(0..3), &target).until_caught_up().run().await.unwrap();
    assert_has(&target, 3, 5, 1);
}

#[tokio::test]
async fn each_shard_keeps_its_dead_letters_and_a_retry_takes_them_all() {
    let (state, log, target) = (tempfile::tempdir().unwrap(), filled(3, 5), Recorder::default().with_twins());
    let (is_mended, seen) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
    let make = |member: Member| {
        let (is_mended, seen) = (is_mended.clone(), seen.clone());
        let step = filter(move |change| {
            seen.fetch_add(1, Ordering::Relaxed);
            let is_bad = change.after().unwrap().get::<u64>("id")? % 1000 == 5 && !is_mended.load(Ordering::Relaxed);
            if is_bad { Err(Error::record("it is the fifth")) } else { Ok(true) }
        });
        pipeline(member, &target).transform(step).state(state.path()).dead_letters(DeadLetters::default())
    };
    let run = make(log.member(0..3)).until_caught_up().spawn();
    run.wait().await.unwrap();
    assert_eq!((run.status().rows_rejected, run.status().dead_letters), (3, 3));
    let letters = std::fs::read_to_string(state.path().join("test/dead-letters.shard-2.jsonl")).unwrap();
    assert!(letters.lines().count() == 1 && letters.contains("2005"));

    assert_eq!(make(log.member([]).with_rival()).retry().await.unwrap_err().cause(), "the pipeline is running");
    assert_eq!(make(log.member([])).retry().await.unwrap().left.len(), 3);
    is_mended.store(true, Ordering::Relaxed);
    assert_eq!(make(log.member([])).retry().await.unwrap().delivered, 3);
    assert_eq!(make(log.member([])).retry().await.unwrap().delivered, 0);
    assert_eq!(seen.load(Ordering::Relaxed), 15 + 3 + 3);
    assert_has(&target, 3, 5, 1);
}
