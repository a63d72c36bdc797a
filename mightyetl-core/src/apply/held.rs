//! Batches that wait to be written together: the more changes are held, the more of them collapse.

use crate::{Batch, Change, Context, ErrorKind, Op, Result, Sequel, Transaction};

/// Inserts do not collapse, so holding more of them only delays the server.
const MOST_INSERTS: usize = 1 << 20;

/// The changes that a target has taken and not yet written.
#[derive(Default)]
pub struct HeldBatches {
    /// Each with the index of its first change that is held.
    batches: Vec<(Batch, usize)>,
    bytes: usize,
    may_collapse: bool,
}

impl HeldBatches {
    /// Whether nothing is held.
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The bytes of the batches.
    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Notes that a change of this kind is about to be held.
    pub fn expect(&mut self, op: Op) {
        self.may_collapse |= matches!(op, Op::Update | Op::Delete);
    }

    /// Holds a batch's changes from `start` on, unless it is time to write them and all that is held.
    pub fn hold(&mut self, batch: &Batch, start: usize, most_bytes: usize) -> bool {
        let has_room = self.bytes + batch.size() < if self.may_collapse { most_bytes } else { MOST_INSERTS };
        if has_room && start < batch.len() {
            self.bytes += batch.size();
            self.batches.push((batch.clone(), start));
        }
        has_room
    }

    /// Holds a batch, for a target that can tell at once which rows it cannot take.
    ///
    /// Those that fail `check` are rejected, and what follows from that is done to the later ones.
    pub fn screen(
        &mut self,
        batch: &Batch,
        pipeline: &Context,
        mut check: impl FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        // From the first rejected change on, what becomes of each.
        let mut sequels = Vec::new();
        for change in batch.iter() {
            let mut sequel = Sequel::Write;
            if change.op().is_row() && !sequels.is_empty() {
                sequel = pipeline.sequel(change)?;
            }
            if change.op().is_row() && !matches!(sequel, Sequel::Withhold) {
                match check(change) {
                    Ok(()) => {}
                    Err(error) if error.kind() != ErrorKind::Record => return Err(error),
                    Err(error) => sequel = pipeline.reject_in_order(change, error).map(|()| Sequel::Withhold)?,
                }
            }
            if !sequels.is_empty() || matches!(sequel, Sequel::Withhold) {
                sequels.push(sequel);
            }
        }
        let first = batch.len() - sequels.len();
        let verdict = |index: usize, change: Change<'_>| match index.checked_sub(first).map(|at| &sequels[at]) {
            None | Some(Sequel::Write) => Some(change.transaction().clone()),
            Some(Sequel::Upsert) => Some(Transaction { overlaps_copy: true, ..change.transaction().clone() }),
            Some(Sequel::Withhold) => None,
        };
        self.push(if sequels.is_empty() { batch.clone() } else { batch.clone().revise(verdict) });
        Ok(())
    }

    /// Holds a whole batch.
    pub fn push(&mut self, batch: Batch) {
        if !batch.is_empty() {
            self.bytes += batch.size();
            self.batches.push((batch, 0));
        }
    }

    /// The changes, in order.
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.batches.iter().flat_map(|(batch, start)| batch.iter().skip(*start))
    }

    /// The changes of rows that are held, and then those among `more`.
    pub fn rows<'a>(&'a self, more: &[Change<'a>]) -> Vec<Change<'a>> {
        self.changes().chain(more.iter().copied()).filter(|change| change.op().is_row()).collect()
    }
}
