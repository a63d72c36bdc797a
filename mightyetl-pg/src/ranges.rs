//! Ranges of a table's key. The server does all ordering and comparing.

use mightyetl_core::Result;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::error::from_sql;
use crate::sql::literal;

/// Keys that cut a table into about `count` equal ranges, and an estimate of its rows. They come from a sample of
/// this `share` of its pages, so neither the key's type nor gaps in it matter. `key` lists its columns.
pub(crate) async fn cuts(
    client: &Client,
    table: &str,
    key: &str,
    count: u64,
    share: f64,
) -> Result<(Vec<Vec<String>>, f64)> {
    let share = share.min(1.0);
    let query = format!("SELECT {key} FROM {table} TABLESAMPLE SYSTEM ({}) ORDER BY {key}", share * 100.0);
    let messages = client.simple_query(&query).await.map_err(from_sql)?;
    let rows =
        messages.iter().filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
    let rows: Vec<_> = rows.collect();
    let step = rows.len().div_ceil(count as usize).max(1);
    let cuts = rows.iter().step_by(step).skip(1);
    let cuts = cuts.map(|row| (0..row.len()).map(|index| row.get(index).unwrap_or_default().to_owned()).collect());
    Ok((cuts.collect(), rows.len() as f64 / share))
}

/// Conditions, each starting with AND, for the keys after `after`, up to and including `last`.
pub(crate) fn conditions(key: &str, types: &[&str], after: Option<&[String]>, last: Option<&[String]>) -> String {
    let bounds = [(">", after), ("<=", last)].into_iter().filter_map(|(comparison, bound)| {
        let values: Vec<_> = bound?.iter().zip(types).map(|(value, ty)| format!("{}::{ty}", literal(value))).collect();
        Some(format!(" AND ({key}) {comparison} ({})", values.join(", ")))
    });
    bounds.collect()
}
