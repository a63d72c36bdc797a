//! Replicas under real pgbench, through kills and crashes.
//!
//! Each of its transactions adds one amount to an account, a teller, a branch and the history. So the four sums differ
//! as soon as a change is lost or repeated, or half a transaction shows.

use std::env;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;
use mightyetl::replica::{Map, Totals};
use mightyetl::{PgSource, Pipeline, Replica};
use mightyetl_test_servers::{Database, Postgres, eventually};
use serde::Deserialize;

use crate::support::{Job, Running};

const TABLES: [&str; 4] = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history"];
const SUMS: &str = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
    (SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)";

fn pgbench(db: &Database, options: &str) -> Command {
    let mut command = Command::new(db.server().bin("pgbench"));
    command.args(options.split(' ')).arg(db.url()).stdin(Stdio::null());
    command
}

fn source() -> Database {
    let db = Postgres::shared().database();
    Running::start(&mut pgbench(&db, "--initialize --quiet")).wait().expect_code(0);
    db.execute("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    db
}

fn under_pgbench(db: &Database, seed: u64, harm: impl FnOnce(&mut Rng)) {
    let options = format!("--no-vacuum --client=2 --rate=200 --time=3600 --random-seed={seed}");
    let mut load = Running::start(&mut pgbench(db, &options));
    harm(&mut Rng::with_seed(seed));
    load.assert_alive();
    load.kill();
    let sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgbench'";
    eventually("pgbench's sessions to end", || db.query(sessions).is_empty());
}

#[test]
fn a_postgres_replica_balances_at_every_moment_and_ends_equal() {
    let (source, server) = (source(), Postgres::builder().start());
    let target = server.database();
    let job =
        Job::postgres(&source.url(), "", &format!("{{ type: postgres, config: {{ url: \"{}\" }} }}", target.url()))
            .with("limits: { batch_rows: 500, commit_interval: 50ms, max_backoff: 300ms, startup_patience: 2min }");
    let history = || target.try_query("SELECT count(*) FROM pgbench_history").ok();
    let await_more_history = |running: &mut Running| {
        let before = history();
        eventually("more history in the replica", || {
            running.assert_alive();
            history().is_some_and(|now| before.as_ref().is_none_or(|before| *before != now))
        });
    };

    under_pgbench(&source, 1, |rng| {
        for _ in 0..3 {
            let mut running = job.start("run");
            sleep(Duration::from_millis(rng.u64(200..900)));
            running.assert_alive();
            running.kill();
        }
        job.start_caught_up().kill();

        thread::scope(|scope| {
            let (harming, ended) = mpsc::channel::<()>();
            let target = &target;
            let reader = scope.spawn(move || {
                let mut seen = std::collections::BTreeSet::new();
                while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                    match target.try_query(SUMS) {
                        Ok(rows) => {
                            assert!(rows[0].iter().all(|sum| *sum == rows[0][0]), "the sums differ: {rows:?}");
                            seen.insert(rows);
                        }
                        Err(error) => assert!(!error.contains("ERROR:"), "{error}"),
                    }
                }
                seen.len()
            });
            for round in 0..9 {
                let mut running = job.start("run");
                if round % 3 > 0 {
                    await_more_history(&mut running);
                }
                sleep(Duration::from_millis(rng.u64(..500)));
                if round % 3 == 2 {
                    server.crash();
                    server.start_again();
                    await_more_history(&mut running);
                }
                running.assert_alive();
                running.kill();
            }
            drop(harming);
            assert!(reader.join().unwrap() > 5, "the reader saw too few states");
        });
    });

    job.run("run --until-caught-up").expect_code(0);
    for table in TABLES {
        let digest = format!("SELECT count(*), md5(string_agg(t::text, '' ORDER BY t::text)) FROM {table} t");
        assert_eq!(target.query(&digest), source.query(&digest), "{table}");
    }
}

/// A row of any of the four tables.
#[derive(Deserialize)]
struct Entry {
    aid: Option<i64>,
    tid: Option<i64>,
    bid: i64,
    #[serde(alias = "abalance", alias = "tbalance", alias = "bbalance")]
    delta: i64,
}

struct Books {
    maps: [Map<i64, Entry>; 4],
    totals: [Totals<()>; 4],
}

impl Books {
    fn open(url: &str, name: &str, file: &str) -> (Pipeline, Self) {
        let mut replica = Replica::saved(file);
        let key = |entry: &Entry| entry.aid.or(entry.tid).unwrap_or(entry.bid);
        let maps = TABLES.map(|table| replica.map(&format!("public.{table}"), key));
        let totals = maps.each_ref().map(|map| replica.totals(map, |entry| ((), entry.delta)));
        let pipeline = Pipeline::new(name, PgSource::new(url)).to(replica).limits(|limits| {
            // Some batches end inside a transaction.
            limits.batch_rows = 101;
            limits.commit_interval = Duration::from_millis(50);
        });
        (pipeline, Self { maps, totals })
    }

    /// Returns the number of transactions.
    fn assert_balanced(&self) -> u64 {
        let snapshot = self.maps[1].snapshot();
        let totals = self.totals.each_ref().map(|totals| snapshot.totals(totals).get(&()));
        let tellers: i64 = snapshot.iter().map(|(_, teller)| teller.delta).sum();
        assert!(totals.iter().all(|total| total.sum == tellers.into()), "the sums differ: {totals:?}, {tellers}");
        assert_eq!(totals[0].count, if snapshot.is_ready() { 100_000 } else { 0 });
        totals[3].count
    }
}

/// The process that gets killed is this test's own program, run with [`CHILD`] set.
#[tokio::test(flavor = "multi_thread")]
async fn a_saved_map_balances_at_every_moment_and_ends_equal() {
    const CHILD: &str = "MIGHTYETL_TEST_REPLICA";
    if let Ok(settings) = env::var(CHILD) {
        let [url, name, file]: [String; 3] = serde_json::from_str(&settings).unwrap();
        let (pipeline, books) = Books::open(&url, &name, &file);
        let running = pipeline.spawn();
        let read = async {
            books.maps[0].ready().await.ok()?;
            let (first, mut latest) = (books.assert_balanced(), 0);
            loop {
                let before = std::mem::replace(&mut latest, books.assert_balanced());
                assert!(latest >= before, "the map went back");
                if before <= first && latest > first {
                    eprintln!("the map has moved on");
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let _: Option<()> = read.await;
        panic!("the pipeline ended: {:?}", running.wait().await);
    }

    let (db, folder) = (source(), tempfile::tempdir().unwrap());
    let file = folder.path().join("books").to_str().unwrap().to_owned();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", "pgbench::a_saved_map_balances_at_every_moment_and_ends_equal"]);
    child.env(CHILD, serde_json::json!([db.url(), db.name(), file]).to_string());
    under_pgbench(&db, 2, |rng| {
        // The first kills fall in the copy.
        for streams in [false, false, false, true, true, false, true] {
            let mut running = Running::start(&mut child);
            if streams {
                running.await_log("the map has moved on");
            }
            sleep(Duration::from_millis(rng.u64(500..1500)));
            running.assert_alive();
            running.kill();
        }
    });

    let (pipeline, books) = Books::open(&db.url(), db.name(), &file);
    pipeline.until_caught_up().run().await.unwrap();
    assert!(books.assert_balanced() > 500);
    let columns = ["aid, abalance", "tid, tbalance", "bid, bbalance", "aid, delta"];
    for ((table, columns), map) in TABLES.iter().zip(columns).zip(&books.maps) {
        let snapshot = map.snapshot();
        let rows = snapshot.iter().flat_map(|(&key, _)| snapshot.get_all(&key).map(move |entry| [key, entry.delta]));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        let rows = rows.iter().map(|row| row.map(|number| Some(number.to_string())).to_vec());
        assert!(rows.eq(db.query(&format!("SELECT {columns} FROM {table} ORDER BY 1, 2"))), "{table} differs");
    }
}
