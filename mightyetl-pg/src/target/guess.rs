//! Guesses whether an upsert's row is there.
//!
//! An upsert costs the server three times as much as a COPY. Yet most are only a precaution, as with events from Kafka:
//! an insert's row is nearly always new, and an update's is there. So they are first tried as what they say they are,
//! behind a savepoint. A taken key or a missing row undoes the try.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use mightyetl_core::apply::{Action, Cells};
use mightyetl_core::{Change, Op, TableName};

use super::apply::FEWEST_TO_TRY;
use super::plan::Plan;

const MOST_PASSED_OVER: u32 = 1024;

/// Guesses less often after each wrong guess, as the server logs those and keeps their dead rows.
#[derive(Default)]
pub(super) struct Luck {
    penalty: u32,
    to_pass_over: u32,
}

impl Luck {
    /// Whether to guess at these changes.
    pub(super) fn dares<'p>(&mut self, changes: &[Change<'_>], plan_of: impl Fn(&TableName) -> &'p Arc<Plan>) -> bool {
        let runs = changes.chunk_by(|a, b| Arc::ptr_eq(a.table(), b.table()));
        let runs = runs.map(|run| (plan_of(&run[0].table().name), run)).filter(|(plan, _)| plan.bears_guesses);
        let mut upserts =
            runs.flat_map(|(plan, run)| run.iter().filter(|&&it| Action::of(it, plan).0 == Action::Upsert));
        let is_worth_it = upserts.nth(FEWEST_TO_TRY - 1).is_some();
        let dares = is_worth_it && self.to_pass_over == 0;
        self.to_pass_over = self.to_pass_over.saturating_sub(is_worth_it.into());
        dares
    }

    pub(super) fn note(&mut self, was_right: bool) {
        self.penalty = if was_right { self.penalty / 2 } else { (self.penalty * 4).clamp(1, MOST_PASSED_OVER) };
        self.to_pass_over = if was_right { 0 } else { self.penalty };
    }
}

/// Parts the upserts that `changes` add up to into the rows that should be new, and those that should be there.
pub(super) fn part<'a>(
    upserts: Vec<Cells<'a>>,
    changes: &[Change<'_>],
    plan: &Plan,
) -> (Vec<Cells<'a>>, Vec<Cells<'a>>) {
    if changes.iter().all(|change| change.op() != Op::Update) {
        return (upserts, Vec::new());
    }
    // A clash of hashes is only a wrong guess.
    let hash = |row: &Cells<'_>| {
        let mut hasher = DefaultHasher::new();
        plan.key.iter().for_each(|&index| row.cell(index).value().hash(&mut hasher));
        hasher.finish()
    };
    let inserts = changes.iter().filter(|change| change.op() != Op::Update).filter_map(|change| change.after());
    let inserted: HashSet<_> = inserts.map(|row| hash(&Cells::Row(row))).collect();
    upserts.into_iter().partition(|row| inserted.contains(&hash(row)))
}
