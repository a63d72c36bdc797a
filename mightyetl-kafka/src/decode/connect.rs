//! Kafka Connect's schemas, and the types that they stand for.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Error, Result, Type};
use serde::Deserialize;

use super::json::{self, Member};
use super::logical::{Logical, Wire};
use super::time::{DAY, MICRO, MILLI};

#[derive(Debug, Deserialize)]
pub(super) struct Schema {
    r#type: String,
    pub(super) name: Option<String>,
    #[serde(default)]
    parameters: Option<HashMap<String, String>>,
    #[serde(default)]
    pub(super) fields: Vec<Schema>,
    items: Option<Box<Schema>>,
    #[serde(default)]
    pub(super) field: String,
}

impl Schema {
    pub(super) fn get(&self, name: &str) -> Option<&Self> {
        self.fields.iter().find(|field| field.field == name)
    }

    /// The schema of an envelope's rows.
    pub(super) fn row(&self) -> Option<&Self> {
        self.get("after").or_else(|| self.get("before"))
    }

    pub(super) fn logical(&self, is_mysql: bool) -> Logical {
        let parameter = |name| self.parameters.as_ref()?.get(name);
        let number = |name| parameter(name)?.parse::<i32>().ok();
        let (plain, other) = (|ty| (ty, Wire::Connect), |name: &str| (Type::Other(name.into()), Wire::Connect));
        let name = self.name.as_deref().unwrap_or_default();
        let name = name.strip_prefix("io.debezium.").or_else(|| name.strip_prefix("org.apache.kafka.connect."));
        let (ty, wire) = match (name.unwrap_or_default(), &*self.r#type) {
            ("data.Decimal", _) => {
                let size =
                    || Some((number("connect.decimal.precision")?.try_into().ok()?, number("scale")?.try_into().ok()?));
                (Type::Decimal(size()), Wire::Unscaled(number("scale")))
            }
            ("data.VariableScaleDecimal", _) => plain(Type::Decimal(None)),
            ("data.Bits", _) => {
                let length = number("length").filter(|&length| length < i32::MAX).and_then(|it| it.try_into().ok());
                plain(Type::Bits { length, varying: length.is_none() })
            }
            ("time.Date" | "time.IsoDate" | "data.Date", _) => (Type::Date, Wire::Count(DAY)),
            // MySQL's times may be negative, or more than a day.
            ("time.MicroTime", _) if is_mysql => (Type::Interval, Wire::Count(MICRO)),
            ("time.Time" | "data.Time", _) => (Type::Time { precision: 3 }, Wire::Count(MILLI)),
            ("time.MicroTime" | "time.IsoTime", _) => (Type::Time { precision: 6 }, Wire::Count(MICRO)),
            ("time.NanoTime", _) => (Type::Time { precision: 6 }, Wire::Count(1)),
            ("time.Timestamp" | "data.Timestamp", _) => (Type::Timestamp { precision: 3 }, Wire::Count(MILLI)),
            ("time.MicroTimestamp" | "time.IsoTimestamp", _) => (Type::Timestamp { precision: 6 }, Wire::Count(MICRO)),
            ("time.NanoTimestamp", _) => (Type::Timestamp { precision: 6 }, Wire::Count(1)),
            ("time.ZonedTimestamp", _) => plain(Type::TimestampTz { precision: 6 }),
            ("time.ZonedTime", _) => plain(Type::TimeTz),
            ("time.MicroDuration", _) => (Type::Interval, Wire::Count(MICRO)),
            ("time.NanoDuration", _) => (Type::Interval, Wire::Count(1)),
            ("time.Interval", _) => plain(Type::Interval),
            ("data.Json", _) => plain(Type::Json),
            ("data.Uuid", _) => plain(Type::Uuid),
            ("data.Xml", _) => other("xml"),
            ("data.Ltree", _) => other("ltree"),
            ("data.Tsvector", _) => other("tsvector"),
            ("data.geometry.Point" | "data.geometry.Geometry", _) if is_mysql => plain(Type::Bytes),
            ("data.geometry.Point", _) => other("point"),
            ("data.geometry.Geometry", _) => other("geometry"),
            ("data.geometry.Geography", _) => other("geography"),
            ("data.DoubleVector", _) => other("vector"),
            ("data.FloatVector", _) => other(if is_mysql { "vector" } else { "halfvec" }),
            ("data.SparseDoubleVector", _) => other("sparsevec"),
            (_, "boolean") => plain(Type::Bool),
            (_, "int8" | "int16") => plain(Type::Int16),
            (_, "int32") => plain(Type::Int32),
            (_, "int64") => plain(Type::Int64),
            (_, "float" | "float32") => plain(Type::Float32),
            (_, "double" | "float64") => plain(Type::Float64),
            // An enum is text too, since no schema has the labels of all the others.
            (_, "string") => plain(Type::Text),
            (_, "bytes") => plain(Type::Bytes),
            _ => match self.items.as_ref().map(|items| items.logical(is_mysql)) {
                Some(Logical { ty, wire }) if wire != Wire::Natural && !matches!(ty, Type::Array { .. }) => {
                    (Type::Array { element: ty.into(), delimiter: b',' }, wire)
                }
                _ => (Type::Json, Wire::Natural),
            },
        };
        Logical { ty, wire }
    }
}

/// The schemas that a topic's keys or values had lately, so that each is parsed once and then only compared.
#[derive(Default)]
pub(super) struct Schemas {
    /// Each with all that comes before its payload, the latest first.
    recent: Vec<(Box<str>, Arc<Schema>)>,
}

impl Schemas {
    const MOST: usize = 32;

    /// Takes `{"schema":...,"payload":...}` apart. Any other text is its own payload.
    #[inline]
    pub(super) fn unwrap<'t>(&mut self, text: &'t str) -> Result<(Option<Arc<Schema>>, &'t str)> {
        if let Some(index) = self.recent.iter().position(|(opening, _)| text.starts_with(&**opening))
            && let Some(payload) = text.trim_ascii_end()[self.recent[index].0.len()..].strip_suffix('}')
        {
            self.recent[..=index].rotate_right(1);
            return Ok((Some(self.recent[0].1.clone()), payload.trim_ascii()));
        }
        let first = text.trim_ascii_start().strip_prefix('{').unwrap_or_default().trim_ascii_start();
        if first.starts_with("\"schema\"") || first.starts_with("\"payload\"") {
            return self.learn(text);
        }
        Ok((None, text))
    }

    #[cold]
    fn learn<'t>(&mut self, text: &'t str) -> Result<(Option<Arc<Schema>>, &'t str)> {
        let mut members = Vec::new();
        json::object(text, &mut members)?;
        let find = |name| members.iter().find(|it| it.name.of(text) == name).map(|it: &Member| it.value.of(text));
        let (2, Some(schema), Some(payload)) = (members.len(), find("schema"), find("payload")) else {
            return Ok((None, text));
        };
        if schema == "null" {
            return Ok((None, payload));
        }
        if !json::object(schema, &mut Vec::new()).is_ok_and(|schema| schema.get("type").is_some()) {
            return Ok((None, text));
        }
        // Where the payload comes first, the schema is looked up by its own text, which no record starts with.
        let is_usual = schema.as_ptr() < payload.as_ptr();
        let opening = match is_usual {
            true => text[..payload.as_ptr().addr() - text.as_ptr().addr()].trim_ascii_end().into(),
            false => format!("\0{schema}"),
        };
        if let Some((_, known)) = self.recent.iter().find(|(known, _)| **known == opening) {
            return Ok((Some(known.clone()), payload));
        }
        let parsed: Arc<Schema> = serde_json::from_str::<Schema>(schema).map(Arc::new).map_err(|_| {
            Error::record("the record's schema is not one of Kafka Connect")
                .with_remedy("write it as Kafka Connect's JSON converter does, or leave it out")
        })?;
        self.recent.truncate(Self::MOST - 1);
        self.recent.insert(0, (opening.into(), parsed.clone()));
        Ok((Some(parsed), payload))
    }
}
