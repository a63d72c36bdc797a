use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{batch, expect, fused, now, run, shown, step, table};
use crate::steps::{PhpToJson, Rename};
use crate::structure::Native;
use crate::{Batch, Column, ErrorKind, Op, Result, Table, TableName, Transform, Type};

fn column(ty: Type, charset: Option<&str>) -> Arc<Table> {
    let mut column = Column::new("v", ty).required();
    column.native = charset.map(|charset| Arc::new(Native { charset: Some(charset.into()), ..Native::default() }));
    Arc::new(Table::new(TableName::new("s", "t"), [column]))
}

fn convert(step: &PhpToJson, table: &Arc<Table>, cell: &str) -> Result<String> {
    let mut batch = Batch::new("log");
    batch.push(Op::Insert, table, 1, [cell]).unwrap();
    now(run(step, batch)).map(|output| shown(&output)[0]["insert|".len()..].into())
}

/// Checks each cell's JSON, or `!` and part of its error.
#[track_caller]
fn check_in(step: &PhpToJson, table: &Arc<Table>, cases: &[(&str, &str)]) {
    for (cell, expected) in cases {
        match (convert(step, table, cell), expected.strip_prefix('!')) {
            (Ok(json), _) => assert_eq!(json, *expected, "{cell}"),
            (Err(error), part) => {
                assert!(part.is_some_and(|part| error.to_string().contains(part)), "{cell}: {error}");
                assert!(error.kind() == ErrorKind::Record && error.remedy().is_some() && error.column() == Some("v"));
            }
        }
    }
}

#[track_caller]
fn check(cases: &[(&str, &str)]) {
    check_in(&php(), &column(Type::Text, None), cases);
}

fn php() -> PhpToJson {
    PhpToJson::new(["v"])
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("\\x".into(), |hex, byte| format!("{hex}{byte:02x}"))
}

#[test]
fn strings_are_read_by_their_length_in_bytes() {
    check(&[
        (r#"s:4:"Zoë";"#, r#""Zoë""#),
        (r#"s:3:"a";";"#, r#""a\";""#),
        (r#"s:0:"";"#, r#""""#),
        ("s:5:\"\\/\n\0\x7f\";", "\"\\\\/\\n\\u0000\x7f\""),
        (r#"a:1:{s:6:"";i:1;";s:4:"😀";}"#, r#"{"\";i:1;":"😀"}"#),
        (r#"s:1:"😀";"#, "!at byte 2: a string does not end"),
    ]);
}

#[test]
fn the_bytes_that_php_counted_are_found_in_latin1_and_converted_columns() {
    for charset in [Some("latin1"), Some("utf8mb4"), None] {
        let cases = [
            (r#"s:3:"Zoë";"#, r#""Zoë""#),
            (r#"s:4:"Zoë";"#, r#""Zoë""#),
            (r#"s:4:"ZoÃ«";"#, r#""Zoë""#),
            (r#"s:6:"ZoÃ«";"#, r#""ZoÃ«""#),
            // The UTF-8 of `Á` and `ō` has bytes that Windows-1252 lacks.
            ("s:4:\"Ã\u{81}Å\u{8d}\";", r#""Áō""#),
            (r#"a:2:{s:1:"€";s:3:"â‚¬";i:0;s:1:"é";}"#, r#"{"€":"€","0":"é"}"#),
            (r#"a:2:{s:1:"é";i:1;s:2:"Ã©";i:2;}"#, "!two members would get one name"),
            (r#"a:2:{i:0;s:1:"é";i:1;s:2:"é";}"#, "!a string does not end"),
            (r#"a:2:{i:0;s:1:"é";i:1;s:9:"cut"#, "!ends too soon"),
        ];
        check_in(&php(), &column(Type::Text, charset), &cases);
    }
}

#[test]
fn other_encodings_come_from_the_column_or_the_option() {
    let cyrillic = php().encoding("windows-1251");
    let (counted, misread) = (r#"s:3:"мир";"#, r#"s:3:"ìèð";"#);
    check(&[(counted, "!a string does not end")]);
    check_in(&php(), &column(Type::Text, Some("cp1251")), &[(counted, r#""мир""#), (r#"s:6:"мир";"#, r#""мир""#)]);
    check_in(&cyrillic, &column(Type::Text, None), &[(counted, r#""мир""#), (misread, r#""мир""#)]);
    check_in(&cyrillic, &column(Type::Text, Some("latin1")), &[(misread, r#""мир""#)]);
    check_in(&php().encoding("latin1"), &column(Type::Text, Some("latin1")), &[(r#"s:2:"Ã©";"#, r#""Ã©""#)]);
    check_in(&php().encoding("utf-8"), &column(Type::Text, Some("latin1")), &[(r#"s:1:"é";"#, "!not valid")]);
    // The second byte of `表` is a backslash, and `¥` would come back as one.
    check_in(&php(), &column(Type::Text, Some("cp932")), &[(r#"s:2:"表";"#, r#""表""#), (r#"s:1:"¥";"#, "!not end")]);
    for label in ["utf-16", "klingon"] {
        assert_eq!(php().encoding(label).checked().unwrap_err().kind(), ErrorKind::Config);
    }
}

#[test]
fn a_binary_column_is_utf8_unless_the_option_says_otherwise() {
    let (table, utf8, latin1) = (column(Type::Bytes, None), hex("s:4:\"Zoë\";".as_bytes()), hex(b"s:3:\"Zo\xeb\";"));
    check_in(&php(), &table, &[(&utf8, r#""Zoë""#), (&latin1, "!at byte 5: a string is not valid"), ("\\x", "~")]);
    check_in(&php().encoding("windows-1252"), &table, &[(&latin1, r#""Zoë""#)]);
}

#[test]
fn an_array_is_a_list_only_if_its_keys_are_its_places() {
    check(&[
        ("a:0:{}", "[]"),
        (r#"a:1:{i:1;s:1:"x";}"#, r#"{"1":"x"}"#),
        ("a:2:{i:0;a:0:{}i:1;N;}", "[[],null]"),
        ("a:2:{i:1;i:7;i:0;i:8;}", r#"{"1":7,"0":8}"#),
        ("a:3:{i:0;i:7;i:1;a:2:{i:0;N;i:2;N;}i:-3;i:9;}", r#"{"0":7,"1":{"0":null,"2":null},"-3":9}"#),
        (r#"a:2:{s:1:"0";i:7;s:1:"1";i:8;}"#, "[7,8]"),
        (r#"a:2:{s:2:"00";i:7;s:2:"-0";i:8;}"#, r#"{"00":7,"-0":8}"#),
    ]);
}

#[test]
fn a_repeated_key_keeps_its_first_place_and_its_last_value() {
    let many: String = (0..40).map(|place| format!("i:{};i:{place};", 20 - place % 20)).collect();
    let kept: Vec<_> = (20..40).map(|place| format!("\"{}\":{place}", 40 - place)).collect();
    check(&[
        (r#"a:3:{s:1:"a";i:1;s:1:"b";i:2;s:1:"a";i:3;}"#, r#"{"a":3,"b":2}"#),
        (r#"a:3:{i:0;i:1;i:1;i:2;s:1:"0";i:3;}"#, "[3,2]"),
        (r#"O:1:"A":2:{s:1:"a";i:1;s:1:"a";i:2;}"#, r#"{"a":2}"#),
        (&format!("a:40:{{{many}}}"), &format!("{{{}}}", kept.join(","))),
    ]);
}

#[test]
fn scalars_are_exact_and_those_without_a_json_form_become_strings() {
    check(&[
        ("b:0;", "false"),
        ("N;", "null"),
        ("", "~"),
        ("i:-9223372036854775808;", "-9223372036854775808"),
        ("i:9223372036854775807;", "9223372036854775807"),
        ("i:9223372036854775808;", "!at byte 2: an integer does not fit"),
        ("i:+007;", "7"),
        ("i:-0;", "0"),
        // PHP 5 wrote 17 digits, and before that up to 100.
        ("d:0.10000000000000001;", "0.1"),
        ("d:19.989999999999998436805981327779591083526611328125;", "19.99"),
        ("d:1.0E+25;", "1.0e+25"),
        ("d:0.00001;", "1.0e-5"),
        ("d:2.50;", "2.5"),
        ("d:-0;", "-0"),
        ("d:NAN;", r#""NaN""#),
        ("d:INF;", r#""Infinity""#),
        ("d:-INF;", r#""-Infinity""#),
        ("d:inf;", "!expected a float"),
        ("d:;", "!expected a float"),
        ("b:2;", "!expected a serialized PHP value"),
    ]);
}

#[test]
fn properties_lose_their_prefixes_unless_they_would_clash() {
    check(&[
        (r#"O:8:"stdClass":0:{}"#, "{}"),
        (r#"O:1:"A":1:{i:0;i:7;}"#, r#"{"0":7}"#),
        ("O:1:\"B\":2:{s:4:\"\0*\0p\";i:1;s:4:\"\0B\0q\";i:2;}", r#"{"p":1,"q":2}"#),
        ("O:1:\"B\":3:{s:4:\"\0A\0p\";i:1;s:4:\"\0*\0p\";i:2;s:1:\"p\";i:3;}", r#"{"A::p":1,"*::p":2,"p":3}"#),
        ("O:1:\"B\":3:{s:4:\"\0A\0p\";i:1;s:4:\"A::p\";i:2;s:1:\"p\";i:3;}", "!two members would get one name"),
        (r#"E:11:"Suit:Hearts";"#, r#""Suit:Hearts""#),
        (r#"C:3:"Bag":6:{}i:1;"}"#, r#"{"class":"Bag","serialized":"}i:1;\""}"#),
    ]);
    let cases = [
        (r#"O:3:"A\B":1:{s:1:"p";O:1:"C":0:{}}"#, r#"{"is":"A\\B","p":{"is":"C"}}"#),
        (r#"O:1:"A":1:{s:2:"is";i:1;}"#, "!two members would get one name"),
    ];
    check_in(&php().class_key("is"), &column(Type::Text, None), &cases);
}

#[test]
fn references_count_values_from_one_and_a_cycle_is_an_error() {
    check(&[
        ("a:2:{i:0;i:7;i:1;R:2;}", "[7,7]"),
        ("a:4:{i:0;i:7;i:1;R:2;i:2;i:8;i:3;R:3;}", "[7,7,8,8]"),
        (r#"a:5:{i:0;O:1:"A":0:{}i:1;r:2;i:2;i:8;i:3;R:4;i:4;R:3;}"#, "[{},{},8,8,{}]"),
        ("a:2:{i:0;a:2:{i:0;i:7;i:5;i:8;}i:3;R:4;}", r#"{"0":{"0":7,"5":8},"3":8}"#),
        ("a:1:{i:0;R:1;}", "!at byte 9: an array or object contains itself"),
        (r#"O:1:"A":1:{s:1:"p";a:1:{i:0;r:1;}}"#, "!contains itself"),
        ("a:2:{i:0;R:2;i:1;i:7;}", "!names no earlier value"),
        ("R:0;", "!names no earlier value"),
        (r#"a:3:{i:0;i:7;i:1;C:1:"A":4:{i:1;}i:2;R:2;}"#, r#"[7,{"class":"A","serialized":"i:1;"},7]"#),
        (r#"a:4:{i:0;C:1:"A":4:{i:1;}i:1;i:7;i:2;i:8;i:3;R:4;}"#, "!leaves open what a reference names"),
        ("a:3:{i:0;i:7;i:0;i:8;i:1;R:2;}", "!leaves open what a reference names"),
    ]);
}

const WHOLE: &str =
    r#"a:7:{s:1:"é";d:1.5;i:1;b:1;i:2;N;i:3;O:1:"A":1:{s:1:"p";i:-5;}i:4;r:5;i:5;E:3:"A:B";i:6;C:1:"A":1:{x}}"#;

#[test]
fn a_damaged_value_is_rejected_with_its_byte_and_cause() {
    assert!(convert(&php(), &column(Type::Text, None), WHOLE).is_ok());
    let ascii = WHOLE.replace('é', "e");
    (1..ascii.len()).for_each(|length| check(&[(&ascii[..length], &format!("!at byte {length}: it ends too soon"))]));
    check(&[
        (r#"a:1:{i:0;s:10:"http://new.example";}"#, "!at byte 11: a string does not end where its length says"),
        ("i:1;i:2;", "!at byte 4: more follows its end"),
        ("a:0:{} ", "!at byte 6: more follows its end"),
        ("a:2:{i:0;N;}", "!at byte 11: an array or object has more or fewer"),
        ("a:1:{i:0;N;i:1;N;}", "!at byte 11: an array or object has more or fewer"),
        ("a:1:{N;N;}", "!at byte 5: expected an integer or a string as a key"),
        ("a:-1:{}", "!at byte 2: expected a digit"),
        (r#"{"already":"json"}"#, "!at byte 0: expected a serialized PHP value"),
    ]);
}

#[test]
fn claimed_sizes_depth_and_expansion_are_bounded() {
    let nested = |depth: usize| format!("{}N;{}", "a:1:{i:0;".repeat(depth), "}".repeat(depth));
    // Each level holds the one before it twice.
    let doubling: String = (1..60).map(|level| format!("i:{level};a:2:{{i:0;R:{0};i:1;R:{0};}}", level + 1)).collect();
    let chain: String = (1..200).map(|level| format!("i:{level};a:1:{{i:0;R:{};}}", level + 1)).collect();
    check(&[
        ("a:999999999:{", "!ends too soon"),
        ("a:99999999999999999999999:{}", "!more or fewer"),
        (r#"s:18446744073709551615:"a";"#, "!ends too soon"),
        (&nested(128), &format!("{}null{}", "[".repeat(128), "]".repeat(128))),
        (&nested(129), "!nested more than 128 deep"),
        (&format!("a:60:{{i:0;N;{doubling}}}"), "!references repeat too much"),
        (&format!("a:200:{{i:0;N;{chain}}}"), "!nested more than 128 deep"),
    ]);
}

#[test]
fn the_column_becomes_json_in_one_pass_with_its_neighbours() {
    let reshaped = php().reshape(&column(Type::Text, Some("latin1"))).unwrap().unwrap();
    assert_eq!(reshaped.columns, [Column::new("v", Type::Json)]);
    assert!(php().reshape(&column(Type::Int32, None)).unwrap_err().to_string().contains("text or bytes"));
    assert!(php().reshape(&table("v", &[0])).unwrap_err().to_string().contains("key column"));

    let steps = fused([
        Box::new(step::<Rename>("columns: {old: v}")) as Box<dyn Transform>,
        Box::new(step::<PhpToJson>("{table: t, columns: [v]}")),
    ]);
    let table = table("id old", &[0]);
    expect(&*steps, &table, &[("insert|1|~", "insert|1|~"), ("update|1|?", "update|1|?")]);
    let output = now(run(&*steps, batch(&table, &["update|1|i:1;|1|i:2;", "update|1|i:|1|b:1;"]))).unwrap();
    assert_eq!(shown(&output), ["update|1|1|1|2", "update*|1|?|1|true"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(3000)
    })]

    #[test]
    fn any_damage_gives_json_or_a_record_error(
        edits in prop::collection::vec((0..WHOLE.len(), 0..3usize, "[0-9]|[-abdisCENORr:;{}\"\\x00é€😀]{0,2}"), 1..4),
    ) {
        let mut value: Vec<char> = WHOLE.chars().collect();
        for (at, length, instead) in edits {
            value.splice(at.min(value.len())..(at + length).min(value.len()), instead.chars());
        }
        let text: String = value.into_iter().collect();
        let bytes = hex(&encoding_rs::WINDOWS_1252.encode(&text).0);
        for (step, ty, cell) in [(php(), Type::Text, text), (php().encoding("sjis").class_key("p"), Type::Bytes, bytes)] {
            match convert(&step, &column(ty, None), &cell) {
                Ok(json) => prop_assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok(), "{}", json),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Record),
            }
        }
    }
}
