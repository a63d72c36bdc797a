//! Adds, for a cutover, the indexes and `NOT NULL` that a table went without while rows were arriving.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Context, Error, Result, Table, TableName};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::columns::Wanted;
use super::record::{self, Deeds};
use super::{alter, indexes};
use crate::mysql::error::classify;
use crate::mysql::settings::Server;
use crate::mysql::target::plan::describe;
use crate::mysql::target::server::Abilities;

/// Gives the tables that the pipeline made what they lack. Returns each statement, or why it failed.
pub(crate) async fn complete(
    conn: &mut Conn,
    of: Server,
    pipeline: &Context,
    tables: &[Arc<Table>],
) -> Result<Vec<Result<String>>> {
    let server = Abilities::inspect(conn, of, pipeline).await?;
    let deeds: HashMap<String, Deeds> = record::load(conn, pipeline.name()).await?;
    let mut outcomes = Vec::new();
    for table in tables {
        let name = TableName::new(&server.database, server.place(&table.name));
        let is_made = deeds.get(&name.name).is_some_and(|deeds| deeds.made);
        let Some(existing) = describe(conn, of, &name).await?.filter(|_| is_made) else { continue };
        let wanted = Wanted::all(table, &server)?;
        let is_lax = |column: &&Wanted| {
            !column.nullable
                && existing.columns.iter().any(|has| has.name == column.name && has.nullable && column.is(has))
        };
        let mut actions: Vec<_> =
            wanted.iter().filter(is_lax).map(|it| format!("MODIFY {}", it.definition())).collect();
        for (index, clause) in indexes::wanted(table, &wanted, &server) {
            match clause {
                _ if existing.indexes.iter().any(|has| has.name.eq_ignore_ascii_case(&index)) => {}
                Some(clause) => actions.push(format!("ADD {clause}")),
                None => outcomes.push(Err(Error::fatal(format!("the index {index} cannot be translated for MySQL"))
                    .in_table(&name)
                    .with_remedy("add an index of that name to the target's table yourself"))),
            }
        }
        for statement in actions.into_iter().map(|action| alter(&name.name, action)) {
            outcomes.push(match conn.query_drop(&statement).await.map_err(classify) {
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => Err(error.context(format!("cannot run {statement}")).in_table(&name)),
                Ok(()) => Ok(statement),
            });
        }
    }
    Ok(outcomes)
}
