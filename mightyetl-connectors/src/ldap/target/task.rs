//! One change on its way to the server, and which changes may be under way together.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mightyetl_core::value::Dn;
use mightyetl_core::{Batch, Change, Op};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_128;

/// Stands for an entry's name, however that is spelt.
pub(super) type Key = u128;

/// The keys of an entry and of its ancestors, from itself up.
pub(super) struct Path(Vec<Key>);

impl Path {
    pub(super) fn of(dn: &Dn) -> Self {
        let names = [dn.normal()].into_iter().chain(dn.ancestors());
        Self(names.map(|name| xxh3_128(name.as_bytes())).collect())
    }

    pub(super) fn key(&self) -> Key {
        self.0[0]
    }

    /// Zero for the root.
    pub(super) fn parent(&self) -> Key {
        self.0.get(1).copied().unwrap_or(0)
    }

    pub(super) fn keys(&self) -> &[Key] {
        &self.0
    }
}

/// A batch that counts towards a total for as long as one of its changes is unfinished.
pub(super) struct Kept {
    pub(super) batch: Batch,
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Kept {
    /// With dead letters, a batch also keeps the source's records.
    pub(super) fn new(batch: Batch, keeps_letters: bool, total: &Arc<AtomicUsize>) -> Self {
        let bytes = batch.size() * (1 + usize::from(keeps_letters)) + batch.len() * 4 * size_of::<Task>();
        total.fetch_add(bytes, Ordering::Relaxed);
        Self { batch, bytes, total: total.clone() }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Whether a task may wait if the directory is not ready for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Try {
    Patient,
    /// It will not wait again.
    Last,
    /// The same, for want of memory.
    Overflow,
}

pub(super) struct Task {
    /// Tasks are numbered in the order of their changes.
    pub(super) number: u64,
    pub(super) kept: Arc<Kept>,
    pub(super) index: usize,
    pub(super) op: Op,
    pub(super) path: Path,
    /// Where a rename takes the entry from.
    pub(super) former: Option<Path>,
    pub(super) next: Try,
    /// Whether it stands in for a delete and an add.
    pub(super) replaces: bool,
    pub(super) waits_since: Option<Instant>,
}

impl Task {
    pub(super) fn change(&self) -> Change<'_> {
        self.kept.batch.iter().nth(self.index).expect("a task is made of a change of its batch")
    }

    pub(super) fn key(&self) -> Key {
        self.path.key()
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.path].into_iter().chain(&self.former)
    }

    pub(super) fn adds(&self) -> bool {
        matches!(self.op, Op::Read | Op::Insert)
    }
}

/// The entries that requests are under way for. A server runs requests in any order, so two may be in flight only if
/// neither entry is the other, or above it.
#[derive(Default)]
pub(super) struct Busy(HashMap<Key, Use>);

#[derive(Default)]
struct Use {
    itself: usize,
    at_or_below: usize,
}

impl Busy {
    pub(super) fn blocks(&self, task: &Task) -> bool {
        let is_written = |key| self.0.get(key).is_some_and(|used| used.itself > 0);
        task.paths().any(|path| self.0.contains_key(&path.key()) || path.keys()[1..].iter().any(is_written))
    }

    pub(super) fn enter(&mut self, task: &Task) {
        for (height, key) in task.paths().flat_map(|path| path.keys().iter().enumerate()) {
            let used = self.0.entry(*key).or_default();
            used.itself += usize::from(height == 0);
            used.at_or_below += 1;
        }
    }

    pub(super) fn leave(&mut self, task: &Task) {
        for (height, key) in task.paths().flat_map(|path| path.keys().iter().enumerate()) {
            let used = self.0.get_mut(key).expect("the task has entered");
            used.itself -= usize::from(height == 0);
            used.at_or_below -= 1;
            if used.at_or_below == 0 {
                self.0.remove(key);
            }
        }
    }
}
