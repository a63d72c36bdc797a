//! Avro, with a real schema registry and Confluent's Python client.

mod reading;
mod registry;
mod writing;

use mightyetl_kafka::{Format, KafkaTarget, SchemaRegistry};
use mightyetl_test_servers::Apicurio;

use crate::support::{brokers, target};

fn avro_with(registry: impl Into<SchemaRegistry>) -> KafkaTarget {
    target().format(Format::Avro).schema_registry(registry).partitions(1)
}

fn avro() -> KafkaTarget {
    avro_with(Apicurio::shared().url())
}

/// Runs a program after `client.py`, with `NAME` defined.
#[track_caller]
fn python(name: &str, program: &str) -> String {
    let (brokers, registry) = (brokers(), Apicurio::shared().url());
    let names = format!("NAME, BROKERS, REGISTRY = {name:?}, {brokers:?}, {registry:?}");
    mightyetl_test_servers::python(&[&names, include_str!("client.py"), program].join("\n"))
}
