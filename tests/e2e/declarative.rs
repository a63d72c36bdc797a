//! A whole job in one descriptor: SQL, an API, a script and a validation, into a database, a file and an endpoint.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use mightyetl_test_servers::{Postgres, eventually};
use serde_json::{Value, json};

use crate::support::Job;

const ORDERS: u64 = 1000;

/// Past a gate's id a request hangs, which holds a run at a known place until it is killed.
#[derive(Default)]
struct Api {
    lookup_gate: AtomicU64,
    endpoint_gate: AtomicU64,
    hanging: AtomicU64,
    lookups: AtomicU64,
    posts: AtomicU64,
    /// The records of each request, by its idempotency key.
    received: Mutex<BTreeMap<String, Vec<Value>>>,
}

impl Api {
    async fn pass(&self, gate: &AtomicU64, id: u64) {
        if id > gate.load(SeqCst) {
            self.hanging.fetch_add(1, SeqCst);
            std::future::pending::<()>().await;
        }
    }
}

async fn parcel(State(api): State<Arc<Api>>, Path(id): Path<u64>) -> Result<Json<Value>, StatusCode> {
    api.pass(&api.lookup_gate, id).await;
    if api.lookups.fetch_add(1, SeqCst) == 50 {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    Ok(Json(json!({ "parcel": { "carrier": format!("carrier {}", id % 7), "grams": id * 3 } })))
}

/// It keeps the records before it may hang, so a kill then loses only the reply.
async fn receive(State(api): State<Arc<Api>>, headers: HeaderMap, Json(records): Json<Vec<Value>>) {
    let (key, last) = (headers["idempotency-key"].to_str().unwrap(), records.last().unwrap()["id"].as_u64().unwrap());
    api.posts.fetch_add(1, SeqCst);
    api.received.lock().unwrap().insert(key.into(), records);
    api.pass(&api.endpoint_gate, last).await;
}

#[test]
fn a_job_that_is_killed_three_times_loses_nothing() {
    let (source, target) = (Postgres::shared().database(), Postgres::shared().database());
    source.execute(&format!(
        "CREATE TABLE orders AS SELECT id, 'zoë, \"' || id || '\"' AS name FROM generate_series(1, {ORDERS}) id"
    ));
    let (api, runtime) = (Arc::<Api>::default(), tokio::runtime::Runtime::new().unwrap());
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, source_url, target_url) = (listener.local_addr().unwrap(), source.url(), target.url());
    let routes = Router::new().route("/parcels/{id}", get(parcel)).route("/shipments", post(receive));
    runtime.spawn(axum::serve(listener, routes.with_state(api.clone())).into_future());

    let job = Job::new(&format!(
        r#"
extract:
  - type: sql
    config: {{ url: "{source_url}", query: "SELECT id, name FROM orders", table: shipments, key: [id] }}
  - type: http
    config: {{ url: "http://{address}/parcels/{{{{ id }}}}", records: parcel, lookup: {{ no_match: reject }} }}
  - type: script
    config: {{ code: "row.carrier = row.carrier.to_upper(); row.fee = row.grams * 2;" }}
  - type: validate
    config: {{ columns: {{ carrier: {{ required: true, pattern: "CARRIER [0-6]" }}, fee: {{ min: 1 }} }} }}
consume:
  - {{ type: postgres, config: {{ url: "{target_url}" }} }}
  - {{ type: file, config: {{ path: shipments.jsonl }} }}
  - {{ type: http, config: {{ url: "http://{address}/shipments", batch_rows: 50 }} }}
limits: {{ commit_interval: 10ms }}
"#
    ));
    let file = job.folder().join("shipments.jsonl");
    let checkpoint = job.folder().join(".mightyetl").join(&job.name).join("http.checkpoint");
    let stored = || {
        let count = target.try_query("SELECT count(*) FROM shipments").ok();
        count.map_or(0, |rows| rows[0][0].as_ref().unwrap().parse::<u64>().unwrap())
    };

    // During lookups, then with the endpoint's reply outstanding and the other targets ahead of it, then near the end.
    for (lookup_gate, endpoint_gate, committed) in [(300, ORDERS, 256), (700, 420, 640), (990, ORDERS, 896)] {
        api.lookup_gate.store(lookup_gate, SeqCst);
        api.endpoint_gate.store(endpoint_gate, SeqCst);
        api.hanging.store(0, SeqCst);
        let mut running = job.start("run");
        eventually("the run to get as far as the gates allow", || {
            running.assert_alive();
            let posted = api.received.lock().unwrap().values().map(Vec::len).sum::<usize>() as u64;
            let saved = fs::read_to_string(&checkpoint).is_ok_and(|saved| saved.contains(&format!("[{committed},0]")));
            api.hanging.load(SeqCst) > 0 && stored() == committed && (saved || posted > endpoint_gate)
        });
        assert_eq!(running.kill().code, None);
        assert!(!file.exists(), "an unfinished file is in sight");
    }
    api.lookup_gate.store(ORDERS, SeqCst);
    job.run("run").expect_code(0);

    let shipment = |id: u64| {
        let (name, carrier) = (format!("zoë, \"{id}\""), format!("CARRIER {}", id % 7));
        json!({ "id": id, "name": name, "carrier": carrier, "grams": id * 3, "fee": id * 6 })
    };
    let expected: Vec<_> = (1..=ORDERS).map(shipment).collect();
    let parse = |json: &str| serde_json::from_str::<Value>(json).unwrap();
    assert_eq!(parse(&target.value("SELECT json_agg(s ORDER BY id) FROM shipments s")), json!(expected));
    assert_eq!(fs::read_to_string(file).unwrap().lines().map(parse).collect::<Vec<_>>(), expected);

    let requests = api.received.lock().unwrap();
    assert!(api.posts.load(SeqCst) > requests.len() as u64, "no request was replayed");
    let mut received: Vec<_> = requests.values().flatten().cloned().collect();
    received.sort_by_key(|record| record["id"].as_u64());
    assert_eq!(received, expected, "a replayed request has the key that it had before");
    assert!(api.lookups.load(SeqCst) < 300 + 700 + 990 + ORDERS, "each run started from the first row");
}
