//! Values, which must be the same from the copy and from the stream.

use std::sync::{Arc, Mutex};

use mightyetl_core::{Op, Type, filter};
use mightyetl_test_servers::Postgres;

use crate::support::*;

/// Sends each `(type, SQL literal, expected text)` through both paths, and returns the columns' types.
async fn both_ways(case: Case, values: &[(&str, &str, &str)]) -> Vec<Type> {
    let columns: String = values.iter().enumerate().map(|(index, (ty, ..))| format!(", c{index} {ty}")).collect();
    let literals: String = values.iter().map(|(_, literal, _)| format!(", {literal}")).collect();
    case.db.execute(&format!("CREATE TABLE t (id int PRIMARY KEY{columns}); INSERT INTO t VALUES (1{literals})"));
    case.run(case.source()).await;
    case.db.execute(&format!("INSERT INTO t VALUES (2{literals})"));
    let types = Arc::new(Mutex::new(Vec::new()));
    let noted = types.clone();
    let note = filter(move |change| {
        *noted.lock().unwrap() = change.table().columns[1..].iter().map(|column| column.ty.clone()).collect();
        Ok(true)
    });
    within(case.pipeline(case.source()).transform(note).until_caught_up().run()).await.unwrap();

    let mut changes = case.target.changes();
    changes.retain(|change| change.op != Op::Ready);
    assert_eq!(changes.iter().map(|change| change.op).collect::<Vec<_>>(), [Op::Schema, Op::Read, Op::Insert]);
    let expected: Vec<_> =
        values.iter().map(|&(_, literal, text)| (literal != "NULL").then(|| text.to_owned())).collect();
    assert_eq!(changes[1].after[1..], expected, "from the copy");
    assert_eq!(changes[2].after[1..], expected, "from the stream");
    types.lock().unwrap().clone()
}

fn plain() -> Case {
    Case::new("SELECT")
}

#[tokio::test(flavor = "multi_thread")]
async fn t1_the_databases_own_settings_do_not_change_values() {
    let case = plain();
    for setting in [
        "DateStyle = 'SQL,DMY'",
        "IntervalStyle = iso_8601",
        "TimeZone = 'Asia/Tokyo'",
        "bytea_output = escape",
        "extra_float_digits = 0",
    ] {
        case.db.execute(&format!("ALTER DATABASE {} SET {setting}", case.db.name()));
    }
    let values = [
        ("date", "'2024-05-01'", "2024-05-01"),
        ("interval", "'1 day'", "1 day"),
        ("timestamptz", "'2024-05-01 10:00+02'", "2024-05-01 08:00:00+00"),
        ("bytea", "'a'", r"\x61"),
        ("float8", "0.1::float8 + 0.2", "0.30000000000000004"),
    ];
    both_ways(case, &values).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn t2_other_encodings_are_converted_or_refused() {
    let on = |encoding: &str| Case::on(Postgres::shared().database_with(&format!("ENCODING '{encoding}'")), "SELECT");
    both_ways(on("WIN1252"), &[("text", r"convert_from('\xe980', 'WIN1252')", "é€")]).await;

    let case = on("SQL_ASCII");
    case.db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)");
    case.run(case.follower()).await;
    case.db.execute(r"INSERT INTO t VALUES (1, convert_from('\xe9', 'SQL_ASCII'))");
    assert_says(&case.fails(case.follower()).await, "UTF8", "");
    let copy = Case { db: case.db, target: Default::default() };
    assert_says(&copy.fails(copy.source().mode(mightyetl_pg::Mode::Copy)).await, "UTF8", "");
}

#[tokio::test(flavor = "multi_thread")]
async fn t3_non_finite_numbers_are_kept() {
    let case = plain();
    let mut values =
        vec![("float4", "'NaN'", "NaN"), ("float8", "'-Infinity'", "-Infinity"), ("numeric", "'NaN'", "NaN")];
    values.extend((case.version() >= 14).then_some(("numeric", "'Infinity'", "Infinity")));
    both_ways(case, &values).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn t4_numerics_keep_their_digits_and_scale() {
    let (case, long) = (plain(), format!("{}.{}", "9".repeat(3000), "1".repeat(500)));
    let mut values = vec![("numeric", &*long, &*long), ("numeric(12,2)", "1.5", "1.50")];
    let mut types = vec![Type::Decimal(None), Type::Decimal(Some((12, 2)))];
    if case.version() >= 15 {
        values.push(("numeric(3,-2)", "12345", "12300"));
        types.push(Type::Decimal(Some((3, -2))));
    }
    assert_eq!(both_ways(case, &values).await, types);
}

#[tokio::test(flavor = "multi_thread")]
async fn t5_t6_times_keep_their_whole_range() {
    let values = [
        ("timestamp(3)", "'infinity'", "infinity"),
        ("timestamp", "'294276-12-31'", "294276-12-31 00:00:00"),
        ("timestamptz", "'0044-03-15 12:00+00 BC'", "0044-03-15 12:00:00+00 BC"),
        ("timestamptz", "'1900-01-01 00:19:32+00:19:32'", "1900-01-01 00:00:00+00"),
        ("date", "'-infinity'", "-infinity"),
        ("time", "'24:00'", "24:00:00"),
        ("timetz", "'10:00-03:30'", "10:00:00-03:30"),
        ("interval", "'1 mon -2 days 03:00'", "1 mon -2 days +03:00:00"),
    ];
    let types = both_ways(plain(), &values).await;
    assert_eq!(types[..2], [Type::Timestamp { precision: 3 }, Type::Timestamp { precision: 6 }]);
}

#[tokio::test(flavor = "multi_thread")]
async fn t7_arrays_keep_their_elements_and_nesting() {
    let values = [
        ("text[]", r#"ARRAY['NULL', NULL, '', 'a,b\']"#, r#"{"NULL",NULL,"","a,b\\"}"#),
        ("int[]", "'{}'", "{}"),
        ("int[]", "'{{1,2},{3,4}}'", "{{1,2},{3,4}}"),
        ("box[]", "'{(1,1),(0,0);(2,2),(0,0)}'", "{(1,1),(0,0);(2,2),(0,0)}"),
    ];
    let types = both_ways(plain(), &values).await;
    assert_eq!(types[3], Type::Array { element: Type::Other("box".into()).into(), delimiter: b';' });
}

#[tokio::test(flavor = "multi_thread")]
async fn t8_user_defined_types_are_resolved_or_carried_as_text() {
    let case = Case::new(
        "CREATE DOMAIN price AS numeric(8,3); CREATE DOMAIN cost AS price; CREATE TYPE mood AS ENUM ('a', 'b');
        CREATE TYPE pair AS (x int, y text); CREATE TYPE public.int4 AS (n int)",
    );
    let values = [
        ("cost", "1", "1.000"),
        ("mood", "'b'", "b"),
        ("pair", "ROW(1, 'a b')", r#"(1,"a b")"#),
        ("int4range", "'[1,3]'", "[1,4)"),
        ("public.int4", "ROW(1)", "(1)"),
    ];
    let mut types = vec![Type::Decimal(Some((8, 3))), Type::Enum { labels: vec!["a".into(), "b".into()] }];
    types.extend(["pair", "int4range", "int4"].map(|name| Type::Other(name.into())));
    assert_eq!(both_ways(case, &values).await, types);
}

#[tokio::test(flavor = "multi_thread")]
async fn t8_a_type_or_label_may_appear_in_mid_stream() {
    let case = Case::new("CREATE TABLE t (id int PRIMARY KEY)");
    let handle = case.start(case.source()).await;
    case.db.execute(
        "CREATE TYPE mood AS ENUM ('a'); ALTER TABLE t ADD v mood; INSERT INTO t VALUES (1, 'a');
        ALTER TYPE mood ADD VALUE 'b'; INSERT INTO t VALUES (2, 'b')",
    );
    case.await_change("insert t (2,b)");
    handle.stop().await.unwrap();
    assert!(case.mirrors("t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn t9_money_is_a_plain_decimal_with_its_scale() {
    let values = [("money", "-1234.5", "-1234.50"), ("money[]", "ARRAY[1000::money, NULL]", "{1000.00,NULL}")];
    assert_eq!(both_ways(plain(), &values).await[0], Type::Money { scale: 2 });
}

#[tokio::test(flavor = "multi_thread")]
async fn t10_json_passes_unparsed() {
    let document = r#"{"n": 1234567890123456789012,  "a":1, "a":"\u0000"}"#;
    both_ways(
        plain(),
        &[("json", &format!("'{document}'"), document), ("jsonb", "'null'", "null"), ("jsonb", "NULL", "")],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn t11_text_that_copy_escapes_stays_as_it_is() {
    let values = [
        ("char(3)", "'a'", "a  "),
        ("text", "NULL", ""),
        ("text", "''", ""),
        ("text", r"'\N'", r"\N"),
        ("text", r"E'\t\n\r\b\f\x0b\\.\\'", "\t\n\r\x08\x0c\x0b\\.\\"),
        ("text", "'Zoë 🦀'", "Zoë 🦀"),
        ("bytea", "''", r"\x"),
        ("inet", "'10.0.0.1'", "10.0.0.1"),
        ("bool", "true", "t"),
    ];
    both_ways(plain(), &values).await;
}
