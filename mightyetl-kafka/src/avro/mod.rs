//! Avro in Confluent's wire format: a zero byte, a schema's id in four bytes, and the value.
//!
//! This module talks to the schema registry and reads values. `format::avro` writes them.

mod binary;
#[cfg(feature = "avro")]
mod http;
mod read;
mod registry;
mod schema;
#[cfg_attr(not(feature = "avro"), expect(dead_code))]
mod settings;
#[cfg(test)]
mod tests;
mod view;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mightyetl_core::{Error, ErrorKind, Result};

pub(crate) use self::binary::Binary;
pub(crate) use self::registry::Registry;
pub use self::settings::SchemaRegistry;
use self::view::View;

/// The property of a field that holds its column's name, if Avro does not allow that name.
pub(crate) const COLUMN_NAME: &str = "mightyetl.name";
/// How long the registry is not asked again about an id that was of no use.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);

/// Whether a key or a value starts as the wire format does. No JSON does.
pub(crate) fn is_framed(bytes: &[u8]) -> bool {
    unframe(bytes).is_some()
}

fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, value) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), value))
}

/// Turns Avro into Kafka Connect's JSON, so that one decoder knows what events and logical types mean.
pub(crate) struct Reader {
    registry: Registry,
    views: HashMap<u32, View>,
    refusals: HashMap<u32, (Error, Instant)>,
}

impl Reader {
    /// It connects to nothing yet.
    pub(crate) fn new(registry: &SchemaRegistry) -> Result<Self> {
        Ok(Self { registry: Registry::new(registry)?, views: HashMap::new(), refusals: HashMap::new() })
    }

    /// Whether the registry answers, and admits us.
    pub(crate) async fn check(&self) -> Result<()> {
        self.registry.check().await
    }

    /// Whether these bytes need no [`learn`](Self::learn).
    #[inline]
    pub(crate) fn knows(&self, bytes: &[u8]) -> bool {
        unframe(bytes).is_none_or(|(id, _)| {
            self.views.contains_key(&id) || self.refusals.get(&id).is_some_and(|(_, at)| at.elapsed() < REFUSAL_LASTS)
        })
    }

    /// Fetches the schema of these bytes. What is the record's own fault is left for [`json`](Self::json) to say.
    pub(crate) async fn learn(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((id, _)) = unframe(bytes).filter(|_| !self.knows(bytes)) else { return Ok(()) };
        // Garbage has any number of ids. A refusal outlives its time, for a record that is about to be read.
        self.refusals.retain(|_, (_, at)| at.elapsed() < 60 * REFUSAL_LASTS);
        match self.registry.schema(id).await.and_then(|schema| View::new(&schema)) {
            Ok(view) => _ = self.views.insert(id, view),
            Err(error) if error.kind() == ErrorKind::Record => {
                self.refusals.insert(id, (error.context(format!("schema {id}")), Instant::now()));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Appends `{"schema":...,"payload":...}`.
    pub(crate) fn json(&self, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let (id, value) =
            unframe(bytes).ok_or_else(|| Error::record("the record is not in Confluent's wire format"))?;
        match (self.views.get(&id), self.refusals.get(&id)) {
            (Some(view), _) => view.json(value, out).map_err(|flaw| {
                Error::record(format!("cannot read the record as Avro of schema {id}: {flaw}"))
                    .with_remedy("check that `schema_registry` is the one that the topic's producers use")
            }),
            (None, Some((refusal, _))) => Err(refusal.clone()),
            (None, None) => Err(Error::transient(format!("schema {id} has not been fetched"))),
        }
    }
}

#[cfg(not(feature = "avro"))]
mod http {
    use mightyetl_core::{Error, Result};

    pub(super) enum Client {}

    impl Client {
        pub(super) fn new(_: &super::SchemaRegistry) -> Result<Self> {
            Err(Error::config("this build has no client for a schema registry")
                .with_remedy("build it with the feature `avro`"))
        }

        pub(super) async fn send(&self, _: &[&str], _: Option<String>) -> Result<(u16, Vec<u8>)> {
            match *self {}
        }
    }
}
