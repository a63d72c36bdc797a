//! MySQL and MariaDB, as a source and as a target.
#![allow(dead_code, unused_imports, reason = "the source and the target are not complete yet")]

pub(crate) mod binlog;
pub(crate) mod catalog;
pub(crate) mod error;
pub(crate) mod settings;
#[cfg(feature = "wip-source")]
pub(crate) mod source;
pub(crate) mod sql;
pub(crate) mod types;
pub(crate) mod value;

pub use mightyetl_core::copy::{Mode, OnDrift};
pub use mightyetl_core::selection::Tables;

#[cfg(feature = "wip-source")]
pub use self::source::MySqlSource;
pub use self::types::ZeroDates;
