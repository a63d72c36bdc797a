//! Random writes, and a pipeline that is killed at random places.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use mightyetl_connectors::mysql::Mode;
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Batch, Checkpoint, Context, Durable, Holds, Op, Pipeline, Result, Target, async_trait};
use tokio::sync::Notify;

use super::{DEADLINE, Job, numbers};
use crate::support::on_both;

const SEED: u64 = 7;
/// After the first copy has handed over.
const KILLS: usize = 12;

/// Hangs at one of its calls, and says that the process is to die there.
struct Doomed {
    recorder: Recorder,
    calls_left: Arc<AtomicUsize>,
    dies: Arc<Notify>,
}

impl Doomed {
    async fn call(&self) {
        if self.calls_left.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.dies.notify_one();
            std::future::pending().await
        }
    }
}

#[async_trait]
impl Target for Doomed {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.recorder.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        self.call().await;
        self.recorder.write(batch).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint) -> Result<Durable> {
        let durable = self.recorder.commit(checkpoint).await?;
        self.call().await;
        Ok(durable)
    }

    fn splits_transactions(&self) -> bool {
        self.recorder.splits_transactions()
    }
}

fn statement(random: &mut fastrand::Rng) -> String {
    let (id, other, v) = (random.u32(..400), random.u32(..400), random.u32(..1000));
    match random.u8(..7) {
        0 => format!("REPLACE INTO keyed VALUES ({id}, {v})"),
        1 => format!("UPDATE keyed SET v = {v} WHERE id BETWEEN {id} AND {id} + 5"),
        2 => format!("UPDATE IGNORE keyed SET id = {other} WHERE id = {id}"),
        3 => format!("DELETE FROM keyed WHERE id = {id}"),
        4 => format!("INSERT INTO bag VALUES ({})", v % 20),
        5 => format!("DELETE FROM bag WHERE v = {} LIMIT 1", v % 20),
        _ => format!("INSERT INTO late VALUES ('k{id}', {v}) ON DUPLICATE KEY UPDATE v = v + 1"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_targets_end_equal_after_kills_in_copy_handover_and_stream() {
    on_both(async |db| {
        db.execute(&format!(
            "CREATE TABLE keyed (id INT PRIMARY KEY, v INT); CREATE TABLE bag (v INT);
            CREATE TABLE late (k VARCHAR(9) PRIMARY KEY, v INT); INSERT INTO keyed SELECT n, 0 FROM {0};
            INSERT INTO bag SELECT n % 20 FROM {0} LIMIT 40; INSERT INTO late SELECT CONCAT('k', n), 0 FROM {0}",
            numbers(300)
        ));
        let (writer, done) = (db.session(), Arc::new(AtomicBool::new(false)));
        let writing = std::thread::spawn({
            let (done, mut random) = (done.clone(), fastrand::Rng::with_seed(SEED));
            move || {
                while !done.load(Ordering::Relaxed) {
                    let statements: Vec<_> = (0..random.usize(1..12)).map(|_| statement(&mut random)).collect();
                    let done = writer.try_execute(&format!("BEGIN; {}; DO SLEEP(0.002); COMMIT", statements.join(";")));
                    // Another test's long query can leave a snapshot only the lock that may deadlock with a writer.
                    assert!(done.as_ref().err().is_none_or(|error| error.contains("1213")), "{done:?}");
                }
            }
        });

        let mut jobs = [Job::new(&db, Mode::CopyAndFollow), Job::new(&db, Mode::CopyAndFollow)];
        jobs[1].recorder = Recorder::default().splitting();
        let pipeline = |with_late: bool, calls: usize, dies: &Arc<Notify>| {
            let source = jobs[0].source().exclude((!with_late).then_some("late")).copy_jobs(2);
            let calls_left = Arc::new(AtomicUsize::new(calls));
            let doomed = |job: &Job| Doomed {
                recorder: job.recorder.clone(),
                calls_left: calls_left.clone(),
                dies: dies.clone(),
            };
            let pipeline = Pipeline::new("job", source).to(doomed(&jobs[0])).to(doomed(&jobs[1]));
            pipeline.limits(|limits| (limits.batch_rows, limits.commit_interval) = (8, Duration::ZERO))
        };
        let (mut random, mut with_late, mut kills_since) = (fastrand::Rng::with_seed(SEED), false, 0);
        while kills_since < KILLS {
            let dies = Arc::new(Notify::new());
            tokio::select! {
                ended = pipeline(with_late, random.usize(1..120), &dies).run() => panic!("it ended: {ended:?}"),
                () = dies.notified() => {}
                () = tokio::time::sleep(DEADLINE) => panic!("it hangs"),
            }
            with_late |= jobs[0].count(Op::Update) > 0;
            kills_since += usize::from(with_late);
        }
        done.store(true, Ordering::Relaxed);
        writing.join().unwrap();
        super::finish(pipeline(true, usize::MAX, &Arc::default())).await.unwrap();
        for job in &jobs {
            ["keyed", "bag", "late"].iter().for_each(|table| job.assert_has(table));
        }
    })
    .await;
}
