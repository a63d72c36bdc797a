//! Pages, and resuming among them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::http::StatusCode;
use mightyetl_connectors::http::Pagination;
use mightyetl_core::testkit::check_source;
use mightyetl_core::{Error, ErrorKind, filter};
use serde_json::{Value, json};

use super::*;

/// Serves the ids 1 to 5, three to a page, in every style at once.
fn list(request: &Seen) -> Response {
    let posted = serde_json::from_str::<Value>(&request.body).ok().and_then(|body| body["after"].as_u64());
    let after = request.param("after").map(|cursor| cursor.strip_prefix("c&").unwrap().parse().unwrap());
    let by_page = request.number("page").map(|page| (page - 1) * 3);
    let from = after.or(by_page).or(request.number("skip")).or(posted.map(|count| count as usize)).unwrap_or(0);
    let items: Vec<_> = (from + 1..=5).take(3).map(|id| json!({ "id": id })).collect();
    let more = Some(from + 3).filter(|&next| next < 5);
    let link = more.map(|next| format!("?skip={next}&key={}", request.param("key").unwrap_or_default()));
    let header = link.as_ref().map(|link| [("link", format!("</first>; rel=first, <{link}>; rel=\"next\""))]);
    let meta = json!({ "cursor": more.map(|next| format!("c&{next}")), "count": more, "link": link });
    (header, axum::Json(json!({ "data": { "items": items }, "meta": meta }))).into_response()
}

fn styles() -> [Pagination; 5] {
    [
        Pagination::LinkHeader,
        Pagination::Link { path: "meta.link".into() },
        Pagination::Cursor { param: "after".into(), path: "meta.cursor".into() },
        Pagination::Page { param: "page".into(), start: 1 },
        Pagination::Offset { param: "skip".into() },
    ]
}

fn listed(server: &Server, pagination: &Pagination) -> HttpSource {
    HttpSource::new(format!("{}/list?key=long-s3cret", server.url)).records("data.items").pagination(pagination.clone())
}

/// Runs until the record with this id.
async fn run_until(source: HttpSource, id: &'static str, recorder: &Recorder) {
    let stop = filter(move |change| match change.after().is_some_and(|row| row.cell(0) == Cell::Value(id)) {
        true => Err(Error::fatal("far enough")),
        false => Ok(true),
    });
    let pipeline = Pipeline::new("test", source).transform(stop).to(recorder.clone());
    assert!(pipeline.limits(|limits| limits.batch_rows = 1).run().await.unwrap_err().cause().contains("far enough"));
}

#[tokio::test]
async fn every_style_passes_the_kit() {
    let server = Server::start(list).await;
    for style in styles() {
        let changes = check_source(async |_| || listed(&server, &style).table("list")).await;
        let ids: Vec<_> = changes.iter().filter_map(|change| change.after.first()?.as_deref()).collect();
        assert_eq!(ids, ["1", "2", "3", "4", "5"], "{style:?}");
    }
}

#[tokio::test]
async fn a_run_resumes_at_its_page_and_stores_no_secret() {
    for style in styles() {
        let (server, recorder) = (Server::start(list).await, Recorder::default());
        run_until(listed(&server, &style), "5", &recorder).await;
        assert!(!recorder.checkpoint().encode().contains("s3cret"));
        Pipeline::new("test", listed(&server, &style)).to(recorder.clone()).run().await.unwrap();
        assert_eq!(rows(&recorder), ["1", "2", "3", "4", "5"], "{style:?}");
        assert_eq!(server.uris()[2], server.uris()[1]);
    }
}

#[tokio::test]
async fn a_link_that_could_give_a_secret_away_is_found_again_from_the_first_page() {
    for link in ["?skip=3&token=x-long-s3cret", "/signed?skip=3&signature=s3cret"] {
        let server = Server::start(move |request| match request.number("skip") {
            None => ([("link", format!("<{link}>; rel=next"))], r#"{"data":{"items":[{"id":3}]}}"#).into_response(),
            Some(_) => list(request),
        })
        .await;
        let (source, recorder) = (|| listed(&server, &Pagination::LinkHeader), Recorder::default());
        run_until(source(), "5", &recorder).await;
        assert!(!recorder.checkpoint().encode().contains("s3cret"));
        Pipeline::new("test", source()).to(recorder.clone()).run().await.unwrap();
        assert_eq!(rows(&recorder), ["3", "4", "5"]);
    }
}

#[tokio::test]
async fn a_page_that_changed_meanwhile_is_sent_whole() {
    let changed = Arc::new(AtomicBool::new(false));
    let is_changed = changed.clone();
    let server = Server::start(move |_| match is_changed.load(SeqCst) {
        false => r#"[{"id":1},{"id":2},{"id":3},{"id":4}]"#,
        true => r#"[{"id":2},{"id":3},{"id":4}]"#,
    })
    .await;
    let recorder = Recorder::default();
    run_until(HttpSource::new(&server.url), "3", &recorder).await;
    changed.store(true, SeqCst);
    run_until(HttpSource::new(&server.url), "4", &recorder).await;
    Pipeline::new("test", HttpSource::new(&server.url)).to(recorder.clone()).run().await.unwrap();
    assert_eq!(rows(&recorder), ["1", "2", "2", "3", "4"]);

    let other = Pipeline::new("test", HttpSource::new(format!("{}/?status=open", server.url))).to(recorder).run().await;
    assert!(other.unwrap_err().cause().contains("another source"));
}

#[tokio::test]
async fn starting_again_empties_the_table_once() {
    let (server, recorder) = (Server::start(|_| r#"[{"id":1}]"#).await, Recorder::default());
    let pipeline = || Pipeline::new("test", HttpSource::new(&server.url)).to(recorder.clone());
    pipeline().run().await.unwrap();
    pipeline().again().run().await.unwrap();
    let ops: Vec<_> = recorder.changes().iter().map(|change| change.op.as_str()).collect();
    assert_eq!(ops, ["schema", "read", "ready", "schema", "truncate", "read", "ready"]);
}

#[tokio::test]
async fn a_cursor_goes_into_a_body_that_has_its_key() {
    let server = Server::start(list).await;
    let by_count = Pagination::Cursor { param: "after".into(), path: "meta.count".into() };
    assert_eq!(read(listed(&server, &by_count).body(json!({"after": null, "q": "a"}))).await.unwrap().len(), 5);
    let bodies: Vec<_> = server.seen().into_iter().map(|request| (request.method, request.body)).collect();
    assert_eq!(bodies, [r#"{"q":"a"}"#, r#"{"after":3,"q":"a"}"#].map(|body| (Method::POST, body.to_owned())));
}

#[tokio::test]
async fn a_loop_is_an_error_on_every_run_and_repeats_no_record() {
    let server = Server::start(|request| list(&Seen { uri: "/".into(), ..request.clone() })).await;
    for style in styles() {
        let recorder = Recorder::default();
        for _ in 0..2 {
            let error = Pipeline::new("test", listed(&server, &style)).to(recorder.clone()).run().await.unwrap_err();
            assert!(error.kind() == ErrorKind::Fatal && error.cause().contains("loop"), "{error}");
        }
        assert_eq!(rows(&recorder), ["1", "2", "3"]);
    }
}

#[tokio::test]
async fn numbers_stay_exact_and_odd_responses_are_explained() {
    let server = Server::start(|request| match request.uri.as_str() {
        "/exact" => "\u{feff}{\"data\":[{\"n\":12345678901234567890123.10,\"o\":{\"a\":1e400}}]}".into_response(),
        "/empty" => StatusCode::NO_CONTENT.into_response(),
        "/other" => r#"{"error":"s3cret"}"#.into_response(),
        "/scalar" => r#"{"data":[{"n":1},7]}"#.into_response(),
        _ => "<html>s3cret".into_response(),
    })
    .await;
    let at = async |path| read(HttpSource::new(format!("{}/{path}", server.url)).records("data")).await;
    assert_eq!(at("exact").await.unwrap(), [r#"12345678901234567890123.10|{"a":1e400}"#]);
    assert!(at("empty").await.unwrap().is_empty());
    for (path, cause) in [("other", "no list or object"), ("page", "not JSON"), ("scalar", "not a JSON object")] {
        let error = at(path).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("s3cret"), "{error}");
    }
}
