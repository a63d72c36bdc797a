//! The columns that Debezium's MySQL connector shows otherwise than their types in the data model suggest.

use mightyetl_core::value::{self, Invalid};
use mightyetl_core::{Column, Type};

use super::encoding::Encoding;
use super::json::Json;
use super::schema::{Schema, plain};

/// The name of a column's type in MySQL, and what follows it.
fn native(column: &Column) -> Option<(&str, &str)> {
    let declared = &column.native.as_ref()?.column_type;
    Some(declared.split_at(declared.find(['(', ' ']).unwrap_or(declared.len())))
}

pub(super) fn encoding(column: &Column) -> Option<Encoding> {
    Some(match (native(column)?, &column.ty) {
        (("bigint", _), Type::Decimal(_)) => Encoding::WideInteger,
        (("bit", _), Type::Bits { length: Some(2..), .. }) => Encoding::PaddedBits,
        (("point", _), Type::Bytes) => Encoding::Shape { point: true },
        ((name, _), Type::Bytes)
            if ["geom", "linestring", "polygon", "multi"].iter().any(|is| name.starts_with(is)) =>
        {
            Encoding::Shape { point: false }
        }
        _ => return None,
    })
}

pub(super) fn schema(column: &Column) -> Option<Schema> {
    let labelled = |name, labels: &[String]| {
        let labels: Vec<_> = labels.iter().map(|label| label.replace(',', "\\,")).collect();
        plain("string").debezium(name).parameter("allowed", labels.join(","))
    };
    Some(match (native(column)?, &column.ty) {
        (("tinyint", rest), Type::Int16) if !rest.contains("unsigned") => plain("int8"),
        (("year", _), Type::Int16) => plain("int32").debezium("time.Year"),
        (("time", _), Type::Interval) => plain("int64").debezium("time.MicroTime"),
        (("enum", _), Type::Enum { labels }) => labelled("data.Enum", labels),
        (("set", list), Type::Text) => {
            // No member of a set has a comma.
            let members = list.strip_prefix("('")?.strip_suffix("')")?.split("','");
            labelled("data.EnumSet", &members.map(|member| member.replace("''", "'")).collect::<Vec<_>>())
        }
        _ => return None,
    })
}

/// Appends a shape, whose bytes are its SRID and then its well-known binary form.
pub(super) fn shape(text: &str, point: bool, out: &mut Vec<u8>, bytes: &mut Vec<u8>) -> Result<(), Invalid> {
    const INVALID: Invalid = Invalid("geometry");
    value::bytes(text, bytes)?;
    let (&srid, wkb) = bytes.split_first_chunk().ok_or(INVALID)?;
    out.push(b'{');
    if point {
        let (&[x, y], []) = wkb.get(5..).ok_or(INVALID)?.as_chunks() else { return Err(INVALID) };
        for (name, coordinate) in [("\"x\":", x), ("\"y\":", y)] {
            out.raw(name);
            out.float(f64::from_le_bytes(coordinate));
            out.push(b',');
        }
    }
    out.raw("\"wkb\":");
    out.base64(wkb);
    out.raw(",\"srid\":");
    out.optional(Some(u32::from_le_bytes(srid).into()).filter(|&srid| srid != 0));
    out.raw(if point { "}" } else { ",\"extensions\":null}" });
    Ok(())
}
