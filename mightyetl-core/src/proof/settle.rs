//! Tells real differences from lag, and mends them.
//!
//! A suspect is read in the target and then in the source. Once the target's checkpoint has passed that moment, both
//! are read again. If neither was written in between, the target has had every change to the row and no later one, so
//! a difference is real. Equal values would not show that, as a row can change and change back, so versions are
//! compared. The target's counts too: a row that the source lacks both times has no version there, and may have come
//! and gone.
//!
//! A repair holds off the pipeline and looks once more. A row that is still untouched at both ends is what the source
//! had at the target's checkpoint, so each change that the pipeline brings later finds the state that it expects.

use std::collections::HashMap;

use super::compare::{Comparison, Suspects};
use super::{Checksum, Difference, Digest, Fix, Key, Mismatch, Selection, TableReport};
use crate::Result;

/// How often a row is given the chance to hold still.
const ROUNDS: usize = 5;
const REPAIR_ATTEMPTS: usize = 3;
/// How many rows are held in memory, and written under one lock.
const REPAIR_ROWS: usize = 250;

/// What one end holds under an id, and in which version.
#[derive(Clone, Copy, Default, PartialEq)]
struct State {
    checksum: Checksum,
    version: i128,
}

impl State {
    fn of(digests: &HashMap<i64, Digest>, id: i64) -> Self {
        digests.get(&id).map_or_else(Self::default, |found| Self { checksum: found.checksum, version: found.version })
    }
}

#[derive(Clone)]
struct Sighting {
    id: i64,
    key: Key,
    source: State,
    target: State,
}

impl Sighting {
    fn difference(self, repaired: bool) -> Difference {
        let (wanted, held) = (self.source.checksum.rows, self.target.checksum.rows);
        let kind = match wanted.cmp(&held) {
            std::cmp::Ordering::Greater => Mismatch::Missing,
            std::cmp::Ordering::Less => Mismatch::Extra,
            std::cmp::Ordering::Equal => Mismatch::Different,
        };
        Difference { key: self.key, kind, rows: wanted.abs_diff(held).max(1), repaired }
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
        open.retain(|row| row.source.checksum != row.target.checksum);
        let mut differing = Vec::new();
        for _ in 0..ROUNDS {
            if open.is_empty() {
                break;
            }
            self.lag.catch_up(self.table).await?;
            let again = self.look(keys(&open)).await?;
            // The table may have been emptied for a new copy in the meantime.
            self.lag.reached(self.table).await?;
            for (before, now) in std::mem::take(&mut open).into_iter().zip(again) {
                if [before.source.checksum, now.source.checksum].contains(&now.target.checksum) {
                    continue;
                }
                let held_still = (before.source, before.target) == (now.source, now.target);
                if held_still { &mut differing } else { &mut open }.push(now);
            }
        }
        Ok(Verdicts { differing, unsettled: open })
    }

    /// Reads the suspects, in the order of their ids. The source is never seen at an earlier state than the target.
    async fn look(&self, suspects: Suspects) -> Result<Vec<Sighting>> {
        if suspects.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<_> = suspects.iter().map(|(&id, key)| (id, key)).collect();
        let (source, target) = self.read(&keys, false).await?;
        let sighting = |(id, key)| Sighting { id, key, source: State::of(&source, id), target: State::of(&target, id) };
        Ok(suspects.into_iter().map(sighting).collect())
    }

    async fn read(&self, keys: &[(i64, &Key)], values: bool) -> Result<(HashMap<i64, Digest>, HashMap<i64, Digest>)> {
        let target = self.target.digests(&self.terms, Selection::Keys(keys)).await?;
        self.lag.source.await_commits().await?;
        let selection = if values { Selection::Values(keys) } else { Selection::Keys(keys) };
        Ok((self.source.digests(&self.terms, selection).await?, target))
    }

    /// Mends the rows, and takes out of `left` those that are equal afterwards.
    async fn repair(&self, mut differing: Vec<Sighting>, left: &mut Suspects) -> Result<()> {
        for _ in 0..REPAIR_ATTEMPTS {
            // Extra rows go first, as they may hold unique values that the others need.
            differing.sort_by_key(|row| (row.source.checksum.rows > 0, row.target.checksum.rows == 0));
            let mut failure = None;
            for rows in differing.chunks(REPAIR_ROWS) {
                failure = self.mend(rows).await.err().or(failure);
            }
            let verdicts = self.settle(left.clone()).await?;
            *left = keys(verdicts.differing.iter().chain(&verdicts.unsettled));
            let stuck = verdicts.differing.len() >= differing.len();
            differing = verdicts.differing;
            match failure {
                Some(error) if stuck => return Err(error),
                _ if differing.is_empty() => break,
                _ => {}
            }
        }
        Ok(())
    }

    async fn mend(&self, rows: &[Sighting]) -> Result<()> {
        let keys: Vec<_> = rows.iter().map(|row| (row.id, &row.key)).collect();
        let looked = async {
            self.target.lock().await?;
            self.lag.reached(self.table).await?;
            self.read(&keys, true).await
        };
        let (source, target) = match looked.await {
            Ok(found) => found,
            Err(error) => {
                _ = self.target.mend(&self.terms, &[]).await;
                return Err(error);
            }
        };
        let untouched =
            |row: &&Sighting| (State::of(&source, row.id), State::of(&target, row.id)) == (row.source, row.target);
        let fixes = rows.iter().filter(untouched).map(|row| Fix {
            id: row.id,
            key: &row.key,
            held: row.target.checksum.rows,
            wanted: source.get(&row.id),
        });
        let fixes: Vec<_> = fixes.collect();
        self.target.mend(&self.terms, &fixes).await
    }
}

fn keys<'a>(rows: impl IntoIterator<Item = &'a Sighting>) -> Suspects {
    rows.into_iter().map(|row| (row.id, row.key.clone())).collect()
}
