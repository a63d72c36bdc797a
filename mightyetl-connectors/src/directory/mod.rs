//! Directory entries as rows, for LDIF files and LDAP servers alike.
//!
//! An entry is a row whose key is the column `dn`. Each attribute is a column: text, bytes if it is binary, an array
//! of either if it repeats, and NULL where the entry lacks it. Changes to single values are [`ValueChanges`].
//!
//! [`ValueChanges`]: mightyetl_core::value::ValueChanges

#![cfg_attr(
    not(all(feature = "file", feature = "ldap")),
    allow(dead_code, unused_imports, reason = "each connector uses a part")
)]

mod entry;
mod from_rows;
mod names;
#[cfg(test)]
mod tests;
mod to_rows;

pub(crate) use self::entry::{Action, Attribute, Entry};
pub(crate) use self::from_rows::RowEntries;
pub(crate) use self::to_rows::EntryRows;

/// The column that names an entry.
const DN: &str = "dn";
