//! Finds where the records of LDIF start and end.

use mightyetl_core::Result;

use crate::file::read::Text;
use crate::file::read::text::first_line;

/// Makes the next record the text's latest, without the comments and the version above it.
pub(super) fn next(text: &mut Text) -> Result<bool> {
    let mut in_comment = false;
    loop {
        let Some((length, bytes)) = first_line(text.rest(), text.ended()) else {
            text.more()?;
            continue;
        };
        let line = &text.rest()[..length];
        in_comment = line.starts_with(b"#") || in_comment && line.starts_with(b" ");
        match after_name(line, b"version:").map(<[u8]>::trim_ascii) {
            _ if bytes == 0 => return Ok(false),
            Some(b"1") => {}
            Some(_) => {
                let error = text.error(text.line(), "the file is not of version 1 of LDIF");
                return Err(error.with_remedy("export it as version 1"));
            }
            None if in_comment || line.trim_ascii().is_empty() => {}
            None => break,
        }
        text.skip(bytes, 1);
    }
    let extent = loop {
        match extent(text.rest(), text.ended()) {
            Some(extent) => break extent,
            None => text.more()?,
        }
    };
    text.take_record(extent.length, extent.bytes, extent.lines)?;
    if extent.splits_character {
        join_characters(text.record_mut());
    }
    Ok(true)
}

pub(super) fn is_dn(line: &[u8]) -> bool {
    after_name(line, b"dn:").is_some()
}

#[inline]
fn after_name<'l>(line: &'l [u8], name: &[u8]) -> Option<&'l [u8]> {
    line.split_at_checked(name.len()).filter(|(start, _)| start.eq_ignore_ascii_case(name)).map(|(_, rest)| rest)
}

#[derive(Clone, Copy, Default)]
struct Extent {
    /// Without the last line break, and with it.
    length: usize,
    bytes: usize,
    lines: u64,
    splits_character: bool,
}

/// The record that `bytes` start with, or `None` until its end is among them.
fn extent(bytes: &[u8], ended: bool) -> Option<Extent> {
    let (mut whole, mut before_spaces) = (Extent::default(), None);
    loop {
        let (length, with_break) = first_line(&bytes[whole.bytes..], ended)?;
        let line = &bytes[whole.bytes..][..length];
        match (line, before_spaces) {
            // A line of spaces goes on with a value, unless it is all that parts two entries.
            ([b' ', rest @ ..], _) if rest.trim_ascii().is_empty() => _ = before_spaces.get_or_insert(whole),
            _ if line.trim_ascii().is_empty() => return Some(whole),
            (_, Some(record)) if is_dn(line) => return Some(record),
            ([b'#', ..], _) => {}
            _ => before_spaces = None,
        }
        whole.splits_character |= matches!(line, [b' ', 0x80..0xC0, ..]);
        (whole.length, whole.bytes, whole.lines) = (whole.bytes + length, whole.bytes + with_break, whole.lines + 1);
    }
}

/// Moves each fold that is inside a character to that character's end, so that the record is text.
fn join_characters(record: &mut [u8]) {
    // Where the folds start that are just before `at`.
    let (mut folds, mut at) = (None, 0);
    while at < record.len() {
        (folds, at) = match (&record[at..], folds) {
            ([b'\r', b'\n', b' ', ..], _) => (folds.or(Some(at)), at + 3),
            ([b'\r' | b'\n', b' ', ..], _) => (folds.or(Some(at)), at + 2),
            // A character has at most three bytes after its first.
            ([0x80..0xC0, ..], Some(start)) if record[..start].iter().rev().take(3).any(|&byte| byte >= 0xC0) => {
                record[start..=at].rotate_right(1);
                (Some(start + 1), at + 1)
            }
            _ => (None, at + 1),
        };
    }
}
