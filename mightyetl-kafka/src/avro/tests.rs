use mightyetl_core::structure::Native;
use mightyetl_core::{Batch, Catalog, Column, Op, Table, TableName, Type};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::binary::{Flaw, Input};
use super::schema::Schema;
use super::*;
use crate::client::Topic;
use crate::format::{Decimals, Encoder, Format, Records, Style};

fn view(schema: &Value) -> Result<View> {
    View::new(&Schema::parse(&schema.to_string())?)
}

fn read(schema: &Value, bytes: &[u8]) -> Result<Value, Flaw> {
    let mut json = Vec::new();
    view(schema).unwrap().json(bytes, &mut json)?;
    Ok(serde_json::from_slice(&json).unwrap())
}

fn row(ty: Value) -> Value {
    json!({ "type": "record", "name": "Row", "fields": [{ "name": "v", "type": ty }] })
}

/// The name or the type of a column's schema, and its value.
fn column(ty: Value, bytes: &[u8]) -> (String, Value) {
    let read = read(&row(ty), bytes).unwrap();
    let schema = &read["schema"]["fields"][0];
    let name = schema.get("name").unwrap_or(&schema["type"]).as_str().unwrap();
    (name.rsplit('.').next().unwrap().into(), read["payload"]["v"].clone())
}

fn longs(numbers: &[i64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    numbers.iter().for_each(|&number| bytes.long(number));
    bytes
}

fn logical(ty: &str, name: &str) -> Value {
    json!({ "type": ty, "logicalType": name })
}

#[test]
fn numbers_have_the_bytes_of_the_specification() {
    assert_eq!(longs(&[0, -1, 1, -2, 2, -64, 64]), [0, 1, 2, 3, 4, 0x7f, 0x80, 1]);
}

#[test]
fn logical_types_get_debeziums_names_and_lose_nothing() {
    let fixed = |size: u8, name| json!({ "type": "fixed", "name": "F", "size": size, "logicalType": name });
    let cases = [
        (logical("long", "timestamp-millis"), longs(&[-1]), "ZonedTimestamp", json!("1969-12-31T23:59:59.999Z")),
        (logical("long", "timestamp-nanos"), longs(&[-1]), "string", json!("1969-12-31T23:59:59.999999999Z")),
        (logical("long", "local-timestamp-nanos"), longs(&[5]), "string", json!("1970-01-01T00:00:00.000000005")),
        (logical("long", "local-timestamp-micros"), longs(&[5]), "MicroTimestamp", json!(5)),
        (logical("string", "date"), vec![2, b'x'], "string", json!("x")),
        (
            logical("bytes", "big-decimal"),
            vec![6, 2, 15, 2],
            "VariableScaleDecimal",
            json!({"scale": 1, "value": "Dw=="}),
        ),
        (fixed(16, "uuid"), (0..16).collect(), "Uuid", json!("00010203-0405-0607-0809-0a0b0c0d0e0f")),
        (fixed(12, "duration"), vec![14, 0, 0, 0, 3, 0, 0, 0, 5, 0, 0, 0], "Interval", json!("P1Y2M3DT0H0M0.005S")),
        (json!(["int", "null", "string"]), vec![4, 2, b'1'], "Json", json!("\"1\"")),
        (json!(["int", "null", "string"]), vec![2], "Json", Value::Null),
        (json!(["int", "null"]), vec![0, 2], "int32", json!(1)),
        // The second block has its size in bytes.
        (json!({ "type": "array", "items": "int" }), longs(&[1, 7, -2, 2, 8, 9, 0]), "array", json!([7, 8, 9])),
    ];
    for (ty, bytes, name, value) in cases {
        assert_eq!(column(ty.clone(), &bytes), (name.into(), value), "{ty}");
    }
    assert_eq!(read(&json!("bytes"), b"abc").unwrap()["payload"], "YWJj");
}

#[test]
fn a_decimal_in_a_document_keeps_its_digits() {
    let map = |scale| json!({ "type": "map", "values": { "type": "bytes", "logicalType": "decimal", "scale": scale } });
    for (unscaled, scale, digits) in [(&[0xff, 0][..], 4, "-0.0256"), (&[4, 0xce], 2, "12.30"), (&[0], 0, "0")] {
        let bytes = [&[2, 2, b'k', 2 * unscaled.len() as u8], unscaled, &[0]].concat();
        assert_eq!(column(map(scale), &bytes).1, format!("{{\"k\":{digits}}}"));
    }
}

#[test]
fn damage_is_named() {
    let cases = [
        (json!("string"), longs(&[i64::MAX]), "it ends too soon"),
        (json!("bytes"), longs(&[-1]), "a length is negative"),
        (json!("string"), vec![2, 0xff], "a string is not UTF-8"),
        (json!("int"), longs(&[1 << 31]), "an int has more than 32 bits"),
        (json!("long"), vec![0xff; 10], "a number has more than 64 bits"),
        (json!("boolean"), vec![2], "a boolean is neither 0 nor 1"),
        (json!(["null", "int"]), vec![4], "a union or an enum has no such index"),
        (json!("int"), vec![2, 2], "bytes are left over"),
        (logical("long", "timestamp-millis"), longs(&[i64::MAX]), "a timestamp is out of range"),
        (json!({ "type": "array", "items": "null" }), longs(&[i64::MAX, 0]), "it is hundreds of times larger as JSON"),
        (json!(["null", "Row"]), vec![2; 100_000], "it is nested more than 200 deep"),
        (json!("Row"), vec![], "it is nested more than 200 deep"),
    ];
    for (ty, bytes, flaw) in cases {
        assert_eq!(read(&row(ty), &bytes).unwrap_err(), flaw);
    }
}

#[test]
fn a_schema_that_multiplies_itself_is_refused() {
    let fields: Vec<_> = (0..30).map(|at| json!({ "name": format!("f{at}"), "type": ["null", "Wide"] })).collect();
    let schema = json!({ "type": "record", "name": "io.debezium.Wide", "fields": fields });
    assert_eq!(view(&schema).err().unwrap().cause(), "it has more than 100000 fields");
    assert!(view(&row(json!("Missing"))).err().unwrap().cause().contains("Missing is not defined"));
}

#[test]
fn only_what_changes_a_keys_meaning_makes_it_another() {
    let key = |ty: Value| Schema::parse(&row(ty).to_string()).unwrap();
    let labels = |allowed| json!({ "type": "string", "connect.parameters": { "allowed": allowed } });
    let scaled = |scale| json!({ "type": "bytes", "connect.parameters": { "scale": scale } });
    assert!(key(json!("int")).means_the_same(&key(json!({ "type": "int", "connect.default": 0 }))));
    assert!(key(labels("a")).means_the_same(&key(labels("a,b"))));
    assert!(!key(json!("int")).means_the_same(&key(json!("long"))));
    assert!(!key(scaled("-1")).means_the_same(&key(scaled("-2"))));
}

#[test]
fn an_event_from_mysql_says_the_same_in_avro_as_in_json() {
    let point = "\\x000000000101000000000000000000f03f0000000000000040";
    let cases = [
        ("bigint unsigned", Type::Decimal(Some((20, 0))), "9223372036854775807"),
        ("tinyint", Type::Int16, "-128"),
        ("year", Type::Int16, "2024"),
        ("time", Type::Interval, "-100:00:00"),
        ("bit(9)", Type::Bits { length: Some(9), varying: false }, "000000001"),
        ("set('a','b')", Type::Text, "a,b"),
        ("point", Type::Bytes, point),
        ("geometry", Type::Bytes, point),
    ];
    let columns = cases.iter().map(|(declared, ty, _)| {
        let (mut column, mut native) = (Column::new(*declared, ty.clone()), Native::default());
        native.column_type = declared.to_string();
        column.native = Some(native.into());
        column
    });
    let (table, mut batch) = (Table::new(TableName::new("app", "item"), columns).into(), Batch::new("log"));
    batch.push(Op::Insert, &table, 1, cases.map(|case| case.2)).unwrap();
    let encode = |format| {
        let style = Style { format, schemas: false, decimals: Decimals::Precise, tombstones: true, truncates: true };
        let mut encoder = Encoder::new(style, "shop", &Catalog { system: "mysql".into(), ..Catalog::default() });
        let (change, mut records) = (batch.iter().next().unwrap(), Records::default());
        let plan = encoder.plan(change, Topic { name: "shop.app.item".into(), ..Topic::default() }.into());
        encoder.start();
        encoder.encode(&plan, change, &mut records).unwrap();
        (records.iter().next().unwrap().value.unwrap().to_vec(), plan.definitions().unwrap())
    };
    let ((avro, schemas), (json, _)) = (encode(Format::Avro), encode(Format::Debezium));
    let avro = read(&serde_json::from_str(&schemas[0].1).unwrap(), &avro[5..]).unwrap();
    let json: Value = serde_json::from_slice(&json).unwrap();
    for part in ["before", "after", "source", "op"] {
        assert_eq!(avro["payload"][part], json[part]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn longs_read_back(number in any::<i64>(), shift in 0..64) {
        prop_assert_eq!(Input(&longs(&[number >> shift])).long(), Ok(number >> shift));
    }

    #[test]
    fn any_bytes_give_json_or_a_flaw(bytes in prop::collection::vec(prop_oneof![0..12u8, any::<u8>()], 0..14)) {
        let types = json!([
            "null", "Row", { "type": "map", "values": ["null", "Row"] }, logical("bytes", "big-decimal"),
            logical("int", "date"), logical("long", "timestamp-micros"),
        ]);
        // Each prefix, as few values end where their bytes do.
        let view = view(&row(types)).unwrap();
        for end in 0..=bytes.len() {
            let mut json = Vec::new();
            if view.json(&bytes[..end], &mut json).is_ok() {
                let read: Value = serde_json::from_slice(&json).unwrap();
                let document = read["payload"]["v"].as_str().unwrap_or("null");
                prop_assert!(serde_json::from_str::<serde::de::IgnoredAny>(document).is_ok());
            }
        }
    }
}
