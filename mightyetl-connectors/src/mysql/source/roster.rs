//! Decides which tables are copied, streamed or left, and under which definition.
//!
//! The catalog may be far ahead of the log. It is what a statement left only if no later one names the table, and to
//! know that, the log is read ahead to where it ended while the catalog was held still.

use std::collections::BTreeMap;

use mightyetl_core::copy::{Mode, OnDrift, Stage, announced, encode, notify_dropped};
use mightyetl_core::{Error, Feed, Result, TableName};

use super::footprint::{Entry, Footprint, Ledger, same_name};
use super::place::{LOG, Place};
use super::preflight;
use super::requests::Requests;
use super::session::Session;
use super::stream::{Ahead, Halt, Later};
use crate::mysql::binlog::{Edit, Statement};
use crate::mysql::catalog::{Definition, Field, Initial};

/// What statements have done under one name.
enum Fate {
    Dropped,
    /// A new table, which has rows that the stream does not deliver if it is `filled`.
    Made {
        filled: bool,
        replaces: bool,
    },
    /// Another table has taken the name.
    Swapped,
    Altered {
        edits: Vec<Edit>,
        moves_rows: Option<&'static str>,
    },
    /// It may have changes that cannot be read.
    Doubtful(&'static str),
}

pub(super) struct Roster<'a> {
    pub(super) session: &'a Session,
    pub(super) ledger: Ledger,
    pub(super) requests: Requests,
    pub(super) ahead: Ahead,
    pub(super) out: &'a Feed,
}

impl Roster<'_> {
    /// Whether the pipeline reads a table, or is about to.
    pub(super) fn has(&self, name: &TableName) -> bool {
        self.ledger.tables.get(name).is_some_and(|entry| entry.stage != Stage::Left)
    }

    pub(super) fn leave_unlisted(&mut self) {
        let unlisted = self.ledger.tables.iter_mut().filter(|(name, _)| !self.session.selects(name));
        unlisted.for_each(|(_, entry)| entry.stage = Stage::Left);
    }

    pub(super) fn heed(&mut self, requests: Requests) {
        for (name, entry) in self.ledger.tables.iter_mut().filter(|(_, entry)| entry.stage != Stage::Left) {
            if let Some(&request) = requests.get(&name.to_string()).filter(|&&request| request > entry.requests) {
                (entry.stage, entry.requests) = (Stage::Pending { wipe: true }, request);
            }
        }
        self.requests = requests;
    }

    /// Has a table copied. It is emptied first if the targets may have rows of it.
    pub(super) fn copy(&mut self, name: &TableName, wipe: bool) {
        let wipe = wipe || announced(&self.out.durable().borrow(), name).is_some();
        self.entry(name).stage = Stage::Pending { wipe };
    }

    /// Streams a table from `place` on, where it has this definition.
    pub(super) fn stream(&mut self, definition: &Definition, place: &Place) -> Result<()> {
        let session = self.session;
        let footprint = self.entry(&definition.name).footprint.renewed(session, definition);
        self.define(&definition.name, footprint, place)
    }

    fn define(&mut self, name: &TableName, footprint: Footprint, place: &Place) -> Result<()> {
        let problems = footprint.definition.iter().flat_map(|definition| preflight::table(self.session, definition));
        problems.into_iter().next().map_or(Ok(()), Err)?;
        footprint.codec(self.session)?;
        let entry = self.entry(name);
        // Every target has what came before, so a replay for one of them leaves out even the statement.
        (entry.stage, entry.from, entry.from_detail) = (Stage::Live, place.number(), Some(encode(place)));
        (entry.key, entry.footprint) = (footprint.key(), footprint);
        Ok(())
    }

    fn entry(&mut self, name: &TableName) -> &mut Entry {
        let request = self.requests.get(&name.to_string()).copied().unwrap_or(0);
        let new = || Entry::new(name.clone(), Stage::Left, Footprint::new(self.session, name), Vec::new(), request);
        let entry = self.ledger.tables.entry(name.clone()).or_insert_with(new);
        if entry.stage == Stage::Left {
            entry.requests = request;
        }
        entry
    }

    /// Takes in what halted the stream, and makes the place after it durable.
    pub(super) async fn apply(&mut self, halt: Halt) -> Result<()> {
        for statement in halt.statements {
            let mut fates = self.fates(statement);
            fates.retain(|name, _| self.session.selects(name) && self.is_subject(name, halt.number));
            for (name, fate) in fates {
                self.befall(&name, fate, halt.number, &halt.after).await?;
            }
        }
        self.ledger.save(self.out, Some((LOG, halt.after.position()))).await
    }

    /// Whether a statement is news. It is not if the table's copy or definition is of a later moment.
    fn is_subject(&self, name: &TableName, number: u64) -> bool {
        self.ledger.tables.get(name).is_none_or(|entry| match entry.stage {
            Stage::Pending { .. } => false,
            Stage::Left => true,
            _ => entry.from <= number,
        })
    }

    fn fates(&self, statement: Statement) -> BTreeMap<TableName, Fate> {
        let known = || self.ledger.tables.keys().cloned();
        match statement {
            Statement::Create { table, replaces, selects } => {
                [(table, Fate::Made { filled: selects, replaces })].into()
            }
            Statement::Alter { table, renamed: Some(new), .. } if new != table => {
                [(table, Fate::Dropped), (new, Fate::Swapped)].into()
            }
            Statement::Alter { table, edits, moves_rows, other, .. } => {
                let other = other.map(|other| (other, Fate::Swapped));
                other.into_iter().chain([(table, Fate::Altered { edits, moves_rows })]).collect()
            }
            // The last word on each name counts, so that a swap is not a drop.
            Statement::Rename(pairs) => {
                let mut fates = BTreeMap::new();
                pairs.into_iter().for_each(|(old, new)| fates.extend([(old, Fate::Dropped), (new, Fate::Swapped)]));
                fates
            }
            Statement::Drop(names) => names.into_iter().map(|name| (name, Fate::Dropped)).collect(),
            Statement::DropDatabase(database) => {
                known().filter(|name| name.schema == database).map(|name| (name, Fate::Dropped)).collect()
            }
            Statement::XaCommit(_) => {
                let cause = "an XA transaction was committed that was prepared before the part of the log that is read";
                known().map(|name| (name, Fate::Doubtful(cause))).collect()
            }
            _ => BTreeMap::new(),
        }
    }

    async fn befall(&mut self, name: &TableName, fate: Fate, number: u64, after: &Place) -> Result<()> {
        let is_live = self.ledger.tables.get(name).is_some_and(|entry| entry.stage == Stage::Live);
        match fate {
            Fate::Dropped if self.has(name) => self.drop_table(name, number, true).await?,
            Fate::Made { replaces: false, .. } if self.has(name) => {}
            _ if self.has(name) && !is_live => self.copy(name, true),
            Fate::Made { filled, .. } => {
                if is_live {
                    self.drop_table(name, number, false).await?;
                }
                match self.look_up(name, after).await? {
                    (Some(definition), true) if !filled => self.stream(&definition, after)?,
                    _ => self.copy(name, false),
                }
            }
            Fate::Swapped if !is_live => self.copy(name, false),
            Fate::Swapped if self.goes_on(name, "another table has taken its name or its rows")? => {
                self.alter(name, None, after).await?;
            }
            Fate::Altered { edits, moves_rows } if is_live => {
                let entry = self.entry(name);
                let overlaps = number < entry.overlap_until && !edits.is_empty();
                entry.footprint.edits.push(edits);
                let cause = moves_rows.map(|how| format!("ALTER TABLE ... {how} changed its rows"));
                self.alter(
                    name,
                    cause.or(overlaps.then(|| "it was altered between two parts of its copy".into())),
                    after,
                )
                .await?;
            }
            Fate::Doubtful(cause) if is_live => _ = self.goes_on(name, cause)?,
            _ => {}
        }
        Ok(())
    }

    async fn drop_table(&mut self, name: &TableName, number: u64, may_stay_away: bool) -> Result<()> {
        let is_named = self.session.selection.rule_for(name).is_some_and(|rule| rule.is_name());
        if may_stay_away && is_named && self.session.pin(std::slice::from_ref(name)).await?.1.is_empty() {
            return Err(Error::fatal("the table was dropped or renamed")
                .in_table(name)
                .with_remedy("take it out of `tables`, or make it again"));
        }
        tracing::warn!(pipeline = self.session.pipeline, "{name} was dropped or renamed");
        notify_dropped(vec![name.clone()], number, self.out).await?;
        let footprint = Footprint::new(self.session, name);
        let entry = self.entry(name);
        (entry.stage, entry.footprint, entry.overlap_until, entry.ready) = (Stage::Left, footprint, 0, None);
        Ok(())
    }

    /// A table's definition in the catalog, and whether it has had that since `place`.
    async fn look_up(&mut self, name: &TableName, place: &Place) -> Result<(Option<Definition>, bool)> {
        let (pin, mut definitions) = self.session.pin(std::slice::from_ref(name)).await?;
        let end = Place::end(self.session).await?;
        drop(pin);
        self.ahead.scan(self.session, place, end.number()).await?;
        let holds = self.ahead.of(name).iter().all(|later| matches!(later, Later::Rows(_)));
        Ok((definitions.pop(), holds))
    }

    /// Gives a live table the definition that it has from `place` on. `drift` is why its rows have changed, if known.
    async fn alter(&mut self, name: &TableName, drift: Option<String>, place: &Place) -> Result<()> {
        let (current, holds) = self.look_up(name, place).await?;
        let (old, later) = (&self.ledger.tables[name].footprint, self.ahead.of(name));
        let (footprint, found) = match (current, later.first()) {
            (Some(current), _) if holds => old.altered(current),
            (current, Some(Later::Rows(Some(logged)))) => old.altered(as_logged(old, logged, current.as_ref(), &later)),
            // The next statement comes before any row, and the two count as one.
            (_, Some(Later::Altered(_) | Later::Replaced)) => (old.clone(), None),
            _ => return self.cannot_label(name),
        };
        self.define(name, footprint, place)?;
        drift.or(found).map_or(Ok(()), |cause| self.goes_on(name, &cause).map(drop))
    }

    fn cannot_label(&mut self, name: &TableName) -> Result<()> {
        let cause = "it was altered again since, and the log does not name the columns of the rows in between";
        if self.session.config.on_drift() == OnDrift::Copy {
            return self.goes_on(name, cause).map(drop);
        }
        Err(Error::fatal(cause).in_table(name).with_remedy(format!(
            "have it copied with `mightyetl copy FILE '{name}'` and then run; binlog_row_metadata = FULL prevents this"
        )))
    }

    /// Does what `on_drift` says about rows that changed with no trace in the log. Returns whether it streams on.
    fn goes_on(&mut self, name: &TableName, cause: &str) -> Result<bool> {
        let cause = format!("the log does not show all that happened to {name}: {cause}");
        match self.session.config.on_drift() {
            OnDrift::Stop => {
                return Err(Error::fatal(cause).with_remedy(format!(
                    "have it copied with `mightyetl copy FILE '{name}'` and then run, or set `on_drift` otherwise"
                )));
            }
            OnDrift::Ignore => tracing::warn!(pipeline = self.session.pipeline, "{cause}"),
            OnDrift::Copy => {
                tracing::warn!(pipeline = self.session.pipeline, "{cause}; copying it again");
                self.copy(name, true);
            }
        }
        Ok(self.session.config.on_drift() == OnDrift::Ignore)
    }

    /// Has new tables copied, and takes them from the list, unless the mode only streams them.
    pub(super) fn enlist(&mut self, names: &mut Vec<TableName>, wipe: bool) {
        if self.session.config.mode != Mode::Follow {
            names.drain(..).for_each(|name| self.copy(&name, wipe));
        }
    }
}

/// Completes a definition that the log gives. A column that no statement touches in between is taken from the
/// definition before, or else from the catalog.
fn as_logged(old: &Footprint, logged: &Definition, current: Option<&Definition>, later: &[&Later]) -> Definition {
    let field = |column: &Field| {
        let names_it = |edit: &Edit| edit.from.iter().chain(&edit.to).any(|name| same_name(name, &column.name));
        let untouched = later.iter().all(|later| match later {
            Later::Altered(edits) => !edits.iter().any(names_it),
            Later::Replaced => false,
            Later::Rows(_) => true,
        });
        let kept = old.trace(&column.name).filter(|trace| trace.changes == 0).and_then(|trace| trace.origin);
        let now = current.filter(|_| untouched).and_then(|now| now.columns.iter().find(|now| now.name == column.name));
        let fits = |field: &&Field| field.charset == column.charset || field.kind != column.kind;
        // What an added column holds in older rows is not known, which a default that is no literal says.
        let is_added = old.trace(&column.name).is_none_or(|trace| trace.origin.is_none());
        let unknown = || Field { default: is_added.then(|| Initial::Expression("NULL".into())), ..column.clone() };
        kept.map(|index| &old.fields()[index]).into_iter().chain(now).find(fits).cloned().unwrap_or_else(unknown)
    };
    let before = old.definition.clone().expect("a live table has a definition");
    let mut definition =
        Definition { columns: logged.columns.iter().map(field).collect(), key: logged.key.clone(), ..before };
    if !logged.key.iter().map(|&index| &logged.columns[index].name).eq(&old.key()) {
        let name = definition.key_name.take();
        definition.indexes.retain(|index| Some(&index.name) != name.as_ref());
    }
    // The rest follows with the next definition that the catalog gives.
    let has = |name: &String| logged.column(name).is_some();
    definition.indexes.retain(|index| index.parts.iter().all(|part| part.column.as_ref().is_some_and(has)));
    definition.foreign_keys.retain(|key| key.columns.iter().all(has));
    definition.checks.retain(|_| old.fields().iter().all(|field| has(&field.name)));
    definition
}
