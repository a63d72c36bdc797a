//! The Avro schema for a Kafka Connect schema, with the properties that Confluent's converter adds.

use std::collections::{HashMap, HashSet};

use mightyetl_core::{Error, Result};

use crate::avro::COLUMN_NAME;
use crate::format::json::quote;
use crate::format::schema::{Schema, structure};

const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
const MAP_ENTRY: &str = "io.confluent.connect.avro.MapEntry";

pub(super) fn of(schema: &Schema) -> Result<String> {
    define(schema, "", &mut HashSet::new())
}

/// Its default, if Avro writes that as JSON does.
pub(super) fn default(schema: &Schema) -> Option<&str> {
    let json = schema.default.as_ref()?.get();
    (json.starts_with('"') == (schema.r#type == "string")).then_some(json)
}

/// `defined` has the names of the records so far: Avro defines each once, and then refers to it.
fn define(schema: &Schema, namespace: &str, defined: &mut HashSet<String>) -> Result<String> {
    let required = required(schema, namespace, defined)?;
    // A default has the type of the first branch.
    Ok(match (schema.optional, default(schema)) {
        (false, _) => required,
        (true, None) => format!("[\"null\",{required}]"),
        (true, Some(_)) => format!("[{required},\"null\"]"),
    })
}

fn required(schema: &Schema, namespace: &str, defined: &mut HashSet<String>) -> Result<String> {
    let name = schema.name.as_ref().map(|name| name.split('.').map(legal).collect::<Vec<_>>().join("."));
    let mut properties = Vec::new();
    let r#type = match (schema.r#type, &schema.keys, schema.items.as_ref().or(schema.values.as_ref())) {
        ("int8" | "int16" | "int32", ..) => "int",
        ("int64", ..) => "long",
        ("struct", ..) => {
            let full = name.as_deref().expect("every structure in an event has a name");
            let (own, short) = full.rsplit_once('.').unwrap_or(("", full));
            if !defined.insert(full.into()) {
                return Ok(quote(if own == namespace { short } else { full }));
            }
            properties.push(("name", quote(short)));
            properties.extend((own != namespace).then(|| ("namespace", quote(own))));
            properties.push(("fields", fields(schema, own, defined)?));
            "record"
        }
        (_, Some(keys), Some(values)) if keys.r#type != "string" => {
            let entry = structure([keys.clone().field("key"), values.clone().field("value")]).named(MAP_ENTRY);
            properties.push(("items", define(&entry, namespace, defined)?));
            "array"
        }
        (container, keys, Some(inner)) => {
            properties.push((if keys.is_some() { "values" } else { "items" }, define(inner, namespace, defined)?));
            container
        }
        (primitive, ..) => primitive,
    };
    let parameter = |wanted| schema.parameters.iter().find(|(name, _)| *name == wanted)?.1.parse::<i32>().ok();
    let (scale, precision) = (parameter("scale").unwrap_or(0), parameter("connect.decimal.precision").unwrap_or(64));
    // Avro's own decimal has no other scales. Such a column is bytes, with its scale in `connect.parameters`.
    let is_decimal = name.as_deref() == Some(DECIMAL) && (0..=precision).contains(&scale);
    let parameters = schema.parameters.iter().map(|(name, value)| (*name, quote(value)));
    let noted = [
        ("scale", is_decimal.then(|| scale.to_string())),
        ("precision", is_decimal.then(|| precision.to_string())),
        ("connect.doc", schema.doc.map(quote)),
        ("connect.version", schema.version.map(|version| version.to_string())),
        ("connect.parameters", (!schema.parameters.is_empty()).then(|| object(parameters))),
        ("connect.default", default(schema).map(String::from)),
        ("connect.name", name.as_deref().filter(|&name| name != MAP_ENTRY).map(quote)),
        ("connect.type", matches!(schema.r#type, "int8" | "int16").then(|| quote(schema.r#type))),
        ("logicalType", is_decimal.then(|| quote("decimal"))),
    ];
    properties.extend(noted.into_iter().filter_map(|(key, value)| Some((key, value?))));
    Ok(match properties.is_empty() {
        true => quote(r#type),
        false => object([("type", quote(r#type))].into_iter().chain(properties)),
    })
}

fn fields(record: &Schema, namespace: &str, defined: &mut HashSet<String>) -> Result<String> {
    let (mut fields, mut taken) = (Vec::new(), HashMap::new());
    for field in record.fields.iter().flatten() {
        let column = field.field.as_deref().unwrap_or_default();
        let name = legal(column);
        if let Some(other) = taken.insert(name.clone(), column) {
            return Err(Error::fatal(format!("the columns {other:?} and {column:?} would both be {name} in Avro"))
                .with_remedy("give one of them a name of ASCII letters, digits and `_`, with a `rename` step"));
        }
        let mut properties = vec![("name", quote(&name)), ("type", define(field, namespace, defined)?)];
        properties.extend(default(field).or(field.optional.then_some("null")).map(|json| ("default", json.into())));
        properties.extend((name != column).then(|| (COLUMN_NAME, quote(column))));
        fields.push(object(properties));
    }
    Ok(format!("[{}]", fields.join(",")))
}

fn object<'a>(properties: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let properties: Vec<_> = properties.into_iter().map(|(key, json)| format!("{}:{json}", quote(key))).collect();
    format!("{{{}}}", properties.join(","))
}

/// As Debezium's adjustment mode `avro` has it: `_` for each other UTF-16 unit, and in front of a leading digit.
fn legal(name: &str) -> String {
    let lead = name.chars().next().is_none_or(|first| first.is_ascii_digit()).then_some('_');
    let units = name.encode_utf16().map(|unit| char::from_u32(unit.into()).filter(char::is_ascii_alphanumeric));
    lead.into_iter().chain(units.map(|unit| unit.unwrap_or('_'))).collect()
}
