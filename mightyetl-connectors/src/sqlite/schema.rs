//! Makes a table that can take a source's rows.

use std::collections::HashSet;
use std::sync::Arc;

use mightyetl_core::{Column, Error, Result, Table, TableName, Type};
use rusqlite::Connection;

use super::ledger::Record;
use super::value::{Affinity, declared, stored};
use super::worker::{failure, ident};

/// Gives the type of a new column.
type Declared = fn(&Type) -> &'static str;

/// How the rows of one definition go into the file.
pub(super) struct Plan {
    pub(super) table: Arc<Table>,
    /// The name in the file.
    pub(super) name: String,
    /// For each of the source's columns, its counterpart.
    pub(super) columns: Vec<Existing>,
    /// The source's key, or else the target's, as indexes of the source's columns.
    pub(super) key: Vec<usize>,
}

/// A column in the file.
#[derive(Clone)]
pub(super) struct Existing {
    pub(super) name: String,
    pub(super) affinity: Affinity,
    pub(super) generated: bool,
    in_key: bool,
}

/// SQLite has no schemas, so any but the usual one becomes part of the name.
pub(crate) fn name_in_file(name: &TableName) -> String {
    match name.schema.as_str() {
        "" | "public" | "main" => name.name.clone(),
        schema => format!("{schema}.{}", name.name),
    }
}

/// Refuses names that SQLite cannot keep apart.
pub(super) fn check_names(table: &Table) -> Result<()> {
    let mut seen = HashSet::new();
    if let Some(twin) = table.columns.iter().find(|column| !seen.insert(column.name.to_ascii_lowercase())) {
        return Err(Error::fatal("SQLite cannot tell apart two columns whose names differ only in case")
            .in_table(&table.name)
            .in_column(&twin.name)
            .with_remedy("add a `rename` step for one"));
    }
    let name = name_in_file(&table.name).to_ascii_lowercase();
    if name.starts_with("sqlite_") || matches!(name.as_str(), "mightyetl_checkpoints" | "mightyetl_tables") {
        return Err(Error::fatal("the name is reserved").in_table(&table.name).with_remedy("add a `rename` step"));
    }
    Ok(())
}

pub(super) fn has_rows(db: &Connection, name: &str) -> Result<bool> {
    let ask = || Ok(db.table_exists(None, name)? && db.prepare(&format!("SELECT 1 FROM {}", ident(name)))?.exists([])?);
    ask().map_err(failure)
}

/// Creates the table, or brings it up to this definition.
pub(super) fn prepare(db: &Connection, table: &Arc<Table>, all_text: bool, record: &mut Record) -> Result<Plan> {
    check_names(table)?;
    let name = name_in_file(&table.name);
    let existing = columns(db, &name)?;
    let declared: Declared = if all_text { |_| "TEXT" } else { declared };
    if existing.is_empty() {
        create(db, &name, table, declared)?;
    } else {
        for column in &table.columns {
            evolve(db, &ident(&name), table, column, &existing, record, declared)
                .map_err(|it| it.in_column(&column.name))?;
        }
    }
    for (id, column) in table.columns.iter().filter_map(|column| Some((column.id?, column))) {
        record.columns.retain(|_, name| *name != column.name);
        record.columns.insert(id, column.name.clone());
    }

    let existing = columns(db, &name)?;
    let counterpart = |column: &Column| find(&existing, &column.name).cloned();
    let columns: Option<Vec<_>> = table.columns.iter().map(counterpart).collect();
    let columns = columns.ok_or_else(|| Error::fatal("SQLite did not keep the name of a column"))?;
    let own_key: Vec<_> = (0..columns.len()).filter(|&index| columns[index].in_key).collect();
    let is_whole = own_key.len() == existing.iter().filter(|column| column.in_key).count();
    let key = if table.key.is_empty() && is_whole { own_key } else { table.key.clone() };
    Ok(Plan { table: table.clone(), name, columns, key })
}

impl Plan {
    /// Keeps each change by key from scanning a table that its user made without one.
    pub(super) fn index_key(&self, db: &Connection) -> Result<()> {
        let names: Vec<_> = self.key.iter().map(|&index| ident(&self.columns[index].name)).collect();
        if names.is_empty() {
            return Ok(());
        }
        let (table, index) = (ident(&self.name), ident(&format!("mightyetl {} {}", self.name, names.join(" "))));
        let search = format!("EXPLAIN QUERY PLAN SELECT 1 FROM {table} WHERE {} IS 1", names.join(" IS 1 AND "));
        if db.query_row(&search, [], |row| row.get::<_, String>("detail")).map_err(failure)?.starts_with("SCAN") {
            let create = format!("CREATE INDEX IF NOT EXISTS {index} ON {table} ({})", names.join(", "));
            db.execute(&create, []).map_err(failure)?;
        }
        Ok(())
    }
}

fn columns(db: &Connection, name: &str) -> Result<Vec<Existing>> {
    let query = "SELECT c.name, iif(t.strict AND c.type = 'ANY', '', c.type), c.hidden > 1, c.pk > 0
        FROM pragma_table_xinfo(?1) c, pragma_table_list(?1) t";
    let read = |row: &rusqlite::Row<'_>| {
        let affinity = Affinity::of(&row.get::<_, String>(1)?);
        Ok(Existing { name: row.get(0)?, affinity, generated: row.get(2)?, in_key: row.get(3)? })
    };
    db.prepare(query).and_then(|mut query| query.query_map([name], read)?.collect()).map_err(failure)
}

/// SQLite itself ignores the case of ASCII letters alone.
fn find<'e>(existing: &'e [Existing], name: &str) -> Option<&'e Existing> {
    let same = existing.iter().find(|column| column.name.eq_ignore_ascii_case(name));
    same.or_else(|| existing.iter().find(|column| column.name.to_lowercase() == name.to_lowercase()))
}

fn create(db: &Connection, name: &str, table: &Table, declared: Declared) -> Result<()> {
    let mut parts: Vec<_> = table.columns.iter().map(|column| definition(column, declared)).collect();
    if !table.key.is_empty() {
        let key: Vec<_> = table.key.iter().map(|&index| ident(&table.columns[index].name)).collect();
        parts.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    db.execute(&format!("CREATE TABLE {} ({})", ident(name), parts.join(", ")), []).map(drop).map_err(failure)
}

fn definition(column: &Column, declared: Declared) -> String {
    format!("{} {}", ident(&column.name), declared(&column.ty))
}

fn evolve(
    db: &Connection,
    quoted: &str,
    table: &Table,
    column: &Column,
    existing: &[Existing],
    record: &Record,
    declared: Declared,
) -> Result<()> {
    let alter = |how: String| db.execute(&format!("ALTER TABLE {quoted} {how}"), []).map(drop).map_err(failure);
    let earlier_name = column.id.and_then(|id| record.columns.get(&id));
    let is_reused = column.id.is_some() && record.columns.values().any(|name| *name == column.name);
    let renamed = earlier_name.filter(|name| **name != column.name).and_then(|name| find(existing, name));
    let affinity = match (find(existing, &column.name), renamed) {
        (Some(present), Some(old)) if present.name == old.name => return Ok(()),
        (None, Some(old)) if table.column(&old.name).is_none() => {
            return alter(format!("RENAME COLUMN {} TO {}", ident(&old.name), ident(&column.name)));
        }
        (_, Some(_)) => {
            return Err(Error::fatal("the name of a column has passed to another in the source").with_remedy(
                "drop the table in the SQLite file, and have it copied with `mightyetl copy FILE TABLE`",
            ));
        }
        // The source dropped a column, and added one with its name.
        (Some(present), None) if is_reused && earlier_name.is_none() => present.affinity,
        (Some(_), None) => return Ok(()),
        (None, None) => {
            alter(format!("ADD COLUMN {}", definition(column, declared)))?;
            if column.backfill.is_none() {
                return Ok(());
            }
            Affinity::of(declared(&column.ty))
        }
    };
    let mut bytes = Vec::new();
    let value = column.backfill.as_deref().map(|text| stored(&column.ty, affinity, text, &mut bytes)).transpose()?;
    db.execute(&format!("UPDATE {quoted} SET {} = ?", ident(&column.name)), [value]).map(drop).map_err(failure)
}
