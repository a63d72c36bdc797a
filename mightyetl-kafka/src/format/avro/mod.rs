//! Debezium's events in Avro, as Confluent's converter for Kafka Connect writes them.
//!
//! Common values are written directly. The others go through their JSON, so each type's encoding is defined once.

mod definition;
mod shape;

use mightyetl_core::value::{self, Invalid};
use mightyetl_core::{Cell, Error, Result, Row};

use self::shape::{Kind, Shape};
use super::encoding::Encoding;
use super::other::wrapped;
use super::plan::known;
use super::records::Part;
use super::schema::Schema;
use super::{Encoder, Event, Plan, Records};
use crate::avro::{Binary, Registry};

/// The branches of a union that has null first.
const ABSENT: i64 = 0;
const PRESENT: i64 = 1;

/// The key and the value of one plan.
pub(super) struct Subjects {
    key: Subject,
    value: Subject,
    is_registered: bool,
}

struct Subject {
    schema: Schema,
    shape: Shape,
    id: u32,
}

#[derive(Default)]
pub(super) struct Buffers {
    json: Vec<u8>,
    scratch: Vec<u8>,
}

impl Plan {
    /// Whether it must [`register`](Self::register) before it encodes anything.
    pub(crate) fn needs_registry(&self) -> bool {
        self.avro.as_ref().is_some_and(|subjects| !subjects.is_registered)
    }

    /// Gets the ids of its schemas.
    pub(crate) async fn register(&mut self, registry: &mut Registry) -> Result<()> {
        let mut ids = Vec::new();
        for (subject, schema) in self.definitions()? {
            ids.push(registry.register(&subject, &schema).await.map_err(|error| self.in_table(error))?);
        }
        if let Some(subjects) = &mut self.avro {
            [&mut subjects.value, &mut subjects.key].into_iter().zip(ids).for_each(|(subject, id)| subject.id = id);
            subjects.is_registered = true;
        }
        Ok(())
    }

    /// Says why the registry would refuse its schemas, and registers none.
    pub(crate) async fn rehearse(&self, registry: &Registry) -> Result<()> {
        for (subject, schema) in self.definitions()? {
            registry.rehearse(&subject, &schema).await.map_err(|error| self.in_table(error))?;
        }
        Ok(())
    }

    /// The subject and the Avro schema of the value, and then of the key if there is one.
    pub(crate) fn definitions(&self) -> Result<Vec<(String, String)>> {
        let all = self.avro.iter().flat_map(|subjects| [("value", &subjects.value), ("key", &subjects.key)]);
        let defined = all.take(if self.table.key.is_empty() { 1 } else { 2 }).map(|(part, subject)| {
            let schema = definition::of(&subject.schema).map_err(|error| self.in_table(error))?;
            Ok((format!("{}-{part}", self.topic.name), schema))
        });
        defined.collect()
    }

    fn in_table(&self, error: Error) -> Error {
        if self.table.name.name.is_empty() { error } else { error.in_table(&self.table.name) }
    }

    #[inline]
    fn avro_cell(
        &self,
        index: usize,
        cell: Cell<'_>,
        shape: &Shape,
        out: &mut Vec<u8>,
        with: &mut Buffers,
    ) -> Result<()> {
        let (encoding, Buffers { json, scratch }) = (&self.fields[index].1, with);
        let mut write = || {
            json.clear();
            match (cell, encoding, &shape.kind) {
                (Cell::Null, ..) => return shape.null(out),
                (Cell::Value(text), Encoding::Text, _) => shape.present(out).sized(text.as_bytes()),
                (Cell::Value(text), Encoding::Integer, Kind::Int) => {
                    shape.present(out).long(text.parse::<i32>().map_err(|_| Invalid("integer"))?.into());
                }
                (Cell::Value(text), Encoding::Integer, _) => {
                    shape.present(out).long(text.parse().map_err(|_| Invalid("integer"))?);
                }
                (Cell::Value(text), Encoding::Bytes, _) => {
                    scratch.clear();
                    value::bytes(text, scratch)?;
                    shape.present(out).sized(scratch);
                }
                (Cell::Value(text), ..) => {
                    encoding.write(text, true, json, scratch)?;
                    shape.convert(json, out, scratch)?;
                }
                (Cell::Unchanged, ..) => {
                    encoding.write_unavailable(&self.table.columns[index].ty, true, json)?;
                    shape.convert(json, out, scratch)?;
                }
            }
            Ok(())
        };
        write().map_err(|error| self.blame(index, error))
    }
}

impl Subjects {
    pub(super) fn new((key, value): (Schema, Schema)) -> Self {
        let subject = |schema| Subject { shape: Shape::of(&schema), schema, id: 0 };
        Self { key: subject(key), value: subject(value), is_registered: false }
    }

    #[inline]
    pub(super) fn key(
        &self,
        plan: &Plan,
        row: Row<'_>,
        earlier: Option<Row<'_>>,
        out: &mut Vec<u8>,
        with: &mut Buffers,
    ) -> Result<()> {
        out.frame(self.key.id);
        for (&index, shape) in plan.table.key.iter().zip(self.key.shape.fields()) {
            let cell = plan.key_part(row, earlier, index)?.map_or(Cell::Null, Cell::Value);
            plan.avro_cell(index, cell, shape, out, with)?;
        }
        Ok(())
    }

    /// Appends a whole value, from its JSON.
    pub(super) fn value(&self, json: &[u8], out: &mut Vec<u8>, with: &mut Buffers) -> Result<()> {
        out.frame(self.value.id);
        self.value.shape.convert(json, out, &mut with.scratch)
    }
}

impl Encoder {
    pub(super) fn avro_envelope(
        &mut self,
        subjects: &Subjects,
        event: &Event<'_>,
        records: &mut Records,
    ) -> Result<Part> {
        let &Event { plan, change, op, before, after } = event;
        let [row, _, source, ..] = subjects.value.shape.fields() else { unreachable!("an envelope has these fields") };
        let with = &mut self.avro;
        wrapped(None, records, |out| {
            out.frame(subjects.value.id);
            out.long(before.map_or(ABSENT, |_| PRESENT));
            for (index, (cell, shape)) in before.into_iter().flat_map(Row::cells).zip(row.fields()).enumerate() {
                // What the source did not send of an old row is null, except for a key that stayed as it was.
                let cell = if shape.is_optional() { cell } else { known(cell, after, index) };
                plan.avro_cell(index, cell.value().map_or(Cell::Null, Cell::Value), shape, out, with)?;
            }
            out.long(after.map_or(ABSENT, |_| PRESENT));
            for (index, (cell, shape)) in after.into_iter().flat_map(Row::cells).zip(row.fields()).enumerate() {
                plan.avro_cell(index, known(cell, change.before(), index), shape, out, with)?;
            }
            with.json.clear();
            self.transaction.write(&plan.source, change, &mut with.json);
            source.convert(&with.json["\"source\":".len()..], out, &mut with.scratch)?;
            // No `transaction`.
            out.long(ABSENT);
            out.sized(&[op]);
            for unit in [1_000_000, 1000, 1] {
                out.long(PRESENT);
                out.long(self.now_ns / unit);
            }
            Ok(())
        })
    }
}
