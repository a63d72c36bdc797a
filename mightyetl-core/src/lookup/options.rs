//! The settings that every lookup step has.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::descriptor::{duration, positive};

/// What becomes of a record for which a lookup finds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NoMatch {
    /// It goes on, with NULL in the found columns.
    #[default]
    Keep,
    /// It is filtered out. An update becomes a delete.
    Drop,
    /// It is a bad record.
    Reject,
}

/// What becomes of a record for which a lookup finds several rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Many {
    /// It goes on once for each. That is refused if the copies would share a key.
    #[default]
    All,
    /// It goes on with the first.
    First,
    /// It is a bad record.
    Reject,
}

/// How lookups are run and joined: the `lookup` key of a step's `config`, whose keys have the names of these methods.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct LookupOptions {
    /// The one table whose records are looked up. Default: all.
    pub(super) table: Option<String>,
    /// How many lookups run at once. Default: 8.
    #[serde(deserialize_with = "positive")]
    pub(super) concurrency: u16,
    /// The most records in one of the source's batches. Default: 16 times `concurrency`.
    pub(super) batch_rows: Option<usize>,
    /// How many answers are remembered. Default: none.
    pub(super) cache: usize,
    /// How long an answer is remembered. Default: 10min.
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "String", extend("default" = "10min"))]
    pub(super) cache_ttl: Duration,
    /// What becomes of a record for which nothing is found.
    pub(super) no_match: NoMatch,
    /// What becomes of a record for which several rows are found.
    pub(super) many: Many,
    /// The found columns to add. Default: all.
    pub(super) columns: Option<Vec<String>>,
    /// Goes in front of the name of each found column.
    pub(super) prefix: String,
    /// The key of the joined rows. Default: that of the incoming record.
    pub(super) key: Option<Vec<String>>,
}

impl Default for LookupOptions {
    fn default() -> Self {
        Self {
            table: None,
            concurrency: 8,
            batch_rows: None,
            cache: 0,
            cache_ttl: Duration::from_mins(10),
            no_match: NoMatch::default(),
            many: Many::default(),
            columns: None,
            prefix: String::new(),
            key: None,
        }
    }
}

impl LookupOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Looks up only the records of this table, given as `name` or `schema.name`. Others pass as they are.
    pub fn table(self, table: impl Into<String>) -> Self {
        Self { table: Some(table.into()), ..self }
    }

    /// How many lookups run at once. Default: 8.
    pub fn concurrency(self, lookups: u16) -> Self {
        Self { concurrency: lookups.max(1), ..self }
    }

    /// The most records in one of the source's batches, and so the most lookups whose work waits for one another.
    /// Default: 16 times the concurrency.
    pub fn batch_rows(self, rows: usize) -> Self {
        Self { batch_rows: Some(rows), ..self }
    }

    /// Remembers this many answers, within 64 MiB, and makes equal lookups that are under way only once.
    pub fn cache(self, answers: usize) -> Self {
        Self { cache: answers, ..self }
    }

    /// How long an answer is remembered. Default: 10 minutes.
    pub fn cache_ttl(self, cache_ttl: Duration) -> Self {
        Self { cache_ttl, ..self }
    }

    /// What becomes of a record for which nothing is found.
    pub fn no_match(self, no_match: NoMatch) -> Self {
        Self { no_match, ..self }
    }

    /// What becomes of a record for which several rows are found.
    pub fn many(self, many: Many) -> Self {
        Self { many, ..self }
    }

    /// Adds only these found columns, in this order. Default: all, in the order in which they appear.
    pub fn columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(columns.into_iter().map(Into::into).collect()), ..self }
    }

    /// Goes in front of the name of each found column.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The key of the joined rows, by their column names, or none if empty. Default: that of the incoming record.
    pub fn key(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { key: Some(columns.into_iter().map(Into::into).collect()), ..self }
    }
}
