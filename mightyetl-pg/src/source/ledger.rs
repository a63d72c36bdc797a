//! What the source keeps in the checkpoint about itself and each table. These types are a stored format.
//!
//! Targets commit on their own, so after a crash their ledgers can differ. Every change to the ledger is therefore
//! made between two flushes: a state that any target holds was reached by all, and the furthest one is the truth.

use std::collections::{BTreeMap, BTreeSet};

use mightyetl_core::{Batch, Checkpoint, Error, Feed, Lane, Offset, Position, Result, Resume, TableName};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::drift::Footprint;

const FORMAT_VERSION: u32 = 1;
const HEADER_LANE: &str = "postgres";
const TABLE_PREFIX: &str = "table:";
/// Starts the lanes that last only while a table is on its way to being live.
const PASSING_PREFIX: &str = "copy:";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Header {
    version: u32,
    /// `None` in `mode: copy`.
    pub(super) slot: Option<String>,
    pub(super) made_slot: bool,
    /// The patterns of the last run. A new table that one of them matches was created since, and has to be copied.
    pub(super) patterns: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    name: TableName,
    pub(super) stage: Stage,
    pub(super) footprint: Footprint,
    /// The key's columns, for rows that were logged under a definition that the catalog no longer has.
    pub(super) key: Vec<String>,
    /// How many requests to copy it again have been heeded.
    pub(super) requests: u64,
    /// The copy has the transactions that commit before this, so the stream leaves them out.
    pub(super) from: u64,
    /// A resumed copy has, in some of its rows, the transactions that commit before this.
    pub(super) overlap_until: u64,
    /// Stands for the announcement after which the targets were told that it is ready, since its last copy.
    pub(super) ready: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    /// To be copied, after it is emptied in the targets if `wipe` is set.
    Pending {
        wipe: bool,
    },
    Copying(Plan),
    /// Copied while the stream ran on without it. Its changes before `at` are read again, into a lane of their own.
    Joining {
        at: u64,
        round: u64,
    },
    Live,
    /// No longer read. The targets still have its rows.
    Left,
}

/// How a table is copied. It is durable before the first row is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Plan {
    /// With the table's OID, tells this copy's lanes from those of any other.
    pub(super) round: u64,
    pub(super) wipe: bool,
    /// The last key of each range but the final one.
    pub(super) bounds: Vec<Vec<String>>,
}

impl Plan {
    pub(super) fn lane(&self, oid: u32, range: usize) -> Lane {
        format!("{PASSING_PREFIX}{}:{oid}:{range}", self.round).into()
    }
}

pub(super) fn wipe_lane(round: u64) -> Lane {
    format!("{PASSING_PREFIX}{round}:wipe").into()
}

pub(super) fn catch_up_lane(round: u64) -> Lane {
    format!("{PASSING_PREFIX}{round}:catch-up").into()
}

impl Entry {
    pub(super) fn new(name: TableName, stage: Stage, footprint: Footprint, key: Vec<String>, requests: u64) -> Self {
        Self { name, stage, footprint, key, requests, from: 0, overlap_until: 0, ready: None }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) header: Option<Header>,
    pub(super) tables: BTreeMap<TableName, Entry>,
    /// Counts the changes. It is the offset of each lane that the last one wrote.
    revision: u64,
}

impl Ledger {
    pub(super) fn load(from: &Resume) -> Result<Self> {
        let mut ledger = Self { header: header(from)?, ..Self::default() };
        for lane in lanes(from).iter().filter(|lane| lane.starts_with(TABLE_PREFIX) || ***lane == *HEADER_LANE) {
            let position = from.furthest(lane).expect("a target holds this lane");
            ledger.revision = ledger.revision.max(position.offset.0);
            if lane.starts_with(TABLE_PREFIX) {
                let entry: Entry = decode(position)?;
                ledger.tables.insert(entry.name.clone(), entry);
            }
        }
        Ok(ledger)
    }

    /// Whether one target holds nothing although rows may have been copied to another.
    pub(super) fn has_newcomer(&self, from: &Resume) -> bool {
        self.tables.values().any(|entry| entry.from > 0) && from.position(HEADER_LANE).is_none()
    }

    pub(super) fn set_header(&mut self, slot: Option<String>, made_slot: bool, patterns: Vec<String>) {
        let made_slot = made_slot || self.header.as_ref().is_some_and(|header| header.made_slot);
        self.header = Some(Header { version: FORMAT_VERSION, slot, made_slot, patterns });
    }

    /// A number that no earlier round of copying had.
    pub(super) fn next_round(&self) -> u64 {
        self.revision + 1
    }

    pub(super) fn any(&self, stage: impl Fn(&Stage) -> bool) -> bool {
        self.tables.values().any(|entry| stage(&entry.stage))
    }

    pub(super) fn has_copies(&self) -> bool {
        self.any(|stage| matches!(stage, Stage::Pending { .. } | Stage::Copying(_)))
    }

    /// Makes the ledger, and one more position if given, durable in every target. It writes only what they lack.
    pub(super) async fn save(&mut self, out: &Feed, also: Option<(&str, Position)>) -> Result<()> {
        let held = out.durable().borrow().clone();
        let header = self.header.iter().map(|header| (Lane::from(HEADER_LANE), encode(header)));
        let tables = self.tables.iter().map(|(name, entry)| (format!("{TABLE_PREFIX}{name}").into(), encode(entry)));
        let is_held = |lane: &str, detail: &str| {
            held.checkpoints().all(|held| held.get(lane).and_then(|at| at.detail.as_deref()) == Some(detail))
        };
        let changed: Vec<_> = header.chain(tables).filter(|(lane, detail)| !is_held(lane, detail)).collect();
        if changed.is_empty() && also.is_none() {
            return Ok(());
        }

        out.flush().await?;
        self.revision += 1;
        let mut batch = Batch::new(HEADER_LANE);
        changed
            .into_iter()
            .for_each(|(lane, detail)| batch.mark(lane, Position::new(Offset(self.revision, 0), detail)));
        also.into_iter().for_each(|(lane, position)| batch.mark(lane, position));
        let (in_use, held) = (self.passing_lanes(), lanes(&out.durable().borrow()));
        let finished = held.into_iter().filter(|lane| lane.starts_with(PASSING_PREFIX) && !in_use.contains(lane));
        finished.for_each(|lane| batch.forget(lane));
        for (name, entry) in &self.tables {
            let lane = Checkpoint::left_behind_lane(name);
            match entry.stage {
                Stage::Pending { wipe: true } | Stage::Copying(Plan { wipe: true, .. }) => {
                    batch.mark(lane, Offset::default());
                }
                _ => batch.forget(lane),
            }
        }
        out.send(batch).await?;
        out.flush().await
    }

    fn passing_lanes(&self) -> BTreeSet<Lane> {
        let mut lanes = BTreeSet::new();
        for entry in self.tables.values() {
            match &entry.stage {
                Stage::Copying(plan) => {
                    lanes.extend((0..=plan.bounds.len()).map(|range| plan.lane(entry.footprint.oid, range)));
                    lanes.insert(wipe_lane(plan.round));
                }
                Stage::Joining { round, .. } => _ = lanes.insert(catch_up_lane(*round)),
                Stage::Pending { .. } | Stage::Live | Stage::Left => {}
            }
        }
        lanes
    }
}

pub(super) fn made_slot(held: &Resume, slot: &str) -> Result<bool> {
    Ok(header(held)?.is_some_and(|header| header.made_slot && header.slot.as_deref() == Some(slot)))
}

fn header(from: &Resume) -> Result<Option<Header>> {
    match from.furthest(HEADER_LANE).map(decode::<Header>).transpose()? {
        Some(header) if header.version != FORMAT_VERSION => {
            Err(Error::fatal(format!("the checkpoint has Postgres format {}, unknown to this release", header.version))
                .with_remedy("run the release of mightyETL that wrote it, or a later one"))
        }
        header => Ok(header),
    }
}

fn lanes(held: &Resume) -> BTreeSet<Lane> {
    held.checkpoints().flat_map(|held| held.lanes()).map(|(lane, _)| lane.clone()).collect()
}

pub(super) fn encode(detail: &impl Serialize) -> String {
    serde_json::to_string(detail).expect("plain data")
}

pub(super) fn decode<T: DeserializeOwned>(position: &Position) -> Result<T> {
    serde_json::from_str(position.detail.as_deref().unwrap_or_default()).map_err(|_| {
        Error::fatal("the checkpoint is damaged, or is not from a Postgres source")
            .with_remedy("start over with `mightyetl run FILE --again`")
    })
}
