//! Finds the rows that the server refuses, and writes the rest.

use std::sync::Arc;

use mightyetl_core::apply::Culprits;
use mightyetl_core::{Change, Context, Result, TableName};

use super::apply::{self, Shortcuts};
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
    let (mut culprits, mut is_first) = (Culprits::new(rows, pipeline, follows), true);
    while let Some(part) = culprits.next_part()? {
        // A single row goes by itself, so a refusal that is only due to the order of a set rejects nothing.
        let sets = std::mem::take(&mut is_first) && apply::gains_from_sets(&part, plan_of);
        let jobs = apply::jobs(&part, Shortcuts { sets, guesses: false }, plan_of)?;
        let catch = if part.len() == 1 { Catch::Row } else { Catch::Rows };
        match pipe.request(|answer| Job::Try(jobs, catch, answer)).await?.await? {
            Tried::Stand => {}
            Tried::Refused(error) => culprits.reject(error)?,
            Tried::Undone => culprits.split(),
        }
    }
    Ok(())
}
