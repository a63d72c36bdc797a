//! A MySQL column in the data model's terms, which are Postgres's. docs/mysql-types.md has the table.

use std::sync::Arc;

use mightyetl_core::structure::{Native, Numbering};
use mightyetl_core::{Column, Type, value};
use schemars::JsonSchema;
use serde::Deserialize;

use super::catalog::{Field, Initial, Kind};
use super::sql::literal;

/// What becomes of a date that no calendar has, such as `0000-00-00` or `2021-00-15`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ZeroDates {
    /// Its record is rejected.
    #[default]
    Reject,
    /// It is read as NULL, so every column of dates outside the key is nullable.
    Null,
}

pub(crate) fn column(field: &Field, zero_dates: ZeroDates) -> Column {
    let (ty, declared_type) = types(field);
    let is_date = matches!(field.kind, Kind::Date | Kind::DateTime(_) | Kind::Timestamp(_));
    let is_zero_date = |default: &&Initial| match default {
        Initial::Literal(text) => is_date && text.get(..10).is_none_or(|date| value::date(date).is_err()),
        _ => false,
    };
    let default = field.default.as_ref().filter(|default| !is_zero_date(default));

    let mut native = Native::default();
    native.column_type = if field.kind == Kind::JsonText { "json".into() } else { field.column_type.clone() };
    if field.kind != Kind::JsonText {
        (native.charset, native.collation) = (field.charset.clone(), field.collation.clone());
    }
    native.default = default.map(|default| native_default(field, default));
    (native.on_update, native.invisible) = (field.on_update.clone(), field.invisible);

    let mut column = Column::new(&field.name, ty);
    column.declared_type = declared_type;
    column.nullable = field.nullable || is_date && zero_dates == ZeroDates::Null;
    column.default = default.and_then(|default| postgres_default(field, default));
    column.numbering = field.auto_increment.then_some(Numbering::ByDefault);
    column.native = Some(Arc::new(native));
    column
}

/// The type of its cells, and the Postgres type that holds every one of them, as Postgres prints it.
fn types(field: &Field) -> (Type, String) {
    let plain = |ty, declared: &str| (ty, declared.to_owned());
    let decimal = |precision: u8, scale: u8| {
        (Type::Decimal(Some((precision.into(), scale.into()))), format!("numeric({precision},{scale})"))
    };
    match (&field.kind, field.unsigned) {
        (Kind::TinyInt | Kind::Year, _) | (Kind::SmallInt, false) => plain(Type::Int16, "smallint"),
        (Kind::SmallInt | Kind::MediumInt, _) | (Kind::Int, false) => plain(Type::Int32, "integer"),
        (Kind::Int, true) | (Kind::BigInt, false) => plain(Type::Int64, "bigint"),
        (Kind::BigInt, true) => decimal(20, 0),
        (&Kind::Decimal { precision, scale }, _) => decimal(precision, scale),
        (Kind::Float, _) => plain(Type::Float32, "real"),
        (Kind::Double, _) => plain(Type::Float64, "double precision"),
        (&Kind::Bit(length), _) => {
            (Type::Bits { length: Some(length.into()), varying: false }, format!("bit({length})"))
        }
        (Kind::Date, _) => plain(Type::Date, "date"),
        (Kind::Time(_), _) => plain(Type::Interval, "interval"),
        (&Kind::DateTime(precision), _) => {
            (Type::Timestamp { precision }, format!("timestamp({precision}) without time zone"))
        }
        (&Kind::Timestamp(precision), _) => {
            (Type::TimestampTz { precision }, format!("timestamp({precision}) with time zone"))
        }
        // Postgres's `character` would pad what MySQL gives unpadded.
        (&Kind::Char(length @ 1..) | &Kind::VarChar(length @ 1..), _) => {
            (Type::Text, format!("character varying({length})"))
        }
        (Kind::Char(_) | Kind::VarChar(_) | Kind::Text | Kind::Set(_), _) => plain(Type::Text, "text"),
        (Kind::Enum(labels), _) => plain(Type::Enum { labels: labels.clone() }, "text"),
        (Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob | Kind::Geometry | Kind::Vector, _) => {
            plain(Type::Bytes, "bytea")
        }
        (Kind::Json, _) => plain(Type::Json, "jsonb"),
        // jsonb would reorder keys and drop repeated ones.
        (Kind::JsonText, _) => plain(Type::Json, "json"),
        (Kind::Uuid, _) => plain(Type::Uuid, "uuid"),
        (Kind::Inet4 | Kind::Inet6, _) => plain(Type::Other("inet".into()), "inet"),
        (Kind::Other(name), _) => plain(Type::Other(name.clone()), "text"),
    }
}

fn is_number(kind: &Kind) -> bool {
    use Kind::{BigInt, Decimal, Double, Float, Int, MediumInt, SmallInt, TinyInt, Year};
    matches!(kind, TinyInt | SmallInt | MediumInt | Int | BigInt | Decimal { .. } | Float | Double | Year)
}

pub(crate) fn current_timestamp(digits: u8) -> String {
    if digits == 0 { "CURRENT_TIMESTAMP".into() } else { format!("CURRENT_TIMESTAMP({digits})") }
}

fn native_default(field: &Field, default: &Initial) -> String {
    let text = match default {
        Initial::Now(digits) => return current_timestamp(*digits),
        Initial::Expression(sql) => return format!("({sql})"),
        Initial::Literal(text) => text,
    };
    let hex = || format!("x'{}'", text.trim_start_matches("\\x"));
    match &field.kind {
        kind if is_number(kind) => text.clone(),
        Kind::Bit(_) => format!("b'{text}'"),
        Kind::Binary(_) | Kind::VarBinary(_) => hex(),
        // MySQL gives a long type a default only as an expression.
        Kind::Blob => format!("({})", hex()),
        Kind::Text | Kind::Json | Kind::JsonText => format!("({})", literal(text)),
        _ => literal(text),
    }
}

fn postgres_default(field: &Field, default: &Initial) -> Option<String> {
    match (default, &field.kind) {
        (Initial::Literal(text), _) if text.contains('\0') => None,
        (Initial::Literal(text), kind) if is_number(kind) => Some(without_zero_fill(text).into()),
        (Initial::Literal(text), Kind::Timestamp(_)) => Some(postgres::literal(&format!("{text}+00"))),
        (Initial::Literal(text), _) => Some(postgres::literal(text)),
        (Initial::Now(digits), Kind::Timestamp(_)) => Some(format!("CURRENT_TIMESTAMP({digits})")),
        (Initial::Now(digits), _) => Some(format!("LOCALTIMESTAMP({digits})")),
        (Initial::Expression(sql), kind) => match (sql.as_str(), kind) {
            ("uuid()", _) => Some("gen_random_uuid()".into()),
            ("curdate()", _) => Some("CURRENT_DATE".into()),
            ("json_array()", _) => Some("'[]'".into()),
            ("json_object()", _) => Some("'{}'".into()),
            // In Postgres a default cannot name a column, and a string means other bytes.
            (_, Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob) => None,
            _ => postgres::expression(sql).filter(|_| !sql.contains('`')),
        },
    }
}

fn without_zero_fill(number: &str) -> &str {
    let whole = number.find(|c: char| !c.is_ascii_digit()).unwrap_or(number.len());
    &number[number[..whole.saturating_sub(1)].bytes().take_while(|&digit| digit == b'0').count()..]
}

/// Writes Postgres's SQL.
pub(crate) mod postgres {
    use crate::mysql::sql::unquote;

    /// The words that mean the same in both dialects.
    const SHARED: [&str; 13] = [
        "and",
        "or",
        "not",
        "in",
        "between",
        "is",
        "null",
        "abs",
        "char_length",
        "coalesce",
        "lower",
        "upper",
        "nullif",
    ];

    pub(crate) fn ident(name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    pub(crate) fn idents(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        names.into_iter().map(|name| ident(name.as_ref())).collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn literal(text: &str) -> String {
        let escapes = if text.contains('\\') { "E" } else { "" };
        format!("{escapes}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
    }

    /// An expression that the server has printed, if it is made only of names, constants, comparisons, sums, products
    /// and the shared words.
    pub(crate) fn expression(mut sql: &str) -> Option<String> {
        let mut out = String::new();
        while let Some(next) = sql.chars().next() {
            let word_end = sql.find(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c)).unwrap_or(sql.len());
            let (word, rest) = sql.split_at(word_end);
            sql = match next {
                '`' => {
                    let (name, rest) = sql[1..].split_once('`').filter(|(_, rest)| !rest.starts_with('`'))?;
                    out += &ident(name);
                    rest
                }
                '\'' => {
                    // The catalog prints `?` for an emoji.
                    let (text, rest) =
                        unquote(sql).filter(|(text, _)| text.is_ascii() && !text.contains(['\0', '?']))?;
                    out += &literal(&text);
                    rest
                }
                _ if sql.starts_with("<=>") || sql.starts_with("<<") || sql.starts_with(">>") => return None,
                _ if sql.starts_with("--") || sql.starts_with("->") => return None,
                ' ' | '(' | ')' | ',' | '<' | '>' | '=' | '+' | '-' | '*' => {
                    out.push(next);
                    &sql[1..]
                }
                // The character set of the string that follows.
                '_' if rest.starts_with('\'') && word != "_binary" => rest,
                _ => {
                    let word = match word {
                        "lcase" => "lower",
                        "ucase" => "upper",
                        word => word,
                    };
                    let is_number = next.is_ascii_digit() && word.parse::<f64>().is_ok();
                    out += Some(word).filter(|word| is_number || SHARED.contains(&&*word.to_ascii_lowercase()))?;
                    rest
                }
            };
        }
        Some(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_means_the_same_is_translated() {
        let translated = postgres::expression(r#"((`a"b` > -(1.5)) and (lcase(`s`) in (_utf8mb4'a\'b','\\')))"#);
        assert_eq!(translated.unwrap(), r#"(("a""b" > -(1.5)) and (lower("s") in ('a''b',E'\\')))"#);
        for sql in ["`a` / 2 > 1", "`a` <=> 1", "`a` like 'x%'", "length(`a`) > 1", "`a` = 0x41", "1; drop", "1 --1"] {
            assert_eq!(postgres::expression(sql), None, "{sql}");
        }
    }

    #[test]
    fn a_zero_filled_number_loses_only_its_filling() {
        for (filled, plain) in [("00007", "7"), ("0000", "0"), ("000.50", "0.50"), ("-1", "-1"), ("100", "100")] {
            assert_eq!(without_zero_fill(filled), plain);
        }
    }
}
