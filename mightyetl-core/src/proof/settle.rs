//! Tells real differences from lag, and mends them.
//!
//! A suspect is read in the target and then in the source. Once the target's checkpoint has passed that moment, both
//! are read again. If neither was written in between, the target has had every change to the row and no later one, so
//! a difference is real. Equal values would not show that, as a row can change and change back, so versions are
//! compared. The target's counts too: a row that the source lacks both times has no version there, and may have come
//! and gone.
//!
//! Not every server has versions. Where no end that has the row gives one, it is enough that the source's log has
//! stood still. Failing that, the row must be found the same again and again. One that flips between two states at
//! random passes each such look with a chance of a quarter at most.
//!
//! A repair holds off the pipeline and looks once more. A row that is still untouched at both ends is what the source
//! had at the target's checkpoint, so each change that the pipeline brings later finds the state that it expects.

use std::collections::HashMap;

use super::compare::{Comparison, End, Suspects};
use super::sink::{Checksum, Seen};
use super::{Copies, Difference, Fix, Key, Mismatch, Selection, TableReport};
use crate::{Error, Result};

/// How often a row is given the chance to hold still.
const CHANCES: u32 = 5;
/// How often in a row it must hold still if nothing but its values says that it has.
const STILL_LOOKS: u32 = 16;
const REPAIR_ATTEMPTS: usize = 3;
/// How many rows are held in memory, and written under one lock.
const REPAIR_ROWS: usize = 250;
const KEYS_A_QUERY: usize = 1000;

/// What one end holds under an id, and in which version.
#[derive(Clone, Copy, Default, PartialEq)]
struct State {
    checksum: Checksum,
    version: u64,
}

/// The rows of one end under one id.
#[derive(Default)]
struct Found {
    state: State,
    /// Only for a repair.
    copies: Copies,
    /// Whether the source or a step rejects one.
    is_rejected: bool,
    /// Why the target cannot hold one.
    refusal: Option<Error>,
}

/// It has every id that was asked for.
type Findings = HashMap<u64, Found>;

#[derive(Clone)]
struct Sighting {
    id: u64,
    key: Key,
    source: State,
    target: State,
    refusal: Option<Error>,
    /// How many looks have found it changed, and how many since then have not.
    changes: u32,
    still: u32,
}

impl Sighting {
    fn difference(self, repaired: bool) -> Difference {
        let (wanted, held) = (self.source.checksum.rows, self.target.checksum.rows);
        let kind = match wanted.cmp(&held) {
            std::cmp::Ordering::Greater => Mismatch::Missing,
            std::cmp::Ordering::Less => Mismatch::Extra,
            std::cmp::Ordering::Equal => Mismatch::Different,
        };
        Difference { key: self.key, kind, rows: wanted.abs_diff(held).max(1), repaired, rejected: self.refusal }
    }
}

/// The suspects that were not found equal.
#[derive(Default)]
struct Verdicts {
    differing: Vec<Sighting>,
    unsettled: Vec<Sighting>,
}

impl Comparison<'_> {
    /// Reports what becomes of the suspects.
    pub(super) async fn judge(&self, suspects: Suspects, report: &mut TableReport) -> Result<()> {
        let Verdicts { differing: mut found, unsettled } = self.settle(suspects).await?;
        report.unsettled += unsettled.len() as u64;
        let mut left = keys(&found);
        let repaired = if self.repair { self.repair(found.clone(), &mut left).await } else { Ok(()) };
        // Shorter first puts whole numbers in order.
        found.sort_by_cached_key(|row| row.key.iter().map(|text| (text.len(), text.clone())).collect::<Vec<_>>());
        for row in found {
            let repaired = !left.contains_key(&row.id);
            report.add(row.difference(repaired));
        }
        repaired.map_err(|error| error.context("cannot repair"))
    }

    async fn settle(&self, suspects: Suspects) -> Result<Verdicts> {
        let mut open = self.look(suspects).await?;
        open.retain(|_, row| row.source.checksum != row.target.checksum);
        let versions = [self.source.layout().has_versions, self.target.layout().has_versions];
        let mut verdicts = Verdicts::default();
        while !open.is_empty() {
            let goal = self.lag.catch_up(self.tables()).await?;
            let again = self.look(keys(open.values())).await?;
            // The table may have been emptied for a new copy in the meantime.
            self.lag.reached(self.tables()).await?;
            let is_sure = versions == [true; 2] || self.lag.goal().await? == goal;
            let earlier = std::mem::take(&mut open);
            for (id, mut now) in again {
                let before = &earlier[&id];
                if [before.source.checksum, now.source.checksum].contains(&now.target.checksum) {
                    continue;
                }
                let held_still = (before.source, before.target) == (now.source, now.target);
                (now.changes, now.still) =
                    if held_still { (before.changes, before.still + 1) } else { (before.changes + 1, 0) };
                // Without a key, one copy's version says nothing of another that comes and goes.
                let has_version = !self.route.result.key.is_empty()
                    && [now.source, now.target].iter().zip(versions).any(|(it, has)| has && it.checksum.rows > 0);
                if held_still && (is_sure || has_version || now.still >= STILL_LOOKS) {
                    verdicts.differing.push(now);
                } else if now.changes >= CHANCES {
                    verdicts.unsettled.push(now);
                } else {
                    open.insert(id, now);
                }
            }
        }
        Ok(verdicts)
    }

    /// Reads the suspects. It leaves out those that the source or a step rejects, which the scan has reported, and of
    /// which the target may rightly hold an earlier version.
    async fn look(&self, suspects: Suspects) -> Result<HashMap<u64, Sighting>> {
        if suspects.is_empty() {
            return Ok(HashMap::new());
        }
        let (sources, targets) = self.find_both(&suspects, false).await?;
        let sightings = suspects.into_iter().filter(|(id, _)| !sources[id].is_rejected).map(|(id, key)| {
            let (source, target, refusal) = (sources[&id].state, targets[&id].state, sources[&id].refusal.clone());
            (id, Sighting { id, key, source, target, refusal, changes: 0, still: 0 })
        });
        Ok(sightings.collect())
    }

    /// The source is never seen at an earlier state than the target.
    async fn find_both(&self, suspects: &Suspects, values: bool) -> Result<(Findings, Findings)> {
        let target = self.find(End::Target, suspects, values).await?;
        self.lag.source.await_commits().await?;
        Ok((self.find(End::Source, suspects, values).await?, target))
    }

    async fn find(&self, end: End, suspects: &Suspects, values: bool) -> Result<Findings> {
        let (all, columns) = (Vec::from_iter(suspects), self.key_columns(end));
        let mut findings = Findings::new();
        for part in all.chunks(if self.terms.by_key { KEYS_A_QUERY } else { usize::MAX }) {
            // The id decides, as a server may take keys for equal that are not the same.
            let mut found: Findings = part.iter().map(|(id, _)| (**id, Found::default())).collect();
            let mut visit = |seen: Seen<'_>| match seen {
                Seen::Row(row) => {
                    let Some(Found { state, copies, refusal, .. }) = found.get_mut(&row.id) else { return };
                    state.checksum.add(row.hash);
                    state.version = state.version.wrapping_add(row.version);
                    if end == End::Source {
                        *refusal = self.target.refusal(row.row);
                    }
                    if values {
                        copies.count += 1;
                        copies.values = row.row.cells().map(|cell| cell.value().map(str::to_owned)).collect();
                        copies.places.extend(row.place.filter(|_| end == End::Target).cloned());
                    }
                }
                Seen::Rejected(known, _) => {
                    if let Some(found) = known.and_then(|(id, _)| found.get_mut(&id)) {
                        found.is_rejected = true;
                    }
                }
            };
            let keys: Vec<_> = part.iter().map(|(_, key)| *key).collect();
            let keys = self.terms.by_key.then_some(&*keys);
            self.read(end, Selection::Suspects { columns: &columns, keys }, &mut visit).await?;
            findings.extend(found);
        }
        Ok(findings)
    }

    /// Mends the rows, and takes out of `left` those that are equal afterwards.
    async fn repair(&self, mut differing: Vec<Sighting>, left: &mut Suspects) -> Result<()> {
        for _ in 0..REPAIR_ATTEMPTS {
            differing.retain(|row| row.refusal.is_none());
            if differing.is_empty() {
                break;
            }
            // Extra rows go first, as they may hold unique values that the others need.
            differing.sort_by_key(|row| (row.source.checksum.rows > 0, row.target.checksum.rows == 0, row.id));
            let mut failure = None;
            for rows in differing.chunks(REPAIR_ROWS) {
                failure = self.mend(rows).await.err().or(failure);
            }
            let verdicts = self.settle(left.clone()).await?;
            *left = keys(verdicts.differing.iter().chain(&verdicts.unsettled));
            let stuck = verdicts.differing.iter().filter(|row| row.refusal.is_none()).count() >= differing.len();
            differing = verdicts.differing;
            if let Some(error) = failure.filter(|_| stuck) {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn mend(&self, rows: &[Sighting]) -> Result<()> {
        let looked = async {
            self.target.lock().await?;
            self.lag.reached(self.tables()).await?;
            self.find_both(&keys(rows), true).await
        };
        let (sources, targets) = match looked.await {
            Ok(found) => found,
            Err(error) => {
                _ = self.target.mend(&[]).await;
                return Err(error);
            }
        };
        let fixes = rows.iter().filter_map(|row| {
            let (source, target) = (&sources[&row.id], &targets[&row.id]);
            let is_untouched = (source.state, target.state) == (row.source, row.target) && !source.is_rejected;
            is_untouched.then_some(Fix { held: &target.copies, wanted: &source.copies })
        });
        let fixes: Vec<_> = fixes.collect();
        self.target.mend(&fixes).await
    }
}

fn keys<'a>(rows: impl IntoIterator<Item = &'a Sighting>) -> Suspects {
    rows.into_iter().map(|row| (row.id, row.key.clone())).collect()
}
