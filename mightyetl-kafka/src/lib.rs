//! Apache Kafka for mightyETL.
//!
//! [`KafkaTarget`] delivers exactly once by default: each commit is a Kafka transaction that carries the checkpoint.
//! Its topics, keys and events are Debezium's, so that existing consumers keep working.
//!
//! The crate features `ssl` and `ssl-vendored` add TLS and SCRAM, `gssapi` adds Kerberos, and `avro` the client
//! for a [`SchemaRegistry`].

mod avro;
mod client;
mod format;
mod producer;
mod target;

pub use avro::SchemaRegistry;
pub use format::{Decimals, Format};
pub use target::{Delivery, KafkaLetters, KafkaTarget};
