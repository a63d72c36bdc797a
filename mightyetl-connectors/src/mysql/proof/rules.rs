//! Adds, for a cutover, the foreign keys and checks that a replica goes without while rows are arriving.

use mightyetl_core::structure::Constraint;
use mightyetl_core::{Error, Result};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::mysql::error::{Doing, classify, code};
use crate::mysql::sql::{ident, idents};
use crate::mysql::target::plan::Plan;

/// MySQL and MariaDB refuse a name that another table's foreign key or check has.
const NAME_TAKEN: [u16; 3] = [1005, 1826, 3822];

/// Gives a table the rules that it lacks. Returns each statement, or why it failed.
pub(super) async fn complete(conn: &mut Conn, plan: &Plan) -> Result<Vec<Result<String>>> {
    let (held, mut outcomes) = (&plan.definition, Vec::new());
    for rule in plan.table.structure.constraints.iter().filter(|rule| !rule.indexed) {
        let (clause, names) = (clause(rule), [rule.name.clone(), format!("{}_{}", plan.name.name, rule.name)]);
        // The user may have made the same foreign key under another name.
        let has_alike = held.foreign_keys.iter().any(|key| {
            let (columns, parent) = (idents(&key.columns), ident(&key.parent.name));
            clause.as_ref().is_some_and(|it| it.starts_with(&format!("FOREIGN KEY ({columns}) REFERENCES {parent}")))
        });
        let mut taken = held.foreign_keys.iter().map(|key| &key.name).chain(held.checks.iter().map(|it| &it.name));
        if has_alike || taken.any(|name| names.contains(name)) {
            continue;
        }
        let outcome = match clause {
            Some(clause) => add(conn, plan, &names, &clause).await?,
            None => Err(Error::fatal(format!("the constraint {} cannot be translated for MySQL", rule.name))
                .with_remedy("add a check or a foreign key of that name to the target's table yourself")),
        };
        outcomes.push(outcome.map_err(|error| error.in_table(&plan.name)));
    }
    Ok(outcomes)
}

/// The inner error is the server's refusal.
async fn add(conn: &mut Conn, plan: &Plan, names: &[String; 2], clause: &str) -> Result<Result<String>> {
    let statement = |name: &str| format!("ALTER TABLE {} ADD CONSTRAINT {} {clause}", plan.sql, ident(name));
    // Otherwise the rows that are there would go unchecked.
    conn.query_drop("SET foreign_key_checks = 1").await.doing("setting up the session")?;
    let mut tried = statement(&names[0]);
    let mut added = conn.query_drop(&tried).await;
    if added.as_ref().err().and_then(code).is_some_and(|code| NAME_TAKEN.contains(&code)) {
        tried = statement(&names[1]);
        added = conn.query_drop(&tried).await;
    }
    conn.query_drop("SET foreign_key_checks = 0").await.doing("setting up the session")?;
    match added.map_err(classify) {
        Ok(()) => Ok(Ok(tried)),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => Ok(Err(error.context(format!("cannot run {tried}")))),
    }
}

fn clause(rule: &Constraint) -> Option<String> {
    rule.native.clone().or_else(|| from_postgres(rule.definition.trim_end_matches(" NOT VALID")))
}

/// Translates a foreign key, or a check that only compares columns and numbers. Anything else may mean another thing.
fn from_postgres(mut sql: &str) -> Option<String> {
    const WORDS: &str = "FOREIGN KEY REFERENCES ON UPDATE DELETE CASCADE RESTRICT SET NULL CHECK AND OR NOT IS";
    let (is_check, mut out) = (sql.starts_with("CHECK"), String::new());
    while let Some(first) = sql.chars().next() {
        let word = &sql[..sql.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(sql.len())];
        let (name, rest) = if first == '"' {
            sql[1..].split_once('"').filter(|(_, rest)| !rest.starts_with('"'))?
        } else if first.is_ascii_lowercase() || first == '_' {
            (word, &sql[word.len()..])
        } else {
            let is_number = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
            if let Some(rest) = sql.strip_prefix("::numeric").filter(|rest| !rest.starts_with('(')) {
                sql = rest;
            } else if is_number || WORDS.split(' ').any(|known| known == word) {
                out.push_str(word);
                sql = &sql[word.len()..];
            } else {
                out.push(" (),.<>=".contains(first).then_some(first)?);
                sql = &sql[1..];
            }
            continue;
        };
        // In a check these are a function, a field or a constant. In a foreign key a schema is left out.
        if is_check && (rest.starts_with(['(', '.']) || first != '"' && matches!(name, "true" | "false")) {
            return None;
        }
        sql = rest.strip_prefix('.').unwrap_or_else(|| {
            out.push_str(&ident(name));
            rest
        });
    }
    Some(out)
}
