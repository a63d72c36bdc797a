//! Stores cells so that they read back as they were.
//!
//! SQLite converts a value to its column's affinity without a word: `007` becomes 7, and a long decimal the nearest
//! float. So each value is bound in the form that it will be stored in, or refused if there is none.

use mightyetl_core::value::{self, Invalid};
use mightyetl_core::{Error, Result, Type};
use rusqlite::types::ValueRef;

/// Every integer up to this is a float too.
const EXACT_IN_FLOAT: u64 = 1 << 53;

/// What SQLite turns a column's values into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Affinity {
    /// Nothing else.
    Blob,
    Text,
    Integer,
    Real,
    /// Integers or floats, as was meant.
    Decimal,
    /// Integers or floats, because SQLite does not know the type's name: `STRING`, `UUID`, `DATE`.
    Unknown,
}

impl Affinity {
    /// SQLite's own rules, in its order.
    pub(crate) fn of(declared: &str) -> Self {
        let declared = declared.to_ascii_uppercase();
        let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
        match () {
            () if has(&["INT"]) => Self::Integer,
            () if has(&["CHAR", "CLOB", "TEXT"]) => Self::Text,
            () if has(&["BLOB"]) || declared.is_empty() => Self::Blob,
            () if has(&["REAL", "FLOA", "DOUB"]) => Self::Real,
            () if has(&["DEC", "NUM", "MONEY"]) => Self::Decimal,
            () => Self::Unknown,
        }
    }
}

/// The type of a new column.
pub(super) fn declared(ty: &Type) -> &'static str {
    match ty {
        Type::Bool => "BOOLEAN",
        Type::Int16 | Type::Int32 | Type::Int64 => "INTEGER",
        Type::Float32 | Type::Float64 => "REAL",
        // The second word keeps the digits as they are.
        Type::Decimal(_) | Type::Money { .. } => "DECIMAL TEXT",
        Type::Bytes => "BLOB",
        _ => "TEXT",
    }
}

/// What to bind for a cell's text. `bytes` is room for a blob.
pub(crate) fn stored<'a>(ty: &Type, affinity: Affinity, text: &'a str, bytes: &'a mut Vec<u8>) -> Result<ValueRef<'a>> {
    let as_text = ValueRef::Text(text.as_bytes());
    Ok(match (ty, affinity) {
        (Type::Bytes, _) => {
            bytes.clear();
            value::bytes(text, bytes)?;
            ValueRef::Blob(bytes)
        }
        (Type::Bool, _) => ValueRef::Integer(value::boolean(text)?.into()),
        (_, Affinity::Text) => as_text,
        (Type::Int16 | Type::Int32 | Type::Int64, _) => {
            integer(text.parse().map_err(|_| Invalid("integer"))?, affinity)?
        }
        (Type::Float32 | Type::Float64, _) => match text.parse::<f64>().map_err(|_| Invalid("float"))? {
            // SQLite would store NULL.
            float if float.is_nan() => as_text,
            float => ValueRef::Real(float),
        },
        (_, Affinity::Blob) => as_text,
        _ if !looks_numeric(text) => as_text,
        (Type::Decimal(_) | Type::Money { .. }, _) => number(text, affinity)?,
        _ if is_plain(text) && !(affinity == Affinity::Unknown && text.contains('.') && text.ends_with('0')) => {
            number(text, affinity)?
        }
        _ => return Err(altered()),
    })
}

/// Whether SQLite would take it for a number.
fn looks_numeric(text: &str) -> bool {
    let text = text.split('\0').next().unwrap_or(text).trim_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte)) && text.parse::<f64>().is_ok()
}

/// Whether a number is written without anything that a conversion would drop, but for zeros at its end.
fn is_plain(number: &str) -> bool {
    let unsigned = number.strip_prefix('-').unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    [whole, fraction].iter().all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
        && (whole == "0" || !whole.starts_with('0'))
        && number != "-0"
}

fn integer(integer: i64, affinity: Affinity) -> Result<ValueRef<'static>> {
    match affinity == Affinity::Real && integer.unsigned_abs() > EXACT_IN_FLOAT {
        true => Err(altered()),
        false => Ok(ValueRef::Integer(integer)),
    }
}

fn number(text: &str, affinity: Affinity) -> Result<ValueRef<'static>> {
    let whole = text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|byte| byte == b'0'));
    if let Ok(whole) = whole.map_or(text, |(whole, _)| whole).parse() {
        return integer(whole, affinity);
    }
    let float = text.parse::<f64>().ok().filter(|float| float.abs() <= EXACT_IN_FLOAT as f64);
    // The float is the nearest one, so it has the same size, and is the same number if it prints the same digits.
    let same = float.filter(|float| significant(&format!("{float:e}")).eq(significant(text)));
    same.map(ValueRef::Real).ok_or_else(altered)
}

fn significant(number: &str) -> impl Iterator<Item = u8> {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    mantissa.trim_matches(['+', '-', '0', '.']).bytes().filter(|&byte| byte != b'.')
}

fn altered() -> Error {
    Error::record("SQLite would alter the value to store it as a number")
        .with_remedy("declare the column as TEXT, or convert the value in a step")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500)
        })]

        #[test]
        fn text_that_is_accepted_reads_back_as_it_was(text in "[ +-]?[0-9]{0,20}[.eEx]?[-0-9]{0,3} ?") {
            let db = rusqlite::Connection::open_in_memory().unwrap();
            db.execute_batch("CREATE TABLE t (v STRING)").unwrap();
            if let Ok(value) = stored(&Type::Text, Affinity::of("STRING"), &text, &mut Vec::new()) {
                let read = db.query_row("INSERT INTO t VALUES (?) RETURNING v", [value], |row| {
                    Ok(match row.get_ref(0)? {
                        ValueRef::Integer(integer) => integer.to_string(),
                        ValueRef::Real(float) => float.to_string(),
                        _ => row.get(0)?,
                    })
                });
                prop_assert_eq!(read.unwrap(), text);
            }
        }
    }
}
