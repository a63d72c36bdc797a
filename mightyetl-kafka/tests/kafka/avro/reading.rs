//! What the source makes of Avro: Confluent's client's, our target's, and damaged records.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mightyetl_core::testkit::{Recorded, Recorder};
use mightyetl_core::{Batch, Cell, Column, DeadLetters, ErrorKind, Op, Pipeline, Table, TableName, Type};
use mightyetl_kafka::{KafkaLetters, KafkaSource, RecordFormat};
use mightyetl_test_servers::{Apicurio, unique};
use serde_json::{Value, json};

use super::registry::stand_in;
use super::{avro, python};
use crate::support::*;

fn source(name: &str, registry: &str) -> KafkaSource {
    KafkaSource::new(brokers()).topic_prefix(name).format(RecordFormat::Avro).schema_registry(registry)
}

fn pipeline(name: &str, registry: &str, recorder: &Recorder) -> Pipeline {
    Pipeline::new(&format!("{name}_reader"), source(name, registry)).to(recorder.clone()).until_caught_up()
}

fn rows(recorder: &Recorder) -> Vec<Recorded> {
    recorder.changes().into_iter().filter(|change| !matches!(change.op, Op::Schema | Op::Ready)).collect()
}

async fn changes(name: &str, registry: &str) -> Vec<Recorded> {
    let recorder = Recorder::default();
    pipeline(name, registry, &recorder).run().await.unwrap();
    rows(&recorder)
}

fn cells(row: &[Option<String>]) -> Vec<&str> {
    row.iter().map(|cell| cell.as_deref().unwrap_or("NULL")).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_that_confluents_client_writes_becomes_a_column() {
    let moment = "datetime.datetime(2024, 5, 1, 10, 0, 0, 123000";
    let (utc, local) = (format!("{moment}, datetime.timezone.utc)"), format!("{moment})"));
    let cases = [
        ("'boolean'", "True", "t"),
        ("'long'", "-2**63", "-9223372036854775808"),
        ("'float'", "0.1", "0.1"),
        ("'double'", "math.nan", "NaN"),
        ("'string'", "'é\"\\n😀'", "é\"\n😀"),
        ("'bytes'", "bytes([0, 255])", "\\x00ff"),
        ("'null'", "None", "NULL"),
        ("['string', 'null']", "None", "NULL"),
        ("{'type': 'fixed', 'name': 'Two', 'size': 2}", "b'ab'", "\\x6162"),
        ("{'type': 'enum', 'name': 'Suit', 'symbols': ['A', 'B']}", "'B'", "B"),
        (
            "logical('bytes', 'decimal', precision=30, scale=2)",
            "Decimal('-123456789012345678901.50')",
            "-123456789012345678901.50",
        ),
        ("logical('fixed', 'decimal', name='D', size=8, precision=9, scale=3)", "Decimal('-0.001')", "-0.001"),
        ("logical('string', 'uuid')", "uuid.UUID(int=1)", "00000000-0000-0000-0000-000000000001"),
        ("logical('int', 'date')", "datetime.date(1969, 12, 31)", "1969-12-31"),
        ("logical('int', 'time-millis')", "datetime.time(10, 0, 0, 500000)", "10:00:00.5"),
        ("logical('long', 'time-micros')", "datetime.time(10, 0, 0, 1)", "10:00:00.000001"),
        ("logical('long', 'timestamp-millis')", &utc, "2024-05-01 10:00:00.123+00"),
        ("logical('long', 'timestamp-micros')", &utc, "2024-05-01 10:00:00.123+00"),
        ("logical('long', 'local-timestamp-millis')", &local, "2024-05-01 10:00:00.123"),
        (
            "logical('fixed', 'duration', name='Span', size=12)",
            "bytes([14, 0, 0, 0, 3, 0, 0, 0, 5, 0, 0, 0])",
            "1 year 2 mons 3 days 00:00:00.005",
        ),
        ("{'type': 'array', 'items': ['null', 'string']}", "['a b', None]", "{\"a b\",NULL}"),
        (
            "{'type': 'map', 'values': logical('int', 'date')}",
            "{'k': datetime.date(2024, 5, 1)}",
            r#"{"k":"2024-05-01"}"#,
        ),
        ("['int', 'string']", "'1'", "\"1\""),
        ("record('Link', next=['null', 'Link'])", "{'next': {'next': None}}", r#"{"next":{"next":null}}"#),
        ("{'type': 'array', 'items': 'Link'}", "[{'next': None}]", r#"[{"next":null}]"#),
    ];
    let listed = cases.map(|(ty, value, _)| format!("({ty}, {value})")).join(", ");
    let program = r#"
types, values = ({f"c{at}": case[part] for at, case in enumerate(CASES)} for part in (0, 1))
key, first = record("things.Key", id="int"), record("Row", id="int", **types)
produce(f"{NAME}.things", key, first, [({"id": 1}, {"id": 1, **values})])
second = {**first, "fields": [*first["fields"], {"name": "added", "type": "int", "default": 0}]}
produce(f"{NAME}.things", key, second, [({"id": 2}, {"id": 2, **values, "added": 7}), ({"id": 1}, None)])
"#;
    let logical = "logical = lambda type, logical, **more: {'type': type, 'logicalType': logical, **more}";
    let name = unique("avro");
    python(&name, &format!("{logical}\nCASES = [{listed}]{program}"));

    let changes = changes(&name, &Apicurio::shared().url()).await;
    let [first, second, gone] = &changes[..] else { panic!("{changes:?}") };
    let expected = cases.map(|case| case.2);
    assert_eq!((cells(&first.after), &first.key[..]), ([&["1"], &expected[..]].concat(), &[0][..]));
    assert_eq!(cells(&second.after), [&["2"], &expected[..], &["7"]].concat());
    assert_eq!((gone.op, cells(&gone.before)[0]), (Op::Delete, "1"));
}

#[tokio::test(flavor = "multi_thread")]
async fn our_own_events_come_back_as_they_were() {
    let columns = [
        Column::new("id", Type::Int32).required(),
        Column::new("first name", Type::Text).required(),
        Column::new("price", Type::Decimal(Some((8, 2)))),
        Column::new("ratio", Type::Decimal(None)),
        Column::new("seen", Type::Timestamp { precision: 6 }),
        Column::new("at", Type::Other("point".into())),
        Column::new("sparse", Type::Other("sparsevec".into())),
    ];
    let table = Arc::new(Table::new(TableName::new("s", "2024-items"), columns).with_key([0]));
    let row = ["1", "a", "-12.30", "0.5", "2024-05-01 10:00:00.000001", "(1,2.5)", "{1:0.5}/5"];
    let unsent = |id| [Cell::from(id), Cell::Unchanged].into_iter().chain([Cell::Null; 5]);
    let mut batch = Batch::new("log");
    batch.push(Op::Schema, &table, 1, [""; 0]).unwrap();
    batch.push(Op::Insert, &table, 2, row).unwrap();
    batch.push(Op::Update, &table, 3, unsent("1")).unwrap();
    batch.push(Op::Delete, &table, 4, unsent("1")).unwrap();
    batch.push(Op::Message, Table::messages(), 5, ["audit", "\\x6869"]).unwrap();
    let name = unique("avro");
    deliver(avro(), &name, &batch).await.unwrap();

    let (messages, changes): (Vec<_>, Vec<_>) =
        changes(&name, &Apicurio::shared().url()).await.into_iter().partition(|change| change.op == Op::Message);
    let [inserted, updated, deleted] = &changes[..] else { panic!("{changes:?}") };
    assert_eq!(
        (&inserted.table, &*inserted.columns[1], cells(&inserted.after)),
        (&table.name, "first name", row.into())
    );
    assert_eq!((updated.op, &cells(&updated.after)[..3]), (Op::Update, &["1", Recorded::UNCHANGED, "NULL"][..]));
    assert_eq!((deleted.op, cells(&deleted.before)[0]), (Op::Delete, "1"));
    assert_eq!(messages.iter().map(|message| cells(&message.after)).collect::<Vec<_>>(), [["audit", "\\x6869"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn references_are_followed_an_outage_passes_and_bad_records_become_letters() {
    let name = unique("avro");
    let program = r#"
frame = lambda id, rest: bytes([0, 0, 0, 0, id]) + rest
values = [frame(1, b"\x02\x02a"), frame(1, b"\x04\x08a"), frame(2, b"\xff"), frame(3, b""), frame(1, b"\x06\x02c")]
produce(f"{NAME}.people", "int", "int", [(None, value) for value in values])
"#;
    python(&name, program);
    let is_up = AtomicBool::new(false);
    let registry = stand_in(move |path, _| {
        let stored = |schema: Value, references: &[&str]| {
            let references = references.iter().map(|it| json!({ "name": it, "subject": it, "version": 1 }));
            (200, json!({ "schema": schema.to_string(), "references": references.collect::<Vec<_>>() }))
        };
        let record =
            |name, fields: Value| json!({ "type": "record", "namespace": "app", "name": name, "fields": fields });
        match path {
            _ if path.contains("/ids/") && !is_up.swap(true, Ordering::Relaxed) => (503, Value::Null),
            "/schemas/types" => (200, json!(["AVRO"])),
            "/schemas/ids/1" => {
                let fields = json!([{ "name": "id", "type": "int" }, { "name": "home", "type": "app.Address" }]);
                stored(record("Person", fields), &["street/name", "address"])
            }
            "/subjects/address/versions/1" => {
                stored(record("Address", json!([{ "name": "street", "type": "Street" }])), &["street/name"])
            }
            "/subjects/street%2Fname/versions/1" => {
                stored(record("Street", json!([{ "name": "n", "type": "string" }])), &[])
            }
            "/schemas/ids/2" => (200, json!({ "schemaType": "PROTOBUF", "schema": "syntax = \"proto3\";" })),
            _ => (404, json!({ "error_code": 40403, "message": "Schema not found" })),
        }
    })
    .await;

    let recorder = Recorder::default();
    let error = pipeline(&name, &registry, &recorder).run().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Record && error.cause().contains("schema 1: it ends too soon"), "{error}");

    let letters = || DeadLetters::new(KafkaLetters::new(brokers()));
    pipeline(&name, &registry, &recorder).dead_letters(letters()).run().await.unwrap();
    let rows = rows(&recorder);
    let rows: Vec<_> = rows.iter().map(|row| cells(&row.after)).collect();
    assert_eq!(rows, [["1", r#"{"street":{"n":"a"}}"#], ["3", r#"{"street":{"n":"c"}}"#]]);
    let letters = read(&format!("mightyetl-dead-letters.{name}_reader"));
    for cause in
        ["it ends too soon", "schema 2: its type is PROTOBUF", "schema 3: the schema registry does not have it"]
    {
        assert!(letters.iter().any(|letter| letter.value.as_ref().is_some_and(|it| it.contains(cause))), "{letters:?}");
    }
}
