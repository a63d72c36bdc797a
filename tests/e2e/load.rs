//! Seeded writes that go on while a test does its harm.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use mightyetl_test_servers::{Database, Kafka};

use crate::consumer::events;

/// Commits one `transaction` after another while `harm` runs. Only a server that is down may refuse one.
pub fn under_load(db: &Database, seed: u64, transaction: fn(&mut Rng) -> String, harm: impl FnOnce(&mut Rng)) {
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut rng = Rng::with_seed(seed);
            while ended.recv_timeout(Duration::from_millis(30)) == Err(RecvTimeoutError::Timeout) {
                let script: String = (0..10).map(|_| format!("BEGIN; {}; COMMIT;", transaction(&mut rng))).collect();
                if let Err(error) = db.try_query(&script) {
                    assert!(!error.contains("ERROR:"), "{error}");
                }
            }
        });
        harm(&mut Rng::with_seed(!seed));
    });
}

/// Each change adds one to a row's `n`, so the table says how many changes there were, whichever commits a crash hid.
pub mod counters {
    use super::*;

    pub const TABLE: &str = "CREATE TABLE counters (id int PRIMARY KEY, n int NOT NULL)";

    /// Some are large enough to span several Kafka transactions.
    pub fn transaction(rng: &mut Rng) -> String {
        let (first, more) = (rng.u32(..300), if rng.u8(..25) == 0 { 200 } else { rng.u32(..3) });
        format!(
            "INSERT INTO counters SELECT id, 1 FROM generate_series({first}, {first} + {more}) id
             ON CONFLICT (id) DO UPDATE SET n = counters.n + 1"
        )
    }

    /// Asserts that the topic counts each row up from 1 to where it stands. Returns the number of changes.
    pub fn assert_each_change_once(db: &Database, kafka: &Kafka, prefix: &str) -> usize {
        let (events, mut seen) = (events(kafka, &format!("{prefix}.public.counters")), BTreeMap::new());
        for event in &events {
            let [id, n] = ["id", "n"].map(|column| event["after"][column].as_u64().unwrap());
            assert_eq!(n, seen.insert(id, n).unwrap_or(0) + 1, "a change of row {id} is lost, repeated or misplaced");
        }
        let seen: Vec<_> = seen.iter().map(|(id, n)| vec![Some(id.to_string()), Some(n.to_string())]).collect();
        assert_eq!(seen, db.query("SELECT id, n FROM counters ORDER BY id"));
        events.len()
    }
}
