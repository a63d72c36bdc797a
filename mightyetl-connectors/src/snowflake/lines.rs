//! Rows as the bodies of Snowpipe Streaming's requests: lines of JSON, compressed.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use mightyetl_core::{Batch, Column, Row, Table, Type};

use super::dialect::is_integer;
use crate::warehouse::types::WarehouseType;

/// The most that a request may carry, after compression.
const LARGEST_BODY: usize = 4_000_000;
/// Lines that fit even if they do not compress.
const MOST_LINES: usize = LARGEST_BODY - 10_000;

/// The rows of one load.
#[derive(Default)]
pub(super) struct Encoded {
    pub(super) bodies: Vec<Bytes>,
    /// The staged values of each row that no request can carry.
    pub(super) oversized: Vec<Vec<Option<String>>>,
}

/// Encodes the new rows of `rows`. It takes a while, so call it off the async threads.
pub(super) fn encode(table: &Table, rows: &Batch) -> Encoded {
    let (forms, mut scratch) = (Vec::from_iter(table.columns.iter().map(Form::of)), Vec::new());
    let (mut encoded, mut lines, mut line) = (Encoded::default(), Vec::new(), Vec::new());
    for row in rows.iter().filter_map(|change| change.after()) {
        line.clear();
        write_line(row, &forms, &mut scratch, &mut line);
        if line.len() > MOST_LINES {
            match gzip(&line) {
                body if body.len() <= LARGEST_BODY => encoded.bodies.push(body),
                _ => encoded.oversized.push(values(row, &forms, &mut scratch)),
            }
            continue;
        }
        if lines.len() + line.len() > MOST_LINES {
            encoded.bodies.push(gzip(&lines));
            lines.clear();
        }
        lines.extend_from_slice(&line);
    }
    encoded.bodies.extend((!lines.is_empty()).then(|| gzip(&lines)));
    encoded
}

/// What a column's text becomes in a change table.
enum Form {
    Integer,
    Text,
    /// Text with the JSON of an array of this type.
    List(Type),
}

impl Form {
    fn of(column: &Column) -> Self {
        match WarehouseType::of(&column.ty) {
            // Embedded, a JSON document or a number of any length would be rounded by `PARSE_JSON`.
            WarehouseType::List { element, delimiter } if *element == WarehouseType::Text => {
                Self::List(Type::Array { element: Box::new(Type::Text), delimiter })
            }
            WarehouseType::List { .. } => Self::List(column.ty.clone()),
            ty if is_integer(&ty) => Self::Integer,
            _ => Self::Text,
        }
    }

    fn text<'t>(&self, text: &'t str, scratch: &'t mut Vec<u8>) -> &'t str {
        let Self::List(ty) = self else { return text };
        scratch.clear();
        ty.write_json(text, scratch);
        str::from_utf8(scratch).expect("JSON is UTF-8")
    }
}

fn write_line(row: Row<'_>, forms: &[Form], scratch: &mut Vec<u8>, out: &mut Vec<u8>) {
    for ((column, form), cell) in row.table().columns.iter().zip(forms).zip(row.cells()) {
        out.push(if out.is_empty() { b'{' } else { b',' });
        Type::Text.write_json(&column.name, out);
        out.push(b':');
        match (cell.value(), form) {
            (None, _) => out.extend_from_slice(b"null"),
            (Some(text), Form::Integer) => Type::Int64.write_json(text, out),
            (Some(text), _) => Type::Text.write_json(form.text(text, scratch), out),
        }
    }
    out.extend_from_slice(b"}\n");
}

fn values(row: Row<'_>, forms: &[Form], scratch: &mut Vec<u8>) -> Vec<Option<String>> {
    row.cells().zip(forms).map(|(cell, form)| Some(form.text(cell.value()?, scratch).to_owned())).collect()
}

fn gzip(lines: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(lines).and_then(|()| encoder.finish()).expect("a Vec takes any bytes").into()
}
