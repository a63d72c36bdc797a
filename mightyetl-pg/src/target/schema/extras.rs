//! The key, indexes and generated columns of a table that the pipeline made. All of them follow from its rows.
//!
//! The tables in here are [placed](super::Origin::placed).

use std::collections::btree_map::Entry;

use mightyetl_core::structure::Generated;
use mightyetl_core::{Result, Table, TableName};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::record::{Key, Record};
use super::{alter, attempt, run};
use crate::error::from_sql;
use crate::sql::{ident, qualified};

pub(super) struct Extra {
    pub(super) create: String,
    pub(super) drop: String,
}

pub(super) fn generated_definition(column: &Generated) -> String {
    format!("{} {} GENERATED ALWAYS AS ({}) STORED", ident(&column.name), column.declared_type, column.expression)
}

/// The generated columns whose values do not arrive, with their ids and definitions.
///
/// One whose values do arrive is a plain column until the cutover, so that it cannot differ from the source's.
pub(super) fn generated(table: &Table, native: bool) -> Vec<(u32, String, Extra)> {
    let name = table.name.clone();
    let computed = table.structure.generated.iter().filter(|column| native && table.column(&column.name).is_none());
    let extra = |column: &Generated| {
        let definition = generated_definition(column);
        let drop = alter(&name, format!("DROP COLUMN IF EXISTS {}", ident(&column.name)));
        (column.id, definition.clone(), Extra { create: alter(&name, format!("ADD COLUMN {definition}")), drop })
    };
    computed.map(extra).collect()
}

/// The indexes, and the constraints that come with one, apart from the key's.
pub(super) fn indexes(table: &Table) -> impl Iterator<Item = (&String, Extra)> {
    let (name, structure) = (table.name.clone(), &table.structure);
    let constraints = structure.constraints.iter().filter(|constraint| constraint.indexed).map(|constraint| {
        let create = alter(&name, format!("ADD CONSTRAINT {} {}", ident(&constraint.name), constraint.definition));
        (&constraint.name, Extra { create, drop: drop_constraint(&name, &constraint.name) })
    });
    let indexes = structure.indexes.iter().map(|index| {
        let unique = if index.unique { "UNIQUE " } else { "" };
        let create =
            format!("CREATE {unique}INDEX {} ON {} {}", ident(&index.name), qualified(&name), index.definition);
        let drop = format!("DROP INDEX IF EXISTS {}", qualified(&TableName::new(&name.schema, &index.name)));
        (&index.name, Extra { create, drop })
    });
    let all: Vec<_> = constraints.chain(indexes).collect();
    all.into_iter().filter(|(name, _)| structure.key_name.as_ref() != Some(name))
}

fn all(table: &Table, native: bool) -> Vec<Extra> {
    let indexes = indexes(table).filter(|_| native).map(|(_, extra)| extra);
    generated(table, native).into_iter().map(|(.., extra)| extra).chain(indexes).collect()
}

pub(super) async fn build(client: &Client, table: &Table, native: bool, record: &mut Record) -> Result<()> {
    for extra in all(table, native) {
        let Entry::Vacant(unbuilt) = record.extras.entry(extra.create) else { continue };
        match attempt(client, unbuilt.key()).await? {
            Ok(()) => _ = unbuilt.insert(extra.drop),
            // It needs a function or a column that is not replicated. The cutover reports it.
            Err(error) => tracing::warn!("cannot run {}: {}", unbuilt.key(), error.cause()),
        }
    }
    Ok(())
}

/// Drops what the source no longer has as it was, before a row or a change of columns can run into it.
pub(super) async fn drop_outdated(client: &Client, table: &Table, native: bool, record: &mut Record) -> Result<()> {
    let wanted = all(table, native);
    let mut outdated: Vec<_> =
        record.extras.extract_if(.., |create, _| wanted.iter().all(|it| it.create != *create)).collect();
    if outdated.iter().any(|(_, drop)| is_column(drop)) {
        // A generated column takes its indexes with it, so none can be counted on.
        outdated.extend(record.extras.extract_if(.., |_, drop| !is_column(drop)));
    }
    for (_, drop) in outdated {
        run(client, &drop).await?;
    }
    Ok(())
}

pub(super) async fn drop_indexes(client: &Client, table: &TableName, record: &mut Record) -> Result<()> {
    // One that a foreign key depends on stays.
    for (create, drop) in record.extras.clone() {
        if !is_column(&drop) && attempt(client, &drop).await?.is_ok() {
            record.extras.remove(&create);
        }
    }
    if let Some(key) = &record.key
        && attempt(client, &drop_constraint(table, &key.constraint)).await?.is_ok()
    {
        record.key = None;
    }
    Ok(())
}

fn is_column(drop: &str) -> bool {
    drop.contains("\" DROP COLUMN IF EXISTS \"")
}

pub(super) async fn build_key(client: &Client, table: &Table, record: &mut Record) -> Result<()> {
    let (name, structure, columns) = (table.name.clone(), &table.structure, key_columns(table));
    let mut primary_keys =
        structure.constraints.iter().filter(|constraint| constraint.definition.starts_with("PRIMARY KEY"));
    let is_primary = structure.key_name.as_ref().is_none_or(|key| primary_keys.any(|primary| primary.name == *key));
    let list: Vec<_> = columns.iter().map(|column| ident(column)).collect();
    let key = format!("{} ({})", if is_primary { "PRIMARY KEY" } else { "UNIQUE" }, list.join(", "));
    if let Some(constraint) = structure.key_name.clone()
        && attempt(client, &alter(&name, format!("ADD CONSTRAINT {} {key}", ident(&constraint)))).await?.is_ok()
    {
        record.key = Some(Key { constraint, columns });
        return Ok(());
    }
    run(client, &alter(&name, format!("ADD {key}"))).await?;
    let newest = "SELECT conname::text FROM pg_constraint WHERE conrelid = $1::regclass AND contype IN ('p', 'u')
        ORDER BY oid DESC LIMIT 1";
    let rows = client.query_typed(newest, &[(&qualified(&name), Type::TEXT)]).await.map_err(from_sql)?;
    record.key = rows.first().map(|row| Key { constraint: row.get(0), columns });
    Ok(())
}

/// Drops the key if the source's is now another. The next change builds that.
pub(super) async fn drop_outdated_key(client: &Client, table: &Table, record: &mut Record) -> Result<()> {
    match record.key.take_if(|key| key.columns != key_columns(table)) {
        Some(key) => run(client, &drop_constraint(&table.name, &key.constraint)).await,
        None => Ok(()),
    }
}

fn key_columns(table: &Table) -> Vec<String> {
    table.key.iter().map(|&index| table.columns[index].name.clone()).collect()
}

fn drop_constraint(table: &TableName, name: &str) -> String {
    alter(table, format!("DROP CONSTRAINT IF EXISTS {}", ident(name)))
}
