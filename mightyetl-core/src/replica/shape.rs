//! What a replica keeps of a table's definition, and how one definition follows from another.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::START_OVER;
use super::stored::Stored;
use crate::{Column, Error, Result, Table, TableName, Type};

/// Part of the saved format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Shape {
    name: TableName,
    columns: Vec<Field>,
    pub(super) key: Vec<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Field {
    name: String,
    #[serde(rename = "type")]
    ty: Type,
    id: Option<u32>,
}

impl Shape {
    pub(super) fn of(table: &Table) -> Self {
        let field = |column: &Column| Field { name: column.name.clone(), ty: column.ty.clone(), id: column.id };
        Self { name: table.name.clone(), columns: table.columns.iter().map(field).collect(), key: table.key.clone() }
    }

    /// As much of a table as reading a row as a type takes.
    pub(super) fn table(&self) -> Arc<Table> {
        let columns = self.columns.iter().map(|field| Column::new(&field.name, field.ty.clone()));
        Arc::new(Table::new(self.name.clone(), columns))
    }

    /// The columns outside the key.
    pub(super) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|index| !self.key.contains(index))
    }

    /// A stored row's cells in column order.
    pub(super) fn cells<'r>(&self, row: &'r Stored) -> Vec<Option<&'r str>> {
        let mut cells = vec![None; self.columns.len()];
        for (index, cell) in self.key.iter().copied().chain(self.others()).zip(row.cells()) {
            cells[index] = cell;
        }
        cells
    }

    pub(super) fn is_sound(&self) -> bool {
        self.key.iter().all(|&index| index < self.columns.len())
    }

    /// For each column, where `old` had it. A column keeps a number that only `old` knows.
    pub(super) fn trace(&mut self, old: &Self) -> Vec<Option<usize>> {
        let origins = self.columns.iter_mut().map(|new| {
            let same_number = old.columns.iter().position(|old| old.id.is_some() && old.id == new.id);
            let same_name = |old: &Field| old.name == new.name && (old.id.is_none() || new.id.is_none());
            let origin = same_number.or_else(|| old.columns.iter().position(same_name))?;
            new.id = new.id.or(old.columns[origin].id);
            Some(origin)
        });
        origins.collect()
    }

    /// Whether rows stored under `old` are already as this shape stores them.
    pub(super) fn stores_like(&self, old: &Self, origins: &[Option<usize>]) -> bool {
        self.key == old.key
            && origins.iter().copied().eq((0..old.columns.len()).map(Some))
            && old.columns.iter().zip(&self.columns).all(|(old, new)| respelling(&old.ty, &new.ty).is_none())
    }

    /// A row that is stored under this shape, as the cells that it has in `table`.
    pub(super) fn convert(&self, row: &Stored, table: &Table, origins: &[Option<usize>]) -> Vec<Option<String>> {
        let cells = self.cells(row);
        let convert = |(origin, new): (&Option<usize>, &Column)| match *origin {
            Some(origin) => cells[origin].map(respelling(&self.columns[origin].ty, &new.ty).unwrap_or(str::to_owned)),
            None => new.backfill.clone(),
        };
        origins.iter().zip(&table.columns).map(convert).collect()
    }

    /// Whether going from this shape to `table` may have given the source's rows values that no change carries.
    pub(super) fn may_be_rewritten(&self, table: &Table, origins: &[Option<usize>]) -> bool {
        table.columns.iter().zip(origins).any(|(new, origin)| match origin.map(|origin| &self.columns[origin].ty) {
            Some(Type::Enum { .. }) => !matches!(new.ty, Type::Enum { .. }),
            Some(old) => *old != new.ty,
            None => new.backfill.is_none() && (new.default.is_some() || !new.nullable),
        })
    }

    /// Without numbers, a column that was renamed looks like one dropped and one added. A guess could lose its values.
    pub(super) fn refuse_guess(&self, old: &Self, origins: &[Option<usize>]) -> Result<()> {
        let gone = || old.columns.iter().enumerate().filter(|(index, _)| !origins.contains(&Some(*index)));
        for (new, _) in self.columns.iter().zip(origins).filter(|(_, origin)| origin.is_none()) {
            if let Some((_, gone)) = gone().find(|(_, gone)| gone.id.is_none() || new.id.is_none()) {
                let cause = format!("the source does not say whether this column is the former {:?}", gone.name);
                return Err(Error::fatal(cause).in_table(&self.name).in_column(&new.name).with_remedy(START_OVER));
            }
        }
        Ok(())
    }
}

/// A timestamp can gain or lose its time zone without the source rewriting a row, and yet its text changes.
fn respelling(old: &Type, new: &Type) -> Option<fn(&str) -> String> {
    match (old, new) {
        (Type::Timestamp { .. }, Type::TimestampTz { .. }) => Some(|text| match text.strip_suffix(" BC") {
            Some(time) => format!("{time}+00 BC"),
            None if text.ends_with("infinity") => text.to_owned(),
            None => format!("{text}+00"),
        }),
        (Type::TimestampTz { .. }, Type::Timestamp { .. }) => Some(|text| text.replace("+00", "")),
        _ => None,
    }
}
