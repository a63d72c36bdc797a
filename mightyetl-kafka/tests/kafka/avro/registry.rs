//! Reaching the registry: TLS, credentials, outages and wrong settings.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::{Json, Router};
use mightyetl_core::testkit::Script;
use mightyetl_core::{Context, Error, ErrorKind, Pipeline, Target};
use mightyetl_kafka::{Format, KafkaTarget, SchemaRegistry};
use mightyetl_test_servers::{Apicurio, unique};
use serde_json::{Value, json};

use super::{avro, avro_with};
use crate::support::*;

/// The URL of a stand-in, for what the real registry cannot be made to do. `answer` gets the path and the
/// `Authorization` header.
pub async fn stand_in(answer: impl Fn(&str, &str) -> (u16, Value) + Send + Sync + 'static) -> String {
    let answer = Arc::new(answer);
    let serve = async move |uri: Uri, headers: HeaderMap, _body: String| {
        let (status, body) = answer(uri.path(), headers.get("authorization").map_or("", |it| it.to_str().unwrap()));
        (StatusCode::from_u16(status).unwrap(), Json(body))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
    url
}

async fn problem(target: KafkaTarget) -> Option<Error> {
    target.check(&Context::new("registry")).await.into_iter().next()
}

#[tokio::test]
async fn tls_is_verified_both_ways() {
    let server = Apicurio::shared();
    let at = |url| SchemaRegistry::new(url).cert_file(server.file("client.crt")).key_file(server.file("client.key"));
    let trusting = |url| at(url).ca_file(server.file("ca.crt"));
    let batch = inserts(&table("s", "t"), 0..1, "a");
    deliver(avro_with(trusting(server.secure_url())), &unique("avro"), &batch).await.unwrap();
    for registry in [at(server.secure_url()), trusting(server.secure_url().replace("localhost", "127.0.0.1"))] {
        let error = problem(avro_with(registry)).await.unwrap();
        assert!(error.kind() == ErrorKind::Fatal && error.cause().contains("certificate"), "{error}");
    }
    let anonymous = SchemaRegistry::new(server.secure_url()).ca_file(server.file("ca.crt"));
    assert!(problem(avro_with(anonymous)).await.is_some());
}

#[tokio::test]
async fn credentials_are_sent_and_never_shown() {
    let admitted = ["Basic ZXRsOmh1bnRlcjI=", "Bearer hunter2"];
    let url = stand_in(move |_, login| (if admitted.contains(&login) { 200 } else { 401 }, json!(["AVRO"]))).await;
    let in_url = |password| SchemaRegistry::new(url.replace("//", &format!("//etl:{password}@")));
    let configured = json!({ "url": url, "auth": { "basic": { "user": "etl", "password": "hunter2" } } });
    for registry in
        [serde_json::from_value(configured).unwrap(), SchemaRegistry::new(&url).bearer("hunter2\n"), in_url("hunter2")]
    {
        assert!(!format!("{registry:?}").contains("hunter"));
        assert!(problem(avro_with(registry)).await.is_none());
    }
    for registry in [SchemaRegistry::new(&url).basic("etl", "hunter3"), in_url("hunter3")] {
        let error = problem(avro_with(registry)).await.unwrap();
        assert!(error.kind() == ErrorKind::Fatal && error.cause().contains("401"), "{error}");
        assert!(!error.to_string().contains("hunter"));
    }

    let (url, name) = (stand_in(|_, _| (403, Value::Null)).await, unique("avro"));
    let error = deliver(avro_with(url), &name, &inserts(&table("s", "t"), 0..1, "a")).await.unwrap_err();
    assert_eq!(error.cause(), format!("the schema registry forbids /subjects/{name}.s.t-value"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_is_waited_out_and_another_node_takes_over() {
    let (name, batch) = (unique("avro"), inserts(&table("s", "t"), 0..3, "a"));
    let asked = AtomicUsize::new(0);
    let flaky = stand_in(move |path, _| match asked.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => (503, Value::Null),
        _ if path.ends_with("/versions") => (200, json!({ "id": 65 })),
        _ => (404, json!({ "error_code": 40401, "message": "Subject not found." })),
    });
    Pipeline::new(&name, Script(vec![batch.clone()])).to(avro_with(flaky.await)).run().await.unwrap();
    let keys: Vec<_> = read(&format!("{name}.s.t")).into_iter().map(|record| record.key.unwrap()).collect();
    assert_eq!(keys, ["\0\0\0\0A\0", "\0\0\0\0A\x02", "\0\0\0\0A\x04"]);

    let down = stand_in(|_, _| (502, Value::Null)).await;
    assert!(problem(avro_with(&*down)).await.unwrap().is_transient());
    deliver(avro_with(format!("{down}, {}", Apicurio::shared().url())), &unique("avro"), &batch).await.unwrap();
}

#[tokio::test]
async fn wrong_settings_are_named() {
    let url = Apicurio::shared().url();
    let cases = [
        (target().format(Format::Avro), "needs a schema registry"),
        (target().schema_registry(&*url), "only Avro uses"),
        (avro().schemas(true), "its schemas in the registry"),
        (avro_with("localhost:8081"), "not an http or https URL"),
        (avro_with(SchemaRegistry::new(&url).ca_file("ca.pem")), "is not https"),
        (
            avro_with(SchemaRegistry::new(Apicurio::shared().secure_url()).ca_file("missing.pem")),
            "ca_file` missing.pem",
        ),
        (avro_with(format!("{url}/elsewhere")), "not as a schema registry does"),
    ];
    for (target, cause) in cases {
        let error = problem(target).await.unwrap();
        assert!(error.cause().contains(cause) && !error.is_transient(), "{error}");
    }
}
