//! Avro schemas, as a list of types that refer to each other by index, since a record may contain itself.

use std::collections::HashMap;

use mightyetl_core::{Error, Result};
use serde_json::Value;

use super::COLUMN_NAME;

pub(super) struct Schema {
    pub(super) nodes: Vec<Node>,
    pub(super) root: usize,
}

pub(super) struct Node {
    pub(super) kind: Kind,
    /// The full name of a record, an enum or a fixed.
    pub(super) name: String,
    /// Its `logicalType`, or empty.
    pub(super) logical: String,
    pub(super) precision: Option<u64>,
    pub(super) scale: Option<i64>,
    /// What Kafka Connect's converter noted of the schema that it converted.
    pub(super) connect_name: Option<String>,
    pub(super) connect_type: Option<String>,
    pub(super) connect_parameters: Value,
}

#[derive(PartialEq)]
pub(super) enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum(Vec<String>),
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    Record(Vec<(String, usize)>),
}

impl Schema {
    /// A schema that refers to no other.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser::default();
        let root = parser.add(text)?;
        Ok(parser.finish(root))
    }

    /// Whether the two differ in no more than defaults, comments and lists of labels.
    pub(super) fn means_the_same(&self, other: &Self) -> bool {
        fn meaning(node: &Node) -> impl PartialEq + '_ {
            let Node { kind, name, logical, precision, scale, connect_name, connect_type, connect_parameters } = node;
            let sizes = [&connect_parameters["scale"], &connect_parameters["length"]];
            (kind, name, logical, precision, scale, connect_name, connect_type, sizes)
        }
        self.nodes.iter().map(meaning).eq(other.nodes.iter().map(meaning))
    }
}

/// Reads schemas, each of which may use the names of those before it.
#[derive(Default)]
pub(super) struct Parser {
    nodes: Vec<Node>,
    named: HashMap<String, usize>,
}

impl Parser {
    /// The JSON parser's own limit on nesting bounds the recursion here.
    pub(super) fn add(&mut self, text: &str) -> Result<usize> {
        self.node(&serde_json::from_str(text).map_err(invalid)?, "")
    }

    pub(super) fn finish(self, root: usize) -> Schema {
        Schema { nodes: self.nodes, root }
    }

    fn node(&mut self, json: &Value, namespace: &str) -> Result<usize> {
        let word = match (json, &json["type"]) {
            (Value::String(word), _) | (_, Value::String(word)) => word,
            (Value::Array(branches), _) => {
                let branches = branches.iter().map(|branch| self.node(branch, namespace)).collect::<Result<_>>()?;
                return Ok(self.push(Kind::Union(branches), json));
            }
            (_, inner @ (Value::Array(_) | Value::Object(_))) => return self.node(inner, namespace),
            _ => return Err(invalid("a type is missing")),
        };
        let kind = match word.as_str() {
            "null" => Kind::Null,
            "boolean" => Kind::Boolean,
            "int" => Kind::Int,
            "long" => Kind::Long,
            "float" => Kind::Float,
            "double" => Kind::Double,
            "bytes" => Kind::Bytes,
            "string" => Kind::String,
            "array" if json.is_object() => Kind::Array(self.node(&json["items"], namespace)?),
            "map" if json.is_object() => Kind::Map(self.node(&json["values"], namespace)?),
            "record" | "error" | "enum" | "fixed" if json.is_object() => return self.define(word, json, namespace),
            name => {
                let found = self.named.get(&full_name(name, namespace)).or_else(|| self.named.get(name));
                return found.copied().ok_or_else(|| invalid(format!("the type {name} is not defined")));
            }
        };
        Ok(self.push(kind, json))
    }

    fn define(&mut self, word: &str, json: &Value, namespace: &str) -> Result<usize> {
        let text = |json: &Value| json.as_str().map(String::from).ok_or_else(|| invalid("a name is missing"));
        let name = full_name(&text(&json["name"])?, json["namespace"].as_str().unwrap_or(namespace));
        let lacks = |key: &str| invalid(format!("{name} has no {key}"));
        let list = |key| json[key].as_array().ok_or_else(|| lacks(key));
        let index = self.push(Kind::Null, json);
        self.named.insert(name.clone(), index);
        self.nodes[index].kind = match word {
            "fixed" => Kind::Fixed(json["size"].as_u64().ok_or_else(|| lacks("size"))? as usize),
            "enum" => Kind::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?),
            _ => {
                let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
                let fields = list("fields")?.iter().map(|field| {
                    let name = text(field.get(COLUMN_NAME).unwrap_or(&field["name"]))?;
                    Ok((name, self.node(&field["type"], namespace)?))
                });
                Kind::Record(fields.collect::<Result<_>>()?)
            }
        };
        self.nodes[index].name = name;
        Ok(index)
    }

    fn push(&mut self, kind: Kind, json: &Value) -> usize {
        let text = |key: &str| json[key].as_str().map(String::from);
        self.nodes.push(Node {
            kind,
            name: String::new(),
            logical: text("logicalType").unwrap_or_default(),
            precision: json["precision"].as_u64(),
            scale: json["scale"].as_i64(),
            connect_name: text("connect.name"),
            connect_type: text("connect.type"),
            connect_parameters: json["connect.parameters"].clone(),
        });
        self.nodes.len() - 1
    }
}

fn full_name(name: &str, namespace: &str) -> String {
    match namespace.is_empty() || name.contains('.') {
        true => name.trim_start_matches('.').into(),
        false => format!("{namespace}.{name}"),
    }
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::record(format!("it is not a valid Avro schema: {why}"))
}
