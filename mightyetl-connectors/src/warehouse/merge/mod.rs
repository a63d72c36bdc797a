//! The target for a warehouse that takes rows in bulk and runs SQL, with no transaction across tables.
//!
//! Rows are loaded into change tables, where no reader looks, each load under a step number that only grows. A commit
//! is one `UPDATE` of the ledger, which stores the checkpoint together with the tasks that bring the user's tables up
//! to it. Those are then carried out, by this writer or by the next one to open. Each row of a user's table has the
//! step that wrote it, and a task touches only older rows, so a task can be repeated.
//!
//! Storing the checkpoint last would be simpler, but a replay would then repeat the rows of a table without a key, and
//! move a row whose old key has been taken since.

mod layout;
mod ledger;
mod plan;
mod sql;
#[cfg(test)]
mod tests;
mod trial;
mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::{Batch, Column, Error, ExistingRows, Result, Table, async_trait};

pub(crate) use self::trial::trial;
pub(crate) use self::writer::{Writer, check, peek, remove};
use super::Mode;

/// A statement's result, as text.
pub(crate) type Rows = Vec<Vec<Option<String>>>;

/// A warehouse's dialect, and a way to reach it. All tables are in one schema.
#[async_trait]
pub(crate) trait Warehouse: Send + Sync + 'static {
    /// A table's or column's name as the warehouse should store it. Every other method takes such names.
    fn fold(&self, name: &str) -> String;

    /// A name as an identifier.
    fn quote(&self, name: &str) -> String;

    /// A table's name as a fully qualified identifier.
    fn table(&self, name: &str) -> String;

    fn literal(&self, text: &str) -> String;

    fn column_type(&self, column: &Column) -> String;

    /// The column's type in a change table.
    fn staged_type(&self, column: &Column) -> String {
        self.column_type(column)
    }

    /// Turns an expression of the staged type into one of the column's.
    fn unstage(&self, _column: &Column, expression: &str) -> String {
        expression.into()
    }

    /// What follows the columns in `CREATE TABLE`, for a user's table.
    fn table_options(&self) -> &str {
        ""
    }

    /// The statement that gives a column another type with no value altered, if there is one. Both names are quoted.
    fn widen(&self, _table: &str, _column: &str, _from: &str, _to: &str) -> Option<String> {
        None
    }

    /// Refuses, as the record's error, a value that cannot be carried exactly.
    fn check_value(&self, column: &Column, text: &str) -> Result<()>;

    /// Runs one statement to its end. Every statement is safe to repeat.
    async fn execute(&self, sql: &str) -> Result<Rows>;

    /// The names of a table's columns, or none if there is no such table.
    async fn columns(&self, table: &str) -> Result<Vec<String>>;

    /// Adds rows to a change table, at least once, and returns when a query sees them.
    ///
    /// Their first cell is the step, which is higher in each call. Loads into different tables run side by side.
    async fn load(&self, table: &Arc<Table>, rows: &Batch) -> Result<()>;

    /// Lets go of a change table, which may not exist and is about to be dropped. Its name is never used again.
    async fn unload(&self, _table: &str) -> Result<()> {
        Ok(())
    }

    /// The problems that running a query would not show. It changes nothing.
    async fn check(&self) -> Vec<Error> {
        Vec::new()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    /// The name of the user's table, in which `{schema}` and `{table}` stand for the source's.
    pub(crate) table: String,
    /// The columns that identify a row, in place of the source's key.
    pub(crate) keys: Vec<String>,
    pub(crate) mode: Mode,
    pub(crate) existing_rows: ExistingRows,
    pub(crate) commit_interval: Duration,
}

/// The config of such a warehouse, which [`target!`] makes a target of.
pub(crate) trait Hosted {
    const NAME: &str;

    /// Checks the config, with no I/O.
    fn connect(&self) -> Result<(Arc<dyn Warehouse>, Options)>;

    fn slot(&mut self) -> &mut Slot;
}

/// Where a config keeps its writer while it is open. A clone is not open.
#[derive(Default)]
pub(crate) struct Slot(pub(crate) Option<Box<Writer>>);

impl Slot {
    pub(crate) fn writer(&mut self) -> Result<&mut Writer> {
        self.0.as_deref_mut().ok_or_else(|| Error::fatal("the target is not open"))
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self(None)
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "open" } else { "closed" })
    }
}

/// Implements `Target` for a [`Hosted`] config. Rust allows no blanket implementation of another crate's trait.
macro_rules! target {
    ($config:ty) => {
        const _: () = {
            use mightyetl_core::{Awaited, Batch, Checkpoint, Context, Durable, Error, Holds, Result};
            use $crate::warehouse::merge::{self, Hosted, Writer};

            #[mightyetl_core::async_trait]
            impl mightyetl_core::Target for $config {
                async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
                    let (warehouse, options) = Hosted::connect(self)?;
                    let (writer, held) = Writer::open(warehouse, options, pipeline).await?;
                    self.slot().0 = Some(Box::new(writer));
                    Ok(Holds::Checkpoint(held))
                }

                async fn write(&mut self, batch: &Batch) -> Result<()> {
                    self.slot().writer()?.write(batch).await
                }

                async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
                    self.slot().writer()?.commit(at).await
                }

                fn awaited(&mut self, _: Awaited) {
                    self.slot().0.iter().for_each(|writer| writer.hurry());
                }

                fn name(&self) -> &str {
                    <Self as Hosted>::NAME
                }

                async fn close(&mut self) {
                    self.slot().0 = None;
                }

                async fn check(&self, pipeline: &Context) -> Vec<Error> {
                    match Hosted::connect(self) {
                        Ok((warehouse, options)) => merge::check(warehouse, options, pipeline).await,
                        Err(error) => vec![error],
                    }
                }

                async fn trial(&self, _: &Context) -> Result<Option<String>> {
                    merge::trial(Hosted::connect(self)?.0).await.map(Some)
                }

                async fn peek(&self, pipeline: &Context) -> Result<Option<Checkpoint>> {
                    merge::peek(Hosted::connect(self)?.0, pipeline).await
                }

                async fn remove(&self, pipeline: &Context) -> Result<Vec<String>> {
                    merge::remove(Hosted::connect(self)?.0, pipeline).await
                }
            }
        };
    };
}
pub(crate) use target;
