//! Takes arrays and JSON apart, one level at a time, and leaves their scalars as text.
//!
//! serde_json could fill a type by itself, but it passes numbers on as floats, and a `Decimal` would be rounded.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::mismatch::Mismatch;
use crate::value::{self, Token, Tokens};
use crate::{Cell, Type};

const MAX_JSON_DEPTH: u8 = 64;

/// A cell, or a part of one.
pub(super) enum Value<'a> {
    Null,
    Unchanged,
    /// A cell or an array's element, in its type's text form.
    Text(Cow<'a, str>, &'a Type),
    /// The source text of a part of a JSON document, and how deep it lies.
    Json(Cow<'a, str>, u8),
    /// A number in a JSON document.
    Number(Cow<'a, str>),
    List(Vec<Value<'a>>),
    Map(Vec<(Value<'a>, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub(super) fn new(cell: Cell<'a>, ty: &'a Type) -> Self {
        match cell {
            Cell::Null => Self::Null,
            Cell::Unchanged => Self::Unchanged,
            Cell::Value(text) => Self::Text(text.into(), ty),
        }
    }

    /// Opens the outermost level of an array or of JSON. Anything else stays as it is.
    pub(super) fn open(self) -> Result<Self, Mismatch> {
        match self {
            Self::Text(text, Type::Json) => Self::Json(text, 0).open(),
            Self::Text(Cow::Borrowed(text), Type::Array { element, delimiter }) => {
                array(value::array(text, *delimiter), element, |text| text)
            }
            Self::Text(Cow::Owned(text), Type::Array { element, delimiter }) => {
                array(value::array(&text, *delimiter), element, owned)
            }
            Self::Json(Cow::Borrowed(text), depth) => json(text, depth, |text| text),
            Self::Json(Cow::Owned(text), depth) => json(&text, depth, owned),
            other => Ok(other),
        }
    }
}

/// Makes a piece of a text outlive that text, by a copy if need be.
type Keep<'t, 'a> = fn(Cow<'t, str>) -> Cow<'a, str>;

fn owned<'a>(text: Cow<'_, str>) -> Cow<'a, str> {
    text.into_owned().into()
}

fn array<'t, 'a>(tokens: Tokens<'t>, element: &'a Type, keep: Keep<'t, 'a>) -> Result<Value<'a>, Mismatch> {
    let (mut outer, mut items) = (Vec::new(), Vec::new());
    for token in tokens {
        match token? {
            Token::Open => outer.push(std::mem::take(&mut items)),
            Token::Null => items.push(Value::Null),
            Token::Element(text) => items.push(Value::Text(keep(text), element)),
            Token::Close => {
                let list = std::mem::replace(&mut items, outer.pop().unwrap_or_default());
                items.push(Value::List(list));
            }
        }
    }
    Ok(items.pop().ok_or(value::Invalid("array"))?)
}

fn json<'t, 'a>(text: &'t str, depth: u8, keep: Keep<'t, 'a>) -> Result<Value<'a>, Mismatch> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Str<'t>(#[serde(borrow)] Cow<'t, str>);

    if depth > MAX_JSON_DEPTH {
        return Err(Mismatch::with_remedy(
            format!("the JSON is nested more than {MAX_JSON_DEPTH} deep"),
            "read it as text",
        ));
    }
    let string = |Str(text)| Value::Text(keep(text), &Type::Text);
    let part = |raw: &'t RawValue| Value::Json(keep(raw.get().into()), depth + 1);
    Ok(match text.trim_ascii_start().as_bytes().first() {
        Some(b'"') => string(serde_json::from_str(text)?),
        Some(b'[') => Value::List(serde_json::from_str::<Vec<_>>(text)?.into_iter().map(part).collect()),
        // Of keys that repeat, the last counts, as in jsonb.
        Some(b'{') => Value::Map(
            (serde_json::from_str::<BTreeMap<_, _>>(text)?.into_iter())
                .map(|(key, raw)| (string(key), part(raw)))
                .collect(),
        ),
        _ => match serde_json::from_str::<&RawValue>(text)?.get() {
            "null" => Value::Null,
            flag @ ("true" | "false") => Value::Text(keep(flag.into()), &Type::Bool),
            number => Value::Number(keep(number.into())),
        },
    })
}
