//! Change data capture and ETL as a library.
//!
//! A [`Pipeline`] moves [`Batch`]es from a [`Source`], through [`Transform`]s, to [`Target`]s, and resumes from their
//! [`Checkpoint`]s. Build one in code, or load one from a descriptor with [`registry`].
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `postgres` (default) | `PgSource` and `PgTarget` |
//! | `kafka` (default) | `KafkaTarget`, and compiles librdkafka |
//! | `kafka-ssl`, `kafka-ssl-vendored` | TLS and SCRAM for Kafka, on the system's OpenSSL or a bundled one |
//! | `kafka-gssapi` | Kerberos for Kafka |
//! | `batches` | `postgres::batches`: atomic batches of JSON records, and durable jobs |
//! | `server` | `server`: the HTTP service, and with `cli` the command `mightyetl serve` |
//! | `cli` | The `mightyetl` program |
//! | `full` | `cli`, `server`, every connector and `kafka-ssl` |

#[cfg(feature = "server")]
pub mod server;

pub use mightyetl_core::*;
#[cfg(feature = "kafka")]
pub use mightyetl_kafka::{self as kafka, KafkaTarget};
#[cfg(feature = "postgres")]
pub use mightyetl_pg::{self as postgres, PgSource, PgTarget};

/// The descriptor `type`s of the enabled features. An application can add its own.
pub fn registry() -> Registry {
    let registry = Registry::new().step("outbox", Outbox::checked).step("rules", Rules::checked);
    let registry = registry.target("stdout", Ok::<Stdout, _>);
    #[cfg(feature = "postgres")]
    let registry = registry.source("postgres", Ok::<PgSource, _>).target("postgres", Ok::<PgTarget, _>);
    #[cfg(feature = "kafka")]
    let registry = registry.target("kafka", Ok::<KafkaTarget, _>);
    registry
}

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "postgres"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/admission.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/memory-replica.md")]
struct Manual;

#[cfg(all(doctest, feature = "batches"))]
#[doc = include_str!("../docs/batches.md")]
struct Batches;
