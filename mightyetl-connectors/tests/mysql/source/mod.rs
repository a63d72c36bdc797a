//! The `mysql` source.

mod chaos;
mod copy;
mod follow;
mod schema;
mod servers;
mod values;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::BoxFuture;
use mightyetl_connectors::mysql::{Mode, MySqlSource};
use mightyetl_core::testkit::{Recorded, Recorder};
use mightyetl_core::{Batch, Error, Op, Outcome, Output, Pipeline, Result, Transform, async_trait};
use mightyetl_test_servers::MySqlDatabase;

/// Generous, as it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(120);

type Row = Vec<Option<String>>;

/// A database, and a target that keeps what it gets from there.
struct Job {
    db: MySqlDatabase,
    mode: Mode,
    recorder: Recorder,
    /// How many changes [`news`](Self::news) has told of.
    told: usize,
}

impl Job {
    fn new(db: &MySqlDatabase, mode: Mode) -> Self {
        Self { db: db.server().existing_database(db.name()), mode, recorder: Recorder::default(), told: 0 }
    }

    /// One that has caught up with what the database has.
    async fn begun(db: &MySqlDatabase, mode: Mode) -> Self {
        let mut job = Self::new(db, mode);
        job.news().await;
        job
    }

    fn source(&self) -> MySqlSource {
        MySqlSource::new(self.db.url()).mode(self.mode)
    }

    fn pipeline(&self, source: MySqlSource) -> Pipeline {
        Pipeline::new("job", source).to(self.recorder.clone())
    }

    async fn run(&self, source: MySqlSource) -> Result<Outcome> {
        finish(self.pipeline(source)).await
    }

    /// Runs it, and returns the changes since the last call.
    async fn news(&mut self) -> Vec<String> {
        self.news_of(self.source()).await
    }

    async fn news_of(&mut self, source: MySqlSource) -> Vec<String> {
        self.run(source).await.unwrap_or_else(|error| panic!("{error}"));
        let changes = self.recorder.changes();
        let news = &changes[std::mem::replace(&mut self.told, changes.len())..];
        news.iter().filter(|change| !matches!(change.op, Op::Schema | Op::Ready)).map(describe).collect()
    }

    async fn failure(&self) -> Error {
        self.run(self.source()).await.expect_err("the run should stop")
    }

    /// Checks that the changes add up to the table.
    #[track_caller]
    fn assert_has(&self, table: &str) {
        let mut expected = self.db.query(&format!("SELECT * FROM {table}"));
        expected.sort();
        let found = replay(&self.recorder.changes(), table);
        assert!(found == expected, "{table} differs: {} rows for {}", found.len(), expected.len());
    }

    fn count(&self, op: Op) -> usize {
        self.recorder.changes().iter().filter(|change| change.op == op).count()
    }
}

/// A step that does something once, before it lets the first change of some kind pass.
struct Before {
    when: fn(&Recorded) -> bool,
    action: Mutex<Option<BoxFuture<'static, Result<()>>>>,
}

impl Before {
    fn new(when: fn(&Recorded) -> bool, action: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self { when, action: Mutex::new(Some(Box::pin(action))) }
    }
}

#[async_trait]
impl Transform for Before {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        let action = self.action.lock().unwrap().take_if(|_| input.iter().any(|change| (self.when)(&change.into())));
        if let Some(action) = action {
            action.await?;
        }
        input.iter().try_for_each(|change| out.keep(change))
    }
}

async fn finish(pipeline: Pipeline) -> Result<Outcome> {
    tokio::time::timeout(DEADLINE, pipeline.until_caught_up().run()).await.expect("the pipeline hangs")
}

/// Such as `update t id=1 v=a > id=1 v=b`.
fn describe(change: &Recorded) -> String {
    let row = |cells: &Row| {
        let cells = change.columns.iter().zip(cells);
        cells.map(|(name, cell)| format!(" {name}={}", cell.as_deref().unwrap_or("NULL"))).collect::<String>()
    };
    let arrow = if change.op == Op::Update { " >" } else { "" };
    format!("{} {}{}{arrow}{}", change.op.as_str(), change.table.name, row(&change.before), row(&change.after))
}

/// The rows of a consumer that upserts by key, and counts the rows of a table that has none.
fn replay(changes: &[Recorded], table: &str) -> Vec<Row> {
    let mut rows: BTreeMap<Row, Vec<Row>> = BTreeMap::new();
    for change in changes.iter().filter(|change| change.table.name == table) {
        let keyless = change.key.is_empty();
        let key =
            |row: &Row| if keyless { row.clone() } else { change.key.iter().map(|&at| row[at].clone()).collect() };
        if matches!(change.op, Op::Truncate | Op::Drop) {
            rows.clear();
        }
        if !change.before.is_empty() {
            let removed = rows.get_mut(&key(&change.before)).and_then(Vec::pop);
            assert!(removed.is_some() || !keyless, "{} has no row to change", describe(change));
        }
        if !change.after.is_empty() {
            let same = rows.entry(key(&change.after)).or_default();
            same.retain(|_| keyless);
            same.push(change.after.clone());
        }
    }
    let mut rows: Vec<_> = rows.into_values().flatten().collect();
    rows.sort();
    rows
}

async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed() < DEADLINE, "it never came to pass that {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[track_caller]
fn assert_says(error: &Error, cause: &str, remedy: &str) {
    assert!(error.cause().contains(cause) && error.remedy().is_some_and(|text| text.contains(remedy)), "{error}");
}

/// A table expression with a column `n` that counts from 0, up to 100,000 rows.
fn numbers(count: u32) -> String {
    let digits = (0..10).map(|digit| format!("SELECT {digit} d")).collect::<Vec<_>>().join(" UNION ALL ");
    let places = 0..count.max(2).saturating_sub(1).ilog10() + 1;
    let sum: Vec<_> = places.clone().map(|place| format!("p{place}.d * {}", 10u32.pow(place))).collect();
    let from: Vec<_> = places.map(|place| format!("({digits}) p{place}")).collect();
    format!("(SELECT * FROM (SELECT {} n FROM {}) a WHERE n < {count}) numbers", sum.join(" + "), from.join(", "))
}

/// The URL of a new user with these grants, in which `DB` stands for the database.
fn user_with(db: &MySqlDatabase, label: &str, grants: &[&str]) -> String {
    let user = format!("{label}{}", fastrand::u32(..));
    db.execute(&format!("CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'pw'"));
    for grant in grants {
        db.execute(&format!("GRANT {} TO {user}@'127.0.0.1'", grant.replace("DB", db.name())));
    }
    format!("mysql://{user}:pw@127.0.0.1:{}/{}", db.server().port(), db.name())
}
