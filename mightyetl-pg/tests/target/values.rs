//! Values, which must arrive unaltered by every path.

use crate::support::*;

const TYPES: &str = "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE DOMAIN feeling AS mood;
    CREATE DOMAIN price AS numeric(8,3); CREATE TYPE pair AS (x int, y text);";

/// Copies, inserts, updates and deletes each `(type, SQL literals)`, in sets and singly, with a key and without.
async fn round_trip(values: &[(&str, &[&str])]) {
    let columns: String = values.iter().enumerate().map(|(index, (ty, _))| format!(", c{index} {ty}")).collect();
    let pair = Pair::new(
        &format!(
            "{TYPES} CREATE TABLE t (id int PRIMARY KEY{columns});
            CREATE TABLE keyless (LIKE t); ALTER TABLE keyless REPLICA IDENTITY FULL"
        ),
        "",
    );
    // Each column goes round its literals and NULL.
    let cells = |shift: usize| {
        let cell = |(ty, literals): &(&str, &[&str])| {
            let cases =
                literals.iter().enumerate().map(|(index, literal)| format!(" WHEN {index} THEN ({literal})::{ty}"));
            format!("CASE (id + {shift}) % {}{} END", literals.len() + 1, cases.collect::<String>())
        };
        values.iter().map(cell).collect::<Vec<_>>().join(", ")
    };
    let names = (0..values.len()).map(|index| format!("c{index}")).collect::<Vec<_>>().join(", ");
    let insert = |ids: &str| format!("INSERT INTO @ SELECT id, {} FROM generate_series({ids}) id;", cells(0));
    let update = |ids: &str, shift| format!("UPDATE @ SET ({names}) = ROW({}) WHERE id {ids};", cells(shift));
    let single = format!("{} {} DELETE FROM @ WHERE id > 20 AND id < 40;", insert("41, 51"), update("< 12", 2));
    for sql in [insert("1, 20"), format!("{} {}", update("> 0", 1), insert("21, 40")), single] {
        pair.mirrors(&["t", "keyless"].map(|table| sql.replace('@', table)).concat(), "TABLE t; TABLE keyless").await;
    }
}

const ORDINARY: &[(&str, &[&str])] = &[
    ("bool", &["true", "false"]),
    ("int2", &["-32768", "32767"]),
    ("int4", &["-2147483648", "0"]),
    ("int8", &["-9223372036854775808", "9223372036854775807"]),
    ("float4", &["0.1", "'-0'", "3.4028235e38", "1.17549435e-38"]),
    ("float8", &["0.1::float8 + 0.2", "'-0'", "1e308"]),
    ("numeric", &["0", "0.000", "-0.00001", "10000", "12345678.901234567", "-9999.99990", "1e300", "1e-300"]),
    ("numeric(12,2)", &["1.5", "-0.01"]),
    ("price", &["1"]),
    ("text", &["''", r"'\N'", r"E'\t\n\r\b\f\x0b\\.\\'", "'Zoë 🦀'", r"E'\\.'", "'NULL'"]),
    ("char(3)", &["'a'"]),
    ("varchar(3)", &["'ab '"]),
    ("json", &[r#"'{"n": 1234567890123456789012,  "a":1, "a":"\u0000"}'"#]),
    ("jsonb", &["'null'", r#"'{"a": [1.50, "\n"]}'"#]),
    ("bytea", &["''", r"'\x00ff5c'"]),
    ("date", &["'-infinity'", "'infinity'", "'0044-03-15 BC'", "'5874897-12-31'", "'2000-01-01'"]),
    ("timestamp(3)", &["'infinity'", "'294276-12-31'", "'1999-12-31 23:59:59.999'"]),
    ("timestamptz", &["'0044-03-15 12:00+00 BC'", "'-infinity'", "'2024-05-01 10:00:00.000001+02'"]),
    ("uuid", &["'f0e1d2c3-b4a5-9687-7869-5a4b3c2d1e0f'"]),
    ("mood", &["'b'"]),
    ("feeling", &["'a'"]),
];

#[tokio::test(flavor = "multi_thread")]
async fn ordinary_types_arrive_unaltered() {
    round_trip(ORDINARY).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unusual_values_of_ordinary_types_arrive_unaltered() {
    round_trip(&[
        ("float4", &["'NaN'", "'-Infinity'", "'1e-45'"]),
        ("float8", &["'Infinity'", "'5e-324'"]),
        ("numeric", &["'NaN'", "repeat('9', 3000) || '.' || repeat('1', 500)"]),
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn other_types_arrive_unaltered() {
    let others: &[(&str, &[&str])] = &[
        ("money", &["-1234.5"]),
        ("money[]", &["ARRAY[1000::money, NULL]"]),
        ("bit(3)", &["'101'"]),
        ("varbit", &["''", "'10'"]),
        ("time", &["'24:00'"]),
        ("timetz", &["'10:00-03:30'"]),
        ("interval", &["'1 mon -2 days 03:00'", "'-1 year'"]),
        ("text[]", &[r#"ARRAY['NULL', NULL, '', 'a,b\']"#]),
        ("int[]", &["'{}'", "'[0:1][1:2]={{1,2},{3,4}}'"]),
        ("box[]", &["'{(1,1),(0,0);(2,2),(0,0)}'"]),
        ("mood[]", &["'{a,b}'"]),
        ("pair", &["ROW(1, 'a b')", "ROW(NULL, NULL)"]),
        ("int4range", &["'[1,3]'", "'empty'"]),
        ("inet", &["'10.0.0.1'", "'::1/64'"]),
        ("point", &["'(0.1,2)'"]),
        ("tsvector", &["'a:1 b'"]),
        ("\"char\"", &["'x'"]),
        ("name", &["'n'"]),
        ("oid", &["4294967295"]),
    ];
    round_trip(&[ORDINARY, others].concat()).await;
}
