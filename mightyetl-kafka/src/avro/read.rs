//! Reads Avro's binary form by a view's steps, and appends JSON as it goes.

use std::io::Write;

use mightyetl_core::value::write_unscaled;

use super::binary::{Flaw, Input};
use super::view::View;
use crate::format::json::Json;
use crate::format::time;

const DEEPEST: usize = 200;
/// Nulls and empty records take no bytes, so a short value can stand for any amount of JSON.
const JSON_FOR_EACH_BYTE: usize = 256;
const JSON_FOR_ANY_VALUE: usize = 1 << 20;
const MICROS_A_DAY: i128 = 86_400_000_000;

/// Reads one value. Each `usize` without a comment is the index of another step.
pub(super) enum Step {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// So many bytes, or with their length in front.
    Bytes(Option<usize>),
    /// Each symbol as JSON.
    Enum(Vec<String>),
    Union(Vec<usize>),
    Array(usize),
    Map(usize),
    /// Each field after its text, and then the closing text.
    Fields(Vec<(String, usize)>, &'static str),
    /// JSON inside a string.
    Document(usize),
    Decimal {
        size: Option<usize>,
        scale: i32,
    },
    BigDecimal {
        as_number: bool,
    },
    Uuid,
    Duration,
    Date,
    Time(Unit),
    Timestamp {
        unit: Unit,
        zone: &'static str,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Millis,
    Micros,
    Nanos,
}

impl Unit {
    /// A count of these as whole microseconds, and the digits of a second's fraction that it has room for.
    fn micros(self, count: i64) -> (i128, u8) {
        match self {
            Self::Millis => (i128::from(count) * 1000, 3),
            Self::Micros => (count.into(), 6),
            Self::Nanos => (count.div_euclid(1000).into(), 6),
        }
    }
}

impl View {
    pub(super) fn json(&self, value: &[u8], out: &mut Vec<u8>) -> Result<(), Flaw> {
        out.raw(&self.opening);
        let limit = out.len() + JSON_FOR_ANY_VALUE + JSON_FOR_EACH_BYTE * value.len();
        let mut reading = Reading { steps: &self.steps, input: Input(value), out, limit, document: Vec::new() };
        match self.is_bare_bytes {
            true => reading.out.base64(std::mem::take(&mut reading.input.0)),
            false => reading.value(self.root, 0)?,
        }
        reading.out.push(b'}');
        if reading.input.0.is_empty() { Ok(()) } else { Err("bytes are left over") }
    }
}

struct Reading<'a> {
    steps: &'a [Step],
    input: Input<'a>,
    out: &'a mut Vec<u8>,
    limit: usize,
    document: Vec<u8>,
}

impl Reading<'_> {
    fn value(&mut self, step: usize, depth: usize) -> Result<(), Flaw> {
        if self.out.len() > self.limit {
            return Err("it is hundreds of times larger as JSON");
        }
        if depth > DEEPEST {
            return Err("it is nested more than 200 deep");
        }
        let (input, out) = (&mut self.input, &mut *self.out);
        match &self.steps[step] {
            Step::Null => out.raw("null"),
            Step::Boolean => match input.array()? {
                [0] => out.raw("false"),
                [1] => out.raw("true"),
                _ => return Err("a boolean is neither 0 nor 1"),
            },
            Step::Int => out.integer(input.int()?),
            Step::Long => out.integer(input.long()?),
            Step::Float => out.float(f32::from_le_bytes(input.array()?)),
            Step::Double => out.float(f64::from_le_bytes(input.array()?)),
            Step::String => out.string(input.string()?),
            Step::Bytes(size) => out.base64(bytes(input, *size)?),
            Step::Enum(symbols) => out.raw(input.choice(symbols)?),
            Step::Union(branches) => {
                let branch = *input.choice(branches)?;
                self.value(branch, depth + 1)?;
            }
            &Step::Array(items) => self.blocks(items, *b"[]", depth)?,
            &Step::Map(values) => self.blocks(values, *b"{}", depth)?,
            Step::Fields(fields, closing) => {
                for (opening, field) in fields {
                    self.out.raw(opening);
                    self.value(*field, depth + 1)?;
                }
                self.out.raw(closing);
            }
            &Step::Document(inner) => {
                let start = out.len();
                self.value(inner, depth)?;
                self.document.clear();
                self.document.extend(self.out.drain(start..));
                self.out.string(str::from_utf8(&self.document).expect("JSON is UTF-8"));
            }
            logical => logical.as_text(input, out)?,
        }
        Ok(())
    }

    fn blocks(&mut self, step: usize, [opening, closing]: [u8; 2], depth: usize) -> Result<(), Flaw> {
        self.out.push(opening);
        while let count @ 1.. = self.input.block()? {
            for _ in 0..count {
                if opening == b'{' {
                    self.out.string(self.input.string()?);
                    self.out.push(b':');
                }
                self.value(step, depth + 1)?;
                self.out.push(b',');
            }
        }
        self.out.close(closing);
        Ok(())
    }
}

impl Step {
    fn as_text(&self, input: &mut Input<'_>, out: &mut Vec<u8>) -> Result<(), Flaw> {
        match *self {
            Self::Decimal { size, scale } => return number(bytes(input, size)?, scale, out),
            Self::BigDecimal { as_number } => {
                let mut inner = Input(input.sized()?);
                let (unscaled, scale) = (inner.sized()?, inner.int()?);
                if as_number {
                    return number(unscaled, scale, out);
                }
                _ = write!(out, "{{\"scale\":{scale},\"value\":");
                out.base64(unscaled);
                out.push(b'}');
                return Ok(());
            }
            _ => out.push(b'"'),
        }
        match *self {
            Self::Uuid => {
                for (index, byte) in input.array::<16>()?.into_iter().enumerate() {
                    _ = write!(out, "{}{byte:02x}", if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" });
                }
            }
            Self::Duration => {
                let [months, days, millis] = [input.array()?, input.array()?, input.array()?].map(u32::from_le_bytes);
                let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
                let (years, months, millis) = (months / 12, months % 12, millis % 1000);
                _ = write!(out, "P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}.{millis:03}S");
            }
            Self::Date => time::iso_date(input.int()?, out),
            Self::Time(unit) => match unit.micros(input.long()?) {
                (micros @ 0..=MICROS_A_DAY, digits) => time::clock(micros as i64, digits, out),
                _ => return Err("a time is outside the day"),
            },
            Self::Timestamp { unit, zone } => {
                let count = input.long()?;
                let (micros, digits) = unit.micros(count);
                let days = micros.div_euclid(MICROS_A_DAY).try_into().map_err(|_| "a timestamp is out of range")?;
                time::iso_date(days, out);
                out.push(b'T');
                time::clock(micros.rem_euclid(MICROS_A_DAY) as i64, digits, out);
                if unit == Unit::Nanos {
                    _ = write!(out, "{:03}", count.rem_euclid(1000));
                }
                out.raw(zone);
            }
            _ => unreachable!("the other steps read no logical type"),
        }
        out.push(b'"');
        Ok(())
    }
}

fn bytes<'a>(input: &mut Input<'a>, size: Option<usize>) -> Result<&'a [u8], Flaw> {
    match size {
        Some(size) => input.fixed(size),
        None => input.sized(),
    }
}

/// Appends a decimal with all its digits.
fn number(unscaled: &[u8], scale: i32, out: &mut Vec<u8>) -> Result<(), Flaw> {
    let mut digits = String::new();
    write_unscaled(&mut unscaled.to_vec(), scale, &mut digits).map_err(|_| "a decimal is empty or too long")?;
    out.raw(&digits);
    Ok(())
}
