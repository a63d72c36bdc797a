//! JSON over HTTP: a source, a lookup step and a target, and the [`Client`] that they share.

mod client;
mod options;
mod pace;
mod pages;
mod path;
mod request;
mod source;
mod step;
mod target;
mod tokens;

pub use self::client::{Client, Request, Response};
pub use self::options::{Auth, ClientOptions, Method};
pub use self::pages::Pagination;
pub use self::source::HttpSource;
pub use self::target::{BodyFormat, HttpTarget};
pub use self::tokens::{OAuth, Token, Tokens};
pub use reqwest::{StatusCode, Url, header};

/// The first `bytes` of a SHA-256, in hex.
pub(crate) fn hex_digest(digest: ring::digest::Context, bytes: usize) -> String {
    digest.finish().as_ref()[..bytes].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn sha256() -> ring::digest::Context {
    ring::digest::Context::new(&ring::digest::SHA256)
}
