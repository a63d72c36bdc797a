use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use rust_decimal::Decimal;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;

use super::*;
use crate::{Batch, Cell, Column, ErrorKind, Op, Table, TableName, Type};

const NUMERIC: Type = Type::Decimal(None);
const TOO_FINE: &str = "0.12345678901234567890123456789012";

fn batch(cells: &[(&str, Type, Cell<'_>)]) -> Batch {
    let columns = cells.iter().map(|(name, ty, _)| Column::new(*name, ty.clone()));
    let table = Arc::new(Table::new(TableName::new("s", "t"), columns));
    let mut batch = Batch::new("log");
    batch.push(Op::Update, &table, 1, cells.iter().map(|(.., cell)| *cell)).unwrap();
    batch
}

fn row(batch: &Batch) -> Row<'_> {
    batch.iter().next().unwrap().after().unwrap()
}

fn read<'c, T: DeserializeOwned>(ty: Type, cell: impl Into<Cell<'c>>) -> Result<T> {
    row(&batch(&[("c", ty, cell.into())])).get("c")
}

#[track_caller]
fn get<T: DeserializeOwned>(ty: Type, text: &str) -> T {
    read(ty, text).unwrap()
}

/// The cause of an error, which must name its place and not the value.
#[track_caller]
fn refusal<'c, T: DeserializeOwned + Debug>(ty: Type, cell: impl Into<Cell<'c>>) -> String {
    let cell = cell.into();
    let error = read::<T>(ty, cell).unwrap_err();
    assert_eq!((error.kind(), error.table(), error.column()), (ErrorKind::Record, Some("s.t"), Some("c")));
    let shown = format!("{error:?}");
    assert!(cell.value().is_none_or(|text| !shown.contains(text)) && !shown.contains("secret"), "{shown}");
    error.cause().to_owned()
}

fn array(element: Type) -> Type {
    Type::Array { element: Box::new(element), delimiter: b',' }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mood {
    Calm,
    Loud { volume: u8 },
}

#[test]
fn numbers_out_of_range_are_errors() {
    assert_eq!(get::<i64>(Type::Int64, "-9223372036854775808"), i64::MIN);
    assert!(refusal::<u8>(Type::Int32, "256").contains("range of u8"));
    assert!(refusal::<u64>(Type::Int32, "-1").contains("range of u64"));
    assert!(refusal::<i32>(NUMERIC, "1.5").contains("whole number"));
    assert!(refusal::<f32>(Type::Float64, "1e+300").contains("range of f32"));
    assert!(get::<f64>(Type::Float64, "NaN").is_nan());
    assert_eq!(get::<f32>(Type::Float32, "-Infinity"), f32::NEG_INFINITY);
    assert_eq!(get::<serde_json::Value>(Type::Float64, "NaN"), json!("NaN"));
}

#[test]
fn booleans_bytes_enums_and_arrays() {
    assert!(get::<bool>(Type::Bool, "t") && !get::<bool>(Type::Bool, "f"));
    assert_eq!(get::<Vec<u8>>(Type::Bytes, "\\x00ff"), [0, 255]);
    assert_eq!(get::<Mood>(Type::Text, "calm"), Mood::Calm);
    assert!(refusal::<Mood>(Type::Text, "secret").contains("`calm`, `loud`"));
    let nested: Vec<Vec<Option<i32>>> = get(array(Type::Int32), "{{1,NULL},{3,4}}");
    assert_eq!(nested, [[Some(1), None], [Some(3), Some(4)]]);
    assert_eq!(get::<Vec<String>>(array(Type::Text), r#"{"a\"b","NULL"}"#), ["a\"b", "NULL"]);
    assert_eq!(get::<Vec<Vec<u8>>>(array(Type::Bytes), r#"{"\\x01"}"#), [[1]]);
    assert!(refusal::<Vec<i32>>(array(Type::Int32), "{1,NULL}").contains("NULL"));
    assert!(refusal::<(i32, i32)>(array(Type::Int32), "{1,2,3}").contains("length"));
}

#[test]
fn json_fills_any_type_or_stays_text() {
    let text = r#" {"b": [1, -2, 0.5, null, true, "\u00e9"],  "a": {"loud": {"volume": 3}}}"#;
    assert_eq!(get::<String>(Type::Json, text), text);
    assert_eq!(get::<Box<RawValue>>(Type::Json, text).get(), text.trim());
    assert_eq!(get::<serde_json::Value>(Type::Json, text), serde_json::from_str::<serde_json::Value>(text).unwrap());
    let moods: Vec<BTreeMap<u8, Option<Mood>>> =
        get(array(Type::Json), r#"{"{\"1\":{\"loud\":{\"volume\":3}},\"2\":null}"}"#);
    assert_eq!(moods, [[(1, Some(Mood::Loud { volume: 3 })), (2, None)].into()]);
    refusal::<BTreeMap<String, u8>>(Type::Json, r#"{"secret": "secret"}"#);
    refusal::<serde_json::Value>(Type::Json, r#"{"secret"#);
    let deep = "[".repeat(10_000) + &"]".repeat(10_000);
    assert!(refusal::<serde_json::Value>(Type::Json, deep.as_str()).contains("nested"));
}

#[test]
fn a_decimal_is_exact_or_an_error() {
    let decimal = |ty, text: &str| get::<Decimal>(ty, text).to_string();
    assert_eq!(decimal(NUMERIC, "-1.50"), "-1.50");
    assert_eq!(decimal(NUMERIC, &format!("10.{}", "0".repeat(40))), "10");
    assert_eq!(decimal(Type::Float64, "1e-05"), "0.00001");
    assert_eq!(decimal(Type::Json, "1234567890.12345678901234567"), "1234567890.12345678901234567");
    for text in [TOO_FINE, "NaN", "1e-40", "1.2345678901234567890123456789e-5", "79228162514264337593543950336"] {
        assert!(refusal::<Option<Decimal>>(NUMERIC, text).contains("exactly"));
    }
    refusal::<Vec<Decimal>>(array(NUMERIC), format!("{{{TOO_FINE}}}").as_str());
    refusal::<Vec<Decimal>>(Type::Json, format!("[{TOO_FINE}]").as_str());
    assert_eq!(get::<String>(NUMERIC, TOO_FINE), TOO_FINE);
}

#[test]
fn a_flattened_decimal_is_not_rounded_either() {
    #[derive(Debug, Deserialize)]
    struct Outer {
        #[serde(flatten)]
        rest: BTreeMap<String, Decimal>,
    }
    let outer = |text| row(&batch(&[("c", NUMERIC, Cell::Value(text))])).deserialize::<Outer>();
    assert_eq!(outer("1.50").unwrap().rest["c"].to_string(), "1.50");
    assert_eq!(outer(TOO_FINE).unwrap_err().column(), Some("c"));
}

#[test]
fn jiff_and_chrono_read_times() {
    let (zoned, local) = (Type::TimestampTz { precision: 6 }, Type::Timestamp { precision: 6 });
    let (text, micros) = ("2024-05-01 10:00:00.5+00", 1_714_557_600_500_000);
    assert_eq!(get::<jiff::Timestamp>(zoned.clone(), text).as_microsecond(), micros);
    assert_eq!(get::<chrono::DateTime<chrono::Utc>>(zoned.clone(), text).timestamp_micros(), micros);
    assert_eq!(get::<String>(zoned.clone(), text), text);
    assert_eq!(get::<jiff::civil::DateTime>(local.clone(), "2024-05-01 10:00:00").hour(), 10);
    assert_eq!(get::<chrono::NaiveDateTime>(local, "2024-05-01 10:00:00").to_string(), "2024-05-01 10:00:00");
    assert_eq!(get::<jiff::civil::Date>(Type::Date, "0044-03-15 BC").year(), -43);
    assert_eq!(get::<chrono::NaiveDate>(Type::Date, "0044-03-15 BC").to_string(), "-0043-03-15");
    assert_eq!(get::<jiff::civil::Time>(Type::Time { precision: 6 }, "10:00:00.5").millisecond(), 500);
    assert!(refusal::<jiff::Timestamp>(zoned, "infinity").contains("Timestamp"));
}

#[test]
fn null_and_unchanged_are_never_mistaken() {
    assert!(refusal::<String>(Type::Text, Cell::Null).contains("NULL"));
    assert!(refusal::<Vec<u8>>(Type::Bytes, Cell::Null).contains("NULL"));
    assert!(refusal::<Option<String>>(Type::Text, Cell::Unchanged).contains("did not send"));
    assert!(refusal::<serde_json::Value>(Type::Json, Cell::Unchanged).contains("did not send"));
    let maybe = |cell| read::<MaybeUnchanged<Option<i32>>>(Type::Int32, cell).unwrap();
    assert_eq!(maybe(Cell::Unchanged), MaybeUnchanged::Unchanged);
    assert_eq!(maybe(Cell::Null), MaybeUnchanged::Sent(None));
    assert_eq!(maybe(Cell::Value("1")), MaybeUnchanged::Sent(Some(1)));
}

#[test]
fn a_struct_borrows_and_passes_over_other_columns() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order<'a> {
        day: &'a str,
        id: i64,
    }
    let cells = [
        ("id", Type::Int64, "7".into()),
        ("big", Type::Text, Cell::Unchanged),
        ("day", Type::Date, "2024-05-01".into()),
    ];
    let (whole, short) = (batch(&cells), batch(&cells[..1]));
    assert_eq!(row(&whole).deserialize::<Order>().unwrap(), Order { id: 7, day: "2024-05-01" });
    assert_eq!(row(&short).deserialize::<(u8,)>().unwrap(), (7,));
    assert!(row(&whole).deserialize::<(u8,)>().unwrap_err().cause().contains("3 columns"));
    assert!(row(&short).deserialize::<Order>().unwrap_err().cause().contains("`day`"));
    assert_eq!(row(&whole).deserialize::<serde_json::Value>().unwrap_err().column(), Some("big"));
    assert_eq!(row(&whole).get::<i64>("ID").unwrap_err().to_string(), "there is no such column (table s.t, column ID)");
}
