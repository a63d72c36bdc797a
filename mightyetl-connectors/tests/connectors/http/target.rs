//! Batches, their keys, and refusals.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use axum::response::Redirect;
use mightyetl_connectors::http::{BodyFormat, HttpTarget};
use mightyetl_core::ErrorKind;
use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use serde_json::Value;

use super::*;

fn changes(request: &Seen) -> Vec<Value> {
    serde_json::from_str(&request.body).unwrap()
}

fn keys(server: &Server) -> Vec<String> {
    server.seen().iter().map(|request| request.header("idempotency-key").unwrap().into()).collect()
}

#[tokio::test]
async fn it_passes_the_kit_and_a_server_that_heeds_the_key_gets_each_change_once() {
    let server = Server::start(|_| StatusCode::ACCEPTED).await;
    let make = |name: &str| HttpTarget::new(format!("{}/{name}", server.url)).batch_rows(2);
    check_target(Guarantee::AtLeastOnce, make, async |name| {
        let (mut requests, mut keys) = (server.seen(), BTreeSet::new());
        requests.retain(|it| it.uri[1..] == *name && keys.insert(it.header("idempotency-key").unwrap().to_owned()));
        let seen = requests.iter().flat_map(changes).map(|change| {
            let id = change["after"]["id"].as_i64().or(change["before"]["id"].as_i64());
            (id.unwrap(), change["after"]["value"].as_str().map(Into::into))
        });
        let seen: Vec<_> = seen.collect();
        assert_eq!(seen.len(), 10);
        Contents::Changes(seen)
    })
    .await;
}

#[tokio::test]
async fn a_retry_has_the_same_key_and_equal_records_or_a_new_start_have_others() {
    let statuses = [StatusCode::BAD_GATEWAY, StatusCode::CONFLICT];
    let server = Server::start(move |request| statuses.get(request.index).copied().unwrap_or_default()).await;
    let (state, one) = (tempfile::tempdir().unwrap(), names(["a"]));
    let mut twins = one.clone();
    twins.push(Op::Insert, one.iter().next().unwrap().table(), 1, ["1", "a"]).unwrap();
    let pipeline = || {
        let target = HttpTarget::new(&server.url).format(BodyFormat::Object);
        Pipeline::new("test", Script(vec![twins.clone()])).state(state.path()).to(target)
    };
    pipeline().run().await.unwrap();
    pipeline().again().run().await.unwrap();
    let keys = keys(&server);
    assert!(keys[0] == keys[1] && keys[1] == keys[2]);
    assert_eq!((keys.len(), keys.iter().collect::<BTreeSet<_>>().len()), (6, 4));
}

#[tokio::test]
async fn a_finite_source_sends_rows_in_each_format() {
    let api = Server::start(|_| r#"[{"n":1.10},{"n":2},{"n":3}]"#).await;
    for (format, bodies) in [
        (BodyFormat::Array, &[r#"[{"n":1.10},{"n":2}]"#, r#"[{"n":3}]"#][..]),
        (BodyFormat::Under("a\"".into()), &[r#"{"a\"":[{"n":1.10},{"n":2}]}"#, r#"{"a\"":[{"n":3}]}"#]),
        (BodyFormat::Lines, &["{\"n\":1.10}\n{\"n\":2}\n", "{\"n\":3}\n"]),
        (BodyFormat::Object, &[r#"{"n":1.10}"#, r#"{"n":2}"#, r#"{"n":3}"#]),
    ] {
        let (server, state) = (Server::start(|_| ()).await, tempfile::tempdir().unwrap());
        let media = if format == BodyFormat::Lines { "application/x-ndjson" } else { "application/json" };
        let target = HttpTarget::new(&server.url).format(format).batch_bytes(20);
        Pipeline::new("test", HttpSource::new(&api.url)).state(state.path()).to(target).run().await.unwrap();
        assert_eq!(server.seen().into_iter().map(|request| request.body).collect::<Vec<_>>(), bodies);
        assert_eq!(server.seen()[0].header("content-type"), Some(media));
    }
}

#[tokio::test]
async fn a_refusal_is_narrowed_to_its_record_and_the_position_stays_before_it() {
    let taken = Arc::new(Mutex::new(Vec::new()));
    let server = Server::start({
        let taken = taken.clone();
        move |request| {
            let ids: Vec<_> = changes(request).iter().map(|change| change["after"]["id"].as_i64().unwrap()).collect();
            if ids.len() > 3 {
                return StatusCode::PAYLOAD_TOO_LARGE;
            } else if request.body.contains("s3cret") {
                return StatusCode::UNPROCESSABLE_ENTITY;
            }
            taken.lock().unwrap().extend(ids);
            StatusCode::OK
        }
    })
    .await;
    let state = tempfile::tempdir().unwrap();
    let run = |fifth| {
        let source = Script(vec![names(["a", "b", "c", "d", fifth, "f", "g"])]);
        Pipeline::new("test", source).state(state.path()).to(HttpTarget::new(&server.url)).run()
    };
    let error = run("s3cret").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Record && error.cause().contains("422"), "{error}");
    assert!(!error.to_string().contains("s3cret"));
    assert_eq!(std::mem::take(&mut *taken.lock().unwrap()), [1, 2, 3, 4]);
    run("e").await.unwrap();
    assert_eq!(*taken.lock().unwrap(), [1, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn a_redirect_to_a_login_page_or_a_denial_is_no_success_and_no_fault_of_a_record() {
    let server = Server::start(|request| match request.uri.as_str() {
        "/moved" => Redirect::to("/login").into_response(),
        "/denied" => StatusCode::FORBIDDEN.into_response(),
        _ => ().into_response(),
    })
    .await;
    for path in ["moved", "denied"] {
        let (state, target) = (tempfile::tempdir().unwrap(), HttpTarget::new(format!("{}/{path}", server.url)));
        let pipeline = Pipeline::new("test", Script(vec![names(["a", "b"])])).state(state.path()).to(target);
        assert_eq!(pipeline.run().await.unwrap_err().kind(), ErrorKind::Fatal);
    }
    assert_eq!(server.uris(), ["/moved", "/denied"]);
}

#[tokio::test]
async fn each_shard_keeps_its_position_in_a_file_of_its_own() {
    let (server, state) = (Server::start(|_| StatusCode::OK).await, tempfile::tempdir().unwrap());
    let (log, one) = (mightyetl_core::testkit::ShardedLog::new(2), names(["a"]));
    let pipeline = || Pipeline::new("test", log.member(0..2)).state(state.path()).to(HttpTarget::new(&server.url));
    for shard in 0..2 {
        let mut batch = Batch::new(format!("lane {shard}"));
        batch.push(Op::Insert, one.iter().next().unwrap().table(), 1, ["1", "a"]).unwrap();
        log.append(shard, batch);
        pipeline().until_caught_up().run().await.unwrap();
        assert_eq!(server.seen().len(), shard as usize + 1);
    }
    assert!(state.path().join("test/http.shard-1.checkpoint").exists());
    assert_eq!(pipeline().remove().await.unwrap().len(), 3);
}
