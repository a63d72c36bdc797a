//! A Delta table's columns, and how they follow the source's. There is no I/O here.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{Field, Schema, SchemaRef};
use mightyetl_core::apply::{Cells, stale};
use mightyetl_core::{Cell, Column, Error, Result, Table};
use serde_json::{Value, json};

use super::files::{self, converted};
use super::log::Definition;
use super::protocol::refusal;
use crate::warehouse::arrow::Columns;
use crate::warehouse::arrow_text::Texts;
use crate::warehouse::types::WarehouseType;
use crate::warehouse::{Alteration, Shape};

const NAMES: [(WarehouseType, &str); 11] = [
    (WarehouseType::Boolean, "boolean"),
    (WarehouseType::Int16, "short"),
    (WarehouseType::Int32, "integer"),
    (WarehouseType::Int64, "long"),
    (WarehouseType::Float32, "float"),
    (WarehouseType::Float64, "double"),
    (WarehouseType::Text, "string"),
    (WarehouseType::Binary, "binary"),
    (WarehouseType::Date, "date"),
    (WarehouseType::Timestamp, "timestamp_ntz"),
    (WarehouseType::TimestampTz, "timestamp"),
];

fn spelled(ty: &WarehouseType) -> Value {
    match ty {
        WarehouseType::Decimal { precision, scale } => format!("decimal({precision},{scale})").into(),
        WarehouseType::List { element, .. } => {
            json!({ "type": "array", "elementType": spelled(element), "containsNull": true })
        }
        plain => json!(NAMES.iter().find(|(ty, _)| ty == plain).map(|(_, name)| name)),
    }
}

fn parsed(ty: &Value) -> Option<WarehouseType> {
    let Some(text) = ty.as_str() else {
        let element = parsed(Some(&ty["elementType"]).filter(|element| element.is_string())?)?;
        return Some(WarehouseType::List { element: element.into(), delimiter: b',' });
    };
    NAMES.into_iter().find(|(_, name)| *name == text).map(|(ty, _)| ty).or_else(|| {
        let (precision, scale) = text.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
        Some(WarehouseType::Decimal { precision: precision.trim().parse().ok()?, scale: scale.trim().parse().ok()? })
    })
}

/// A type as an error or a [`Shape`] has it.
fn shown(ty: &WarehouseType) -> String {
    match ty {
        WarehouseType::List { element, .. } => format!("array<{}>", shown(element)),
        plain => spelled(plain).as_str().unwrap_or_default().into(),
    }
}

/// What a table's rows allow when a column's new type does not hold its old values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rows {
    /// There are none.
    None,
    /// They mirror a source that can send them again.
    Copied,
    /// They mirror a source that cannot.
    Loaded,
    /// They are a history, whose rows stay as they were sent.
    History,
}

#[derive(Clone)]
struct Slot {
    name: String,
    ty: WarehouseType,
    /// Its comment and the like.
    notes: Value,
    origin: Origin,
}

/// Where the values of a column come from when the table is rewritten.
#[derive(Clone, PartialEq)]
enum Origin {
    Column(usize),
    Constant(Option<String>),
}

#[derive(Clone, Default)]
pub(super) struct Layout(Vec<Slot>);

impl Layout {
    pub(super) fn of(fields: &[Value]) -> Result<Self> {
        let slot = |(index, field): (usize, &Value)| {
            let name = field["name"].as_str().unwrap_or_default().to_owned();
            let ty = parsed(&field["type"]).ok_or_else(|| {
                refusal(
                    &format!("a column of the type {}", field["type"]),
                    "let the pipeline make a table in another `path`",
                )
                .in_column(&name)
            })?;
            Ok(Slot { name, ty, notes: field["metadata"].clone(), origin: Origin::Column(index) })
        };
        fields.iter().enumerate().map(slot).collect::<Result<_>>().map(Self)
    }

    pub(super) fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.0.iter().map(|it| Field::new(&it.name, it.ty.arrow(), true)).collect::<Vec<_>>()))
    }

    /// The layout and definition that take the rows of `table`. `shape` is that of the current definition.
    pub(super) fn follow(&self, shape: Option<&str>, table: &Table, rows: Rows) -> Result<(Self, Definition)> {
        if table.columns.is_empty() {
            return Err(Error::fatal("a Delta table needs at least one column").with_remedy("leave the table out"));
        }
        let spell = |column: &Column| shown(&WarehouseType::of(&column.ty));
        let damaged = |_| Error::fatal("the table's property mightyetl.shape is damaged").with_remedy("unset it");
        let kept: Option<Shape> = shape.map(serde_json::from_str).transpose().map_err(damaged)?;
        let (shape, alterations) = match &kept {
            Some(kept) => kept.evolve(table, spell)?,
            None => (Shape::of(table, spell)?, Vec::new()),
        };
        // Rows that were written while a column was left out lack its values.
        let mut left_out = kept.iter().flat_map(|kept| &kept.columns).filter(|it| it.is_dropped && it.id.is_some());
        if rows == Rows::Copied && left_out.any(|it| table.columns.iter().any(|column| column.id == it.id)) {
            return Err(stale(table));
        }
        let mut next = self.clone();
        // The old type of a column that is filled anew does not matter.
        let is_moot = |it: &Alteration| matches!(it, Alteration::Retype { column, .. } if alterations.contains(&Alteration::Fill(*column)));
        for alteration in alterations.iter().filter(|it| rows != Rows::History && !is_moot(it)) {
            next.alter(alteration, table, rows)?;
        }
        for column in &table.columns {
            let wanted = WarehouseType::of(&column.ty);
            let Some(slot) = next.find(&column.name).map(|index| &mut next.0[index]) else {
                let origin = Origin::Constant(column.backfill.clone());
                next.0.push(Slot { name: column.name.clone(), ty: wanted, notes: json!({}), origin });
                continue;
            };
            if slot.ty == WarehouseType::Text || slot.ty.holds(&wanted) {
                continue;
            }
            slot.ty = match (wanted.holds(&slot.ty), kept.is_some()) {
                (true, _) => wanted,
                (false, true) => WarehouseType::Text,
                (false, false) => {
                    let (has, wanted) = (shown(&slot.ty), shown(&wanted));
                    return Err(Error::fatal(format!(
                        "the Delta table's column is of the type {has}, and not {wanted}"
                    ))
                    .in_column(&column.name)
                    .with_remedy("add a `cast` step, or let the pipeline make a table in another `path`"));
                }
            };
        }
        let field =
            |it: &Slot| json!({ "name": it.name, "type": spelled(&it.ty), "nullable": true, "metadata": it.notes });
        let definition =
            Definition { fields: next.0.iter().map(field).collect(), shape: Some(json!(shape).to_string()) };
        Ok((next, definition))
    }

    fn alter(&mut self, alteration: &Alteration, table: &Table, rows: Rows) -> Result<()> {
        match alteration {
            Alteration::Add(_) => {}
            &Alteration::Fill(index) => {
                let column = &table.columns[index];
                if let Some(slot) = self.find(&column.name).map(|index| &mut self.0[index]) {
                    (slot.ty, slot.origin) = (WarehouseType::of(&column.ty), Origin::Constant(column.backfill.clone()));
                }
            }
            Alteration::Rename { from, to } => match (self.find(from), self.find(&table.columns[*to].name)) {
                (Some(index), None) => self.0[index].name.clone_from(&table.columns[*to].name),
                _ if rows == Rows::None => {}
                _ => return Err(stale(table)),
            },
            Alteration::Retype { column, from } => {
                let column = &table.columns[*column];
                let Some(slot) = self.find(&column.name).map(|index| &mut self.0[index]) else { return Ok(()) };
                let wanted = WarehouseType::of(&column.ty);
                // The source may have rounded or converted its values, and sends no change for that.
                match rows {
                    Rows::None => slot.ty = wanted,
                    _ if from.is_empty() || rows == Rows::Copied && !wanted.holds(&slot.ty) => {
                        return Err(stale(table));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Whether files that were written as `earlier` read as this.
    pub(super) fn extends(&self, earlier: &Self) -> bool {
        self.0.iter().all(|slot| match slot.origin {
            Origin::Column(index) => earlier.0[index].name == slot.name && earlier.0[index].ty == slot.ty,
            Origin::Constant(None) => earlier.find(&slot.name).is_none(),
            Origin::Constant(Some(_)) => false,
        })
    }

    /// Rows of the layout that this one followed, in this one.
    pub(super) fn convert(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let schema = self.schema();
        let column = |(slot, field): (&Slot, &Arc<Field>)| match &slot.origin {
            Origin::Constant(text) => slot.ty.repeated(text.as_deref(), rows.num_rows()).map_err(|error| {
                Error::fatal(format!("older rows cannot be given the column's default: {}", error.cause()))
                    .in_column(&slot.name)
                    .with_remedy("carry the column as text with a `cast` step")
            }),
            &Origin::Column(index) if slot.ty == WarehouseType::Text => as_text(rows.column(index)),
            &Origin::Column(index) => converted(rows.column(index), field),
        };
        files::batch(&schema, self.0.iter().zip(schema.fields()).map(column))
    }

    /// It has [followed](Self::follow) the table.
    pub(super) fn plan(&self, table: &Arc<Table>) -> Plan {
        let (mut sources, mut columns) = (vec![None; self.0.len()], Vec::new());
        let mut all: Vec<_> = self.0.iter().map(|slot| (slot.name.clone(), slot.ty.clone())).collect();
        for (index, column) in table.columns.iter().enumerate() {
            let place = self.find(&column.name).expect("it has every column of the source");
            if let (WarehouseType::List { delimiter, .. }, WarehouseType::List { delimiter: sent, .. }) =
                (&mut all[place].1, WarehouseType::of(&column.ty))
            {
                *delimiter = sent;
            }
            sources[place] = Some(index);
            columns.push(all[place].clone());
        }
        Plan { table: table.clone(), sources, columns, rows: Columns::new(all) }
    }

    /// Delta ignores the case of a column's name.
    fn find(&self, name: &str) -> Option<usize> {
        let folded = name.to_lowercase();
        self.0.iter().position(|slot| slot.name.to_lowercase() == folded)
    }
}

fn as_text(column: &ArrayRef) -> Result<ArrayRef> {
    let (texts, mut scratch) = (Texts::new(column)?, String::new());
    let cells = (0..column.len()).map(|row| Ok(texts.cell(row, &mut scratch)?.value().map(str::to_owned)));
    Ok(Arc::new(cells.collect::<Result<StringArray>>()?))
}

/// How the rows of one definition go into a table.
pub(super) struct Plan {
    pub(super) table: Arc<Table>,
    /// For each of the Delta table's columns, the source's.
    pub(super) sources: Vec<Option<usize>>,
    /// For each of the source's columns, the Delta table's.
    pub(super) columns: Vec<(String, WarehouseType)>,
    /// New rows on their way to a file.
    pub(super) rows: Columns,
}

impl Plan {
    #[inline]
    pub(super) fn push(&mut self, row: &Cells<'_>) -> Result<()> {
        self.rows.push(self.sources.iter().map(|source| source.map_or(Cell::Null, |index| row.cell(index))))
    }

    /// A builder for some of the source's columns.
    pub(super) fn columns_of(&self, indexes: &[usize]) -> Columns {
        Columns::new(indexes.iter().map(|&index| self.columns[index].clone()))
    }
}
