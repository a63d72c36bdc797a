//! The source's secondary indexes, in the target's SQL.

use std::collections::BTreeMap;

use mightyetl_core::Table;

use super::columns::{FIXED_BYTES, INDEX_BYTES, Wanted, index_bytes};
use crate::mysql::sql::ident;
use crate::mysql::target::server::Abilities;

/// The characters of a long text that an index has. A longer prefix seldom tells more rows apart.
const PREFIX: u32 = 191;

/// What follows `ADD` for each index, by its name. `None` for one that MySQL cannot have.
pub(super) fn wanted(table: &Table, columns: &[Wanted], server: &Abilities) -> BTreeMap<String, Option<String>> {
    let indexes = table.structure.indexes.iter().map(|index| {
        let clause = match &index.native {
            Some(native) => Some(clause(&index.name, index.unique, native)),
            None => (index.definition.strip_prefix("USING btree ").or(index.definition.strip_prefix("USING hash ")))
                .and_then(|list| from_postgres(&index.name, index.unique, list, columns, server)),
        };
        (index.name.clone(), clause)
    });
    let constraints = table.structure.constraints.iter().filter(|it| it.indexed).map(|constraint| {
        let definition = &constraint.definition;
        let list =
            definition.find('(').filter(|_| !definition.starts_with("EXCLUDE")).map(|start| &definition[start..]);
        // Rows may break one that is checked only at the end of a statement, on their way.
        let unique = !definition.contains(" DEFERRABLE");
        (constraint.name.clone(), list.and_then(|list| from_postgres(&constraint.name, unique, list, columns, server)))
    });
    let is_key =
        |name: &String| name == "PRIMARY" || !table.key.is_empty() && table.structure.key_name.as_ref() == Some(name);
    constraints.chain(indexes).filter(|(name, _)| !is_key(name)).collect()
}

/// The primary key, if the table has a key.
pub(super) fn primary(table: &Table, columns: &[Wanted]) -> Option<String> {
    // MySQL's own may have prefixes.
    let native = table.structure.constraints.iter().find(|it| Some(&it.name) == table.structure.key_name.as_ref());
    let native = native.and_then(|it| it.native.clone()).filter(|sql| sql.starts_with("PRIMARY KEY"));
    let parts = table.key.iter().map(|&index| match (ident(&columns[index].name), index_bytes(&columns[index].ty)) {
        (name, u32::MAX) => format!("{name}({})", INDEX_BYTES / 4 / table.key.len() as u32),
        (name, _) => name,
    });
    let parts: Vec<_> = parts.collect();
    (!parts.is_empty()).then(|| native.unwrap_or_else(|| format!("PRIMARY KEY ({})", parts.join(", "))))
}

fn clause(name: &str, unique: bool, native: &str) -> String {
    let (kind, parts) = native.split_at(native.find('(').unwrap_or(0));
    format!("{}INDEX {} {parts}", if unique { "UNIQUE " } else { kind }, ident(name))
}

/// Translates `(a, "B" DESC)`, which may be followed by more.
fn from_postgres(name: &str, unique: bool, list: &str, columns: &[Wanted], server: &Abilities) -> Option<String> {
    let (mut rest, mut parts) = (list.strip_prefix('(')?, Vec::new());
    loop {
        let quoted = |column: &Wanted| format!("\"{}\"", column.name.replace('"', "\"\""));
        let (column, after) = columns.iter().find_map(|column| {
            let after = rest.strip_prefix(&quoted(column)).or_else(|| rest.strip_prefix(&column.name))?;
            after.starts_with([' ', ',', ')']).then_some((column, after))
        })?;
        let (options, after) = after.split_at(after.find([',', ')'])?);
        parts.push((column, if options.contains(" DESC") { " DESC" } else { "" }));
        match after.strip_prefix(", ") {
            Some(more) => rest = more,
            // Only some rows have to be unique, and MySQL has no index on some rows.
            None if unique && after.contains(" WHERE ") => return None,
            None => break,
        }
    }
    let fits = parts.iter().map(|(column, _)| u64::from(index_bytes(&column.ty))).sum::<u64>() <= INDEX_BYTES.into();
    let share = (INDEX_BYTES / parts.len() as u32).max(FIXED_BYTES);
    let parts = parts.iter().map(|(column, order)| {
        let name = ident(&column.name);
        match (fits || index_bytes(&column.ty) <= share, unique) {
            (true, _) => format!("{name}{order}"),
            (false, false) => format!("{name}({}){order}", PREFIX.min(share / 4)),
            // A prefix would refuse values that differ further on. MariaDB hashes them by itself.
            (false, true) if server.of.is_mariadb() => name,
            (false, true) => format!("(unhex(sha2({name}, 256)))"),
        }
    });
    Some(clause(name, unique, &format!("({})", parts.collect::<Vec<_>>().join(", "))))
}
