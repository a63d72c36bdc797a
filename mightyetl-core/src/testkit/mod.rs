//! Checks that a [`Source`](crate::Source) or a [`Target`](crate::Target) keeps its promises, in one call.
//!
//! Each check runs a pipeline many times. Every run has one fault, a crash or a lost reply, at another write, commit
//! or acknowledgement, and is then resumed to its end. The checks panic like assertions, naming the fault.

pub(crate) mod fault;
mod group;
mod memory;
mod source;
mod target;
mod twins;

pub use group::{Member, ShardedLog};
pub use memory::{Recorded, Recorder, Script};
pub use source::check_source;
pub use target::{Contents, Guarantee, check_target};
pub use twins::check_twins;
