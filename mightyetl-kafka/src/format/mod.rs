//! Turns changes into Kafka records. It does no I/O, and allocates nothing for an ordinary row.

mod avro;
mod encoding;
pub(crate) mod json;
mod mysql;
mod other;
mod plan;
mod records;
mod schema;
mod source;
mod spatial;
#[cfg(test)]
mod tests;
pub(crate) mod time;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use mightyetl_core::{Catalog, Cell, Change, Op, Result, Row, Table};
use schemars::JsonSchema;
use serde::Deserialize;

use self::json::Json;
pub(crate) use self::other::publish;
use self::other::wrapped;
pub(crate) use self::plan::Plan;
use self::records::Part;
pub(crate) use self::records::{Place, Record, Records};
use self::source::{TablePart, TransactionPart};
use crate::client::Topic;

/// The shape of a record's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// Debezium's JSON envelope, with `before`, `after`, `source` and `op`.
    #[default]
    Debezium,
    /// Just the new row, with natural JSON values. A delete is a tombstone.
    Flat,
    /// Debezium's envelope in Avro, with its schemas in a [`SchemaRegistry`](crate::SchemaRegistry).
    Avro,
}

/// How the Debezium and Avro formats show a decimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decimals {
    /// Its exact digits, as in `"12.34"`.
    #[default]
    String,
    /// Kafka Connect's binary form, as in `"BNI="`.
    Precise,
}

/// The settings that decide what records look like.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub(crate) format: Format,
    pub(crate) schemas: bool,
    pub(crate) decimals: Decimals,
    pub(crate) tombstones: bool,
    pub(crate) truncates: bool,
}

pub(crate) struct Encoder {
    style: Style,
    connector: String,
    prefix: String,
    database: String,
    transaction: TransactionPart,
    now_ns: i64,
    /// The end of an envelope, from after the letter of its `op`.
    ending: Vec<u8>,
    scratch: Vec<u8>,
    avro: avro::Buffers,
}

impl Encoder {
    pub(crate) fn new(style: Style, prefix: &str, catalog: &Catalog) -> Self {
        Self {
            style,
            connector: catalog.system.clone(),
            prefix: prefix.into(),
            database: catalog.database.clone(),
            transaction: TransactionPart::default(),
            now_ns: 0,
            ending: Vec::new(),
            scratch: Vec::new(),
            avro: avro::Buffers::default(),
        }
    }

    /// The plan for changes like this one, which go to `topic`.
    pub(crate) fn plan(&self, change: Change<'_>, topic: Arc<Topic>) -> Plan {
        self.plan_of(change.table(), change.op() == Op::Message, topic)
    }

    /// The plan for a table's rows, or for messages.
    pub(crate) fn plan_of(&self, table: &Arc<Table>, is_message: bool, topic: Arc<Topic>) -> Plan {
        let mut plan = Plan::new(table.clone(), topic, self.source_of(table), self.style);
        let schemas = |partial| if is_message { other::message_schemas() } else { plan.row_schemas(partial) };
        if self.style.format == Format::Avro {
            plan.avro = Some(avro::Subjects::new(schemas(true)).into());
        } else if self.style.schemas {
            let (key, value) = schemas(false);
            let partial_value = schemas(true).1.opening();
            plan.schemas = Some(plan::Schemas { key: key.opening(), value: value.opening(), partial_value });
        }
        plan
    }

    /// Reads the clock, once for all that is added to `records`.
    pub(crate) fn start(&mut self) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
        self.now_ns = now;
        self.ending.clear();
        for (name, time) in [("\",\"ts_ms\":", self.now_ms()), (",\"ts_us\":", now / 1000), (",\"ts_ns\":", now)] {
            self.ending.raw(name);
            self.ending.integer(time);
        }
        self.ending.push(b'}');
    }

    /// Adds the records of a change to a row, of a truncate, or of a message.
    #[inline]
    pub(crate) fn encode(&mut self, plan: &Plan, change: Change<'_>, records: &mut Records) -> Result<()> {
        let (before, after) = (change.before(), change.after());
        let event = |op, before, after| Event { plan, change, op, before, after };
        match (before, after) {
            (None, None) if !self.style.truncates => Ok(()),
            (None, None) => self.event(event(b't', None, None), None, None, records),
            (Some(old), None) => {
                let key = self.key(plan, old, None, records)?;
                self.event(event(b'd', before, None), key, None, records)
            }
            (_, Some(row)) if change.op() == Op::Message && self.style.format != Format::Flat => {
                self.message(plan, change, row, records)
            }
            (_, Some(new)) => {
                let key = self.key(plan, new, before, records)?;
                if let Some(old) = before.filter(|_| change.changes_key()) {
                    let old_key = self.key(plan, old, None, records)?;
                    let [old_bytes, new_bytes] = [&old_key, &key].map(|key| key.clone().map(|at| &records.bytes[at]));
                    if old_bytes != new_bytes {
                        let mut header = |name, row| {
                            let text =
                                wrapped(None, records, |out| plan.key_header(row, before, out, &mut self.scratch));
                            text.map(|text| Some((name, text)))
                        };
                        let (to, from) = (header("__debezium.newkey", new)?, header("__debezium.oldkey", old)?);
                        self.event(event(b'd', before, None), old_key, to, records)?;
                        return self.event(event(b'c', None, after), key, from, records);
                    }
                }
                let op = match change.op() {
                    Op::Read => b'r',
                    Op::Update => b'u',
                    _ => b'c',
                };
                self.event(event(op, before, after), key, None, records)
            }
        }
    }

    fn event(
        &mut self,
        event: Event<'_>,
        key: Part,
        header: Option<(&str, Part)>,
        records: &mut Records,
    ) -> Result<()> {
        let push = |records: &mut Records, value| {
            if let Some((name, value)) = &header {
                records.header(*name, value.clone());
            }
            records.push(&event.plan.topic, key.clone(), value);
            // Order holds only within a partition: rows without a key share one, and a truncate has a place in each.
            if key.is_none() {
                records.place(if event.plan.table.key.is_empty() { Place::First } else { Place::Everywhere });
            }
        };
        if self.style.format == Format::Flat {
            let value = self.flat(&event, key.is_some(), records)?;
            push(records, value);
        } else {
            let value = match &event.plan.avro {
                Some(subjects) => self.avro_envelope(subjects, &event, records)?,
                None => self.envelope(&event, records)?,
            };
            push(records, value);
            if event.op == b'd' && self.style.tombstones {
                push(records, None);
            }
        }
        Ok(())
    }

    #[inline]
    fn envelope(&mut self, event: &Event<'_>, records: &mut Records) -> Result<Part> {
        let &Event { plan, change, op, before, after } = event;
        let schema = plan.schemas.as_ref().map(|schemas| match before {
            Some(old) if plan.is_partial(old) => &*schemas.partial_value,
            _ => &*schemas.value,
        });
        wrapped(schema, records, |out| {
            out.raw("{\"before\":");
            match before {
                Some(old) => plan.old_row(old, out, &mut self.scratch)?,
                None => out.raw("null"),
            }
            out.raw(",\"after\":");
            match after {
                Some(new) => plan.new_row(new, change.before(), out, &mut self.scratch)?,
                None => out.raw("null"),
            }
            out.push(b',');
            self.transaction.write(&plan.source, change, out);
            out.raw(",\"transaction\":null,\"op\":\"");
            out.push(op);
            out.extend_from_slice(&self.ending);
            Ok(())
        })
    }

    /// The new row, or null. A null without a key says nothing by itself, so a header says what is gone.
    fn flat(&mut self, event: &Event<'_>, has_key: bool, records: &mut Records) -> Result<Part> {
        let (plan, scratch) = (event.plan, &mut self.scratch);
        match (event.before, event.after) {
            (_, Some(new)) => {
                let is_left_out = |(index, cell)| plan::known(cell, event.change.before(), index) == Cell::Unchanged;
                if new.cells().enumerate().any(is_left_out) {
                    records.header("mightyetl.partial", Some(0..0));
                }
                return wrapped(None, records, |out| plan.new_row(new, event.change.before(), out, scratch));
            }
            (Some(_), None) if has_key => {}
            (Some(old), None) => {
                let row = wrapped(None, records, |out| plan.old_row(old, out, scratch))?;
                records.header("mightyetl.deleted", row);
            }
            (None, None) => {
                // The same in each partition, and another for each truncate.
                let copy = if event.change.starts_copy() { ".copy" } else { "" };
                let identity = records.text(&format!("{}.{}{copy}", self.now_ns, event.change.offset()));
                records.header("mightyetl.truncated", identity);
            }
        }
        Ok(None)
    }

    #[inline]
    fn key(&mut self, plan: &Plan, row: Row<'_>, earlier: Option<Row<'_>>, records: &mut Records) -> Result<Part> {
        if plan.table.key.is_empty() {
            return Ok(None);
        }
        if let Some(subjects) = &plan.avro {
            return wrapped(None, records, |out| subjects.key(plan, row, earlier, out, &mut self.avro));
        }
        let schema = plan.schemas.as_ref().map(|schemas| &*schemas.key);
        wrapped(schema, records, |out| plan.key(row, earlier, out, &mut self.scratch))
    }

    fn now_ms(&self) -> i64 {
        self.now_ns / 1_000_000
    }

    fn source_of(&self, table: &Table) -> TablePart {
        TablePart::new(&self.connector, &self.prefix, &self.database, table)
    }
}

/// A change, or one half of a change of key.
struct Event<'a> {
    plan: &'a Plan,
    change: Change<'a>,
    op: u8,
    before: Option<Row<'a>>,
    after: Option<Row<'a>>,
}
