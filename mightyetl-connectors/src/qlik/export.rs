//! Writes a table of the mirror as the CSV file that Qlik gets.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use mightyetl_core::{Error, Result};
use rusqlite::OpenFlags;
use rusqlite::types::ValueRef;

use super::in_state;
use super::tables::Entry;
use crate::http::{hex_digest, sha256};
use crate::sqlite::schema::name_in_file;
use crate::sqlite::worker::{connect, failure, ident};

/// Without it, a load script that names no character set may read the file as ANSI.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A table's file, on the disk.
pub(super) struct Export {
    pub(super) file: File,
    pub(super) size: u64,
    pub(super) digest: String,
}

/// Writes the committed rows into a file at `draft`, which is gone once the result is dropped.
pub(super) fn export(mirror: &Path, table: &Entry, draft: &Path) -> Result<Export> {
    let failed = |error| in_state(draft, &error);
    let file = File::options().read(true).write(true).create(true).truncate(true).open(draft).map_err(failed)?;
    std::fs::remove_file(draft).map_err(failed)?;
    let (mut out, mut digest, mut size) = (BufWriter::with_capacity(1 << 16, &file), sha256(), 0);
    let mut end = |line: &mut Vec<u8>| {
        // A reader would pass over an empty line.
        line.extend_from_slice(if line.is_empty() { b"\"\"\n" } else { b"\n" });
        digest.update(line);
        size += line.len() as u64;
        out.write_all(line).map(|()| line.clear()).map_err(failed)
    };

    let mut line = Vec::from(BYTE_ORDER_MARK);
    for (index, name) in table.columns.iter().enumerate() {
        line.extend((index > 0).then_some(b','));
        field(name.as_bytes(), &mut line);
    }
    end(&mut line)?;

    let (db, name) = (connect(mirror, OpenFlags::SQLITE_OPEN_READ_ONLY)?, name_in_file(&table.name));
    if db.table_exists(None, name.as_str()).map_err(failure)? {
        let columns: Vec<_> = table.columns.iter().map(|column| format!("t.{}", ident(column))).collect();
        let mut query =
            db.prepare(&format!("SELECT {} FROM {} t", columns.join(", "), ident(&name))).map_err(failure)?;
        let mut rows = query.query([]).map_err(failure)?;
        while let Some(row) = rows.next().map_err(failure)? {
            for index in 0..columns.len() {
                line.extend((index > 0).then_some(b','));
                cell(row.get_ref(index).map_err(failure)?, table.booleans.contains(&index), &mut line)?;
            }
            end(&mut line)?;
        }
    }
    out.into_inner().map_err(io::IntoInnerError::into_error).map_err(failed)?;
    Ok(Export { file, size, digest: hex_digest(digest, 16) })
}

fn cell(value: ValueRef<'_>, is_boolean: bool, line: &mut Vec<u8>) -> Result<()> {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    match value {
        ValueRef::Null => {}
        ValueRef::Text(b"1") if is_boolean => line.extend_from_slice(b"true"),
        ValueRef::Text(b"0") if is_boolean => line.extend_from_slice(b"false"),
        ValueRef::Text(text) => field(text, line),
        ValueRef::Blob(bytes) => {
            line.extend_from_slice(b"\\x");
            line.extend(bytes.iter().flat_map(|&byte| [HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]));
        }
        ValueRef::Integer(_) | ValueRef::Real(_) => {
            return Err(Error::fatal("something else has written to the mirror"));
        }
    }
    Ok(())
}

/// Qlik trims a bare value, and may take a single quote for a quote too.
fn field(text: &[u8], line: &mut Vec<u8>) {
    let is_special = |byte: &u8| matches!(byte, b'"' | b'\'' | b',' | ..b' ');
    if !text.is_empty() && text.trim_ascii().len() == text.len() && !text.iter().any(is_special) {
        return line.extend_from_slice(text);
    }
    line.push(b'"');
    for piece in text.split_inclusive(|&byte| byte == b'"') {
        line.extend_from_slice(piece);
        line.extend(piece.last().filter(|&&last| last == b'"'));
    }
    line.push(b'"');
}
