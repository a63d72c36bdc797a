//! Cells as a script's values, and back.

use std::borrow::Cow;
use std::fmt::Write;

use jiter::{Jiter, Peek};
use mightyetl_core::{Cell, Error, Result, Row, Type};
use rhai::{Array, Dynamic, Map};

use super::numbers::exact;

const MAX_JSON_DEPTH: usize = 64;

/// A value that a script can pass on and turn into text, but not compute with.
#[derive(Clone, PartialEq)]
pub(super) struct Verbatim {
    pub(super) text: String,
    /// Whether it is a whole JSON document. Otherwise it is a number.
    is_json: bool,
}

/// What `unchanged()` gives: the column keeps the value that the target has.
#[derive(Clone)]
pub(super) struct Unsent;

/// A value for each cell, or `None` for one that the source did not send.
pub(super) fn of_row(row: Row<'_>) -> Vec<Option<Dynamic>> {
    let values = row.table().columns.iter().zip(row.cells()).map(|(column, cell)| match cell {
        Cell::Unchanged => None,
        Cell::Null => Some(Dynamic::UNIT),
        Cell::Value(text) => Some(of_text(&column.ty, text)),
    });
    values.collect()
}

/// The script's `row`.
pub(super) fn as_map(row: Row<'_>, values: impl IntoIterator<Item = Option<Dynamic>>) -> Map {
    let named = row.table().columns.iter().zip(values);
    named.filter_map(|(column, value)| Some((column.name.as_str().into(), value?))).collect()
}

fn of_text(ty: &Type, text: &str) -> Dynamic {
    match ty {
        Type::Bool => (text == "t").into(),
        Type::Int16 | Type::Int32 | Type::Int64 => number(text),
        // Never an integer, whose division would drop the remainder.
        _ if is_numeric(ty) => decimal(text),
        Type::Json => parse_json(text).unwrap_or_else(|| Dynamic::from(Verbatim { text: text.into(), is_json: true })),
        _ => text.into(),
    }
}

fn number(text: &str) -> Dynamic {
    text.parse().map_or_else(|_| decimal(text), Dynamic::from_int)
}

fn decimal(text: &str) -> Dynamic {
    exact(text).map_or_else(|| Dynamic::from(Verbatim { text: text.into(), is_json: false }), Dynamic::from_decimal)
}

pub(super) fn parse_json(text: &str) -> Option<Dynamic> {
    let mut parser = Jiter::new(text.as_bytes());
    let peek = parser.peek().ok()?;
    of_json(&mut parser, peek, MAX_JSON_DEPTH).filter(|_| parser.finish().is_ok())
}

fn of_json(parser: &mut Jiter<'_>, peek: Peek, depth: usize) -> Option<Dynamic> {
    Some(match peek {
        Peek::Null => parser.known_null().ok()?.into(),
        Peek::True | Peek::False => parser.known_bool(peek).ok()?.into(),
        Peek::String => parser.known_str().ok()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Array::new(), parser.known_array().ok()?);
            while let Some(peek) = next {
                items.push(of_json(parser, peek, depth.checked_sub(1)?)?);
                next = parser.array_step().ok()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut fields, mut next) = (Map::new(), parser.known_object().ok()?.map(Into::into));
            while let Some(key) = next {
                let peek = parser.peek().ok()?;
                fields.insert(key, of_json(parser, peek, depth.checked_sub(1)?)?);
                next = parser.next_key().ok()?.map(Into::into);
            }
            fields.into()
        }
        _ => number(str::from_utf8(parser.known_number_bytes(peek).ok()?).ok()?),
    })
}

/// Whether the script has left a value as it got it, so that the cell can pass byte for byte.
pub(super) fn is_same(given: &Dynamic, value: &Dynamic) -> bool {
    fn both<T: Clone + Send + Sync + 'static>(a: &Dynamic, b: &Dynamic, same: impl Fn(&T, &T) -> bool) -> bool {
        a.read_lock::<T>().is_some_and(|a| b.read_lock::<T>().is_some_and(|b| same(&a, &b)))
    }
    both::<rhai::ImmutableString>(given, value, |a, b| a.ptr_eq(b) || a == b)
        || both::<rhai::INT>(given, value, PartialEq::eq)
        || both::<bool>(given, value, PartialEq::eq)
        || (given.is_unit() && value.is_unit())
        || both::<rust_decimal::Decimal>(given, value, |a, b| a == b && a.scale() == b.scale())
        || both::<Array>(given, value, |a, b| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)))
        || both::<Map>(given, value, |a, b| {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_same(a, b))
        })
        || both::<Verbatim>(given, value, PartialEq::eq)
}

/// A value's own type and its text in that type, or `None` for NULL.
pub(super) fn to_cell(value: &Dynamic) -> Result<Option<(Type, String)>> {
    Ok(Some(if value.is_unit() {
        return Ok(None);
    } else if let Ok(flag) = value.as_bool() {
        (Type::Bool, if flag { "t" } else { "f" }.into())
    } else if let Ok(integer) = value.as_int() {
        (Type::Int64, integer.to_string())
    } else if let Ok(decimal) = value.as_decimal() {
        (Type::Decimal(None), decimal.to_string())
    } else if let Ok(float) = value.as_float() {
        (Type::Float64, float.to_string().replace("inf", "Infinity"))
    } else if value.is_string() || value.is_char() {
        (Type::Text, value.to_string())
    } else if let Some(verbatim) = value.read_lock::<Verbatim>() {
        (if verbatim.is_json { Type::Json } else { Type::Decimal(None) }, verbatim.text.clone())
    } else if let Some(bytes) = value.read_lock::<rhai::Blob>() {
        let mut hex = String::from("\\x");
        bytes.iter().for_each(|byte| _ = write!(hex, "{byte:02x}"));
        (Type::Bytes, hex)
    } else if value.is_array() || value.is_map() {
        (Type::Json, to_json(value)?)
    } else {
        return Err(Error::record("the script gives a value that no column can hold, such as a function or a range")
            .with_remedy("give text, a number, true or false, (), an array or a map"));
    }))
}

pub(super) fn to_json(value: &Dynamic) -> Result<String> {
    let mut json = String::new();
    write_json(value, &mut json, MAX_JSON_DEPTH).map(|()| json)
}

fn write_json(value: &Dynamic, json: &mut String, depth: usize) -> Result<()> {
    let deeper = || {
        let error = || Error::record("the script gives a value that is nested over 64 deep").with_remedy("flatten it");
        depth.checked_sub(1).ok_or_else(error)
    };
    if let Some(items) = value.read_lock::<Array>() {
        json.push('[');
        for (index, item) in items.iter().enumerate() {
            json.push_str(if index > 0 { "," } else { "" });
            write_json(item, json, deeper()?)?;
        }
        json.push(']');
    } else if let Some(fields) = value.read_lock::<Map>() {
        json.push('{');
        for (index, (key, field)) in fields.iter().enumerate() {
            json.extend([if index > 0 { "," } else { "" }, &as_json(&Type::Text, key), ":"]);
            write_json(field, json, deeper()?)?;
        }
        json.push('}');
    } else {
        match to_cell(value)? {
            Some((ty, text)) => json.push_str(&as_json(&ty, &text)),
            None => json.push_str("null"),
        }
    }
    Ok(())
}

/// A cell's text as a JSON document.
pub(super) fn as_json<'a>(ty: &Type, text: &'a str) -> Cow<'a, str> {
    match ty {
        Type::Json => text.into(),
        Type::Bool => if text == "t" { "true" } else { "false" }.into(),
        _ if is_numeric(ty) && text.ends_with(|c: char| c.is_ascii_digit()) => text.into(),
        _ => serde_json::Value::from(text).to_string().into(),
    }
}

pub(super) fn is_numeric(ty: &Type) -> bool {
    use Type::{Decimal, Float32, Float64, Int16, Int32, Int64, Money};
    matches!(ty, Int16 | Int32 | Int64 | Float32 | Float64 | Decimal(_) | Money { .. })
}

/// Roughly the memory that a value takes.
pub(super) fn size(value: &Dynamic) -> usize {
    let text = value.read_lock::<rhai::ImmutableString>().map(|text| text.len());
    let inside = (text.or_else(|| Some(value.read_lock::<Array>()?.iter().map(size).sum())))
        .or_else(|| Some(value.read_lock::<Map>()?.iter().map(|(key, field)| key.len() + size(field)).sum()))
        .or_else(|| Some(value.read_lock::<rhai::Blob>()?.len()))
        .or_else(|| Some(value.read_lock::<Verbatim>()?.text.len()));
    size_of::<Dynamic>() + inside.unwrap_or(0)
}

pub(super) fn require_map(row: &Dynamic) -> Result<&Dynamic> {
    let error = || Error::record("a row has to be a map").with_remedy("write it as #{ name: value }");
    row.is_map().then_some(row).ok_or_else(error)
}
