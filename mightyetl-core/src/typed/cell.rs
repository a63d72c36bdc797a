//! Fills a serde type from one cell.
//!
//! serde does not say which type is asking, yet a few must be told apart: a `Decimal` rounds what it is given, and
//! `&str` asks just as a timestamp does. Those are known by the name of the visitor's result.

use std::any::type_name;
use std::borrow::Cow;
use std::fmt::Write;
use std::str::FromStr;
use std::vec;

use rust_decimal::Decimal;
use serde::de::value::{CowStrDeserializer, MapAccessDeserializer, SeqDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Unexpected, Visitor};

use super::MAYBE_UNCHANGED;
use super::mismatch::Mismatch;
use super::shape::Value;
use crate::Type;
use crate::value::{self, Extended};

type Result<T> = std::result::Result<T, Mismatch>;

impl<'a> Value<'a> {
    pub(super) fn read<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self).map_err(Mismatch::reading::<S::Value>)
    }

    /// The text of a whole cell, or of a scalar inside one.
    fn text(self, expected: &str) -> Result<Cow<'a, str>> {
        match self {
            Self::Text(text, _) | Self::Number(text) => Ok(text),
            Self::Json(..) => self.open()?.text(expected),
            Self::Unchanged => Err(unchanged()),
            Self::Null => Err(Mismatch::invalid_type(Unexpected::Unit, &expected)),
            Self::List(_) | Self::Map(_) => Err(Mismatch::invalid_type(Unexpected::Seq, &expected)),
        }
    }

    fn parse<T: FromStr>(self, expected: &str) -> Result<T> {
        self.open()?.text(expected)?.parse().map_err(|_| Mismatch::invalid_value(Unexpected::Unit, &expected))
    }

    fn float<T: FromStr + Into<f64> + Copy>(self) -> Result<T> {
        let text = self.open()?.text("a number")?;
        // Parsing turns a number that is too large into infinity.
        let fits = |number: &T| (*number).into().is_finite() || !text.contains(|c: char| c.is_ascii_digit());
        let number = text.parse().ok().filter(fits);
        number.ok_or_else(|| Mismatch::new(format!("the value is not a number in the range of {}", type_name::<T>())))
    }
}

fn unchanged() -> Mismatch {
    Mismatch::with_remedy(
        "the source did not send this cell",
        "read it as a `MaybeUnchanged`, or leave the column out of the type",
    )
}

fn is<T, U>() -> bool {
    type_name::<T>() == type_name::<U>()
}

fn wants_decimal<T>() -> bool {
    is::<T, Decimal>() || is::<T, Option<Decimal>>()
}

/// Whether serde is keeping the value for a flattened or untagged type, which may yet turn out to be a `Decimal`.
fn is_buffered<T>() -> bool {
    type_name::<T>().starts_with("serde") && type_name::<T>().contains("::Content")
}

fn exact_decimal(text: &str) -> Result<Decimal> {
    let exact = match text.split_once(['e', 'E']) {
        Some((digits, _)) => Decimal::from_str_exact(digits).and_then(|_| Decimal::from_scientific(text)),
        None if text.contains('.') => Decimal::from_str_exact(text)
            .or_else(|_| Decimal::from_str_exact(text.trim_end_matches('0').trim_end_matches('.'))),
        None => Decimal::from_str_exact(text),
    };
    exact.map_err(|_| Mismatch::with_remedy("a `Decimal` cannot hold the value exactly", "read it as text"))
}

/// A date or a timestamp as RFC 3339 has it, with ISO 8601's six digits and sign for years outside its range.
fn rfc_3339(text: &str, ty: &Type) -> Option<String> {
    let (days, micros) = match ty {
        Type::Date => match value::date(text).ok()? {
            Extended::Finite(days) => (days, None),
            _ => return None,
        },
        Type::Timestamp { .. } | Type::TimestampTz { .. } => match value::timestamp(text).ok()? {
            Extended::Finite(timestamp) => (timestamp.days, Some(timestamp.micros)),
            _ => return None,
        },
        _ => return None,
    };
    let mut out = match value::civil(days) {
        (year @ 0..=9999, month, day) => format!("{year:04}-{month:02}-{day:02}"),
        (year, month, day) => format!("{year:+07}-{month:02}-{day:02}"),
    };
    if let Some(micros) = micros {
        let (seconds, zone) = (micros / 1_000_000, if matches!(ty, Type::TimestampTz { .. }) { "Z" } else { "" });
        let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        write!(out, "T{hour:02}:{minute:02}:{second:02}.{:06}{zone}", micros % 1_000_000).ok()?;
    }
    Some(out)
}

fn visit_text<'a, V: Visitor<'a>>(text: Cow<'a, str>, visitor: V) -> Result<V::Value> {
    match text {
        Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
        Cow::Owned(text) => visitor.visit_string(text),
    }
}

fn bytes(text: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    value::bytes(text, &mut bytes)?;
    Ok(bytes)
}

macro_rules! integers {
    ($($deserialize:ident $visit:ident $ty:ty),*) => {$(
        fn $deserialize<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.parse(concat!("a whole number in the range of ", stringify!($ty)))?)
        }
    )*};
}

impl<'a> Deserializer<'a> for Value<'a> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if wants_decimal::<V::Value>() {
            return self.deserialize_str(visitor);
        }
        match self.open()? {
            Self::Null => visitor.visit_unit(),
            Self::Unchanged => Err(unchanged()),
            Self::List(items) => {
                let mut rest = Items(items.into_iter());
                let list = visitor.visit_seq(&mut rest)?;
                if rest.0.len() == 0 { Ok(list) } else { Err(Mismatch::invalid_length(0, &"fewer items")) }
            }
            Self::Map(entries) => visitor.visit_map(Entries(entries.into_iter(), Self::Null)),
            Self::Number(text) => match (text.parse(), text.parse()) {
                (Ok(number), _) => visitor.visit_u64(number),
                (_, Ok(number)) => visitor.visit_i64(number),
                _ => Self::Number(text).deserialize_f64(visitor),
            },
            value @ Self::Text(_, Type::Bool) => value.deserialize_bool(visitor),
            value @ Self::Text(_, Type::Int16 | Type::Int32 | Type::Int64) => value.deserialize_i64(visitor),
            Self::Text(text, ty @ (Type::Float32 | Type::Float64)) => {
                match Self::Text(text.clone(), ty).float::<f64>()? {
                    // A JSON value would make null of it.
                    number if !number.is_finite() && is::<V::Value, serde_json::Value>() => visit_text(text, visitor),
                    number => visitor.visit_f64(number),
                }
            }
            Self::Text(text, Type::Decimal(_))
                if is_buffered::<V::Value>() && Decimal::from_str(&text).is_ok() && exact_decimal(&text).is_err() =>
            {
                Err(Mismatch::with_remedy(
                    "a flattened or untagged type might round the value",
                    "read it as text, in a field of the outer struct",
                ))
            }
            value => value.deserialize_str(visitor),
        }
    }

    integers!(
        deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16, deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64, deserialize_i128 visit_i128 i128, deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32, deserialize_u64 visit_u64 u64,
        deserialize_u128 visit_u128 u128
    );

    fn deserialize_f32<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_f32(self.float()?)
    }

    fn deserialize_f64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_f64(self.float()?)
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let text = self.open()?.text("a boolean")?;
        visitor.visit_bool(text.parse().or_else(|_| value::boolean(&text))?)
    }

    fn deserialize_char<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if is::<V::Value, &str>() || is::<V::Value, Cow<'_, str>>() {
            return self.deserialize_string(visitor);
        }
        if wants_decimal::<V::Value>() {
            return visitor.visit_string(exact_decimal(&self.open()?.text("a decimal")?)?.to_string());
        }
        match self {
            Self::Text(_, Type::Json) => visit_text(self.open()?.text("text")?, visitor),
            Self::Text(text, ty) => visit_text(rfc_3339(&text, ty).map_or(text, Cow::Owned), visitor),
            other => other.deserialize_string(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visit_text(self.text("text")?, visitor)
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Text(text, Type::Bytes) => visitor.visit_byte_buf(bytes(&text)?),
            other => match other.text("bytes")? {
                Cow::Borrowed(text) => visitor.visit_borrowed_bytes(text.as_bytes()),
                Cow::Owned(text) => visitor.visit_byte_buf(text.into_bytes()),
            },
        }
    }

    fn deserialize_byte_buf<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Text(text, Type::Bytes) => SeqDeserializer::new(bytes(&text)?.into_iter()).deserialize_any(visitor),
            other => other.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Unchanged => Err(unchanged()),
            Self::Null => visitor.visit_none(),
            Self::Json(text, _) if text == "null" => visitor.visit_none(),
            sent => visitor.visit_some(sent),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        match self {
            Self::Unchanged if name == MAYBE_UNCHANGED => visitor.visit_unit(),
            // Only serde_json can make a `RawValue`.
            Self::Text(text, Type::Json) | Self::Json(text, _) if name.starts_with("$serde_json::") => Ok(match text {
                Cow::Borrowed(text) => {
                    serde_json::Deserializer::from_str(text).deserialize_newtype_struct(name, visitor)?
                }
                Cow::Owned(text) => {
                    serde_json::Deserializer::from_reader(text.as_bytes()).deserialize_newtype_struct(name, visitor)?
                }
            }),
            other => visitor.visit_newtype_struct(other),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        match self.open()? {
            Self::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries(entries.into_iter(), Self::Null)))
            }
            label => visitor.visit_enum(CowStrDeserializer::new(label.text("a label")?)),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(<V: Visitor<'a>> unit unit_struct tuple_struct map struct identifier);
}

struct Items<'a>(vec::IntoIter<Value<'a>>);

impl<'a> SeqAccess<'a> for Items<'a> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

/// The entries that are left, and the value of the latest key.
struct Entries<'a>(vec::IntoIter<(Value<'a>, Value<'a>)>, Value<'a>);

impl<'a> MapAccess<'a> for Entries<'a> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((key, value)) = self.0.next() else { return Ok(None) };
        self.1 = value;
        key.read(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        std::mem::replace(&mut self.1, Value::Null).read(seed)
    }
}
