//! Snowflake's names, literals and types.
//!
//! A change table holds text and integers, and the MERGE converts them. What Snowpipe makes of a JSON number or
//! string in a column of another type is less well defined than a cast, and where it fails, it skips the row.

use mightyetl_core::{Column, Error, Result};

use crate::warehouse::types::WarehouseType;

/// What a VARCHAR holds unless it is declared longer. Bytes are staged as hex, which also keeps them within a BINARY.
const LONGEST_VALUE: usize = 16 << 20;

/// Whether SQL takes it without quotes, and then means it in upper case.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_$".contains(&byte))
}

/// A source's name as it is stored, so that a query needs quotes only where it must.
pub(super) fn fold(name: &str) -> String {
    if is_plain(name) { name.to_ascii_uppercase() } else { name.to_owned() }
}

/// The stored name that a user means, who may write it in double quotes as in SQL.
pub(super) fn resolve(name: &str) -> String {
    let name = name.trim();
    let quoted = name.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.map_or_else(|| fold(name), |exact| exact.replace("\"\"", "\""))
}

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A stored name for the streaming API, which ignores the case of one without quotes.
pub(super) fn quote_if_needed(name: &str) -> String {
    if is_plain(name) && fold(name) == name { name.to_owned() } else { quote(name) }
}

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub(super) fn column_type(column: &Column) -> String {
    match WarehouseType::of(&column.ty) {
        WarehouseType::Boolean => "BOOLEAN".into(),
        // Snowflake has one type of integer, and one of float.
        WarehouseType::Int16 | WarehouseType::Int32 | WarehouseType::Int64 => "BIGINT".into(),
        WarehouseType::Float32 | WarehouseType::Float64 => "DOUBLE".into(),
        WarehouseType::Decimal { precision, scale } => format!("NUMBER({precision},{scale})"),
        WarehouseType::Text => "VARCHAR".into(),
        WarehouseType::Binary => "BINARY".into(),
        WarehouseType::Date => "DATE".into(),
        WarehouseType::Timestamp => "TIMESTAMP_NTZ".into(),
        WarehouseType::TimestampTz => "TIMESTAMP_TZ".into(),
        WarehouseType::List { .. } => "ARRAY".into(),
    }
}

pub(super) fn is_integer(ty: &WarehouseType) -> bool {
    matches!(ty, WarehouseType::Int16 | WarehouseType::Int32 | WarehouseType::Int64)
}

pub(super) fn staged_type(column: &Column) -> String {
    if is_integer(&WarehouseType::of(&column.ty)) { column_type(column) } else { "VARCHAR".into() }
}

/// Converts an expression of a column's [staged type](staged_type) to its own.
pub(super) fn unstage(column: &Column, staged: &str) -> String {
    match WarehouseType::of(&column.ty) {
        ty if ty == WarehouseType::Text || is_integer(&ty) => staged.to_owned(),
        WarehouseType::Float32 | WarehouseType::Float64 => {
            format!("CAST(REPLACE({staged}, 'Infinity', 'inf') AS DOUBLE)")
        }
        WarehouseType::Binary => format!("TO_BINARY(SUBSTR({staged}, 3), 'HEX')"),
        WarehouseType::List { .. } => format!("CAST(PARSE_JSON({staged}) AS ARRAY)"),
        _ => format!("CAST({staged} AS {})", column_type(column)),
    }
}

/// Whether `ALTER COLUMN` can turn one type into the other: only by giving a number more digits before its point.
pub(super) fn widens(from: &str, to: &str) -> bool {
    fn size(ty: &str) -> Option<(u8, &str)> {
        let (precision, scale) = ty.strip_prefix("NUMBER(")?.split_once(',')?;
        Some((precision.parse().ok()?, scale))
    }
    size(from).zip(size(to)).is_some_and(|(from, to)| from.0 <= to.0 && from.1 == to.1)
}

pub(super) fn check_value(column: &Column, text: &str) -> Result<()> {
    if text.len() > LONGEST_VALUE {
        return Err(Error::record("the value is longer than Snowflake's 16 MiB of text or 8 MiB of bytes")
            .with_remedy("shorten it in the source, or leave the column out with a step"));
    }
    WarehouseType::of(&column.ty).check(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_names_go_to_upper_case_and_others_stay() {
        assert_eq!(
            ["order_id", "userId", "a b", "1st", "größe"].map(fold),
            ["ORDER_ID", "USERID", "a b", "1st", "größe"]
        );
        assert_eq!([" raw ", r#""raw""#, r#""a""b""#].map(resolve), ["RAW", "raw", r#"a"b"#]);
        assert_eq!(["RAW", "raw", "A-B"].map(quote_if_needed), ["RAW", r#""raw""#, r#""A-B""#]);
    }

    #[test]
    fn only_more_digits_before_the_point_widen_a_column() {
        assert!(widens("NUMBER(9,2)", "NUMBER(12,2)"));
        assert!(!widens("NUMBER(12,2)", "NUMBER(9,2)") && !widens("NUMBER(9,2)", "NUMBER(12,3)"));
        assert!(!widens("BIGINT", "VARCHAR"));
    }
}
