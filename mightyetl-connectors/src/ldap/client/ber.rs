//! The part of ASN.1's basic encoding rules that LDAP uses: tags of one byte, and definite lengths.

use mightyetl_core::{Error, Result};

pub(super) const BOOLEAN: u8 = 0x01;
pub(super) const INTEGER: u8 = 0x02;
pub(super) const STRING: u8 = 0x04;
pub(super) const ENUMERATED: u8 = 0x0a;
pub(super) const SEQUENCE: u8 = 0x30;
pub(super) const SET: u8 = 0x31;

/// Appends elements.
#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    /// An element whose content `fill` writes.
    pub(super) fn nested<T>(&mut self, tag: u8, fill: impl FnOnce(&mut Self) -> T) -> T {
        self.0.extend([tag, 0]);
        let start = self.0.len();
        let filled = fill(self);
        let length = self.0.len() - start;
        if length < 0x80 {
            self.0[start - 1] = length as u8;
        } else {
            let digits = &length.to_be_bytes()[length.leading_zeros() as usize / 8..];
            self.0[start - 1] = 0x80 | digits.len() as u8;
            self.0.splice(start..start, digits.iter().copied());
        }
        filled
    }

    pub(super) fn bytes(&mut self, tag: u8, content: impl AsRef<[u8]>) {
        self.nested(tag, |out| out.0.extend_from_slice(content.as_ref()));
    }

    pub(super) fn number(&mut self, tag: u8, number: u32) {
        // The first bit is the sign.
        let number = u64::from(number);
        self.bytes(tag, &number.to_be_bytes()[(number.leading_zeros() as usize - 1) / 8..]);
    }

    pub(super) fn boolean(&mut self, tag: u8, value: bool) {
        self.bytes(tag, [if value { 0xff } else { 0 }]);
    }
}

/// Takes elements from the front.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    /// The next element's tag and content.
    pub(super) fn any(&mut self) -> Result<(u8, &'a [u8])> {
        let (head, length) = measure(self.0)?.ok_or_else(malformed)?;
        let (tag, (content, rest)) = (self.0[0], self.0[head..].split_at_checked(length).ok_or_else(malformed)?);
        self.0 = rest;
        Ok((tag, content))
    }

    pub(super) fn bytes(&mut self, tag: u8) -> Result<&'a [u8]> {
        self.optional(tag)?.ok_or_else(malformed)
    }

    pub(super) fn optional(&mut self, tag: u8) -> Result<Option<&'a [u8]>> {
        if self.0.first() == Some(&tag) { Ok(Some(self.any()?.1)) } else { Ok(None) }
    }

    pub(super) fn nested(&mut self, tag: u8) -> Result<Self> {
        self.bytes(tag).map(Self)
    }

    pub(super) fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes(STRING)?).map_err(|_| malformed())
    }

    pub(super) fn number(&mut self, tag: u8) -> Result<u32> {
        u32::try_from(number(self.bytes(tag)?)?).map_err(|_| malformed())
    }
}

/// The sizes of the first element's head and content, once its head is there.
pub(super) fn measure(bytes: &[u8]) -> Result<Option<(usize, usize)>> {
    match bytes {
        [] | [_] => Ok(None),
        [_, length @ ..0x80, ..] => Ok(Some((2, usize::from(*length)))),
        [_, count, rest @ ..] => {
            let Some(digits) = rest.get(..usize::from(count & 0x7f)) else { return Ok(None) };
            Ok(Some((2 + digits.len(), usize::try_from(number(digits)?).map_err(|_| malformed())?)))
        }
    }
}

fn number(digits: &[u8]) -> Result<u64> {
    match digits.len() {
        1..=8 => Ok(digits.iter().fold(0, |number, &digit| number << 8 | u64::from(digit))),
        _ => Err(malformed()),
    }
}

pub(super) fn malformed() -> Error {
    Error::fatal("the server's answer is not LDAP").with_remedy("check the scheme and the port of `url`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_and_numbers_take_their_shortest_form_and_read_back() {
        for (number, encoded) in [(0, &[2, 1, 0][..]), (127, &[2, 1, 127]), (128, &[2, 2, 0, 128])] {
            let mut out = Writer::default();
            out.number(INTEGER, number);
            assert_eq!((&*out.0, Reader(encoded).number(INTEGER).unwrap()), (encoded, number));
        }
        for (length, head) in [(127, &[4, 127][..]), (128, &[4, 0x81, 128]), (65_536, &[4, 0x83, 1, 0, 0])] {
            let (mut out, content) = (Writer::default(), vec![7; length]);
            out.bytes(STRING, &content);
            assert!(out.0.starts_with(head));
            assert_eq!(Reader(&out.0).bytes(STRING).unwrap(), content);
            assert!(Reader(&out.0[..out.0.len() - 1]).any().is_err());
        }
        assert!(Reader(&[4, 0x80, 0, 0]).any().is_err());
    }
}
