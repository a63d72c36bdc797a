//! The Kafka target against a real broker.

mod checkpoints;
mod delivery;
mod records;
mod rejects;
mod settings;
mod support;
mod topics;
