//! Where a source's tables go, and how much of their definitions is Postgres's SQL.

use std::sync::Arc;

use mightyetl_core::{Catalog, Table, TableName};

use super::columns::LONGEST_NAME;

#[derive(Clone, Default)]
pub(crate) enum Origin {
    Postgres,
    /// With the database of its URL, whose tables go to `public`.
    MySql(String),
    #[default]
    Other,
}

impl Origin {
    pub(crate) fn of(catalog: &Catalog) -> Self {
        match catalog.system.as_str() {
            "postgresql" => Self::Postgres,
            "mysql" => Self::MySql(catalog.database.clone()),
            _ => Self::Other,
        }
    }

    /// Whether its rows have every column and no repeated key, and its definitions are in Postgres's SQL.
    pub(crate) fn is_database(&self) -> bool {
        !matches!(self, Self::Other)
    }

    /// Whether its names are to be taken exactly, and not in any case.
    pub(super) fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres)
    }

    /// Where one of its tables goes.
    pub(crate) fn destination(&self, name: &TableName) -> TableName {
        let is_home = name.schema.is_empty() || matches!(self, Self::MySql(home) if *home == name.schema);
        TableName::new(if is_home { "public" } else { &name.schema }, &name.name)
    }

    /// One of its tables, under the names that it and its indexes have in the target.
    pub(super) fn placed(&self, table: &Table) -> Table {
        let mut placed = table.clone();
        placed.name = self.destination(&table.name);
        if let Self::MySql(_) = self {
            // An index's name is unique within its table in MySQL, and within its schema here.
            let own = |name: &str| match name {
                "PRIMARY" => fitted(format!("{}_pkey", table.name.name)),
                _ => fitted(format!("{}__{name}", table.name.name)),
            };
            let structure = Arc::make_mut(&mut placed.structure);
            structure.indexes.retain(|index| !index.definition.is_empty());
            structure.constraints.retain(|constraint| !constraint.definition.is_empty());
            for name in structure.indexes.iter_mut().map(|index| &mut index.name).chain(&mut structure.key_name) {
                *name = own(name);
            }
            for constraint in &mut structure.constraints {
                constraint.name =
                    if constraint.indexed { own(&constraint.name) } else { fitted(constraint.name.clone()) };
            }
        }
        placed
    }
}

/// Warns of the indexes and checks that Postgres has no like of.
pub(super) fn warn_of_untranslated(table: &Table) {
    let indexes = table.structure.indexes.iter().map(|it| (&it.name, &it.definition));
    let constraints = table.structure.constraints.iter().map(|it| (&it.name, &it.definition));
    for (name, _) in indexes.chain(constraints).filter(|(_, definition)| definition.is_empty()) {
        tracing::warn!("{name} of {} has no translation into Postgres, so the target goes without it", table.name);
    }
}

/// A name within Postgres's limit. One that is cut ends in a hash of the whole, so that two stay two.
pub(super) fn fitted(name: String) -> String {
    if name.len() <= LONGEST_NAME {
        return name;
    }
    let hash = name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(16_777_619) ^ u32::from(byte));
    format!("{}_{hash:08x}", &name[..name.floor_char_boundary(LONGEST_NAME - 9)])
}
