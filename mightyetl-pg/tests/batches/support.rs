//! What the tests share.

use std::fmt::Debug;
use std::time::Duration;

use mightyetl_core::admission::{Admission, Code, Refusal};
use mightyetl_pg::batches::{Database, Loader};
use mightyetl_pg::{Connection, Settings};
use mightyetl_test_servers::{self as servers, Postgres, Proxy};

pub const KEY: &str = "batch-2031-000042";
pub const ONE: &[u8] = br#"[{"id":"a"}]"#;
pub const JAVA: &str = include_str!("java.sql");
pub const SERIAL: &str =
    "CREATE TABLE processed_data (id BIGSERIAL PRIMARY KEY, data TEXT NOT NULL, created_at TIMESTAMP DEFAULT now());";

/// Where a transaction that writes rows is held up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Write,
    Commit,
}

/// A database with the Java service's tables, reached through a proxy.
pub struct Fixture {
    pub db: servers::Database,
    pub proxy: Proxy,
    pub database: Database,
    pub loader: Loader,
    /// A session that stays open, so that it can hold locks.
    pub direct: Connection,
}

impl Fixture {
    pub async fn new() -> Self {
        Self::with(SERIAL, |database| database).await
    }

    pub async fn with(sql: &str, configure: impl FnOnce(Database) -> Database) -> Self {
        let db = Postgres::shared().database();
        db.execute(&format!("{JAVA}{sql}"));
        let proxy = Proxy::to(db.server().port());
        let database = configure(pool(&db.url_at(proxy.port())));
        pool(&db.url()).migrate().await.unwrap();
        let direct = Settings::parse(&db.url()).unwrap().connect().await.unwrap();
        Self { loader: Loader::new(database.clone(), Admission::default()), db, proxy, database, direct }
    }

    /// A loader with a pool of its own, as another process has.
    pub fn another(&self) -> Loader {
        Loader::new(pool(&self.db.url()), Admission::default())
    }

    pub async fn execute(&self, sql: &str) {
        self.direct.batch_execute(sql).await.unwrap();
    }

    pub async fn value(&self, sql: &str) -> String {
        self.direct.query_one(&format!("SELECT ({sql})::text"), &[]).await.unwrap().get(0)
    }

    pub async fn rows(&self) -> Vec<String> {
        let rows = self.direct.query("SELECT data FROM processed_data ORDER BY id", &[]).await.unwrap();
        rows.iter().map(|row| row.get(0)).collect()
    }

    pub async fn until(&self, condition: &str) {
        let wait = async {
            while self.value(condition).await != "true" {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), wait).await.expect(condition);
    }

    /// Runs PL/pgSQL for each row written. `nextval('calls')` counts across rollbacks.
    pub async fn on_row(&self, stage: Stage, body: &str) {
        let when = if stage == Stage::Commit { "INITIALLY DEFERRED" } else { "" };
        self.execute(&format!(
            "CREATE SEQUENCE calls;
             CREATE FUNCTION hook() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL; END $$;
             CREATE CONSTRAINT TRIGGER hook AFTER INSERT ON processed_data {when} FOR EACH ROW EXECUTE FUNCTION hook()"
        ))
        .await;
    }

    /// Makes writers wait until [`Self::release`].
    pub async fn hold(&self, stage: Stage) {
        self.on_row(stage, "PERFORM pg_advisory_xact_lock_shared(1)").await;
        self.execute("SELECT pg_advisory_lock(1)").await;
    }

    pub async fn until_waiting(&self, sessions: usize) {
        let waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        self.until(&format!("SELECT count(*) = {sessions} FROM ({waiting}) w")).await;
    }

    pub async fn release(&self) {
        self.execute("SELECT pg_advisory_unlock(1)").await;
    }

    /// Waits until no other session is in a transaction.
    pub async fn until_quiet(&self) {
        self.until(
            "SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database()
             AND pid <> pg_backend_pid() AND xact_start IS NOT NULL AND backend_type = 'client backend'",
        )
        .await;
    }

    /// Cuts the connection of the next writer at a stage, and lets the server go on from there.
    pub async fn cut_when_held(&self) {
        self.until_waiting(1).await;
        self.proxy.cut();
        self.release().await;
    }
}

pub fn pool(url: &str) -> Database {
    Database::new(Settings::parse(url).unwrap())
}

/// A batch, and the rows that it gives.
pub fn batch(prefix: &str, records: usize) -> (Vec<u8>, Vec<String>) {
    let ids: Vec<_> = (0..records).rev().map(|n| format!("{prefix}{n}")).collect();
    let text = "é\t\\N\n{\"NULL\"} ".repeat(4);
    let body: Vec<_> = ids.iter().map(|id| serde_json::json!({"id": id, "text": text})).collect();
    (serde_json::to_vec(&body).unwrap(), ids.iter().map(|id| format!("ID:{id},TEXT:{text},")).collect())
}

#[track_caller]
pub fn code<T: Debug>(outcome: Result<T, Refusal>) -> Code {
    outcome.unwrap_err().code()
}
