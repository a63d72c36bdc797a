//! Kafka Connect schemas, for `schemas: true`.

use mightyetl_core::{Column, Type};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::encoding::Encoding;
use super::json::build;
use super::{Style, mysql};

/// The fields are in the order in which Kafka Connect writes them.
#[derive(Clone, Default, Serialize)]
pub(super) struct Schema {
    pub(super) r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fields: Option<Vec<Schema>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) items: Option<Box<Schema>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) keys: Option<Box<Schema>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) values: Option<Box<Schema>>,
    pub(super) optional: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) version: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) doc: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
    pub(super) parameters: Vec<(&'static str, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) default: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) field: Option<String>,
}

fn as_map<S: Serializer>(pairs: &[(&str, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

pub(super) fn plain(r#type: &'static str) -> Schema {
    Schema { r#type, ..Schema::default() }
}

pub(super) fn field(name: &str, r#type: &'static str) -> Schema {
    plain(r#type).field(name)
}

pub(super) fn structure(fields: impl IntoIterator<Item = Schema>) -> Schema {
    Schema { fields: Some(fields.into_iter().collect()), ..plain("struct") }
}

pub(super) fn array(items: Schema) -> Schema {
    Schema { items: Some(items.into()), ..plain("array") }
}

impl Schema {
    pub(super) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub(super) fn field(self, name: &str) -> Self {
        Self { field: Some(name.into()), ..self }
    }

    pub(super) fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub(super) fn version(self, version: u8) -> Self {
        Self { version: Some(version), ..self }
    }

    pub(super) fn debezium(self, name: &str) -> Self {
        self.named(format!("io.debezium.{name}")).version(1)
    }

    pub(super) fn parameter(mut self, name: &'static str, value: impl ToString) -> Self {
        self.parameters.push((name, value.to_string()));
        self
    }

    pub(super) fn with_default(self, json: Option<String>) -> Self {
        Self { default: json.and_then(|json| RawValue::from_string(json).ok()), ..self }
    }

    fn doc(self, doc: &'static str) -> Self {
        Self { doc: Some(doc), ..self }
    }

    /// What goes in front of a payload that has this schema.
    pub(super) fn opening(&self) -> String {
        let schema = serde_json::to_string(self).expect("a schema holds only strings and numbers");
        format!("{{\"schema\":{schema},\"payload\":")
    }

    /// The field for a column. An optional one has no default, which Kafka Connect would read in place of a NULL.
    pub(super) fn column(column: &Column, optional: bool, style: Style) -> Self {
        let encoding = Encoding::of_column(column, style);
        let schema = mysql::schema(column).unwrap_or_else(|| Self::of(&column.ty, &encoding)).field(&column.name);
        if optional { schema.optional() } else { schema.with_default(default(column, &encoding)) }
    }

    fn of(ty: &Type, encoding: &Encoding) -> Self {
        let text = |name| plain("string").debezium(name);
        let shape = || [field("wkb", "bytes"), field("srid", "int32").optional()];
        match (encoding, ty) {
            (Encoding::Bool | Encoding::Bit, _) => plain("boolean"),
            (Encoding::Integer, Type::Int16) => plain("int16"),
            (Encoding::Integer, Type::Int32) => plain("int32"),
            (Encoding::Integer | Encoding::WideInteger, _) => plain("int64"),
            (Encoding::Float32, _) => plain("float"),
            (Encoding::Float64, _) => plain("double"),
            (Encoding::Bytes, _) => plain("bytes"),
            (Encoding::Unscaled { scale }, _) => {
                let decimal = plain("bytes").named("org.apache.kafka.connect.data.Decimal").version(1);
                match (decimal.parameter("scale", scale), ty) {
                    (decimal, Type::Decimal(Some((precision, _)))) => {
                        decimal.parameter("connect.decimal.precision", precision)
                    }
                    (decimal, _) => decimal,
                }
            }
            (Encoding::VariableScale, _) => structure([field("scale", "int32"), field("value", "bytes")])
                .debezium("data.VariableScaleDecimal")
                .doc("Variable scaled decimal"),
            (Encoding::Bits | Encoding::PaddedBits, Type::Bits { length, .. }) => {
                plain("bytes").debezium("data.Bits").parameter("length", length.unwrap_or(i32::MAX as u32))
            }
            (Encoding::Days, _) => plain("int32").debezium("time.Date"),
            (Encoding::Time { unit: 1 }, _) => plain("int64").debezium("time.MicroTime"),
            (Encoding::Time { .. }, _) => plain("int32").debezium("time.Time"),
            (Encoding::Timestamp { unit: 1 }, _) => plain("int64").debezium("time.MicroTimestamp"),
            (Encoding::Timestamp { .. }, _) => plain("int64").debezium("time.Timestamp"),
            (Encoding::IsoTimestamp { .. }, _) => text("time.ZonedTimestamp"),
            (Encoding::UtcTime, _) => text("time.ZonedTime"),
            (Encoding::Duration, _) => plain("int64").debezium("time.MicroDuration"),
            (Encoding::Hstore, _) | (_, Type::Json) => text("data.Json"),
            (Encoding::Point | Encoding::Shape { point: true }, _) => {
                let fields =
                    [field("x", "double"), field("y", "double")].into_iter().chain(shape().map(Self::optional));
                structure(fields).debezium("data.geometry.Point").doc("Geometry (POINT)")
            }
            (Encoding::Shape { .. }, _) => {
                let (keys, values) = (Some(plain("string").into()), Some(plain("string").into()));
                let extensions = Self { keys, values, ..field("extensions", "map").optional() };
                structure(shape().into_iter().chain([extensions]))
                    .debezium("data.geometry.Geometry")
                    .version(2)
                    .doc("Geometry")
            }
            (Encoding::Geometry, Type::Other(name)) => {
                let kind = if name == "geography" { "Geography" } else { "Geometry" };
                structure(shape()).debezium(&format!("data.geometry.{kind}")).doc(kind)
            }
            (Encoding::Vector { element }, _) => array(Self::of(ty, element))
                .debezium(if **element == Encoding::Float32 { "data.FloatVector" } else { "data.DoubleVector" }),
            (Encoding::SparseVector, _) => {
                let (keys, values) = (Some(plain("int16").into()), Some(plain("double").into()));
                let fields = [field("dimensions", "int16"), Self { keys, values, ..field("vector", "map") }];
                structure(fields).debezium("data.SparseDoubleVector").doc("Sparse double vector")
            }
            (Encoding::Array { element, .. }, Type::Array { element: ty, .. }) => {
                array(Self::of(ty, element).optional())
            }
            (_, Type::Uuid) => text("data.Uuid"),
            (_, Type::Enum { labels }) => text("data.Enum").parameter("allowed", labels.join(",")),
            (_, Type::Other(name)) if name == "xml" => text("data.Xml"),
            (_, Type::Other(name)) if name == "ltree" => text("data.Ltree"),
            (_, Type::Other(name)) if name == "tsvector" => text("data.Tsvector"),
            _ => plain("string"),
        }
    }
}

/// A column's default as Debezium shows it, where a function call counts as the type's zero. No row ever takes this
/// value, but a key's schema is among the bytes that decide its partition.
fn default(column: &Column, encoding: &Encoding) -> Option<String> {
    let expression = column.default.as_deref()?;
    // Of a default in MySQL's parentheses, Debezium shows nothing.
    if column.native.as_ref().is_some_and(|native| native.default.as_ref().is_some_and(|sql| sql.starts_with('('))) {
        return None;
    }
    let quoted = expression.strip_prefix('\'');
    let literal = quoted.and_then(|quoted| quoted.strip_suffix('\'').or_else(|| Some(quoted.rsplit_once("'::")?.0)));
    let text = match (literal, &column.ty) {
        (_, Type::Array { .. } | Type::Bytes | Type::Other(_) | Type::Decimal(None)) => return None,
        (Some(literal), _) => &literal.replace("''", "'"),
        (None, Type::Bool) => {
            if expression == "true" {
                "t"
            } else {
                "f"
            }
        }
        (None, _) if expression.parse::<f64>().is_ok() => expression,
        (None, Type::Text) => "",
        (None, Type::Json) => "{}",
        (None, Type::Uuid) => "00000000-0000-0000-0000-000000000000",
        (None, Type::Date) => "1970-01-01",
        (None, Type::Time { .. } | Type::Interval) => "00:00:00",
        (None, Type::TimeTz) => "00:00:00+00",
        (None, Type::Timestamp { .. } | Type::TimestampTz { .. }) => "1970-01-01 00:00:00",
        (None, Type::Enum { .. }) => return None,
        (None, _) => "0",
    };
    let mut written = Ok(());
    let json = build(|json| written = encoding.write(text, true, json, &mut Vec::new()));
    written.is_ok().then_some(json)
}
