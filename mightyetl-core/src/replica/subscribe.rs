//! Telling callers of a map's changes, without ever waiting for them.

use std::sync::{Arc, Mutex};

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::broadcast::{self, Receiver, Sender};

use super::{Key, Map, Snapshot};

const MOST_ROOM: usize = 1 << 20;

/// A key, with its old value and its new one.
pub(super) type Difference<K, V> = (K, Option<Arc<V>>, Option<Arc<V>>);
/// The serial number of a snapshot, and one thing that differs in it, or `None` if anything may.
type Notice<K, V> = (u64, Option<Difference<K, V>>);

/// What a subscriber is told. The changes that follow a snapshot start exactly where it ends.
#[derive(Debug)]
pub enum Event<K, V> {
    /// The whole map: at first, and after it was copied, truncated or redefined.
    Loaded(Snapshot<K, V>),
    /// One key has another value.
    Changed {
        /// The key.
        key: K,
        /// `None` if the key is new.
        old: Option<Arc<V>>,
        /// `None` if the key is gone.
        new: Option<Arc<V>>,
    },
    /// The subscriber was too slow and has missed changes. It goes on from this snapshot.
    Lagged(Snapshot<K, V>),
}

/// The events of one map, from [`Map::subscribe`].
pub struct Subscription<K, V> {
    map: Map<K, V>,
    notices: Receiver<Notice<K, V>>,
    /// The serial number of the last snapshot that it handed out.
    shown: Option<u64>,
}

impl<K: Key, V: Send + Sync + 'static> Subscription<K, V> {
    pub(super) fn new(map: Map<K, V>, room: usize) -> Self {
        let (sender, notices) = broadcast::channel(room.clamp(1, MOST_ROOM));
        if let Some(subscribers) = map.subscribers.upgrade() {
            subscribers.0.lock().expect("nothing panics under this lock").push(sender);
        }
        Self { map, notices, shown: None }
    }

    /// The next event, or `None` once the pipeline has ended. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Event<K, V>> {
        if self.shown.is_none() {
            self.map.ready().await.ok()?;
            return Some(Event::Loaded(self.show()));
        }
        loop {
            return match self.notices.recv().await {
                Ok((serial, _)) if Some(serial) <= self.shown => continue,
                Ok((_, Some((key, old, new)))) => Some(Event::Changed { key, old, new }),
                Ok((_, None)) => Some(Event::Loaded(self.show())),
                Err(RecvError::Lagged(_)) => Some(Event::Lagged(self.show())),
                Err(RecvError::Closed) => None,
            };
        }
    }

    /// A snapshot is swapped in before its notices are sent, so none that it lacks can have gone by.
    fn show(&mut self) -> Snapshot<K, V> {
        self.notices = self.notices.resubscribe();
        let snapshot = self.map.snapshot();
        self.shown = Some(snapshot.moment.serial);
        snapshot
    }
}

pub(super) struct Subscribers<K, V>(Mutex<Vec<Sender<Notice<K, V>>>>);

impl<K: Clone, V> Subscribers<K, V> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(super) fn tell(&self, serial: u64, differences: Option<Vec<Difference<K, V>>>) {
        let mut senders = self.0.lock().expect("nothing panics under this lock");
        senders.retain(|sender| match &differences {
            Some(differences) => differences.iter().all(|each| sender.send((serial, Some(each.clone()))).is_ok()),
            None => sender.send((serial, None)).is_ok(),
        });
    }
}
