//! The Kafka target and source against a real broker.

#[cfg(feature = "avro")]
mod avro;
mod checkpoints;
mod delivery;
mod events;
mod records;
mod rejects;
mod settings;
mod shards;
mod source;
mod support;
mod topics;
