//! The SQL that applies rows. Values travel as text parameters: one row's, or an array for each column.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::plan::Plan;
use crate::sql::{ident, qualified};

/// Which cells an update leaves out varies from row to row, so a table can call for any number of statements.
const MOST_STATEMENTS: usize = 128;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Verb {
    #[default]
    Insert,
    Update,
    Delete,
    Copy {
        binary: bool,
    },
}

/// What a statement does. Each list holds indexes of columns, and the parameters follow them in this order.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) verb: Verb,
    /// Whether the parameters are arrays.
    pub(super) many: bool,
    /// Take the new row's values.
    pub(super) values: Vec<usize>,
    /// Nothing happens if a row has the new row's values in all of these.
    pub(super) unless_taken: Vec<usize>,
    /// Must equal the old row's values.
    pub(super) by_value: Vec<usize>,
    /// Must print as the old row's values do. If there are any, only one row is chosen.
    pub(super) by_text: Vec<usize>,
}

pub(super) struct Statement {
    pub(super) shape: Shape,
    pub(super) text: String,
    pub(super) prepared: OnceLock<tokio_postgres::Statement>,
}

#[derive(Default)]
pub(super) struct Statements(Mutex<HashMap<Shape, Arc<Statement>>>);

impl Shape {
    /// The column of each parameter.
    pub(super) fn parameters(&self) -> impl Iterator<Item = usize> {
        [&self.values, &self.unless_taken, &self.by_value, &self.by_text].into_iter().flatten().copied()
    }

    /// How many of the parameters come from the new row.
    pub(super) fn of_new_row(&self) -> usize {
        self.values.len() + self.unless_taken.len()
    }
}

impl Plan {
    pub(super) fn statement(&self, shape: &Shape) -> Arc<Statement> {
        let mut known = self.statements.0.lock().expect("nothing panics under this lock");
        if let Some(statement) = known.get(shape) {
            return statement.clone();
        }
        if known.len() >= MOST_STATEMENTS {
            known.clear();
        }
        let statement =
            Arc::new(Statement { shape: shape.clone(), text: text(self, shape), prepared: OnceLock::new() });
        known.insert(shape.clone(), statement.clone());
        statement
    }
}

/// A column, and the expression of its parameter.
type Bound = (usize, String);

fn text(plan: &Plan, shape: &Shape) -> String {
    let (table, only) = (qualified(&plan.name), &plan.only);
    let name = |index: usize| ident(&plan.columns[index].name);
    let mut number = 0;
    let mut bind = |&index: &usize| {
        number += 1;
        (index, format!("{}{number}::{}", if shape.many { "u.p" } else { "$" }, plan.columns[index].base))
    };
    let [values, unless_taken, by_value, by_text]: [Vec<Bound>; 4] =
        [&shape.values, &shape.unless_taken, &shape.by_value, &shape.by_text]
            .map(|it| it.iter().map(&mut bind).collect());
    let arrays = format!("(SELECT {}) u", list((1..=number).map(|it| format!("pg_catalog.unnest(${it}) p{it}")), ", "));
    let with_arrays = |word: &str| if shape.many { format!("{word} {arrays}") } else { String::new() };

    let equal = |alias: &str, (index, value): &Bound| {
        let column = &plan.columns[*index];
        let base = if column.domain { format!("::{}", column.base) } else { String::new() };
        format!("{alias}.{}{base} {} {value}", name(*index), column.equals.as_deref().unwrap_or("="))
    };
    let mut conditions: Vec<_> = by_value.iter().map(|bound| equal("t", bound)).collect();
    if !by_text.is_empty() {
        // Some types have no equality, and that of others holds for different values, as 1.0 = 1.00 does.
        conditions.extend(by_text.iter().map(|(index, value)| {
            let (name, declared) = (name(*index), &plan.columns[*index].declared);
            format!("t.{name}::text COLLATE \"C\" IS NOT DISTINCT FROM (SELECT {value}::{declared}::text)")
        }));
        let first = format!("SELECT t.tableoid, t.ctid FROM {only} t WHERE {} LIMIT 1", conditions.join(" AND "));
        conditions = vec![format!("(t.tableoid, t.ctid) = ({first})")];
    }
    if !unless_taken.is_empty() {
        let taken = list(unless_taken.iter().map(|bound| equal("x", bound)), " AND ");
        conditions.push(format!("NOT EXISTS (SELECT FROM {only} x WHERE {taken})"));
    }
    let condition = if conditions.is_empty() { "true".into() } else { conditions.join(" AND ") };
    let names = list(values.iter().map(|(index, _)| name(*index)), ", ");
    let names = if names.is_empty() { names } else { format!("({names})") };

    match shape.verb {
        Verb::Copy { binary } => {
            format!("COPY {table} {names} FROM STDIN{}", if binary { " (FORMAT binary)" } else { "" })
        }
        Verb::Insert => format!(
            "INSERT INTO {table} {names} OVERRIDING SYSTEM VALUE SELECT {} {} WHERE {condition}",
            list(values.iter().map(|(_, value)| value.clone()), ", "),
            with_arrays("FROM")
        ),
        Verb::Delete => format!("DELETE FROM {only} t {} WHERE {condition}", with_arrays("USING")),
        Verb::Update => {
            let (identities, plain): (Vec<_>, Vec<_>) =
                values.iter().partition(|(index, _)| plan.columns[*index].always);
            let set = list(plain.iter().map(|(index, value)| format!("{} = {value}", name(*index))), ", ");
            let update = |condition: &str, returning: &str| match set.is_empty() {
                true => format!("SELECT FROM {only} t {} WHERE {condition}", with_arrays(",")),
                false => format!("UPDATE {only} t SET {set} {} WHERE {condition} {returning}", with_arrays("FROM")),
            };
            if identities.is_empty() {
                return update(&condition, "");
            }
            let same = list(identities.iter().map(|bound| equal("t", bound)), " AND ");
            // Deleting the row could cascade to others.
            if plan.triggered {
                return update(&format!("{condition} AND {same}"), "");
            }
            // Only an insert can give an identity its value, so a row that gets another one is written anew.
            let all = plan.written.iter().map(|&index| name(index)).chain(plan.unwritten.iter().cloned());
            let new = plan.written.iter().map(|&index| match values.iter().find(|(set, _)| *set == index) {
                Some((_, value)) => value.clone(),
                None => format!("t.{}", name(index)),
            });
            let new = new.chain(plan.unwritten.iter().map(|name| format!("t.{name}")));
            format!(
                "WITH gone AS (DELETE FROM {only} t {} WHERE {condition} AND NOT ({same}) RETURNING {}),
                    anew AS (INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE SELECT * FROM gone),
                    kept AS ({})
                SELECT FROM gone UNION ALL SELECT FROM kept",
                with_arrays("USING"),
                list(new, ", "),
                list(all, ", "),
                update(&format!("{condition} AND {same}"), "RETURNING 1")
            )
        }
    }
}

fn list(items: impl Iterator<Item = String>, separator: &str) -> String {
    items.collect::<Vec<_>>().join(separator)
}
