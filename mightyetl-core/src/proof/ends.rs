//! What a source and a target offer so that their rows can be compared.
//!
//! A row has two 64-bit hashes, which both ends must compute alike: one of its text, and its *id*, which is that of
//! its key's text, or of the whole row's in a table without a key. Its bucket is its id modulo their number.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;

use crate::{Catalog, Offset, Result, Resume, Table};

/// The text of each column of a key.
pub type Key = Vec<String>;

/// A source, connected for reading beside a pipeline that may be running.
#[async_trait]
pub trait SourceProof: Send + Sync {
    /// The source and its tables as they are now.
    fn catalog(&self) -> &Catalog;

    /// Those rows and columns of a table that the pipeline reads.
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn SourceRows + 'a>>;

    /// A position past every change that has committed, which a running pipeline soon reaches.
    async fn position(&self) -> Result<Offset>;

    /// The position that a target has reached. `None` while one of these tables is yet to be copied to it in full.
    fn reached(&self, held: &Resume, tables: &[Arc<Table>]) -> Result<Option<Offset>>;

    /// Waits until queries show every change that the log has already given out.
    async fn await_commits(&self) -> Result<()>;

    /// Whether an instance of the pipeline is active, in any process.
    async fn is_running(&self) -> Result<bool>;
}

/// A target, connected for reading beside a pipeline that may be running.
#[async_trait]
pub trait TargetProof: Send + Sync {
    /// The rows that it holds of a source's table. It fails if it lacks the table or a column.
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn TargetRows + 'a>>;

    /// Adds what the tables need to take writes of their own. Returns a line for each thing done, or why it failed.
    async fn complete(&self, tables: &[Arc<Table>]) -> Result<Vec<Result<String>>>;
}

/// One table at either end. Each call sees it at one moment.
#[async_trait]
pub trait Rows: Send + Sync {
    /// How it stores the source table's columns.
    fn layout(&self) -> Layout;

    /// The checksum of each bucket that has rows in the range.
    async fn checksums(&self, terms: &Terms, range: KeyRange<'_>, buckets: u32) -> Result<BTreeMap<u32, Checksum>>;

    /// The selected rows, by id.
    async fn digests(&self, terms: &Terms, selection: Selection<'_>) -> Result<HashMap<i64, Digest>>;
}

/// A table in the source.
#[async_trait]
pub trait SourceRows: Rows {
    /// Keys, in order, that cut it into ranges of about equal size.
    async fn split(&self) -> Result<Vec<Key>>;

    /// What tells whether it is still written to.
    async fn activity(&self) -> Result<Activity>;
}

/// A table in a target.
#[async_trait]
pub trait TargetRows: Rows {
    /// Waits for the pipeline to commit what it has written to the table, and holds off its further writes.
    async fn lock(&self) -> Result<()>;

    /// Makes all of the fixes or none, and in either case ends the lock.
    async fn mend(&self, terms: &Terms, fixes: &[Fix<'_>]) -> Result<()>;

    /// Makes a column number new rows from `next` on, or from past its own values if those go further. Returns the
    /// number that comes next.
    async fn number_from(&self, column: &str, next: i128) -> Result<i128>;
}

/// How one end stores a table. Its strings are only compared with those of the other end.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Each column's exact type, and the form that makes it comparable with related types.
    pub columns: Vec<(String, Form)>,
    /// How it reads a key's text, if it can look rows up by key.
    pub key_types: Option<String>,
    /// How it orders keys, if it can read a range of them without reading the rest.
    pub key_order: Option<String>,
}

/// How a value is written before it is hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// As its type prints it.
    Exact,
    /// As a decimal without trailing zeros.
    Number,
    /// Without trailing spaces.
    Padded,
    /// As a timestamp in UTC.
    Instant,
    /// As normalised JSON.
    Json,
}

/// What both ends of a table can do alike.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Terms {
    /// The form of each column.
    pub forms: Vec<Form>,
    /// Whether each can look up the other's keys. If not, rows are found by id alone.
    pub by_key: bool,
    /// Whether a range of keys means the same to both.
    pub by_range: bool,
}

impl Terms {
    pub(super) fn between(source: &Layout, target: &Layout) -> Self {
        let forms = source.columns.iter().zip(&target.columns).map(|(source, target)| match (source.1, target.1) {
            _ if source.0 == target.0 => Form::Exact,
            (Form::Padded, _) | (_, Form::Padded) => Form::Padded,
            (one, other) if one == other => one,
            _ => Form::Exact,
        });
        let by_key = source.key_types.is_some() && source.key_types == target.key_types;
        let by_range = by_key && source.key_order.is_some() && source.key_order == target.key_order;
        Self { forms: forms.collect(), by_key, by_range }
    }
}

/// The keys between two bounds. The default is the whole table.
#[derive(Clone, Copy, Default)]
pub struct KeyRange<'a> {
    /// The key before the first.
    pub after: Option<&'a [String]>,
    /// The last key.
    pub last: Option<&'a [String]>,
}

/// Some of a table's rows.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// Those of a range that are in the listed buckets, out of this many.
    Buckets(KeyRange<'a>, &'a [u32], u32),
    /// Those with these ids, each given with its key.
    Keys(&'a [(i64, &'a Key)]),
    /// The same, with their [values](Digest::values).
    Values(&'a [(i64, &'a Key)]),
}

/// Stands for some rows, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checksum {
    /// How many they are.
    pub rows: u64,
    /// The sum of their hashes.
    pub sum: i128,
}

/// The rows with one id: one row, or in a table without a key all copies of one.
#[derive(Clone)]
pub struct Digest {
    /// Their key, or without one the start of their text.
    pub key: Key,
    /// What they hold.
    pub checksum: Checksum,
    /// Changes with every write to them, even one that restores earlier values.
    pub version: i128,
    /// The cells of one of them, if they were asked for.
    pub values: Vec<Option<String>>,
}

/// What a target is to hold under one id.
#[derive(Clone, Copy)]
pub struct Fix<'a> {
    /// The id.
    pub id: i64,
    /// Its key.
    pub key: &'a Key,
    /// How many rows the target has under it.
    pub held: u64,
    /// The source's rows, with their values, if it has any.
    pub wanted: Option<&'a Digest>,
}

/// A table's state as far as writes go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// How many open transactions have written to it. If there are any, the rest may be left out.
    pub open_writers: u64,
    /// Changes with every committed write that leaves a trace in its rows.
    pub version: (u64, i128),
    /// The next number of each column that numbers new rows.
    pub next_numbers: BTreeMap<String, i128>,
}
