//! PostgreSQL for mightyETL.

#[cfg(feature = "batches")]
pub mod batches;
mod clock;
mod connect;
mod error;
mod establish;
mod letters;
mod link;
mod lsn;
mod pgoutput;
mod proof;
mod query;
mod ranges;
mod reader;
mod replication;
mod settings;
mod source;
mod sql;
mod target;
#[cfg(test)]
mod testing;
mod tls;

pub use connect::Connection;
pub use letters::PgLetters;
pub use lsn::Lsn;
pub use query::{Description, Query};
pub use settings::Settings;
pub use source::{Mode, OnDrift, PgSource, Publish, Tables};
pub use target::{Ddl, ExistingRows, PgTarget, SchemaChanges};
