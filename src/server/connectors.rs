//! `/api/etl/connectors`: the targets that the registry has.

use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::Config;
use crate::{Registry, Result};

/// What the registry cannot say of a type.
struct About {
    name: &'static str,
    display_name: &'static str,
    docs: &'static str,
    uses_network: bool,
}

const BUILT_IN: [About; 3] = [
    About { name: "kafka", display_name: "Apache Kafka", docs: "docs/kafka.md", uses_network: true },
    About { name: "postgres", display_name: "PostgreSQL", docs: "docs/replica.md", uses_network: true },
    About { name: "stdout", display_name: "Standard output", docs: "docs/descriptor.md", uses_network: false },
];

/// The connectors that an env file of the Java service may switch on, by their types here.
const OF_JAVA: [&str; 3] = ["databricks", "snowflake", "qlik"];

/// They belong behind the guard. Only a connector's switch is read, so no other setting can show.
pub(super) fn routes(config: &Config, registry: &Registry) -> Result<Router> {
    for name in OF_JAVA {
        if is_enabled(config, name)? && registry.targets().all(|(registered, _)| registered != name) {
            tracing::warn!("the connector {} is switched on, but this build does not have it", id(name));
        }
    }
    let catalog = catalog(config, registry)?;
    Ok(Router::new().route("/api/etl/connectors", get(async move || Json(catalog))))
}

fn catalog(config: &Config, registry: &Registry) -> Result<Value> {
    let rows = registry.targets().map(|(name, schema)| Ok(row(name, &schema, is_enabled(config, name)?)));
    Ok(json!({
        "product": "mightyETL",
        "primaryLoadPath": "postgresql",
        "connectors": rows.collect::<Result<Vec<_>>>()?,
        "docs": "docs/service-capture.md",
    }))
}

fn row(name: &str, schema: &Value, enabled: bool) -> Value {
    let about = BUILT_IN.iter().find(|about| about.name == name);
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    let keys = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
    let optional: Vec<_> = keys.filter(|&key| required.iter().all(|required| required != key)).collect();
    json!({
        "id": id(name),
        "displayName": about.map_or(name, |about| about.display_name),
        "status": "SUPPORTED",
        "enabled": enabled,
        "writable": enabled,
        // No endpoint writes through a connector.
        "opened": false,
        "requiredConfigKeys": required,
        "optionalConfigKeys": optional,
        "writeRefusalReason": (!enabled).then(|| format!("{} is not true", switch(name))),
        "integration": {
            "client": "mightyetl",
            "plannedPath": format!("a pipeline's target of type `{name}`"),
            "driverOnClasspath": true,
            "docs": about.map(|about| about.docs),
            "mode": "live",
            "networkIo": about.map(|about| about.uses_network),
        },
    })
}

fn id(name: &str) -> &str {
    if name == "qlik" { "qlik-sense" } else { name }
}

fn switch(name: &str) -> String {
    format!("{}_CONNECTOR_ENABLED", name.to_uppercase().replace(['-', '.'], "_"))
}

fn is_enabled(config: &Config, name: &str) -> Result<bool> {
    config.flag(&format!("connectors.{}.enabled", id(name)), &switch(name), false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{KafkaTarget, PgTarget, Stdout};

    #[test]
    fn the_catalog_lists_what_is_registered_and_no_value() {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[allow(dead_code, reason = "only its keys are read")]
        struct Qlik {
            api_key: String,
            mode: Option<String>,
        }
        let registry = (Registry::new().target("stdout", Ok::<Stdout, _>).target("qlik", |_: Qlik| Ok(Stdout::new())))
            .target("kafka", Ok::<KafkaTarget, _>)
            .target("postgres", Ok::<PgTarget, _>);
        let config = Config::from_iter([("QLIK_CONNECTOR_ENABLED", "true"), ("QLIK_API_KEY", "hunter2")]);
        let catalog = catalog(&config, &registry).unwrap();
        assert!(!catalog.to_string().contains("hunter2"));
        let rows = catalog["connectors"].as_array().unwrap().iter();
        let rows: Vec<_> = rows.map(|row| json!([row["id"], row["writable"], row["requiredConfigKeys"]])).collect();
        let expected = json!([
            ["kafka", false, ["brokers"]],
            ["postgres", false, ["url"]],
            ["qlik-sense", true, ["api_key"]],
            ["stdout", false, []],
        ]);
        assert_eq!(json!(rows), expected);
        assert_eq!(catalog["connectors"][2]["optionalConfigKeys"], json!(["mode"]));
    }
}
