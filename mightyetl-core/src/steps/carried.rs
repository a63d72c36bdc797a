//! What a migration's tables end up with, seen all together: a foreign key depends on the steps of two tables.

use std::sync::Arc;

use super::Fusion;
use super::printed::{Dialect, Role, replaced};
use super::structure::{demoted, with_late_rules};
use crate::structure::Constraint;
use crate::{Catalog, Column, Table, Transform};

#[derive(Default)]
pub(crate) struct Carried {
    /// With every rule that they are to have after a cutover, and less those of which a step cannot say what it makes.
    pub(crate) tables: Vec<Arc<Table>>,
    /// A sentence for each table that has lost something.
    pub(crate) left_out: Vec<String>,
}

pub(crate) fn carried(catalog: &Catalog, steps: &[Arc<dyn Transform>]) -> Carried {
    let mut carried = Carried::default();
    if steps.is_empty() {
        return Carried { tables: catalog.tables.clone(), ..carried };
    }
    let mut note = |table: &Table, verb: &str, lost: Vec<String>| {
        let line = format!("the steps {verb} {} without {}", table.name, lost.join(", "));
        carried.left_out.extend((!lost.is_empty()).then_some(line));
    };
    let mut fates = Vec::new();
    for table in &catalog.tables {
        match Fate::of(table, steps) {
            Some(fate) => fates.push(fate),
            None => note(table, "may leave", lost(table, &Table { structure: Arc::default(), ..Table::clone(table) })),
        }
    }
    let home = (catalog.system == "mysql").then_some(&*catalog.database);
    for fate in &fates {
        let mut structure = with_late_rules(&fate.result.structure);
        structure.constraints = structure.constraints.iter().filter_map(|it| referring(it, &fates, home)).collect();
        let table = Table { structure: Arc::new(structure), ..Table::clone(&fate.result) };
        note(&table, "leave", lost(&fate.source, &table));
        carried.tables.push(Arc::new(table));
    }
    carried
}

struct Fate {
    source: Arc<Table>,
    result: Arc<Table>,
    /// The place in the result of each of the source's columns whose values stay as they are.
    places: Vec<Option<usize>>,
}

impl Fate {
    fn of(source: &Arc<Table>, steps: &[Arc<dyn Transform>]) -> Option<Self> {
        let (mut result, mut places) = (source.clone(), Vec::from_iter((0..source.columns.len()).map(Some)));
        for step in steps {
            let (next, fusion) = (step.reshape(&result).ok()??, step.fusion());
            let slots = fusion.slots(&result).ok()?;
            for place in &mut places {
                *place = place.and_then(|place| match fusion {
                    Fusion::Fused(_) => slots.iter().position(|slot| *slot == place),
                    _ => next.columns.iter().position(|column| *column == result.columns[place]),
                });
            }
            result = next;
        }
        Some(Self { source: source.clone(), result, places })
    }

    /// SQL that refers to this table, with its new names. `table` replaces the table's, if there is one.
    fn referred(&self, sql: &str, dialect: Dialect, table: Option<String>) -> Option<String> {
        let names = dialect.names(sql);
        let parent: Vec<_> = names.iter().filter(|name| name.role == Role::Parent).collect();
        let place = parent.first()?.place.start..parent.last()?.place.end;
        let mut parts = Vec::from_iter(table.map(|table| (place, table)));
        for name in names.iter().filter(|name| name.role == Role::ParentColumn) {
            // A generated column may not be among them.
            if let Some(index) = self.source.columns.iter().position(|it| dialect.means(&name.text, &it.name)) {
                let new = &self.result.columns[self.places[index]?].name;
                parts.extend((*new != name.text).then(|| (name.place.clone(), dialect.quote(new))));
            }
        }
        Some(replaced(sql, parts))
    }
}

/// A constraint with the new names of what it refers to, or `None` if a step changes those values.
///
/// `home` is the database of a MySQL source, which its definitions call `public`.
fn referring(rule: &Constraint, fates: &[Fate], home: Option<&str>) -> Option<Constraint> {
    let dialect = Dialect::beside(rule.native.as_ref());
    let spelt = |table: &Table| {
        let is_home = table.name.schema.is_empty() || home == Some(&table.name.schema);
        [if is_home { "public".into() } else { table.name.schema.clone() }, table.name.name.clone()]
    };
    let names = dialect.names(&rule.definition).into_iter();
    let named: Vec<_> = names.filter(|name| name.role == Role::Parent).map(|name| name.text).collect();
    let is_parent = |fate: &&Fate| named.last() == Some(&fate.source.name.name) && named == spelt(&fate.source);
    let Some(parent) = fates.iter().find(is_parent) else { return Some(rule.clone()) };
    let moved = Some(&parent.result).filter(|result| result.name != parent.source.name);
    let table = moved.map(|result| spelt(result).map(|part| dialect.quote(&part)).join("."));
    let definition = parent.referred(&rule.definition, dialect, table)?;
    // A MySQL target has all tables in one database.
    let table = moved.map(|result| Dialect::MySql.quote(&result.name.name));
    let native = match &rule.native {
        Some(native) => Some(parent.referred(native, Dialect::MySql, table)?),
        None => None,
    };
    Some(Constraint { definition, native, ..rule.clone() })
}

fn lost(source: &Table, result: &Table) -> Vec<String> {
    let (old, new) = (&source.structure, &result.structure);
    let ids = |table: &Table| table.key.iter().map(|&index| table.columns[index].id).collect::<Vec<_>>();
    // A target makes the key of its columns, whatever becomes of the rule that it came from.
    let is_key = |name: &String| old.key_name.as_ref() == Some(name) && ids(source) == ids(result);
    let indexes = old.indexes.iter().map(|it| &it.name);
    let indexes = indexes.filter(|name| !is_key(name) && new.indexes.iter().all(|it| it.name != **name));
    let constraints =
        old.constraints.iter().map(|it| &it.name).filter(|name| {
            !is_key(name) && new.constraints.iter().all(|it| it.name != **name && it.name != demoted(name))
        });
    let generated = old.generated.iter().filter(|column| new.generated.iter().all(|it| it.id != column.id));
    let mut lost: Vec<_> = indexes.map(|name| format!("the index {name}")).collect();
    lost.extend(constraints.map(|name| format!("the constraint {name}")));
    lost.extend(generated.map(|column| format!("the expression of {}", column.name)));
    let fills_itself = |column: &Column| column.default.is_some() || column.numbering.is_some();
    for old in source.columns.iter().filter(|column| fills_itself(column)) {
        let new = result.columns.iter().find(|it| if old.id.is_some() { it.id == old.id } else { it.name == old.name });
        lost.extend(new.filter(|new| !fills_itself(new)).map(|new| format!("the default of {}", new.name)));
    }
    lost
}
