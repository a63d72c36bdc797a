//! Capture and the replica, as the service runs them.

use std::net::TcpListener;

use mightyetl_test_servers::{Database, Kafka, Postgres, Proxy, eventually, unique};
use serde_json::{Value, json};

use super::support::Service;
use crate::consumer::events;

/// A source with one row. `name` is its slot, its publication and its topic prefix.
struct Scene {
    source: Database,
    name: String,
}

impl Scene {
    fn new() -> Self {
        let source = Postgres::shared().database();
        source.execute(
            "CREATE TABLE item (id int PRIMARY KEY, price numeric(6,2)); INSERT INTO item VALUES (1, 12.34);
            CREATE TABLE item_old (id int PRIMARY KEY); INSERT INTO item_old VALUES (1)",
        );
        Self { source, name: unique("cdc") }
    }

    fn serve(&self, more: &[(&str, &str)]) -> Service {
        let brokers = Kafka::shared().brokers();
        let mut variables = vec![("KAFKA_BOOTSTRAP_SERVERS", &*brokers), ("CDC_TABLE_INCLUDE_LIST", "public.item")];
        variables.extend(["CDC_SLOT_NAME", "CDC_PUBLICATION_NAME", "CDC_TOPIC_PREFIX"].map(|name| (name, &*self.name)));
        Service::start(&self.source, &[&variables, more].concat())
    }

    fn topic(&self, table: &str) -> Vec<Value> {
        events(Kafka::shared(), &format!("{}.public.{table}", self.name))
    }

    /// Waits for as many row events as `expected` has, such as `c2` for the insert of id 2, and compares them sorted.
    #[track_caller]
    fn expect(&self, table: &str, expected: &[&str]) {
        let brief = |event: &Value| {
            let (event, op) = (&event["payload"], event["payload"]["op"].as_str().unwrap());
            (op != "t").then(|| format!("{op}{}", event[if op == "d" { "before" } else { "after" }]["id"]))
        };
        let mut found = Vec::new();
        eventually("the events", || {
            found = self.topic(table).iter().filter_map(brief).collect();
            found.len() >= expected.len()
        });
        found.sort();
        assert_eq!(found, expected);
    }

    fn published(&self) -> String {
        self.source.value(&format!(
            "SELECT coalesce(string_agg(tablename, ' ' ORDER BY tablename), '') FROM pg_publication_tables
            WHERE pubname = '{}' AND tablename LIKE 'item%'",
            self.name
        ))
    }
}

fn status(service: &Service) -> Value {
    service.get("/api/cdc/status").expect(200).json()
}

#[track_caller]
fn order(service: &Service, verb: &str) {
    let expected = if verb == "stop" { "CDC process stopped" } else { "CDC process started" };
    assert_eq!(service.post(&format!("/api/cdc/{verb}"), "").expect(200).body, expected);
}

#[test]
fn a_fresh_start_copies_and_later_ones_resume() {
    let scene = Scene::new();
    let service = scene.serve(&[("CDC_CANONICAL_MAP_ENABLED", "true")]);
    let idle = status(&service);
    assert_eq!(
        json!([idle["running"], idle["replicationSlot"]["found"], idle["lastFailure"]]),
        json!([false, false, null])
    );
    assert_eq!([&idle["includeSchemaChanges"], &idle["replicaTables"]], ["true", "processed_data"]);
    assert_eq!(idle["registeredSources"], service.get("/api/cdc/sources").json());
    assert_eq!(idle["registeredTargets"], service.get("/api/cdc/targets").json());

    service.post("/auth/signup", r#"{"username":"noor","password":"another long password"}"#);
    let as_user = |method, path| service.request(method, path).basic("noor", "another long password").send("");
    as_user("GET", "/api/cdc/status").expect(200);
    for path in ["/api/cdc/start", "/api/cdc/stop"] {
        as_user("POST", path).expect(403);
        service.request("POST", path).anonymous().send("").expect(401);
    }

    let at_once = |verb| std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| order(&service, verb))));
    at_once("start");
    let running = status(&service);
    assert!(running["running"] == true && running["replicationSlot"]["flushLagBytes"].is_u64(), "{running}");
    scene.source.execute("INSERT INTO item VALUES (2, 1)");
    scene.expect("item", &["c2", "r1"]);
    let copied = scene.topic("item").into_iter().find(|event| event["payload"]["op"] == "r").unwrap();
    assert!(copied["schema"].is_object() && copied["payload"]["after"]["price"] == "BNI=", "{copied}");
    assert_eq!(scene.published(), "item");

    at_once("stop");
    let stopped = status(&service);
    assert_eq!(json!([stopped["running"], stopped["canonicalMapSuccess"]]), json!([false, 2]));
    scene.source.execute("DELETE FROM item WHERE id = 1");
    order(&service, "start");
    scene.expect("item", &["c2", "d1", "r1"]);

    // A lost slot is a gap, which only an explicit request passes.
    service.post("/api/cdc/start?again=kafka", "").expect(409);
    order(&service, "stop");
    let drop_slot = format!("SELECT pg_drop_replication_slot('{}')", scene.name);
    eventually("the slot to be free", || scene.source.try_query(&drop_slot).is_ok());
    assert!(service.post("/api/cdc/start", "").expect(500).body.contains("POST /api/cdc/start?again=kafka"));
    order(&service, "start?again=kafka");
    scene.expect("item", &["c2", "d1", "r1", "r2"]);
    assert!(scene.topic("item").iter().any(|event| event["payload"]["op"] == "t"));
}

#[test]
fn the_java_slot_is_taken_over_without_a_snapshot() {
    let scene = Scene::new();
    let name = &scene.name;
    scene.source.execute(&format!(
        "CREATE TABLE item_new (id int PRIMARY KEY); INSERT INTO item_new VALUES (7);
        CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE item_part PARTITION OF part DEFAULT;
        CREATE PUBLICATION {name} FOR TABLE item, item_old, item_part;
        SELECT pg_create_logical_replication_slot('{name}', 'pgoutput');
        INSERT INTO item VALUES (2, 1); INSERT INTO part VALUES (5)"
    ));
    let tables = ("CDC_TABLE_INCLUDE_LIST", r"public\.item, public\.item_(new|part)");
    let settings = [tables, ("CDC_AUTOSTART", "true"), ("CDC_INCLUDE_SCHEMA_CHANGES", "false")];
    let service = scene.serve(&settings);
    scene.expect("item", &["c2"]);
    scene.expect("item_part", &["c5"]);
    // The slot has nothing of a table that was not published, so that one is copied.
    scene.expect("item_new", &["r7"]);
    assert_eq!(scene.published(), "item item_new item_old item_part");

    service.process.terminate().expect_code(0);
    scene.source.execute("INSERT INTO item VALUES (3, 1)");
    let service = scene.serve(&settings);
    scene.expect("item", &["c2", "c3"]);
    assert!(events(Kafka::shared(), &format!("{name}.schema-changes")).is_empty());
    eventually("health", || service.get("/actuator/health").status == 200);
    order(&service, "stop");
    service.get("/actuator/health").expect(503);
}

#[test]
fn the_signing_key_is_never_captured() {
    let scene = Scene::new();
    scene.source.execute("CREATE TABLE etl_signing_keys (version int PRIMARY KEY)");
    let service = scene.serve(&[("CDC_TABLE_INCLUDE_LIST", r"public\.(item|etl_s.*)")]);
    order(&service, "start");
    scene.expect("item", &["r1"]);
    assert_eq!(scene.published(), "item");
}

#[test]
fn the_publication_mode_decides_what_is_published() {
    for (mode, published) in [("all_tables", "item item_old"), ("no_tables", "")] {
        let scene = Scene::new();
        let service = scene.serve(&[("CDC_PUBLICATION_AUTOCREATE_MODE", mode)]);
        order(&service, "start");
        eventually("capture to catch up", || status(&service)["caughtUp"] == true);
        assert_eq!(scene.published(), published);
        if mode == "no_tables" {
            scene.source.execute(&format!("ALTER PUBLICATION {} ADD TABLE item", scene.name));
        }
        scene.expect("item", &["r1"]);
        assert!(scene.topic("item_old").is_empty());
    }
}

#[test]
fn the_status_tells_of_a_failure_and_comes_when_the_database_is_silent() {
    let scene = Scene::new();
    let proxy = Proxy::to(scene.source.server().port());
    let service =
        scene.serve(&[("CDC_PUBLICATION_AUTOCREATE_MODE", "disabled"), ("PGPORT", &proxy.port().to_string())]);
    assert!(service.post("/api/cdc/start", "").expect(500).body.contains("CREATE PUBLICATION"));
    let failed = status(&service);
    assert_eq!(json!([failed["running"], failed["phase"]]), json!([false, "failed"]));
    assert!(failed["lastFailure"].as_str().unwrap().contains("does not exist"));
    service.get("/actuator/health").expect(503);

    scene.source.execute(&format!("CREATE PUBLICATION {} FOR TABLE item", scene.name));
    order(&service, "start");
    scene.expect("item", &["r1"]);
    proxy.silence();
    let silent = status(&service);
    assert_eq!(silent["replicationSlot"]["error"], "query_failed");
    assert!(!silent.to_string().contains(scene.source.server().password()));
    order(&service, "stop");
}

#[test]
fn a_start_without_a_broker_says_so_and_keeps_trying_until_it_is_stopped() {
    let (scene, silent) = (Scene::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let service = scene.serve(&[("KAFKA_BOOTSTRAP_SERVERS", &silent.local_addr().unwrap().to_string())]);
    service.post("/api/cdc/start", "").expect(503);
    eventually("the cause", || status(&service)["lastFailure"].is_string());
    let trying = status(&service);
    assert_eq!(json!([trying["running"], trying["replicationSlot"]["found"]]), json!([false, false]));
    service.get("/actuator/health").expect(503);
    order(&service, "stop");
    assert_eq!(status(&service)["phase"], "stopped");
}

#[test]
fn a_replica_joins_later_follows_what_is_allowed_and_never_holds_kafka_up() {
    let (scene, replica) = (Scene::new(), Postgres::shared().database());
    order(&scene.serve(&[]), "start");
    replica.execute("CREATE TABLE item (id int PRIMARY KEY, price numeric(6,2)); INSERT INTO item VALUES (1, 0)");
    let port = replica.server().port().to_string();
    let serve = |more: &[(&str, &str)]| {
        let settings = [
            ("CDC_AUTOSTART", "true"),
            ("REPLICA_ENABLED", "true"),
            ("REPLICA_TABLES", "item,item_old"),
            ("REPLICA_PGHOST", "127.0.0.1"),
            ("REPLICA_PGPORT", &port),
            ("REPLICA_PGDATABASE", replica.name()),
            ("REPLICA_PGUSER", "postgres"),
            ("REPLICA_PGPASSWORD", replica.server().password()),
            ("REPLICA_DDL_ENABLED", "true"),
        ];
        scene.serve(&[&settings, more].concat())
    };
    let rows = "SELECT * FROM item ORDER BY id";
    let await_equal = || eventually("the replica to be equal", || replica.query(rows) == scene.source.query(rows));
    let await_refusal = |service: &Service, statement: &str| {
        eventually("the replica to stop", || status(service)["replica"]["phase"] == "failed");
        let status = status(service);
        assert!(status["replica"]["lastFailure"].as_str().unwrap().contains(statement), "{status}");
    };

    let service = serve(&[("REPLICA_DDL_ALLOWED_PREFIXES", "CREATE TABLE")]);
    await_equal();
    eventually("the replica to catch up", || status(&service)["replica"]["caughtUp"] == true);
    assert_eq!(replica.value("SELECT to_regclass('item_old') IS NULL"), "t", "it is not captured");
    scene.source.execute("ALTER TABLE item ADD note text; INSERT INTO item VALUES (2, 1, 'kept')");
    await_refusal(&service, "ADD COLUMN");
    scene.source.execute("INSERT INTO item VALUES (3, 1)");
    eventually("Kafka to go on", || scene.topic("item").iter().any(|event| event["payload"]["after"]["id"] == 3));
    drop(service);

    let service = serve(&[]);
    await_equal();
    scene.source.execute("ALTER TABLE item DROP note; INSERT INTO item VALUES (4, 1)");
    await_refusal(&service, "DROP COLUMN");
    assert_eq!(replica.value("SELECT note FROM item WHERE id = 2"), "kept");
    drop(service);

    let _service = serve(&[("REPLICA_DDL_ALLOW_DESTRUCTIVE", "true")]);
    await_equal();
}
