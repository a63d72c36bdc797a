//! How a column's JSON becomes a cell. A value that its type cannot hold exactly is an error.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mightyetl_core::value::{self, Invalid};
use mightyetl_core::{Error, Result, Type};

use super::time::{self, DAY, MICRO, MILLI};
use super::{composite, decimal, json};
use crate::Decimals;

/// A type, and how its values are written.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Logical {
    pub(super) ty: Type,
    /// For an array, that of its elements.
    pub(super) wire: Wire,
}

/// What a value's JSON does not say about itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wire {
    /// As in a flat record: a document is in its place, and what JSON has no form for is a cell's text.
    Natural,
    /// The same, under a type that only the values so far suggest.
    Inferred,
    /// As Debezium writes the type: a document is in a string, and bits are in base64.
    Connect,
    /// A count in units of so many nanoseconds.
    Count(i64),
    /// The same, where the unit is only likely.
    Presumed(i64),
    /// A decimal as an integer in base64, with this scale if it is known.
    Unscaled(Option<i32>),
    /// That, or digits.
    UnscaledOrDigits(Option<i32>),
}

/// What is known of how a record without a schema was written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Dialect {
    pub(super) is_flat: bool,
    pub(super) is_mysql: bool,
    pub(super) decimals: Option<Decimals>,
}

/// Buffers that are used again and again.
#[derive(Clone, Default)]
pub(super) struct Scratch {
    text: String,
    bytes: Vec<u8>,
}

impl Logical {
    /// A type, written as the dialect writes it.
    pub(super) fn declared(ty: Type, dialect: Dialect) -> Self {
        let scale = match *innermost(&ty) {
            Type::Decimal(size) => size.map(|(_, scale)| scale.into()),
            Type::Money { scale } => Some(scale.into()),
            _ => None,
        };
        let wire = match (innermost(&ty), dialect.decimals) {
            (Type::Date, _) => Wire::Count(DAY),
            (Type::Time { .. }, _) if dialect.is_mysql => Wire::Count(MICRO),
            (Type::Time { precision } | Type::Timestamp { precision } | Type::TimestampTz { precision }, _) => {
                Wire::Count(if *precision <= 3 { MILLI } else { MICRO })
            }
            (Type::Interval, _) => Wire::Count(MICRO),
            _ if dialect.is_flat => Wire::Natural,
            (Type::Decimal(_) | Type::Money { .. }, Some(Decimals::Precise)) => Wire::Unscaled(scale),
            (Type::Decimal(_) | Type::Money { .. }, None) => Wire::UnscaledOrDigits(scale),
            _ => Wire::Connect,
        };
        Self { ty, wire }
    }

    /// The type of a target's column, whose precision need not be the source's.
    pub(super) fn presumed(ty: Type, dialect: Dialect) -> Self {
        let declared = Self::declared(ty, dialect);
        match (innermost(&declared.ty), declared.wire) {
            (Type::Time { .. }, _) if dialect.is_mysql => declared,
            (Type::Time { .. } | Type::Timestamp { .. } | Type::TimestampTz { .. }, Wire::Count(unit)) => {
                Self { wire: Wire::Presumed(unit), ..declared }
            }
            _ => declared,
        }
    }

    /// Gives a schema's column a type that is known otherwise. A schema knows best what its numbers count.
    pub(super) fn retyped(self, ty: Type, dialect: Dialect) -> Self {
        match self.wire {
            Wire::Count(_) | Wire::Unscaled(_) => Self { ty, ..self },
            _ => Self::declared(ty, Dialect { decimals: Some(Decimals::String), ..dialect }),
        }
    }

    /// Whether a value that is not null leaves an inferred type as it is.
    #[inline]
    pub(super) fn suits(&self, json: &str) -> bool {
        self.wire != Wire::Inferred
            || match (&self.ty, json.as_bytes()[0]) {
                (Type::Json, _) | (Type::Text, b'"') | (Type::Bool, b't' | b'f') => true,
                (Type::Int64, _) => json.parse::<i64>().is_ok(),
                (Type::Decimal(_), b'-' | b'0'..=b'9') => true,
                (Type::Decimal(_), _) => matches!(json, "\"NaN\"" | "\"Infinity\"" | "\"-Infinity\""),
                _ => false,
            }
    }

    /// What the format has lost of such values before they arrive, if anything.
    pub(super) fn loss(&self) -> Option<&'static str> {
        match (innermost(&self.ty), self.wire) {
            (Type::Interval, _) => Some("a count of microseconds has no months or days, so they arrive as hours"),
            (Type::TimeTz, Wire::Connect) => Some("its times arrive in UTC, without their own offsets"),
            (Type::Bits { varying: true, .. }, Wire::Connect) => Some("its bits arrive without their leading zeros"),
            _ => None,
        }
    }

    /// The cell for a value that is not null.
    #[inline]
    pub(super) fn read<'a>(&self, json: &'a str, scratch: &'a mut Scratch) -> Result<&'a str> {
        let is_plain = |inside: &&str| !inside.contains('\\');
        match &self.ty {
            Type::Int64 if self.wire == Wire::Inferred && json != "-0" => return Ok(json),
            Type::Int32 if json.len() < 10 && json.bytes().all(|byte| byte.is_ascii_digit()) => return Ok(json),
            Type::Int64 if json.len() < 19 && json.bytes().all(|byte| byte.is_ascii_digit()) => return Ok(json),
            Type::Text | Type::Enum { .. } => {
                if let Some(text) = json::inside(json).filter(is_plain) {
                    return Ok(text);
                }
            }
            _ => {}
        }
        scratch.text.clear();
        write(&self.ty, self.wire, json, &mut scratch.text, &mut scratch.bytes)?;
        Ok(&scratch.text)
    }
}

pub(super) fn innermost(ty: &Type) -> &Type {
    match ty {
        Type::Array { element, .. } => innermost(element),
        _ => ty,
    }
}

/// Appends the cell for a value that is not null.
pub(super) fn write(ty: &Type, wire: Wire, json: &str, out: &mut String, bytes: &mut Vec<u8>) -> Result<()> {
    let is_natural = matches!(wire, Wire::Natural | Wire::Inferred);
    match (ty, json.as_bytes()[0]) {
        (Type::Json, first) if is_natural || first != b'"' => out.push_str(json),
        (Type::Json, _) => {
            let start = out.len();
            json::unescape(json, out, bytes)?;
            serde_json::from_str::<serde::de::IgnoredAny>(&out[start..]).map_err(|_| Invalid("JSON document"))?;
        }
        (Type::Other(name), first) if name == "hstore" && (!is_natural || first == b'{') => {
            composite::hstore(&json::string(json).unwrap_or(json.into()), out)?;
        }
        (Type::Text | Type::Enum { .. } | Type::Other(_), b'"') => json::unescape(json, out, bytes)?,
        (Type::Text, _) => out.push_str(json),
        (Type::Array { element, delimiter }, _) => composite::array(element, *delimiter, wire, json, out, bytes)?,
        (_, b'{' | b'[') => composite::write(ty, json, out, bytes)?,
        (_, b'"') => string(ty, wire, &json::string(json).unwrap_or_default(), out, bytes)?,
        (Type::Bool, b't' | b'f') => out.push_str(&json[..1]),
        (Type::Bits { .. }, b't' | b'f') => out.push(if json == "true" { '1' } else { '0' }),
        _ => number(ty, wire, json, out)?,
    }
    Ok(())
}

fn string(ty: &Type, wire: Wire, text: &str, out: &mut String, bytes: &mut Vec<u8>) -> Result<()> {
    match *ty {
        Type::Decimal(_) | Type::Money { .. } => match binary_scale(wire, text)? {
            Some(scale) => value::write_unscaled(base64(text, bytes)?, scale, out)?,
            None => decimal::digits(text, out)?,
        },
        Type::Bytes => value::write_bytes(base64(text, bytes)?, out),
        Type::Bits { .. } if wire == Wire::Natural && text.bytes().all(|digit| matches!(digit, b'0' | b'1')) => {
            out.push_str(text);
        }
        Type::Bits { length, varying } if wire != Wire::Natural => {
            bits(base64(text, bytes)?, length.filter(|_| !varying), out)?;
        }
        Type::Date => time::iso_date(text, out)?,
        Type::Time { .. } | Type::TimeTz => time::iso_time(text, *ty == Type::TimeTz, out)?,
        Type::Timestamp { .. } => time::iso_timestamp(text, "", out)?,
        Type::TimestampTz { .. } => time::iso_timestamp(text, "+00", out)?,
        Type::Interval => time::iso_interval(text, out)?,
        Type::Uuid if text.len() == 36 && text.bytes().enumerate().all(is_in_uuid) => {
            out.extend(text.chars().map(|digit| digit.to_ascii_lowercase()));
        }
        Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 => number(ty, wire, text, out)?,
        _ => return Err(misfit()),
    }
    Ok(())
}

fn is_in_uuid((place, byte): (usize, u8)) -> bool {
    if matches!(place, 8 | 13 | 18 | 23) { byte == b'-' } else { byte.is_ascii_hexdigit() }
}

fn number(ty: &Type, wire: Wire, text: &str, out: &mut String) -> Result<()> {
    fn integer<T: std::str::FromStr + itoa::Integer>(text: &str, out: &mut String) -> Result<()> {
        text.parse::<T>().map(|number| out.push_str(itoa::Buffer::new().format(number))).map_err(|_| misfit())
    }
    // A number that is too large or too small for a float would read as infinity or as zero.
    let is_lost = |number: f64| {
        let mut mantissa = text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E'));
        (number == 0.0 || number.is_infinite()) && mantissa.any(|byte| matches!(byte, b'1'..=b'9'))
    };
    match (ty, wire) {
        (Type::Bool, _) if matches!(text, "0" | "1") => out.push(if text == "1" { 't' } else { 'f' }),
        (Type::Int16, _) => integer::<i16>(text, out)?,
        (Type::Int32, _) => integer::<i32>(text, out)?,
        (Type::Int64, _) => integer::<i64>(text, out)?,
        (Type::Float32, _) => {
            value::write_float32(text.parse::<f32>().ok().filter(|&it| !is_lost(it.into())).ok_or_else(misfit)?, out);
        }
        (Type::Float64, _) => {
            value::write_float64(text.parse().ok().filter(|&it| !is_lost(it)).ok_or_else(misfit)?, out)
        }
        (Type::Decimal(_) | Type::Money { .. }, _) => decimal::digits(text, out)?,
        (_, Wire::Count(unit) | Wire::Presumed(unit)) => {
            let count = text.parse().map_err(|_| misfit())?;
            if matches!(wire, Wire::Presumed(_)) && could_be_other_unit(ty, count, unit) {
                return Err(Error::record(
                    "without a schema it is open whether the value counts milli- or microseconds",
                )
                .with_remedy("give the source's own type with its precision in `types`, such as timestamp(3)"));
            }
            counted(ty, count, unit, out)?;
        }
        _ => return Err(misfit()),
    }
    Ok(())
}

fn counted(ty: &Type, count: i128, unit: i64, out: &mut String) -> Result<()> {
    match (ty, time::infinity(count)) {
        (Type::Date, _) if unit == DAY => time::date(count, out),
        (Type::Time { .. }, _) => time::time(time::micros(count, unit)?, out)?,
        (Type::Timestamp { .. } | Type::TimestampTz { .. } | Type::Interval, Some(name)) => out.push_str(name),
        (Type::Timestamp { .. }, _) => time::timestamp(time::micros(count, unit)?, "", out)?,
        (Type::TimestampTz { .. }, _) => time::timestamp(time::micros(count, unit)?, "+00", out)?,
        (Type::Interval, _) => value::write_time(time::micros(count, unit)?, out),
        _ => return Err(misfit()),
    }
    Ok(())
}

/// A count is taken for microseconds only if as milliseconds it would be past a day, or past the year 5000.
fn could_be_other_unit(ty: &Type, count: i128, unit: i64) -> bool {
    let most_millis = if matches!(ty, Type::Time { .. }) { 86_400_000 } else { 100_000_000_000_000 };
    // The last day of the year 9999 often stands for "never".
    let is_millis = count.unsigned_abs() <= most_millis || (253_402_214_400_000..253_402_300_800_000).contains(&count);
    count != 0 && time::infinity(count).is_none() && is_millis != (unit == MILLI)
}

/// The scale of a decimal whose string is base64, or `None` if it is digits.
fn binary_scale(wire: Wire, text: &str) -> Result<Option<i32>> {
    let scale = match wire {
        Wire::Unscaled(scale) => scale,
        Wire::UnscaledOrDigits(_) if !text.len().is_multiple_of(4) || text.contains(['.', '-', '_']) => {
            return Ok(None);
        }
        Wire::UnscaledOrDigits(_) if text == "Infinity" => return Ok(None),
        // Digits would have a point.
        Wire::UnscaledOrDigits(scale @ Some(1..)) => scale,
        Wire::UnscaledOrDigits(_) if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            return Err(Error::record("without a schema it is open whether the decimal is digits or base64")
                .with_remedy("set `decimals` to the connector's decimal.handling.mode: string or precise"));
        }
        Wire::UnscaledOrDigits(scale) => scale,
        _ => return Ok(None),
    };
    let unknown = || {
        Error::record("the decimal is in base64, and its scale is not known")
            .with_remedy("give the source's own type in `types`, such as \"numeric(10,2)\"")
    };
    scale.map(Some).ok_or_else(unknown)
}

pub(super) fn base64<'b>(text: &str, bytes: &'b mut Vec<u8>) -> Result<&'b mut [u8], Invalid> {
    bytes.clear();
    STANDARD.decode_vec(text, bytes).map_err(|_| Invalid("base64 string"))?;
    Ok(bytes)
}

/// Appends the bits of a little-endian number.
fn bits(bytes: &[u8], length: Option<u32>, out: &mut String) -> Result<(), Invalid> {
    /// The longest that Postgres allows.
    const MOST_BITS: usize = 83_886_080;
    let bit = |index: usize| bytes.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1);
    let needed = (0..bytes.len() * 8).rfind(|&index| bit(index)).map_or(1, |highest| highest + 1);
    let length = length.map_or(needed, |length| length as usize);
    (needed..=MOST_BITS).contains(&length).then_some(()).ok_or(Invalid("bit string of its column's length"))?;
    out.extend((0..length).rev().map(|index| if bit(index) { '1' } else { '0' }));
    Ok(())
}

#[cold]
pub(super) fn misfit() -> Error {
    Error::record("the value does not fit its column's type").with_remedy("give the column's true type in `types`")
}
