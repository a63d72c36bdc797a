//! What is left of a table's [`Structure`] after a step.

use super::printed::{Dialect, Role, is_in_word, replaced};
use crate::Table;
use crate::structure::{Constraint, Generated, Index, Structure, UserType, UserTypeKind};

/// The columns that one step has touched, by the names that they had before it.
#[derive(Default)]
pub(super) struct Touched {
    /// They have other values.
    pub(super) edited: Vec<String>,
    /// They are dropped or of another type. SQL that names them may fail, or hold a value that is to be masked.
    pub(super) gone: Vec<String>,
    pub(super) renamed: Vec<(String, String)>,
    /// Whether only the listed columns stay, and so no generated one.
    pub(super) selected: bool,
    /// Whether other columns are now the key.
    pub(super) rekeyed: bool,
}

impl Touched {
    /// What still holds, under the new names. The far end of a foreign key is [left for later](super::carried).
    pub(super) fn remaining(mut self, table: &Table) -> Structure {
        let Structure { types, generated: all_generated, indexes, constraints, key_name, .. } = &*table.structure;
        let mut generated = Vec::new();
        for column in all_generated {
            let (kept, name) = (self.generated(column), self.renamed(&column.name, Dialect::Postgres));
            // Without its values or its expression, the target has no such column.
            let is_sent = name.is_some() || table.column(&column.name).is_some() && !self.is_taken(&column.name);
            if kept.is_none() && !is_sent {
                self.gone.push(column.name.clone());
            }
            generated.extend(kept);
        }
        let indexes: Vec<_> = indexes.iter().filter_map(|index| self.index(index)).collect();
        let mut constraints: Vec<_> = constraints.iter().filter_map(|rule| self.constraint(rule)).collect();
        let stays = |name: &String| {
            !self.rekeyed
                && (indexes.iter().any(|it| it.name == *name) || constraints.iter().any(|it| it.name == *name))
        };
        let is_key_new = self.rekeyed || key_name.as_ref().is_some_and(|name| !stays(name));
        if is_key_new {
            constraints.iter_mut().for_each(demote);
        }

        // An enum's labels are values, so it goes with its last column.
        let declared = table.columns.iter().map(|column| &column.declared_type);
        let mut uses: Vec<_> =
            declared.chain(generated.iter().flat_map(|it| [&it.declared_type, &it.expression])).collect();
        for UserType { kind, .. } in types {
            match kind {
                UserTypeKind::Domain(base) | UserTypeKind::Range(base) => uses.push(base),
                UserTypeKind::Composite(fields) => uses.extend(fields.iter().map(|(_, declared)| declared)),
                _ => {}
            }
        }
        let is_needed = |it: &&UserType| {
            !matches!(it.kind, UserTypeKind::Enum(_)) || uses.iter().any(|sql| mentions(sql, &it.name.name))
        };
        Structure {
            types: types.iter().filter(is_needed).cloned().collect(),
            generated,
            indexes,
            constraints,
            key_name: key_name.clone().filter(|_| !is_key_new),
            ..Structure::default()
        }
    }

    fn generated(&self, column: &Generated) -> Option<Generated> {
        let new = self.renamed(&column.name, Dialect::Postgres);
        let is_replaced = self.edited.contains(&column.name) || self.gone.contains(&column.name);
        if self.selected || is_replaced || new.is_none() && self.is_taken(&column.name) {
            return None;
        }
        let expression = self.rewritten(&column.expression, Dialect::Postgres, true)?;
        Some(Generated { name: new.unwrap_or(&column.name).clone(), expression, ..column.clone() })
    }

    fn index(&self, index: &Index) -> Option<Index> {
        let (definition, native) = self.both(&index.definition, index.native.as_ref(), index.unique)?;
        Some(Index { definition, native, ..index.clone() })
    }

    fn constraint(&self, rule: &Constraint) -> Option<Constraint> {
        let (definition, native) = self.both(&rule.definition, rule.native.as_ref(), true)?;
        Some(Constraint { definition, native, ..rule.clone() })
    }

    fn both(&self, definition: &str, native: Option<&String>, is_rule: bool) -> Option<(String, Option<String>)> {
        let definition = self.rewritten(definition, Dialect::beside(native), is_rule)?;
        match native {
            Some(native) => Some((definition, Some(self.rewritten(native, Dialect::MySql, is_rule)?))),
            None => Some((definition, None)),
        }
    }

    /// SQL with the new names, unless a column of it is gone, or has other values and it `needs_values` as they were.
    fn rewritten(&self, sql: &str, dialect: Dialect, needs_values: bool) -> Option<String> {
        let mut parts = Vec::new();
        for name in dialect.names(sql).into_iter().filter(|name| name.role == Role::Column) {
            let mut spoilt = self.gone.iter().chain(self.edited.iter().filter(|_| needs_values));
            if spoilt.any(|column| dialect.means(&name.text, column)) {
                return None;
            }
            parts.extend(self.renamed(&name.text, dialect).map(|new| (name.place, dialect.quote(new))));
        }
        Some(replaced(sql, parts))
    }

    fn renamed(&self, name: &str, dialect: Dialect) -> Option<&String> {
        self.renamed.iter().find(|(old, _)| dialect.means(name, old)).map(|(_, new)| new)
    }

    fn is_taken(&self, name: &str) -> bool {
        self.renamed.iter().any(|(_, new)| new == name)
    }
}

/// Makes a primary key a unique constraint, as the target makes its own primary key of the table's key.
fn demote(rule: &mut Constraint) {
    if let Some(columns) = rule.definition.strip_prefix("PRIMARY KEY") {
        rule.definition = format!("UNIQUE{columns}");
        rule.native = rule.native.as_ref().map(|native| native.replacen("PRIMARY KEY", "UNIQUE", 1));
        rule.name = demoted(&rule.name);
    }
}

/// The name of a former primary key. The target's own may need the one that it had.
pub(super) fn demoted(name: &str) -> String {
    format!("was_{name}")
}

/// Keeps the unique rules, other than the key's, for the cutover.
///
/// A rejected change leaves the older row in the target, where it may hold a value that another row has taken since.
pub(super) fn hold_back(structure: &mut Structure) {
    let Structure { indexes, constraints, key_name, late_indexes, late_constraints, .. } = structure;
    late_indexes.extend(indexes.extract_if(.., |it| it.unique && key_name.as_ref() != Some(&it.name)));
    late_constraints.extend(constraints.extract_if(.., |it| it.indexed && key_name.as_ref() != Some(&it.name)));
}

/// Undoes [`hold_back`].
pub(super) fn with_late_rules(structure: &Structure) -> Structure {
    let mut structure = structure.clone();
    structure.indexes.append(&mut structure.late_indexes);
    structure.constraints.append(&mut structure.late_constraints);
    structure
}

/// Whether SQL may refer to this name.
fn mentions(sql: &str, name: &str) -> bool {
    let stands_alone = |(at, found): (usize, &str)| {
        !sql[..at].ends_with(is_in_word) && !sql[at + found.len()..].starts_with(is_in_word)
    };
    sql == name || sql.match_indices(&name.replace('"', "\"\"")).any(stands_alone)
}
