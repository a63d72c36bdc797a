//! The connectors, against real files and servers.

#[cfg(feature = "http")]
mod http;
#[cfg(all(feature = "sql", feature = "sqlite"))]
mod sql;
#[cfg(feature = "file")]
mod file;
#[cfg(feature = "script")]
mod script;
