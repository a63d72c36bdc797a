//! Connectors for mightyETL, each behind the feature of its name.

#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "sql")]
pub mod sql;
#[cfg(feature = "sqlite")]
pub mod sqlite;
#[cfg(feature = "file")]
pub mod file;
#[cfg(feature = "script")]
pub mod script;
