//! The `mightyetl` program against real servers.

mod cli;
mod debezium;
mod support;
