//! The data model, traits and engine of mightyETL.

mod error;

pub use error::{Error, ErrorKind, Result};
