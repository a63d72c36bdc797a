//! Batches and jobs on a real Postgres.
#![cfg(feature = "batches")]

mod jobs;
mod loader;
mod migrations;
mod pool;
mod support;
