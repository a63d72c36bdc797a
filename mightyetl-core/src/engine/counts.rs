//! Keeps the counts of a run right across its attempts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::steps::Passed;
use crate::{Checkpoint, Context, Lane, Offset};

#[derive(Default)]
pub(crate) struct Counts(Mutex<Counted>);

#[derive(Default)]
struct Counted {
    /// How far each lane has been counted, so that a replay is not.
    lanes: HashMap<Lane, Offset>,
    /// Each target's commit that may or may not have landed, with the rows that it was given for it.
    unconfirmed: HashMap<usize, (Arc<Checkpoint>, u64)>,
}

impl Counts {
    fn lock(&self) -> MutexGuard<'_, Counted> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Counts the records of a batch that are new to the run: those after `held` that it has not seen, up to `last`.
    pub(super) fn read(&self, passed: &Passed, held: Option<Offset>, last: Option<Offset>, context: &Context) {
        let (lanes, lane) = (&mut self.lock().lanes, passed.batch.lane());
        let counted = lanes.get(lane).copied().max(held);
        lanes.extend(counted.max(last).map(|offset| (lane.clone(), offset)));
        passed
            .batch
            .marks
            .iter()
            .filter(|(_, position)| position.is_none())
            .for_each(|(lane, _)| _ = lanes.remove(lane));
        let tally = passed.tally(counted);
        context.report(|status| tally.add_to(status));
    }

    pub(super) fn committing(&self, target: usize, checkpoint: Arc<Checkpoint>, rows: u64) {
        self.lock().unconfirmed.insert(target, (checkpoint, rows));
    }

    /// Counts a target's last commit, if that is what it holds.
    pub(super) fn holds(&self, target: usize, name: &str, held: &Checkpoint, context: &Context) {
        let Some((_, rows)) = self.lock().unconfirmed.remove(&target).filter(|(at, _)| **at == *held) else { return };
        let refused = context.letters.as_ref().map_or(0, |letters| letters.take_refused(name, held.letters.batch));
        context.report(|status| {
            *status.rows_written.entry(name.to_owned()).or_default() += rows.saturating_sub(refused);
            if refused > 0 {
                *status.rows_refused.entry(name.to_owned()).or_default() += refused;
            }
        });
    }
}
