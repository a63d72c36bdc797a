//! Changes to single values of a directory entry's attributes.
//!
//! "Add this member" says nothing of a group's other members. In the attribute's own cell, any target or script would
//! take it for the whole list. So that cell stays unchanged, and the change goes into a column of its own.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::Invalid;
use crate::{Batch, Change, Column, Error, Table, Type};

const VERSION: u32 = 1;

/// What an update does to a directory entry beyond its other cells: the JSON in the column [`Self::COLUMN`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValueChanges {
    version: u32,
    /// Whether a renamed entry keeps the values of its former name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_old_rdn: bool,
    /// In the order in which they apply.
    pub changes: Vec<ValueChange>,
}

/// One of the [`ValueChanges`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValueChange {
    /// What is done with the values.
    pub op: Verb,
    /// The exact name of the attribute's column.
    pub column: String,
    /// Each in the text form of that column's type, or of its elements' if it is an array.
    pub values: Vec<String>,
}

/// What is done with values of an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    /// They join the attribute's values.
    Add,
    /// They are removed. With none, the attribute is.
    Delete,
    /// They become the attribute's only values. With none, it is removed if it is there.
    Replace,
    /// The one value is added to the attribute's number.
    Increment,
}

impl Verb {
    /// Its name in LDIF.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Delete => "delete",
            Self::Replace => "replace",
            Self::Increment => "increment",
        }
    }
}

impl Default for ValueChanges {
    fn default() -> Self {
        Self { version: VERSION, keeps_old_rdn: false, changes: Vec::new() }
    }
}

impl ValueChanges {
    /// The name of the column, which no attribute can have.
    pub const COLUMN: &str = "_value_changes";

    /// The column.
    pub fn column() -> Column {
        Column::new(Self::COLUMN, Type::Json)
    }

    /// The index of the column, if a table has it.
    pub fn find(table: &Table) -> Option<usize> {
        table.column(Self::COLUMN)
    }

    /// Reads a cell of the column.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let read = serde_json::from_str::<Self>(text).ok().filter(|read| read.version == VERSION);
        read.ok_or(Invalid("list of value changes, in format 1"))
    }

    /// A batch without the updates that change single values, for a target that keeps a row for each key and so would
    /// go on showing the former values. `reject` gets each of them, as [`Context::reject`](crate::Context::reject) does.
    pub fn refuse(
        batch: &Batch,
        reject: impl Fn(Change<'_>, Error) -> crate::Result<()>,
    ) -> crate::Result<Cow<'_, Batch>> {
        let changes_values = |change: &Change<'_>| {
            let cell = change.after().and_then(|row| row.cell(Self::find(row.table())?).value());
            cell.is_some_and(|text| !Self::parse(text).is_ok_and(|all| all.changes.is_empty()))
        };
        if batch.tables.iter().all(|table| Self::find(table).is_none()) {
            return Ok(Cow::Borrowed(batch));
        }
        for change in batch.iter().filter(changes_values) {
            let error = Error::record("a table cannot take a change to single values of an attribute");
            reject(change, error.with_remedy("give the attribute's values in full, with `replace:`, or `drop` it"))?;
        }
        Ok(Cow::Owned(batch.clone().revise(|_, it| (!changes_values(&it)).then(|| it.transaction().clone()))))
    }

    /// Whether it says nothing, so that the cell should be NULL.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && !self.keeps_old_rdn
    }

    /// Appends the text of the cell.
    pub fn write(&self, out: &mut String) {
        out.push_str(&serde_json::to_string(self).expect("it has only strings and lists"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        let sample =
            r#"{"version":1,"keeps_old_rdn":true,"changes":[{"op":"add","column":"member","values":["cn=a"]}]}"#;
        let (read, mut written) = (ValueChanges::parse(sample).unwrap(), String::new());
        assert_eq!(read.changes, [ValueChange { op: Verb::Add, column: "member".into(), values: vec!["cn=a".into()] }]);
        read.write(&mut written);
        assert_eq!(written, sample);
        assert!(ValueChanges::parse(&sample.replace(":1,", ":2,")).is_err());
    }
}
