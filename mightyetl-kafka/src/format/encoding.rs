//! How a cell of each type becomes JSON.

use mightyetl_core::value::{self, Extended, Invalid, Token};
use mightyetl_core::{Column, Error, Result, Type};

use super::json::{Json, build, quote};
use super::{Decimals, Format, Style, mysql, spatial, time};

/// What Debezium puts in the place of a large value that an update left alone.
const UNAVAILABLE: &str = "__debezium_unavailable_value";

/// A type's encoding, chosen once for each column.
#[derive(Debug, PartialEq)]
pub(super) enum Encoding {
    Text,
    Bool,
    Integer,
    /// MySQL's `bigint unsigned`.
    WideInteger,
    Float32,
    Float64,
    Bytes,
    /// Exact digits, with Debezium's names for what is not finite.
    Digits,
    Unscaled {
        scale: i32,
    },
    VariableScale,
    Bit,
    Bits,
    /// With their leading zero bytes.
    PaddedBits,
    Days,
    /// Since midnight, in units of so many microseconds.
    Time {
        unit: i64,
    },
    /// Since 1970, in units of so many microseconds.
    Timestamp {
        unit: i64,
    },
    IsoTimestamp {
        precision: u8,
        zone: &'static str,
    },
    UtcTime,
    Duration,
    /// A JSON document in place, rather than in a string.
    Document,
    Hstore,
    Point,
    Geometry,
    /// MySQL's form of a shape.
    Shape {
        point: bool,
    },
    Vector {
        element: Box<Self>,
    },
    SparseVector,
    Array {
        element: Box<Self>,
        delimiter: u8,
    },
}

impl Encoding {
    pub(super) fn of_column(column: &Column, style: Style) -> Self {
        let special = if style.format == Format::Flat { None } else { mysql::encoding(column) };
        special.unwrap_or_else(|| Self::of(&column.ty, style))
    }

    pub(super) fn of(ty: &Type, style: Style) -> Self {
        let unit = |precision: u8| if precision <= 3 { 1000 } else { 1 };
        match ty {
            Type::Bool => Self::Bool,
            Type::Int16 | Type::Int32 | Type::Int64 => Self::Integer,
            Type::Float32 => Self::Float32,
            Type::Float64 => Self::Float64,
            Type::Bytes => Self::Bytes,
            &Type::TimestampTz { precision } => Self::IsoTimestamp { precision, zone: "Z" },
            Type::Array { element, delimiter } => {
                Self::Array { element: Self::of(element, style).into(), delimiter: *delimiter }
            }
            _ if style.format == Format::Flat => match ty {
                &Type::Timestamp { precision } => Self::IsoTimestamp { precision, zone: "" },
                Type::Json => Self::Document,
                _ => Self::Text,
            },
            Type::Decimal(_) | Type::Money { .. } if style.decimals == Decimals::String => Self::Digits,
            &Type::Decimal(Some((_, scale))) => Self::Unscaled { scale: scale.into() },
            &Type::Money { scale } => Self::Unscaled { scale: scale.into() },
            Type::Decimal(None) => Self::VariableScale,
            Type::Bits { length: Some(1), .. } => Self::Bit,
            Type::Bits { .. } => Self::Bits,
            Type::Date => Self::Days,
            &Type::Time { precision } => Self::Time { unit: unit(precision) },
            &Type::Timestamp { precision } => Self::Timestamp { unit: unit(precision) },
            Type::TimeTz => Self::UtcTime,
            Type::Interval => Self::Duration,
            Type::Other(name) => match name.as_str() {
                "hstore" => Self::Hstore,
                "point" => Self::Point,
                "geometry" | "geography" => Self::Geometry,
                "vector" => Self::Vector { element: Self::Float64.into() },
                "halfvec" => Self::Vector { element: Self::Float32.into() },
                "sparsevec" => Self::SparseVector,
                _ => Self::Text,
            },
            _ => Self::Text,
        }
    }

    /// Appends a value. If it is `bound` to a schema, a value outside that schema is an error.
    #[inline]
    pub(super) fn write(&self, text: &str, bound: bool, out: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        match *self {
            Self::Text => out.string(text),
            Self::Bool => out.raw(if value::boolean(text)? { "true" } else { "false" }),
            Self::Integer => out.integer(text.parse::<i64>().map_err(|_| Invalid("integer"))?),
            Self::Digits => out.string(match text {
                "NaN" => "NAN",
                "Infinity" => "POSITIVE_INFINITY",
                "-Infinity" => "NEGATIVE_INFINITY",
                digits => digits,
            }),
            Self::IsoTimestamp { precision, zone } => time::iso_timestamp(text, precision, zone, out)?,
            _ => return self.convert(text, bound, out, scratch),
        }
        Ok(())
    }

    /// The encodings that cost more than a call.
    fn convert(&self, text: &str, bound: bool, out: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        scratch.clear();
        match self {
            Self::Text | Self::Bool | Self::Integer | Self::Digits | Self::IsoTimestamp { .. } => {
                self.write(text, bound, out, scratch)?;
            }
            Self::WideInteger => match text.parse::<u64>().map_err(|_| Invalid("integer"))? {
                number if bound && number > i64::MAX as u64 => return Err(outside_schema("a number beyond 63 bits")),
                number => out.integer(number),
            },
            Self::Float32 => out.float(text.parse::<f32>().map_err(|_| Invalid("float"))?),
            Self::Float64 => out.float(text.parse::<f64>().map_err(|_| Invalid("float"))?),
            Self::Bytes => {
                value::bytes(text, scratch)?;
                out.base64(scratch);
            }
            Self::Unscaled { scale } => {
                finite(text)?.unscaled(*scale, scratch)?;
                out.base64(scratch);
            }
            Self::VariableScale => {
                let number = finite(text)?;
                let scale = number.least_scale().max(0);
                number.unscaled(scale, scratch)?;
                out.raw("{\"scale\":");
                out.integer(scale);
                out.raw(",\"value\":");
                out.base64(scratch);
                out.push(b'}');
            }
            Self::Bit => out.raw(if bits(text, scratch)?.is_empty() { "false" } else { "true" }),
            Self::Bits => out.base64(bits(text, scratch)?),
            Self::PaddedBits => {
                bits(text, scratch)?;
                scratch.resize(text.len().div_ceil(8), 0);
                out.base64(scratch);
            }
            Self::Days => out.integer(time::days(text)?),
            Self::Time { unit } => out.integer(value::time(text)? / unit),
            Self::Timestamp { unit } => wide_integer(time::since_1970(text, *unit)?, bound, out)?,
            Self::Duration => wide_integer(time::duration(text)?, bound, out)?,
            Self::UtcTime => time::utc_time(text, out)?,
            Self::Document => {
                serde_json::from_str::<serde::de::IgnoredAny>(text).map_err(|_| Invalid("JSON document"))?;
                out.raw(text);
            }
            Self::Hstore => out.string(&hstore(text)?),
            Self::Point => spatial::point(text, out)?,
            Self::Geometry => spatial::geometry(text, out, scratch)?,
            Self::Shape { point } => mysql::shape(text, *point, out, scratch)?,
            Self::SparseVector => spatial::sparse_vector(text, out)?,
            Self::Vector { element } => {
                let numbers =
                    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).ok_or(Invalid("vector"))?;
                out.push(b'[');
                for number in numbers.split_terminator(',') {
                    element.convert(number, bound, out, scratch)?;
                    out.push(b',');
                }
                out.close(b']');
            }
            Self::Array { element, delimiter } => {
                for (index, token) in value::array(text, *delimiter).enumerate() {
                    match token? {
                        Token::Open if bound && index > 0 => return Err(outside_schema("a nested array")),
                        Token::Open => {
                            out.push(b'[');
                            continue;
                        }
                        Token::Close => out.close(b']'),
                        Token::Null => out.raw("null"),
                        Token::Element(text) => element.convert(&text, bound, out, scratch)?,
                    }
                    out.push(b',');
                }
                out.pop();
            }
        }
        Ok(())
    }

    /// Appends what stands for a value that the source did not send.
    #[cold]
    pub(super) fn write_unavailable(&self, ty: &Type, bound: bool, out: &mut Vec<u8>) -> Result<()> {
        match (self, ty) {
            (Self::Bytes, _) => out.base64(UNAVAILABLE.as_bytes()),
            (Self::Hstore, _) => out.string(&format!("{{{0}:{0}}}", quote(UNAVAILABLE))),
            (Self::Array { element, .. }, Type::Array { element: ty, .. }) => {
                out.push(b'[');
                match **ty {
                    Type::Int16 | Type::Int32 | Type::Int64 => {
                        out.raw(&UNAVAILABLE.bytes().map(|byte| format!("{byte},")).collect::<String>());
                    }
                    _ => element.write_unavailable(ty, bound, out)?,
                }
                out.close(b']');
            }
            (Self::Text | Self::Digits | Self::IsoTimestamp { .. } | Self::UtcTime, _) => out.string(UNAVAILABLE),
            _ if !bound => out.string(UNAVAILABLE),
            _ => {
                return Err(Error::record(
                    "an update left out a large value, and its schema has no placeholder for that",
                )
                .with_remedy("set `schemas: false`; REPLICA IDENTITY FULL on the table prevents it in later updates"));
            }
        }
        Ok(())
    }
}

fn finite(text: &str) -> Result<value::Decimal<'_>> {
    match value::decimal(text)? {
        Some(Extended::Finite(number)) => Ok(number),
        _ => {
            Err(Error::record("a decimal that is not finite has no precise encoding")
                .with_remedy("set `decimals: string`"))
        }
    }
}

fn wide_integer(number: i128, bound: bool, out: &mut Vec<u8>) -> Result<()> {
    match i64::try_from(number) {
        Ok(number) => out.integer(number),
        Err(_) if bound => return Err(outside_schema("a count of microseconds beyond 64 bits")),
        Err(_) => out.integer(number),
    }
    Ok(())
}

fn outside_schema(what: &str) -> Error {
    Error::record(format!("{what} does not fit the column's Kafka Connect schema")).with_remedy("set `schemas: false`")
}

/// The bits as a little-endian number, without its leading zero bytes.
fn bits<'a>(text: &str, bytes: &'a mut Vec<u8>) -> Result<&'a [u8], Invalid> {
    for digits in text.trim_start_matches('0').as_bytes().rchunks(8) {
        let byte = digits.iter().try_fold(0, |byte, digit| matches!(digit, b'0' | b'1').then(|| byte << 1 | digit & 1));
        bytes.push(byte.ok_or(Invalid("bit string"))?);
    }
    Ok(bytes)
}

/// The pairs as a JSON object, in the order of Java's `HashMap`.
fn hstore(text: &str) -> Result<String, Invalid> {
    let mut pairs = value::hstore(text).collect::<Result<Vec<_>, _>>()?;
    let buckets = (pairs.len() * 4).div_ceil(3).next_power_of_two().max(16);
    pairs.sort_by_cached_key(|(key, _)| {
        let hash = key.encode_utf16().fold(0u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        (hash ^ (hash >> 16)) as usize % buckets
    });
    Ok(build(|json| {
        json.push(b'{');
        for (key, value) in pairs {
            json.string(&key);
            json.push(b':');
            match value {
                Some(value) => json.string(&value),
                None => json.raw("null"),
            }
            json.push(b',');
        }
        json.close(b'}');
    }))
}
