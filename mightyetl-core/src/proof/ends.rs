//! What a source and a target offer so that their rows can be compared. They only read rows out: all hashing is done
//! here, so that it is the same whatever the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use super::Sink;
use crate::{Catalog, Column, Error, Offset, Result, Resume, Row, Table, TableName, Type};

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
    /// The rows that it holds of a table, given as the steps leave it. It fails if it lacks the table or a column.
    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn TargetRows + 'a>>;

    /// The names and types of the columns that it has for a source's table. None if it lacks the table, or cannot tell.
    async fn columns(&self, _table: &TableName) -> Result<Vec<Column>> {
        Ok(Vec::new())
    }

    /// Adds what the tables need to take writes of their own. Returns a line for each thing done, or why it failed.
    async fn complete(&self, tables: &[Arc<Table>]) -> Result<Vec<Result<String>>>;
}

/// One table at either end.
#[async_trait]
pub trait Rows: Send + Sync {
    /// How it stores the table.
    fn layout(&self) -> Layout;

    /// Gives `out` the selected rows, in any order, as they are at one moment.
    async fn read(&self, selection: Selection<'_>, out: &mut Sink<'_>) -> Result<()>;
}

/// A table in the source.
#[async_trait]
pub trait SourceRows: Rows {
    /// Values of a column that has an [order](Storage::order), rising, that cut the table into ranges of like size.
    async fn split(&self, column: usize) -> Result<Vec<String>>;

    /// What tells whether it is still written to.
    async fn activity(&self) -> Result<Activity>;
}

/// A table in a target.
#[async_trait]
pub trait TargetRows: Rows {
    /// Why it cannot hold a row, if it can tell without trying.
    fn refusal(&self, row: Row<'_>) -> Option<Error>;

    /// Waits for the pipeline to commit what it has written to the table, and holds off its further writes.
    async fn lock(&self) -> Result<()>;

    /// Makes all of the fixes or none, and in either case ends the lock.
    async fn mend(&self, fixes: &[Fix<'_>]) -> Result<()>;

    /// Makes a column number new rows from `next` on, or from past its own values if those go further. Returns the
    /// number that comes next.
    async fn number_from(&self, column: usize, next: i128) -> Result<i128>;
}

/// How one end stores a table.
#[derive(Clone, Debug)]
pub struct Layout {
    /// One for each of the table's columns.
    pub columns: Vec<Storage>,
    /// Whether its rows have [versions](Sink::start).
    pub has_versions: bool,
}

/// How one end stores a column.
#[derive(Clone, Debug)]
pub struct Storage {
    /// The type of the cells that it gives out.
    pub ty: Type,
    /// Whether it keeps what a value means and not how it was written: text is padded or trimmed, JSON printed anew.
    pub rewrites: bool,
    /// Whether it can select rows by [keys](Selection::Suspects) in this column, which then holds no NULL.
    pub searchable: bool,
    /// How it orders values, if it can read a range of them without reading the rest. Numbers have only one order.
    /// For other types the two ends must say the same.
    pub order: Option<String>,
}

/// Some of a table's rows.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// All of them.
    All,
    /// Those whose value in a column is within bounds.
    Range {
        /// The column's index.
        column: usize,
        /// The value before the first.
        after: Option<&'a str>,
        /// The last value.
        last: Option<&'a str>,
    },
    /// Rows that may differ. Only these need versions and places.
    Suspects {
        /// The indexes of the key's columns.
        columns: &'a [usize],
        /// At most 1,000 keys, or `None` for every row. Rows that the server takes for equal to one do no harm. A key
        /// may come from the other end, and so be one that this end cannot hold.
        keys: Option<&'a [&'a Key]>,
    },
}

/// The rows that one end has under one key, or in a table without a key all copies of one row.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Copies {
    /// How many they are.
    pub count: u64,
    /// The cells of one of them.
    pub values: Vec<Option<String>>,
    /// The [place](Sink::place) of each, if the end gave them.
    pub places: Vec<String>,
}

/// What a target holds under one key, and what it is to hold.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Fix<'a> {
    /// The target's rows.
    pub held: &'a Copies,
    /// The source's, as the steps leave them.
    pub wanted: &'a Copies,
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
