//! The readers' side: immutable snapshots, of which the writer swaps in the next.

use std::any::Any;
use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::subscribe::Subscribers;
use super::view::Entries;
use super::{Groups, Key, Subscription, Totals};
use crate::{Checkpoint, Context, Error, Lane, Offset, Result};

const NUDGE_INTERVAL: Duration = Duration::from_millis(20);

/// What readers see of one map, or of one set of totals.
pub(super) type Part = Arc<dyn Any + Send + Sync>;

/// All that readers see of a replica at one time.
#[derive(Clone, Default)]
pub(super) struct Moment {
    /// 0 until the replica is ready.
    pub(super) serial: u64,
    pub(super) position: Arc<Checkpoint>,
    pub(super) parts: Vec<Part>,
}

impl Moment {
    pub(super) fn part<T: 'static>(&self, index: usize) -> &T {
        self.parts.get(index).and_then(|part| part.downcast_ref()).expect("it was added before the snapshot was taken")
    }
}

pub(super) struct Shared {
    pub(super) latest: ArcSwap<Moment>,
    /// Signals each swap, and closes when the pipeline lets go of the replica.
    pub(super) swapped: watch::Receiver<()>,
    pub(super) pipeline: ArcSwapOption<Context>,
}

/// A live map of one table. Clones read the same map, from any thread, and no read waits for the writer.
pub struct Map<K, V> {
    pub(super) shared: Arc<Shared>,
    pub(super) part: usize,
    pub(super) view: usize,
    pub(super) subscribers: Weak<Subscribers<K, V>>,
}

impl<K: Key, V: Send + Sync + 'static> Map<K, V> {
    /// A key's latest value. Two calls may see different moments: for one, take a [`snapshot`](Self::snapshot).
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.shared.latest.load().part::<Entries<K, V>>(self.part).get(key).map(|slot| slot.first().clone())
    }

    /// The map as it is now. It copies nothing, and never changes.
    pub fn snapshot(&self) -> Snapshot<K, V> {
        self.at(self.shared.latest.load_full())
    }

    /// Whether the first copy is complete. Until then the map is empty.
    pub fn is_ready(&self) -> bool {
        self.shared.latest.load().serial > 0
    }

    /// Waits until the first copy is complete. Fails if the pipeline ends first.
    pub async fn ready(&self) -> Result<Snapshot<K, V>> {
        if !self.is_ready() {
            self.shared.swapped.clone().wait_for(|()| self.is_ready()).await.map_err(|_| ended())?;
        }
        Ok(self.snapshot())
    }

    /// Waits until the map has all that the source committed before a position, such as a Postgres `Lsn`.
    ///
    /// It waits through outages, so put a timeout around it. It fails if the pipeline ends first.
    pub async fn wait_for(&self, position: impl Into<(Lane, Offset)>) -> Result<Snapshot<K, V>> {
        let (lane, offset) = position.into();
        let (mut swapped, mut next_nudge, mut has_ended) = (self.shared.swapped.clone(), Instant::now(), false);
        loop {
            swapped.mark_unchanged();
            let moment = self.shared.latest.load_full();
            if moment.position.get(&lane).is_some_and(|reached| reached.offset >= offset) {
                return Ok(self.at(moment));
            }
            if has_ended {
                return Err(ended());
            }
            drop(moment);
            if Instant::now() >= next_nudge {
                self.shared.pipeline.load().iter().for_each(|pipeline| pipeline.nudge());
                next_nudge = Instant::now() + NUDGE_INTERVAL;
            }
            has_ended = matches!(timeout_at(next_nudge, swapped.changed()).await, Ok(Err(_)));
        }
    }

    /// Follows the map's changes. Once `room` of them are waiting, rounded up to a power of two and at most 2^20, the
    /// subscriber has [lagged](super::Event::Lagged).
    pub fn subscribe(&self, room: usize) -> Subscription<K, V> {
        Subscription::new(self.clone(), room)
    }

    fn at(&self, moment: Arc<Moment>) -> Snapshot<K, V> {
        let entries = moment.part::<Entries<K, V>>(self.part).clone();
        Snapshot { shared: self.shared.clone(), moment, entries }
    }
}

/// A map at one moment between source transactions. Holding it keeps the rows of that moment in memory.
pub struct Snapshot<K, V> {
    shared: Arc<Shared>,
    pub(super) moment: Arc<Moment>,
    entries: Entries<K, V>,
}

impl<K: Key, V: Send + Sync + 'static> Snapshot<K, V> {
    /// A key's value. Of several rows with one key it is one, and always the same one for the same rows.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key).map(|slot| &**slot.first())
    }

    /// The value of every row that has this key.
    pub fn get_all<'s, Q: Hash + Eq + ?Sized>(&'s self, key: &Q) -> impl Iterator<Item = &'s V> + use<'s, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key).into_iter().flat_map(|slot| slot.values()).map(AsRef::as_ref)
    }

    /// Each key with its [value](Self::get), in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, slot)| (key, &**slot.first()))
    }

    /// How many keys it has.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has no key.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether it was taken after the first copy.
    pub fn is_ready(&self) -> bool {
        self.moment.serial > 0
    }

    /// How far into the source it reaches.
    pub fn position(&self) -> &Checkpoint {
        &self.moment.position
    }

    /// Another map at the same moment.
    ///
    /// # Panics
    /// If that map belongs to another replica, or was added after this snapshot was taken.
    pub fn of<L: Key, W: Send + Sync + 'static>(&self, other: &Map<L, W>) -> Snapshot<L, W> {
        assert!(Arc::ptr_eq(&self.shared, &other.shared), "the map belongs to another replica");
        other.at(self.moment.clone())
    }

    /// Totals, of this map or another, at the same moment.
    ///
    /// # Panics
    /// If they belong to another replica, or were added after this snapshot was taken.
    pub fn totals<G: Key>(&self, totals: &Totals<G>) -> &Groups<G> {
        assert!(Arc::ptr_eq(&self.shared, &totals.shared), "the totals belong to another replica");
        self.moment.part(totals.part)
    }
}

impl<K, V> Clone for Map<K, V> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), subscribers: self.subscribers.clone(), ..*self }
    }
}

impl<K: Clone, V> Clone for Snapshot<K, V> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), moment: self.moment.clone(), entries: self.entries.clone() }
    }
}

impl<K, V> fmt::Debug for Map<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map").finish_non_exhaustive()
    }
}

impl<K, V> fmt::Debug for Snapshot<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("keys", &self.entries.len()).finish_non_exhaustive()
    }
}

fn ended() -> Error {
    Error::fatal("the replica's pipeline has ended").with_remedy("its handle's `wait` says why")
}
