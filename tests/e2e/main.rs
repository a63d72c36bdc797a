//! The `mightyetl` program against real servers.

mod cli;
mod consumer;
#[cfg(feature = "full")]
mod dead_letters;
mod debezium;
#[cfg(feature = "full")]
mod ease;
#[cfg(all(feature = "file", feature = "http", feature = "script", feature = "sql"))]
mod declarative;
mod exactly_once;
#[cfg(feature = "file")]
mod files;
mod load;
mod memory_replica;
mod pgbench;
mod proof;
mod resume;
mod rules;
#[cfg(feature = "server")]
mod service;
mod standby;
mod steps;
mod support;
mod topics;
