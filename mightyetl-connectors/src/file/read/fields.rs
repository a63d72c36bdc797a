//! Splits a row of CSV into fields.
//!
//! The `csv` crate would not do: it takes `""` for an empty field, and it reads past a broken quote without a word.

use std::borrow::Cow;
use std::ops::Range;

use super::text::{break_length, line_breaks};

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    pub(super) quotes: bool,
}

pub(super) struct Field {
    /// Without the enclosing quotes.
    pub(super) range: Range<usize>,
    pub(super) quoted: bool,
    has_doubled_quote: bool,
}

/// A row whose end is found.
pub(super) struct Row {
    /// Without the line break.
    pub(super) length: usize,
    pub(super) bytes: usize,
    pub(super) lines: u64,
    /// Whether text follows a closing quote.
    pub(super) broken: bool,
}

/// Beyond this, fields are not kept, so that a row of separators takes no more memory than its text.
pub(super) const MOST_FIELDS: usize = 20_000;

impl Field {
    #[inline]
    pub(super) fn text<'r>(&self, row: &'r str) -> Cow<'r, str> {
        let text = &row[self.range.clone()];
        if self.has_doubled_quote { text.replace("\"\"", "\"").into() } else { text.into() }
    }

    #[inline]
    pub(super) fn trimmed<'r>(&self, row: &'r [u8]) -> &'r [u8] {
        row[self.range.clone()].trim_ascii()
    }
}

impl Dialect {
    /// Splits the first row. `None` if it goes on past `bytes`, which at the end of the file means an open quote.
    #[inline]
    pub(super) fn split(self, bytes: &[u8], ended: bool, fields: &mut Vec<Field>) -> Option<Row> {
        let ends_field = |&byte: &u8| byte == self.delimiter || byte == b'\n' || byte == b'\r';
        let field_end = |from: usize| bytes[from..].iter().position(ends_field).map_or(bytes.len(), |at| from + at);
        let (mut at, mut lines, mut broken) = (0, 1, false);
        fields.clear();
        loop {
            let padding = bytes[at..].iter().take_while(|&&byte| byte == b' ' && self.delimiter != b' ').count();
            let field = if self.quotes && bytes.get(at + padding) == Some(&b'"') {
                let start = at + padding + 1;
                let (mut end, mut has_doubled_quote) = (start, false);
                loop {
                    end += memchr::memchr(b'"', &bytes[end..])?;
                    if bytes.get(end + 1) != Some(&b'"') {
                        break;
                    }
                    (end, has_doubled_quote) = (end + 2, true);
                }
                lines += line_breaks(&bytes[start..end]);
                at = field_end(end + 1);
                broken |= bytes[end + 1..at].iter().any(|&byte| byte != b' ');
                Field { range: start..end, quoted: true, has_doubled_quote }
            } else {
                let range = at..field_end(at);
                at = range.end;
                Field { range, quoted: false, has_doubled_quote: false }
            };
            if fields.len() <= MOST_FIELDS {
                fields.push(field);
            }
            if bytes.get(at) != Some(&self.delimiter) {
                return Some(Row { length: at, bytes: at + break_length(&bytes[at..], ended)?, lines, broken });
            }
            at += 1;
        }
    }
}
