//! The `postgres` target, against real servers.

mod existing;
mod once;
mod rows;
mod schema;
mod support;
mod values;
