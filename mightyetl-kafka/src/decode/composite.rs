//! Values that are JSON arrays or objects: arrays, hstores, shapes, vectors and decimals with a scale of their own.

use std::fmt::Write;

use mightyetl_core::value;
use mightyetl_core::{Result, Type};

use super::json;
use super::logical::{self, Wire, base64, misfit};

pub(super) fn array(
    element: &Type,
    delimiter: u8,
    wire: Wire,
    json: &str,
    out: &mut String,
    bytes: &mut Vec<u8>,
) -> Result<()> {
    let holds_arrays = match element {
        Type::Json => wire == Wire::Natural,
        Type::Other(name) => matches!(&**name, "vector" | "halfvec"),
        _ => matches!(element, Type::Array { .. }),
    };
    let (start, mut text) = (out.len(), String::new());
    out.push('{');
    json::items(json, |item| {
        out.extend((out.len() > start + 1).then_some(char::from(delimiter)));
        match item.as_bytes()[0] {
            b'n' => out.push_str("NULL"),
            b'[' if !holds_arrays => array(element, delimiter, wire, item, out, bytes)?,
            _ => {
                text.clear();
                logical::write(element, wire, item, &mut text, bytes)?;
                // Only boxes have another delimiter, and they need no quotes.
                if delimiter == b',' { value::write_element(&text, out) } else { out.push_str(&text) }
            }
        }
        Ok(())
    })?;
    out.push('}');
    Ok(())
}

/// Appends an object's pairs in the order in which Postgres keeps them.
pub(super) fn hstore(json: &str, out: &mut String) -> Result<()> {
    let mut members = Vec::new();
    let mut pairs: Vec<_> = json::object(json, &mut members).map_err(|_| misfit())?.iter().collect();
    pairs.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    for (index, (key, value)) in pairs.into_iter().enumerate() {
        let value = if value == "null" { "NULL".into() } else { quoted(&json::string(value).ok_or_else(misfit)?) };
        _ = write!(out, "{}{}=>{value}", if index > 0 { ", " } else { "" }, quoted(&key));
    }
    Ok(())
}

/// Appends an object or an array that is one value of its type.
pub(super) fn write(ty: &Type, json: &str, out: &mut String, bytes: &mut Vec<u8>) -> Result<()> {
    let name = if let Type::Other(name) = ty { name.as_str() } else { "" };
    if matches!(name, "vector" | "halfvec") {
        return list(['[', ']'], json, out, |item, out| {
            logical::write(&Type::Float32, Wire::Connect, item, out, bytes)
        });
    }
    let mut members = Vec::new();
    let object = json::object(json, &mut members).map_err(|_| misfit())?;
    let part = |name| object.get(name).ok_or_else(misfit);
    let binary = |name| json::string(part(name)?).ok_or_else(misfit);
    let srid = || match object.get("srid") {
        None | Some("null") => Ok(None),
        Some(srid) => srid.parse::<u32>().map(Some).map_err(|_| misfit()),
    };
    match (ty, name) {
        (Type::Decimal(_) | Type::Money { .. }, _) => {
            let scale = part("scale")?.parse().map_err(|_| misfit())?;
            value::write_unscaled(base64(&binary("value")?, bytes)?, scale, out)?;
        }
        // MySQL keeps a shape as its SRID and its well-known binary form.
        (Type::Bytes, _) => {
            base64(&binary("wkb")?, bytes)?;
            bytes.splice(..0, srid()?.unwrap_or_default().to_le_bytes());
            value::write_bytes(bytes, out);
        }
        (_, "point") => {
            for (mark, coordinate) in [('(', "x"), (',', "y")] {
                out.push(mark);
                logical::write(&Type::Float64, Wire::Connect, part(coordinate)?, out, bytes)?;
            }
            out.push(')');
        }
        // The extended binary form has the SRID in it.
        (_, "geometry" | "geography") => {
            base64(&binary("wkb")?, bytes)?.iter().for_each(|byte| _ = write!(out, "{byte:02X}"));
        }
        (_, "sparsevec") => {
            list(['{', '}'], part("vector")?, out, |pair, out| {
                let (index, number) = serde_json::from_str::<(u32, f32)>(pair).map_err(|_| misfit())?;
                _ = write!(out, "{index}:");
                value::write_float32(number, out);
                Ok(())
            })?;
            out.push('/');
            logical::write(&Type::Int32, Wire::Connect, part("dimensions")?, out, bytes)?;
        }
        _ => return Err(misfit()),
    }
    Ok(())
}

fn list(
    [open, close]: [char; 2],
    json: &str,
    out: &mut String,
    mut write: impl FnMut(&str, &mut String) -> Result<()>,
) -> Result<()> {
    out.push(open);
    let start = out.len();
    json::items(json, |item| {
        out.extend((out.len() > start).then_some(','));
        write(item, out)
    })?;
    out.push(close);
    Ok(())
}
