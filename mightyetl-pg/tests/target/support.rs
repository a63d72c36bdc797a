//! What the tests share.

use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::testkit::Script;
use mightyetl_core::{
    Batch, Cell, Column, Error, Op, Pipeline, Result, Status, Table, TableName, Target, Transaction, Type,
};
use mightyetl_pg::{PgSource, PgTarget};
use mightyetl_test_servers::{Database, Postgres};

/// Two databases, and a pipeline between them that is named after the first.
pub struct Pair {
    pub source: Database,
    pub target: Database,
    url: String,
}

impl Pair {
    pub fn new(source: &str, target: &str) -> Self {
        let [source, target] = [source, target].map(database);
        Self { url: target.url(), source, target }
    }

    /// The target belongs to a role without any attribute, which makes its tables and writes to them.
    pub fn owned(source: &str, target: &str) -> Self {
        let pair = Self::new(source, "");
        let (name, port) = (pair.target.name(), pair.target.server().port());
        pair.target.execute(&format!(
            "CREATE ROLE {name} LOGIN PASSWORD 'pw'; ALTER DATABASE {name} OWNER TO {name}; SET ROLE {name}; {target}"
        ));
        Self { url: format!("postgres://{name}:pw@127.0.0.1:{port}/{name}"), ..pair }
    }

    pub fn writer(&self) -> PgTarget {
        PgTarget::new(&self.url)
    }

    pub fn pipeline(&self, target: PgTarget) -> Pipeline {
        Pipeline::new(self.source.name(), PgSource::new(self.source.url())).to(target)
    }

    /// Changes the source, and runs until caught up.
    pub async fn apply(&self, sql: &str) -> Status {
        self.source.execute(sql);
        run(self.pipeline(self.writer())).await.unwrap()
    }

    pub async fn fails(&self, sql: &str) -> Error {
        self.source.execute(sql);
        run(self.pipeline(self.writer())).await.unwrap_err()
    }

    /// Changes the source, and expects the query to give the same rows on both sides afterwards, without drift.
    pub async fn mirrors(&self, sql: &str, query: &str) {
        assert_eq!(self.apply(sql).await.rows_missing, Default::default());
        assert_eq!(rows(&self.target, query), rows(&self.source, query));
    }
}

pub fn database(sql: &str) -> Database {
    let db = Postgres::shared().database();
    db.execute(sql);
    db
}

pub async fn run(pipeline: Pipeline) -> Result<Status> {
    let handle = pipeline.until_caught_up().spawn();
    tokio::time::timeout(Duration::from_secs(150), handle.wait()).await.expect("it hangs")?;
    Ok(handle.status())
}

/// Sends batches as a finite source.
pub async fn play(batches: impl IntoIterator<Item = Batch>, target: impl Target) -> Result<Status> {
    run(Pipeline::new("script", Script(batches.into_iter().collect())).to(target)).await
}

/// The sorted rows, as `1,a,null`.
pub fn rows(db: &Database, query: &str) -> Vec<String> {
    let show =
        |row: &Vec<Option<String>>| row.iter().map(|it| it.as_deref().unwrap_or("null")).collect::<Vec<_>>().join(",");
    let mut rows: Vec<_> = db.query(query).iter().map(show).collect();
    rows.sort();
    rows
}

/// `t (id, a, b)`, with the key `id`.
pub fn table() -> Arc<Table> {
    let columns = [Column::new("id", Type::Int32), Column::new("a", Type::Text), Column::new("b", Type::Text)];
    Arc::new(Table::new(TableName::new("", "t"), columns).with_key([0]))
}

pub const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a text, b text);";

/// Changes with offsets from `first`. Cells are separated by commas, with `~` for an unchanged one and `null`.
pub fn batch(table: &Arc<Table>, first: u64, overlaps_copy: bool, changes: &[(Op, impl AsRef<str>)]) -> Batch {
    let (mut batch, mut transaction) = (Batch::new("log"), Transaction::default());
    transaction.overlaps_copy = overlaps_copy;
    batch.begin(transaction);
    for (offset, (op, cells)) in (first..).zip(changes) {
        let cells = cells.as_ref().split_terminator(',').map(|text| match text {
            "~" => Cell::Unchanged,
            "null" => Cell::Null,
            text => Cell::Value(text),
        });
        batch.push(*op, table, offset, cells).unwrap();
    }
    batch
}

#[track_caller]
pub fn assert_says(error: &Error, cause: &str, remedy: &str) {
    assert!(error.cause().contains(cause) && error.remedy().unwrap_or_default().contains(remedy), "{error}");
}

/// An expression for a value that is stored out of line.
pub const LARGE: &str = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 200) g)";
