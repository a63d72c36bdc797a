//! Derives a map of the user's types from a mirror.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::coop::consume_budget;

use super::Key;
use super::mirror::{Edit, Mirror};
use super::read::Part;
use super::stored::Stored;
use super::subscribe::{Difference, Subscribers};
use super::totals::Tally;
use crate::{Batch, Op, Result, Row};

pub(super) type Entries<K, V> = imbl::HashMap<K, Slot<V>>;
pub(super) type Mapping<K, V> = Box<dyn Fn(Row<'_>) -> Result<Option<(K, V)>> + Send + Sync>;

/// The rows that have one key of the user's. Their order does not depend on how they arrived.
pub(super) enum Slot<V> {
    One(Stored, Arc<V>),
    Many(imbl::OrdMap<Stored, Arc<V>>),
}

impl<V> Clone for Slot<V> {
    fn clone(&self) -> Self {
        match self {
            Self::One(row, value) => Self::One(row.clone(), value.clone()),
            Self::Many(rows) => Self::Many(rows.clone()),
        }
    }
}

impl<V> Slot<V> {
    pub(super) fn first(&self) -> &Arc<V> {
        match self {
            Self::One(_, value) => value,
            Self::Many(rows) => &rows.get_min().expect("an empty slot is removed").1,
        }
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &Arc<V>> {
        let (one, many) = match self {
            Self::One(_, value) => (Some(value), None),
            Self::Many(rows) => (None, Some(rows.values())),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

/// A [`View`] of any types.
#[async_trait]
pub(super) trait AnyView: Any + Send + Sync {
    /// Takes up the edits, or all the rows if there is no list of them, and puts what readers see into `parts`.
    ///
    /// Once it has failed or was cancelled, it needs all the rows.
    async fn update(&mut self, mirror: &Mirror, edits: Option<&[Edit]>, parts: &mut [Part]) -> Result<()>;

    /// Tells the subscribers of the last update, which has become the snapshot `serial`.
    fn announce(&mut self, serial: u64);
}

pub(super) struct View<K, V> {
    part: usize,
    mapping: Mapping<K, V>,
    entries: Entries<K, V>,
    /// Where each row went. Asking the mapping again might give another answer.
    keys: HashMap<Stored, K>,
    pub(super) tallies: Vec<Box<dyn Tally<V>>>,
    pub(super) subscribers: Arc<Subscribers<K, V>>,
    /// What the last update did, or `None` if it replaced everything.
    differences: Option<Vec<Difference<K, V>>>,
}

#[async_trait]
impl<K: Key, V: Send + Sync + 'static> AnyView for View<K, V> {
    async fn update(&mut self, mirror: &Mirror, edits: Option<&[Edit]>, parts: &mut [Part]) -> Result<()> {
        self.differences = edits.map(|_| Vec::new());
        match edits {
            Some([]) => return Ok(()),
            Some(_) => {}
            None => {
                (self.entries, self.keys) = (Entries::new(), HashMap::with_capacity(mirror.rows.len()));
                self.tallies.iter_mut().for_each(|tally| tally.clear());
            }
        }
        if let Some(shape) = &mirror.shape {
            let (table, mut scratch) = (shape.table(), Batch::new(""));
            let mut apply = |old: Option<&Stored>, new: Option<&Stored>| {
                let mut mapped = None;
                if let Some(new) = new {
                    scratch.text.clear();
                    scratch.spans.clear();
                    scratch.entries.clear();
                    scratch.push(Op::Read, &table, 0, shape.cells(new))?;
                    let row = scratch.iter().find_map(|change| change.after()).expect("it was just added");
                    mapped = (self.mapping)(row)?.map(|(key, value)| (new, key, value));
                }
                self.replace(old, mapped).map_err(|error| error.in_table(&table.name))
            };
            for (old, new) in edits.unwrap_or_default() {
                apply(old.as_ref(), new.as_ref())?;
                consume_budget().await;
            }
            if edits.is_none() {
                for row in mirror.rows.keys() {
                    apply(None, Some(row))?;
                    consume_budget().await;
                }
            }
        }
        parts[self.part] = Arc::new(self.entries.clone());
        self.tallies.iter().for_each(|tally| tally.show(parts));
        Ok(())
    }

    fn announce(&mut self, serial: u64) {
        self.subscribers.tell(serial, self.differences.take());
    }
}

impl<K: Key, V> View<K, V> {
    pub(super) fn new(part: usize, mapping: Mapping<K, V>) -> Self {
        let (entries, keys, subscribers) = (Entries::new(), HashMap::new(), Arc::new(Subscribers::new()));
        Self { part, mapping, entries, keys, tallies: Vec::new(), subscribers, differences: None }
    }

    fn replace(&mut self, old: Option<&Stored>, new: Option<(&Stored, K, V)>) -> Result<()> {
        let old = old.and_then(|row| Some((row, self.keys.remove(row)?)));
        let mut watched = Vec::new();
        if self.differences.is_some() {
            watched.extend(old.iter().map(|(_, key)| key).chain(new.iter().map(|(_, key, _)| key)).cloned());
            watched.dedup();
        }
        let shown: Vec<_> = watched.iter().map(|key| self.shown(key)).collect();

        if let Some((row, key)) = old {
            let value = self.take(row, key).expect("`keys` says where the row is");
            self.tallies.iter_mut().try_for_each(|tally| tally.count(&value, -1))?;
        }
        if let Some((row, key, value)) = new {
            self.tallies.iter_mut().try_for_each(|tally| tally.count(&value, 1))?;
            self.keys.insert(row.clone(), key.clone());
            self.put(row.clone(), key, Arc::new(value));
        }

        for (key, old) in watched.into_iter().zip(shown) {
            let new = self.shown(&key);
            if old.as_ref().map(Arc::as_ptr) != new.as_ref().map(Arc::as_ptr) {
                self.differences.get_or_insert_default().push((key, old, new));
            }
        }
        Ok(())
    }

    fn shown(&self, key: &K) -> Option<Arc<V>> {
        self.entries.get(key).map(|slot| slot.first().clone())
    }

    fn take(&mut self, row: &Stored, key: K) -> Option<Arc<V>> {
        match self.entries.remove(&key)? {
            Slot::One(_, value) => Some(value),
            Slot::Many(mut rows) => {
                let value = rows.remove(row);
                if !rows.is_empty() {
                    self.entries.insert(key, Slot::Many(rows));
                }
                value
            }
        }
    }

    fn put(&mut self, row: Stored, key: K, value: Arc<V>) {
        let mut rows = match self.entries.remove(&key) {
            None => return drop(self.entries.insert(key, Slot::One(row, value))),
            Some(Slot::One(row, value)) => imbl::OrdMap::unit(row, value),
            Some(Slot::Many(rows)) => rows,
        };
        rows.insert(row, value);
        self.entries.insert(key, Slot::Many(rows));
    }
}
