//! What database targets share in keeping their tables like the source's.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Error, Result, Table};

/// Which changes to the source's tables a database target makes to its own.
///
/// Any other stops the pipeline with the statement to run, and it resumes once that has been run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    /// New tables, new columns, new enum labels and widened types.
    #[default]
    Additive,
    /// Those, and dropped or renamed columns and tables.
    All,
    /// None, after the tables have first been made.
    Stop,
}

/// The target's name for a column of `table`: its own, or else the one that differs only in case or outer spaces.
pub fn spelling<'n>(name: &'n str, table: &Table, in_target: impl Iterator<Item = &'n str> + Clone) -> Result<&'n str> {
    if in_target.clone().any(|has| has == name) {
        return Ok(name);
    }
    let folded = name.trim().to_lowercase();
    let is_alike = |other: &str| other.trim().to_lowercase() == folded;
    let mut alike = in_target.filter(|has| is_alike(has) && table.column(has).is_none());
    let rivals = table.columns.iter().filter(|column| is_alike(&column.name)).count();
    match (alike.next(), alike.next()) {
        (None, _) => Ok(name),
        (Some(has), None) if rivals == 1 => Ok(has),
        _ => Err(Error::fatal("it is ambiguous which column of the target is meant, as several differ only in case")
            .in_column(name)
            .with_remedy("give it the target's exact name in a `rename` step")),
    }
}

/// The error for a table whose rows may be wrong until it is copied again.
pub fn stale(table: &Table) -> Error {
    Error::needs_copy(&table.name, "the target's table cannot be brought up to date from changes alone")
}

/// The error for a change that is not followed.
pub fn refusal(cause: &str, statements: &[String]) -> Error {
    Error::fatal(cause)
        .with_remedy(format!("run this in the target, and then the pipeline: {};", statements.join("; ")))
}
