//! Finds the rows that the server refuses, and writes the rest.
//!
//! Rows are tried together behind a savepoint. The server does not say which row it refused, so after a refusal each
//! half is tried by itself, in order.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Batch, Change, Context, Result, Sequel, TableName};

use super::apply::{self, Constrained};
use super::pipe::{Catch, Job, Pipe, Tried};
use super::plan::Plan;

/// `follows` says that a change was rejected since the pipeline handed these over, and is set if another is.
pub(super) async fn write<'p>(
    rows: &[Change<'_>],
    pipe: &Pipe,
    pipeline: &Context,
    follows: &mut bool,
    plan_of: impl Fn(&TableName) -> &'p Arc<Plan> + Copy,
) -> Result<()> {
    // What to write in place of a row, if anything, by its index.
    let mut revised = HashMap::<usize, Option<Batch>>::new();
    let mut pending = Vec::from_iter(std::iter::once(0..rows.len()));
    while let Some(range) = pending.pop() {
        for index in range.clone().take_while(|_| *follows) {
            let Some(change) = current(rows, &revised, index) else { continue };
            match pipeline.sequel(change)? {
                Sequel::Write => {}
                Sequel::Upsert => _ = revised.insert(index, Some(Batch::upserting(rows[index])?)),
                Sequel::Withhold => _ = revised.insert(index, None),
            }
        }
        let part: Vec<_> = range.clone().filter_map(|index| current(rows, &revised, index)).collect();
        if part.is_empty() {
            continue;
        }
        // A single row goes by itself, so a refusal that is only due to the order of a set rejects nothing.
        let as_sets = apply::gains_from_sets(&part, plan_of) && range.len() == rows.len();
        let jobs = apply::jobs(&part, if as_sets { Constrained::AsSets } else { Constrained::InOrder }, plan_of)?;
        let catch = if part.len() == 1 { Catch::Row } else { Catch::Rows };
        match pipe.request(|answer| Job::Try(jobs, catch, answer)).await?.await? {
            Tried::Stand => {}
            Tried::Refused(error) => {
                pipeline.reject_in_order(part[0], error)?;
                *follows = true;
            }
            Tried::Undone => {
                let middle = range.start.midpoint(range.end);
                pending.extend([middle..range.end, range.start..middle]);
            }
        }
    }
    Ok(())
}

fn current<'a>(rows: &[Change<'a>], revised: &'a HashMap<usize, Option<Batch>>, index: usize) -> Option<Change<'a>> {
    match revised.get(&index) {
        None => Some(rows[index]),
        Some(batch) => batch.as_ref()?.iter().next(),
    }
}
