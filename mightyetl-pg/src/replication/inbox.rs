//! Splits received bytes into the protocol's messages, in place.

use std::ops::Range;

use mightyetl_core::{Error, Result};

use crate::error::malformed;

/// The tag and the length.
const HEADER: usize = 5;

/// Postgres builds no message over 1 GiB.
pub(super) const MAX_MESSAGE: usize = (1 << 30) + HEADER;

pub(super) struct Inbox {
    bytes: Vec<u8>,
    /// Where the first message not yet taken begins.
    start: usize,
    pub(super) max_message: usize,
}

impl Inbox {
    pub(super) fn new(max_message: usize) -> Self {
        Self { bytes: Vec::new(), start: 0, max_message }
    }

    /// The tag and whole size of the next message, once its header is here.
    #[inline]
    fn header(&self) -> Result<Option<(u8, usize)>> {
        let Some(&[tag, length @ ..]) = self.bytes[self.start..].first_chunk::<HEADER>() else { return Ok(None) };
        let size = (u32::from_be_bytes(length) as usize).saturating_add(1);
        if (HEADER..=self.max_message).contains(&size) {
            Ok(Some((tag, size)))
        } else {
            Err(malformed("its length is impossible"))
        }
    }

    /// Takes the next whole message. Its body is a range, so that a loop can skip messages without holding a borrow.
    #[inline]
    pub(super) fn take(&mut self) -> Result<Option<(u8, Range<usize>)>> {
        Ok(self.header()?.filter(|(_, size)| self.start + size <= self.bytes.len()).map(|(tag, size)| {
            let body = self.start + HEADER..self.start + size;
            self.start = body.end;
            (tag, body)
        }))
    }

    /// Valid until the next call of `room`.
    #[inline]
    pub(super) fn body(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range]
    }

    /// The buffer to append to, with spare capacity for at least half of `chunk` and for the message under way.
    pub(super) fn room(&mut self, chunk: usize) -> Result<&mut Vec<u8>> {
        let needed = self.header()?.map_or(0, |(_, size)| size).max(self.bytes.len() - self.start);
        self.bytes.drain(..self.start);
        self.start = 0;
        if self.bytes.capacity() < needed + chunk / 2 {
            self.bytes
                .try_reserve_exact(needed + chunk - self.bytes.len())
                .map_err(|_| Error::fatal(format!("no memory for a message of {needed} bytes from Postgres")))?;
        } else if self.bytes.capacity() > needed + 4 * chunk {
            self.bytes.shrink_to(needed + chunk);
        }
        Ok(&mut self.bytes)
    }
}
