//! Entries into rows.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::value::{self, ValueChange, ValueChanges, Verb};
use mightyetl_core::{Batch, Cell, Column, Error, JsonRows, Offset, Op, Result, Table, TableName, Type};

use super::{Action, DN, Entry, names};

/// Turns entries into rows of a table that grows. A new attribute, or one that turns out to repeat or to be binary,
/// makes a new [`Table`], whose earlier columns keep their places.
pub(crate) struct EntryRows {
    table: Arc<Table>,
    /// By column. Those of `dn` and of the value changes are not used.
    shapes: Vec<Shape>,
    /// The column of each name, in its normal spelling and in those that have been met.
    places: HashMap<String, usize>,
    changes: Option<usize>,
    /// Each attribute of the latest entry, by its column and then by its own index.
    placed: Vec<(usize, usize)>,
    text: String,
    scratch: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    repeats: bool,
    binary: bool,
}

impl Shape {
    fn ty(self) -> Type {
        let element = if self.binary { Type::Bytes } else { Type::Text };
        if self.repeats { Type::Array { element: Box::new(element), delimiter: b',' } } else { element }
    }

    fn write(self, value: &[u8], out: &mut String) {
        match self.binary {
            true => value::write_bytes(value, out),
            false => out.push_str(as_text(value).expect("a column with such a value is binary")),
        }
    }
}

/// No database's text can hold NUL.
fn as_text(value: &[u8]) -> Option<&str> {
    str::from_utf8(value).ok().filter(|_| !value.contains(&0))
}

impl EntryRows {
    /// Rows of a table that has only `dn` so far.
    pub(crate) fn new(name: TableName) -> Self {
        let table = Arc::new(Table::new(name, [Column::new(DN, Type::Text).required()]).with_key([0]));
        let (places, changes, placed, text, scratch) = Default::default();
        Self { table, shapes: vec![Shape::default()], places, changes, placed, text, scratch }
    }

    /// The table as it is now.
    pub(crate) fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Gives an attribute a column ahead of its values, which is an array or bytes if that is asked for.
    pub(crate) fn declare(&mut self, name: &str, repeats: bool, binary: bool) -> Result<()> {
        let column = self.place(name)?;
        self.widen(column, Shape { repeats, binary });
        Ok(())
    }

    /// Grows the table for an entry, and makes no row. Entries that are all learnt first share one table.
    pub(crate) fn learn(&mut self, entry: &Entry) -> Result<()> {
        self.placed.clear();
        let width = self.shapes.len();
        for (index, attribute) in entry.attributes().enumerate() {
            match self.place(attribute.name) {
                Ok(column) => self.placed.push((column, index)),
                Err(error) => {
                    self.shrink(width);
                    return Err(error);
                }
            }
        }
        self.placed.sort_unstable();
        let placed = std::mem::take(&mut self.placed);
        let mut has_changes = entry.keeps_old_rdn;
        for parts in placed.chunk_by(|a, b| a.0 == b.0) {
            let values = parts.iter().flat_map(|&(_, index)| entry.attribute(index).values());
            let binary = values.clone().any(|value| as_text(value).is_none());
            self.widen(parts[0].0, Shape { repeats: values.count() > 1, binary });
            has_changes |= !is_whole(entry, parts);
        }
        self.placed = placed;
        if has_changes && self.changes.is_none() {
            self.changes = Some(self.add(ValueChanges::column()));
        }
        Ok(())
    }

    /// Adds an entry to a batch, with its line or number as its position. An error is that one record's.
    pub(crate) fn push(&mut self, entry: &Entry, batch: &mut Batch, offset: Offset, log_position: u64) -> Result<()> {
        self.learn(entry)?;
        let (op, lacking) = match entry.action {
            Action::Read => (Op::Read, Cell::Null),
            Action::Add => (Op::Insert, Cell::Null),
            Action::Modify => (Op::Update, Cell::Unchanged),
            Action::Delete => (Op::Delete, Cell::Unchanged),
        };
        let changes = self.changes.and_then(|_| self.value_changes(entry));
        let mut draft = batch.start(op, &self.table, offset).at(log_position);
        if let Some(former) = &entry.former_dn {
            draft.push(Cell::Value(former));
            (1..self.shapes.len()).for_each(|_| draft.push(Cell::Unchanged));
        }
        draft.push(Cell::Value(&entry.dn));
        let mut groups = self.placed.chunk_by(|a, b| a.0 == b.0).peekable();
        for (column, shape) in self.shapes.iter().enumerate().skip(1) {
            let Some(parts) = groups.next_if(|parts| parts[0].0 == column).filter(|parts| is_whole(entry, parts))
            else {
                draft.push(if self.changes == Some(column) { changes.as_deref().into() } else { lacking });
                continue;
            };
            let mut values = parts.iter().flat_map(|&(_, index)| entry.attribute(index).values()).peekable();
            if values.peek().is_none() {
                draft.push(Cell::Null);
                continue;
            }
            self.text.clear();
            for (nth, value) in values.enumerate() {
                if shape.repeats {
                    self.scratch.clear();
                    shape.write(value, &mut self.scratch);
                    self.text.push(if nth == 0 { '{' } else { ',' });
                    value::write_element(&self.scratch, &mut self.text);
                } else {
                    shape.write(value, &mut self.text);
                }
            }
            self.text.extend(shape.repeats.then_some('}'));
            draft.push(Cell::Value(&self.text));
        }
        draft.finish()
    }

    /// The cell of what the attributes' own cells cannot say.
    fn value_changes(&self, entry: &Entry) -> Option<String> {
        let groups = self.placed.chunk_by(|a, b| a.0 == b.0);
        let mut parts: Vec<_> = groups.filter(|parts| !is_whole(entry, parts)).flatten().collect();
        parts.sort_unstable_by_key(|(_, index)| index);
        let mut all = ValueChanges::default();
        all.keeps_old_rdn = entry.keeps_old_rdn;
        for &(column, index) in parts {
            let text = |value| {
                let mut text = String::new();
                self.shapes[column].write(value, &mut text);
                text
            };
            let (attribute, column) = (entry.attribute(index), self.table.columns[column].name.clone());
            all.changes.push(ValueChange {
                op: attribute.verb,
                column,
                values: attribute.values().map(text).collect(),
            });
        }
        (!all.is_empty()).then(|| {
            let mut cell = String::new();
            all.write(&mut cell);
            cell
        })
    }

    fn place(&mut self, name: &str) -> Result<usize> {
        if let Some(&column) = self.places.get(name) {
            return Ok(column);
        }
        if !names::is_attribute(name) || names::is_reserved(name) {
            return Err(Error::record("an attribute has a name that none can have")
                .with_remedy("use letters, digits and hyphens, with any options after a semicolon"));
        }
        names::normal(name, &mut self.scratch);
        if let Some(&column) = self.places.get(&self.scratch) {
            return Ok(column);
        }
        if self.shapes.len() >= JsonRows::MOST_COLUMNS {
            return Err(Error::record(format!(
                "the entries have over {} different attributes",
                JsonRows::MOST_COLUMNS
            ))
            .with_remedy("move entries of different kinds with a pipeline each"));
        }
        let column = self.add(Column::new(name, Type::Text));
        self.places.extend([(name.into(), column), (self.scratch.clone(), column)]);
        self.widen(column, Shape { repeats: false, binary: names::is_binary(name) });
        Ok(column)
    }

    fn add(&mut self, column: Column) -> usize {
        Arc::make_mut(&mut self.table).columns.push(column);
        self.shapes.push(Shape::default());
        self.shapes.len() - 1
    }

    /// Forgets the columns of an entry that was refused.
    fn shrink(&mut self, width: usize) {
        if width < self.shapes.len() {
            Arc::make_mut(&mut self.table).columns.truncate(width);
            self.shapes.truncate(width);
            self.places.retain(|_, column| *column < width);
        }
    }

    fn widen(&mut self, column: usize, by: Shape) {
        let shape = self.shapes[column];
        let wider = Shape { repeats: shape.repeats || by.repeats, binary: shape.binary || by.binary };
        if wider != shape {
            self.shapes[column] = wider;
            Arc::make_mut(&mut self.table).columns[column].ty = wider.ty();
        }
    }
}

/// Whether these parts of an entry, all of one attribute, give its whole value.
fn is_whole(entry: &Entry, parts: &[(usize, usize)]) -> bool {
    let first = entry.attribute(parts[0].1);
    let replaces = first.verb == Verb::Replace || first.verb == Verb::Delete && first.values().len() == 0;
    entry.action != Action::Modify || parts.len() == 1 && replaces
}
