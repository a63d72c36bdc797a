//! Rows into entries.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use mightyetl_core::value::{self, Extended, Invalid, ValueChanges, Verb};
use mightyetl_core::{Cell, Change, Column, Error, JsonRows, Op, Result, Row, Table, Type};
use serde_json::value::RawValue;

use super::{Action, DN, Entry, names};

/// Turns the rows of any table with a column `dn` into entries.
#[derive(Default)]
pub(crate) struct RowEntries {
    keeps_empty: bool,
    /// The latest table.
    layout: Option<(Arc<Table>, Layout)>,
    scratch: Vec<u8>,
}

/// The columns that are not attributes.
#[derive(Clone, Copy)]
struct Layout {
    dn: usize,
    changes: Option<usize>,
}

impl RowEntries {
    /// By default an empty value counts as none, as most attributes cannot have one.
    pub(crate) fn keeping_empty() -> Self {
        Self { keeps_empty: true, ..Self::default() }
    }

    /// Fails if a table's rows cannot be entries.
    pub(crate) fn check(table: &Table) -> Result<()> {
        Layout::of(table).map(drop)
    }

    /// Fills `entry` from a change for which [`Op::is_row`] holds. An error is the record's, or fatal if the table's.
    pub(crate) fn read(&mut self, change: Change<'_>, entry: &mut Entry) -> Result<()> {
        let action = match change.op() {
            Op::Read => Action::Read,
            Op::Insert => Action::Add,
            Op::Update => Action::Modify,
            Op::Delete => Action::Delete,
            op => {
                return Err(Error::record(format!("a {} is not a change to an entry", op.as_str()))
                    .with_remedy("filter it out in a step"));
            }
        };
        let table = change.table();
        let layout = match &self.layout {
            Some((known, layout)) if Arc::ptr_eq(known, table) => *layout,
            _ => self.layout.insert((table.clone(), Layout::of(table)?)).1,
        };
        let (old, new) = (change.before(), change.after());
        let Some(new) = new else {
            entry.start(action, layout.name(old.expect("a delete has an old row"))?);
            return Ok(());
        };
        entry.start(action, layout.name(new)?);
        // An update without an old row keeps its key, and nothing else for certain.
        if action == Action::Modify && (old.is_some() || !table.key.contains(&layout.dn)) {
            let former = layout.name(old.ok_or_else(unsent_name)?)?;
            entry.former_dn = (former != entry.dn).then(|| former.into());
        }
        let cells = table.columns.iter().zip(new.cells()).enumerate();
        let cells = cells.filter(|(index, _)| *index != layout.dn && Some(*index) != layout.changes);
        let changes = layout.changes.and_then(|index| new.cell(index).value());
        entry.is_whole = changes.is_none()
            && cells.clone().next().is_some()
            && cells.clone().all(|(_, (_, cell))| cell != Cell::Unchanged);
        for (_, (column, cell)) in cells.filter(|(_, (_, cell))| *cell != Cell::Unchanged) {
            entry.push_attribute(Verb::Replace, &column.name);
            if let Cell::Value(text) = cell {
                self.push_cell(column, text, entry).map_err(|invalid| unfit(invalid, &column.name))?;
            }
        }
        changes.map_or(Ok(()), |changes| self.push_changes(changes, table, entry))
    }

    fn push_changes(&mut self, text: &str, table: &Table, entry: &mut Entry) -> Result<()> {
        let misplaced = |cause: &str| {
            Error::record(cause)
                .in_column(ValueChanges::COLUMN)
                .with_remedy("have scripts leave such a change as it is")
        };
        if entry.action != Action::Modify {
            return Err(misplaced("single values can change only in an update"));
        }
        let all = ValueChanges::parse(text).map_err(|invalid| misplaced(&invalid.to_string()))?;
        entry.keeps_old_rdn = all.keeps_old_rdn && entry.former_dn.is_some();
        for change in &all.changes {
            let index = table.column(&change.column).filter(|_| names::is_attribute(&change.column));
            let column = &table.columns[index.ok_or_else(|| misplaced("values change in a column that is gone"))?];
            let ty = if let Type::Array { element, .. } = &column.ty { element } else { &column.ty };
            // Left out, an empty value would turn its own delete into that of all values.
            entry.push_attribute(change.op, &column.name);
            for text in &change.values {
                self.push_value(ty, text, true, entry).map_err(|invalid| unfit(invalid, &column.name))?;
            }
        }
        Ok(())
    }

    fn push_cell(&mut self, column: &Column, text: &str, entry: &mut Entry) -> Result<(), Invalid> {
        let keeps_empty = self.keeps_empty;
        let keeps = |text: &str| keeps_empty || text.len() <= 2 && names::needs_empty_value(&column.name);
        match &column.ty {
            Type::Array { element, delimiter } => value::elements(text, *delimiter).try_for_each(|text| {
                let text = text?;
                self.push_value(element, &text, keeps(&text), entry)
            }),
            Type::Json if text.trim_start().starts_with('[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|_| Invalid("JSON array"))?;
                items.iter().try_for_each(|item| self.push_value(&Type::Json, item.get(), keeps(item.get()), entry))
            }
            ty => self.push_value(ty, text, keeps(text), entry),
        }
    }

    /// Adds a value as LDAP spells its type.
    fn push_value(&mut self, ty: &Type, text: &str, keeps_empty: bool, entry: &mut Entry) -> Result<(), Invalid> {
        self.scratch.clear();
        let unquoted;
        let value = match (ty, text) {
            (Type::Bool, _) => (if value::boolean(text)? { "TRUE" } else { "FALSE" }).as_bytes(),
            (Type::Json, "null") => return Ok(()),
            (Type::Json, "true") => b"TRUE",
            (Type::Json, "false") => b"FALSE",
            (Type::Json, _) => {
                unquoted = JsonRows::unquoted(text);
                unquoted.as_bytes()
            }
            (Type::Bytes, _) => value::bytes(text, &mut self.scratch).map(|()| &*self.scratch)?,
            (Type::Date | Type::Timestamp { .. } | Type::TimestampTz { .. }, _) => {
                generalized_time(ty, text, &mut self.scratch).map(|()| &*self.scratch)?
            }
            _ => text.as_bytes(),
        };
        if keeps_empty || !value.is_empty() {
            entry.push_value(value);
        }
        Ok(())
    }
}

impl Layout {
    fn of(table: &Table) -> Result<Self> {
        let dn = table.columns.iter().position(|column| column.name.eq_ignore_ascii_case(DN)).ok_or_else(|| {
            Error::fatal("an entry needs a name, but the table has no column `dn`")
                .in_table(&table.name)
                .with_remedy("build one with a `dn` step")
        })?;
        let (changes, mut seen) = (ValueChanges::find(table), HashSet::new());
        for (_, column) in table.columns.iter().enumerate().filter(|(index, _)| *index != dn && Some(*index) != changes)
        {
            let mut normal = String::new();
            names::normal(&column.name, &mut normal);
            let cause = match names::is_attribute(&column.name) && !names::is_reserved(&column.name) {
                false => "a column has a name that no attribute can have",
                true if !seen.insert(normal) => "two columns name one attribute",
                true => continue,
            };
            return Err((Error::fatal(cause).in_table(&table.name).in_column(&column.name))
                .with_remedy("rename or drop it in a step"));
        }
        Ok(Self { dn, changes })
    }

    fn name(self, row: Row<'_>) -> Result<&str> {
        match row.cell(self.dn) {
            Cell::Value(name) if !name.trim_ascii_start().is_empty() => Ok(name),
            Cell::Unchanged => Err(unsent_name()),
            _ => Err(Error::record("the row has no name for its entry")
                .in_column(DN)
                .with_remedy("give it one, or filter such rows out in a step")),
        }
    }
}

/// `20240501100000.5Z`. A time without a zone counts as UTC, and a date as its midnight.
fn generalized_time(ty: &Type, text: &str, out: &mut Vec<u8>) -> Result<(), Invalid> {
    const OUT_OF_RANGE: Invalid = Invalid("time for a directory, whose years are 1 to 9999");
    let (days, micros) = match ty {
        Type::Date if let Extended::Finite(days) = value::date(text)? => (days, 0),
        _ if let Ok(Extended::Finite(time)) = value::timestamp(text) => (time.days, time.micros),
        _ => return Err(OUT_OF_RANGE),
    };
    let ((year @ 1..=9999, month, day), seconds) = (value::civil(days), micros / 1_000_000) else {
        return Err(OUT_OF_RANGE);
    };
    let (hour, minute, second, fraction) = (seconds / 3600, seconds / 60 % 60, seconds % 60, micros % 1_000_000);
    _ = write!(out, "{year:04}{month:02}{day:02}{hour:02}{minute:02}{second:02}.{fraction:06}");
    while out.pop_if(|last| *last == b'0').is_some() {}
    out.pop_if(|last| *last == b'.');
    out.push(b'Z');
    Ok(())
}

fn unfit(invalid: Invalid, column: &str) -> Error {
    Error::from(invalid).in_column(column).with_remedy("correct it, or `cast` the column to text")
}

fn unsent_name() -> Error {
    Error::record("the source did not send the name that the entry has").in_column(DN).with_remedy(
        "make `dn` the key, or have the source send whole rows: in Postgres, ALTER TABLE ... REPLICA IDENTITY FULL",
    )
}
