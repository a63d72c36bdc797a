//! MySQL and MariaDB, as a source and as a target.
#![allow(dead_code, unused_imports, reason = "the source and the target are not complete yet")]

pub(crate) mod catalog;
pub(crate) mod error;
pub(crate) mod settings;
pub(crate) mod sql;
pub(crate) mod types;

pub use mightyetl_core::selection::Tables;

pub use self::types::ZeroDates;
