//! The JSON Schema of descriptors, made from the registered configs so that it cannot fall behind them.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform as _};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Outline, Registry, Types};

/// Lets a serde type be a `config` without implementing `schemars::JsonSchema`.
///
/// Its keys are checked like any other's when a descriptor loads. Only editors do not learn of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Schemaless<C>(pub C);

impl<C> JsonSchema for Schemaless<C> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Schemaless".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({})
    }
}

/// Draft 7 is the one that every editor knows.
pub(super) fn generator() -> SchemaGenerator {
    SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator()
}

impl Registry {
    /// A JSON Schema of the descriptors that it can load, for completion and checks in an editor.
    pub fn schema(&self) -> Value {
        let mut generator = generator();
        let mut root = as_loaded(Outline::json_schema(&mut generator));
        let properties = &mut root["properties"];
        properties["extract"]["items"] = json!([entry(&self.sources, &mut generator)]);
        properties["extract"]["additionalItems"] = entry(&self.steps, &mut generator);
        properties["consume"]["items"] = entry(&self.targets, &mut generator);
        properties["dead_letters"]["properties"]["store"] = entry(&self.stores, &mut generator);
        if let Some(staging) = &self.staging {
            let description = properties["staging"]["description"].take();
            properties["staging"] = as_loaded((staging.schema)(&mut generator));
            properties["staging"]["description"] = description;
        }
        let definitions = generator.take_definitions(false).into_iter();
        let definitions = definitions.filter_map(|(name, schema)| Some((name, as_loaded(schema.try_into().ok()?))));
        root["definitions"] = Value::Object(definitions.collect());
        root["$schema"] = json!(generator.settings().meta_schema);
        root["title"] = json!("mightyETL descriptor");
        root["description"] = json!("One source, any number of steps, and targets that each get every change.");
        root
    }
}

/// An entry of `extract` or `consume`, whose `type` picks the schema of its `config`.
fn entry<T: ?Sized>(types: &Types<T>, generator: &mut SchemaGenerator) -> Value {
    let mut names = vec![variable()];
    let mut configs = vec![json!({ "required": ["type"] })];
    for (name, kind) in types {
        let config = as_loaded((kind.schema)(generator));
        names.push(json!({ "const": name, "description": config["description"].as_str().unwrap_or_default() }));
        let required = if config.get("required").is_some() { json!(["config"]) } else { json!([]) };
        configs.push(json!({
            "if": { "properties": { "type": { "const": name } }, "required": ["type"] },
            "then": { "properties": { "config": config }, "required": required },
        }));
    }
    json!({
        "type": "object",
        "properties": { "type": { "anyOf": names }, "config": { "description": "The options of this type." } },
        "additionalProperties": false,
        "allOf": configs,
    })
}

fn variable() -> Value {
    json!({ "type": "string", "pattern": "\\$\\{" })
}

/// Makes a type's schema agree with how a descriptor is read.
fn as_loaded(mut schema: Schema) -> Value {
    RecursiveTransform(|schema: &mut Schema| schema.as_object_mut().into_iter().for_each(adjust))
        .transform(&mut schema);
    schema.into()
}

fn adjust(schema: &mut Map<String, Value>) {
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = without_rust(description);
    }
    // These are how Rust holds a value, not how it is written.
    schema.retain(|key, value| key != "format" && (key != "default" || !(value.is_null() || value.is_object())));
    if schema.get("type") == Some(&json!("object")) && !schema.contains_key("patternProperties") {
        let is_composed = ["oneOf", "anyOf", "allOf"].iter().any(|key| schema.contains_key(*key));
        if schema.contains_key("properties") && !is_composed {
            schema.entry("additionalProperties").or_insert(json!(false));
        }
    }
    for (key, value) in schema {
        match (key.as_str(), value) {
            ("properties" | "patternProperties", Value::Object(fields)) => fields.values_mut().for_each(loosen),
            ("items", Value::Array(items)) => items.iter_mut().for_each(loosen),
            ("items" | "additionalProperties", value) => loosen(value),
            _ => {}
        }
    }
}

/// Lets a variable stand for a number, a flag or a choice, and lets `007` or `true` stand for text.
fn loosen(value: &mut Value) {
    if refuses_variable(value) {
        let mut strict = std::mem::replace(value, json!({}));
        for key in ["description", "default"] {
            if let Some(note) = strict.as_object_mut().and_then(|strict| strict.remove(key)) {
                value[key] = note;
            }
        }
        value["anyOf"] = json!([strict, variable()]);
    } else if types(value).any(|ty| ty == "string") {
        value["type"] = types(value).chain(["number", "boolean"]).collect();
    }
}

fn refuses_variable(schema: &Value) -> bool {
    let mut alternatives = ["oneOf", "anyOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    ["enum", "const", "pattern"].iter().any(|key| schema.get(key).is_some())
        || types(schema).any(|ty| matches!(ty, "integer" | "number" | "boolean"))
        || alternatives.any(refuses_variable)
}

fn types(schema: &Value) -> impl Iterator<Item = &str> {
    let listed = schema["type"].as_array().into_iter().flatten();
    listed.chain([&schema["type"]]).filter_map(Value::as_str)
}

/// A doc comment without its examples and its links to Rust items.
fn without_rust(comment: &str) -> String {
    let (mut plain, mut rest) = (String::new(), comment.split("```").next().unwrap_or_default().trim());
    while let Some((before, after)) = rest.split_once('[') {
        plain += before;
        let link = after.split_once(']').and_then(|(label, after)| match after.strip_prefix('(') {
            Some(target) => Some((label, target.split_once(')')?.1)),
            None => (label.starts_with('`') && label.ends_with('`')).then_some((label, after)),
        });
        let (label, after) = link.unwrap_or(("[", after));
        plain += label;
        rest = after;
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_loses_links_and_examples_but_no_list() {
        let comment = "A [`Mode`], or [the rest](Self::rest), as in `[a, b]`.\n\n```\nlet a = 1;\n```";
        assert_eq!(without_rust(comment), "A `Mode`, or the rest, as in `[a, b]`.");
    }
}
