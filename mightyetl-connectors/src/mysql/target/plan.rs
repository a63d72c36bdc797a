//! How the rows of one source table go into the target's table, as the target's own catalog decides it.

use std::sync::Arc;

use mightyetl_core::apply::{Destination, spelling};
use mightyetl_core::{Error, Result, Table, TableName};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::cell::Slot;
use crate::mysql::catalog::{self, Definition, Field, IndexDefinition, Kind};
use crate::mysql::error::Doing;
use crate::mysql::settings::Server;
use crate::mysql::sql::{self, literal};

/// What the writer knows beyond the catalog.
#[derive(Default)]
pub(crate) struct Options<'a> {
    /// Whether a new row overwrites the one with its key.
    pub(super) upserts: bool,
    /// Whether a new row may leave columns to their defaults.
    pub(super) sparse: bool,
    /// Whether the pipeline made the table for these very rows.
    pub(super) made: bool,
    /// Columns that rows may still come with, each with its new name unless it was dropped.
    pub(super) moved: &'a [(String, Option<String>)],
}

pub(crate) struct Plan {
    pub(crate) table: Arc<Table>,
    /// The target's table.
    pub(crate) name: TableName,
    /// The same in SQL.
    pub(crate) sql: String,
    pub(crate) definition: Definition,
    /// The target's column for each of the source's.
    pub(crate) columns: Vec<Slot>,
    /// The indexes of those that the target does not compute.
    pub(super) written: Vec<usize>,
    /// The indexes of the columns that identify a row, if any do.
    pub(crate) key: Vec<usize>,
    /// Whether keys that differ as text may be one key.
    pub(crate) loose_key: bool,
    /// Whether the key is the primary key, which the server checks before any other.
    pub(super) key_is_primary: bool,
    /// Whether ON DUPLICATE KEY can only meet the row with the same key.
    pub(super) only_key_is_unique: bool,
    pub(super) triggered: bool,
    upserts: bool,
    pub(super) sparse: bool,
}

impl Plan {
    pub(crate) async fn load(
        conn: &mut Conn,
        server: Server,
        database: &str,
        table: &Arc<Table>,
        options: Options<'_>,
    ) -> Result<Self> {
        let name = TableName::new(database, &table.name.name);
        let missing = || Error::fatal("the target has no such table").in_table(&name).with_remedy("create it");
        let definition = describe(conn, server, &name).await?.ok_or_else(missing)?;
        check_engine(&definition)?;
        let triggers = format!(
            "SELECT 1 FROM information_schema.triggers WHERE event_object_schema = {} AND event_object_table = {}",
            literal(database),
            literal(&name.name)
        );
        let triggered = conn.query_first::<u8, _>(triggers).await.doing("looking for triggers")?.is_some();
        if triggered {
            tracing::warn!("the triggers of {name} act on the rows that are written to it");
        }

        let (mut columns, mut written) = (Vec::new(), Vec::new());
        for (index, source) in table.columns.iter().enumerate() {
            let (mut found, mut moves) = (find(&definition, table, &source.name)?, options.moved.iter());
            let mut called = Some(&source.name);
            while let (None, Some(old)) = (found, called) {
                let lacks = || Error::fatal("the target lacks a column").in_table(&name).in_column(old);
                called = moves.find(|(from, _)| from == old).ok_or_else(|| lacks().with_remedy("add it"))?.1.as_ref();
                found = called.map_or(Ok(None), |new| find(&definition, table, new))?;
            }
            written.extend(found.filter(|field| field.generated.is_none()).map(|_| index));
            let field = found.cloned().unwrap_or_else(|| Field::new(source.name.clone(), Kind::Text));
            columns.push(Slot::new(field, source, options.made));
        }

        let places = |index: &IndexDefinition| -> Option<Vec<usize>> {
            let whole = index.parts.iter().map(|part| part.column.as_ref().filter(|_| part.prefix.is_none()));
            whole.map(|name| columns.iter().position(|slot| Some(&slot.field.name) == name)).collect()
        };
        let primary = definition.indexes.iter().find(|index| index.name == "PRIMARY");
        let key = match table.key.is_empty() && options.upserts {
            true => primary.and_then(places).unwrap_or_default(),
            false => table.key.clone(),
        };
        let is_on_key = |index: &IndexDefinition| {
            places(index).is_some_and(|places| places.len() == key.len() && key.iter().all(|it| places.contains(it)))
        };
        let mut unique = definition.indexes.iter().filter(|index| index.unique).peekable();
        let keeps_keys_apart = !key.iter().any(|&index| columns[index].is_looser_than_source());
        Ok(Self {
            table: table.clone(),
            sql: sql::table(&name),
            loose_key: key.iter().any(|&index| columns[index].is_loose()),
            key_is_primary: primary.is_some_and(is_on_key),
            only_key_is_unique: keeps_keys_apart && unique.peek().is_some() && unique.all(is_on_key),
            triggered,
            upserts: options.upserts,
            sparse: options.sparse,
            name,
            definition,
            columns,
            written,
            key,
        })
    }

    pub(super) fn is_for(&self, table: &Arc<Table>) -> bool {
        Arc::ptr_eq(&self.table, table) || self.table == *table
    }

    /// Whether only each key's last state matters.
    pub(super) fn collapses(&self) -> bool {
        let respells = self.key.iter().any(|&index| self.columns[index].respells());
        !self.key.is_empty() && !self.loose_key && !respells && !self.triggered
    }

    /// Whether writing to it may lock other tables.
    pub(super) fn is_entangled(&self) -> bool {
        self.triggered || !self.definition.foreign_keys.is_empty()
    }
}

impl Destination for Plan {
    fn key(&self) -> &[usize] {
        &self.key
    }

    fn written(&self) -> &[usize] {
        &self.written
    }

    fn upserts(&self) -> bool {
        self.upserts
    }

    fn sparse(&self) -> bool {
        self.sparse
    }
}

pub(super) async fn describe(conn: &mut Conn, server: Server, name: &TableName) -> Result<Option<Definition>> {
    Ok(catalog::read_tables(conn, server, std::slice::from_ref(name)).await?.pop())
}

/// The target's column for the column `name` of `table`.
pub(super) fn find<'d>(definition: &'d Definition, table: &Table, name: &str) -> Result<Option<&'d Field>> {
    let spelt = spelling(name, table, definition.columns.iter().map(|field| &*field.name))?;
    Ok(definition.columns.iter().find(|field| field.name == spelt))
}

/// Rows in any other engine would not be undone with their checkpoint.
pub(super) fn check_engine(definition: &Definition) -> Result<()> {
    if definition.engine.eq_ignore_ascii_case("InnoDB") {
        return Ok(());
    }
    Err(Error::fatal(format!("the target's table is in {}, outside InnoDB's transactions", definition.engine))
        .in_table(&definition.name)
        .with_remedy(format!("run ALTER TABLE {} ENGINE = InnoDB", sql::table(&definition.name))))
}
