//! The `postgres` target, against real servers.

mod existing;
mod once;
mod rejects;
mod rows;
mod schema;
mod shards;
mod support;
mod values;
