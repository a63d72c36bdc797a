//! Tells a column of text from one that is only called so, for want of any value.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::{Batch, Change, Column, Table, TableName, Type};

/// The text columns without a declared type that have had a value.
///
/// Where [tables only grow](crate::Context::tables_only_grow), one that has had none says nothing against the type
/// that rows from elsewhere have given it.
#[derive(Debug, Default)]
pub struct Vacancies(HashMap<TableName, HashSet<String>>);

impl Vacancies {
    /// Whether a column's type is a guess from no value at all.
    pub fn is_vacant(&self, table: &TableName, column: &Column) -> bool {
        column.ty == Type::Text
            && column.declared_type.is_empty()
            && !self.0.get(table).is_some_and(|filled| filled.contains(&column.name))
    }

    /// Whether a batch has the first value of any column.
    pub fn are_filled_by(&self, batch: &Batch) -> bool {
        !self.filled_by(batch).is_empty()
    }

    /// Notes the columns whose first value a batch has, and returns their tables.
    pub fn fill(&mut self, batch: &Batch) -> Vec<TableName> {
        let mut tables = Vec::new();
        for (table, column) in self.filled_by(batch) {
            self.0.entry(table.name.clone()).or_default().insert(table.columns[column].name.clone());
            tables.push(table.name.clone());
        }
        tables
    }

    fn filled_by<'b>(&self, batch: &'b Batch) -> Vec<(&'b Arc<Table>, usize)> {
        let (mut filled, mut vacant, mut latest) = (Vec::new(), Vec::new(), None);
        for change in batch.iter().filter(|change: &Change<'_>| change.op().is_row()) {
            let table = change.table();
            if latest.replace(Arc::as_ptr(table)) != Some(Arc::as_ptr(table)) {
                vacant.clear();
                vacant.extend((0..table.columns.len()).filter(|&at| self.is_vacant(&table.name, &table.columns[at])));
            }
            vacant.retain(|&column| {
                let mut rows = [change.after(), change.before()].into_iter().flatten();
                let has_value = rows.any(|row| row.cell(column).value().is_some());
                filled.extend(has_value.then_some((table, column)));
                !has_value
            });
        }
        filled
    }
}
