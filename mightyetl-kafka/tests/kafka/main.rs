//! The Kafka target against a real broker.

#[cfg(feature = "avro")]
mod avro;
mod checkpoints;
mod delivery;
mod records;
mod rejects;
mod settings;
mod shards;
mod support;
mod topics;
