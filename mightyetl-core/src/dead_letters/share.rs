//! When so many records are rejected that the fault is hardly theirs.

use std::collections::BTreeSet;

use crate::{Error, Result};

/// A long clean history must not excuse a stream that has gone wholly bad.
const WINDOW: u64 = 10_000;
/// Nor does one bad record among the first three say anything.
const FEWEST: u64 = 1_000;
const DEFAULT: f64 = 0.1;

/// The rejected records of one attempt.
pub(super) struct Share {
    stated: Option<f64>,
    /// The ranks of the latest.
    latest: BTreeSet<(u64, u64)>,
    all: u64,
    last_reason: String,
}

impl Share {
    pub(super) fn new(stated: Option<f64>) -> Self {
        Self { stated, latest: BTreeSet::new(), all: 0, last_reason: String::new() }
    }

    /// Counts the run's `nth` record, once however many targets lack it. `rank` tells it from its neighbours.
    pub(super) fn count(&mut self, nth: u64, rank: u64, reason: impl FnOnce() -> String) -> Result<()> {
        if !self.latest.insert((nth, rank)) {
            return Ok(());
        }
        (self.all, self.last_reason) = (self.all + 1, reason());
        let read = self.latest.last().map_or(nth, |last| last.0);
        while self.latest.first().is_some_and(|first| first.0 + WINDOW <= read) {
            self.latest.pop_first();
        }
        let (rejected, read) = (self.latest.len() as u64, read.min(WINDOW));
        self.judge(rejected, read.max(FEWEST), &format!("the latest {}", read.max(rejected)))
    }

    /// Holds a finished run to a share that was stated.
    pub(super) fn finish(&self, read: u64) -> Result<()> {
        self.stated.map_or(Ok(()), |_| self.judge(self.all, read, &read.to_string()))
    }

    fn judge(&self, rejected: u64, of: u64, those: &str) -> Result<()> {
        let share = self.stated.unwrap_or(DEFAULT);
        if share >= 1.0 || rejected as f64 / of.max(1) as f64 <= share {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "{rejected} of {those} records were rejected, which is more than the `max_share` of {share}; the last: {}",
            self.last_reason
        ))
        .with_remedy("mend the cause, or raise `max_share` under `dead_letters`, and run again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The record at which a run stops if these are rejected.
    fn stop(stated: Option<f64>, mut rejected: impl Iterator<Item = u64>) -> Option<u64> {
        let mut share = Share::new(stated);
        rejected.find(|&nth| share.count(nth, 0, String::new).is_err())
    }

    #[test]
    fn neither_a_bad_start_nor_a_long_clean_history_misleads() {
        assert_eq!(stop(None, 1..=100), None);
        assert_eq!(stop(None, 1..), Some(101));
        assert_eq!(stop(None, (1..100_000).map(|nth| nth * 10)), None);
        assert_eq!(stop(None, 1_000_000_001..), Some(1_000_001_001));
        assert_eq!(stop(Some(0.0), 5..), Some(5));
        assert_eq!(stop(Some(1.0), 1..50_000), None);
    }
}
