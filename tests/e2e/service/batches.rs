//! `POST /api/etl/process`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use mightyetl_test_servers::{Postgres, eventually};
use serde_json::Value;

use super::support::{Gate, PASSWORD, Service, USER, batch, rows, stored};
use crate::support::Signal;

const PROCESS: &str = "/api/etl/process";
const KEY: &str = "batch-2031-000042";

#[test]
fn every_vector_passes_over_http() {
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../../vectors/batch-vectors.json")).unwrap();
    assert!(!vectors.is_empty());
    let (db, mut services) = (Postgres::shared().database(), HashMap::new());
    for vector in vectors {
        let (name, expect) = (&vector["name"], &vector["expect"]);
        let limits = ["maxPayloadBytes", "maxBatchRecords"]
            .map(|limit| vector["limits"][limit].as_u64().map(|limit| limit.to_string()).unwrap_or_default());
        let service = services.entry(limits).or_insert_with_key(|[bytes, records]| {
            Service::start(&db, &[("ETL_MAX_PAYLOAD_BYTES", bytes), ("ETL_MAX_BATCH_RECORDS", records)])
        });
        let reply = service.post(PROCESS, vector["request"].as_str().unwrap());
        assert_eq!(expect["status"], reply.status, "{name}: {reply:?}");
        assert_eq!(Value::from(stored(&db)), expect["stored"], "{name}");
        if let Some(code) = expect["errorCode"].as_str() {
            let status = reply.status;
            reply.expect_problem(status, code);
        } else {
            assert_eq!(expect["body"], reply.body, "{name}");
            assert_eq!(reply.header("Content-Type"), Some("text/plain;charset=UTF-8"));
            assert_eq!(reply.header("Idempotency-Replayed"), None);
            db.execute("DELETE FROM processed_data");
        }
    }
}

#[test]
fn a_keyed_request_is_checked_in_order_and_replayed() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("ETL_MAX_PAYLOAD_BYTES", "100")]);
    let keyed = |key: &str| service.request("POST", "/api/etl/process?token=secret").key(key);
    let large = " ".repeat(101);

    keyed("short").anonymous().send(&large).expect(401);
    let problem = keyed("short").send(&large).expect_problem(413, "etl_payload_too_large");
    assert_eq!(problem.json()["instance"], PROCESS);
    keyed("short").send("").expect_problem(400, "etl_invalid_json");
    for request in [keyed("short"), keyed(""), keyed(KEY).key(KEY)] {
        request.send("[").expect_problem(400, "etl_invalid_idempotency_key");
    }
    keyed(KEY).send("[1]").expect_problem(422, "etl_invalid_record");
    keyed(KEY).send(b"[{\"id\":\"\xff\"}]").expect_problem(400, "etl_invalid_json");

    for (key, replayed) in [(KEY, "false"), (&format!("\"{KEY}\""), "true")] {
        let reply = keyed(key).send(batch("a", 2)).expect(200);
        assert_eq!(reply.header("Idempotency-Replayed"), Some(replayed));
        assert_eq!(reply.body, "Processed: a0\nProcessed: a1");
    }
    keyed(KEY).send("[").expect_problem(422, "etl_idempotency_key_reused");
    assert_eq!(stored(&db), rows("a", 2));
    // The Java service finds the entry under this hash of the principal and the key.
    let hash = "bd90a3f3d3b56b7c1327df9f9969db3faf36232c1a8af20eed10955263eaa99d";
    assert_eq!(db.value("SELECT idempotency_key_hash FROM etl_idempotency_records"), hash);
}

#[test]
fn a_database_error_leaks_into_neither_the_answer_nor_the_log() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("MIGHTYETL_LOG", "trace")]);
    db.execute("ALTER TABLE processed_data ADD CONSTRAINT tidy CHECK (data NOT LIKE '%1,')");
    let reply = service.request("POST", PROCESS).key(KEY).send(batch("private", 2));
    let reply = reply.expect_problem(500, "etl_target_failure");
    assert!(stored(&db).is_empty());
    let log = service.process.terminate().expect_code(0).stderr;
    assert!(log.contains("tidy") && !reply.body.contains("tidy") && !reply.body.contains(USER), "{log}");
    for secret in ["private", KEY, PASSWORD, db.server().password()] {
        assert!(!log.contains(secret) && !reply.body.contains(secret), "{secret} in {log}");
    }
}

#[test]
fn a_batch_at_the_ceiling_of_records_is_stored() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("ETL_MAX_PAYLOAD_BYTES", "67108864"), ("ETL_MAX_BATCH_RECORDS", "100000")]);
    assert_eq!(service.post(PROCESS, batch("a", 100_000)).expect(200).body.lines().count(), 100_000);
    assert!(stored(&db) == rows("a", 100_000));
}

/// 64 clients send one key to two instances, and retry as the contract says. The instance that writes is killed.
fn kill_the_writer(in_commit: bool) {
    let db = Postgres::shared().database();
    let services = ["0", "1"].map(|name| Service::start(&db, &[("PGAPPNAME", name)]));
    let gate = if in_commit { Gate::in_commit(&db) } else { Gate::before_commit(&db) };
    let (body, waiting, fresh) = (batch("a", 100), AtomicUsize::new(0), AtomicUsize::new(0));
    let client = |first: usize| {
        let mut has_waited = false;
        for service in services.iter().cycle().skip(first).take(2000) {
            match service.request("POST", PROCESS).key(KEY).try_send(&body) {
                Ok(reply) if reply.status == 200 => {
                    fresh.fetch_add((reply.header("Idempotency-Replayed") == Some("false")).into(), SeqCst);
                    return assert_eq!(reply.body.lines().count(), 100);
                }
                Ok(reply) if reply.status != 503 => {
                    let reply = reply.expect_problem(409, "etl_idempotency_request_in_progress");
                    assert_eq!(reply.header("Retry-After"), None);
                    waiting.fetch_add((!std::mem::replace(&mut has_waited, true)).into(), SeqCst);
                }
                _ => {}
            }
            thread::sleep(Duration::from_millis(100));
        }
        panic!("no success");
    };
    thread::scope(|scope| {
        (0..64).for_each(|index| _ = scope.spawn(move || client(index)));
        let writer = &services[gate.await_writer().parse::<usize>().unwrap()];
        eventually("all others to be refused", || waiting.load(SeqCst) == 63);
        writer.process.signal(Signal::KILL);
        gate.open();
    });
    assert_eq!(stored(&db), rows("a", 100));
    assert_eq!(db.value("SELECT count(*) FROM etl_idempotency_records"), "1");
    assert_eq!(fresh.into_inner(), usize::from(!in_commit));
}

#[test]
fn rows_are_stored_once_if_the_writer_is_killed_before_its_commit() {
    kill_the_writer(false);
}

#[test]
fn rows_are_stored_once_if_the_writer_is_killed_in_its_commit() {
    kill_the_writer(true);
}
