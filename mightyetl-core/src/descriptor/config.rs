//! Fills a serde type from the tree. A scalar becomes whatever the type asks for, and an unknown key is always refused.

use std::slice;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};

use super::problem::Problem;
use super::tree::{Key, Node, Origin, Value};

type Result<T> = std::result::Result<T, Problem>;

impl Node {
    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T> {
        self.seed(std::marker::PhantomData)
    }

    pub(super) fn build<C: DeserializeOwned, T>(&self, build: impl Fn(C) -> crate::Result<T>) -> Result<T> {
        build(self.read()?).map_err(|error| Problem::from(error).or_at(self.place))
    }

    fn seed<'de, S: DeserializeSeed<'de>>(&self, seed: S) -> Result<S::Value> {
        seed.deserialize(self).map_err(|problem| match &self.value {
            Value::Scalar(text, _) if !problem.is_placed() => problem.without(text).or_at(self.place),
            _ => problem.or_at(self.place),
        })
    }

    fn text(&self, expected: &str) -> Result<&str> {
        match &self.value {
            Value::Scalar(text, _) => Ok(text),
            _ => Err(self.mismatch(expected)),
        }
    }

    fn entries(&self) -> Result<&[(Key, Node)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.mismatch("keys with values")),
        }
    }

    fn mismatch(&self, expected: &str) -> Problem {
        let found = match self.value {
            Value::Null => Unexpected::Unit,
            Value::Scalar(..) => Unexpected::Other("scalar"),
            Value::List(_) => Unexpected::Seq,
            Value::Map(_) => Unexpected::Map,
        };
        <Problem as de::Error>::invalid_type(found, &expected).or_at(self.place)
    }

    fn parse<T: std::str::FromStr>(&self, expected: &str) -> Result<T> {
        let parsed = self.text(expected)?.trim().to_ascii_lowercase().parse();
        parsed.map_err(|_| <Problem as de::Error>::invalid_value(Unexpected::Unit, &expected).or_at(self.place))
    }
}

macro_rules! integers {
    ($($deserialize:ident $visit:ident $ty:ty),*) => {$(
        fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.parse::<$ty>(&format!("a whole number from {} to {}", <$ty>::MIN, <$ty>::MAX))?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &Node {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Scalar(text, Origin::Typed) => match serde_json::from_str(&text.to_ascii_lowercase()) {
                Ok(typed) => match typed {
                    serde_json::Value::Bool(flag) => visitor.visit_bool(flag),
                    number => match (number.as_u64(), number.as_i64(), number.as_f64()) {
                        (Some(number), ..) => visitor.visit_u64(number),
                        (_, Some(number), _) => visitor.visit_i64(number),
                        (.., Some(number)) => visitor.visit_f64(number),
                        _ => visitor.visit_str(text),
                    },
                },
                Err(_) => visitor.visit_str(text),
            },
            Value::Scalar(text, _) => visitor.visit_str(text),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    integers!(
        deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16, deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64, deserialize_i128 visit_i128 i128, deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32, deserialize_u64 visit_u64 u64,
        deserialize_u128 visit_u128 u128
    );

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.parse("true or false")?)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_f64(self.parse("a number")?)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(self.text("text")?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Value::List(items) = &self.value else { return Err(self.mismatch("a list, as [a, b] or lines of `- a`")) };
        let mut rest = Items(items.iter());
        let list = visitor.visit_seq(&mut rest)?;
        match rest.0.next() {
            None => Ok(list),
            Some(extra) => Err(Problem::new("the list is too long", "remove this item").or_at(extra.place)),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Entries(self.entries()?))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.entries()?.iter().find(|(key, _)| !fields.contains(&key.name.as_str())) {
            None => self.deserialize_map(visitor),
            Some((key, value)) => {
                // In `{ password: a,b }` the rest of the password is a key without a value.
                let has_value = !matches!(value.value, Value::Null);
                Err(Problem::unknown("key", &key.name, has_value, fields).or_at(key.place))
            }
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match &self.value {
            Value::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries(entries)))
            }
            Value::Scalar(name, _) if variants.contains(&name.as_str()) => {
                visitor.visit_enum(StrDeserializer::new(name))
            }
            Value::Scalar(name, _) => {
                Err(Problem::unknown("choice", name, self.is_literal(), variants).or_at(self.place))
            }
            _ => Err(self.mismatch(&format!("one of `{}`", variants.join("`, `")))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(bytes byte_buf unit unit_struct tuple tuple_struct identifier);
}

struct Items<'a>(slice::Iter<'a, Node>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.0.next().map(|item| item.seed(seed)).transpose()
    }
}

/// The entries whose values have yet to be read.
struct Entries<'a>(&'a [(Key, Node)]);

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((key, _)) = self.0.first() else { return Ok(None) };
        let name = Node { place: key.place, value: Value::Scalar(key.name.clone(), Origin::Text) };
        seed.deserialize(&name).map(Some).map_err(|problem| problem.or_at(key.place))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let (key, value) = self.0.split_off_first().expect("serde reads a value only after its key");
        value.seed(seed).map_err(|problem| problem.or_under(&key.name))
    }
}
