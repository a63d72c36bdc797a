//! Events that are not rows: logical messages, schema changes, and records for a topic of their own.

use std::sync::Arc;

use mightyetl_core::{Cell, Change, Error, Result, Row, Type, value};
use serde::Serialize;

use super::json::Json;
use super::plan::transaction_schema;
use super::records::Part;
use super::schema::{Schema, array, field, plain, structure};
use super::{Decimals, Encoder, Format, Plan, Records, source};
use crate::client::Topic;

impl Encoder {
    pub(super) fn message(
        &mut self,
        plan: &Plan,
        change: Change<'_>,
        row: Row<'_>,
        records: &mut Records,
    ) -> Result<()> {
        let key = self.key(plan, row, None, records)?;
        let value = wrapped(plan.schemas.as_ref().map(|schemas| &*schemas.value), records, |out| {
            let start = out.len();
            out.raw("{\"op\":\"m\",\"ts_ms\":");
            out.integer(self.now_ms());
            out.push(b',');
            self.transaction.write(&plan.source, change, out);
            out.raw(",\"transaction\":null,\"message\":");
            plan.new_row(row, None, out, &mut self.scratch)?;
            out.push(b'}');
            plan.avro.as_ref().map_or(Ok(()), |subjects| subjects.value(&out.split_off(start), out, &mut self.avro))
        })?;
        records.push(&plan.topic, key, value);
        Ok(())
    }

    /// Announces a table's definition on `topic`.
    pub(crate) fn schema_change(
        &mut self,
        change: Change<'_>,
        topic: &Arc<Topic>,
        records: &mut Records,
    ) -> Result<()> {
        #[derive(Serialize)]
        struct Described<'a> {
            name: &'a str,
            r#type: &'a str,
            nullable: bool,
            default: Option<&'a str>,
            backfill: Option<&'a str>,
        }
        let (table, source) = (change.table(), self.source_of(change.table()));
        let schemas = self.style.schemas.then(|| schema_change_schemas(&source));
        let name = |out: &mut Vec<u8>| {
            out.raw("\"schema\":");
            out.string(&table.name.schema);
            out.raw(",\"table\":");
            out.string(&table.name.name);
        };
        let key = wrapped(schemas.as_ref().map(|(key, _)| &**key), records, |out| {
            out.push(b'{');
            name(out);
            out.push(b'}');
            Ok(())
        })?;
        let value = wrapped(schemas.as_ref().map(|(_, value)| &**value), records, |out| {
            out.push(b'{');
            self.transaction.write(&source, change, out);
            out.push(b',');
            name(out);
            let columns = table.columns.iter().map(|column| Described {
                name: &column.name,
                r#type: &column.declared_type,
                nullable: column.nullable,
                default: column.default.as_deref(),
                backfill: column.backfill.as_deref(),
            });
            out.raw(",\"columns\":");
            serde_json::to_writer(&mut *out, &columns.collect::<Vec<_>>()).map_err(Error::record)?;
            out.raw(",\"key\":[");
            for &index in &table.key {
                out.string(&table.columns[index].name);
                out.push(b',');
            }
            out.close(b']');
            out.raw(",\"ts_ms\":");
            out.integer(self.now_ms());
            out.push(b'}');
            Ok(())
        })?;
        // A declared type hides a domain's base, and a file's columns have none.
        let types = serde_json::json!({
            "version": 1,
            "flat": self.style.format == Format::Flat,
            "precise": self.style.decimals == Decimals::Precise,
            "types": table.columns.iter().map(|column| &column.ty).collect::<Vec<_>>(),
        });
        let types = records.text(&types.to_string());
        records.header("mightyetl.types", types);
        records.push(topic, key, value);
        Ok(())
    }
}

/// Adds the record of an `Op::Publish` as it is. `row` has a topic, a key, a payload and any number of headers.
pub(crate) fn publish(row: Row<'_>, topic: &Arc<Topic>, records: &mut Records) -> Result<()> {
    let columns = &row.table().columns;
    let verbatim = |index: usize, records: &mut Records| -> Result<Part> {
        let start = records.bytes.len();
        match (row.cell(index), &columns[index].ty) {
            (Cell::Null, _) => return Ok(None),
            (Cell::Unchanged, _) => Err(Error::record("the source did not send a value that is to be published")),
            (Cell::Value(text), Type::Bytes) => value::bytes(text, &mut records.bytes).map_err(Error::from),
            (Cell::Value(text), _) => {
                records.bytes.raw(text);
                Ok(())
            }
        }
        .map_err(|error| error.in_column(&columns[index].name))?;
        Ok(Some(start..records.bytes.len()))
    };
    let (key, payload) = (verbatim(1, records)?, verbatim(2, records)?);
    for (index, column) in columns.iter().enumerate().skip(3) {
        let value = verbatim(index, records)?;
        records.header(column.name.as_str(), value);
    }
    records.push(topic, key, payload);
    Ok(())
}

/// Appends a key or a value, inside its schema if it has one.
#[inline]
pub(super) fn wrapped(
    schema: Option<&str>,
    records: &mut Records,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<Part> {
    let out = &mut records.bytes;
    let start = out.len();
    if let Some(opening) = schema {
        out.raw(opening);
    }
    write(out)?;
    if schema.is_some() {
        out.push(b'}');
    }
    Ok(Some(start..out.len()))
}

pub(super) fn message_schemas() -> (Schema, Schema) {
    let prefix = field("prefix", "string").optional();
    let message = structure([prefix.clone(), field("content", "bytes").optional()]);
    let value = structure([
        field("op", "string"),
        field("ts_ms", "int64").optional(),
        source::schema(false),
        transaction_schema(),
        message.debezium("connector.postgresql.Message").field("message"),
    ]);
    (
        structure([prefix]).debezium("connector.postgresql.MessageKey"),
        value.debezium("connector.postgresql.MessageValue"),
    )
}

fn schema_change_schemas(source: &source::TablePart) -> (String, String) {
    let name = [field("schema", "string"), field("table", "string")];
    let column = structure([
        field("name", "string"),
        field("type", "string"),
        field("nullable", "boolean"),
        field("default", "string").optional(),
        field("backfill", "string").optional(),
    ]);
    let rest = [array(column).field("columns"), array(plain("string")).field("key"), field("ts_ms", "int64")];
    let value = structure([source.schema()].into_iter().chain(name.clone()).chain(rest));
    let opening = |schema: Schema, name| schema.named(name).version(1).opening();
    (opening(structure(name), "mightyetl.SchemaChangeKey"), opening(value, "mightyetl.SchemaChange"))
}
