//! All that one version of a table decides about its events, worked out once.

use std::sync::Arc;

use mightyetl_core::{Cell, Error, Result, Row, Table};

use super::avro::Subjects;
use super::encoding::Encoding;
use super::json::{Json, quote};
use super::schema::{Schema, field, structure};
use super::source::TablePart;
use super::{Format, Style};
use crate::client::Topic;

pub(crate) struct Plan {
    pub(crate) table: Arc<Table>,
    pub(crate) topic: Arc<Topic>,
    pub(super) source: TablePart,
    /// Each column's `"name":`, and its encoding.
    pub(super) fields: Vec<(String, Encoding)>,
    style: Style,
    pub(super) schemas: Option<Schemas>,
    pub(super) avro: Option<Box<Subjects>>,
}

/// What goes in front of each payload.
pub(super) struct Schemas {
    pub(super) key: String,
    pub(super) value: String,
    /// For an event whose old row lacks a NOT NULL column: only the key's columns are required.
    pub(super) partial_value: String,
}

impl Plan {
    pub(super) fn new(table: Arc<Table>, topic: Arc<Topic>, source: TablePart, style: Style) -> Self {
        let fields = table.columns.iter().map(|column| (quote(&column.name) + ":", Encoding::of_column(column, style)));
        Self { fields: fields.collect(), table, topic, source, style, schemas: None, avro: None }
    }

    /// The schemas of the key and of the envelope. In one that is `partial`, only the key's columns are required.
    pub(super) fn row_schemas(&self, partial: bool) -> (Schema, Schema) {
        let (table, topic) = (&self.table, &self.topic.name);
        let column = |index: usize| {
            let optional = table.columns[index].nullable || (partial && !table.key.contains(&index));
            Schema::column(&table.columns[index], optional, self.style)
        };
        let row = structure((0..table.columns.len()).map(column)).optional().named(format!("{topic}.Value"));
        let fields = [row.clone().field("before"), row.field("after"), self.source.schema(), transaction_schema()];
        let times = ["ts_ms", "ts_us", "ts_ns"].map(|name| field(name, "int64").optional());
        let fields = fields.into_iter().chain([field("op", "string")]).chain(times);
        let key = structure(table.key.iter().copied().map(column)).named(format!("{topic}.Key"));
        (key, structure(fields).named(format!("{topic}.Envelope")).version(2))
    }

    /// Appends the key of `row`, without a schema. `earlier` fills in what the source did not send again.
    #[inline]
    pub(super) fn key(
        &self,
        row: Row<'_>,
        earlier: Option<Row<'_>>,
        out: &mut Vec<u8>,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        out.push(b'{');
        for &index in &self.table.key {
            self.field(index, self.key_part(row, earlier, index)?, out, scratch)?;
        }
        out.close(b'}');
        Ok(())
    }

    #[inline]
    pub(super) fn key_part<'a>(&self, row: Row<'a>, earlier: Option<Row<'a>>, index: usize) -> Result<Option<&'a str>> {
        match known(row.cell(index), earlier, index) {
            Cell::Unchanged => Err(self.blame(index, Error::record("the source did not send a part of the key"))),
            cell => Ok(cell.value()),
        }
    }

    /// Appends a key that [`key`](Self::key) has taken, as Kafka Connect shows it in a header: there a precise
    /// decimal is a number, and no character beyond ASCII is escaped.
    pub(super) fn key_header(
        &self,
        row: Row<'_>,
        earlier: Option<Row<'_>>,
        out: &mut Vec<u8>,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        out.push(b'{');
        for &index in &self.table.key {
            match (&self.fields[index], known(row.cell(index), earlier, index).value()) {
                ((name, Encoding::Unscaled { .. }), Some(digits)) => out.raw(&format!("{name}{digits},")),
                ((name, Encoding::Text), Some(text)) => out.raw(&format!("{name}{},", serde_json::Value::from(text))),
                (_, text) => self.field(index, text, out, scratch)?,
            }
        }
        out.close(b'}');
        Ok(())
    }

    /// Appends a row as it was. What the source did not send is null, or left out in the flat format.
    #[inline]
    pub(super) fn old_row(&self, row: Row<'_>, out: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        out.push(b'{');
        for (index, cell) in row.cells().enumerate() {
            if self.style.format == Format::Debezium || cell != Cell::Unchanged {
                self.field(index, cell.value(), out, scratch)?;
            }
        }
        out.close(b'}');
        Ok(())
    }

    /// Appends a row as it is now. What the source did not send is never null.
    #[inline]
    pub(super) fn new_row(
        &self,
        row: Row<'_>,
        earlier: Option<Row<'_>>,
        out: &mut Vec<u8>,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        out.push(b'{');
        for (index, cell) in row.cells().enumerate() {
            match known(cell, earlier, index) {
                Cell::Unchanged if self.style.format == Format::Flat => {}
                Cell::Unchanged => {
                    let (name, encoding) = &self.fields[index];
                    out.raw(name);
                    let written = encoding.write_unavailable(&self.table.columns[index].ty, self.style.schemas, out);
                    written.map_err(|error| self.blame(index, error))?;
                    out.push(b',');
                }
                cell => self.field(index, cell.value(), out, scratch)?,
            }
        }
        out.close(b'}');
        Ok(())
    }

    /// Whether a row would show null in a column whose schema does not allow that.
    pub(super) fn is_partial(&self, row: Row<'_>) -> bool {
        row.cells().zip(&self.table.columns).any(|(cell, column)| !column.nullable && cell.value().is_none())
    }

    #[inline]
    fn field(&self, index: usize, text: Option<&str>, out: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<()> {
        let (name, encoding) = &self.fields[index];
        out.raw(name);
        match text {
            Some(text) => {
                encoding.write(text, self.style.schemas, out, scratch).map_err(|error| self.blame(index, error))?
            }
            None => out.raw("null"),
        }
        out.push(b',');
        Ok(())
    }

    #[cold]
    pub(super) fn blame(&self, index: usize, error: Error) -> Error {
        // Avro cannot do without its schema.
        let remedy = error.remedy().filter(|_| self.avro.is_some());
        let error = match remedy.map(|remedy| remedy.replace("`schemas: false`", "`format: debezium`")) {
            Some(remedy) => error.with_remedy(remedy),
            None => error,
        };
        error.in_column(&self.table.columns[index].name)
    }
}

#[inline]
pub(super) fn known<'a>(cell: Cell<'a>, earlier: Option<Row<'a>>, index: usize) -> Cell<'a> {
    match (cell, earlier) {
        (Cell::Unchanged, Some(earlier)) => earlier.cell(index),
        _ => cell,
    }
}

pub(super) fn transaction_schema() -> Schema {
    let fields = [field("id", "string"), field("total_order", "int64"), field("data_collection_order", "int64")];
    structure(fields).optional().named("event.block").version(1).field("transaction")
}
