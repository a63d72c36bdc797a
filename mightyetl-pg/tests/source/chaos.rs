//! Random writes, crashes and link faults, with two targets that commit at different places.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use mightyetl_core::testkit::Recorder;
use mightyetl_pg::PgSource;
use mightyetl_test_servers::Proxy;
use tokio::time::sleep;

use crate::support::*;

const TABLES: [&str; 4] = ["keyed", "composite", "keyless", "late"];

fn random_write(rng: &mut Rng) -> String {
    let (id, other) = (rng.u32(..3000), rng.u32(..3000));
    let table = TABLES[rng.usize(..TABLES.len())];
    match rng.u8(..20) {
        0..6 => format!("INSERT INTO {table} VALUES ({id}, {other} % 3, 'new') ON CONFLICT DO NOTHING"),
        6..11 => format!(
            "UPDATE {table} SET n = 3 + {other} WHERE id = {id} AND n = (SELECT min(n) FROM {table} WHERE id = {id})"
        ),
        11..15 => format!("DELETE FROM {table} WHERE id = {id}"),
        15..18 => format!("UPDATE {table} SET id = {other} WHERE id = {id} AND length(body) < 99"),
        18 => format!("UPDATE {table} SET body = {LARGE} WHERE id = {id}"),
        _ => format!("UPDATE {table} SET body = 'v{other}' WHERE id BETWEEN {id} AND {id} + 150"),
    }
}

async fn converges(seed: u64) {
    let case = Case::new(
        "CREATE TABLE keyed (id int PRIMARY KEY, n int, body text); CREATE TABLE late (LIKE keyed INCLUDING ALL);
        CREATE TABLE composite (LIKE keyed, PRIMARY KEY (n, id)); CREATE TABLE keyless (LIKE keyed);
        ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyed SELECT g, 0, 'old' FROM generate_series(1, 2500) g;
        INSERT INTO composite TABLE keyed; INSERT INTO late TABLE keyed; INSERT INTO keyless SELECT id / 2, n, body FROM keyed LIMIT 400",
    );
    let (proxy, whole, done) = (Proxy::to(case.db.server().port()), Recorder::default(), AtomicBool::new(false));
    let passed = Arc::new(AtomicU64::new(0));
    let pass = async |changes: u64| {
        let goal = passed.load(Relaxed) + changes;
        while passed.load(Relaxed) < goal {
            sleep(Duration::from_millis(1)).await;
        }
    };
    let pipeline = |tables: usize| {
        let source = PgSource::new(case.db.url_at(proxy.port())).tables(&TABLES[..tables]);
        let passed = passed.clone();
        let slowly = mightyetl_core::filter(move |_| {
            if passed.fetch_add(1, Relaxed).is_multiple_of(10) {
                std::thread::sleep(Duration::from_millis(3));
            }
            Ok(true)
        });
        eager(case.pipeline(source).transform(slowly).to(whole.clone()), 20)
    };
    let write = async {
        let (mut rng, session) = (Rng::with_seed(seed), case.session("").await);
        while !done.load(Relaxed) {
            let statements: Vec<_> = (0..rng.usize(1..5)).map(|_| random_write(&mut rng)).collect();
            if let Err(error) = session.batch_execute(&statements.join(";")).await {
                assert_eq!(error.code().map(|code| code.code()), Some("23505"), "only a taken key may refuse a write");
            }
            sleep(Duration::from_millis(5)).await;
        }
    };
    let disturb = async {
        let mut rng = Rng::with_seed(!seed);
        for round in 0..24 {
            let faults = async {
                pass(rng.u64(1..800)).await;
                match round {
                    16 => case.pipeline(case.source()).copy_again("keyed").await.unwrap(),
                    6 => proxy.silence(),
                    _ if round % 4 == 1 => proxy.cut(),
                    _ => {}
                }
                pass(if round == 6 { 3000 } else { rng.u64(..600) }).await;
            };
            let mut running = tokio::spawn(pipeline(if round < 10 { 3 } else { 4 }).run());
            tokio::select! {
                ended = &mut running => panic!("seed {seed}, round {round}: {ended:?}"),
                () = within(faults) => running.abort(),
            }
            _ = running.await;
        }
        done.store(true, Relaxed);
    };
    tokio::join!(write, disturb);

    within(pipeline(4).until_caught_up().run()).await.unwrap();
    for table in TABLES {
        assert!(case.mirrors(table), "seed {seed}: {table} differs");
        assert!(
            replay(&whole.changes(), table) == rows(&case.db, &format!("TABLE {table}")),
            "seed {seed}: {table} differs"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn replaying_the_output_gives_the_tables_whatever_happens() {
    tokio::join!(converges(1), converges(2));
}
