//! What is remembered of a topic from one record to the next.

use std::collections::BTreeMap;

use super::connect::Schemas;
use super::shape::Version;

/// Who writes a topic.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Origin {
    #[default]
    Unknown,
    /// Our target, with the definitions at this index.
    Ours(usize),
    /// Anyone who leaves no definitions.
    Foreign,
}

#[derive(Default)]
pub(super) struct Topic {
    pub(super) name: String,
    /// Whether it is known by its name to hold no rows.
    pub(super) is_aside: bool,
    pub(super) origin: Origin,
    pub(super) keys: Schemas,
    pub(super) values: Schemas,
    /// The table of its latest record.
    pub(super) latest: Option<Latest>,
    /// Whether all its partitions have been searched for a row.
    pub(super) was_searched: bool,
    partitions: BTreeMap<i32, Partition>,
}

pub(super) struct Latest {
    /// The index of the table's shape.
    pub(super) shape: usize,
    /// The JSON of an event's schema and table.
    pub(super) source: (String, String),
    /// How its latest row was written, but for the schema.
    pub(super) version: Version,
}

#[derive(Clone, Default)]
pub(super) struct Partition {
    /// The definitions have been read for the records before this offset.
    pub(super) defined_until: i64,
    /// Whether the record before the present one has been seen.
    pub(super) is_known: bool,
    /// The key of the record before, if that was a delete event, and otherwise empty.
    pub(super) deleted: Vec<u8>,
}

impl Topic {
    pub(super) fn new(name: &str) -> Self {
        let is_aside = name.ends_with(super::definitions::SUFFIX) || name.starts_with("__debezium-heartbeat");
        Self { name: name.into(), is_aside, ..Self::default() }
    }

    #[inline]
    pub(super) fn partition(&mut self, index: i32) -> &mut Partition {
        self.partitions.entry(index).or_default()
    }
}
