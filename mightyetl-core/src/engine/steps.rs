//! Takes a source's batch through the steps, and accounts for each of its records.

use std::sync::Arc;

use crate::dead_letters::{Rejected, Trace, blame};
use crate::{Batch, Context, Offset, Op, Result, Status, Transform, transform};

/// A batch before and after the steps.
pub(super) struct Passed {
    /// `None` if there is no step, and so no difference.
    source: Option<Batch>,
    pub(super) batch: Batch,
    rejected: Vec<Rejected>,
    /// How many rows and row changes came of each record.
    outputs: Vec<u32>,
}

/// What became of some records.
#[derive(Default)]
pub(super) struct Tally {
    read: u64,
    filtered: u64,
    rejected: u64,
    added: u64,
}

/// Fails at the first rejected record, unless the pipeline keeps dead letters. Every target is past the records up to
/// `held`, so those do not fail again.
pub(super) async fn pass(
    source: Batch,
    held: Option<Offset>,
    steps: &[Arc<dyn Transform>],
    context: &Context,
) -> Result<Passed> {
    pass_or_stop(source, held, steps, context, context.letters.is_none()).await
}

/// Takes a batch through the steps. Its trace has the records that were rejected.
pub(crate) async fn try_steps(source: Batch, steps: &[Arc<dyn Transform>], context: &Context) -> Result<Batch> {
    Ok(pass_or_stop(source, None, steps, context, false).await?.traced(|_| {}))
}

async fn pass_or_stop(
    mut source: Batch,
    held: Option<Offset>,
    steps: &[Arc<dyn Transform>],
    context: &Context,
    stops: bool,
) -> Result<Passed> {
    let is_all_new = source.entries.first().is_none_or(|first| Some(first.offset) > held);
    source.unparsed.retain(|unparsed| Some(unparsed.offset) > held);
    if let Some(unparsed) = source.unparsed.first().filter(|_| stops && !context.passes_unparsed) {
        return Err(unparsed.error.clone());
    }
    let (mut batch, mut rejected) = (None::<Batch>, Vec::new());
    for (index, step) in steps.iter().enumerate() {
        let input = batch.as_mut().unwrap_or(&mut source);
        if input.entries.is_empty() {
            break;
        }
        let (output, refusals) = transform::run(step.as_ref(), input, stops && is_all_new).await?;
        for (origin, error) in refusals {
            let (place, name) = error.step().unwrap_or((0, step.name()));
            let by = transform::label(&steps[..index], place, name);
            let record = source.get(origin);
            // No row would be right without a truncate or a definition.
            if (stops || !record.op().is_record()) && Some(record.offset()) > held {
                let error = blame(error, &by, record, context.catalog());
                let hides_key = error.position().is_some_and(|at| at.starts_with("key "))
                    && steps.iter().any(|step| step.fusion().masks_key());
                return Err(if hides_key { error.at(record.offset()) } else { error });
            }
            rejected.push(Rejected { origin, by, error });
        }
        batch = Some(output);
    }
    rejected.sort_by_key(|rejected| rejected.origin);
    let Some(mut batch) = batch else {
        return Ok(Passed { source: None, batch: source, rejected, outputs: Vec::new() });
    };
    let mut outputs = vec![0; source.len()];
    for entry in batch.entries.iter_mut().filter(|entry| !entry.op.is_notice()) {
        entry.part = outputs[entry.origin as usize];
        outputs[entry.origin as usize] += 1;
    }
    Ok(Passed { source: Some(source), batch, rejected, outputs })
}

impl Passed {
    /// Counts the records after `counted`.
    pub(super) fn tally(&self, counted: Option<Offset>) -> Tally {
        let source = self.source.as_ref().unwrap_or(&self.batch);
        let first = source.entries.partition_point(|entry| Some(entry.offset) <= counted);
        let unparsed = source.unparsed.iter().filter(|unparsed| Some(unparsed.offset) > counted).count() as u64;
        let by_steps = self.rejected.iter().filter(|rejected| rejected.origin as usize >= first).count() as u64;
        let mut tally = Tally { read: unparsed, rejected: unparsed + by_steps, ..Tally::default() };
        for (index, entry) in source.entries.iter().enumerate().skip(first).filter(|(_, it)| it.op != Op::Truncate) {
            let is_row = u32::from(!entry.op.is_notice());
            let outputs = self.outputs.get(index).copied().unwrap_or(is_row);
            tally.read += u64::from(is_row);
            tally.filtered += u64::from(is_row.saturating_sub(outputs));
            tally.added += u64::from(outputs.saturating_sub(is_row));
        }
        tally.filtered = tally.filtered.saturating_sub(by_steps);
        tally
    }

    /// The memory that it takes up in the queue.
    pub(super) fn size(&self, traced: bool) -> usize {
        let source = self.source.as_ref().unwrap_or(&self.batch);
        size_of::<Batch>() + self.batch.size() + if traced { source.size() } else { 0 }
    }

    /// The batch for the targets, with the way back to its records.
    pub(super) fn traced(self, describe: impl FnOnce(&mut Trace)) -> Batch {
        let Self { source, mut batch, rejected, mut outputs } = self;
        let source = source.unwrap_or_else(|| batch.clone());
        outputs.resize(source.len(), 1);
        let mut trace = Trace { number: 0, read_before: 0, source, rejected, outputs, retried: Vec::new() };
        describe(&mut trace);
        batch.unparsed.clear();
        batch.trace = Some(trace.into());
        batch
    }
}

impl Tally {
    pub(super) fn add_to(&self, status: &mut Status) {
        status.rows_read += self.read;
        status.rows_filtered += self.filtered;
        status.rows_rejected += self.rejected;
        status.rows_added += self.added;
    }
}
