//! What the target writes, as Confluent's client reads it.

use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, ErrorKind, Op, Table, TableName, Type};
use mightyetl_test_servers::unique;

use super::{avro, python};
use crate::support::*;

fn with(columns: impl IntoIterator<Item = Column>) -> Arc<Table> {
    let id = Column::new("id", Type::Int32).required();
    Table::new(TableName::new("s", "t"), [id].into_iter().chain(columns)).with_key([0]).into()
}

fn insert<'a>(table: &Arc<Table>, cells: impl IntoIterator<Item = &'a str>) -> Batch {
    let mut batch = Batch::new("log");
    batch.push(Op::Insert, table, 1, cells).unwrap();
    batch
}

#[tokio::test]
async fn confluents_client_reads_every_type() {
    let array = |element: Type| Type::Array { element: element.into(), delimiter: b',' };
    let other = |name: &str| Type::Other(name.into());
    let many = format!("{{{}}}", ["7"; 100].join(","));
    let cases = [
        (Type::Bool, "t", "True"),
        (Type::Int16, "-32768", "-32768"),
        (Type::Int64, "-9223372036854775808", "-2**63"),
        (Type::Float32, "-Infinity", "-math.inf"),
        (Type::Float32, "1.5", "1.5"),
        (Type::Float64, "1e-300", "1e-300"),
        (
            Type::Decimal(Some((40, 2))),
            "-12345678901234567890123456789012.30",
            "Decimal('-12345678901234567890123456789012.30')",
        ),
        (Type::Decimal(Some((3, -2))), "12300", "bytes([123])"),
        (Type::Decimal(None), "1.5", "{'scale': 1, 'value': bytes([15])}"),
        (array(Type::Decimal(None)), "{NULL,2}", "[None, {'scale': 0, 'value': bytes([2])}]"),
        (Type::Money { scale: 2 }, "12.34", "Decimal('12.34')"),
        (Type::Text, "é\"\n😀", "'é\"\\n😀'"),
        (Type::Bytes, "\\x00ff", "bytes([0, 255])"),
        (Type::Bits { length: Some(9), varying: false }, "100000001", "bytes([1, 1])"),
        (Type::Date, "1969-12-31", "-1"),
        (Type::Time { precision: 3 }, "00:00:01.5", "1500"),
        (Type::Timestamp { precision: 6 }, "1970-01-01 00:00:01", "1000000"),
        (Type::TimestampTz { precision: 6 }, "2024-05-01 10:00:00+00", "'2024-05-01T10:00:00.000000Z'"),
        (Type::Interval, "1 day", "86400000000"),
        (Type::Json, "{\"a\": 1}", "'{\"a\": 1}'"),
        (Type::Enum { labels: vec!["a b".into()] }, "a b", "'a b'"),
        (array(Type::Text), "{\"a\\\"😀\",NULL}", "['a\"😀', None]"),
        (array(Type::Bytes), "{\"\\\\x\",\"\\\\x01\",\"\\\\x010203\"}", "[b'', bytes([1]), bytes([1, 2, 3])]"),
        (array(Type::Int32), "{}", "[]"),
        (array(Type::Int32), &many, "[7] * 100"),
        (other("vector"), "[1,0.5]", "[1.0, 0.5]"),
        (other("sparsevec"), "{1:0.5}/5", "{'dimensions': 5, 'vector': [{'key': 1, 'value': 0.5}]}"),
        (other("point"), "(0,0)", "{'x': 0, 'y': 0, 'wkb': bytes([1, 1] + [0] * 19), 'srid': None}"),
    ];
    let table = with(cases.iter().enumerate().map(|(at, (ty, ..))| Column::new(format!("c{at}"), ty.clone())));
    let mut batch = insert(&table, ["1"].into_iter().chain(cases.iter().map(|case| case.1)));
    batch.push(Op::Insert, &table, 2, ["2".into()].into_iter().chain(cases.iter().map(|_| Cell::Null))).unwrap();
    let name = unique("avro");
    deliver(avro(), &name, &batch).await.unwrap();
    let expected = cases.map(|case| case.2).join(", ");
    let program = r#"
full, empty = (list(value["after"].values()) for _, value, _ in consume(f"{NAME}.s.t"))
same(full, [1, *EXPECTED])
same(empty, [2] + [None] * len(EXPECTED))
types = [field["type"][1] for field in latest(f"{NAME}.s.t-value")["fields"][0]["type"][1]["fields"][1:]]
same(types[1], {"type": "int", "connect.type": "int16"})
same(types[6], {
    "type": "bytes", "logicalType": "decimal", "scale": 2, "precision": 40, "connect.version": 1,
    "connect.name": "org.apache.kafka.connect.data.Decimal",
    "connect.parameters": {"scale": "2", "connect.decimal.precision": "40"},
})
same(types[14], {"type": "int", "connect.version": 1, "connect.name": "io.debezium.time.Date"})
"#;
    python(&name, &format!("EXPECTED = [{expected}]{program}"));
}

#[tokio::test]
async fn events_have_debeziums_subjects_and_names() {
    let columns = [Column::new("id", Type::Int32).required(), Column::new("first name", Type::Text).required()];
    let table = Arc::new(Table::new(TableName::new("s", "2024-items"), columns).with_key([0]));
    let keyless = Arc::new(Table::new(TableName::new("s", "log"), [Column::new("line", Type::Text)]));
    let mut batch = insert(&table, ["1", "a"]);
    batch.push(Op::Update, &table, 2, ["1".into(), Cell::Unchanged]).unwrap();
    batch.push(Op::Update, &table, 3, ["1", "a", "2", "b"]).unwrap();
    batch.push(Op::Delete, &table, 4, ["2".into(), Cell::Unchanged]).unwrap();
    batch.push(Op::Truncate, &table, 5, [""; 0]).unwrap();
    batch.push(Op::Message, Table::messages(), 6, ["audit", "\\x6869"]).unwrap();
    batch.push(Op::Insert, &keyless, 7, ["x"]).unwrap();
    let name = unique("avro");
    deliver(avro(), &name, &batch).await.unwrap();
    let program = r#"
topic, row = f"{NAME}.s.2024-items", lambda id, name: {"id": id, "first_name": name}
records = consume(topic)
same([(key and key["id"], value and (value["op"], value["before"], value["after"])) for key, value, _ in records], [
    (1, ("c", None, row(1, "a"))),
    (1, ("u", None, row(1, "__debezium_unavailable_value"))),
    (1, ("d", row(1, "a"), None)), (1, None), (2, ("c", None, row(2, "b"))),
    (2, ("d", row(2, None), None)), (2, None),
    (None, ("t", None, None)),
])
same(records[4][2], {"__debezium.oldkey": b'{"id":1}'})
first = records[0][1]
same([first["source"][field] for field in ("name", "table", "snapshot")], [NAME, "2024-items", "false"])
same((first["ts_ns"] // 10**6, first["ts_us"] // 1000, first["transaction"]), (first["ts_ms"], first["ts_ms"], None))

namespace = f"{NAME}.s._2024_items"
same(latest(f"{topic}-key"), {**record("Key", id="int"), "namespace": namespace, "connect.name": f"{namespace}.Key"})
envelope = latest(f"{topic}-value")
same((envelope["name"], envelope["namespace"], envelope["connect.version"]), ("Envelope", namespace, 2))
same(envelope["fields"][1], {"name": "after", "type": ["null", "Value"], "default": None})

[(key, value, _)] = consume(f"{NAME}.message")
same((key, value["op"], value["message"]), ({"prefix": "audit"}, "m", {"prefix": "audit", "content": b"hi"}))
same([(key, value["after"]) for key, value, _ in consume(f"{NAME}.s.log")], [(None, {"line": "x"})])
same([subject for subject in registry.get_subjects() if subject.startswith(f"{NAME}.s.log")], [f"{NAME}.s.log-value"])
"#;
    python(&name, program);
}

#[tokio::test]
async fn an_added_column_is_a_new_version_and_an_incompatible_one_stops_with_the_reason() {
    let name = unique("avro");
    let count = |ty| Column::new("count", ty).required();
    let (first, mut second) = (with([]), Arc::unwrap_or_clone(with([count(Type::Int32)])));
    second.columns[0].default = Some("5".into());
    let mut batch = insert(&first, ["1"]);
    batch.push(Op::Schema, &second.clone().into(), 2, [""; 0]).unwrap();
    batch.push(Op::Insert, &second.into(), 3, ["2", "7"]).unwrap();
    // The second time, as a replay does, it goes back to the first version.
    for _ in 0..2 {
        deliver(avro(), &name, &batch).await.unwrap();
    }

    let retyped = with([count(Type::Bool)]);
    let error = deliver(avro(), &name, &insert(&retyped, ["3", "t"])).await.unwrap_err();
    assert_eq!((error.kind(), error.table()), (ErrorKind::Fatal, Some("s.t")));
    assert!(error.cause().contains(&format!("{name}.s.t-value incompatible: Incompatible artifact")), "{error}");
    let problems = listing(&name, &[retyped], avro()).check().await;
    assert!(matches!(&problems[..], [problem] if problem.cause().contains("incompatible")), "{problems:?}");
    assert!(listing(&name, &[with([count(Type::Int64)]), table("s", "new")], avro()).check().await.is_empty());

    let program = r#"
topic = f"{NAME}.s.t"
same((registry.get_versions(f"{topic}-value"), registry.get_versions(f"{topic}-key")), ([1, 2], [1]))
rows = [value["after"] for _, value, _ in consume(topic, latest(f"{topic}-value"))]
same(rows, [{"id": 1, "count": None}, {"id": 2, "count": 7}] * 2)
"#;
    python(&name, program);
}

#[tokio::test]
async fn what_avro_cannot_hold_is_refused() {
    let name = unique("avro");
    let nested = with([Column::new("v", Type::Array { element: Type::Int32.into(), delimiter: b',' })]);
    let error = deliver(avro(), &name, &insert(&nested, ["1", "{{1}}"])).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.column(), error.remedy()),
        (ErrorKind::Record, Some("v"), Some("set `format: debezium`"))
    );
    let error = deliver(avro(), &name, &insert(&nested, ["2147483648", "{}"])).await.unwrap_err();
    assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("id")));

    let twins = with(["a b", "a-b"].map(|name| Column::new(name, Type::Text)));
    let error = deliver(avro(), &name, &insert(&twins, ["1", "", ""])).await.unwrap_err();
    assert_eq!(error.cause(), r#"the columns "a b" and "a-b" would both be a_b in Avro"#);
    assert!(read(&format!("{name}.s.t")).is_empty());
}
