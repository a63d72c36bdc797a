//! Kafka records, end to end in one buffer that is used again and again.

use std::ops::Range;
use std::sync::Arc;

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
    place: Place,
}

/// Which partitions of its topic a record goes to.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// Any one, if it has no key.
    ByKey,
    First,
    Everywhere,
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) topic: &'a Arc<Topic>,
    pub(crate) place: Place,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    headers: &'a [(usize, Arc<str>, Part)],
    bytes: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline]
    pub(crate) fn headers(self) -> impl ExactSizeIterator<Item = (&'a str, Option<&'a [u8]>)> {
        self.headers.iter().map(move |(_, name, value)| (&**name, value.clone().map(|at| &self.bytes[at])))
    }

    /// Its size, with the most that Kafka adds to it.
    #[inline]
    pub(crate) fn size(self) -> usize {
        const BATCH_AND_RECORD_FRAME: usize = 100;
        const HEADER_FRAME: usize = 10;
        let len = |part: Option<&[u8]>| part.map_or(0, <[u8]>::len);
        let headers = self.headers().map(|(name, value)| HEADER_FRAME + name.len() + len(value));
        BATCH_AND_RECORD_FRAME + len(self.key) + len(self.value) + headers.sum::<usize>()
    }
}

impl Records {
    /// One record, for the topic's first partition.
    pub(crate) fn of(topic: &Arc<Topic>, key: &str, value: &str) -> Self {
        let mut records = Self::default();
        records.add_first(topic, key, Some(value));
        records
    }

    /// Adds a record for the topic's first partition.
    pub(crate) fn add_first(&mut self, topic: &Arc<Topic>, key: &str, value: Option<&str>) {
        let [key, value] = [Some(key), value].map(|text| self.text(text?));
        self.push(topic, key, value);
        self.place(Place::First);
    }

    /// Appends text for a part of a record.
    pub(super) fn text(&mut self, text: &str) -> Part {
        let start = self.size();
        self.bytes.extend_from_slice(text.as_bytes());
        Some(start..self.size())
    }

    /// Takes back all that was added since it had `len` records and this `size`.
    pub(crate) fn truncate(&mut self, len: usize, size: usize) {
        self.bytes.truncate(size);
        self.entries.truncate(len);
        self.headers.retain(|(record, ..)| *record < len);
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        // One large record must not keep its memory.
        self.bytes.shrink_to(1 << 20);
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
        self.entries.push(Entry { topic: self.topics.len() - 1, key, value, place: Place::ByKey });
    }

    /// Sends the last record there, and not to its key's partition.
    pub(super) fn place(&mut self, place: Place) {
        self.entries.last_mut().expect("a record was pushed").place = place;
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        self.iter_from(0)
    }

    #[inline]
    pub(crate) fn iter_from(&self, first: usize) -> impl Iterator<Item = Record<'_>> {
        let headers_before = |index| self.headers.partition_point(|(record, ..)| *record < index);
        self.entries[first..].iter().zip(first..).map(move |(entry, index)| Record {
            topic: &self.topics[entry.topic],
            place: entry.place,
            key: entry.key.clone().map(|at| &self.bytes[at]),
            value: entry.value.clone().map(|at| &self.bytes[at]),
            headers: &self.headers[headers_before(index)..headers_before(index + 1)],
            bytes: &self.bytes,
        })
    }
}
