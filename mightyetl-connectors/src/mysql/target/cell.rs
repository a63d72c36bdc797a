//! Writes a cell as a column of the target reads it, with no I/O.
//!
//! Even in strict mode the server rounds fractions, strips spaces, pads bytes and guesses at dates without a word.
//! Whatever it would change is refused here.

use std::borrow::Cow;

use mightyetl_core::{Cell, Column, Error, JsonRows, Result, Type};
use mysql_async::Value as Parameter;

use crate::mysql::catalog::{Field, Kind};
use crate::mysql::sql::ident;

/// A column of the target, and what it is fed from.
pub(crate) struct Slot {
    pub(crate) field: Field,
    /// Its name in SQL.
    pub(crate) sql: String,
    source: Column,
    /// Whether it gets JSON of mixed types, and is no place for JSON.
    unquotes: bool,
    /// The places that a `float(m,d)` rounds to.
    places: Option<usize>,
}

enum Value<'t> {
    Exact(&'t str),
    Float(Cow<'t, str>),
    Bits(u64),
    Hex(Cow<'t, str>),
    Text(Cow<'t, str>),
}

impl Slot {
    /// `made` says that the pipeline chose the column's type.
    pub(super) fn new(field: Field, source: &Column, made: bool) -> Self {
        let is_mixed = source.ty == Type::Json && source.declared_type.is_empty();
        let unquotes = is_mixed && !made && !matches!(field.kind, Kind::Json | Kind::JsonText);
        let places = field.column_type.split([',', ')']).nth(1).and_then(|places| places.parse().ok());
        Self { sql: ident(&field.name), field, source: source.clone(), unquotes, places }
    }

    fn is_text(&self) -> bool {
        use Kind::{Char, Enum, JsonText, Set, Text, VarChar};
        matches!(self.field.kind, Char(_) | VarChar(_) | Text | JsonText | Enum(_) | Set(_))
    }

    fn is_integer(&self) -> bool {
        matches!(self.field.kind, Kind::TinyInt | Kind::SmallInt | Kind::MediumInt | Kind::Int | Kind::BigInt)
    }

    fn takes_hex(&self) -> bool {
        match self.field.kind {
            Kind::Binary(16) if self.source.ty == Type::Uuid => true,
            Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob | Kind::Geometry | Kind::Vector => {
                self.source.ty == Type::Bytes
            }
            _ => false,
        }
    }

    /// Whether the server takes some different texts for equal.
    pub(super) fn is_loose(&self) -> bool {
        let is_exact = |collation: &str| collation.ends_with("_nopad_bin") || collation.ends_with("_0900_bin");
        self.is_text() && !self.field.collation.as_deref().is_some_and(is_exact)
    }

    /// Whether it may make one value of two that the source writes differently, as of `7` and `07`.
    pub(super) fn respells(&self) -> bool {
        !self.is_text() && matches!(self.source.ty, Type::Text | Type::Json | Type::Decimal(None))
    }

    /// Whether it takes texts for equal that the source tells apart.
    pub(super) fn is_looser_than_source(&self) -> bool {
        let collation = self.source.native.as_ref().and_then(|native| native.collation.as_ref());
        self.is_loose() && !collation.is_some_and(|it| it.ends_with("_ci") || Some(it) == self.field.collation.as_ref())
    }

    /// The value for a field or parameter that is in `variable`, unless the column takes that as it is.
    pub(super) fn conversion(&self, variable: &str) -> Option<String> {
        match self.field.kind {
            Kind::Bit(_) => Some(format!("CAST({variable} AS UNSIGNED)")),
            _ => self.takes_hex().then(|| format!("UNHEX({variable})")),
        }
    }

    /// Appends a field of LOAD DATA.
    #[inline]
    pub(super) fn load(&self, cell: Cell<'_>, out: &mut Vec<u8>) -> Result<()> {
        match self.value(cell)? {
            None => out.extend_from_slice(b"\\N"),
            Some(Value::Exact(text)) => out.extend_from_slice(text.as_bytes()),
            Some(Value::Float(text) | Value::Hex(text)) => out.extend_from_slice(text.as_bytes()),
            Some(Value::Bits(bits)) => out.extend_from_slice(itoa::Buffer::new().format(bits).as_bytes()),
            Some(Value::Text(text)) => {
                let mut rest = text.as_bytes();
                while let Some(at) = memchr::memchr3(b'\\', b'\t', b'\n', rest) {
                    out.extend_from_slice(&rest[..at]);
                    out.extend_from_slice(&[b'\\', rest[at]]);
                    rest = &rest[at + 1..];
                }
                out.extend_from_slice(rest);
            }
        }
        Ok(())
    }

    /// A cell as a parameter. All those of a column must have one type, so an integer that is spelt oddly has none.
    #[inline]
    pub(super) fn parameter(&self, cell: Cell<'_>) -> Result<Option<Parameter>> {
        Ok(Some(match self.value(cell)? {
            None => Parameter::NULL,
            Some(Value::Bits(bits)) => Parameter::UInt(bits),
            Some(Value::Exact(text)) if !self.is_integer() => text.into(),
            Some(Value::Exact(text)) if self.field.unsigned => return Ok(text.parse().map(Parameter::UInt).ok()),
            Some(Value::Exact(text)) => return Ok(text.parse().map(Parameter::Int).ok()),
            Some(_) if self.is_integer() => return Ok(None),
            Some(Value::Float(text) | Value::Hex(text) | Value::Text(text)) => text.as_ref().into(),
        }))
    }

    /// Appends an SQL literal.
    #[inline]
    pub(crate) fn literal(&self, cell: Cell<'_>, out: &mut String) -> Result<()> {
        match self.value(cell)? {
            None => out.push_str("NULL"),
            Some(Value::Exact(text)) => out.push_str(text),
            Some(Value::Float(text)) => out.extend([&*text, if text.contains(['e', 'E']) { "" } else { "e0" }]),
            Some(Value::Bits(bits)) => out.push_str(itoa::Buffer::new().format(bits)),
            Some(Value::Hex(hex)) => out.extend(["x'", &hex, "'"]),
            Some(Value::Text(text)) => {
                let mut start = 0;
                out.push('\'');
                for at in memchr::memchr3_iter(b'\\', b'\'', 0, text.as_bytes()) {
                    let escaped = match text.as_bytes()[at] {
                        0 => "\\0",
                        b'\'' => "''",
                        _ => "\\\\",
                    };
                    out.extend([&text[start..at], escaped]);
                    start = at + 1;
                }
                out.extend([&text[start..], "'"]);
            }
        }
        Ok(())
    }

    /// Appends the condition that the column holds this cell: byte for byte if `exact`.
    pub(crate) fn condition(&self, cell: Cell<'_>, exact: bool, out: &mut String) -> Result<()> {
        if cell.value().is_none() {
            out.extend([&self.sql, " IS NULL"]);
            return Ok(());
        }
        let (name, mut value) = (&self.sql, String::new());
        self.literal(cell, &mut value)?;
        match self.field.kind {
            Kind::Json => out.extend([name, " = CAST(", &value, " AS JSON)"]),
            Kind::Geometry | Kind::Vector => out.extend(["CAST(", name, " AS BINARY) = ", &value]),
            _ => out.extend([name, " = ", &value]),
        }
        if exact && self.is_loose() {
            out.extend([" AND CAST(CONVERT(", name, " USING utf8mb4) AS BINARY) = CAST(", &value, " AS BINARY)"]);
        }
        Ok(())
    }

    #[inline]
    fn value<'t>(&self, cell: Cell<'t>) -> Result<Option<Value<'t>>> {
        let value = match cell.value() {
            // For a NULL the server may make up a number, or the present time.
            None if !self.field.nullable => Err("the column cannot be NULL"),
            None => return Ok(None),
            Some(text) if self.unquotes => match JsonRows::unquoted(text) {
                Cow::Borrowed(text) => self.checked(text),
                Cow::Owned(text) => self.checked(&text).map(Value::into_owned),
            },
            Some(text) => self.checked(text),
        };
        value.map(Some).map_err(|cause| self.refusal(cause))
    }

    #[cold]
    fn refusal(&self, cause: &str) -> Error {
        let ty = match self.field.kind {
            Kind::Enum(_) => "enum",
            Kind::Set(_) => "set",
            _ => &self.field.column_type,
        };
        Error::record(format!("{cause} (the target's type is {ty})")).in_column(&self.field.name).with_remedy(
            "change the target's column so that it holds the value, as a nullable longtext does, or convert it in a step",
        )
    }

    #[inline]
    fn checked<'t>(&self, text: &'t str) -> Result<Value<'t>, &'static str> {
        let verbatim = |fits: bool, cause| if fits { Ok(Value::Text(text.into())) } else { Err(cause) };
        match &self.field.kind {
            _ if self.is_integer() => exact(truth(text), 0),
            &Kind::Decimal { scale, .. } => exact(truth(text), scale.into()),
            Kind::Float | Kind::Double => self.float(text),
            Kind::Bit(_) => match self.source.ty {
                Type::Bits { .. } => u64::from_str_radix(text, 2),
                _ => truth(text).parse(),
            }
            .map(Value::Bits)
            .map_err(|_| "the value is not up to 64 bits"),
            // As text, `0` is the year 2000.
            Kind::Year if text == "0" => Ok(Value::Text("0000".into())),
            Kind::Year => verbatim(text.len() == 4 && is_digits(text), "the value is not a year of four digits"),
            Kind::Date => self.moment(text, None),
            &Kind::DateTime(places) | &Kind::Timestamp(places) => self.moment(text, Some(places)),
            &Kind::Time(places) => {
                clock(text.strip_prefix('-').unwrap_or(text), places).map(|()| Value::Text(text.into()))
            }
            Kind::Char(_) if text.ends_with(' ') => match self.source.declared_type.starts_with("character(") {
                true => Ok(Value::Text(text.trim_end_matches(' ').into())),
                false => Err("the column would drop the spaces at the end of the value"),
            },
            &Kind::VarChar(length) if text.ends_with(' ') => {
                verbatim(text.chars().count() <= length as usize, "the value is too long for the column")
            }
            Kind::Enum(labels) => verbatim(labels.iter().any(|it| it == text), "the value is none of the labels"),
            Kind::Set(labels) => {
                let mut later = labels.iter();
                let is_set = text.is_empty() || text.split(',').all(|member| later.any(|label| label == member));
                verbatim(is_set, "the value is not a list of the column's labels, in their order")
            }
            Kind::Json => verbatim(numbers_survive(text), "the server would round a number in the JSON document"),
            kind if self.takes_hex() => {
                let hex = text.strip_prefix("\\x").map_or_else(|| text.replace('-', "").into(), Cow::Borrowed);
                if !hex.len().is_multiple_of(2) || !hex.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                    return Err("the value is not a valid byte string");
                }
                let is_padded = matches!(kind, &Kind::Binary(length) if hex.len() < 2 * length as usize);
                if is_padded { Err(PADDED) } else { Ok(Value::Hex(hex)) }
            }
            &Kind::Binary(length) => verbatim(text.len() >= length as usize, PADDED),
            _ => Ok(Value::Text(text.into())),
        }
    }

    fn float<'t>(&self, text: &'t str) -> Result<Value<'t>, &'static str> {
        let number = text.parse::<f64>().map_err(|_| NO_NUMBER)?;
        if !number.is_finite() {
            return Err(NOT_FINITE);
        }
        let fraction = || format!("{number}").split_once('.').map_or(0, |(_, fraction)| fraction.len());
        if self.source.native.is_none() && self.places.is_some_and(|places| fraction() > places) {
            return Err(ROUNDED);
        }
        if self.field.kind == Kind::Double {
            let survives = self.source.ty == Type::Float64 || survives_double(text);
            return if survives { Ok(Value::Float(text.into())) } else { Err(ROUNDED) };
        }
        let single = text.parse::<f32>().map_err(|_| NO_NUMBER)?;
        if self.source.ty != Type::Float32 && !significant(text).eq(significant(&format!("{single:e}"))) {
            return Err(ROUNDED);
        }
        // The server reads a double. The shortest digits of the largest float are too large a one.
        Ok(Value::Float(format!("{:e}", f64::from(single)).into()))
    }

    /// `places` is `None` for a date.
    fn moment<'t>(&self, text: &'t str, places: Option<u8>) -> Result<Value<'t>, &'static str> {
        const OUT_OF_RANGE: &str = "the value is not a date from 0001-01-01 to 9999-12-31";
        // MySQL's year 0.
        if let Some(rest) = text.strip_suffix(" BC").and_then(|text| text.strip_prefix("0001-"))
            && self.source.native.is_some()
        {
            return self.moment(&format!("0000-{rest}"), places).map(Value::into_owned);
        }
        let text = text.strip_suffix("+00").or_else(|| text.strip_suffix('Z')).unwrap_or(text);
        let (date, time) = text.split_at_checked(10).ok_or(OUT_OF_RANGE)?;
        let fits = |(at, byte): (usize, u8)| if at == 4 || at == 7 { byte == b'-' } else { byte.is_ascii_digit() };
        if !date.bytes().enumerate().all(fits) || time.ends_with(" BC") {
            return Err(OUT_OF_RANGE);
        }
        match (time.strip_prefix([' ', 'T']), places) {
            _ if time.is_empty() => Ok(Value::Text(text.into())),
            (Some(time), Some(places)) => clock(time, places).map(|()| Value::Text(text.into())),
            (Some(time), None) if time.bytes().all(|byte| b"0:.".contains(&byte)) => Ok(Value::Text(date.into())),
            (Some(_), None) => Err("the column would drop the time of day"),
            (None, _) => Err(OUT_OF_RANGE),
        }
    }
}

const NO_NUMBER: &str = "the value is not a number";
const NOT_FINITE: &str = "MySQL has no NaN and no infinity";
const ROUNDED: &str = "the column would round the value";
const PADDED: &str = "the column would pad the value with zero bytes";

impl Value<'_> {
    fn into_owned(self) -> Value<'static> {
        match self {
            Self::Exact(text) => Value::Text(text.to_owned().into()),
            Self::Float(text) => Value::Float(text.into_owned().into()),
            Self::Bits(bits) => Value::Bits(bits),
            Self::Hex(text) => Value::Hex(text.into_owned().into()),
            Self::Text(text) => Value::Text(text.into_owned().into()),
        }
    }
}

#[inline]
fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[inline]
fn truth(text: &str) -> &str {
    match text {
        "t" | "true" => "1",
        "f" | "false" => "0",
        number => number,
    }
}

/// A number with at most `scale` places that are not zero.
#[inline]
fn exact(text: &str, scale: usize) -> Result<Value<'_>, &'static str> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if is_digits(unsigned) {
        return Ok(Value::Exact(text));
    }
    match unsigned.split_once('.') {
        Some((whole, fraction)) if (whole.is_empty() || is_digits(whole)) && is_digits(fraction) => {
            if fraction.trim_end_matches('0').len() > scale {
                return Err(ROUNDED);
            }
            let surplus = fraction.len().saturating_sub(scale.max(1));
            Ok(Value::Exact(&text[..text.len() - surplus]))
        }
        _ => match text.parse::<f64>() {
            Ok(number) if !number.is_finite() => Err(NOT_FINITE),
            // With an exponent.
            Ok(number) if survives_double(text) => exact(&format!("{number}"), scale).map(Value::into_owned),
            _ => Err(NO_NUMBER),
        },
    }
}

/// Checks `10:00` or `838:59:59.5`.
fn clock(text: &str, places: u8) -> Result<(), &'static str> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    if !whole.contains(':') || !whole.split(':').all(is_digits) || !is_digits(fraction) {
        return Err("the value is not hours, minutes and seconds, without a zone");
    }
    if fraction.trim_end_matches('0').len() > places.into() { Err(ROUNDED) } else { Ok(()) }
}

/// A number's digits from the first to the last that is not zero.
fn significant(number: &str) -> impl Iterator<Item = u8> {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.trim_matches(['-', '+', '0', '.']).bytes().filter(u8::is_ascii_digit)
}

fn survives_double(number: &str) -> bool {
    number.len() <= 15 && !number.contains(['e', 'E'])
        || number.parse::<f64>().is_ok_and(|double| significant(number).eq(significant(&format!("{double:e}"))))
}

/// MySQL's `json` holds a number as an integer of 64 bits, or else as a double.
fn numbers_survive(json: &str) -> bool {
    let mut rest = json;
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
        rest = &rest[start..];
        let end = if rest.starts_with('"') {
            let mut escaped = false;
            let closes = |byte: u8| {
                !std::mem::replace(&mut escaped, false) && {
                    escaped = byte == b'\\';
                    byte == b'"'
                }
            };
            rest.bytes().skip(1).position(closes).map_or(rest.len(), |at| at + 2)
        } else {
            let end = rest.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(rest.len());
            let number = &rest[..end];
            if number.parse::<i64>().is_err() && number.parse::<u64>().is_err() && !survives_double(number) {
                return false;
            }
            end
        };
        rest = &rest[end..];
    }
    true
}
