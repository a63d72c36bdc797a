//! Kafka records, end to end in one buffer that is used again and again.

use std::ops::Range;
use std::sync::Arc;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use crate::client::Topic;

/// A place in the buffer. `None` is null.
pub(super) type Part = Option<Range<usize>>;

#[derive(Default)]
pub(crate) struct Records {
    pub(super) bytes: Vec<u8>,
    entries: Vec<Entry>,
    topics: Vec<Arc<Topic>>,
    /// Each header with the index of its record. Few records have any.
    headers: Vec<(usize, Arc<str>, Part)>,
}

struct Entry {
    topic: usize,
    key: Part,
    value: Part,
    partition: Option<i32>,
}

/// Stands for every partition of the topic.
pub(crate) const EVERY_PARTITION: i32 = i32::MAX;

impl Records {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn clear(&mut self, most_capacity: usize) {
        self.bytes.clear();
        self.bytes.shrink_to(most_capacity);
        self.entries.clear();
        self.topics.clear();
        self.headers.clear();
    }

    /// Gives a header to the record that is pushed next.
    pub(super) fn header(&mut self, name: impl Into<Arc<str>>, value: Part) {
        self.headers.push((self.entries.len(), name.into(), value));
    }

    #[inline]
    pub(super) fn push(&mut self, topic: &Arc<Topic>, key: Part, value: Part) {
        if !self.topics.last().is_some_and(|last| Arc::ptr_eq(last, topic)) {
            self.topics.push(topic.clone());
        }
        self.entries.push(Entry { topic: self.topics.len() - 1, key, value, partition: None });
    }

    /// Sends the last record to this partition, and not to its key's.
    pub(super) fn place(&mut self, partition: i32) {
        self.entries.last_mut().expect("a record was pushed").partition = Some(partition);
    }

    /// The size of the largest record from index `first` on, with the most that Kafka adds to it.
    #[inline]
    pub(crate) fn largest_from(&self, first: usize) -> usize {
        const BATCH_AND_RECORD_FRAME: usize = 100;
        const HEADER_FRAME: usize = 10;
        let len = |part: &Part| part.as_ref().map_or(0, Range::len);
        let sizes = self.entries[first..].iter().zip(first..).map(|(entry, index)| {
            let headers = self.headers_of(index).map(|(name, value)| HEADER_FRAME + name.len() + len(value));
            BATCH_AND_RECORD_FRAME + len(&entry.key) + len(&entry.value) + headers.sum::<usize>()
        });
        sizes.max().unwrap_or(0)
    }

    /// Whether a record from index `first` on has no key.
    pub(crate) fn lacks_key_from(&self, first: usize) -> bool {
        self.entries[first..].iter().any(|entry| entry.key.is_none())
    }

    /// A record, without its headers.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> BaseRecord<'_, [u8], [u8]> {
        let entry = &self.entries[index];
        let (key, payload) = (self.part(&entry.key), self.part(&entry.value));
        BaseRecord { key, payload, partition: entry.partition, ..BaseRecord::to(&self.topics[entry.topic].name) }
    }

    pub(crate) fn headers(&self, index: usize) -> Option<OwnedHeaders> {
        self.headers_of(index).fold(None, |headers: Option<OwnedHeaders>, (key, value)| {
            Some(headers.unwrap_or_default().insert(Header { key, value: self.part(value) }))
        })
    }

    /// How many records from index `first` on, up to `most`, have no headers, and share a topic and a way to their partition.
    pub(crate) fn plain_from(&self, first: usize, most: usize) -> usize {
        let with_headers = self.headers.get(self.headers.partition_point(|(record, ..)| *record < first));
        let entries = &self.entries[first..with_headers.map_or(self.len(), |(record, ..)| *record)];
        let plain = |entry: &&Entry| {
            (entry.topic, entry.partition) == (entries[0].topic, entries[0].partition)
                && entry.partition != Some(EVERY_PARTITION)
        };
        entries.iter().take(most).take_while(plain).count()
    }

    #[inline]
    fn part(&self, part: &Part) -> Option<&[u8]> {
        part.clone().map(|range| &self.bytes[range])
    }

    #[inline]
    fn headers_of(&self, index: usize) -> impl Iterator<Item = (&str, &Part)> {
        let first = self.headers.partition_point(|(record, ..)| *record < index);
        self.headers[first..]
            .iter()
            .take_while(move |(record, ..)| *record == index)
            .map(|(_, name, value)| (&**name, value))
    }
}
