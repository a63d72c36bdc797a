//! The data model, traits and engine of mightyETL. It knows no database, broker or HTTP server.
//!
//! A [`Pipeline`] moves [`Batch`]es from a [`Source`], through [`Transform`]s, to [`Target`]s. A target says with a
//! [`Checkpoint`] how far it has got, and the source resumes from there.

pub mod admission;
mod batch;
mod change;
mod checkpoint;
mod context;
mod descriptor;
mod engine;
mod error;
mod handle;
mod json;
mod pipeline;
pub mod proof;
pub mod replica;
mod source;
mod status;
mod stdout;
mod steps;
mod stream;
pub mod structure;
mod table;
mod target;
pub mod testkit;
mod transform;
mod typed;
pub mod value;

/// The attribute that an implementation of [`Source`], [`Transform`] or [`Target`] needs.
pub use async_trait::async_trait;

pub use batch::{Batch, Draft, Iter};
pub use change::{Cell, Change, Op, Row, Transaction};
pub use checkpoint::{Checkpoint, Lane, Offset, Position, Resume};
pub use context::{Context, Limits};
pub use descriptor::files;
pub use descriptor::{ConfigKeys, Registry};
pub use engine::Feed;
pub use error::{Error, ErrorKind, Result};
pub use handle::Handle;
pub use pipeline::{Outcome, Pipeline};
pub use replica::Replica;
pub use source::{Catalog, Source};
pub use status::{CopyProgress, LogStatus, Phase, Status};
pub use stdout::Stdout;
pub use steps::{Outbox, Rules};
pub use stream::{Deliveries, Delivery};
pub use table::{Column, Table, TableName, Type};
pub use target::{Durable, Holds, Target, for_each, for_each_batch};
pub use transform::{Output, Transform, filter, map};
pub use typed::MaybeUnchanged;
