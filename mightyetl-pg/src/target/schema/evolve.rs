//! Follows changes to a table's columns, or refuses them with the statements to run.

use mightyetl_core::{Result, TableName};
use tokio_postgres::Client;

use super::columns::{Existing, Wanted};
use super::record::{Followed, Record};
use super::{SchemaChanges, alter, alter_column, attempt, refusal, run};
use crate::sql::{ident, qualified};
use crate::target::server::ask;

/// How the wanted columns come from those that the table followed before.
struct Difference<'a> {
    /// For each wanted column, the one that it was.
    was: Vec<Option<&'a Followed>>,
    vanished: Vec<&'a Followed>,
}

impl<'a> Difference<'a> {
    fn between(before: &'a [Followed], wanted: &[Wanted]) -> Self {
        let by_id = |column: &Wanted| before.iter().position(|old| old.id.is_some() && old.id == column.id);
        let taken: Vec<_> = wanted.iter().filter_map(by_id).collect();
        let by_name = |column: &Wanted| {
            let index =
                before.iter().position(|old| old.name == column.name && (old.id.is_none() || column.id.is_none()));
            index.filter(|index| !taken.contains(index))
        };
        let was: Vec<_> = wanted.iter().map(|column| by_id(column).or_else(|| by_name(column))).collect();
        // A source that does not number its columns, such as a file, may simply leave one out.
        let numbered = before.iter().any(|old| old.id.is_some());
        let vanished = (0..before.len()).filter(|&index| numbered && !was.contains(&Some(index)));
        Self {
            vanished: vanished.map(|index| &before[index]).collect(),
            was: was.iter().map(|index| index.map(|index| &before[index])).collect(),
        }
    }
}

pub(super) async fn follow(
    client: &Client,
    table: &TableName,
    wanted: &[Wanted],
    mut existing: Vec<Existing>,
    changes: SchemaChanges,
    record: &mut Record,
) -> Result<()> {
    let before = record.columns.clone();
    let difference = Difference::between(&before, wanted);
    if drop_and_rename(client, table, wanted, &existing, &difference, changes, record).await? {
        existing = Existing::all(client, table).await?.unwrap_or_default();
    }

    let last_id = before.iter().filter_map(|old| old.id).max();
    for (column, &was) in wanted.iter().zip(&difference.was) {
        // Ids only grow. One that turns up late shows that earlier rows were matched by a name that has since moved on.
        record.stale |=
            column.id.is_some() && last_id.is_some() && was.map_or(column.id < last_id, |was| was.id.is_none());
        let Some(has) = existing.iter().find(|has| has.name == column.name) else {
            if changes == SchemaChanges::Stop {
                return Err(refusal("the source has a new column", &[column.add(table)]).in_column(&column.name));
            }
            run(client, &column.add(table)).await?;
            column.set_default(client, table).await?;
            // Someone has dropped a column that had values.
            record.stale |= was.is_some();
            continue;
        };
        if let Some(fill) = column.fill(table).filter(|_| was.is_none()) {
            run(client, &fill).await?;
        }
        let was = was.or_else(|| before.iter().find(|old| old.name == column.name));
        let is_retyped = was.is_some_and(|was| was.ty != column.ty) && has.ty != column.ty;
        let is_settled = column.inferred
            && is_retyped
            && (!record.made || changes != SchemaChanges::Stop && reinfer(client, table, column, &has.ty).await?);
        if !is_settled && was.is_some_and(|was| was.ty == has.ty) && has.ty != column.ty {
            let retype = alter_column(table, &column.name, format!("TYPE {}", column.type_and_collation()));
            if changes == SchemaChanges::Stop || !widens(&has.ty, &column.ty) {
                let retype = format!("{retype} USING {}::text::{}", ident(&column.name), column.ty);
                let cause = format!("the column's type changed from {} to {} in the source", has.ty, column.ty);
                return Err(refusal(&cause, &[retype]).in_column(&column.name));
            }
            let outgrows_identity = column.needs_sequence() && !has.identity.is_empty();
            if outgrows_identity {
                run(client, &alter_column(table, &column.name, "DROP IDENTITY")).await?;
            }
            run(client, &retype).await?;
            if outgrows_identity {
                column.set_default(client, table).await?;
            }
        }
        if record.made && was.is_none_or(|was| was.default != column.default) {
            column.set_default(client, table).await?;
        }
        if record.made && column.nullable && !has.nullable {
            // A column of the key refuses, and rightly keeps its rule.
            _ = attempt(client, &alter_column(table, &column.name, "DROP NOT NULL")).await?;
        }
    }
    Ok(())
}

/// Follows an inferred type that later values have corrected, if no value suffers. Returns whether it could.
async fn reinfer(client: &Client, table: &TableName, column: &Wanted, has: &str) -> Result<bool> {
    let (name, ty) = (ident(&column.name), &column.ty);
    let using = match (has, &**ty) {
        ("numeric", "bigint") | ("json", "bigint" | "numeric") => return Ok(true),
        ("text", _) if !has_values(client, table, &column.name).await? => "NULL".into(),
        ("text" | "bigint" | "numeric" | "boolean", "json") => format!("to_json({name})"),
        _ => return Ok(false),
    };
    run(client, &alter_column(table, &column.name, format!("TYPE {ty} USING {using}"))).await.map(|()| true)
}

pub(super) async fn has_values(client: &Client, table: &TableName, column: &str) -> Result<bool> {
    ask(client, &format!("SELECT EXISTS (SELECT FROM {} WHERE {} IS NOT NULL)", qualified(table), ident(column))).await
}

/// Sees to the columns that have lost their names. Returns whether it changed the table.
async fn drop_and_rename(
    client: &Client,
    table: &TableName,
    wanted: &[Wanted],
    existing: &[Existing],
    difference: &Difference<'_>,
    changes: SchemaChanges,
    record: &mut Record,
) -> Result<bool> {
    let Difference { was, vanished } = difference;
    let pairs = || wanted.iter().zip(was);
    let renamed = pairs().filter_map(|(new, old)| Some((&(*old)?.name, &new.name))).filter(|(old, new)| old != new);
    let renamed: Vec<_> = renamed.collect();
    let added: Vec<_> = pairs().filter(|(_, old)| old.is_none()).map(|(new, _)| new).collect();
    if vanished.is_empty() && renamed.is_empty() {
        return Ok(false);
    }
    for name in record.key.iter_mut().flat_map(|key| &mut key.columns) {
        if let Some((_, new)) = renamed.iter().find(|(old, _)| *old == name) {
            name.clone_from(new);
        }
    }

    // A column that is gone from the source's catalog has no id, so a drop and an addition may really be a rename.
    // And rows from before a column was replaced by another of its name cannot be told from those after.
    let unsure = |old: &&Followed| added.iter().any(|new| old.id.is_none() || new.id.is_none() || old.name == new.name);
    record.stale |= vanished.iter().any(unsure);

    let exists = |name: &String| existing.iter().any(|has| has.name == *name);
    let old_names = vanished.iter().map(|old| &old.name).chain(renamed.iter().map(|(old, _)| *old));
    let retired: Vec<_> = old_names.filter(|old| wanted.iter().all(|column| column.name != **old)).collect();
    if retired.is_empty() && changes != SchemaChanges::All {
        // Every name lives on, so nothing would show that statements had been run. A copy puts the values right.
        record.stale = true;
        return Ok(false);
    }
    if !retired.is_empty() && !retired.into_iter().any(exists) {
        return Ok(false);
    }

    let drops = vanished.iter().filter(|old| exists(&old.name));
    let mut statements: Vec<_> = drops.map(|old| alter(table, format!("DROP COLUMN {}", ident(&old.name)))).collect();
    let rename = |old: &str, new: &str| alter(table, format!("RENAME COLUMN {} TO {}", ident(old), ident(new)));
    let mut afterwards = Vec::new();
    for (index, (old, new)) in renamed.iter().enumerate().filter(|(_, (old, _))| exists(old)) {
        if renamed.iter().any(|(other, _)| other == new) {
            let aside = format!("mightyetl_renaming_{index}");
            statements.push(rename(old, &aside));
            afterwards.push(rename(&aside, new));
        } else {
            statements.push(rename(old, new));
        }
    }
    statements.extend(afterwards);
    if changes != SchemaChanges::All {
        return Err(refusal(
            "a column was dropped or renamed in the source (`schema_changes: all` follows that)",
            &statements,
        ));
    }
    for statement in &statements {
        run(client, statement).await?;
    }
    Ok(true)
}

/// Whether every value of one declared type becomes the same value of another, as the source's own cast makes it.
pub(super) fn widens(old: &str, new: &str) -> bool {
    if let Some((old, new)) = old.strip_suffix("[]").zip(new.strip_suffix("[]")) {
        return widens(old, new);
    }
    let ((old, old_limits), (new, new_limits)) = (split(old), split(new));
    let digits =
        |name: &str| [("smallint", 5), ("integer", 10), ("bigint", 19)].into_iter().find(|(it, _)| *it == name);
    match (&*old, &old_limits[..], &*new, &new_limits[..]) {
        ("numeric", &[precision, scale], "numeric", &[new_precision, new_scale]) => {
            new_scale >= scale && new_precision - new_scale >= precision - scale
        }
        (_, [limit], _, [new_limit]) if old == new => old != "bit" && new_limit >= limit,
        (_, _, _, []) if old == new => true,
        ("character varying", _, "text", _)
        | ("text", _, "character varying", [])
        | ("real", _, "double precision", _) => true,
        (old, _, "numeric", []) => digits(old).is_some(),
        (old, _, "numeric", &[precision, scale]) => {
            scale >= 0 && digits(old).is_some_and(|(_, digits)| precision - scale >= digits)
        }
        (old, _, new, _) => digits(old).zip(digits(new)).is_some_and(|(old, new)| old.1 < new.1),
    }
}

/// A declared type without its modifiers, and those: `timestamp(3) with time zone`.
fn split(declared: &str) -> (String, Vec<i32>) {
    let parts = declared.split_once('(').and_then(|(name, rest)| {
        let (limits, ending) = rest.split_once(')')?;
        Some((format!("{name}{ending}"), limits.split(',').map(|limit| limit.parse().ok()).collect::<Option<_>>()?))
    });
    parts.unwrap_or_else(|| (declared.into(), Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::widens;

    #[test]
    fn only_a_type_that_holds_every_old_value_is_wider() {
        for (old, new) in [
            ("smallint", "bigint"),
            ("integer[]", "numeric(12,2)[]"),
            ("bigint", "numeric"),
            ("real", "double precision"),
            ("numeric(8,2)", "numeric(10,4)"),
            ("numeric(8,2)", "numeric"),
            ("character varying(3)", "character varying(4)"),
            ("character varying(3)", "text"),
            ("timestamp(3) with time zone", "timestamp with time zone"),
        ] {
            assert!(widens(old, new) && !widens(new, old), "{old} to {new}");
        }
        for (old, new) in
            [("numeric(8,2)", "numeric(8,3)"), ("integer", "text"), ("integer", "numeric(9,0)"), ("bit(2)", "bit(3)")]
        {
            assert!(!widens(old, new), "{old} to {new}");
        }
    }
}
