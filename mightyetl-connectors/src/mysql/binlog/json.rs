//! MySQL's binary JSON, printed as a SELECT prints it, and the changes to it that a partial update logs.

use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mysql_async::Value;

use super::cell;
use super::reader::{Malformed, Parsed, Reader, utf8};
use crate::mysql::value::time;
use mightyetl_core::value::Digits;

/// Appends a document, after applying the logged `changes` to it.
pub(super) fn print(document: &[u8], changes: &[u8], out: &mut String) -> Parsed<()> {
    let (mut root, mut reader) = (Node::Stored(Stored::document(document)), Reader(changes));
    while !reader.is_empty() {
        let (operation, path) = (reader.byte()?, utf8(reader.packed_bytes()?)?);
        let mut value = || reader.packed_bytes().map(|bytes| Node::Stored(Stored::document(bytes)));
        let change = match operation {
            0 => Change::Replace(value()?),
            1 => Change::Insert(value()?),
            2 => Change::Remove,
            _ => return Err(Malformed),
        };
        root.apply(&legs(path).filter(|legs| legs.len() <= DEEPEST).ok_or(Malformed)?, change)?;
    }
    Printer { out, values_left: document.len() + changes.len() + 1 }.node(&root, 0)
}

/// The server nests at most 100 levels.
const DEEPEST: usize = 150;
const LITERAL: u8 = 4;

/// A value's type, and the bytes that start with it.
#[derive(Clone, Copy)]
struct Stored<'a>(u8, &'a [u8]);

/// An object or an array: a table of keys and one of values, with offsets of `width` bytes.
struct Container<'a> {
    bytes: &'a [u8],
    is_object: bool,
    width: usize,
    len: usize,
}

impl<'a> Stored<'a> {
    /// An empty value, which a lax `sql_mode` can put into a NOT NULL column, reads as `null`.
    fn document(bytes: &'a [u8]) -> Self {
        bytes.split_first().map_or(Self(LITERAL, &[0]), |(&kind, rest)| Self(kind, rest))
    }

    fn container(self) -> Parsed<Option<Container<'a>>> {
        let Self(kind @ ..=3, bytes) = self else { return Ok(None) };
        let (width, mut reader) = (if kind & 1 == 0 { 2 } else { 4 }, Reader(bytes));
        let (len, size) = (reader.number(width)? as usize, reader.number(width)? as usize);
        Ok(Some(Container { bytes: Reader(bytes).take(size)?, is_object: kind < 2, width, len }))
    }
}

impl<'a> Container<'a> {
    fn at(&self, offset: usize) -> Parsed<Reader<'a>> {
        self.bytes.get(offset..).map(Reader).ok_or(Malformed)
    }

    fn key(&self, index: usize) -> Parsed<&'a str> {
        let mut entry = self.at(2 * self.width + index * (self.width + 2))?;
        let (offset, len) = (entry.number(self.width)?, entry.number(2)?);
        utf8(self.at(offset as usize)?.take(len as usize)?)
    }

    fn value(&self, index: usize) -> Parsed<Stored<'a>> {
        let keys = if self.is_object { self.len * (self.width + 2) } else { 0 };
        let mut entry = self.at(2 * self.width + keys + index * (self.width + 1))?;
        Ok(match (entry.byte()?, self.width) {
            // What fits is in the place of its offset.
            (kind @ LITERAL..=6, _) | (kind @ (7 | 8), 4) => Stored(kind, entry.0),
            (kind, width) => Stored(kind, self.at(entry.number(width)? as usize)?.0),
        })
    }
}

/// A document that is unpacked only along the paths that change.
enum Node<'a> {
    Stored(Stored<'a>),
    Object(Vec<(String, Node<'a>)>),
    Array(Vec<Node<'a>>),
}

enum Change<'a> {
    Replace(Node<'a>),
    Insert(Node<'a>),
    Remove,
}

enum Leg {
    Member(String),
    Element { index: usize, from_end: bool },
}

/// Reads `$.a."b c"[1][last-2]`.
fn legs(path: &str) -> Option<Vec<Leg>> {
    let (mut rest, mut legs) = (path.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() {
        if let Some(inside) = rest.strip_prefix('[') {
            let index;
            (index, rest) = inside.split_once(']')?;
            legs.push(match index.strip_prefix("last") {
                Some("") => Leg::Element { index: 0, from_end: true },
                Some(back) => Leg::Element { index: back.strip_prefix('-')?.parse().ok()?, from_end: true },
                None => Leg::Element { index: index.parse().ok()?, from_end: false },
            });
            continue;
        }
        let member = rest.strip_prefix('.')?;
        let (key, len) = if member.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(member).into_iter::<String>();
            (strings.next()?.ok()?, strings.byte_offset())
        } else {
            let len = member.find(['.', '[']).unwrap_or(member.len());
            (member[..len].to_owned(), len)
        };
        legs.push(Leg::Member(key));
        rest = &member[len..];
    }
    Some(legs)
}

impl<'a> Node<'a> {
    fn unpack(&mut self) -> Parsed<()> {
        if let Self::Stored(stored) = self
            && let Some(container) = stored.container()?
        {
            let (indexes, value) = (0..container.len, |index| container.value(index).map(Self::Stored));
            *self = match container.is_object {
                true => {
                    Self::Object(indexes.map(|at| Ok((container.key(at)?.into(), value(at)?))).collect::<Parsed<_>>()?)
                }
                false => Self::Array(indexes.map(value).collect::<Parsed<_>>()?),
            };
        }
        Ok(())
    }

    fn apply(&mut self, path: &[Leg], change: Change<'a>) -> Parsed<()> {
        let Some((leg, rest)) = path.split_first() else {
            let Change::Replace(value) = change else { return Err(Malformed) };
            *self = value;
            return Ok(());
        };
        self.unpack()?;
        match (self, leg) {
            (Self::Object(members), Leg::Member(key)) => {
                // Shorter keys come first.
                let place = members.binary_search_by(|(other, _)| (other.len(), other).cmp(&(key.len(), key)));
                match (place, rest, change) {
                    (Err(at), [], Change::Insert(value)) => members.insert(at, (key.clone(), value)),
                    (Ok(at), [], Change::Remove) => _ = members.remove(at),
                    (Ok(at), _, change) => members[at].1.apply(rest, change)?,
                    _ => return Err(Malformed),
                }
            }
            (Self::Array(elements), &Leg::Element { index, from_end }) => {
                let len = elements.len();
                let at = if from_end { len.saturating_sub(index.saturating_add(1)) } else { index };
                match (rest, change) {
                    ([], Change::Insert(value)) => elements.insert(at.min(len), value),
                    _ if index >= len => return Err(Malformed),
                    ([], Change::Remove) => _ = elements.remove(at),
                    (_, change) => elements[at].apply(rest, change)?,
                }
            }
            // A path may take any other value for an array of just that.
            (other, Leg::Element { index: 0, .. }) => other.apply(rest, change)?,
            _ => return Err(Malformed),
        }
        Ok(())
    }
}

struct Printer<'o> {
    out: &'o mut String,
    /// Each value takes a byte. Without this bound, offsets that point to the same value could multiply it.
    values_left: usize,
}

impl Printer<'_> {
    fn node(&mut self, node: &Node<'_>, depth: usize) -> Parsed<()> {
        match node {
            Node::Stored(stored) => self.stored(*stored, depth),
            Node::Array(elements) => self.list(false, elements.len(), |this, at| this.node(&elements[at], depth + 1)),
            Node::Object(members) => self.list(true, members.len(), |this, at| {
                this.key(&members[at].0);
                this.node(&members[at].1, depth + 1)
            }),
        }
    }

    fn list(&mut self, object: bool, len: usize, mut item: impl FnMut(&mut Self, usize) -> Parsed<()>) -> Parsed<()> {
        self.out.push(if object { '{' } else { '[' });
        for index in 0..len {
            self.out.push_str(if index == 0 { "" } else { ", " });
            item(self, index)?;
        }
        self.out.push(if object { '}' } else { ']' });
        Ok(())
    }

    fn key(&mut self, key: &str) {
        string(key, self.out);
        self.out.push_str(": ");
    }

    fn stored(&mut self, stored: Stored<'_>, depth: usize) -> Parsed<()> {
        self.values_left = self.values_left.checked_sub(1).filter(|_| depth <= DEEPEST).ok_or(Malformed)?;
        match stored.container()? {
            Some(container) => self.list(container.is_object, container.len, |this, index| {
                if container.is_object {
                    this.key(container.key(index)?);
                }
                this.stored(container.value(index)?, depth + 1)
            }),
            None => scalar(stored, self.out),
        }
    }
}

fn scalar(Stored(kind, bytes): Stored<'_>, out: &mut String) -> Parsed<()> {
    let (mut reader, mut buffer) = (Reader(bytes), itoa::Buffer::new());
    match kind {
        LITERAL => out.push_str(["null", "true", "false"].get(usize::from(reader.byte()?)).ok_or(Malformed)?),
        5 => out.push_str(buffer.format(reader.number(2)? as i16)),
        6 => out.push_str(buffer.format(reader.number(2)?)),
        7 => out.push_str(buffer.format(reader.number(4)? as i32)),
        8 => out.push_str(buffer.format(reader.number(4)?)),
        9 => out.push_str(buffer.format(reader.number(8)? as i64)),
        10 => out.push_str(buffer.format(reader.number(8)?)),
        11 => {
            double(Some(f64::from_bits(reader.number(8)?)).filter(|number| number.is_finite()).ok_or(Malformed)?, out)
        }
        12 => string(utf8(counted(&mut reader)?)?, out),
        15 => opaque(reader.byte()?, counted(&mut reader)?, out)?,
        _ => return Err(Malformed),
    }
    Ok(())
}

/// Bytes behind a count of seven bits to a byte.
fn counted<'a>(reader: &mut Reader<'a>) -> Parsed<&'a [u8]> {
    let mut len = 0;
    for shift in (0..35).step_by(7) {
        let byte = reader.byte()?;
        len |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return reader.take(len as usize);
        }
    }
    Err(Malformed)
}

/// A value of the column type with this `code`.
fn opaque(code: u8, bytes: &[u8], out: &mut String) -> Parsed<()> {
    let mut reader = Reader(bytes);
    let value = match code {
        246 => {
            let (precision, scale) = (reader.byte()?, reader.byte()?);
            return cell::decimal(reader.0, precision, scale, out);
        }
        11 => cell::time(reader.number(8)? as i64),
        7 | 10 | 12 => cell::date_time(reader.number(8)? as i64),
        _ => {
            let lines = bytes.chunks(57).map(|line| BASE64_STANDARD.encode(line));
            string(&format!("base64:type{code}:{}", lines.collect::<Vec<_>>().join("\n")), out);
            return Ok(());
        }
    };
    out.push('"');
    match value {
        Value::Date(year, month, day, ..) if code == 10 => time::date(year, month, day, out),
        Value::Date(year, month, day, hour, minute, second, micros) => {
            time::date(year, month, day, out);
            _ = write!(out, " {hour:02}:{minute:02}:{second:02}.{micros:06}");
        }
        Value::Time(negative, days, hour, minute, second, micros) => {
            out.extend(negative.then_some('-'));
            time::clock(days * 24 + u32::from(hour), minute, second, out);
            _ = write!(out, ".{micros:06}");
        }
        _ => return Err(Malformed),
    }
    out.push('"');
    Ok(())
}

fn double(number: f64, out: &mut String) {
    let digits = Digits::of(zmij::Buffer::new().format_finite(number.abs()));
    out.extend(number.is_sign_negative().then_some('-'));
    match digits.leading_power() {
        power if power >= -15 && (power < 15 || digits.exponent < 0) => {
            digits.plain(out);
            out.push_str(if digits.exponent < 0 { "" } else { ".0" });
        }
        power => {
            digits.mantissa(out);
            _ = write!(out, "e{power}");
        }
    }
}

fn string(mut text: &str, out: &mut String) {
    out.push('"');
    while let Some(at) = text.bytes().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        out.push_str(&text[..at]);
        let byte = text.as_bytes()[at];
        _ = match b"\"\\\x08\x0c\n\r\t".iter().position(|&special| special == byte) {
            Some(index) => write!(out, "\\{}", char::from(b"\"\\bfnrt"[index])),
            None => write!(out, "\\u{byte:04x}"),
        };
        text = &text[at + 1..];
    }
    out.push_str(text);
    out.push('"');
}
