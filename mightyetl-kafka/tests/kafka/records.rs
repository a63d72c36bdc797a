use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, ErrorKind, Op, Table, TableName, Type};
use mightyetl_test_servers::unique;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn k3_a_key_lands_where_java_puts_it() {
    let (name, table) = (unique("murmur"), table("s", "t"));
    let mut batch = inserts(&table, 1..2, "a");
    batch.push(Op::Read, &table, 3, ["1", "b"]).unwrap();
    deliver(target().partitions(17), &name, &batch).await.unwrap();
    let places: Vec<_> =
        read(&format!("{name}.s.t")).into_iter().map(|record| (record.key.unwrap(), record.partition)).collect();
    assert_eq!(places, vec![(r#"{"id":1}"#.into(), 2_090_714_916 % 17); 2]);
}

#[tokio::test]
async fn k4_an_oversized_record_stops_with_its_place_and_passes_once_there_is_room() {
    let (name, table) = (unique("large"), table("s", "t"));
    let batch = inserts(&table, 41..42, &"secret".repeat(2_000_000));
    let error = deliver(target(), &name, &batch).await.unwrap_err();
    assert_eq!((error.kind(), error.table(), error.position()), (ErrorKind::Record, Some("s.t"), Some("key id=41")));
    let text = error.to_string();
    assert!(text.contains("of 12000") && text.contains("limit of 1000000") && text.contains("keyed by id"), "{text}");
    assert!(!text.contains("secret"));
    assert_eq!(open(&mut target(), &name).await, Default::default());

    let roomy = || target().property("message.max.bytes", 13_000_000);
    let error = deliver(roomy(), &name, &batch).await.unwrap_err();
    assert!(error.cause().contains("limit of 1048588"), "the topic's own limit counts too: {error}");
    let name = unique("roomy");
    deliver(roomy(), &name, &batch).await.unwrap();
    assert_eq!(ids(&read(&format!("{name}.s.t"))), [41]);
}

#[tokio::test]
async fn k6_deletes_and_changes_of_key_leave_tombstones() {
    let table = table("s", "t");
    let mut batch = Batch::new("log");
    batch.push(Op::Delete, &table, 1, ["1".into(), Cell::Unchanged]).unwrap();
    batch.push(Op::Update, &table, 2, ["2".into(), Cell::Unchanged, "3".into(), "a".into()]).unwrap();
    batch.push(Op::Update, &table, 3, ["3", "a", "4", "a"]).unwrap();
    batch.push(Op::Update, &table, 4, ["4", "a", "4", "b"]).unwrap();
    let expected = [
        r#"{"id":1} d"#,
        r#"{"id":1} tombstone"#,
        r#"{"id":2} d __debezium.newkey={"id":3}"#,
        r#"{"id":2} tombstone __debezium.newkey={"id":3}"#,
        r#"{"id":3} c __debezium.oldkey={"id":2}"#,
        r#"{"id":3} d __debezium.newkey={"id":4}"#,
        r#"{"id":3} tombstone __debezium.newkey={"id":4}"#,
        r#"{"id":4} c __debezium.oldkey={"id":3}"#,
        r#"{"id":4} u"#,
    ];
    for tombstones in [true, false] {
        let name = unique("tomb");
        deliver(target().partitions(1).tombstones(tombstones), &name, &batch).await.unwrap();
        let seen = read(&format!("{name}.s.t")).into_iter().map(|record| {
            let op =
                record.value.as_ref().map_or("tombstone".into(), |_| record.json()["op"].as_str().unwrap().to_owned());
            let headers = record.headers.into_iter().map(|(name, value)| format!(" {name}={}", value.unwrap()));
            format!("{} {op}{}", record.key.unwrap(), headers.collect::<String>())
        });
        let expected: Vec<_> = expected.into_iter().filter(|line| tombstones || !line.contains("tombstone")).collect();
        assert_eq!(seen.collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn k7_truncates_and_rows_without_a_key_are_published() {
    let keyless = Arc::new(Table::clone(&table("s", "t")).with_key([]));
    let mut batch = inserts(&keyless, 0..1, "a");
    batch.push(Op::Truncate, &keyless, 2, [""; 0]).unwrap();
    for (truncates, expected) in [(true, json!([[null, "c"], [null, "t"]])), (false, json!([[null, "c"]]))] {
        let name = unique("keyless");
        deliver(target().truncates(truncates), &name, &batch).await.unwrap();
        let seen = read(&format!("{name}.s.t")).into_iter().map(|record| json!([record.key, record.json()["op"]]));
        assert_eq!(seen.collect::<serde_json::Value>(), expected);
    }
}

#[tokio::test]
async fn k7_a_truncate_has_its_place_in_every_partition() {
    let (name, keyed) = (unique("emptied"), table("s", "t"));
    let mut batch = inserts(&keyed, 0..30, "before");
    batch.push(Op::Truncate, &keyed, 31, [""; 0]).unwrap();
    batch.push(Op::Insert, &keyed, 32, ["7", "after"]).unwrap();
    deliver(target().partitions(3), &name, &batch).await.unwrap();
    let (mut left, mut truncates) = (Vec::<Record>::new(), 0);
    for record in read(&format!("{name}.s.t")) {
        if record.json()["op"] == "t" {
            left.retain(|kept| kept.partition != record.partition);
            truncates += 1;
        } else {
            left.push(record);
        }
    }
    assert_eq!((truncates, ids(&left)), (3, vec![7]));
}

#[tokio::test]
async fn schema_changes_are_announced_and_create_their_topics() {
    let (name, old) = (unique("schema"), table("s", "t"));
    let mut new = Table::clone(&old);
    new.columns.push(Column::new("count", Type::Int32).required());
    (new.columns[2].declared_type, new.columns[2].default) = ("integer".into(), Some("5".into()));
    new.columns[2].backfill = Some("4".into());
    let (new, mut batch) = (Arc::new(new), inserts(&old, 0..1, "a"));
    batch.push(Op::Schema, &new, 2, [""; 0]).unwrap();
    batch.push(Op::Insert, &new, 3, ["1", "b", "5"]).unwrap();
    batch.push(Op::Insert, &old, 4, ["2", "c"]).unwrap();
    batch.push(Op::Schema, &table("s", "empty"), 5, [""; 0]).unwrap();
    batch.push(Op::Message, Table::messages(), 6, ["audit", "\\x6869"]).unwrap();
    batch.push(Op::Ready, &new, 7, [""; 0]).unwrap();
    batch.push(Op::Drop, &Arc::new(Table::new(old.name.clone(), [])), 8, [""; 0]).unwrap();
    deliver(target().partitions(1), &name, &batch).await.unwrap();

    assert_eq!(read(&format!("{name}.schema-changes"))[2].json()["columns"], json!([]));
    assert_eq!(topics(&format!("{name}.s.")), [(format!("{name}.s.empty"), 1), (format!("{name}.s.t"), 1)]);
    let rows: Vec<_> =
        read(&format!("{name}.s.t")).iter().map(|record| record.json()["after"]["count"].as_i64()).collect();
    assert_eq!(rows, [None, Some(5), None]);
    let change = &read(&format!("{name}.schema-changes"))[0];
    let event = change.json();
    assert_eq!(change.key.as_deref(), Some(r#"{"schema":"s","table":"t"}"#));
    assert_eq!(
        event["columns"][2],
        json!({"name": "count", "type": "integer", "nullable": false, "default": "5", "backfill": "4"})
    );
    assert_eq!(json!([event["key"], event["table"], event["source"]["name"]]), json!([["id"], "t", name]));
    let message = &read(&format!("{name}.message"))[0];
    assert_eq!(message.key.as_deref(), Some(r#"{"prefix":"audit"}"#));
    assert_eq!(message.json()["message"], json!({"prefix": "audit", "content": "aGk="}));
}

#[tokio::test]
async fn published_records_go_to_their_own_topic_as_they_are() {
    let name = unique("outbox");
    let columns = [("topic", Type::Text), ("key", Type::Text), ("payload", Type::Bytes), ("kind", Type::Text)];
    let outbox = Arc::new(Table::new(TableName::new("s", "outbox"), columns.map(|(name, ty)| Column::new(name, ty))));
    let to = |topic: Option<&str>| {
        let mut batch = Batch::new("log");
        batch.push(Op::Publish, &outbox, 1, [topic, Some("k"), Some("\\x6869"), Some("paid")]).unwrap();
        batch.push(Op::Publish, &outbox, 2, [topic, Some(""), None, None]).unwrap();
        batch.push(Op::Publish, &outbox, 3, [topic, None, Some("\\x"), Some("")]).unwrap();
        batch
    };
    deliver(target().partitions(1), &name, &to(Some(&name))).await.unwrap();
    let seen = read(&name).into_iter().map(|record| json!([record.key, record.value, record.headers]));
    let expected = json!([["k", "hi", [["kind", "paid"]]], ["", null, [["kind", null]]], [null, "", [["kind", ""]]]]);
    assert_eq!(seen.collect::<serde_json::Value>(), expected);

    for topic in [None, Some("a secret"), Some(".."), Some(&*checkpoint_topic(&name))] {
        let error = deliver(target(), &name, &to(topic)).await.unwrap_err();
        assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("topic")));
        assert!(!error.to_string().contains("secret"));
    }
}
