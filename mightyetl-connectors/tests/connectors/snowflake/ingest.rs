//! The stand-in's ingest host. Appended rows stay out of the table until a poll finds them committed.

use std::collections::HashMap;
use std::io::read_to_string;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{post, put};
use axum::{Json, Router};
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;

use super::service::{Account, parameters};
use crate::stand_in::Engine;

/// What goes wrong when rows are committed.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    /// A row is skipped, and counted as an error.
    Skip,
    /// A row is lost, and nothing says so.
    Vanish,
    /// Only the first request's rows are committed, and then the channel must be reopened.
    Invalidate,
    /// Another client opens the channel and commits its own token.
    TakeOver,
}

#[derive(Default)]
struct Channel {
    /// The client's sequencer and the row sequencer, which make up the continuation token.
    sequencers: (u32, u32),
    is_invalid: bool,
    pending: Vec<(String, Vec<Map<String, Value>>)>,
    was_polled: bool,
    committed: Option<String>,
    errors: u32,
}

impl Channel {
    fn continuation(&self) -> String {
        format!("{}_{}+/=", self.sequencers.0, self.sequencers.1)
    }

    fn status(&self, count_as: &str) -> Value {
        json!({
            "channel_status_code": if self.is_invalid { "ERR_CHANNEL_MUST_BE_REOPENED" } else { "SUCCESS" },
            "last_committed_offset_token": self.committed,
            "last_error_message": (self.errors > 0).then_some("Failed to cast variant value"),
            count_as: self.errors,
        })
    }

    fn reopen(&mut self) {
        (self.sequencers, self.is_invalid, self.pending) = ((self.sequencers.0 + 1, 0), false, Vec::new());
    }
}

struct Ingest {
    account: Arc<Account>,
    /// By table and name.
    channels: Mutex<HashMap<(String, String), Channel>>,
}

impl Ingest {
    fn table(&self, database: &str, schema: &str, pipe: &str) -> String {
        assert_eq!((database, schema), ("ANALYTICS", &*self.account.schema));
        format!("ANALYTICS.{schema}.\"{}\"", pipe.strip_suffix("-STREAMING").unwrap())
    }
}

pub fn routes(account: Arc<Account>) -> Router {
    let pipe = "databases/{database}/schemas/{schema}/pipes/{pipe}";
    Router::new()
        .route(&format!("/v2/streaming/{pipe}/channels/{{channel}}"), put(open))
        .route(&format!("/v2/streaming/data/{pipe}/channels/{{channel}}/rows"), post(append))
        .route(&format!("/v2/streaming/{pipe}"), post(statuses))
        .layer(from_fn_with_state(account.clone(), verify))
        .with_state(Arc::new(Ingest { account, channels: Mutex::default() }))
}

/// In DuckDB's SQL.
pub fn literal(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| format!("'{}'", text.replace('\'', "''")))
}

fn refusal(status: StatusCode, code: &str) -> Response {
    (status, Json(json!({ "code": code, "message": "no" }))).into_response()
}

async fn verify(State(account): State<Arc<Account>>, request: Request, next: Next) -> Response {
    assert_eq!(request.headers()["x-snowflake-authorization-token-type"], "OAUTH");
    match account.tokens.accepts(request.headers()) {
        true => next.run(request).await,
        false => refusal(StatusCode::UNAUTHORIZED, "390318"),
    }
}

type Names = Path<(String, String, String, String)>;

async fn open(State(ingest): State<Arc<Ingest>>, Path(names): Names, Json(_): Json<Value>) -> Response {
    let table = ingest.table(&names.0, &names.1, &names.2);
    if Engine::shared().run("duckdb", &format!("FROM {table} LIMIT 0")).await.is_err() {
        return refusal(StatusCode::NOT_FOUND, "ERR_TABLE_DOES_NOT_EXIST_NOT_AUTHORIZED");
    }
    let mut channels = ingest.channels.lock().await;
    let channel = channels.entry((table, names.3.to_uppercase())).or_default();
    channel.reopen();
    let status = channel.status("rows_error_count");
    Json(json!({ "next_continuation_token": channel.continuation(), "channel_status": status })).into_response()
}

async fn append(
    State(ingest): State<Arc<Ingest>>,
    Path(names): Names,
    uri: Uri,
    sent: HeaderMap,
    body: Bytes,
) -> Response {
    assert_eq!([&sent["content-type"], &sent["content-encoding"]], ["application/x-ndjson", "gzip"]);
    if body.len() > 4_000_000 {
        return refusal(StatusCode::PAYLOAD_TOO_LARGE, "ERR_PAYLOAD_TOO_LARGE");
    }
    let (query, mut channels) = (parameters(uri.query().unwrap()), ingest.channels.lock().await);
    let channel = channels.get_mut(&(ingest.table(&names.0, &names.1, &names.2), names.3.to_uppercase())).unwrap();
    if channel.is_invalid || query["continuationToken"] != channel.continuation() {
        return refusal(StatusCode::BAD_REQUEST, "STALE_CONTINUATION_TOKEN_SEQUENCER");
    }
    let lines = read_to_string(flate2::read::GzDecoder::new(&*body)).unwrap();
    let rows = lines.strip_suffix('\n').unwrap().split('\n').map(|line| serde_json::from_str(line).unwrap());
    assert!(query.contains_key("startOffsetToken"));
    channel.pending.push((query["endOffsetToken"].clone(), rows.collect()));
    (channel.sequencers.1, channel.was_polled) = (channel.sequencers.1 + 1, false);
    Json(json!({ "next_continuation_token": channel.continuation() })).into_response()
}

async fn statuses(
    State(ingest): State<Arc<Ingest>>,
    Path((database, schema, pipe)): Path<(String, String, String)>,
    Json(asked): Json<Value>,
) -> Json<Value> {
    let table = ingest.table(&database, &schema, pipe.strip_suffix(":bulk-channel-status").unwrap());
    let (name, mut channels) = (asked["channel_names"][0].as_str().unwrap(), ingest.channels.lock().await);
    // Unlike anywhere else, the name is case-sensitive here.
    let Some(channel) = channels.get_mut(&(table.clone(), name.to_owned())) else {
        return Json(json!({ "channel_statuses": {} }));
    };
    if std::mem::replace(&mut channel.was_polled, true) || !ingest.account.is_slow() {
        let mishap = ingest.account.behaviour.lock().unwrap().mishaps.pop();
        commit(channel, &table, mishap).await;
    }
    Json(json!({ "channel_statuses": { name: channel.status("rows_errors") } }))
}

async fn commit(channel: &mut Channel, table: &str, mishap: Option<Mishap>) {
    match mishap {
        Some(Mishap::Skip | Mishap::Vanish) => _ = channel.pending[0].1.pop(),
        Some(Mishap::Invalidate) => channel.pending.truncate(1),
        Some(Mishap::TakeOver) => {
            channel.reopen();
            channel.committed = Some("another:1".into());
        }
        None => {}
    }
    channel.is_invalid |= mishap == Some(Mishap::Invalidate);
    channel.errors += u32::from(mishap == Some(Mishap::Skip));
    for (token, rows) in std::mem::take(&mut channel.pending) {
        channel.committed = Some(token);
        let Some(first) = rows.first() else { continue };
        let columns = first.keys().map(|name| format!("\"{name}\"")).collect::<Vec<_>>().join(", ");
        let values = |row: &Map<_, _>| format!("({})", row.values().map(literal).collect::<Vec<_>>().join(", "));
        let values = rows.iter().map(values).collect::<Vec<_>>().join(", ");
        Engine::shared().run("duckdb", &format!("INSERT INTO {table} ({columns}) VALUES {values}")).await.unwrap();
    }
}
