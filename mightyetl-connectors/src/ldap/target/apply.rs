//! The requests that make one change, in a way that is harmless to repeat.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use mightyetl_core::value::{self, Dn, Verb};
use mightyetl_core::{Error, ErrorKind, ExistingRows, Result};

use super::waiting::Lack;
use crate::directory::{Action, Attribute, Entry};
use crate::ldap::client::{Connection, Found, Reply, Request, code};

/// How a change has ended, for now.
pub(super) enum Outcome {
    Done,
    Waits(Lack),
    /// Its name belongs to an entry with other values, in this attribute for one.
    Taken(String),
    Refused(Error),
}

/// What a change may do beyond what it says.
#[derive(Clone, Copy)]
pub(super) struct Leave {
    /// What becomes of an entry that has the name of a new one.
    pub(super) existing: ExistingRows,
    /// Whether it may overwrite an entry that an earlier attempt of the pipeline made.
    pub(super) may_be_replay: bool,
    /// Whether it is open which entries the directory has.
    pub(super) overlaps_copy: bool,
}

struct Edit<'a> {
    verb: Verb,
    name: &'a str,
    values: Vec<&'a [u8]>,
}

pub(super) struct Applier {
    pub(super) connection: Connection,
    /// The attributes that only the server may set, in lower case.
    pub(super) read_only: HashSet<String>,
    pub(super) account: Option<Dn>,
    /// From when and until when earlier attempts wrote, in seconds since 1970.
    pub(super) earlier: Range<AtomicU64>,
}

impl Applier {
    pub(super) fn is_read_only(&self, attribute: &str) -> bool {
        let mut lower = [0; 64];
        let Some(lower) = lower.get_mut(..attribute.len()) else { return false };
        lower.copy_from_slice(attribute.as_bytes());
        lower.make_ascii_lowercase();
        str::from_utf8(lower).is_ok_and(|lower| self.read_only.contains(lower))
    }

    fn attributes<'a>(&self, entry: &'a Entry) -> impl Iterator<Item = Attribute<'a>> + Clone {
        entry.attributes().filter(|attribute| !self.is_read_only(attribute.name))
    }

    pub(super) async fn apply(&self, entry: &Entry, leave: Leave) -> Result<Outcome> {
        match (entry.action, &entry.former_dn) {
            (Action::Read | Action::Add, _) => self.add(entry, leave).await,
            (Action::Modify, None) => self.modify(entry, leave).await,
            (Action::Modify, Some(former)) => self.rename(former, entry, leave).await,
            (Action::Delete, _) => self.delete(&entry.dn).await,
        }
    }

    async fn add(&self, entry: &Entry, leave: Leave) -> Result<Outcome> {
        let present = self.attributes(entry).filter(|attribute| attribute.values().len() > 0);
        let add = Request::add(&entry.dn, |list| present.for_each(|it| list.attribute(it.name, it.values())));
        let added = self.connection.call(add).await?;
        match added.code {
            code::EXISTS => {}
            code::NO_SUCH_ENTRY => return Ok(Outcome::Waits(Lack::Parent)),
            _ => return outcome(&added),
        }
        let read = self.connection.call(Request::read(&entry.dn, &["*", "creatorsName", "createTimestamp"])).await?;
        let found = match read.entries()?.pop() {
            Some(found) => found,
            None if read.refusal().is_transient() => return Err(read.refusal()),
            None => Found { dn: &entry.dn, values: Vec::new() },
        };
        match leave.existing {
            ExistingRows::Replace => self.overwrite(entry, &found, true).await,
            ExistingRows::Upsert => self.overwrite(entry, &found, false).await,
            _ if leave.may_be_replay && self.is_own(&found) => self.overwrite(entry, &found, false).await,
            ExistingRows::Refuse | ExistingRows::Append => self.compare(entry, &found).await,
        }
    }

    /// Whether an earlier attempt made it. One that this attempt made is another row's with the same name.
    fn is_own(&self, found: &Found<'_>) -> bool {
        let [from, until] = [&self.earlier.start, &self.earlier.end].map(|it| digits(it.load(Ordering::Relaxed)));
        let created = found.texts("createTimestamp").next().and_then(|time| time.get(..from.len()));
        created.is_some_and(|created| (&*from..&*until).contains(&created))
            && found.texts("creatorsName").all(|name| Dn::parse(name).ok() == self.account)
    }

    /// An entry that has all of a row's values needs nothing. The server says whether another spelling is the same.
    async fn compare(&self, entry: &Entry, found: &Found<'_>) -> Result<Outcome> {
        for attribute in self.attributes(entry) {
            let stored: HashSet<_> = found.get(attribute.name).collect();
            for value in attribute.values().filter(|value| !stored.contains(value)) {
                if self.has(&entry.dn, attribute.name, value).await? != Some(true) {
                    return Ok(Outcome::Taken(attribute.name.into()));
                }
            }
        }
        Ok(Outcome::Done)
    }

    /// Whether an entry has a value, if the server will say.
    async fn has(&self, dn: &str, attribute: &str, value: &[u8]) -> Result<Option<bool>> {
        let compared = self.connection.call(Request::compare(dn, attribute, value)).await?;
        match compared.code {
            code::COMPARES_EQUAL => Ok(Some(true)),
            code::COMPARES_UNEQUAL | code::NO_SUCH_VALUE => Ok(Some(false)),
            _ if compared.refusal().is_transient() => Err(compared.refusal()),
            _ => Ok(None),
        }
    }

    /// Replaces the attributes that differ. The entry keeps the values of its name, as an add would have given it.
    async fn overwrite(&self, entry: &Entry, found: &Found<'_>, clears_others: bool) -> Result<Outcome> {
        let dn = parse(&entry.dn)?;
        let (naming, mut edits) = (dn.naming(), Vec::new());
        let is_other = |name: &str| !entry.attributes().any(|it| it.name.eq_ignore_ascii_case(name));
        let stored = found.values.chunk_by(|a, b| a.0 == b.0).map(|values| values[0].0);
        let others = stored.filter(|name| clears_others && is_other(name) && !self.is_read_only(name));
        let own = self.attributes(entry).map(|attribute| (attribute.name, attribute.values().collect()));
        for (name, mut values) in others.map(|name| (name, Vec::new())).chain(own) {
            for (_, value) in naming.iter().filter(|(attribute, _)| attribute.eq_ignore_ascii_case(name)) {
                let is_same = |it: &&[u8]| String::from_utf8_lossy(it).to_lowercase() == value.to_lowercase();
                if !values.iter().any(is_same) {
                    values.push(value.as_bytes());
                }
            }
            if !found.get(name).eq(values.iter().copied()) {
                edits.push(Edit { verb: Verb::Replace, name, values });
            }
        }
        outcome(&self.edit(&entry.dn, &edits).await?)
    }

    async fn edit(&self, dn: &str, edits: &[Edit<'_>]) -> Result<Reply> {
        if edits.is_empty() {
            return Ok(Reply::default());
        }
        let modify = Request::modify(dn, |list| edits.iter().for_each(|it| list.edit(it.verb, it.name, &it.values)));
        self.connection.call(modify).await
    }

    /// Leaves out the adds of values that are there, and the deletes of values that are not.
    async fn outstanding<'a>(&self, dn: &str, edits: Vec<Edit<'a>>) -> Result<Vec<Edit<'a>>> {
        let (mut kept, mut verbs) = (Vec::new(), HashMap::new());
        for Edit { verb, name, values } in edits {
            let (attribute, mut rest) = (name.to_ascii_lowercase(), Vec::new());
            // What the entry has now says nothing once an earlier edit may have undone that.
            let is_known = verbs.get(&attribute).is_none_or(|earlier| *earlier == Some(verb));
            for &value in &values {
                if verb == Verb::Replace || !is_known || self.has(dn, name, value).await? != Some(verb == Verb::Add) {
                    rest.push(value);
                }
            }
            if values.is_empty() || !rest.is_empty() {
                verbs.insert(attribute, is_known.then_some(verb));
                // Unlike a delete of all values, a replace by none does not need the attribute to be there.
                let verb = if verb == Verb::Delete && values.is_empty() { Verb::Replace } else { verb };
                kept.push(Edit { verb, name, values: rest });
            }
        }
        Ok(kept)
    }

    async fn modify(&self, entry: &Entry, leave: Leave) -> Result<Outcome> {
        let dn = parse(&entry.dn)?;
        let naming = if entry.is_whole { dn.naming() } else { Vec::new() };
        // A row need not repeat its name in a column.
        let clears_name = |it: &Attribute<'_>| {
            it.values().len() == 0 && naming.iter().any(|(attribute, _)| attribute.eq_ignore_ascii_case(it.name))
        };
        let edits = self.attributes(entry).filter(|attribute| !clears_name(attribute));
        let edits: Vec<_> =
            edits.map(|it| Edit { verb: it.verb, name: it.name, values: it.values().collect() }).collect();
        let mut modified = self.edit(&entry.dn, &edits).await?;
        if matches!(modified.code, code::NO_SUCH_VALUE | code::VALUE_EXISTS) {
            modified = self.edit(&entry.dn, &self.outstanding(&entry.dn, edits).await?).await?;
        }
        if modified.code == code::NO_SUCH_ENTRY { self.missing(entry, leave).await } else { outcome(&modified) }
    }

    /// An update that has found no entry adds one, if it has all that takes.
    async fn missing(&self, entry: &Entry, leave: Leave) -> Result<Outcome> {
        let is_class = |it: Attribute<'_>| it.name.eq_ignore_ascii_case("objectClass") && it.values().len() > 0;
        match entry.is_whole && entry.attributes().any(is_class) {
            true => self.add(entry, Leave { existing: ExistingRows::Upsert, ..leave }).await,
            false if leave.overlaps_copy => Ok(Outcome::Done),
            false => Ok(Outcome::Waits(Lack::Entry)),
        }
    }

    async fn rename(&self, former: &str, entry: &Entry, leave: Leave) -> Result<Outcome> {
        let (from, to) = (parse(former)?, parse(&entry.dn)?);
        // The former name's value may be all that a required attribute has, until the modify replaces it.
        let is_replaced = |name: &str| {
            !to.naming().iter().any(|(attribute, _)| attribute.eq_ignore_ascii_case(name))
                && entry.attributes().any(|it| it.verb == Verb::Replace && it.name.eq_ignore_ascii_case(name))
        };
        let keeps_old = entry.keeps_old_rdn || from.naming().iter().all(|(name, _)| is_replaced(name));
        let parent = to.parent().filter(|parent| Some(parent) != from.parent().as_ref());
        let rename = Request::rename(former, to.rdn(), !keeps_old, parent.as_ref().map(Dn::as_str));
        let renamed = self.connection.call(rename).await?;
        let step = match renamed.code {
            code::NO_SUCH_ENTRY | code::EXISTS if !self.exists(former).await? => match self.exists(&entry.dn).await? {
                true => Outcome::Done,
                false => return self.missing(entry, leave).await,
            },
            code::NO_SUCH_ENTRY => Outcome::Waits(Lack::Parent),
            code::EXISTS if from == to => Outcome::Done,
            // A copy that was resumed has read the row under both names.
            code::EXISTS if leave.overlaps_copy && entry.is_whole => self.delete(former).await?,
            _ => outcome(&renamed)?,
        };
        if matches!(step, Outcome::Done) { self.modify(entry, leave).await } else { Ok(step) }
    }

    async fn delete(&self, dn: &str) -> Result<Outcome> {
        let deleted = self.connection.call(Request::delete(dn)).await?;
        match deleted.code {
            code::NO_SUCH_ENTRY => Ok(Outcome::Done),
            code::HAS_CHILDREN => Ok(Outcome::Waits(Lack::Deletes)),
            _ => outcome(&deleted),
        }
    }

    async fn exists(&self, dn: &str) -> Result<bool> {
        match self.connection.call(Request::read(dn, &["1.1"])).await? {
            read if read.code == code::NO_SUCH_ENTRY => Ok(false),
            read => read.success("cannot look for a renamed entry").map(|_| true),
        }
    }
}

fn outcome(reply: &Reply) -> Result<Outcome> {
    if reply.code == code::SUCCESS {
        return Ok(Outcome::Done);
    }
    match reply.refusal() {
        error if error.kind() == ErrorKind::Record => Ok(Outcome::Refused(error)),
        error => Err(error),
    }
}

fn parse(dn: &str) -> Result<Dn> {
    Ok(Dn::parse(dn)?)
}

/// A time in seconds since 1970, as the start of a generalized time.
fn digits(time: u64) -> String {
    let ((year, month, day), seconds) = (value::civil((time / 86_400) as i32), time % 86_400);
    format!("{year:04}{month:02}{day:02}{:02}{:02}{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
