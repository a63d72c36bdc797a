//! How an Avro schema is shown in Kafka Connect's JSON: that schema, and the steps that read a value.
//!
//! Rows are flat, so what nests below a column becomes a JSON document in that column.

use mightyetl_core::{Error, Result};
use serde_json::{Value, json};

use super::read::{Step, Unit};
use super::schema::{Kind, Node, Schema};
use crate::format::json::quote;

/// Named types can make a short schema stand for an enormous one.
const MOST_FIELDS: usize = 100_000;
/// Debezium's own structures go no deeper. Below that, a recursive one is a document.
const DEEPEST_STRUCTURE: usize = 8;
/// Postgres declares no decimal wider.
const MOST_PRECISION: u64 = 1000;

pub(super) struct View {
    /// All that goes in front of a payload.
    pub(super) opening: String,
    /// First a step for each node, which shows it as part of a document.
    pub(super) steps: Vec<Step>,
    pub(super) root: usize,
    /// Confluent's serializers write these without their length.
    pub(super) is_bare_bytes: bool,
}

/// Where a type stands.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    /// In an envelope, or in another structure of Debezium's.
    Event,
    Column,
}

impl View {
    pub(super) fn new(schema: &Schema) -> Result<Self> {
        let steps = schema.nodes.iter().map(in_document).collect();
        let mut builder = Builder { nodes: &schema.nodes, steps, fields: 0 };
        let (step, connect) = builder.show(schema.root, Place::Root, 0)?;
        let root = &schema.nodes[schema.root];
        let is_bare_bytes = root.kind == Kind::Bytes && root.logical.is_empty();
        let root = builder.add(step);
        Ok(Self { opening: format!("{{\"schema\":{connect},\"payload\":"), steps: builder.steps, root, is_bare_bytes })
    }
}

struct Builder<'a> {
    nodes: &'a [Node],
    steps: Vec<Step>,
    fields: usize,
}

impl Builder<'_> {
    fn add(&mut self, step: Step) -> usize {
        self.steps.push(step);
        self.steps.len() - 1
    }

    /// The step and the Kafka Connect schema for a node.
    fn show(&mut self, index: usize, place: Place, depth: usize) -> Result<(Step, Value)> {
        let nodes = self.nodes;
        let node = &nodes[index];
        self.fields += match &node.kind {
            Kind::Enum(symbols) => 1 + symbols.len() / 16,
            Kind::Union(branches) => 1 + branches.len() / 4,
            _ => 1,
        };
        if self.fields > MOST_FIELDS {
            return Err(Error::record(format!("it has more than {MOST_FIELDS} fields")));
        }
        let document = || (Step::Document(index), debezium("string", "data.Json"));
        let (step, mut connect) = match &node.kind {
            Kind::Union(branches) => return self.union(branches, place, depth),
            Kind::Record(_) | Kind::Array(_) | Kind::Map(_) if depth == DEEPEST_STRUCTURE => return Ok(document()),
            Kind::Record(fields) if place != Place::Column || is_debeziums(node) => {
                let has = |name| fields.iter().any(|(field, _)| field == name);
                let is_envelope = place == Place::Root && ["before", "after", "op"].into_iter().all(has);
                let inside = if is_envelope || is_debeziums(node) { Place::Event } else { Place::Column };
                let (mut steps, mut schemas) = (Vec::new(), Vec::new());
                for (name, field) in fields {
                    let (step, mut connect) = self.show(*field, inside, depth + 1)?;
                    connect["field"] = json!(name);
                    steps.push((name.as_str(), self.add(step)));
                    schemas.push(connect);
                }
                (object(steps), json!({ "type": "struct", "fields": schemas, "name": node.name }))
            }
            &Kind::Map(values) if place == Place::Event => {
                let (step, values) = self.show(values, place, depth + 1)?;
                (Step::Map(self.add(step)), json!({ "type": "map", "keys": plain("string"), "values": values }))
            }
            &Kind::Array(items) => match (&nodes[items].kind, nodes[items].name.as_str()) {
                (Kind::Record(pair), "io.confluent.connect.avro.MapEntry")
                    if place == Place::Event && pair.len() == 2 =>
                {
                    let (key, keys) = self.show(pair[0].1, place, depth + 1)?;
                    let (value, values) = self.show(pair[1].1, place, depth + 1)?;
                    let pair = Step::Fields(vec![("[".into(), self.add(key)), (",".into(), self.add(value))], "]");
                    (Step::Array(self.add(pair)), json!({ "type": "map", "keys": keys, "values": values }))
                }
                _ if place != Place::Event && self.nests(items) => return Ok(document()),
                _ => {
                    let (step, items) = self.show(items, Place::Column, depth + 1)?;
                    (Step::Array(self.add(step)), json!({ "type": "array", "items": items }))
                }
            },
            Kind::Record(_) | Kind::Map(_) => return Ok(document()),
            _ if is_connects(node) => bare(node),
            _ => return Ok(scalar(node)),
        };
        if let Some(name) = &node.connect_name {
            connect["name"] = json!(name);
        }
        if node.connect_parameters.is_object() {
            connect["parameters"] = node.connect_parameters.clone();
        }
        connect["optional"] = json!(false);
        Ok((step, connect))
    }

    /// A union with null is an optional value. One of several other types is a document.
    fn union(&mut self, branches: &[usize], place: Place, depth: usize) -> Result<(Step, Value)> {
        let nodes = self.nodes;
        let is_null = |branch: usize| nodes[branch].kind == Kind::Null;
        let others = branches.iter().filter(|&&branch| !is_null(branch)).count();
        let (mut steps, mut connect) = (Vec::new(), debezium("string", "data.Json"));
        for &branch in branches {
            let step = match (is_null(branch), others) {
                (true, _) => Step::Null,
                (false, 1) => {
                    let step;
                    (step, connect) = self.show(branch, place, depth)?;
                    step
                }
                (false, _) => Step::Document(branch),
            };
            steps.push(self.add(step));
        }
        connect["optional"] = json!(others < branches.len());
        Ok((Step::Union(steps), connect))
    }

    /// Whether an array of these has no array type in a table.
    fn nests(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        match &node.kind {
            Kind::Union(branches) => {
                let mut others = branches.iter().filter(|&&branch| self.nodes[branch].kind != Kind::Null);
                others.next().is_none_or(|&only| others.next().is_some() || self.nests(only))
            }
            Kind::Record(_) => !is_debeziums(node),
            Kind::Array(_) | Kind::Map(_) => true,
            _ => false,
        }
    }
}

fn is_debeziums(node: &Node) -> bool {
    node.name.starts_with("io.debezium.")
}

/// Whether Kafka Connect's name for it says what it means. Any other name leaves that to its `logicalType`.
fn is_connects(node: &Node) -> bool {
    match node.connect_name.as_deref() {
        Some("org.apache.kafka.connect.data.Decimal") => node.connect_parameters["scale"].is_string(),
        Some(name) => name.starts_with("io.debezium.") || name.starts_with("org.apache.kafka."),
        None => false,
    }
}

fn plain(r#type: &str) -> Value {
    json!({ "type": r#type, "optional": false })
}

fn debezium(r#type: &str, name: &str) -> Value {
    json!({ "type": r#type, "optional": false, "name": format!("io.debezium.{name}") })
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, usize)>) -> Step {
    let named = |(at, (name, step))| (format!("{}{}:", if at == 0 { '{' } else { ',' }, quote(name)), step);
    let fields: Vec<_> = fields.into_iter().enumerate().map(named).collect();
    let closing = if fields.is_empty() { "{}" } else { "}" };
    Step::Fields(fields, closing)
}

/// A type without parts, whatever its logical type.
fn bare(node: &Node) -> (Step, Value) {
    match &node.kind {
        Kind::Boolean => (Step::Boolean, plain("boolean")),
        Kind::Int => match node.connect_type.as_deref() {
            Some(narrow @ ("int8" | "int16")) => (Step::Int, plain(narrow)),
            _ => (Step::Int, plain("int32")),
        },
        Kind::Long => (Step::Long, plain("int64")),
        Kind::Float => (Step::Float, plain("float")),
        Kind::Double => (Step::Double, plain("double")),
        Kind::Bytes => (Step::Bytes(None), plain("bytes")),
        &Kind::Fixed(size) => (Step::Bytes(Some(size)), plain("bytes")),
        Kind::String => (Step::String, plain("string")),
        Kind::Enum(symbols) => {
            let mut connect = debezium("string", "data.Enum");
            connect["parameters"] = json!({ "allowed": symbols.join(",") });
            (Step::Enum(symbols.iter().map(|symbol| quote(symbol)).collect()), connect)
        }
        _ => (Step::Null, json!({ "type": "string", "optional": true })),
    }
}

/// A logical type as text, which is how a document has it. Avro ignores one that does not suit its type.
fn as_text(node: &Node) -> Option<Step> {
    let size = if let Kind::Fixed(size) = node.kind { Some(size) } else { None };
    let (local, logical) = node.logical.strip_prefix("local-").map_or((false, &*node.logical), |rest| (true, rest));
    let timestamp = |unit| Step::Timestamp { unit, zone: if local { "" } else { "Z" } };
    Some(match (logical, &node.kind) {
        ("timestamp-millis", Kind::Long) => timestamp(Unit::Millis),
        ("timestamp-micros", Kind::Long) => timestamp(Unit::Micros),
        ("timestamp-nanos", Kind::Long) => timestamp(Unit::Nanos),
        _ if local => return None,
        ("decimal", Kind::Bytes | Kind::Fixed(_)) => {
            Step::Decimal { size, scale: node.scale.unwrap_or(0).try_into().ok()? }
        }
        ("big-decimal", Kind::Bytes) => Step::BigDecimal { as_number: true },
        ("uuid", Kind::String) => Step::String,
        ("uuid", Kind::Fixed(16)) => Step::Uuid,
        ("duration", Kind::Fixed(12)) => Step::Duration,
        ("date", Kind::Int) => Step::Date,
        ("time-millis", Kind::Int) => Step::Time(Unit::Millis),
        ("time-micros", Kind::Long) => Step::Time(Unit::Micros),
        _ => return None,
    })
}

fn in_document(node: &Node) -> Step {
    match &node.kind {
        &Kind::Array(items) => Step::Array(items),
        &Kind::Map(values) => Step::Map(values),
        Kind::Union(branches) => Step::Union(branches.clone()),
        Kind::Record(fields) => object(fields.iter().map(|(name, field)| (name.as_str(), *field))),
        _ => as_text(node).unwrap_or_else(|| bare(node).0),
    }
}

/// A column's type, with Debezium's name for its logical type.
fn scalar(node: &Node) -> (Step, Value) {
    let Some(text) = as_text(node) else { return bare(node) };
    match text {
        Step::Decimal { size, scale } => {
            let mut connect = plain("bytes");
            connect["name"] = json!("org.apache.kafka.connect.data.Decimal");
            connect["parameters"] = json!({ "scale": scale.to_string() });
            if let Some(precision) = node.precision.filter(|precision| (1..=MOST_PRECISION).contains(precision)) {
                connect["parameters"]["connect.decimal.precision"] = json!(precision.to_string());
            }
            (Step::Bytes(size), connect)
        }
        Step::BigDecimal { .. } => {
            let mut connect = debezium("struct", "data.VariableScaleDecimal");
            let field = |name, r#type| json!({ "type": r#type, "optional": false, "field": name });
            connect["fields"] = json!([field("scale", "int32"), field("value", "bytes")]);
            (Step::BigDecimal { as_number: false }, connect)
        }
        Step::Date => (Step::Int, debezium("int32", "time.Date")),
        Step::Time(Unit::Millis) => (Step::Int, debezium("int32", "time.Time")),
        Step::Time(_) => (Step::Long, debezium("int64", "time.MicroTime")),
        // No timestamp column holds nanoseconds.
        Step::Timestamp { unit: Unit::Nanos, .. } => (text, plain("string")),
        Step::Timestamp { unit: Unit::Millis, zone: "" } => (Step::Long, debezium("int64", "time.Timestamp")),
        Step::Timestamp { zone: "", .. } => (Step::Long, debezium("int64", "time.MicroTimestamp")),
        Step::Timestamp { .. } => (text, debezium("string", "time.ZonedTimestamp")),
        Step::Duration => (text, debezium("string", "time.Interval")),
        _ => (text, debezium("string", "data.Uuid")),
    }
}
