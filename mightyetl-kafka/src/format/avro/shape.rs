//! Writes as Avro what was written as JSON under the same Kafka Connect schema.

use std::mem;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiter::{Jiter, Peek};
use mightyetl_core::{Error, Result};

use crate::avro::Binary;
use crate::format::schema::Schema;

pub(super) struct Shape {
    pub(super) kind: Kind,
    /// The index of null in its union, if it is optional.
    null: Option<i64>,
}

pub(super) enum Kind {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Record(Vec<Shape>),
    Array(Box<Shape>),
    /// An entry of a map whose keys are not strings, which JSON has as an array of two.
    Pair(Box<[Shape; 2]>),
    /// No value that we write has a map with strings for keys.
    Map,
}

impl Shape {
    pub(super) fn of(schema: &Schema) -> Self {
        let kind = match (schema.r#type, schema.items.as_ref().or(schema.values.as_ref()), &schema.keys) {
            ("boolean", ..) => Kind::Boolean,
            ("int8" | "int16" | "int32", ..) => Kind::Int,
            ("int64", ..) => Kind::Long,
            ("float", ..) => Kind::Float,
            ("double", ..) => Kind::Double,
            ("bytes", ..) => Kind::Bytes,
            ("string", ..) => Kind::String,
            (_, None, _) => Kind::Record(schema.fields.iter().flatten().map(Self::of).collect()),
            (_, Some(items), None) => Kind::Array(Self::of(items).into()),
            (_, _, Some(keys)) if keys.r#type == "string" => Kind::Map,
            (_, Some(values), Some(keys)) => {
                Kind::Array(Self { kind: Kind::Pair([Self::of(keys), Self::of(values)].into()), null: None }.into())
            }
        };
        Self { kind, null: schema.optional.then(|| super::definition::default(schema).is_some().into()) }
    }

    pub(super) fn fields(&self) -> &[Self] {
        if let Kind::Record(fields) = &self.kind { fields } else { &[] }
    }

    pub(super) fn is_optional(&self) -> bool {
        self.null.is_some()
    }

    #[inline]
    pub(super) fn null(&self, out: &mut Vec<u8>) -> Result<()> {
        let required = || {
            Error::record("a part of the key is NULL, which its Avro schema does not allow")
                .with_remedy("give it a value, or filter such rows out")
        };
        out.long(self.null.ok_or_else(required)?);
        Ok(())
    }

    /// Appends what goes in front of a value that is not null.
    #[inline]
    pub(super) fn present<'a>(&self, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        if let Some(null) = self.null {
            out.long(1 - null);
        }
        out
    }

    /// Appends a value, given as JSON that has every field, in the schema's order.
    pub(super) fn convert(&self, json: &[u8], out: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        let mut json = Jiter::with_tape(json, mem::take(scratch));
        let written = self.write(&mut json, out);
        *scratch = json.into_tape();
        written
            .ok_or_else(|| Error::record("a value does not fit its Avro schema").with_remedy("set `format: debezium`"))
    }

    fn write(&self, json: &mut Jiter<'_>, out: &mut Vec<u8>) -> Option<()> {
        let next = json.peek().ok()?;
        if next == Peek::Null {
            out.long(self.null?);
            return json.known_null().ok();
        }
        self.present(out);
        match &self.kind {
            Kind::Boolean => out.push(json.known_bool(next).ok()?.into()),
            Kind::Int => out.long(number::<i32>(json, next)?.into()),
            Kind::Long => out.long(number(json, next)?),
            Kind::Float => out.extend(number::<f32>(json, next)?.to_le_bytes()),
            Kind::Double => out.extend(number::<f64>(json, next)?.to_le_bytes()),
            Kind::String => out.sized(json.next_str().ok()?.as_bytes()),
            Kind::Bytes => {
                let text = json.next_str().ok()?;
                out.long((text.trim_end_matches('=').len() * 3 / 4) as i64);
                STANDARD.decode_vec(text, out).ok()?;
            }
            Kind::Record(fields) => {
                let mut has_more = json.next_object_bytes().ok()?.is_some();
                for field in fields {
                    has_more.then(|| field.write(json, out))??;
                    has_more = json.next_key_bytes().ok()?.is_some();
                }
                (!has_more).then_some(())?;
            }
            Kind::Array(items) => {
                let (start, mut count, mut item) = (out.len(), 0, json.next_array().ok()?);
                while item.is_some() {
                    items.write(json, out)?;
                    (count, item) = (count + 1, json.array_step().ok()?);
                }
                if count > 0 {
                    // The count goes in front of the items.
                    let end = out.len();
                    out.long(count);
                    let width = out.len() - end;
                    out[start..].rotate_right(width);
                }
                out.long(0);
            }
            Kind::Pair(pair) => {
                json.next_array().ok()?;
                for part in pair.iter() {
                    part.write(json, out)?;
                    json.array_step().ok()?;
                }
            }
            Kind::Map => return None,
        }
        Some(())
    }
}

/// A float that is not finite is in a string.
#[inline]
fn number<T: FromStr>(json: &mut Jiter<'_>, next: Peek) -> Option<T> {
    match next {
        Peek::String => json.known_str().ok()?.parse().ok(),
        _ => str::from_utf8(json.known_number_bytes(next).ok()?).ok()?.parse().ok(),
    }
}
