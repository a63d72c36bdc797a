//! For [tables that only grow](mightyetl_core::Context::tables_only_grow): a definition may be older than the table.

use mightyetl_core::{Result, TableName};
use tokio_postgres::Client;

use super::columns::{Existing, Wanted};
use super::evolve::{has_values, widens};
use super::record::Record;
use super::{alter_column, run};
use crate::sql::ident;

/// The types that values of JSON suggest.
const GUESSES: [&str; 5] = ["boolean", "bigint", "numeric", "text", "json"];

/// Adds to a definition what the table has gained, so that following it takes nothing away.
///
/// `vacant` says of each column whether it has had no value. A column whose values turn out to be of several types
/// becomes text if the table `may_change`: the other shards would not know to write them as JSON.
pub(super) async fn merge(
    client: &Client,
    table: &TableName,
    wanted: &mut Vec<Wanted>,
    vacant: &[bool],
    existing: &mut [Existing],
    record: &Record,
    may_change: bool,
) -> Result<()> {
    for was in &record.columns {
        let Some(has) = existing.iter_mut().find(|has| has.name == was.name) else { continue };
        let Some(index) = wanted.iter().position(|column| column.name == was.name) else {
            wanted.push(Wanted::kept(was));
            continue;
        };
        let column = &mut wanted[index];
        column.default.clone_from(&was.default);
        let is_guess = column.inferred && GUESSES.contains(&&*was.ty) && GUESSES.contains(&&*column.ty);
        let holds = match (&*was.ty, &*column.ty) {
            (was, new) if was == new || vacant[index] || widens(new, was) => true,
            ("json", "bigint" | "numeric") => is_guess,
            ("text", _) => is_guess && has_values(client, table, &was.name).await?,
            _ => false,
        };
        if holds {
            column.ty.clone_from(&was.ty);
        } else if is_guess && may_change && has.ty == was.ty && was.ty != "text" && !widens(&was.ty, &column.ty) {
            let name = ident(&was.name);
            let text = if was.ty == "boolean" { format!("left({name}::text, 1)") } else { format!("{name}::text") };
            run(client, &alter_column(table, &was.name, format!("TYPE text USING {text}"))).await?;
            (column.ty, has.ty) = ("text".into(), "text".into());
        }
    }
    Ok(())
}
