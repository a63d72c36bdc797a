//! What the tests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mightyetl_core::proof::Verification;
use mightyetl_core::{Handle, Pipeline};
use mightyetl_pg::{Connection, Mode, PgSource, PgTarget, Settings, Tables};
use mightyetl_test_servers::{Database, Postgres};
use tokio::task::JoinHandle;

/// A source and its replica.
pub struct Pair {
    pub source: Database,
    pub target: Database,
    pub mode: Mode,
    pub tables: Vec<Tables>,
}

impl Pair {
    pub fn new(schema: &str) -> Self {
        Self::on(Postgres::shared().database(), Postgres::shared().database(), schema)
    }

    pub fn on(source: Database, target: Database, schema: &str) -> Self {
        source.execute(schema);
        Self { source, target, mode: Mode::CopyAndFollow, tables: Vec::new() }
    }

    pub fn reader(&self) -> Pipeline {
        let source = PgSource::new(self.source.url()).mode(self.mode).tables(self.tables.clone());
        Pipeline::new(self.source.name(), source).limits(|limits| limits.max_backoff = Duration::from_millis(500))
    }

    pub fn pipeline(&self) -> Pipeline {
        self.reader().to(PgTarget::new(self.target.url()))
    }

    /// Runs until caught up.
    pub async fn run(&self) {
        within(self.pipeline().until_caught_up().run()).await.unwrap();
    }

    /// Starts it, and waits until it has caught up.
    pub async fn start(&self) -> Handle {
        let handle = self.pipeline().spawn();
        within(handle.caught_up()).await.unwrap();
        handle
    }

    pub async fn verify(&self) -> Verification {
        within(self.pipeline().verify()).await.unwrap()
    }

    pub async fn repair(&self) -> Verification {
        within(self.pipeline().repair()).await.unwrap()
    }

    /// Stops a pipeline that has met no error, lets the replica catch up, and compares without `verify`.
    pub async fn assert_ends_equal(&self, running: Handle, tables: &[&str]) {
        assert_eq!(running.status().last_error, None);
        within(running.stop()).await.unwrap();
        self.run().await;
        for table in tables {
            let rows =
                |db: &Database| db.query(&format!("SELECT * FROM {table} whole ORDER BY whole::text COLLATE \"C\""));
            assert!(rows(&self.source) == rows(&self.target), "{table} differs");
        }
    }
}

/// Each difference as `table kind key`, and each problem as `table: cause`.
pub fn findings(verification: &Verification) -> Vec<String> {
    let mut findings = Vec::new();
    for table in &verification.tables {
        findings.extend(table.differences.iter().map(|found| {
            let times = if found.rows > 1 { format!(" x{}", found.rows) } else { String::new() };
            let repaired = if found.repaired { " repaired" } else { "" };
            let repaired = if found.rejected.is_some() { " rejected" } else { repaired };
            format!("{} {} {}{times}{repaired}", table.table.name, found.kind, found.key.join("|"))
        }));
        findings.extend(table.problem.iter().map(|problem| format!("{}: {}", table.table.name, problem.cause())));
    }
    findings
}

pub const NONE: [&str; 0] = [];

pub async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(150), work).await.expect("it hangs")
}

/// A session in which a transaction can stay open.
pub async fn session(db: &Database, sql: &str) -> Connection {
    let session = Settings::parse(&db.url()).unwrap().connect().await.unwrap();
    session.batch_execute(sql).await.unwrap();
    session
}

/// Runs statements in turn, again and again, each by itself. `$n` is a seeded number below 10,000.
pub struct Writer(Arc<AtomicBool>, JoinHandle<()>);

impl Writer {
    pub async fn start(db: &Database, statements: &'static [&'static str]) -> Self {
        let (session, stop) = (session(db, "").await, Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let mut rng = fastrand::Rng::with_seed(7);
            while !stopped.load(Relaxed) {
                for statement in statements {
                    session.batch_execute(&statement.replace("$n", &rng.u32(..10_000).to_string())).await.unwrap();
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        });
        Self(stop, task)
    }

    pub async fn stop(self) {
        self.0.store(true, Relaxed);
        self.1.await.unwrap();
    }
}

pub const BUSY_TABLES: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance int NOT NULL, note text);
    INSERT INTO accounts SELECT g, 0, md5(g::text) FROM generate_series(0, 19999) g;
    CREATE TABLE flags (id int PRIMARY KEY, up bool); INSERT INTO flags VALUES (1, true), (2, false);
    CREATE TABLE queue (id int PRIMARY KEY);
    CREATE TABLE events (kind int, note text); ALTER TABLE events REPLICA IDENTITY FULL;
    INSERT INTO events SELECT g % 50, 'old' FROM generate_series(1, 500) g;";

/// Hot rows, values that change back, and keys that come and go. Accounts from 10,000 to 19,999 are left alone.
pub const BUSY_WRITES: &[&str] = &[
    "UPDATE accounts SET balance = balance + 1 WHERE id IN (0, $n)",
    "INSERT INTO queue VALUES ($n % 5) ON CONFLICT DO NOTHING",
    "UPDATE flags SET up = NOT up",
    "INSERT INTO accounts VALUES (20000 + $n, 1) ON CONFLICT DO NOTHING",
    "DELETE FROM queue WHERE id = $n % 5",
    "INSERT INTO events VALUES ($n % 5, 'new')",
    "DELETE FROM events WHERE kind = $n % 5 AND note = 'new'",
    "DELETE FROM accounts WHERE id = 20000 + $n",
];
