//! A table's indexes and constraints, each in Postgres's words and in MySQL's.

use mightyetl_core::TableName;
use mightyetl_core::structure::{Constraint, Index, Structure};

use super::{Check, Definition, Field, ForeignKey, IndexDefinition, IndexPart, Kind};
use crate::mysql::sql::{self, ident, idents};
use crate::mysql::types::postgres;

/// The longest text, in characters, of which a Postgres index is sure to hold every value.
const INDEXABLE: u32 = 670;

/// All that concerns only the columns in `kept`.
pub(super) fn of(definition: &Definition, kept: &[&Field]) -> Structure {
    let lost: Vec<_> =
        definition.columns.iter().filter(|field| !kept.contains(field)).map(|it| ident(&it.name)).collect();
    let is_intact = |sql: &str| !lost.iter().any(|name| sql.contains(name));
    let mut structure = Structure::default();
    for index in definition.indexes.iter().filter(|index| is_intact(&native_parts(index))) {
        if index.name == "PRIMARY" {
            let columns = postgres::idents(index.parts.iter().filter_map(|part| part.column.as_ref()));
            let native = format!("PRIMARY KEY {}", native_parts(index));
            structure.constraints.push(constraint(&index.name, true, format!("PRIMARY KEY ({columns})"), native));
        } else {
            let mut translated = Index::new(&index.name, index.unique, parts(definition, index).unwrap_or_default());
            translated.native = Some(native_parts(index));
            structure.indexes.push(translated);
        }
    }
    let keys = definition.foreign_keys.iter().filter(|key| is_intact(&idents(&key.columns)));
    structure.constraints.extend(keys.map(|key| foreign_key(key, &definition.home)));
    structure.constraints.extend(definition.checks.iter().filter(|check| is_intact(&check.clause)).map(check));
    structure.key_name.clone_from(&definition.key_name);
    structure
}

fn constraint(name: &str, indexed: bool, definition: String, native: String) -> Constraint {
    let mut constraint = Constraint::new(name, indexed, definition);
    constraint.native = Some(native);
    constraint
}

fn order(part: &IndexPart) -> &'static str {
    if part.descending { " DESC" } else { "" }
}

fn native_parts(index: &IndexDefinition) -> String {
    let parts = index.parts.iter().map(|part| match (&part.column, part.prefix) {
        (Some(column), Some(prefix)) => format!("{}({prefix}){}", ident(column), order(part)),
        (Some(column), None) => format!("{}{}", ident(column), order(part)),
        (None, _) => format!("({}){}", part.expression.as_deref().unwrap_or_default(), order(part)),
    });
    let parts = parts.collect::<Vec<_>>().join(", ");
    match index.method.as_str() {
        "BTREE" | "HASH" => format!("({parts})"),
        method => format!("{method} ({parts})"),
    }
}

/// `None` for an index that Postgres has no like of.
fn parts(definition: &Definition, index: &IndexDefinition) -> Option<String> {
    let part = |part: &IndexPart| {
        let Some(column) = &part.column else {
            return Some(format!("({}){}", postgres::expression(part.expression.as_ref()?)?, order(part)));
        };
        let field = &definition.columns[definition.column(column)?];
        let name = postgres::ident(&field.name);
        let indexed = match (&field.kind, part.prefix) {
            (Kind::JsonText, _) => return None,
            // Queries can use an index on whole values.
            (Kind::Char(length) | Kind::VarChar(length), _) if *length <= INDEXABLE && !index.unique => name,
            (_, Some(prefix)) => format!("substring({name}, 1, {prefix})"),
            (Kind::Text | Kind::Blob, None) => format!("md5({name})"),
            _ => name,
        };
        Some(indexed + order(part))
    };
    let parts = index.parts.iter().map(part).collect::<Option<Vec<_>>>()?;
    matches!(index.method.as_str(), "BTREE" | "HASH").then(|| format!("USING btree ({})", parts.join(", ")))
}

fn foreign_key(key: &ForeignKey, home: &str) -> Constraint {
    let actions = [("UPDATE", &key.on_update), ("DELETE", &key.on_delete)].into_iter();
    let actions = actions.filter(|(_, action)| !matches!(action.as_str(), "RESTRICT" | "NO ACTION"));
    let actions: String = actions.map(|(event, action)| format!(" ON {event} {action}")).collect();
    let say = |columns, parent, parent_columns| {
        format!("FOREIGN KEY ({columns}) REFERENCES {parent} ({parent_columns}){actions}")
    };
    // A table of the URL's database is wherever the target puts those.
    let (schema, database) =
        if key.parent.schema == home { ("public", "") } else { (&*key.parent.schema, &*key.parent.schema) };
    let parent = format!("{}.{}", postgres::ident(schema), postgres::ident(&key.parent.name));
    let definition = say(postgres::idents(&key.columns), parent, postgres::idents(&key.parent_columns));
    let parent = sql::table(&TableName::new(database, &key.parent.name));
    constraint(&key.name, false, definition, say(idents(&key.columns), parent, idents(&key.parent_columns)))
}

fn check(check: &Check) -> Constraint {
    let definition = postgres::expression(&check.clause).map(|clause| format!("CHECK ({clause})"));
    constraint(&check.name, false, definition.unwrap_or_default(), format!("CHECK ({})", check.clause))
}
