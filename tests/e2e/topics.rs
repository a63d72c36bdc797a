//! What reaches Kafka besides plain changes: outbox records, messages, schemas, and tables that start over.

use mightyetl_test_servers::{Database, Debezium, Kafka, Postgres, eventually, unique};
use serde_json::{Value, json};

use crate::consumer::{events, records};
use crate::support::{Job, kafka_target};

const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)";

/// Logical messages reach a slot from Postgres 14 on.
fn database_with_messages() -> Database {
    match Postgres::shared().version() {
        14.. => Postgres::shared().database(),
        _ => Postgres::builder().version(18).start().database(),
    }
}

fn job(db: &Database) -> Job {
    Job::postgres(&db.url(), "", &kafka_target(Kafka::shared(), "partitions: 1"))
}

fn catch_up(job: &Job) {
    job.run("run --until-caught-up").expect_code(0);
}

/// Each event of a table as its operation and the new row's id.
fn changes(prefix: &str, table: &str) -> Vec<String> {
    let id = |event: &Value| event["after"]["id"].as_u64().map(|id| id.to_string()).unwrap_or_default();
    let events = events(Kafka::shared(), &format!("{prefix}.public.{table}"));
    events.iter().map(|event| format!("{}{}", event["op"].as_str().unwrap(), id(event))).collect()
}

#[test]
fn an_outbox_routes_rows_and_messages() {
    let (db, kafka, prefix) = (database_with_messages(), Kafka::shared(), unique("events"));
    db.execute(&format!(
        r#"{ORDERS}; CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload jsonb);
        INSERT INTO outbox VALUES (1, 'order', 'k', '{{"copied": true}}')"#
    ));
    let job = Job::new(&format!(
        "extract:
  - {{ type: postgres, config: {{ url: \"{}\" }} }}
  - type: outbox
    config: {{ table: public.outbox, messages: out, topic_prefix: {prefix}., message_topic: {prefix}.whole }}
consume: [{}]",
        db.url(),
        kafka_target(kafka, "partitions: 1")
    ));
    catch_up(&job);
    db.execute(
        r#"BEGIN; INSERT INTO orders VALUES (2); INSERT INTO outbox VALUES (2, 'order', 'k', '{"n": 1.50}');
        UPDATE outbox SET payload = '0'; DELETE FROM outbox; COMMIT;
        BEGIN; INSERT INTO outbox VALUES (9, 'order', 'k', '9'); SELECT pg_logical_emit_message(true, 'out', '9'); ROLLBACK;
        SELECT pg_logical_emit_message(true, 'out', '{"id":3,"aggregatetype":"order","aggregateid":"k","payload":[3]}');
        SELECT pg_logical_emit_message(true, 'out', 'plain');
        INSERT INTO outbox VALUES (4, 'order', 'k', NULL); TRUNCATE outbox"#,
    );
    catch_up(&job);

    let shown = |topic: &str| -> Value {
        let records = records(kafka, &format!("{prefix}.{topic}"));
        records.iter().map(|record| json!([record.key, record.value, record.headers])).collect()
    };
    let expected = json!([
        ["k", r#"{"copied": true}"#, ["id=1"]],
        ["k", r#"{"n": 1.50}"#, ["id=2"]],
        ["k", "[3]", ["id=3"]],
        ["k", null, ["id=4"]],
    ]);
    assert_eq!((shown("order"), shown("whole")), (expected, json!([[null, "plain", []]])));
    assert_eq!(changes(&job.name, "orders"), ["r1", "c2"]);
    assert_eq!(changes(&job.name, "outbox"), [""; 0]);

    db.execute("INSERT INTO outbox VALUES (5, NULL, 'k', '\"private\"')");
    let stderr = job.run("run --until-caught-up").expect_code(1).stderr;
    assert!(stderr.contains("no topic (table public.outbox") && !stderr.contains("private"), "{stderr}");
}

#[test]
fn schema_changes_and_messages_have_topics_of_their_own() {
    let (db, kafka) = (database_with_messages(), Kafka::shared());
    db.execute(ORDERS);
    let job = job(&db);
    catch_up(&job);
    db.execute(
        "ALTER TABLE orders ADD note varchar(9); INSERT INTO orders VALUES (2, 'a');
         SELECT pg_logical_emit_message(true, 'audit', 'hello')",
    );
    catch_up(&job);

    let schemas = events(kafka, &format!("{}.schema-changes", job.name));
    let types = |event: &Value| event["columns"].as_array().unwrap().iter().map(|it| it["type"].clone()).collect();
    let schemas: Value = schemas.iter().map(|event| json!([event["table"], Value::Array(types(event))])).collect();
    assert_eq!(schemas, json!([["orders", ["integer"]], ["orders", ["integer", "character varying(9)"]]]));
    let messages = events(kafka, &format!("{}.message", job.name));
    let messages: Value = messages.iter().map(|event| event["message"].clone()).collect();
    assert_eq!(messages, json!([{"prefix": "audit", "content": "aGVsbG8="}]));
}

#[test]
fn a_copy_that_is_asked_for_between_runs_empties_and_refills_only_that_table() {
    let db = Postgres::shared().database();
    db.execute(&format!("{ORDERS}; {}", ORDERS.replace("orders", "others")));
    let job = job(&db);
    catch_up(&job);
    job.run("copy orders").expect_code(0);
    catch_up(&job);
    db.execute("INSERT INTO orders VALUES (2); INSERT INTO others VALUES (2)");
    catch_up(&job);
    assert_eq!(changes(&job.name, "orders"), ["r1", "t", "r1", "c2"]);
    assert_eq!(changes(&job.name, "others"), ["r1", "c2"]);
}

#[test]
fn p10_a_lost_slot_stops_the_run_with_the_command_that_recovers() {
    let db = Postgres::shared().database();
    db.execute(ORDERS);
    let job = job(&db);
    catch_up(&job);
    let drop_slot = format!("SELECT pg_drop_replication_slot('{}')", job.name);
    eventually("the slot to be free", || db.try_query(&drop_slot).is_ok());
    db.execute("UPDATE orders SET id = 2");

    let stderr = job.run("run").expect_code(1).stderr;
    let command = format!("`mightyetl run {} --again`", job.file().display());
    assert!(stderr.contains(&format!("slot {} is gone", job.name)) && stderr.contains(&command), "{stderr}");
    job.run("run --again --until-caught-up").expect_code(0);
    db.execute("INSERT INTO orders VALUES (3)");
    catch_up(&job);
    assert_eq!(changes(&job.name, "orders"), ["r1", "t", "r2", "c3"]);
}

#[test]
fn debeziums_slot_and_topics_are_taken_over_without_a_snapshot_or_a_gap() {
    let (db, kafka, prefix) = (Postgres::shared().database(), Kafka::shared(), unique("moved"));
    db.execute(ORDERS);
    let settings = [
        ("topic.prefix", prefix.as_str()),
        ("slot.name", &prefix),
        ("key.converter.schemas.enable", "false"),
        ("value.converter.schemas.enable", "false"),
    ];
    let debezium = Debezium::start(&db, kafka, &settings);
    db.execute("INSERT INTO orders SELECT generate_series(2, 9)");
    eventually("Debezium's records", || changes(&prefix, "orders").len() == 9);
    debezium.end_job();
    db.execute("INSERT INTO orders VALUES (10)");

    let options = format!("mode: follow, slot: {prefix}, publication: dbz_publication");
    let job = Job::postgres(&db.url(), &options, &kafka_target(kafka, &format!("topic_prefix: {prefix}")));
    catch_up(&job);
    db.execute("UPDATE orders SET id = id");
    catch_up(&job);

    let mut by_key = std::collections::BTreeMap::<_, Vec<_>>::new();
    for record in records(kafka, &format!("{prefix}.public.orders")) {
        let event: Value = serde_json::from_str(&record.value.unwrap()).unwrap();
        by_key.entry(record.key.unwrap()).or_default().push((record.partition, event["op"].clone()));
    }
    assert_eq!(by_key.len(), 10);
    for id in 1..=10 {
        let events = &by_key[&format!("{{\"id\":{id}}}")];
        assert!(events.iter().all(|(partition, _)| *partition == events[0].0), "row {id} changed its partition");
        let ops: String = events.iter().map(|(_, op)| op.as_str().unwrap()).collect();
        // What Debezium had published and not yet confirmed to the slot comes again.
        assert!(matches!((id, &*ops), (1, "ru") | (2..=10, "cu") | (2..=9, "ccu")), "row {id}: {ops}");
    }
    let dropped = job.run("drop").expect_code(0).stdout;
    assert!(dropped.contains("left slot") && dropped.contains("left publication"), "{dropped}");
}
