//! Where each partition is read from. A position that can no longer be reached is an error, never a quiet start.

use std::ops::Range;

use mightyetl_core::{Batch, Checkpoint, Error, Feed, Offset, Result, Resume};
use schemars::JsonSchema;
use serde::Deserialize;

use super::desk::Bounds;
use super::place::{Partition, Place};

/// The lane of a target that has started at the latest records. A partition that it lacks has come since.
const STARTED: &str = "started";
const START_OVER: &str = "empty the targets and start over with `mightyetl run FILE --again`";

/// Where the first run begins. Partitions and topics that appear later are always read from their start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// At the oldest record that the brokers keep.
    #[default]
    Earliest,
    /// After the newest record.
    Latest,
}

/// The place of each partition at the start of an attempt.
pub(super) async fn places(
    from: &Resume,
    bounds: Bounds,
    start: Start,
    out: &Feed,
) -> Result<Vec<(Partition, Place, Range<i64>)>> {
    let is_new = |held: &Checkpoint| held.lanes().next().is_none();
    let skips = start == Start::Latest && !out.context().is_preview() && from.checkpoints().any(is_new);
    let (mut places, mut pinned) = (Vec::new(), Batch::new(STARTED));
    for (partition, offsets) in bounds {
        let lane = partition.lane();
        let place = if skips {
            // A new target begins where the others are.
            let older = || from.checkpoints().filter(|held| !is_new(held));
            match older().map(|held| held.get(&lane)).min_by_key(|position| position.map(|it| it.offset)) {
                Some(Some(position)) => within(Place::of(position)?, &partition, &offsets)?,
                Some(None) => Place::at(offsets.start),
                None => Place::at(offsets.end),
            }
        } else {
            resumed(from, &partition, &offsets)?.unwrap_or(Place::at(offsets.start))
        };
        if skips {
            pinned.mark(lane, place.position());
        }
        places.push((partition, place, offsets));
    }
    if skips {
        pinned.mark(STARTED, Offset::default());
        out.send(pinned).await?;
        out.flush().await?;
    }
    Ok(places)
}

/// The place that every target has reached, if each has one.
pub(super) fn resumed(from: &Resume, partition: &Partition, offsets: &Range<i64>) -> Result<Option<Place>> {
    let lane = partition.lane();
    if from.furthest(&lane).is_some_and(|position| position.offset.0 > offsets.end as u64) {
        return Err(made_anew(partition));
    }
    from.position(&lane).map(|position| within(Place::of(position)?, partition, offsets)).transpose()
}

fn within(place: Place, partition: &Partition, offsets: &Range<i64>) -> Result<Place> {
    if place.next > offsets.end {
        Err(made_anew(partition))
    } else if place.next < offsets.start {
        let (first, last) = (place.next, offsets.start - 1);
        Err(Error::fatal(format!("the offsets {first} to {last} of {partition} were removed before they were read"))
            .with_remedy(format!("raise the topic's retention; then {START_OVER}")))
    } else {
        Ok(place)
    }
}

pub(super) fn made_anew(partition: &Partition) -> Error {
    Error::fatal(format!("{partition} lacks records that were read from it: it was made anew, or a broker lost them"))
        .with_remedy(START_OVER)
}
