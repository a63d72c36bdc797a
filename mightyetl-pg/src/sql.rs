//! Quoting, so that names and values stay text inside SQL.

use postgres_protocol::escape;

/// A quoted identifier.
pub(crate) fn ident(name: &str) -> String {
    escape::escape_identifier(name)
}

/// A string literal for SQL. Replication commands have a grammar of their own, which lacks `E'...'`.
pub(crate) fn literal(text: &str) -> String {
    escape::escape_literal(text)
}
