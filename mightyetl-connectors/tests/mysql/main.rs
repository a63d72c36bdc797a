//! The MySQL connectors, against real MySQL and MariaDB.
#![cfg(feature = "mysql")]

mod carried;
#[cfg(feature = "sql")]
mod connections;
mod proof;
mod source;
mod support;
mod target;
#[cfg(feature = "sql")]
mod to_postgres;
