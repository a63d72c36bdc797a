//! Which tables, columns and rows the user asked for.

use mightyetl_core::Result;
pub use mightyetl_core::selection::Tables;
pub(super) use mightyetl_core::selection::{Pattern, Selection};

use super::Config;

/// Where a table is whose name has no schema.
pub(super) const DEFAULT_SCHEMA: &str = "public";

impl Config {
    pub(super) fn selection(&self) -> Result<Selection> {
        Selection::new(&self.tables, &self.exclude, DEFAULT_SCHEMA)?.matching(&self.match_schemas, &self.match_tables)
    }
}
