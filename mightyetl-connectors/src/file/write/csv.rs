//! Writes CSV and TSV that a spreadsheet can open without running any of it.

use std::sync::Arc;

use mightyetl_core::{Cell, Change, Column, Error, JsonRows, Op, Result, Row, Table, Type};

use super::{Encoder, Style};

/// The first column of a stream's file.
const OP_COLUMN: &str = "_op";

pub(super) struct Csv {
    style: Style,
    /// The latest table, and its column for each of the header's.
    fitted: Option<Arc<Table>>,
    places: Vec<Option<usize>>,
}

impl Csv {
    pub(super) fn new(style: Style) -> Self {
        Self { style, fitted: None, places: Vec::new() }
    }

    fn row(&self, op: Op, row: Option<Row<'_>>, out: &mut Vec<u8>) {
        let start = out.len();
        if !self.style.finite {
            out.extend_from_slice(op.as_str().as_bytes());
            out.push(self.style.delimiter);
        }
        for &place in &self.places {
            if let Some((row, place)) = row.zip(place)
                && let Cell::Value(text) = row.cell(place)
            {
                self.value(&row.table().columns[place], text, out);
            }
            out.push(self.style.delimiter);
        }
        out.truncate(start.max(out.len().saturating_sub(1)));
        // Most readers pass over an empty line.
        out.extend_from_slice(if out.len() == start { b"\"\"\n" } else { b"\n" });
    }

    #[inline]
    fn value(&self, column: &Column, text: &str, out: &mut Vec<u8>) {
        match (&column.ty, text) {
            (Type::Bool, "t") => self.field("true", out),
            (Type::Bool, "f") => self.field("false", out),
            (Type::Json, _) if column.declared_type.is_empty() => self.field(&JsonRows::unquoted(text), out),
            (Type::Float32 | Type::Float64 | Type::Decimal(_), "-Infinity")
            | (Type::Date | Type::Timestamp { .. } | Type::TimestampTz { .. }, "-infinity") => {
                self.quoted(false, text, out);
            }
            _ => self.field(text, out),
        }
    }

    #[inline]
    fn field(&self, text: &str, out: &mut Vec<u8>) {
        self.quoted(self.style.guard_formulas && is_formula(text), text, out);
    }

    #[inline]
    fn quoted(&self, guarded: bool, text: &str, out: &mut Vec<u8>) {
        // A spreadsheet may split at any of the usual separators, whichever this file has.
        let is_special = |byte: u8| matches!(byte, b'"' | b'\n' | b'\r' | b',' | b';' | b'\t' | b'|');
        let has_special =
            text.bytes().fold(false, |found, byte| found | is_special(byte) | (byte == self.style.delimiter));
        let quote = (has_special || text.trim_ascii().is_empty()).then_some(b'"');
        out.extend(quote);
        out.extend(guarded.then_some(b'\''));
        match quote {
            Some(_) => out.extend_from_slice(text.replace('"', "\"\"").as_bytes()),
            None => out.extend_from_slice(text.as_bytes()),
        }
        out.extend(quote);
    }
}

impl Encoder for Csv {
    fn header(&self, table: &Table) -> Vec<String> {
        let mut names = self.style.columns.clone().unwrap_or_default();
        let others: Vec<_> = table.columns.iter().map(|column| &column.name).filter(|it| !names.contains(it)).collect();
        names.extend(others.into_iter().cloned());
        names
    }

    fn fit<'t>(&mut self, table: &'t Arc<Table>, header: &mut Vec<String>) -> Option<&'t str> {
        if self.fitted.as_ref().is_some_and(|fitted| Arc::ptr_eq(fitted, table)) {
            return None;
        }
        self.places = header.iter().map(|name| table.column(name)).collect();
        let extra = table.columns.iter().find(|column| !header.contains(&column.name));
        self.fitted = extra.is_none().then(|| table.clone());
        extra.map(|column| &*column.name)
    }

    fn begin(&self, header: &[String], out: &mut Vec<u8>) {
        let names = (!self.style.finite).then_some(OP_COLUMN).into_iter().chain(header.iter().map(String::as_str));
        let start = out.len();
        for name in names {
            self.field(name, out);
            out.push(self.style.delimiter);
        }
        out[start..].last_mut().into_iter().for_each(|last| *last = b'\n');
    }

    fn write(&mut self, change: Change<'_>, _: bool, out: &mut Vec<u8>) -> Result<()> {
        let (op, table) = (change.op(), change.table());
        if self.style.finite && matches!(op, Op::Update | Op::Delete) {
            return Err(Error::record(format!("a list of rows in CSV cannot hold a change of kind {}", op.as_str()))
                .in_table(&table.name)
                .with_remedy("write JSON Lines"));
        }
        // An empty field would read as NULL.
        let new_cells = change.after().filter(|_| op == Op::Update).into_iter().flat_map(Row::cells);
        if let Some((column, _)) = table.columns.iter().zip(new_cells).find(|(_, cell)| *cell == Cell::Unchanged) {
            return Err(Error::record("CSV cannot say that an update left a value alone")
                .in_table(&table.name)
                .in_column(&column.name)
                .with_remedy("write JSON Lines, or give the source's table REPLICA IDENTITY FULL"));
        }
        // One row cannot say which other row it replaces.
        if op == Op::Update && change.before().is_some() && (change.changes_key() || table.key.is_empty()) {
            self.row(Op::Delete, change.before(), out);
            self.row(Op::Insert, change.after(), out);
        } else {
            self.row(op, change.after().or(change.before()), out);
        }
        Ok(())
    }
}

/// Whether a spreadsheet could take it for a formula. A signed number is none.
#[inline]
fn is_formula(text: &str) -> bool {
    let trimmed = text.trim_start_matches(|c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}');
    match trimmed.chars().next() {
        _ if text.starts_with(['\t', '\r']) => true,
        Some('=' | '@' | '＝' | '＠' | '＋' | '－') => true,
        Some('+' | '-') => !is_unsigned_number(&trimmed[1..]),
        _ => false,
    }
}

/// With a point or a comma in any place, as locales differ.
fn is_unsigned_number(text: &str) -> bool {
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
    let only = |text: &str, also: &[u8]| {
        text.bytes().any(|byte| byte.is_ascii_digit())
            && text.bytes().all(|it| it.is_ascii_digit() || also.contains(&it))
    };
    only(digits, b".,") && only(exponent, b"")
}
