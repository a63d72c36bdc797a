//! Ready-made steps.

pub(crate) mod edit;
pub(crate) mod numeral;
mod outbox;
mod rules;

pub use outbox::Outbox;
pub use rules::Rules;

use crate::TableName;

/// Whether a step's `table` option, with or without a schema, means this table.
fn names_table(option: &str, name: &TableName) -> bool {
    let in_schema = option.strip_prefix(&name.schema).and_then(|rest| rest.strip_prefix('.'));
    option == name.name || in_schema == Some(&name.name)
}
