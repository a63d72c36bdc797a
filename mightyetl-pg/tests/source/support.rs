//! What the tests share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use mightyetl_core::testkit::{Recorded, Recorder};
use mightyetl_core::{
    Batch, Checkpoint, Context, Durable, Error, Handle, Holds, Op, Pipeline, Result, Target, async_trait,
};
use mightyetl_pg::{Connection, Lsn, Mode, PgSource, Settings};
use mightyetl_test_servers::{Database, Postgres, eventually};

pub type Row = Vec<Option<String>>;

/// A database, and the target of a pipeline that is named after it.
pub struct Case {
    pub db: Database,
    pub target: Recorder,
}

impl Case {
    pub fn new(schema: &str) -> Self {
        Self::on(Postgres::shared().database(), schema)
    }

    pub fn on(db: Database, schema: &str) -> Self {
        db.execute(schema);
        Self { db, target: Recorder::default().splitting() }
    }

    pub fn version(&self) -> u32 {
        self.db.server().version()
    }

    pub fn source(&self) -> PgSource {
        PgSource::new(self.db.url())
    }

    pub fn follower(&self) -> PgSource {
        self.source().mode(Mode::Follow)
    }

    pub fn pipeline(&self, source: PgSource) -> Pipeline {
        Pipeline::new(self.db.name(), source).to(self.target.clone())
    }

    /// Runs until caught up, and returns what was delivered, without the schemas.
    pub async fn run(&self, source: PgSource) -> Vec<String> {
        let before = self.seen().len();
        within(self.pipeline(source).until_caught_up().run()).await.unwrap();
        self.seen().split_off(before)
    }

    pub async fn fails(&self, source: PgSource) -> Error {
        within(self.pipeline(source).until_caught_up().run()).await.unwrap_err()
    }

    /// Starts it, and waits until it has caught up.
    pub async fn start(&self, source: PgSource) -> Handle {
        let handle = self.pipeline(source).spawn();
        within(handle.caught_up()).await.unwrap();
        handle
    }

    /// Every change but the schemas, as `update t (1,~) (2,a)`, with `~` for an unchanged cell and `null`.
    pub fn seen(&self) -> Vec<String> {
        self.target.changes().iter().filter(|change| !change.op.is_notice()).map(show).collect()
    }

    pub fn await_change(&self, change: &str) {
        eventually(change, || self.seen().iter().any(|seen| seen == change));
    }

    pub fn count(&self, op: Op) -> usize {
        self.target.changes().iter().filter(|change| change.op == op).count()
    }

    pub fn mirrors(&self, table: &str) -> bool {
        replay(&self.target.changes(), table) == rows(&self.db, &format!("SELECT * FROM {table}"))
    }

    pub fn await_mirror(&self, table: &str) {
        eventually(&format!("{table} is mirrored"), || self.mirrors(table));
    }

    pub fn slot(&self, column: &str) -> String {
        let name = self.db.name();
        self.db.value(&format!("SELECT {column} FROM pg_replication_slots WHERE slot_name = '{name}'"))
    }

    pub fn confirmed(&self) -> u64 {
        self.slot("confirmed_flush_lsn").parse::<Lsn>().unwrap().0
    }

    pub fn log_end(&self) -> u64 {
        self.db.value("SELECT pg_current_wal_lsn()").parse::<Lsn>().unwrap().0
    }

    /// How many slots and publications the database has.
    pub fn leftovers(&self) -> String {
        self.db.value(
            "SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())
                || ' slots, ' || (SELECT count(*) FROM pg_publication) || ' publications'",
        )
    }

    /// A session in which a transaction can stay open.
    pub async fn session(&self, sql: &str) -> Connection {
        let session = Settings::parse(&self.db.url()).unwrap().connect().await.unwrap();
        session.batch_execute(sql).await.unwrap();
        session
    }

    /// The URL of a new role, which has the database's name.
    pub fn role(&self, attributes: &str) -> String {
        let name = self.db.name();
        self.db.execute(&format!("CREATE ROLE {name} LOGIN PASSWORD 'pw' {attributes}"));
        format!("postgres://{name}:pw@127.0.0.1:{}/{name}", self.db.server().port())
    }
}

pub async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(150), work).await.expect("it hangs")
}

#[track_caller]
pub fn assert_says(error: &Error, cause: &str, remedy: &str) {
    assert!(error.cause().contains(cause) && error.remedy().unwrap_or_default().contains(remedy), "{error}");
}

pub fn show(change: &Recorded) -> String {
    let cell = |cell: &Option<String>| cell.as_deref().unwrap_or("null").replace(Recorded::UNCHANGED, "~");
    let rows = [&change.before, &change.after].into_iter().filter(|row| !row.is_empty());
    let rows = rows.map(|row| format!("({})", row.iter().map(cell).collect::<Vec<_>>().join(",")));
    let words = [change.op.as_str().to_owned(), change.table.name.clone()].into_iter().chain(rows);
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

pub fn rows(db: &Database, query: &str) -> Vec<Row> {
    let mut rows = db.query(query);
    rows.sort();
    rows
}

/// The rows that a consumer ends up with if it applies a table's changes in order.
pub fn replay(changes: &[Recorded], table: &str) -> Vec<Row> {
    let mut state: BTreeMap<Row, Vec<Row>> = BTreeMap::new();
    for change in changes.iter().filter(|change| change.table.name == table) {
        let keyed = !change.key.is_empty();
        let key =
            |row: &Row| if keyed { change.key.iter().map(|&index| row[index].clone()).collect() } else { row.clone() };
        if change.op == Op::Truncate {
            state.clear();
        }
        let old = [&change.before, &change.after].into_iter().find(|row| !row.is_empty());
        let replaces = keyed || matches!(change.op, Op::Update | Op::Delete);
        let old = old.filter(|_| replaces).and_then(|old| state.get_mut(&key(old))?.pop());
        if !change.after.is_empty() {
            let kept = |(index, cell): (usize, &Option<String>)| match (cell.as_deref(), &old) {
                (Some(Recorded::UNCHANGED), Some(old)) => old[index].clone(),
                _ => cell.clone(),
            };
            let new: Row = change.after.iter().enumerate().map(kept).collect();
            let same = state.entry(key(&new)).or_default();
            same.retain(|_| !keyed);
            same.push(new);
        }
    }
    let mut rows: Vec<_> = state.into_values().flatten().collect();
    rows.sort();
    rows
}

/// A recorder that takes only so many batches of rows, and then blocks until it is allowed more.
#[derive(Clone)]
pub struct Valve {
    recorder: Recorder,
    allowed: Arc<AtomicI64>,
}

impl Valve {
    pub fn new(recorder: &Recorder, batches: i64) -> Self {
        Self { recorder: recorder.clone(), allowed: Arc::new(batches.into()) }
    }

    pub fn open(&self) {
        self.allowed.store(i64::MAX, Relaxed);
    }

    pub fn await_blocked(&self) {
        eventually("the target blocks", || self.allowed.load(Relaxed) < 0);
    }
}

#[async_trait]
impl Target for Valve {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.recorder.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        if batch.iter().any(|change| !change.op().is_notice()) {
            // Time for the commit before to be confirmed, so that this batch gets its own.
            tokio::time::sleep(Duration::from_millis(1)).await;
            self.allowed.fetch_sub(1, Relaxed);
            while self.allowed.load(Relaxed) < 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        self.recorder.write(batch).await
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        self.recorder.commit(at).await
    }

    fn splits_transactions(&self) -> bool {
        self.recorder.splits_transactions()
    }
}

/// Makes batches small and commits them one by one.
pub fn eager(pipeline: Pipeline, batch_rows: usize) -> Pipeline {
    pipeline.limits(|limits| {
        (limits.batch_rows, limits.queue_bytes) = (batch_rows, 32 << 10);
        (limits.commit_interval, limits.max_backoff) = (Duration::ZERO, Duration::from_millis(200));
        limits.startup_patience = Duration::from_secs(60);
    })
}

/// Runs a pipeline until `until` returns, and then drops it with no chance to commit or acknowledge.
pub async fn crash(pipeline: Pipeline, until: impl FnOnce()) {
    let running = tokio::spawn(pipeline.run());
    until();
    running.abort();
    assert!(running.await.is_err(), "the pipeline ended before its crash");
}

/// An expression for a value that is stored out of line.
pub const LARGE: &str = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 200) g)";
