//! Reads the source once more, for the records that it could not parse before.
//!
//! Such a record has no id, only its number. That finds it again provided that every other record is where it was.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use super::census::Fate;
use super::extract::{Found, in_order};
use super::job::{Extent, Job};
use super::resend::Sender;
use super::{Stage, Staging, scribe};
use crate::{Batch, Context, Error, Pipeline, Result, Source};

/// The records that the source could not parse.
#[derive(Default)]
pub(super) struct Unread {
    /// Their numbers, with those of the ones that have been mended since.
    at_first: HashSet<u64>,
    /// The id and the table of each that is still unread.
    left: BTreeMap<u64, (String, String)>,
}

impl Unread {
    pub(super) fn consider(&mut self, fate: &Fate) {
        self.at_first.extend(fate.was_unparsed.then_some(fate.number));
        if let Some(failed) = fate.failed.as_ref().filter(|_| fate.read_at.is_none()) {
            self.left.insert(fate.number, (failed.id.clone(), failed.table.clone()));
        }
    }
}

/// Sends the records that parse now. Says how many they are, and why others are left.
pub(super) async fn mend(
    staging: &dyn Staging,
    job: &Job,
    source: &mut Box<dyn Source>,
    context: &Context,
    Unread { at_first, left }: Unread,
    sender: &mut Sender,
) -> Result<(u64, Option<Error>)> {
    if left.is_empty() {
        return Ok((0, None));
    }
    let refusal = |count: usize, why: &str| {
        let remedy = "correct them in the source, leave all other records where they are, and retry";
        Some(Error::record(format!("the source could not parse {count} of its records, {why}")).with_remedy(remedy))
    };
    let Some(extracted) = job.extracted() else { return Ok((0, refusal(left.len(), "and is still being read"))) };

    let (wanted, key): (HashSet<_>, _) = (left.keys().copied().collect(), staging.key().to_vec());
    let seen = Arc::new(Mutex::new((Extent::default(), Batch::new(""))));
    let shared = seen.clone();
    let look = move |batch: &Batch| {
        let (extent, mended) = &mut *shared.lock().expect("nothing panics under this lock");
        in_order(batch).try_for_each(|found| match found {
            Found::Change(change) if !change.op().is_record() => Ok(()),
            Found::Change(change) if !at_first.contains(&(extent.records + 1)) => {
                scribe::read(change, &key, 0, extent.records + 1).map(|record| _ = extent.count(Some(&record.id)))
            }
            found => match (extent.count(None), found) {
                (number, Found::Change(change)) if wanted.contains(&number) => {
                    let cells = change.before().into_iter().chain(change.after()).flat_map(|row| row.cells());
                    mended.push(change.op(), change.table(), number, cells)
                }
                _ => Ok(()),
            },
        })
    };
    if let Err(error) = Pipeline::scan(source, context, look).await {
        return Ok((0, refusal(left.len(), &format!("and cannot be read again: {}", error.cause()))));
    }
    let (extent, mended) = seen.lock().expect("nothing panics under this lock").clone();
    if extent != extracted {
        return Ok((0, refusal(left.len(), "and others have since been added, removed or given another id")));
    }
    for change in &mended {
        let number = change.offset().0;
        let mut record = scribe::read(change, staging.key(), job.run, number)?;
        // Its history goes on under the id that it has had.
        let (id, table) = &left[&number];
        (record.id, record.table, record.attempt) = (id.into(), table.into(), 2);
        sender.scribe.record(&record, [change])?;
        sender.from = Some(Stage::Transform);
    }
    sender.commit().await?;
    let still = left.len() - mended.len();
    Ok((mended.len() as u64, refusal(still, "and still cannot").filter(|_| still > 0)))
}
