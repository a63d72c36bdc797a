//! Finding the tables and columns that a step names.

use crate::{Error, Result, Table, TableName};

/// Whether a step's `table` option, with or without a schema, means this table.
pub(crate) fn names_table(option: &str, name: &TableName) -> bool {
    let in_schema = option.strip_prefix(&name.schema).and_then(|rest| rest.strip_prefix('.'));
    option == name.name || in_schema == Some(&name.name)
}

/// The index of the column with this name, or else of the only one that has it in another case.
pub(crate) fn find_column(table: &Table, name: &str) -> Result<usize> {
    if let Some(index) = table.column(name) {
        return Ok(index);
    }
    let names = || table.columns.iter().map(|column| column.name.as_str());
    let upper = || name.chars().flat_map(char::to_uppercase);
    let mut alike = names().enumerate().filter(|(_, known)| known.chars().flat_map(char::to_uppercase).eq(upper()));
    let error = match (alike.next(), alike.next()) {
        (Some((index, _)), None) => return Ok(index),
        (Some(_), Some(_)) => Error::fatal("a step names several columns that differ only in case")
            .with_remedy("spell it exactly as one of them"),
        (None, _) => Error::fatal("a step names a column that the table lacks")
            .with_remedy(format!("{}, or set `table` to the table that the step is for", suggest(name, names()))),
    };
    Err(error.in_table(&table.name).in_column(name))
}

/// Whether a `table` option looks like a slip of the pen for this table. Numbered tables are no slips of each other.
pub(super) fn is_slip(option: &str, table: &TableName) -> bool {
    let option = option.rsplit('.').next().unwrap_or(option).to_lowercase();
    let digits = |name| str::matches(name, char::is_numeric).collect::<String>();
    strsim::osa_distance(&option, &table.name.to_lowercase()) <= option.len().div_ceil(6)
        && digits(&option) == digits(&table.name)
}

/// A remedy for a name that is none of `known`.
pub(super) fn suggest<'a>(name: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    const MOST_LISTED: usize = 20;
    let likeness = |known: &str| strsim::jaro_winkler(&name.to_lowercase(), &known.to_lowercase());
    match known.clone().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`? Correct the name"),
        Some(_) if known.clone().count() <= MOST_LISTED => {
            format!("use one of `{}`", known.collect::<Vec<_>>().join("`, `"))
        }
        _ => "correct the name".into(),
    }
}
