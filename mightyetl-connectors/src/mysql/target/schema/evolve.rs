//! Follows changes to a table's columns, or refuses them with the statements to run.
//!
//! A change is the difference between the table's record and the next definition, so what a user has done to a table on
//! purpose is left alone.

use mightyetl_core::apply::{SchemaChanges, refusal};
use mightyetl_core::{Cell, Column, Error, Result, Table, Type};

use super::columns::{Wanted, holds, kind, same, type_of};
use super::record::Record;
use super::{Tables, alter, indexes};
use crate::mysql::catalog::{Definition, Field, Kind};
use crate::mysql::sql::ident;
use crate::mysql::target::cell::Slot;
use crate::mysql::target::plan::find;
use crate::mysql::target::session::Session;

pub(super) struct Evolution<'a> {
    pub(super) tables: &'a mut Tables,
    pub(super) session: &'a mut Session,
    pub(super) table: &'a Table,
    pub(super) name: &'a str,
    pub(super) existing: Definition,
    pub(super) record: &'a mut Record,
}

impl Evolution<'_> {
    /// Returns the statements that mend the rows.
    pub(super) async fn follow(
        mut self,
        wanted: &mut Vec<Wanted>,
        key: &[String],
        follows_rows: bool,
    ) -> Result<Vec<String>> {
        let (before, mut mends) = (self.record.columns.clone(), Vec::new());
        let indexes = indexes::wanted(self.table, wanted, &self.tables.server);
        let is_outdated = |index: &str, clause: &str| indexes.get(index).and_then(Option::as_deref) != Some(clause);
        self.record.due_indexes.retain(|index, clause| !is_outdated(index, clause));
        self.tables.drop_indexes(self.name, self.session, is_outdated).await?;

        let by_id = |column: &Wanted| before.iter().find(|old| old.id.is_some() && old.id == column.id);
        let by_name = |column: &Wanted| {
            before.iter().find(|old| old.name == column.name && (old.id.is_none() || column.id.is_none()))
        };
        let was: Vec<_> = wanted.iter().map(|column| by_id(column).or_else(|| by_name(column))).collect();
        let vanished: Vec<_> = before.iter().filter(|&old| !was.contains(&Some(old))).collect();
        if !self.tables.server.takes_records {
            self.drop_and_rename(wanted, &was, &vanished).await?;
        }
        for (column, was) in wanted.iter_mut().zip(was) {
            column.id = column.id.or(was.and_then(|was| was.id));
            let followed = match self.has(&column.name)? {
                None => self.add(column, was).await,
                Some(has) => self.change(column, was, &has, &mut mends).await,
            };
            followed.map_err(|error| error.in_column(&column.name))?;
        }
        self.record.due_columns.retain(|name, _| wanted.iter().any(|column| column.name == *name));
        if self.is_made() && self.record.key != key && !before.is_empty() {
            self.change_key(wanted, key, follows_rows).await?;
        }
        if self.tables.server.takes_records {
            // Records that leave a column out have not dropped it.
            wanted.extend(vanished.into_iter().cloned());
        }
        Ok(mends)
    }

    async fn add(&mut self, column: &Wanted, was: Option<&Wanted>) -> Result<()> {
        // A change that is yet to be replayed takes it away.
        let moves = self.tables.deeds(self.name).moves;
        if moves.iter().skip(self.record.moves_passed).any(|(old, _)| *old == column.name) {
            return Ok(());
        }
        if self.backfilled(column).is_some() && column.backfill.is_none() {
            let cause = format!("the source has a new column, and {} cannot hold its value in older rows", column.ty);
            return Err(refusal(&cause, &[alter(self.name, format!("ADD COLUMN {} longtext", ident(&column.name)))]));
        }
        let added = column.as_added();
        let statement = alter(self.name, format!("ADD COLUMN {}", added.definition()));
        if self.tables.changes == SchemaChanges::Stop {
            return Err(refusal("the source has a new column", &[statement]));
        }
        if was.is_some() {
            // Someone has dropped a column that had values.
            self.damage().await?;
        }
        self.run(&statement).await?;
        if self.is_made() && (added.default != column.default || !column.traits.is_empty()) {
            let is_key = self.table.key.iter().any(|&index| self.table.columns[index].name == column.name);
            self.define_later(Wanted { nullable: added.nullable && !is_key, ..column.clone() });
        }
        Ok(())
    }

    async fn change(
        &mut self,
        column: &Wanted,
        was: Option<&Wanted>,
        has: &Field,
        mends: &mut Vec<String>,
    ) -> Result<()> {
        let (table, name, has_ty) = (ident(self.name), ident(&has.name), type_of(has));
        // In mid-stream a rule is only ever lifted.
        let is_key = self.existing.key.iter().any(|&index| self.existing.columns[index].name == has.name);
        let nullable = has.nullable || column.nullable && self.is_made() && !is_key;
        let mut target = Wanted { name: has.name.clone(), nullable, ..column.clone() };
        let Some(was) = was else {
            // The user has added it ahead of time, or we did before a crash.
            let is_new = !self.record.columns.is_empty();
            if let Some((source, old)) = self.backfilled(column).filter(|_| is_new && has.nullable) {
                let mut fill = format!("UPDATE {table} SET {}{name} = ", self.keep_times());
                Slot::new(has.clone(), source, true).literal(Cell::Value(old), &mut fill).map_err(|error| {
                    Error::fatal(format!("cannot fill the new column in older rows: {}", error.cause()))
                        .with_remedy("change the target's column so that it holds the value, as a longtext does")
                })?;
                mends.push(format!("{fill} WHERE {name} IS NULL"));
            }
            if is_new && self.is_made() && column.is(has) {
                self.define_later(target);
            }
            return Ok(());
        };

        let mut fits = column.is(has);
        if column.inferred && was.source != column.source {
            fits = self.is_made() && self.reinfer(&mut target, was, has, mends).await?;
        } else if !fits && was.is(has) && (!same(&was.ty, &column.ty) || was.collation != column.collation) {
            let is_narrower = holds(has_ty, &column.ty) && !same(has_ty, &column.ty);
            let keeps_text = column.collation.as_ref().is_none_or(|new| {
                new.starts_with("utf8mb4_")
                    || has.charset.as_ref().is_some_and(|old| new.starts_with(&format!("{old}_")))
            });
            let statement = alter(self.name, format!("MODIFY {}", target.definition()));
            if !is_narrower && (self.tables.changes == SchemaChanges::Stop || !holds(&column.ty, has_ty) || !keeps_text)
            {
                let cause = format!("the column's type changed from {} to {} in the source", was.ty, column.ty);
                return Err(refusal(&cause, &[statement]));
            }
            if !is_narrower {
                return self.modify(&target).await;
            }
        }
        if !fits {
            let collation = has.collation.clone().filter(|_| has.kind != Kind::JsonText);
            (target.ty, target.collation) = (has_ty.into(), collation);
        }
        if nullable != has.nullable && !was.nullable {
            self.modify(&target).await?;
        }
        let is_due = was.default != column.default || was.traits != column.traits;
        if self.is_made() && (is_due || self.record.due_columns.contains_key(&has.name)) {
            self.define_later(target);
        }
        Ok(())
    }

    /// Follows an inferred type that later values have corrected. Returns whether the column now has `target`'s type.
    async fn reinfer(
        &mut self,
        target: &mut Wanted,
        was: &Wanted,
        has: &Field,
        mends: &mut Vec<String>,
    ) -> Result<bool> {
        let (table, name) = (ident(self.name), ident(&has.name));
        // Only a text that becomes JSON can have had values, and some may be yet to be written.
        if was.source == Type::Text
            && target.source != Type::Json
            && !self.tables.finds(self.name, &format!("WHERE {name} IS NOT NULL LIMIT 1"), self.session).await?
        {
            if !target.is(has) {
                self.modify(target).await?;
            }
            return Ok(true);
        }
        // Where tables only grow, rows of the earlier type may still come, so the column never holds JSON alone.
        if target.source == Type::Json && self.tables.vacancies.is_none() {
            let value = match was.source {
                Type::Text => Some(format!("JSON_QUOTE({name})")),
                Type::Bool => Some(format!("IF({name} IN ('1', 't'), 'true', 'false')")),
                _ => None,
            };
            mends.extend(value.map(|value| format!("UPDATE {table} SET {name} = {value} WHERE {name} IS NOT NULL")));
        }
        // A text holds the old values and the new ones.
        if !matches!(has.kind, Kind::Text | Kind::JsonText) && !holds(type_of(has), &target.ty) {
            if !holds(&target.ty, type_of(has)) && !matches!(kind(&target.ty), Kind::VarChar(_)) {
                let is_key = self.record.key.contains(&has.name);
                target.ty = if is_key { "varchar(255)" } else { "longtext" }.into();
                target.collation = Some(self.tables.server.collation(None));
            }
            self.modify(target).await?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Sees to the columns that have lost their names.
    async fn drop_and_rename(
        &mut self,
        wanted: &[Wanted],
        was: &[Option<&Wanted>],
        vanished: &[&Wanted],
    ) -> Result<()> {
        let pairs = || wanted.iter().zip(was);
        let renamed = pairs().filter_map(|(new, old)| Some((&(*old)?.name, Some(&new.name))));
        let mut moves: Vec<_> = vanished.iter().map(|old| (&old.name, None)).collect();
        moves.extend(renamed.filter(|(old, new)| Some(*old) != *new));

        // Without ids a drop and an addition may really be a rename. And where a name passes to another column, nothing
        // would show after a crash whether that has been followed.
        let is_wanted = |name: &String| wanted.iter().any(|column| column.name == *name);
        let is_unsure =
            |old: &&Wanted| pairs().any(|(new, was)| was.is_none() && (old.id.is_none() || new.id.is_none()));
        let is_reused = moves.iter().any(|(old, _)| is_wanted(old));
        let is_renamed_in_case = |old: &String| wanted.iter().any(|new| new.name.to_lowercase() == old.to_lowercase());
        if is_reused || vanished.iter().any(is_unsure) {
            self.damage().await?;
        }
        let (mut deeds, mut statements) = (self.tables.deeds(self.name), Vec::new());
        for (old, new) in moves.into_iter().filter(|(old, _)| !is_renamed_in_case(old)) {
            let moved = (old.clone(), new.filter(|_| !is_reused).cloned());
            if let Some(has) = self.has(old)? {
                let action = match &moved.1 {
                    Some(new) => format!("RENAME COLUMN {} TO {}", ident(&has.name), ident(new)),
                    None => format!("DROP COLUMN {}", ident(&has.name)),
                };
                statements.push(alter(self.name, action));
            }
            for name in self.record.key.iter_mut().filter(|name| *name == old) {
                name.clone_from(new.unwrap_or(old));
            }
            let pending = deeds.moves.iter().skip(self.record.moves_passed).position(|it| *it == moved);
            deeds.moves.extend(pending.is_none().then_some(moved));
            self.record.moves_passed = pending.map_or(deeds.moves.len(), |at| self.record.moves_passed + at + 1);
        }
        self.tables.note(self.name, deeds).await?;
        if self.tables.changes != SchemaChanges::All && !statements.is_empty() {
            let cause = "a column was dropped or renamed in the source (`schema_changes: all` follows that)";
            return Err(refusal(cause, &statements));
        }
        for statement in &statements {
            self.run(statement).await?;
        }
        Ok(())
    }

    /// Defines a column anew, and without its default if the server refuses that.
    async fn modify(&mut self, column: &Wanted) -> Result<()> {
        let name = self.name;
        let statement = |column: &Wanted| alter(name, format!("MODIFY {}", column.definition()));
        self.record.due_columns.entry(column.name.clone()).and_modify(|due| *due = column.definition());
        match self.run(&statement(column)).await {
            Err(error) if !error.is_transient() && !column.default.is_empty() => {
                self.run(&statement(&column.without_default())).await
            }
            done => done,
        }
    }

    /// The source's column, if the rows that are older than it have a value in it, and that value.
    fn backfilled(&self, column: &Wanted) -> Option<(&Column, &str)> {
        let source = self.table.columns.iter().find(|source| source.name == column.name)?;
        Some((source, source.backfill.as_deref()?))
    }

    fn define_later(&mut self, column: Wanted) {
        self.record.due_columns.insert(column.name.clone(), column.definition());
    }

    /// Assignments that keep an update from setting columns to the present time.
    fn keep_times(&self) -> String {
        let timed = self.existing.columns.iter().filter(|field| field.on_update.is_some());
        timed.map(|field| format!("{0} = {0}, ", ident(&field.name))).collect()
    }

    pub(super) async fn run(&mut self, statement: &str) -> Result<()> {
        self.session.make_way(self.name).await?;
        self.tables.run(statement).await?;
        let gone = || Error::transient("the table was dropped while it was altered");
        self.existing = self.tables.describe(self.name).await?.ok_or_else(gone)?;
        Ok(())
    }

    async fn damage(&mut self) -> Result<()> {
        let mut deeds = self.tables.deeds(self.name);
        deeds.damage += 1;
        self.tables.note(self.name, deeds).await
    }

    fn has(&self, column: &str) -> Result<Option<Field>> {
        Ok(find(&self.existing, self.table, column)?.cloned())
    }

    fn is_made(&self) -> bool {
        self.tables.deeds.get(self.name).is_some_and(|deeds| deeds.made)
    }
}
