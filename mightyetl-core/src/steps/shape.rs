//! Steps that choose, name and add columns: `select`, `drop`, `rename`, `key` and `compute`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::fused::{Step, step};
use super::names::names_table;
use super::options::{Named, require_work, strings};
use super::plan::{Planner, Work};
use super::{Part, Template};
use crate::value::ValueChanges;
use crate::{Error, Result, TableName, Type};

/// Keeps the listed columns, in that order. The key has to be among them.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Select {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The columns to keep.
    columns: Vec<String>,
}

impl Select {
    /// Keeps these columns.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { table: None, columns: strings(columns) }
    }
}

step!(Select, "select");

impl Step for Select {
    fn verify(&self) -> Result<()> {
        require_work(self.columns.len(), "`columns`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        planner.touched.selected = true;
        let mut kept = planner.find_each(&self.columns)?;
        // They are part of the columns that they change.
        kept.extend(ValueChanges::find(&planner.table).filter(|index| !kept.contains(index)));
        planner.keep(&kept)
    }
}

/// Removes the listed columns, none of which may be in the key. It is `drop` in a descriptor.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct DropColumns {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The columns to remove.
    columns: Vec<String>,
}

impl DropColumns {
    /// Removes these columns.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { table: None, columns: strings(columns) }
    }
}

step!(DropColumns, "drop");

impl Step for DropColumns {
    fn verify(&self) -> Result<()> {
        require_work(self.columns.len(), "`columns`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let dropped = planner.find_each(&self.columns)?;
        planner.keep(&Vec::from_iter((0..planner.table.columns.len()).filter(|index| !dropped.contains(index))))
    }
}

/// Renames columns and tables, all at once, so that two can swap their names.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Rename {
    /// The table that it is for, by its old name. Default: every table.
    table: Option<String>,
    /// Each column's new name, by its old one.
    #[serde(default)]
    columns: Named<String>,
    /// Each table's new `schema.name`, or new name in its schema, by its old one.
    #[serde(default)]
    tables: Named<String>,
}

impl Rename {
    /// Renames nothing so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Renames a column.
    pub fn column(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.columns.0.push((old.into(), new.into()));
        self
    }

    /// Renames a table. A new name without a schema stays in the old one's. Two tables cannot get one name.
    pub fn rename_table(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.tables.0.push((old.into(), new.into()));
        self
    }
}

step!(Rename, "rename");

impl Step for Rename {
    fn verify(&self) -> Result<()> {
        if self.columns.values().chain(self.tables.values()).any(String::is_empty)
            || self.tables.values().any(|new| new.ends_with('.'))
        {
            return Err(Error::config("a new name is empty").with_remedy("write each as `old: new`"));
        }
        require_work(self.columns.0.len() + self.tables.0.len(), "`columns` or `tables`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        for (index, new) in planner.find_each(self.columns.names())?.into_iter().zip(self.columns.values()) {
            let old = std::mem::replace(&mut planner.table.columns[index].name, new.clone());
            planner.touched.renamed.push((old, new.clone()));
        }
        let renamed = planner.touched.renamed.clone();
        if renamed.iter().any(|(old, _)| old == ValueChanges::COLUMN) {
            return Err(Error::fatal("under another name, the column's values would get past later steps")
                .in_column(ValueChanges::COLUMN)
                .with_remedy("leave its name, or `drop` it"));
        }
        planner.revise_changes(move |changes| {
            for change in changes {
                if let Some((_, new)) = renamed.iter().find(|(old, _)| *old == change.column) {
                    change.column.clone_from(new);
                }
            }
            Ok(())
        });
        let columns = &planner.table.columns;
        match self.columns.values().find(|new| columns.iter().filter(|column| column.name == **new).count() > 1) {
            None => Ok(()),
            Some(new) => Err(Error::fatal("two columns would have one name")
                .in_column(new)
                .with_remedy("choose another name, or first drop the column that has it")),
        }
    }

    fn renamed_tables(&self) -> Vec<&str> {
        self.tables.names().map(String::as_str).collect()
    }

    fn rename(&self, table: &mut TableName) {
        // An entry with a schema wins over one for every schema.
        let entries = self.tables.0.iter().filter(|(old, _)| names_table(old, table));
        if let Some((_, new)) = entries.max_by_key(|(old, _)| old.len()) {
            let (schema, name) = new.split_once('.').unwrap_or((&table.schema, new));
            *table = TableName::new(schema, name);
        }
    }
}

/// Declares which columns identify a row. A row without a value in one of them is rejected.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Key {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The columns of the key, in order. An empty list leaves the table without one.
    columns: Vec<String>,
}

impl Key {
    /// Makes these columns the key. That no two rows share it is for a target to enforce.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { table: None, columns: strings(columns) }
    }

    /// Leaves the table without a key, so that an update or a delete needs its whole old row.
    pub fn none() -> Self {
        Self::new([""; 0])
    }
}

step!(Key, "key");

impl Step for Key {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let key = planner.find_each(&self.columns)?;
        if key != planner.table.key {
            planner.rekey(key);
        }
        Ok(())
    }
}

/// Fills text columns from [`Template`]s. NULL is left out, and a result whose fields are all NULL is NULL.
///
/// An array gives its first value.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Compute {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// Each column's template, such as `{{ first }} {{ last }}`. It may use the columns before it.
    columns: Named<Template>,
}

impl Compute {
    /// Computes nothing so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a column at the end, or replaces the one with this name.
    pub fn column(mut self, name: impl Into<String>, template: Template) -> Self {
        self.columns.0.push((name.into(), template));
        self
    }
}

step!(Compute, "compute");

impl Step for Compute {
    fn verify(&self) -> Result<()> {
        require_work(self.columns.0.len(), "`columns`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        for (name, template) in &self.columns.0 {
            let (mut fields, mut text) = (Vec::new(), "");
            for part in template.parts() {
                match part {
                    Part::Text(literal) => text = literal,
                    Part::Field(field) => {
                        let index = planner.table.find_column(field)?;
                        fields.push((std::mem::take(&mut text).into(), planner.first_value(index)));
                    }
                }
            }
            let replaced = planner.table.find_column(name).ok();
            replaced.map(|index| planner.refuse_key(index, "compute a new column")).transpose()?;
            planner.require_all_values(fields.iter().map(|(_, input)| input));
            replaced.into_iter().for_each(|index| planner.forget_changes([index]));
            let slot = planner.push(Work::Compute(fields, text.into()));
            planner.assign(replaced, name, slot, Type::Text);
        }
        Ok(())
    }
}
