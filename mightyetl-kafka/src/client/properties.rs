//! The user's own librdkafka properties. Any value may be a secret, so none is ever shown.

use std::collections::BTreeMap;
use std::fmt;

use mightyetl_core::{Error, Result};
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use serde::{Deserialize, Deserializer};

/// Second names of properties that have a default or a rule here.
const ALIASES: [(&str, &str); 6] = [
    ("sasl.mechanisms", "sasl.mechanism"),
    ("request.required.acks", "acks"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("compression.codec", "compression.type"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
];

/// Properties that the guarantees rest on: the values that keep them, and why.
const GUARDED: [(&str, &[&str], &str); 8] = [
    ("acks", &["all", "-1"], "a record is safe only once every in-sync replica has it"),
    ("enable.idempotence", &["true", "t", "1"], "retries would repeat and reorder records"),
    ("transactional.id", &[], "it is made from the pipeline's name and `topic_prefix`"),
    ("bootstrap.servers", &[], "the brokers are set with `brokers`"),
    ("isolation.level", &["read_committed"], "an aborted record must never be read"),
    ("queuing.strategy", &["fifo"], "records must stay in order"),
    ("test.mock.num.brokers", &[], "records would never reach the brokers"),
    (
        "partitioner",
        &["murmur2_random", "murmur2", "consistent_random", "consistent", "fnv1a_random", "fnv1a"],
        "the changes of one key must share a partition",
    ),
];

/// Properties that a source sets itself, and why.
const CONSUMERS_OWN: [(&str, &str); 6] = [
    ("group.id", "the group is set with `group`"),
    ("auto.offset.reset", "the first position is set with `start`"),
    ("enable.auto.commit", "positions are kept by the targets"),
    ("enable.partition.eof", "the source finds the ends itself"),
    ("partition.assignment.strategy", "shards are dealt out with `cooperative-sticky`"),
    ("group.protocol", "the group uses the classic protocol"),
];

#[derive(Clone, Default)]
pub(crate) struct Properties(BTreeMap<String, String>);

impl Properties {
    pub(crate) fn set(&mut self, name: &str, value: String) {
        // librdkafka also takes a topic's properties with `topic.` in front.
        let bare = name.strip_prefix("topic.").filter(|bare| !bare.starts_with("metadata.") && *bare != "blacklist");
        let name = bare.unwrap_or(name);
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| usual);
        self.0.insert(name.into(), value);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn number(&self, name: &str) -> Result<Option<usize>> {
        self.0.get(name).map(|value| value.parse().map_err(|_| invalid(name))).transpose()
    }

    /// Every property that would break a guarantee, or that librdkafka does not take.
    pub(crate) fn problems(&self) -> impl Iterator<Item = Error> {
        self.iter().filter_map(|(name, value)| match GUARDED.iter().find(|(guarded, ..)| *guarded == name) {
            Some((_, allowed, why)) => {
                (!allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(value))).then(|| guarded(name, why))
            }
            None => {
                let config = rdkafka::ClientConfig::new().set(name, value).create_native_config();
                config.err().map(|error| self.refusal(error))
            }
        })
    }

    /// Every further property that a source cannot leave to the user.
    pub(crate) fn consumer_problems(&self) -> impl Iterator<Item = Error> {
        let set = CONSUMERS_OWN.iter().filter(|(name, _)| self.0.contains_key(*name));
        set.map(|(name, why)| guarded(name, why))
    }

    /// Rewords librdkafka's refusal of a configuration, which quotes values.
    pub(super) fn refusal(&self, error: KafkaError) -> Error {
        const NOT_BUILT: [&str; 3] = ["not supported in this build", "not available at build time", "No provider for"];
        let text = error.to_string();
        if NOT_BUILT.iter().any(|words| text.contains(words)) {
            return Error::config("the Kafka properties ask for TLS or a SASL mechanism that this build lacks")
                .with_remedy("build with the crate feature `ssl` for TLS and SCRAM, or `gssapi` for Kerberos");
        }
        match error {
            KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, _, name, _) => {
                Error::config(format!("librdkafka has no property `{name}`"))
                    .with_remedy("use the name in librdkafka's CONFIGURATION.md; some differ from the Java client's")
            }
            KafkaError::ClientConfig(_, _, name, _) => invalid(&name),
            _ => {
                // A shorter value is no secret, and would match inside ordinary words.
                let values = self.0.values().filter(|value| value.len() > 3);
                let text = values.fold(text, |text, value| text.replace(value, "..."));
                Error::config(format!("librdkafka refuses the Kafka properties: {text}"))
                    .with_remedy("correct `properties`")
            }
        }
    }
}

fn guarded(name: &str, why: &str) -> Error {
    Error::config(format!("the Kafka property `{name}` cannot be set like this: {why}"))
        .with_remedy("remove it from `properties`")
}

fn invalid(name: &str) -> Error {
    Error::config(format!("the Kafka property `{name}` has a value that librdkafka does not take"))
        .with_remedy("see librdkafka's CONFIGURATION.md for its range")
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl<'de> Deserialize<'de> for Properties {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a Kafka property must be text, a number or a boolean")]
        enum Scalar {
            Text(String),
            Flag(bool),
            Number(serde_json::Number),
        }
        let mut properties = Self::default();
        for (name, value) in BTreeMap::<String, Scalar>::deserialize(deserializer)? {
            let value = match value {
                Scalar::Text(text) => text,
                Scalar::Flag(flag) => flag.to_string(),
                Scalar::Number(number) => number.to_string(),
            };
            properties.set(&name, value);
        }
        Ok(properties)
    }
}
