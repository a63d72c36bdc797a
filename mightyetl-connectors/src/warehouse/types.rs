//! The one mapping from a source's types to a warehouse's, and the values that each can hold.
//!
//! A type without an exact counterpart in all of Delta Lake, Spark and Snowflake is carried as its canonical text. A
//! value that its counterpart cannot hold exactly is refused.

use std::borrow::Cow;
use std::iter::repeat;
use std::ops::RangeInclusive;
use std::str::FromStr;

use mightyetl_core::value::{self, Extended, Invalid, Token};
use mightyetl_core::{Error, Result, Row, Type};

const MOST_DIGITS: u8 = 38;
/// Money is a 64-bit count of its smallest unit.
const MONEY_DIGITS: i32 = 19;
/// The years 1 to 9999, in days since 1970. Readers fail on a whole file for one date outside them.
const DAYS: RangeInclusive<i32> = -719_162..=2_932_896;

/// The type of a warehouse's column, which each target spells in its own dialect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum WarehouseType {
    Boolean,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    /// At most 38 digits, `scale` of them after the point.
    Decimal {
        precision: u8,
        scale: u8,
    },
    Text,
    Binary,
    Date,
    /// In microseconds, without a zone.
    Timestamp,
    /// An instant, in microseconds.
    TimestampTz,
    /// One dimension. `delimiter` separates the elements in a cell's text.
    List {
        element: Box<WarehouseType>,
        delimiter: u8,
    },
}

impl WarehouseType {
    pub(crate) fn of(ty: &Type) -> Self {
        match ty {
            Type::Bool => Self::Boolean,
            Type::Int16 => Self::Int16,
            Type::Int32 => Self::Int32,
            Type::Int64 => Self::Int64,
            Type::Float32 => Self::Float32,
            Type::Float64 => Self::Float64,
            &Type::Decimal(Some((precision, scale))) => Self::decimal(precision.into(), scale.into()),
            &Type::Money { scale } => Self::decimal(MONEY_DIGITS, scale.into()),
            Type::Bytes => Self::Binary,
            Type::Date => Self::Date,
            Type::Timestamp { .. } => Self::Timestamp,
            Type::TimestampTz { .. } => Self::TimestampTz,
            // An array of a domain over an array has text elements, so that lists never nest.
            Type::Array { element, delimiter } => {
                let element = if matches!(**element, Type::Array { .. }) { Self::Text } else { Self::of(element) };
                Self::List { element: Box::new(element), delimiter: *delimiter }
            }
            _ => Self::Text,
        }
    }

    /// Postgres allows a scale below zero or above the precision, and no warehouse does.
    fn decimal(precision: i32, scale: i32) -> Self {
        match u8::try_from((precision - scale).max(0) + scale.max(0)) {
            Ok(precision @ 1..=MOST_DIGITS) => Self::Decimal { precision, scale: scale.max(0) as u8 },
            _ => Self::Text,
        }
    }

    /// Whether a column of this type takes every value of `other` unchanged.
    pub(crate) fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int32 | Self::Int64, Self::Int16) | (Self::Int64, Self::Int32) => true,
            (Self::Decimal { precision, scale }, Self::Decimal { precision: digits, scale: places }) => {
                scale >= places && precision - scale >= digits - places
            }
            (Self::List { element, .. }, Self::List { element: other, .. }) => element.holds(other),
            _ => self == other,
        }
    }

    /// Refuses, as one record's fault, a value that a column of this type cannot hold exactly.
    pub(crate) fn check(&self, text: &str) -> Result<()> {
        match self {
            Self::Boolean => _ = value::boolean(text)?,
            Self::Int16 => _ = integer::<i16>(text)?,
            Self::Int32 => _ = integer::<i32>(text)?,
            Self::Int64 => _ = integer::<i64>(text)?,
            Self::Float32 => _ = float::<f32>(text)?,
            Self::Float64 => _ = float::<f64>(text)?,
            &Self::Decimal { precision, scale } => _ = unscaled(text, precision, scale)?,
            Self::Text => {}
            Self::Binary => {
                let is_hex = |hex: &str| hex.len().is_multiple_of(2) && hex.bytes().all(|it| it.is_ascii_hexdigit());
                text.strip_prefix("\\x").filter(|hex| is_hex(hex)).ok_or(Invalid("byte string"))?;
            }
            Self::Date => _ = days(text)?,
            Self::Timestamp | Self::TimestampTz => _ = micros(text)?,
            Self::List { element, delimiter } => {
                each_element(text, *delimiter, |text| text.map_or(Ok(()), |text| element.check(&text)))?;
            }
        }
        Ok(())
    }
}

/// [Checks](WarehouseType::check) each value of a row against the type at its place.
pub(crate) fn check_row(types: &[WarehouseType], row: Row<'_>) -> Result<()> {
    let table = row.table();
    types.iter().zip(row.cells()).zip(&table.columns).try_for_each(|((ty, cell), column)| {
        let checked = cell.value().map_or(Ok(()), |text| ty.check(text));
        checked.map_err(|error| error.in_table(&table.name).in_column(&column.name))
    })
}

#[inline]
pub(crate) fn integer<T: FromStr>(text: &str) -> Result<T> {
    Ok(text.parse().map_err(|_| Invalid("integer of its column's size"))?)
}

#[inline]
pub(crate) fn float<T: FromStr + Into<f64> + Copy>(text: &str) -> Result<T> {
    // A number that is too large parses as an infinity.
    let is_meant = |number: &T| (*number).into().is_finite() || !text.bytes().any(|byte| byte.is_ascii_digit());
    Ok(text.parse().ok().filter(is_meant).ok_or(Invalid("float of its column's size"))?)
}

/// A decimal times ten to the power of `scale`.
#[inline]
pub(crate) fn unscaled(text: &str, precision: u8, scale: u8) -> Result<i128> {
    if !matches!(value::decimal(text)?, Some(Extended::Finite(_))) {
        return Err(unfit("a decimal column cannot hold NaN or an infinity"));
    }
    let magnitude = text.trim_start_matches('-');
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    if whole.len() > usize::from(precision - scale) || fraction.len() > scale.into() {
        return Err(unfit(format!("the value has more digits than decimal({precision},{scale}) holds")));
    }
    let digits = whole.bytes().chain(fraction.bytes().chain(repeat(b'0')).take(scale.into()));
    let number = digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
    Ok(if magnitude.len() < text.len() { -number } else { number })
}

/// A date, in days since 1970.
#[inline]
pub(crate) fn days(text: &str) -> Result<i32> {
    match value::date(text)? {
        Extended::Finite(days) if DAYS.contains(&days) => Ok(days),
        _ => Err(unfit("a date column holds only the years 1 to 9999, and no infinity")),
    }
}

/// A timestamp, in microseconds since 1970.
#[inline]
pub(crate) fn micros(text: &str) -> Result<i64> {
    match value::timestamp(text)? {
        Extended::Finite(at) if DAYS.contains(&at.days) => Ok(at.epoch_micros() as i64),
        _ => Err(unfit("a timestamp column holds only the years 1 to 9999, and no infinity")),
    }
}

/// Gives `take` each element of a list, or `None` for a NULL.
pub(crate) fn each_element<'t>(
    text: &'t str,
    delimiter: u8,
    mut take: impl FnMut(Option<Cow<'t, str>>) -> Result<()>,
) -> Result<()> {
    if text.starts_with('[') {
        return Err(unfit("a list cannot hold an array whose first index is not 1"));
    }
    value::array(text, delimiter).enumerate().try_for_each(|(place, token)| match token? {
        Token::Open if place > 0 => Err(unfit("a list cannot hold an array of several dimensions")),
        Token::Open | Token::Close => Ok(()),
        Token::Null => take(None),
        Token::Element(text) => take(Some(text)),
    })
}

#[cold]
fn unfit(cause: impl std::fmt::Display) -> Error {
    Error::record(cause).with_remedy("change the value in the source, or carry the column as text with a `cast` step")
}

#[cfg(test)]
mod tests {
    use mightyetl_core::ErrorKind;

    use super::*;

    fn decimal(precision: u8, scale: u8) -> WarehouseType {
        WarehouseType::Decimal { precision, scale }
    }

    #[test]
    fn a_decimal_is_text_unless_38_digits_hold_all_its_values() {
        let of = |size| WarehouseType::of(&Type::Decimal(size));
        assert_eq!(
            [of(Some((38, 38))), of(Some((5, -2))), of(Some((2, 4)))],
            [(38, 38), (7, 0), (4, 4)].map(|(p, s)| decimal(p, s))
        );
        for size in [None, Some((39, 2)), Some((37, -2)), Some((2, 39)), Some((1000, -1000))] {
            assert_eq!(of(size), WarehouseType::Text);
        }
    }

    #[test]
    fn a_type_holds_only_what_it_would_not_alter() {
        assert!(decimal(12, 3).holds(&decimal(10, 2)) && WarehouseType::Int64.holds(&WarehouseType::Int16));
        assert!(!decimal(10, 3).holds(&decimal(10, 2)) && !decimal(20, 1).holds(&decimal(10, 2)));
        assert!(!WarehouseType::Float64.holds(&WarehouseType::Float32));
    }

    #[test]
    fn values_at_the_edge_pass_and_those_beyond_are_refused() {
        let list = WarehouseType::List { element: Box::new(WarehouseType::Int16), delimiter: b',' };
        let cases: [(_, &[&str], &[&str]); 7] = [
            (decimal(4, 2), &["-99.99", "001.500", "0"], &["100", "0.001", "NaN", "-Infinity", "1e2", "--1"]),
            (WarehouseType::Int16, &["-32768"], &["32768", "1.0", ""]),
            (WarehouseType::Float32, &["NaN", "-Infinity", "3.4028235e+38"], &["1e39", "x"]),
            (WarehouseType::Binary, &["\\x", "\\x0aFF"], &["0a", "\\x0", "\\xzz"]),
            (WarehouseType::Date, &["0001-01-01", "9999-12-31"], &["0001-12-31 BC", "10000-01-01", "infinity"]),
            (WarehouseType::TimestampTz, &["9999-12-31 23:59:59.999999+00"], &["0001-01-01 00:00:00+01", "-infinity"]),
            (list, &["{}", "{1,NULL}"], &["{{1},{2}}", "[0:1]={1,2}", "{40000}", "{1"]),
        ];
        for (ty, held, refused) in cases {
            held.iter().for_each(|text| ty.check(text).unwrap());
            refused.iter().for_each(|text| assert_eq!(ty.check(text).expect_err(text).kind(), ErrorKind::Record));
        }
    }
}
