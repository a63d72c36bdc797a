//! Reads numbers and strings off the front of an event, and never past its end.

use std::io::Read;

use flate2::bufread::{DeflateDecoder, ZlibDecoder};
use mightyetl_core::Error;

/// Bytes that are not what the format calls for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Malformed;

pub(super) type Parsed<T> = Result<T, Malformed>;

impl From<Malformed> for Error {
    #[cold]
    fn from(_: Malformed) -> Self {
        Error::fatal("a binlog event is malformed").with_remedy(super::COPY_AGAIN)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..len).ok_or(Malformed)
    }

    #[inline]
    pub(super) fn byte(&mut self) -> Parsed<u8> {
        self.0.split_off_first().copied().ok_or(Malformed)
    }

    /// A little-endian number of `len` bytes.
    #[inline]
    pub(super) fn number(&mut self, len: usize) -> Parsed<u64> {
        self.take(len).map(little_endian)
    }

    /// Bytes behind their count, which takes `prefix` bytes.
    #[inline]
    pub(super) fn counted(&mut self, prefix: usize) -> Parsed<&'a [u8]> {
        let len = self.number(prefix)?;
        self.take(len as usize)
    }

    /// A number of as many bytes as its first one says.
    #[inline]
    pub(super) fn packed(&mut self) -> Parsed<u64> {
        match self.byte()? {
            small @ ..=250 => Ok(small.into()),
            252 => self.number(2),
            253 => self.number(3),
            254 => self.number(8),
            _ => Err(Malformed),
        }
    }

    /// Bytes behind their [packed](Self::packed) count.
    pub(super) fn packed_bytes(&mut self) -> Parsed<&'a [u8]> {
        let len = self.packed()?;
        self.take(len as usize)
    }

    /// A name behind its count, and the NUL after it.
    #[inline]
    pub(super) fn name(&mut self) -> Parsed<&'a str> {
        let name = utf8(self.counted(1)?)?;
        self.byte()?;
        Ok(name)
    }
}

#[inline]
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[inline]
pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[inline]
pub(super) fn utf8(bytes: &[u8]) -> Parsed<&str> {
    str::from_utf8(bytes).map_err(|_| Malformed)
}

/// Whether a bit is set, counted from the lowest of the first byte.
#[inline]
pub(super) fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

/// Unpacks what MariaDB compressed, in an event or in a column.
pub(super) fn inflate(packed: &[u8]) -> Parsed<Vec<u8>> {
    const ZLIB: u8 = 8;
    const WITHOUT_WRAPPER: u8 = 8;
    let mut reader = Reader(packed);
    let header = reader.byte()?;
    let len = big_endian(reader.take(usize::from(header & 7))?);
    let mut bytes = Vec::new();
    // One byte more is asked for, so that the stream's end and its checksum are read.
    let read = match (header >> 4, header & WITHOUT_WRAPPER) {
        (ZLIB, 0) => ZlibDecoder::new(reader.0).take(len + 1).read_to_end(&mut bytes),
        (ZLIB, _) => DeflateDecoder::new(reader.0).take(len + 1).read_to_end(&mut bytes),
        _ => return Err(Malformed),
    };
    if read.is_ok_and(|read| read as u64 == len) { Ok(bytes) } else { Err(Malformed) }
}
