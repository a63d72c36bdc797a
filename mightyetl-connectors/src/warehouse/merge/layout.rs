//! One definition of a user's table, and the change table that feeds it.

use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, Offset, Op, Result, Table, TableName, Type};
use serde::{Deserialize, Serialize};

use super::Warehouse;
use crate::warehouse::{Fate, Kind, Shape};

/// The column of a user's table that says which step wrote the row.
pub(super) const STEP: &str = "_mightyetl_step";
/// The first columns of a change table. `unsent` has a digit for each of the user's columns: 1 if it is unchanged.
const OWN: [(&str, Type); 4] =
    [("step", Type::Int64), ("line", Type::Int64), ("op", Type::Text), ("unsent", Type::Text)];

/// It never changes: a new definition gets a new layout, and a new change table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) source: TableName,
    /// The user's table.
    pub(super) name: String,
    /// In the source's order, with the warehouse's names.
    pub(super) columns: Vec<Field>,
    pub(super) key: Vec<usize>,
    pub(super) shape: Shape,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Field {
    pub(super) name: String,
    pub(super) ty: Type,
}

impl Field {
    pub(super) fn column(&self) -> Column {
        Column::new(&self.name, self.ty.clone())
    }
}

/// What a load holds, as far as it shapes the `MERGE`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Patches {
    /// The columns that some row leaves unchanged.
    pub(super) unsent: Vec<usize>,
    /// Whether some row takes them from another key's.
    pub(super) moves: bool,
}

impl Layout {
    /// After [its own](OWN) columns it has the row as `c1`, `c2`, and as `k1`, `k2` the key that the row had before.
    pub(super) fn change_table(&self, name: &str, warehouse: &dyn Warehouse) -> Arc<Table> {
        let numbered = |letter, at: usize, field: &Field| (format!("{letter}{}", at + 1), field.ty.clone());
        let row = self.columns.iter().enumerate().map(|(at, field)| numbered('c', at, field));
        let old_key = self.key.iter().enumerate().map(|(at, &index)| numbered('k', at, &self.columns[index]));
        let columns = OWN.into_iter().map(|(name, ty)| (name.to_owned(), ty)).chain(row).chain(old_key);
        Arc::new(Table::new(TableName::new("", name), columns.map(|(name, ty)| Column::new(warehouse.fold(&name), ty))))
    }

    /// The rows of a change table for these fates.
    pub(super) fn rows(&self, changes: &Arc<Table>, step: u64, fates: &[Fate<'_>]) -> Result<(Batch, Patches)> {
        let (mut batch, mut patches, step) = (Batch::new("changes"), Patches::default(), step.to_string());
        let (width, mut unsent) = (self.columns.len(), String::new());
        for (line, Fate { row, kind, .. }) in fates.iter().enumerate() {
            let (op, from) = match kind {
                Kind::Put => ("put", None),
                Kind::Delete => ("delete", None),
                Kind::Patch { from } => ("patch", Some(from)),
            };
            unsent.clear();
            for index in from.iter().flat_map(|_| 0..width) {
                let is_unsent = row.cell(index) == Cell::Unchanged;
                unsent.push(if is_unsent { '1' } else { '0' });
                if is_unsent && !patches.unsent.contains(&index) {
                    patches.unsent.push(index);
                }
            }
            let from = from.filter(|from| self.key.iter().any(|&index| from.cell(index) != row.cell(index)));
            patches.moves |= from.is_some();

            let line = line.to_string();
            let own = [Some(step.as_str()), Some(&line), Some(op), (!unsent.is_empty()).then_some(&unsent)];
            let is_needed = |index: &usize| !matches!(kind, Kind::Delete) || self.key.contains(index);
            let cells = (0..width).map(|index| row.cell(index).value().filter(|_| is_needed(&index)));
            let old_key = self.key.iter().map(|&index| from.and_then(|from| from.cell(index).value()));
            batch.push(Op::Insert, changes, Offset::default(), own.into_iter().chain(cells).chain(old_key))?;
        }
        Ok((batch, patches))
    }

    /// The one row that carries a column's backfill, so that no value is ever part of a statement.
    pub(super) fn backfill(changes: &Arc<Table>, step: u64, column: usize, value: Option<&str>) -> Result<Batch> {
        let (mut batch, step) = (Batch::new("changes"), step.to_string());
        let mut cells = vec![Some(step.as_str()), Some("0"), Some("fill")];
        cells.resize(changes.columns.len(), None);
        cells[OWN.len() + column] = value;
        batch.push(Op::Insert, changes, Offset::default(), cells)?;
        Ok(batch)
    }
}
