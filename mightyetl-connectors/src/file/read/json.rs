//! Finds the records of JSON and JSON Lines. [`JsonRows`] parses each.

use std::sync::Arc;

use mightyetl_core::{Batch, Error, JsonRows, Offset, Result, Table, TableName};

use super::text::{first_line, line_breaks};
use super::{Reader, Text};

pub(super) struct Json {
    rows: JsonRows,
    /// `None` for JSON Lines, where a broken record cannot hide the next.
    place: Option<Place>,
}

/// A file holds arrays of records, or records, one after the other.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    ArrayStart,
    AfterElement,
    AfterComma,
}

impl Json {
    pub(super) fn lines(table: TableName) -> Self {
        Self { rows: JsonRows::new(table), place: None }
    }

    pub(super) fn values(table: TableName) -> Self {
        Self { rows: JsonRows::new(table), place: Some(Place::Outside) }
    }
}

impl Reader for Json {
    fn begin(&mut self, _: &mut Text) -> Result<()> {
        self.place = self.place.and(Some(Place::Outside));
        Ok(())
    }

    fn next(&mut self, text: &mut Text) -> Result<bool> {
        match &mut self.place {
            Some(place) => next_value(place, text),
            None => next_line(text),
        }
    }

    fn push(&mut self, record: &str, line: u64, batch: &mut Batch, offset: Offset) -> Result<()> {
        self.rows.push_at(record, batch, offset, line)
    }

    fn table(&self) -> &Arc<Table> {
        self.rows.table()
    }

    fn learns(&self) -> bool {
        true
    }

    fn learn(&mut self, record: &str) {
        // A bad record is rejected when its turn comes.
        _ = self.rows.learn(record);
    }
}

fn next_line(text: &mut Text) -> Result<bool> {
    loop {
        match first_line(text.rest(), text.ended()) {
            None => text.more()?,
            Some((_, 0)) => return Ok(false),
            Some((length, bytes)) if text.rest()[..length].trim_ascii().is_empty() => text.skip(bytes, 1),
            Some((length, bytes)) => return text.take_record(length, bytes, 1).map(|()| true),
        }
    }
}

fn next_value(place: &mut Place, text: &mut Text) -> Result<bool> {
    use Place::{AfterComma, AfterElement, ArrayStart, Outside};
    loop {
        let Some(&byte) = text.rest().first() else {
            match (text.ended(), *place) {
                (false, _) => text.more()?,
                (true, Outside) => return Ok(false),
                (true, _) => return Err(cut_off(text)),
            }
            continue;
        };
        *place = match (*place, byte) {
            (same, b' ' | b'\t' | b'\r' | b'\n') => same,
            (Outside, b'[') => ArrayStart,
            (ArrayStart | AfterElement | AfterComma, b']') => Outside,
            (AfterElement, b',') => AfterComma,
            (AfterElement, _) | (_, b',' | b']' | b'}') => {
                return Err(text.error(text.line(), "the JSON has a comma or a bracket too many or too few"));
            }
            (Outside, b'{') | (ArrayStart | AfterComma, _) => break,
            (Outside, _) => {
                let error = text.error(text.line(), "the file has something other than JSON arrays and objects");
                return Err(error.with_remedy("remove it, or set `format`"));
            }
        };
        text.skip(1, u64::from(byte == b'\n'));
    }
    if *place != Outside {
        *place = AfterElement;
    }
    loop {
        match value_length(text.rest()) {
            Some(length) => {
                return text.take_record(length, length, line_breaks(&text.rest()[..length])).map(|()| true);
            }
            None if text.ended() => return Err(cut_off(text)),
            None => text.more()?,
        }
    }
}

/// Where the first value ends, going only by its brackets and strings.
fn value_length(bytes: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (0_usize, 0);
    loop {
        match *bytes.get(at)? {
            b'"' => loop {
                at += 1 + memchr::memchr2(b'"', b'\\', bytes.get(at + 1..)?)?;
                if bytes[at] == b'"' {
                    break;
                }
                at += 1;
            },
            b',' | b']' | b'}' if depth == 0 => return Some(at),
            b']' | b'}' if depth == 1 => return Some(at + 1),
            b']' | b'}' => depth -= 1,
            b'[' | b'{' => depth += 1,
            _ => {}
        }
        at += 1;
    }
}

fn cut_off(text: &Text) -> Error {
    text.error(text.line(), "the JSON is cut off, or a quote or a bracket is not closed")
        .with_remedy("wait until the file is complete, or mend it")
}
