//! How a row image stores a value of each type.

use std::fmt::Write;
use std::iter::repeat_n;
use std::net::{Ipv4Addr, Ipv6Addr};

use mightyetl_core::{Cell, Error, Result, value};
use mysql_async::Value;

use super::gtid::Uuid;
use super::json;
use super::reader::{Malformed, Parsed, Reader, big_endian, inflate, little_endian};
use crate::mysql::catalog::Kind;
use crate::mysql::value::{Codec, inet6, number};

/// A column's type, as far as a table map tells it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Storage {
    /// Of so many bytes.
    Integer(u8),
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit(u8),
    Year,
    Date,
    /// These have so many fractional digits.
    Time(u8),
    DateTime(u8),
    Timestamp(u8),
    /// The encodings from before MySQL 5.6, to which MariaDB added fractions. Only the definition knows their digits.
    OldTime(u8),
    OldDateTime(u8),
    OldTimestamp(u8),
    /// Of at most so many bytes, without its padding.
    Char(u16),
    VarChar {
        bytes: u16,
        compressed: bool,
    },
    /// These have a length of so many bytes.
    Blob {
        prefix: u8,
        compressed: bool,
    },
    Json(u8),
    Geometry(u8),
    Vector(u8),
    /// These take so many bytes.
    Enum(u8),
    Set(u8),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Size {
    Fixed(usize),
    /// As a number of so many bytes says.
    Counted(usize),
}

impl Storage {
    /// Reads what a table map says beyond the `code` of a type.
    pub(super) fn read(code: u8, details: &mut Reader<'_>) -> Result<Self> {
        let mut up_to = |most: u8| details.byte().ok().filter(|&number| number <= most).ok_or(Malformed);
        Ok(match code {
            1 => Self::Integer(1),
            2 => Self::Integer(2),
            9 => Self::Integer(3),
            3 => Self::Integer(4),
            8 => Self::Integer(8),
            4 => up_to(4).map(|_| Self::Float)?,
            5 => up_to(8).map(|_| Self::Double)?,
            246 => up_to(81).and_then(|precision| Ok(Self::Decimal { precision, scale: up_to(precision)? }))?,
            16 => Self::Bit(up_to(7)? + 8 * up_to(8)?),
            13 => Self::Year,
            10 | 14 => Self::Date,
            19 => Self::Time(up_to(6)?),
            18 => Self::DateTime(up_to(6)?),
            17 => Self::Timestamp(up_to(6)?),
            11 => Self::OldTime(0),
            12 => Self::OldDateTime(0),
            7 => Self::OldTimestamp(0),
            15 | 141 => Self::VarChar { bytes: details.number(2)? as u16, compressed: code == 141 },
            252 | 140 => Self::Blob { prefix: up_to(4)?, compressed: code == 140 },
            245 => Self::Json(up_to(4)?),
            255 => Self::Geometry(up_to(4)?),
            242 => Self::Vector(up_to(4)?),
            254 => match (details.byte()?, details.byte()?) {
                (247, bytes @ ..=2) => Self::Enum(bytes),
                (248, bytes @ ..=8) => Self::Set(bytes),
                // Two bits of the type are the inverted high bits of the length.
                (code, low) if code | 0x30 == 254 => Self::Char(u16::from(!code & 0x30) << 4 | u16::from(low)),
                _ => return Err(Malformed.into()),
            },
            _ => {
                return Err(Error::fatal(format!("the binlog has a column of the unknown type {code}")).with_remedy(
                    format!("exclude the table, or rebuild it with ALTER TABLE ... FORCE and {}", super::COPY_AGAIN),
                ));
            }
        })
    }

    pub(super) fn size(self) -> Size {
        let fraction = |digits: u8| usize::from(digits).div_ceil(2);
        Size::Fixed(match self {
            Self::Integer(bytes) | Self::Enum(bytes) | Self::Set(bytes) => bytes.into(),
            Self::Float => 4,
            Self::Double => 8,
            Self::Decimal { precision, scale } => decimal_size(precision - scale) + decimal_size(scale),
            Self::Bit(bits) => usize::from(bits).div_ceil(8),
            Self::Year => 1,
            Self::Date => 3,
            Self::Time(digits) => 3 + fraction(digits),
            Self::DateTime(digits) => 5 + fraction(digits),
            Self::Timestamp(digits) | Self::OldTimestamp(digits) => 4 + fraction(digits),
            Self::OldTime(digits) => [3, 4, 4, 5, 5, 5, 6][usize::from(digits)],
            Self::OldDateTime(digits) => [8, 6, 6, 7, 7, 7, 8][usize::from(digits)],
            Self::Char(bytes) | Self::VarChar { bytes, .. } => return Size::Counted(if bytes > 255 { 2 } else { 1 }),
            Self::Blob { prefix, .. } | Self::Json(prefix) | Self::Geometry(prefix) | Self::Vector(prefix) => {
                return Size::Counted(prefix.into());
            }
        })
    }

    /// The cell for a value of the right [size](Self::size). `out` is empty.
    #[inline]
    pub(super) fn cell<'a>(self, codec: &Codec, bytes: &'a [u8], out: &'a mut String) -> Result<Cell<'a>> {
        let value = match self {
            Self::Integer(_) if codec.unsigned => Value::UInt(little_endian(bytes)),
            Self::Integer(width) => {
                let unused = 64 - 8 * width;
                Value::Int((little_endian(bytes) << unused) as i64 >> unused)
            }
            Self::Float => Value::Float(f32::from_bits(little_endian(bytes) as u32)),
            Self::Double => Value::Double(f64::from_bits(little_endian(bytes))),
            Self::Year => Value::UInt(if bytes[0] == 0 { 0 } else { 1900 + u64::from(bytes[0]) }),
            Self::Date => {
                let date = little_endian(bytes);
                Value::Date((date >> 9) as u16, (date >> 5 & 15) as u8, (date & 31) as u8, 0, 0, 0, 0)
            }
            Self::Time(_) => time(packed(bytes, 3)),
            Self::DateTime(_) => date_time(packed(bytes, 5)),
            Self::Timestamp(_) => {
                timestamp(big_endian(&bytes[..4]), big_endian(&bytes[4..]) * unit(2 * (bytes.len() - 4)))
            }
            Self::OldTimestamp(0) => timestamp(little_endian(bytes), 0),
            Self::OldTimestamp(digits) => {
                timestamp(big_endian(&bytes[..4]), big_endian(&bytes[4..]) * unit(digits.into()))
            }
            Self::OldTime(digits) => old_time(bytes, digits),
            Self::OldDateTime(digits) => old_date_time(bytes, digits),
            Self::Char(_) => return fixed(codec, bytes, out),
            Self::VarChar { compressed: true, .. } | Self::Blob { compressed: true, .. } => {
                return compressed(codec, bytes, out);
            }
            Self::VarChar { .. } | Self::Blob { .. } | Self::Bit(_) | Self::Geometry(_) | Self::Vector(_) => {
                return codec.string(bytes, out);
            }
            Self::Decimal { precision, scale } => {
                decimal(bytes, precision, scale, out)?;
                return Ok(Cell::Value(out));
            }
            Self::Json(_) => {
                json::print(bytes, &[], out)?;
                return Ok(Cell::Value(out));
            }
            Self::Enum(_) | Self::Set(_) => return Err(Malformed.into()),
        };
        codec.scalar(&value, out)
    }
}

/// A value of CHAR, of BINARY, or of a type that MariaDB stores as BINARY.
#[inline]
fn fixed<'a>(codec: &Codec, bytes: &'a [u8], out: &'a mut String) -> Result<Cell<'a>> {
    let padded = || -> Parsed<u128> {
        let mut all = [0; 16];
        all.get_mut(..bytes.len()).ok_or(Malformed)?.copy_from_slice(bytes);
        Ok(u128::from_be_bytes(all))
    };
    match codec.kind {
        Kind::Binary(len) => {
            number::hex(bytes, out);
            out.extend(repeat_n("00", (len as usize).saturating_sub(bytes.len())));
        }
        Kind::Uuid => _ = write!(out, "{}", Uuid(padded()?)),
        Kind::Inet4 => _ = write!(out, "{}", Ipv4Addr::from_bits((padded()? >> 96) as u32)),
        Kind::Inet6 => inet6(Ipv6Addr::from_bits(padded()?), out),
        _ => return codec.string(bytes, out),
    }
    Ok(Cell::Value(out))
}

fn compressed<'a>(codec: &Codec, bytes: &'a [u8], out: &'a mut String) -> Result<Cell<'a>> {
    match bytes {
        [] => codec.string(bytes, out),
        [0, plain @ ..] => codec.string(plain, out),
        _ => {
            *out = codec.string(&inflate(bytes)?, out)?.value().unwrap_or_default().to_owned();
            Ok(Cell::Value(out))
        }
    }
}

/// Nine digits take four bytes.
fn decimal_size(digits: u8) -> usize {
    usize::from(digits / 9) * 4 + [0, 1, 1, 2, 2, 3, 3, 4, 4][usize::from(digits % 9)]
}

/// Appends a decimal. Its first bit is set unless it is negative, and then all its other bits are inverted.
pub(super) fn decimal(bytes: &[u8], precision: u8, scale: u8, out: &mut String) -> Parsed<()> {
    let whole = precision.checked_sub(scale).ok_or(Malformed)?;
    let negative = bytes.first().ok_or(Malformed)? & 0x80 == 0;
    let (start, mut reader, mut zero) = (out.len(), Reader(bytes), true);
    let mut group = |digits: u8| {
        let first = reader.0.len() == bytes.len();
        let stored = reader.take(decimal_size(digits))?;
        let bits = 8 * stored.len();
        let number = big_endian(stored) ^ u64::from(first) << (bits - 1) ^ if negative { (1 << bits) - 1 } else { 0 };
        zero &= number == 0;
        if number < 10u64.pow(digits.into()) { Ok(number) } else { Err(Malformed) }
    };
    let mut buffer = itoa::Buffer::new();
    let mut leading = true;
    for digits in [whole % 9].into_iter().filter(|&digits| digits > 0).chain(repeat_n(9, usize::from(whole / 9))) {
        match group(digits)? {
            0 if leading => {}
            number if std::mem::take(&mut leading) => out.push_str(buffer.format(number)),
            number => out.push_str(&buffer.format(1_000_000_000 + number)[1..]),
        }
    }
    out.extend(leading.then_some('0'));
    out.extend((scale > 0).then_some('.'));
    for digits in repeat_n(9, usize::from(scale / 9)).chain([scale % 9]).filter(|&digits| digits > 0) {
        out.push_str(&buffer.format(1_000_000_000 + group(digits)?)[10 - usize::from(digits)..]);
    }
    if negative && !zero {
        out.insert(start, '-');
    }
    Ok(())
}

/// The microseconds in the last of so many fractional digits.
#[inline]
fn unit(digits: usize) -> u64 {
    [1_000_000, 100_000, 10_000, 1000, 100, 10, 1][digits]
}

/// The servers' packed form of a time or a date: its fields, and then 24 bits of microseconds. The bytes are one
/// number with an offset, so a negative time's fraction borrows from its seconds.
#[inline]
fn packed(bytes: &[u8], whole: usize) -> i64 {
    let fraction = bytes.len() - whole;
    let number = big_endian(bytes).wrapping_sub(1 << (8 * bytes.len() - 1)) as i64;
    let (fields, rest) = (number.unsigned_abs() >> (8 * fraction), number.unsigned_abs() & ((1 << (8 * fraction)) - 1));
    ((fields << 24 | (rest * unit(2 * fraction))) as i64).wrapping_mul(number.signum())
}

#[inline]
pub(super) fn time(packed: i64) -> Value {
    let (fields, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
    span(packed < 0, fields >> 12 & 0x3ff, fields >> 6 & 63, fields & 63, micros)
}

#[inline]
fn span(negative: bool, hours: u64, minute: u64, second: u64, micros: u64) -> Value {
    Value::Time(negative, (hours / 24) as u32, (hours % 24) as u8, minute as u8, second as u8, micros as u32)
}

#[inline]
pub(super) fn date_time(packed: i64) -> Value {
    let (fields, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
    let months = fields >> 22;
    moment([months / 13, months % 13, fields >> 17 & 31, fields >> 12 & 31, fields >> 6 & 63, fields & 63], micros)
}

#[inline]
fn moment([year, month, day, hour, minute, second]: [u64; 6], micros: u64) -> Value {
    Value::Date(year as u16, month as u8, day as u8, hour as u8, minute as u8, second as u8, micros as u32)
}

/// Zero is the zero date, and not 1970.
#[inline]
fn timestamp(seconds: u64, micros: u64) -> Value {
    if seconds == 0 && micros == 0 {
        return moment([0; 6], 0);
    }
    let (year, month, day) = value::civil((seconds / 86_400) as i32);
    moment([year as u64, month.into(), day.into(), seconds / 3600 % 24, seconds / 60 % 60, seconds % 60], micros)
}

fn old_time(bytes: &[u8], digits: u8) -> Value {
    if digits == 0 {
        let signed = (little_endian(bytes) << 40) as i64 >> 40;
        let clock = signed.unsigned_abs();
        return span(signed < 0, clock / 10_000, clock / 100 % 100, clock % 100, 0);
    }
    const OFFSET: i64 = 839 * 3600 * 1_000_000;
    let signed = (big_endian(bytes) * unit(digits.into())) as i64 - OFFSET;
    let (seconds, micros) = (signed.unsigned_abs() / 1_000_000, signed.unsigned_abs() % 1_000_000);
    span(signed < 0, seconds / 3600, seconds / 60 % 60, seconds % 60, micros)
}

fn old_date_time(bytes: &[u8], digits: u8) -> Value {
    let (mut rest, bases) = match digits {
        0 => (little_endian(bytes), [1, 100, 100, 100, 100, 100]),
        _ => (big_endian(bytes).wrapping_mul(unit(digits.into())), [1_000_000, 60, 60, 24, 32, 13]),
    };
    let [micros, second, minute, hour, day, month] = bases.map(|base| {
        let field = rest % base;
        rest /= base;
        field
    });
    moment([rest, month, day, hour, minute, second], micros)
}
