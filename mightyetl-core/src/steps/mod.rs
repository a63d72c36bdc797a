//! Ready-made steps.

mod outbox;

pub use outbox::Outbox;
