use mightyetl_core::{Batch, Cell, Column, ErrorKind, TableName, Transaction, Type};
use serde_json::{Value, json};

use super::*;

const PLAIN: Style =
    Style { format: Format::Debezium, schemas: false, decimals: Decimals::String, tombstones: true, truncates: true };
const PRECISE: Style = Style { decimals: Decimals::Precise, ..PLAIN };
const SCHEMAS: Style = Style { schemas: true, ..PRECISE };
const FLAT: Style = Style { format: Format::Flat, ..PLAIN };

/// A record's key, value and headers.
type Shown = (Option<String>, Option<String>, Vec<String>);

fn encode(style: Style, batch: &Batch) -> Result<Vec<Shown>> {
    let catalog = Catalog { system: "postgresql".into(), database: "app".into(), ..Catalog::default() };
    let (mut encoder, mut records) = (Encoder::new(style, "shop", &catalog), Records::default());
    encoder.start();
    for change in batch {
        let plan = encoder.plan(change, Topic { name: "shop.public.item".into(), ..Topic::default() }.into());
        encoder.encode(&plan, change, &mut records)?;
    }
    let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8(bytes.into()).unwrap());
    let shown = records.iter().map(|record| {
        let headers = record.headers().map(|(name, value)| format!("{name}={}", text(value).unwrap())).collect();
        (text(record.key), text(record.value), headers)
    });
    Ok(shown.collect())
}

fn table(column: Column) -> Table {
    Table::new(TableName::new("public", "item"), [Column::new("id", Type::Int32).required(), column]).with_key([0])
}

fn one(style: Style, table: Table, op: Op, cells: &[Cell<'_>]) -> Result<Vec<Shown>> {
    let mut batch = Batch::new("log");
    batch.push(op, &table.into(), 1, cells.iter().copied())?;
    encode(style, &batch)
}

fn value(shown: &Shown) -> Value {
    serde_json::from_str(shown.1.as_ref().unwrap()).unwrap()
}

/// The JSON text of one cell in an updated row.
fn cell<'a>(style: Style, ty: Type, cell: impl Into<Cell<'a>>) -> Result<String> {
    let shown = one(style, table(Column::new("v", ty)), Op::Update, &["1".into(), cell.into()])?;
    let whole = shown[0].1.as_ref().unwrap();
    serde_json::from_str::<serde::de::IgnoredAny>(whole).unwrap();
    let rest = whole.split_once("{\"id\":1,\"v\":").unwrap().1;
    Ok(rest.split_once("},\"source\":").map_or(&rest[..rest.len() - 1], |(cell, _)| cell).into())
}

#[track_caller]
fn shows(style: Style, ty: Type, cases: &[(&str, &str)]) {
    for (text, json) in cases {
        assert_eq!(cell(style, ty.clone(), *text).unwrap(), *json);
    }
}

fn array(element: Type) -> Type {
    Type::Array { element: element.into(), delimiter: b',' }
}

fn other(name: &str) -> Type {
    Type::Other(name.into())
}

#[test]
fn the_envelope_has_debeziums_fields_in_their_order() {
    let (mut batch, mut transaction) = (Batch::new("log"), Transaction::default());
    (transaction.id, transaction.time_us, transaction.previous_commit) = (Some(771), 1_700_000_000_123_456, Some(2400));
    let table = Arc::new(table(Column::new("name", Type::Text)));
    for (op, origin) in [(Op::Insert, None), (Op::Read, Some(("east".into(), 9)))] {
        transaction.origin = origin;
        batch.begin(transaction.clone());
        let mut change = batch.start(op, &table, 1.into()).at(2456);
        ["1", "a"].into_iter().for_each(|cell| change.push(cell.into()));
        change.finish().unwrap();
    }
    let shown = encode(PLAIN, &batch).unwrap();
    let expected = concat!(
        r#"{"before":null,"after":{"id":1,"name":"a"},"source":{"version":""#,
        env!("CARGO_PKG_VERSION"),
        r#"","connector":"postgresql","name":"shop","ts_ms":1700000000123,"snapshot":"false","db":"app","#,
        r#""sequence":"[\"2400\",\"2456\"]","ts_us":1700000000123456,"ts_ns":1700000000123456000,"schema":"public","#,
        r#""table":"item","txId":771,"lsn":2456,"xmin":null,"origin":null,"origin_lsn":null},"transaction":null,"op":"c""#
    );
    assert_eq!(shown[0].0.as_deref(), Some(r#"{"id":1}"#));
    assert_eq!(shown[0].1.as_ref().unwrap().rsplit_once(",\"ts_ms\"").unwrap().0, expected);
    let read = value(&shown[1]);
    let source = &read["source"];
    assert_eq!(
        json!([read["op"], source["snapshot"], source["origin"], source["origin_lsn"]]),
        json!(["r", "true", "east", 9])
    );
    assert_eq!(read["ts_ns"].as_i64().unwrap() / 1_000_000, read["ts_ms"]);
}

#[test]
fn t3_non_finite_numbers_are_never_a_silent_null() {
    shows(PLAIN, Type::Float32, &[("NaN", r#""NaN""#), ("-Infinity", r#""-Infinity""#), ("1e+10", "1.0E10")]);
    shows(PLAIN, Type::Decimal(None), &[("NaN", r#""NAN""#), ("Infinity", r#""POSITIVE_INFINITY""#)]);
    shows(FLAT, Type::Decimal(None), &[("NaN", r#""NaN""#)]);
    let error = cell(PRECISE, Type::Decimal(Some((5, 2))), "NaN").unwrap_err();
    assert_eq!(
        (error.kind(), error.column(), error.remedy()),
        (ErrorKind::Record, Some("v"), Some("set `decimals: string`"))
    );
}

#[test]
fn t4_decimals_keep_their_digits_and_scale() {
    let huge = format!("{}.{}0", "9".repeat(5000), "1".repeat(3000));
    shows(PLAIN, Type::Decimal(None), &[("1.50", r#""1.50""#), (&huge, &format!("\"{huge}\""))]);
    shows(PRECISE, Type::Decimal(None), &[("1.50", r#"{"scale":1,"value":"Dw=="}"#)]);
    shows(PRECISE, Type::Decimal(Some((3, -2))), &[("12300", r#""ew==""#)]);
    shows(PRECISE, Type::Money { scale: 2 }, &[("12.34", r#""BNI=""#)]);
}

#[test]
fn t5_dates_at_the_ends_of_their_range_do_not_wrap() {
    shows(PLAIN, Type::Date, &[("0001-01-01 BC", "-719528"), ("infinity", "2147483647"), ("-infinity", "-2147483648")]);
    let (micros, last) = (Type::Timestamp { precision: 6 }, "294276-12-31 00:00:00");
    shows(PLAIN, micros.clone(), &[("infinity", "9223372036854775807"), (last, "9224317929600000000")]);
    assert_eq!(cell(SCHEMAS, micros.clone(), last).unwrap_err().kind(), ErrorKind::Record);
    shows(FLAT, micros, &[(last, r#""+294276-12-31T00:00:00.000000""#)]);
    let zoned = [
        ("0044-03-15 00:00:00+00:19:32 BC", r#""-0043-03-14T23:40:28.000Z""#),
        ("21016-11-04 06:51:30.1+00", r#""+21016-11-04T06:51:30.100Z""#),
        ("-infinity", r#""-infinity""#),
    ];
    shows(PLAIN, Type::TimestampTz { precision: 3 }, &zoned);
}

#[test]
fn t6_times_and_intervals() {
    shows(PLAIN, Type::Time { precision: 6 }, &[("24:00:00", "86400000000"), ("00:00:00", "0")]);
    shows(PLAIN, Type::TimeTz, &[("12:00:00+02", r#""10:00:00Z""#), ("00:00:10.5+01", r#""23:00:10.5Z""#)]);
    shows(PLAIN, Type::Interval, &[("1 mon -2 days +03:00:00", "2467800000000")]);
    shows(FLAT, Type::Interval, &[("1 mon -2 days +03:00:00", r#""1 mon -2 days +03:00:00""#)]);
    shows(FLAT, Type::TimeTz, &[("12:00:00+02", r#""12:00:00+02""#)]);
}

#[test]
fn t7_arrays_keep_their_nulls_and_nesting_or_fail() {
    shows(PLAIN, array(Type::Text), &[(r#"{"NULL",NULL,"","a,b"}"#, r#"["NULL",null,"","a,b"]"#), ("{}", "[]")]);
    shows(PLAIN, array(Type::Int32), &[("{{1,2},{3,4}}", "[[1,2],[3,4]]")]);
    assert!(cell(SCHEMAS, array(Type::Int32), "{{1,2},{3,4}}").unwrap_err().cause().contains("nested"));
    let boxes = Type::Array { element: other("box").into(), delimiter: b';' };
    shows(PLAIN, boxes, &[("{(1,1),(0,0);(2,2),(1,1)}", r#"["(1,1),(0,0)","(2,2),(1,1)"]"#)]);
}

#[test]
fn t8_no_type_is_dropped() {
    shows(SCHEMAS, other("address"), &[("(1,\"a b\")", r#""(1,\"a b\")""#)]);
    shows(SCHEMAS, Type::Enum { labels: vec!["old".into()] }, &[("new", r#""new""#)]);
    shows(PLAIN, other("hstore"), &[(r#""a"=>"1", "b"=>NULL"#, r#""{\"a\":\"1\",\"b\":null}""#)]);
    shows(PLAIN, other("vector"), &[("[1,0.5]", "[1.0,0.5]")]);
    shows(PLAIN, other("sparsevec"), &[("{1:0.5,3:2}/5", r#"{"dimensions":5,"vector":[[1,0.5],[3,2.0]]}"#)]);
    shows(PLAIN, other("geometry"), &[("0107000020E610000000000000", r#"{"wkb":"AQcAACDmEAAAAAAAAA==","srid":4326}"#)]);
}

#[test]
fn t10_json_passes_through_unparsed() {
    let document = r#"{"n": 1234567890123456789012, "n":"\u0000"}"#;
    assert_eq!(serde_json::from_str::<String>(&cell(PLAIN, Type::Json, document).unwrap()).unwrap(), document);
    shows(PLAIN, Type::Json, &[("null", r#""null""#)]);
    shows(FLAT, Type::Json, &[(document, document)]);
}

#[test]
fn text_that_is_not_of_its_type_never_reaches_the_json() {
    let times = [Type::Date, Type::TimeTz, Type::Interval, Type::TimestampTz { precision: 6 }];
    let others = [Type::Int32, Type::Bool, Type::Float64, Type::Bytes, Type::Decimal(None), array(Type::Text)];
    let shapes = ["point", "hstore", "geometry", "vector", "sparsevec"].map(other);
    let styled = times.into_iter().chain(others).chain(shapes).map(|ty| (PRECISE, ty));
    for (style, ty) in styled.chain([(FLAT, Type::Json)]) {
        let error = cell(style, ty, r#"1,"secret":2"#).unwrap_err();
        assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("v")));
        assert!(!error.to_string().contains("secret"));
    }
}

#[test]
fn k8_null_decimals_and_units_of_time() {
    let mut column = Column::new("v", Type::Int32);
    column.default = Some("5".into());
    let event = value(&one(SCHEMAS, table(column), Op::Insert, &["1".into(), Cell::Null]).unwrap()[0]);
    assert_eq!(event["payload"]["after"], json!({"id": 1, "v": null}));
    assert_eq!(event["schema"]["fields"][1]["fields"][1], json!({"type": "int32", "optional": true, "field": "v"}));
    shows(
        PRECISE,
        Type::Decimal(Some((5, 2))),
        &[("1.28", r#""AIA=""#), ("0.00", r#""AA==""#), ("-1.28", r#""gA==""#)],
    );
    shows(PLAIN, Type::Timestamp { precision: 3 }, &[("1969-12-31 23:59:59.999", "-1")]);
    shows(PLAIN, Type::Timestamp { precision: 6 }, &[("1970-01-01 00:00:01", "1000000")]);
}

#[test]
fn an_unchanged_cell_is_never_null_in_a_new_row() {
    let unchanged = |style, ty| cell(style, ty, Cell::Unchanged);
    assert_eq!(unchanged(PLAIN, Type::Json).unwrap(), r#""__debezium_unavailable_value""#);
    assert_eq!(unchanged(PLAIN, array(Type::Float64)).unwrap(), r#"["__debezium_unavailable_value"]"#);
    assert!(unchanged(SCHEMAS, array(Type::Int32)).unwrap().starts_with("[95,95,100,"));
    assert_eq!(unchanged(SCHEMAS, array(Type::Float64)).unwrap_err().kind(), ErrorKind::Record);
    let flat =
        |cells: &[Cell<'_>]| value(&one(FLAT, table(Column::new("v", Type::Text)), Op::Update, cells).unwrap()[0]);
    assert_eq!(flat(&["1".into(), Cell::Unchanged]), json!({"id": 1}));
    assert_eq!(flat(&["1".into(), "old".into(), Cell::Unchanged, Cell::Unchanged]), json!({"id": 1, "v": "old"}));
}

#[test]
fn a_delete_invents_no_values_and_its_schema_allows_that() {
    let table = table(Column::new("v", Type::Int32).required());
    let event = value(&one(SCHEMAS, table, Op::Delete, &["1".into(), Cell::Unchanged]).unwrap()[0]);
    assert_eq!(event["payload"]["before"], json!({"id": 1, "v": null}));
    let fields = &event["schema"]["fields"][0]["fields"];
    assert_eq!(json!([fields[0]["optional"], fields[1]["optional"]]), json!([false, true]));
}

#[test]
fn the_flat_format_shows_what_is_gone_as_a_null() {
    let keyed = || table(Column::new("v", Type::Text));
    let some = |text: &str| Some(text.to_owned());
    let cells = ["1", "a", "2", "a"].map(Cell::from);
    assert_eq!(one(FLAT, keyed(), Op::Delete, &cells[..2]).unwrap(), [(some(r#"{"id":1}"#), None, vec![])]);
    let moved: Vec<_> =
        one(FLAT, keyed(), Op::Update, &cells).unwrap().into_iter().map(|(key, value, _)| (key, value)).collect();
    assert_eq!(moved, [(some(r#"{"id":1}"#), None), (some(r#"{"id":2}"#), some(r#"{"id":2,"v":"a"}"#))]);
    let keyless = one(FLAT, keyed().with_key([]), Op::Delete, &cells[..2]).unwrap();
    assert_eq!(keyless, [(None, None, vec![r#"mightyetl.deleted={"id":1,"v":"a"}"#.into()])]);
    let truncate = one(FLAT, keyed(), Op::Truncate, &[]).unwrap();
    let [(None, None, headers)] = &truncate[..] else { panic!("{truncate:?}") };
    assert!(headers[0].starts_with("mightyetl.truncated=") && headers[0].ends_with(".1:0.copy"), "{headers:?}");
}
