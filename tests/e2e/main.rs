//! The `mightyetl` program against real servers.

mod cli;
mod consumer;
mod debezium;
mod exactly_once;
mod load;
mod memory_replica;
mod pgbench;
mod proof;
mod resume;
mod rules;
#[cfg(feature = "server")]
mod service;
mod standby;
mod support;
mod topics;
