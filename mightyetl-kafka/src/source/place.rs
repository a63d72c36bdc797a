//! How far a partition has been read, as a checkpoint stores it.

use std::fmt;
use std::sync::Arc;

use mightyetl_core::{Error, Lane, Offset, Position, Result, Shard};
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Partition {
    pub(super) topic: Arc<str>,
    pub(super) index: i32,
}

impl Partition {
    /// No topic has a `/` in its name.
    pub(super) fn lane(&self) -> Lane {
        format!("{}/{}", self.topic, self.index).into()
    }

    pub(super) fn of_lane(lane: &str) -> Option<Self> {
        let (topic, index) = lane.split_once('/')?;
        Some(Self { topic: topic.into(), index: index.parse().ok()? })
    }

    /// Checkpoints rest on this, so it can never change. A topic's partitions take turns from a shard of its own.
    pub(super) fn is_in(&self, shard: Option<Shard>) -> bool {
        let turn = u64::from(crc32c::crc32c(self.topic.as_bytes())) + self.index as u64;
        shard.is_none_or(|shard| turn % u64::from(shard.count) == u64::from(shard.index))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of the Kafka topic {}", self.index, self.topic)
    }
}

/// How far a partition is with the [truncate](super::truncate) that is its next record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Halt {
    /// It has reached the record with this checksum.
    Waiting(u32),
    /// The table has been emptied for that record.
    Emptied(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    /// The offset to read next.
    #[serde(skip)]
    pub(super) next: i64,
    /// The offset and timestamp of the last record read. Another record there shows that the topic was made anew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) last: Option<(i64, Option<i64>)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) halt: Option<Halt>,
    /// The latest truncate that it has passed, by its offset in partition 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) passed: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Only in the group's offsets, which outlive a checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    epoch: Option<u64>,
    #[serde(flatten)]
    place: Place,
}

impl Place {
    pub(super) fn at(next: i64) -> Self {
        Self { next, ..Self::default() }
    }

    pub(super) fn offset(&self) -> Offset {
        let step = match self.halt {
            None => 0,
            Some(Halt::Waiting(_)) => 1,
            Some(Halt::Emptied(_)) => 2,
        };
        Offset(self.next as u64, step)
    }

    pub(super) fn position(&self) -> Position {
        Position::new(self.offset(), self.text(None))
    }

    pub(super) fn of(position: &Position) -> Result<Self> {
        match serde_json::from_str(position.detail.as_deref().unwrap_or_default()) {
            Ok(Stored { version: FORMAT_VERSION, place, .. }) => Ok(Self { next: position.offset.0 as i64, ..place }),
            _ => Err(Error::fatal("the checkpoint has a Kafka position in a format unknown to this release")
                .with_remedy("run the release of mightyETL that wrote it, or a later one")),
        }
    }

    /// What goes with its offset in the consumer group.
    pub(super) fn note(&self, epoch: u64) -> String {
        self.text(Some(epoch))
    }

    /// `None` for what another program, or a run before the pipeline started over, has committed.
    pub(super) fn of_note(next: i64, note: &str, epoch: u64) -> Option<Self> {
        let stored: Stored = serde_json::from_str(note).ok()?;
        (stored.version == FORMAT_VERSION && stored.epoch == Some(epoch)).then_some(Self { next, ..stored.place })
    }

    fn text(&self, epoch: Option<u64>) -> String {
        serde_json::to_string(&Stored { version: FORMAT_VERSION, epoch, place: *self }).expect("a place is JSON")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_we_write() {
        let detail = r#"{"version":1,"last":[6,1700000000000],"halt":{"waiting":99},"passed":2}"#;
        let (last, halt) = (Some((6, Some(1_700_000_000_000))), Some(Halt::Waiting(99)));
        let place = Place { next: 8, last, halt, passed: Some(2) };
        assert_eq!(place.position(), Position::new(Offset(8, 1), detail));
        assert_eq!(Place::of(&place.position()).unwrap(), place);
        assert!(Place::of(&Position::new(8, r#"{"version":2}"#)).is_err());

        let note = r#"{"version":1,"epoch":3,"passed":2}"#;
        assert_eq!(Place::of_note(5, note, 3).unwrap().note(3), note);
        assert_eq!([Place::of_note(5, note, 4), Place::of_note(5, "", 3)], [None, None]);
    }

    #[test]
    fn partitions_keep_their_shards() {
        // The CRC-32C of this name is 0xe3069283.
        let shard_of = |index| {
            let partition = Partition { topic: "123456789".into(), index };
            (0..4).filter(|&index| partition.is_in(Some(Shard { index, count: 4 }))).collect::<Vec<_>>()
        };
        assert_eq!([0, 1, 2, 3, 4].map(shard_of), [[3], [0], [1], [2], [3]]);
    }
}
