//! Steps that look each record up somewhere else, and join what they find to it.

mod cache;
mod join;
mod options;
mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::options::{LookupOptions, Many, NoMatch};
pub use self::step::LookupStep;
use crate::{Batch, Error, Result, Row, Table};

/// Finds the rows that belong to some values. A [`LookupStep`] makes a step of it.
#[async_trait]
pub trait Lookup: Send + Sync + 'static {
    /// Finds the rows for `values`, which has one column for each of the step's fields, in their order and with the
    /// name and type that it has in the record. A cell may be NULL, but never unchanged.
    ///
    /// It is called many times at once. An [`Error::record`] rejects the one record; any other ends the attempt.
    async fn find(&self, values: Row<'_>) -> Result<Found>;
}

/// What one lookup found.
#[derive(Clone, Debug)]
pub enum Found {
    /// The columns, which matter even if nothing was found, and the `after` rows of a batch. Its lane and offsets
    /// mean nothing.
    Rows(Arc<Table>, Batch),
    /// JSON objects, whose keys become columns as in [`JsonRows`](crate::JsonRows).
    Json(Vec<String>),
}

impl Found {
    /// The most that one lookup may find.
    pub const MAX_BYTES: usize = 32 << 20;

    /// No row, and no word on columns.
    pub fn nothing() -> Self {
        Self::Json(Vec::new())
    }

    /// Rejects the record once `bytes` is past [`MAX_BYTES`](Self::MAX_BYTES). Call it while rows come in.
    pub fn check_size(bytes: usize) -> Result<()> {
        if bytes <= Self::MAX_BYTES {
            return Ok(());
        }
        Err(Error::record("the lookup finds more than 32 MiB for one record")
            .with_remedy("narrow the lookup, or read those rows as the source of a pipeline of their own"))
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Rows(_, rows) => rows.size(),
                Self::Json(objects) => objects.iter().map(|object| object.len() + size_of::<String>()).sum(),
            }
    }
}
