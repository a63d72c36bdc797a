//! Learns the keys of a `config` from its serde type, so that no list of them can fall behind.

use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

/// The keys that a registered type's `config` takes. Both lists are empty unless it is a plain struct.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigKeys {
    /// Those without a default. The list ends early at one whose type refuses an empty text or a 1.
    pub required: Vec<&'static str>,
    /// The others.
    pub optional: Vec<&'static str>,
}

impl ConfigKeys {
    /// Offers the type one more key each time that it misses one.
    pub(super) fn of<C: DeserializeOwned>() -> Self {
        let mut keys = Self::default();
        while let Err(Stop(Some(missing))) = C::deserialize(Probe(&mut keys)) {
            if keys.required.contains(&missing) {
                break;
            }
            keys.required.push(missing);
        }
        keys.optional.retain(|key| !keys.required.contains(key));
        keys
    }
}

/// Why a type refused, which is of interest only if it missed a key.
#[derive(Debug, thiserror::Error)]
#[error("refused")]
struct Stop(Option<&'static str>);

impl de::Error for Stop {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }

    fn missing_field(key: &'static str) -> Self {
        Self(Some(key))
    }
}

/// Notes a struct's keys, and gives it those that it is known to require.
struct Probe<'k>(&'k mut ConfigKeys);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Stop;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Stop> {
        Err(Stop(None))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.0.optional = keys.into();
        visitor.visit_map(MapDeserializer::new(self.0.required.iter().map(|&key| (key, Sample))))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// A plain value of whatever type is asked for.
struct Sample;

impl IntoDeserializer<'_, Stop> for Sample {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! samples {
    ($($($method:ident)+ => $visit:ident($value:expr);)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
            visitor.$visit($value)
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Sample {
    type Error = Stop;

    samples! {
        deserialize_any => visit_str("");
        deserialize_bool => visit_bool(false);
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u8 deserialize_u16 deserialize_u32
            deserialize_u64 deserialize_f32 deserialize_f64 => visit_u8(1);
        deserialize_seq => visit_seq(SeqDeserializer::new(std::iter::empty::<Self>()));
        deserialize_map => visit_map(MapDeserializer::new(std::iter::empty::<(Self, Self)>()));
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_enum(variants.first().copied().unwrap_or_default().into_deserializer())
    }

    forward_to_deserialize_any! {
        char str string bytes byte_buf option unit unit_struct newtype_struct tuple tuple_struct struct identifier
        ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn required_keys_are_told_from_optional_ones() {
        #[derive(serde::Deserialize)]
        #[allow(dead_code, reason = "only its keys are read")]
        struct Config {
            url: String,
            role: Option<String>,
            port: u16,
            #[serde(default)]
            verbose: bool,
            #[serde(rename = "tables")]
            names: Vec<String>,
        }
        let keys = ConfigKeys::of::<Config>();
        assert_eq!((keys.required, keys.optional), (vec!["url", "port", "tables"], vec!["role", "verbose"]));
        assert_eq!(ConfigKeys::of::<String>(), ConfigKeys::default());
    }
}
