//! Quoting, so that names and values stay text inside SQL, and reading what a query returns.

pub(crate) use mightyetl_core::copy::fingerprint;
use mightyetl_core::{Error, Result, TableName};
use postgres_protocol::escape;
use serde::de::DeserializeOwned;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::error::from_sql;

/// A quoted identifier.
pub(crate) fn ident(name: &str) -> String {
    escape::escape_identifier(name)
}

/// A string literal for SQL. Replication commands have a grammar of their own, which lacks `E'...'`.
pub(crate) fn literal(text: &str) -> String {
    escape::escape_literal(text)
}

/// A table's quoted name, with its schema.
pub(crate) fn qualified(name: &TableName) -> String {
    format!("{}.{}", ident(&name.schema), ident(&name.name))
}

/// Runs a query in one round trip, and reads each row by its columns' names.
pub(crate) async fn select<T: DeserializeOwned>(client: &Client, query: &str) -> Result<Vec<T>> {
    let messages = client.simple_query(&format!("SELECT to_json(q) FROM ({query}) q")).await.map_err(from_sql)?;
    let rows = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    let unexpected = |error| Error::fatal(format!("the server's catalog has an unexpected form: {error}"));
    rows.map(|row| serde_json::from_str(row).map_err(unexpected)).collect()
}

pub(crate) async fn select_one<T: DeserializeOwned>(client: &Client, query: &str) -> Result<T> {
    select(client, query).await?.pop().ok_or_else(|| Error::transient("the server's catalog changed while it was read"))
}
