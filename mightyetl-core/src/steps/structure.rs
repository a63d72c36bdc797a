//! What is left of a table's [`Structure`] after a step.

use crate::Table;
use crate::structure::{Index, Structure, UserType, UserTypeKind};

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
}

impl Touched {
    /// Constraints and unique indexes never stay: other values, or a row that was rejected, may break them.
    pub(super) fn remaining(&self, table: &Table) -> Structure {
        let Structure { types, generated, indexes, .. } = &*table.structure;
        let moved = || self.renamed.iter().flat_map(|(old, new)| [old, new]);
        let is_intact =
            |sql: &str| !self.edited.iter().chain(&self.gone).chain(moved()).any(|name| mentions(sql, name));
        let generated =
            generated.iter().filter(|it| !self.selected && is_intact(&it.expression) && is_intact(&it.name));
        let generated: Vec<_> = generated.cloned().collect();
        let indexes = indexes.iter().filter(|index| !index.unique).filter_map(|index| self.index(index)).collect();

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
            ..Structure::default()
        }
    }

    fn index(&self, index: &Index) -> Option<Index> {
        let native = match &index.native {
            Some(native) => Some(self.native_parts(native)?),
            None => None,
        };
        Some(Index { definition: self.parts(&index.definition)?, native, ..index.clone() })
    }

    /// MySQL puts every name in backticks, so only a string or a backtick in a name can mislead.
    fn native_parts(&self, sql: &str) -> Option<String> {
        if sql.contains('\'') || sql.contains("``") {
            let mut touched = self.gone.iter().chain(self.renamed.iter().map(|(old, _)| old));
            return (!touched.any(|name| sql.contains(&name.replace('`', "``")))).then(|| sql.to_owned());
        }
        let pieces = sql.split('`').enumerate().map(|(place, piece)| match place % 2 {
            0 => Some(piece.to_owned()),
            _ if self.gone.iter().any(|name| name == piece) => None,
            _ => {
                Some(self.renamed.iter().find(|(old, _)| old == piece).map_or(piece, |(_, new)| new).replace('`', "``"))
            }
        });
        Some(pieces.collect::<Option<Vec<_>>>()?.join("`"))
    }

    fn parts(&self, definition: &str) -> Option<String> {
        if self.gone.iter().any(|name| mentions(definition, name)) {
            return None;
        }
        if !self.renamed.iter().any(|(old, _)| mentions(definition, old)) {
            return Some(definition.to_owned());
        }
        // Only in a bare list of names is a word sure to be a column.
        let (method, list) = definition.strip_suffix(')')?.split_once('(')?;
        let renamed = list.split(", ").map(|item| {
            let (item, order) = item.strip_suffix(" DESC").map_or((item, ""), |item| (item, " DESC"));
            let name = item.strip_prefix('"').and_then(|name| name.strip_suffix('"'));
            let name = name.filter(|name| !name.contains('"')).or(item.chars().all(is_in_word).then_some(item))?;
            let new = self.renamed.iter().find(|(old, _)| old == name);
            Some(new.map_or(item.into(), |(_, new)| format!("\"{}\"", new.replace('"', "\"\""))) + order)
        });
        Some(format!("{method}({})", renamed.collect::<Option<Vec<String>>>()?.join(", ")))
    }
}

/// Whether SQL may refer to this name.
fn mentions(sql: &str, name: &str) -> bool {
    let stands_alone = |(at, found): (usize, &str)| {
        !sql[..at].ends_with(is_in_word) && !sql[at + found.len()..].starts_with(is_in_word)
    };
    sql == name || sql.match_indices(&name.replace('"', "\"\"")).any(stands_alone)
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}
