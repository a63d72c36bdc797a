//! The MySQL connectors, against real MySQL and MariaDB.
#![cfg(feature = "mysql")]

#[cfg(feature = "sql")]
mod connections;
mod proof;
mod source;
mod support;
#[cfg(feature = "wip-target")]
mod target;
#[cfg(feature = "sql")]
mod to_postgres;
