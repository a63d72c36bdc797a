//! Which of Delta's table features a table may have, and which a new one needs.

use mightyetl_core::{Error, Result};
use serde_json::{Value, json};

const NO_ZONE: &str = "timestampNtz";

/// The features that a writer version below 7 stands for, with the first version that has each.
const IMPLIED: [(u64, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, "columnMapping"),
    (6, "identityColumns"),
];

/// These, like the implied ones, ask nothing of a writer as long as they are not in use.
const HARMLESS: [&str; 5] = [NO_ZONE, "deletionVectors", "domainMetadata", "vacuumProtocolCheck", "variantType"];

pub(super) fn refusal(what: &str, remedy: &str) -> Error {
    Error::fatal(format!("the Delta table has {what}, which this target cannot honour")).with_remedy(remedy)
}

/// Refuses a table that a commit of ours could damage.
pub(super) fn check(protocol: &Value, metadata: &Value, fields: &[Value]) -> Result<()> {
    let refuse = |what: &str| Err(refusal(what, "remove that, or let the pipeline make a table in another `path`"));
    if protocol["minWriterVersion"].as_u64() > Some(7) {
        return refuse("a later protocol version");
    }
    let is_known = |feature: &&str| HARMLESS.contains(feature) || IMPLIED.iter().any(|(_, name)| name == feature);
    if let Some(feature) = listed(&protocol["writerFeatures"]).find(|feature| !is_known(feature)) {
        return refuse(&format!("the feature {feature}"));
    }
    if listed(&metadata["partitionColumns"]).next().is_some() {
        return refuse("partitions");
    }
    for (name, value) in metadata["configuration"].as_object().into_iter().flatten() {
        if name.starts_with("delta.constraints.") || name == "delta.columnMapping.mode" && value != "none" {
            return refuse(&format!("the property {name}"));
        }
    }
    for field in fields {
        let mut notes = field["metadata"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        let rules = ["delta.invariants", "delta.generationExpression", "delta.identity."];
        let required = field["nullable"] == false || field["type"]["containsNull"] == false;
        if let Some(rule) =
            notes.find(|name| rules.iter().any(|it| name.starts_with(it))).or(required.then_some("NOT NULL"))
        {
            return refuse(&format!("{rule} on the column {}", field["name"]));
        }
    }
    Ok(())
}

/// The lowest protocol that has all of `current`, which is null for a new table, and allows these columns.
pub(super) fn needed(current: &Value, fields: &[Value]) -> Value {
    let lacks_zone = |field: &Value| [&field["type"], &field["type"]["elementType"]].contains(&&json!("timestamp_ntz"));
    if !fields.iter().any(lacks_zone) || listed(&current["writerFeatures"]).any(|it| it == NO_ZONE) {
        return if current.is_null() {
            json!({ "minReaderVersion": 1, "minWriterVersion": 2 })
        } else {
            current.clone()
        };
    }
    let version = current["minWriterVersion"].as_u64().filter(|&version| version < 7).unwrap_or(0);
    let implied = IMPLIED.iter().filter(|(since, _)| *since <= version).map(|(_, name)| *name);
    let writer: Vec<_> = listed(&current["writerFeatures"]).chain(implied).chain([NO_ZONE]).collect();
    let is_for_readers = |name: &&&str| {
        [NO_ZONE, "columnMapping"].contains(name) || listed(&current["readerFeatures"]).any(|it| it == **name)
    };
    let reader: Vec<_> = writer.iter().filter(is_for_readers).collect();
    json!({ "minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": reader, "writerFeatures": writer })
}

fn listed(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
