//! Remembered answers, bounded in number, bytes and age.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use lru::LruCache;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::Found;
use crate::{Result, Row};

const MAX_BYTES: usize = 64 << 20;

pub(super) struct Cache {
    capacity: usize,
    ttl: Duration,
    entries: Mutex<Entries>,
}

struct Entries {
    recent: LruCache<Vec<u8>, Entry, std::hash::RandomState>,
    bytes: usize,
}

struct Entry {
    /// Empty while the first lookup is under way, which equal ones then wait for. A failure leaves it empty.
    answer: Arc<OnceCell<Arc<Found>>>,
    asked: Instant,
    bytes: usize,
}

impl Cache {
    pub(super) fn new(capacity: usize, ttl: Duration) -> Self {
        let recent = LruCache::unbounded_with_hasher(Default::default());
        Self { capacity, ttl, entries: Mutex::new(Entries { recent, bytes: 0 }) }
    }

    /// The remembered answer for these values, or else that of `find`.
    pub(super) async fn get(&self, values: Row<'_>, find: impl Future<Output = Result<Found>>) -> Result<Arc<Found>> {
        if self.capacity == 0 {
            return find.await.map(Arc::new);
        }
        // JSON tells NULL from text, and the number 1 from the text "1".
        let mut key = Vec::new();
        values.write_json(&mut key);
        let answer = self.answer(&key);
        let found = answer.get_or_try_init(|| async {
            let found = find.await?;
            self.charge(&key, &answer, found.size());
            Ok(Arc::new(found))
        });
        found.await.cloned()
    }

    fn answer(&self, key: &Vec<u8>) -> Arc<OnceCell<Arc<Found>>> {
        let mut entries = self.entries();
        if let Some(entry) = entries.recent.get(key).filter(|entry| entry.asked.elapsed() < self.ttl) {
            return entry.answer.clone();
        }
        let answer = Arc::<OnceCell<_>>::default();
        let entry = Entry { answer: answer.clone(), asked: Instant::now(), bytes: key.len() + size_of::<Entry>() };
        entries.bytes += entry.bytes;
        entries.bytes -= entries.recent.put(key.clone(), entry).map_or(0, |expired| expired.bytes);
        self.trim(&mut entries);
        answer
    }

    fn charge(&self, key: &Vec<u8>, answer: &Arc<OnceCell<Arc<Found>>>, bytes: usize) {
        let mut entries = self.entries();
        if let Some(entry) = entries.recent.peek_mut(key).filter(|entry| Arc::ptr_eq(&entry.answer, answer)) {
            entry.bytes += bytes;
            entries.bytes += bytes;
            self.trim(&mut entries);
        }
    }

    fn trim(&self, entries: &mut Entries) {
        while (entries.recent.len() > self.capacity || entries.bytes > MAX_BYTES)
            && let Some((_, oldest)) = entries.recent.pop_lru()
        {
            entries.bytes -= oldest.bytes;
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().expect("nothing panics under this lock")
    }
}
