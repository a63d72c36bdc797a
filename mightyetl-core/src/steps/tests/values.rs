//! What steps make of single values.

use super::*;
use crate::steps::*;

/// As [`expect`], for the values of one column `v`.
#[track_caller]
fn values_of(ty: Type, step: &dyn Transform, cases: &[(&str, &str)]) {
    let table = Arc::new(Table::new(TableName::new("s", "t"), [Column::new("v", ty)]));
    for (value, expected) in cases {
        let expected = if expected.is_empty() || expected.starts_with('!') {
            (*expected).into()
        } else {
            format!("read|{expected}")
        };
        expect(step, &table, &[(&format!("read|{value}"), &expected)]);
    }
}

#[track_caller]
fn values<S: DeserializeOwned + Transform>(config: &str, cases: &[(&str, &str)]) {
    values_of(Type::Text, &step::<S>(config), cases);
}

#[track_caller]
fn cast(ty: &str, cases: &[(&str, &str)]) {
    values::<Cast>(&format!("columns: {{v: '{ty}'}}"), cases);
}

#[test]
fn cast_reads_numbers_and_flags_as_people_write_them_and_loses_no_digit() {
    cast(
        "int",
        &[("1", "1"), (" +007 ", "7"), ("-0", "0"), ("2.0", "2"), ("1e3", "1000"), (" ", "~"), ("~", "~"), ("?", "?")],
    );
    cast("int", &[("1.5", "!whole"), ("2147483648", "!range"), ("1e99999999999", "!range"), ("1,000", "!whole")]);
    cast("bigint", &[("-9223372036854775808", "-9223372036854775808"), ("9223372036854775808", "!range")]);
    cast(
        "decimal",
        &[(" 1.50", "1.50"), (".5", "0.5"), ("5.", "5"), ("-0.0", "0.0"), ("15e-3", "0.015"), ("nan", "NaN")],
    );
    cast("decimal", &[("1e999999999", "!range"), ("0e-999999999", "!range"), ("1,5", "!`locale`")]);
    cast(
        "decimal(4,2)",
        &[("1.5", "1.50"), ("99.990", "99.99"), ("0.125", "!more decimal places"), ("100.00", "!range")],
    );
    cast(
        "double",
        &[("1.50", "1.5"), ("1e20", "1e+20"), ("0.00001", "1e-05"), ("-inf", "-Infinity"), ("1e999", "!range")],
    );
    cast("bool", &[("TRUE", "t"), (" no", "f"), ("1", "t"), ("2", "!true or false")]);
    cast("uuid", &[("{A0EEBC999C0B4EF8BB6D6BB9BD380A11}", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"), ("a0eé", "!UUID")]);
    cast("json", &[(r#"{"a": 1.10}"#, r#"{"a": 1.10}"#), ("{", "!JSON")]);
    let from = |from, to, cases| values_of(from, &Cast::new().column("v", to), cases);
    from(Type::Bool, Type::Text, &[("t", "true")]);
    from(Type::Bool, Type::Int16, &[("f", "0")]);
    from(Type::Json, Type::Int32, &[("12", "12"), (r#""12""#, "12")]);
    from(Type::Timestamp { precision: 6 }, Type::Date, &[("0044-03-15 10:00:00 BC", "0044-03-15 BC")]);
}

#[test]
fn cast_never_guesses_at_a_date_or_a_zone() {
    cast("date", &[("2024-05-01", "2024-05-01"), ("2024/5/1", "2024-05-01"), ("2024-05-01T00:00:00Z", "2024-05-01")]);
    cast(
        "date",
        &[
            ("01/02/2024", "!a format"),
            ("24-05-01", "!century"),
            ("2023-02-29", "!not a date"),
            ("2024-05-01 10:00", "!lost"),
        ],
    );
    cast(
        "timestamp",
        &[("2024-05-01T12:05 am", "2024-05-01 00:05:00"), ("2024-05-01 23:59:59.9999996", "2024-05-02 00:00:00")],
    );
    cast("timestamp", &[("2024-05-01 10:00:00.250", "2024-05-01 10:00:00.25"), ("2024-05-01 10:00Z", "!offset")]);
    cast(
        "timestamptz",
        &[("2024-05-01T01:00:00+05:30", "2024-04-30 19:30:00+00"), ("2024-05-01 10:00", "!`from_zone`")],
    );
    cast("time", &[("9:30 PM", "21:30:00"), ("25:00", "!time of day")]);
    let cases = [("01/02/2024", "2024-02-01"), ("01/02/24", "!format"), ("2024-02-01", "!format")];
    values::<Cast>("{columns: {v: date}, formats: {v: '%d/%m/%Y'}}", &cases);
    values::<Cast>("{columns: {v: timestamptz}, formats: {v: '%s'}}", &[("86400", "1970-01-02 00:00:00+00")]);
    assert!(Cast::new().column("v", Type::Date).format("v", "DD/MM/YYYY").checked().is_err());
}

#[test]
fn locale_reads_and_writes_numbers_and_dates() {
    let cases =
        [("-1.234,50", "-1234.50"), ("1234,5", "1234.5"), (",5", "0.5"), ("1.5", "!locale"), ("0.123", "!locale")];
    values::<Locale>("{from: de, numbers: [v]}", &cases);
    values::<Locale>(
        "{from: fr_FR, to: en-US, numbers: [v]}",
        &[("1\u{202f}234 567,8", "1,234,567.8"), ("-123", "-123")],
    );
    values::<Locale>("{to: en-IN, numbers: [v]}", &[("12345678", "1,23,45,678"), ("NaN", "NaN")]);
    values::<Locale>("{from: en-US, to: de, dates: [v]}", &[("1/2/2024", "02.01.2024"), ("13/1/2024", "!not a date")]);
    values::<Locale>("{from: en-GB, dates: [v]}", &[("1/2/2024", "2024-02-01"), ("2024-02-01", "2024-02-01")]);
    values_of(Type::Decimal(None), &Locale::new().from("de").to("de").number("v"), &[("1.234", "1,234")]);
    values::<Locale>(
        "{languages: [v], codes: {deu: de, en-US: en}}",
        &[("DEU", "de"), ("en_us", "en"), ("de", "de"), ("fra", "!`codes`")],
    );
    assert!(Locale::new().from("en").number("v").checked().unwrap_err().remedy().unwrap().contains("en-US"));
}

#[test]
fn a_local_time_that_occurs_twice_or_never_is_rejected() {
    let (twice, never) = ("27.10.2024 02:30", "31.03.2024 02:30");
    let berlin = |more: &str, cases: &[_]| {
        values::<Locale>(&format!("{{from: de, timestamps: [v], from_zone: Europe/Berlin, {more}}}"), cases);
    };
    berlin(
        "",
        &[
            ("01.07.2024 12:00", "2024-07-01 10:00:00+00"),
            (twice, "!twice in Europe/Berlin"),
            (never, "!does not exist"),
        ],
    );
    berlin("ambiguous: earlier", &[(twice, "2024-10-27 00:30:00+00"), (never, "!does not exist")]);
    berlin(
        "ambiguous: later, to_zone: Asia/Tokyo",
        &[(twice, "2024-10-27 10:30:00"), ("2024-01-01 00:00Z", "2024-01-01 09:00:00")],
    );
    values::<Locale>("{timestamps: [v], to_zone: UTC}", &[("2024-01-01 00:00", "!`from_zone`")]);
}

#[test]
fn a_hash_is_hmac_sha_256_and_its_key_is_a_secret() {
    // The first case of RFC 4231.
    let mask = Mask::new().hash("v").key("\u{b}".repeat(20));
    let digest = "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7";
    values_of(Type::Text, &mask, &[("Hi There", digest), ("~", "~")]);
    let short = Mask::new().hash("v").key("hunter2");
    assert!(!format!("{short:?} {:?}", short.clone().checked().unwrap_err()).contains("hunter2"));
}

#[test]
fn validate_names_what_is_broken_and_changes_nothing() {
    let validate =
        |condition: &str, cases: &[_]| values::<Validate>(&format!("columns: {{v: {{{condition}}}}}"), cases);
    validate("required: true", &[("a", "a"), ("~", "!required"), (" ", "!required"), ("?", "!required")]);
    validate("type: integer", &[(" 07", " 07"), ("~", "~"), ("1.5", "!`type`")]);
    validate(
        "min: 9, max: 100",
        &[("10", "10"), ("100.0", "100.0"), ("8.99", "!`min`"), ("NaN", "!`max`"), ("x", "!a number")],
    );
    validate(
        "above: 9007199254740992",
        &[("9007199254740993", "9007199254740993"), ("9007199254740992.0", "!`above`")],
    );
    validate("below: 2024-05-01", &[("2024-4-30 23:59", "2024-4-30 23:59"), ("2024-05-01", "!`below`")]);
    validate("pattern: 'a|[0-9]+'", &[("12", "12"), ("a1", "!`pattern`"), ("12\n", "!`pattern`")]);
    validate("allowed: [b, a, '1.0']", &[("a", "a"), ("A", "!`allowed`"), ("1", "!`allowed`")]);
}

#[test]
fn filter_compares_by_the_columns_type() {
    let filter = |ty, condition, cases| values_of(ty, &Filter::new().column("v", condition), cases);
    filter(Type::Decimal(None), Condition::new().allowed([10, 2]), &[("2.00", "2.00"), ("3", ""), ("~", "")]);
    filter(Type::Bool, Condition::new().equals(true), &[("t", "t"), ("f", "")]);
    filter(Type::Date, Condition::new().min("2024-01-01"), &[("infinity", "infinity"), ("2025-01-01 BC", "")]);
    filter(Type::Text, Condition::new().forbidden(["x"]), &[("x", ""), ("y", "y"), ("~", "~")]);
    filter(Type::Text, Condition::new().null(true), &[("x", ""), ("~", "~"), ("?", "?")]);
    filter(Type::Text, Condition::new().min(1), &[("x", "!a number"), (" ", "")]);
    filter(Type::Int32, Condition::new().equals("one"), &[("1", "!`equals`")]);
}
