//! The `sql` source and step, and the `sqlite` target.

mod cursor;
#[cfg(feature = "mysql")]
mod mysql;
mod query;
mod step;
mod target;

use std::path::PathBuf;
use std::time::Duration;

use mightyetl_connectors::sql::SqlSource;
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Batch, Checkpoint, Context, Durable, Error, Holds, Op, Pipeline, Result, Target, async_trait};
use mightyetl_test_servers::{Database, Postgres};
use rusqlite::Connection;
use tempfile::TempDir;

/// A database of either system.
enum Db {
    Postgres(Database),
    Sqlite(TempDir),
}

impl Db {
    fn postgres(sql: &str) -> Self {
        Self::Postgres(Postgres::shared().database()).with(sql)
    }

    fn sqlite(sql: &str) -> Self {
        Self::Sqlite(tempfile::tempdir().unwrap()).with(sql)
    }

    fn both(sql: &str) -> [Self; 2] {
        [Self::sqlite(sql), Self::postgres(sql)]
    }

    fn with(self, sql: &str) -> Self {
        self.execute(sql);
        self
    }

    fn path(&self) -> PathBuf {
        let Self::Sqlite(folder) = self else { panic!("it is no file") };
        folder.path().join("shop.db")
    }

    fn execute(&self, sql: &str) {
        match self {
            Self::Postgres(db) => db.execute(sql),
            Self::Sqlite(_) => Connection::open(self.path()).unwrap().execute_batch(sql).unwrap(),
        }
    }

    /// The one text column of a query.
    fn texts(&self, sql: &str) -> Vec<String> {
        match self {
            Self::Postgres(db) => db.query(sql).into_iter().flatten().flatten().collect(),
            Self::Sqlite(_) => {
                let db = Connection::open(self.path()).unwrap();
                db.prepare(sql).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
            }
        }
    }

    fn url(&self) -> String {
        match self {
            Self::Postgres(db) => db.url(),
            Self::Sqlite(_) => format!("sqlite:{}", self.path().display()),
        }
    }

    fn source(&self, query: &str) -> SqlSource {
        SqlSource::new(self.url(), query)
    }
}

/// Adds to `t` a row for each `n` from 1 to `count`.
fn fill(count: usize, columns: &str) -> String {
    format!(
        "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) INSERT INTO t SELECT {columns} FROM s"
    )
}

/// A pipeline that commits after every two rows.
fn pipeline(source: SqlSource, targets: &[&Recorder]) -> Pipeline {
    let pipeline = Pipeline::new("job", source).limits(|limits| {
        limits.batch_rows = 2;
        limits.commit_interval = Duration::ZERO;
    });
    targets.iter().fold(pipeline, |pipeline, &target| pipeline.to(target.clone()))
}

/// Runs until a target holds this many more rows, and dies.
async fn killed_after(rows: usize, source: SqlSource, target: &Recorder) {
    let before = recorded(target).len();
    let error = pipeline(source, &[]).to(Dying(target.clone(), rows)).run().await.unwrap_err();
    assert_eq!((error.cause(), recorded(target).len()), ("killed", before + rows));
}

/// Each row, with its cells between spaces.
fn recorded(target: &Recorder) -> Vec<String> {
    let rows = target.changes().into_iter().filter(|change| matches!(change.op, Op::Read | Op::Insert));
    rows.map(|row| row.after.iter().map(|cell| cell.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" "))
        .collect()
}

struct Dying(Recorder, usize);

#[async_trait]
impl Target for Dying {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.0.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let rows = batch.iter().filter(|change| change.after().is_some()).count();
        self.1 = self.1.checked_sub(rows).ok_or_else(|| Error::fatal("killed"))?;
        self.0.write(batch).await
    }

    /// Commits each batch, where the engine may put two together.
    async fn reached(&mut self, at: &Checkpoint) -> Result<()> {
        self.0.commit(at).await?.await
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        self.0.commit(at).await
    }
}
