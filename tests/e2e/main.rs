//! The `mightyetl` program against real servers.

mod cli;
mod consumer;
mod debezium;
mod exactly_once;
mod load;
mod resume;
mod standby;
mod support;
mod topics;
