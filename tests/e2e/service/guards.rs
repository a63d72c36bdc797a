//! Clients that send too much, too slowly or too many at once, or that leave.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use mightyetl_test_servers::{Postgres, eventually};

use super::support::{Gate, PASSWORD, Service, USER, basic, batch, rows, stored};
use crate::support::Signal;

const PROCESS: &str = "/api/etl/process";

/// A connection on which a test writes HTTP itself.
struct Wire(BufReader<TcpStream>);

impl Wire {
    fn open(service: &Service) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", service.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends the head of a batch, with these further headers.
    fn post(service: &Service, headers: &str) -> Self {
        let credentials = basic(USER, PASSWORD);
        Self::open(service)
            .send(&format!("POST {PROCESS} HTTP/1.1\r\nHost: a\r\nAuthorization: {credentials}\r\n{headers}\r\n\r\n"))
    }

    /// Announces a body, and waits until the service asks for it.
    fn announce(service: &Service, bytes: usize) -> Self {
        let mut wire = Self::post(service, &format!("Content-Length: {bytes}\r\nExpect: 100-continue"));
        assert_eq!(wire.status(), "100");
        wire
    }

    fn send(mut self, text: &str) -> Self {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
        self
    }

    /// Reads the head of a response.
    fn status(&mut self) -> String {
        let head: Vec<_> = self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        head.first().map_or("closed", |line| &line[9..12]).to_owned()
    }
}

fn padded(name: &str, bytes: usize) -> String {
    let body = batch(name, 1);
    " ".repeat(bytes - body.len()) + body.as_str()
}

#[test]
fn an_oversized_request_is_refused_before_its_end() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("ETL_MAX_PAYLOAD_BYTES", "100")]);
    assert_eq!(Wire::post(&service, "Content-Length: 999999999999\r\nExpect: 100-continue").status(), "413");
    let chunked = |bytes| {
        Wire::post(&service, "Transfer-Encoding: chunked").send(&format!("{bytes:x}\r\n{}\r\n", padded("a", bytes)))
    };
    assert_eq!(chunked(101).status(), "413");
    assert_eq!(chunked(100).send("0\r\n\r\n").status(), "200");
    assert_eq!(Wire::post(&service, &format!("Padding: {}", "x".repeat(200_000))).status(), "431");
    // A client that sends everything before it reads still gets its answer.
    service.post(PROCESS, padded("b", 16 << 20)).expect_problem(413, "etl_payload_too_large");
    assert_eq!(stored(&db), rows("a", 1));
}

#[test]
fn slow_headers_and_slow_bodies_time_out() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("SERVER_TIMEOUT_MILLISECONDS", "1000")]);
    let mut silent = Wire::open(&service);
    let mut headers = Wire::open(&service).send("POST /api/etl/process HTTP/1.1\r\nHo");
    let mut stalled = Wire::announce(&service, 1000).send(&batch("a", 1));
    let mut trickling = Wire::announce(&service, 1_000_000);
    trickling.0.get_ref().set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    eventually("a trickle to be cut off", || {
        trickling.0.get_mut().write(b" ").is_err() || trickling.0.fill_buf().is_ok()
    });
    assert_eq!([silent.status(), headers.status()], ["closed"; 2]);
    assert_eq!([stalled.status(), trickling.status()], ["408"; 2]);
    assert!(stored(&db).is_empty());
}

#[test]
fn bodies_are_charged_as_they_arrive_and_small_ones_always_pass() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("SERVER_MAX_BYTES_IN_FLIGHT", "1048576")]);
    let _stalled: Vec<_> = (0..20).map(|_| Wire::announce(&service, 1 << 20).send("[")).collect();
    let gate = Gate::before_commit(&db);
    let mut holder = Wire::announce(&service, 1 << 20).send(&padded("a", 1 << 20));
    gate.await_writer();

    let refusal = service.post(PROCESS, padded("b", 500_000)).expect_problem(503, "etl_target_unavailable");
    assert_eq!(refusal.header("Retry-After"), Some("1"));
    service.post(PROCESS, " ".repeat(60_000) + "[]").expect(200);
    gate.open();
    assert_eq!(holder.status(), "200");
    eventually("the bytes to be given back", || service.post(PROCESS, padded("c", 1 << 20)).status == 200);
    assert_eq!(stored(&db), [rows("a", 1), rows("c", 1)].concat());
}

#[test]
fn a_client_that_does_not_read_is_charged_until_it_is_cut_off() {
    let db = Postgres::shared().database();
    let limit = (16 << 20).to_string();
    let limits = [("ETL_MAX_PAYLOAD_BYTES", &*limit), ("SERVER_MAX_BYTES_IN_FLIGHT", &limit)];
    let more = [("ETL_MAX_BATCH_RECORDS", "100000"), ("SERVER_TIMEOUT_MILLISECONDS", "5000")];
    let service = Service::start(&db, &[limits, more].concat());
    // The answer is larger than the sockets' buffers.
    let body = batch(&"x".repeat(250), 60_000);
    let mut deaf = Wire::announce(&service, body.len()).send(&body);
    assert_eq!(deaf.status(), "200");
    let large = padded("a", 4 << 20);
    service.post(PROCESS, &large).expect_problem(503, "etl_target_unavailable");
    eventually("the bytes to be given back", || service.post(PROCESS, &large).status == 200);
    assert!(deaf.0.lines().count() < 60_000);
}

#[test]
fn odd_requests_are_answered() {
    let service = Service::start(&Postgres::shared().database(), &[]);
    let key = "Content-Length: 2\r\nIdempotency-Key: ключ-0123456789-abcdef";
    assert_eq!(Wire::post(&service, key).send("[]").status(), "400");
    assert_eq!(Wire::open(&service).send("not HTTP\r\n\r\n").status(), "400");
    let mut finished = Wire::post(&service, "Content-Length: 12").send(&padded("", 12));
    finished.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(finished.status(), "200");
}

#[test]
fn connections_past_the_limit_get_503() {
    let service = Service::start(&Postgres::shared().database(), &[("SERVER_MAX_CONNECTIONS", "2")]);
    let holders = [(); 2].map(|()| Wire::announce(&service, 2));
    service.post(PROCESS, "[]").expect_problem(503, "etl_target_unavailable");
    service.get("/actuator/health/liveness").expect(200);
    drop(holders);
    eventually("room for a connection", || service.post(PROCESS, "[]").status == 200);
}

#[test]
fn a_users_table_of_another_kind_costs_only_the_stored_accounts() {
    let db = Postgres::shared().database();
    db.execute("CREATE TABLE users (email text)");
    let service = Service::start(&db, &[]);
    eventually("readiness", || service.get("/actuator/health/readiness").status == 200);
    service.post(PROCESS, batch("a", 2)).expect(200);
    assert!(service.process.stderr().contains("only the administrator"));
}

#[test]
fn a_read_only_server_is_worth_a_retry() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[]);
    service.post(PROCESS, batch("a", 1)).expect(200);
    db.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE read_only_sql_transaction; END';
        CREATE TRIGGER refuse BEFORE INSERT ON processed_data EXECUTE FUNCTION refuse()",
    );
    service.post(PROCESS, batch("b", 1)).expect_problem(503, "etl_target_unavailable");
}

#[test]
fn a_client_that_leaves_stores_all_of_its_batch_or_none() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[]);
    // Valid JSON so far, but not all that was announced.
    drop(Wire::announce(&service, 1000).send(&batch("cut", 2)));
    let (gate, body) = (Gate::before_commit(&db), batch("a", 2));
    let leaving =
        Wire::post(&service, &format!("Content-Length: {}\r\nIdempotency-Key: key-0123456789-abc", body.len()));
    let leaving = leaving.send(&body);
    gate.await_writer();
    drop(leaving);
    gate.open();
    eventually("a replay", || {
        service.request("POST", PROCESS).key("key-0123456789-abc").send(&body).header("Idempotency-Replayed")
            == Some("true")
    });
    assert_eq!(stored(&db), rows("a", 2));
}

#[test]
fn a_signal_lets_requests_under_way_finish() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[("ETL_JOB_INTAKE_ENABLED", "true")]);
    let (mut idle, gate) = (Wire::open(&service), Gate::before_commit(&db));
    let mut writing = Wire::announce(&service, 100).send(&padded("a", 100));
    gate.await_writer();
    let sending = Wire::announce(&service, 100);
    service.process.signal(Signal::TERM);
    assert_eq!(idle.status(), "closed");

    gate.open();
    assert_eq!([writing.status(), sending.send(&padded("b", 100)).status()], ["200"; 2]);
    service.process.wait().expect_code(0);
    assert_eq!(stored(&db), [rows("a", 1), rows("b", 1)].concat());
}
