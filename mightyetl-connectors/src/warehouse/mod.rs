//! What the warehouse targets and Parquet files share.

// Each target uses a part of it.
#![cfg_attr(
    not(all(feature = "delta", feature = "databricks", feature = "snowflake", feature = "qlik")),
    allow(dead_code, unused_imports)
)]

#[cfg(feature = "parquet")]
pub(crate) mod arrow;
#[cfg(feature = "parquet")]
pub(crate) mod arrow_text;
mod held;
pub(crate) mod history;
pub(crate) mod keys;
#[cfg(any(feature = "databricks", feature = "snowflake"))]
pub(crate) mod merge;
mod net;
#[cfg(feature = "parquet")]
pub(crate) mod parquet;
mod shape;
mod spacing;
pub(crate) mod types;

pub use self::held::Mode;
pub(crate) use self::held::{Held, Run, check_key};
pub(crate) use self::net::{Fate, Kind, net};
pub(crate) use self::shape::{Alteration, Shape};
pub(crate) use self::spacing::Spacing;
