//! Finds repeated member names.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;

/// Up to here, comparing every pair is faster than hashing.
const FEW: usize = 16;

/// A stack of the names of the objects that are open, in one buffer.
#[derive(Default)]
pub(super) struct Names {
    text: String,
    /// The payload ceiling keeps these far below 4 GiB, even in upper case.
    ends: Vec<u32>,
}

impl Names {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    /// Adds the name that `write` appends, and returns it.
    #[inline]
    pub(super) fn push(&mut self, write: impl FnOnce(&mut String)) -> &str {
        let start = self.text.len();
        write(&mut self.text);
        self.ends.push(self.text.len() as u32);
        &self.text[start..]
    }

    /// Removes the names from `first` on.
    pub(super) fn truncate(&mut self, first: usize) {
        self.text.truncate(self.start(first));
        self.ends.truncate(first);
    }

    /// Whether two of the names from `first` on are equal.
    pub(super) fn repeat(&self, first: usize) -> bool {
        let name = |index: usize| &self.text.as_bytes()[self.start(index)..self.ends[index] as usize];
        let mut all = first..self.len();
        if all.len() <= FEW {
            return all.any(|index| {
                let later = name(index);
                (first..index).any(|earlier| name(earlier) == later)
            });
        }
        // The hash has a secret key, so a sender cannot choose names that collide.
        let keyed = RandomState::new();
        let mut seen = HashTable::<u32>::with_capacity(all.len());
        all.any(|index| {
            let hash = keyed.hash_one(name(index));
            let found = seen.find(hash, |&earlier| name(earlier as usize) == name(index)).is_some();
            seen.insert_unique(hash, index as u32, |&other| keyed.hash_one(name(other as usize)));
            found
        })
    }

    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }
}
