//! Turns one record of LDIF into an [`Entry`].

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use mightyetl_core::value::{Dn, Verb};
use mightyetl_core::{Error, Result};

use super::url;
use crate::directory::{Action, Entry};
use crate::file::options::Options;
use crate::file::read::text::first_line;

pub(super) struct Parser {
    url_folder: Option<PathBuf>,
    max_record_bytes: usize,
    unfolded: String,
    decoded: Vec<u8>,
}

/// The lines of a record, unfolded and without comments.
struct Lines<'a> {
    parser: &'a mut Parser,
    rest: &'a str,
    /// The latest line's place in the record, from 0, and the next one's.
    latest: u64,
    next: u64,
    /// How many bytes the files that it names may still have.
    room: usize,
}

/// The name of the line that ends a change to an attribute.
const END: &str = "-";

impl Parser {
    pub(super) fn new(options: &Options) -> Self {
        let (url_folder, max_record_bytes) = (options.url_folder.clone(), options.max_record_bytes);
        Self { url_folder, max_record_bytes, unfolded: String::new(), decoded: Vec::new() }
    }

    /// An error is the record's, and comes with the number of lines before the one at fault.
    pub(super) fn parse(&mut self, record: &str, entry: &mut Entry) -> Result<(), (u64, Error)> {
        let room = self.max_record_bytes.saturating_sub(record.len());
        let mut lines = Lines { parser: self, rest: record, latest: 0, next: 0, room };
        lines.record(entry).map_err(|error| (lines.latest, error))
    }
}

impl<'a> Lines<'a> {
    fn record(&mut self, entry: &mut Entry) -> Result<()> {
        match self.line()? {
            Some((name, dn)) if name.eq_ignore_ascii_case("dn") => entry.start(Action::Read, text(dn)?),
            _ => {
                return Err(bad(
                    "the record does not start with `dn:`",
                    "add that line, or remove an empty line above",
                ));
            }
        }
        let mut has_control = false;
        let kind = loop {
            match self.line()? {
                Some((name, kind)) if name.eq_ignore_ascii_case("changetype") => break kind.trim_ascii(),
                Some((name, control)) if name.eq_ignore_ascii_case("control") => {
                    // One that is not critical may be passed over, as a server that lacks it does.
                    let mut words = control.split(|byte| matches!(byte, b' ' | b':')).filter(|word| !word.is_empty());
                    if words.nth(1).is_some_and(|word| word.eq_ignore_ascii_case(b"true")) {
                        return Err(bad("the change has a critical control", "apply it with ldapmodify, or remove it"));
                    }
                    has_control = true;
                }
                line if has_control || line.is_some_and(|(name, _)| verb(name).is_some()) => {
                    return Err(bad("a change has no `changetype:`", "add that line, such as `changetype: modify`"));
                }
                None => return Ok(()),
                Some((name, value)) => {
                    push(name, value, entry)?;
                    return self.attributes(entry);
                }
            }
        };
        let is = |word: &str| kind.eq_ignore_ascii_case(word.as_bytes());
        if is("add") {
            entry.action = Action::Add;
            self.attributes(entry)
        } else if is("modify") {
            entry.action = Action::Modify;
            self.changes(entry)
        } else if is("modrdn") || is("moddn") {
            entry.action = Action::Modify;
            self.rename(entry)
        } else if is("delete") {
            entry.action = Action::Delete;
            match self.line()? {
                None => Ok(()),
                Some(_) => Err(bad("a delete has further lines", "to delete only values, use `changetype: modify`")),
            }
        } else {
            Err(bad("the `changetype` is unknown", "use add, delete, modify or modrdn"))
        }
    }

    fn attributes(&mut self, entry: &mut Entry) -> Result<()> {
        while let Some((name, value)) = self.line()? {
            push(name, value, entry)?;
        }
        Ok(())
    }

    fn changes(&mut self, entry: &mut Entry) -> Result<()> {
        while let Some((name, attribute)) = self.line()? {
            let remedy = "start it with `add:`, `delete:`, `replace:` or `increment:`";
            let verb = verb(name).ok_or_else(|| bad("a change to an attribute does not say what it does", remedy))?;
            entry.push_attribute(verb, text(attribute)?.trim_ascii());
            let mut count = 0;
            while let Some((name, value)) = self.line()?.filter(|(name, _)| *name != END) {
                if entry.attributes().next_back().is_some_and(|changed| !changed.name.eq_ignore_ascii_case(name)) {
                    return Err(bad("a value is not of the attribute that changes", "end each change with a line `-`"));
                }
                entry.push_value(value);
                count += 1;
            }
            if verb == Verb::Add && count == 0 || verb == Verb::Increment && count != 1 {
                return Err(bad("`add:` needs values, and `increment:` exactly one", "list them below that line"));
            }
        }
        Ok(())
    }

    fn rename(&mut self, entry: &mut Entry) -> Result<()> {
        let malformed = || {
            let remedy = "give it `newrdn:` with one part, `deleteoldrdn:` with 0 or 1, and perhaps `newsuperior:`";
            bad("the rename is malformed", remedy)
        };
        let (mut rdn, mut deletes, mut parent) = (None, None, None);
        while let Some((name, value)) = self.line()? {
            let field = match &*name.to_ascii_lowercase() {
                "newrdn" => &mut rdn,
                "deleteoldrdn" => &mut deletes,
                "newsuperior" => &mut parent,
                _ => return Err(malformed()),
            };
            if field.replace(text(value)?.to_owned()).is_some() {
                return Err(malformed());
            }
        }
        let keeps_old_rdn = match deletes.as_deref().map(str::trim_ascii) {
            Some("0") => true,
            Some("1") => false,
            _ => return Err(malformed()),
        };
        let rdn = rdn.and_then(|rdn| Dn::parse(&rdn).ok()).filter(|rdn| rdn.depth() == 1).ok_or_else(malformed)?;
        let mut former = Dn::default();
        Entry::read_dn(&entry.dn, &mut former)?;
        let parent = parent.or_else(|| former.parent().map(|parent| parent.as_str().into())).unwrap_or_default();
        let dn = if parent.is_empty() { rdn.rdn().into() } else { format!("{},{parent}", rdn.rdn()) };
        if dn != entry.dn {
            (entry.former_dn, entry.keeps_old_rdn) = (Some(std::mem::replace(&mut entry.dn, dn)), keeps_old_rdn);
        }
        Ok(())
    }

    /// The next line's name, and its value decoded.
    fn line(&mut self) -> Result<Option<(&str, &[u8])>> {
        let line = loop {
            if self.rest.is_empty() {
                return Ok(None);
            }
            self.latest = self.next;
            let first = self.take();
            let is_folded = self.rest.starts_with(' ');
            if is_folded {
                first.clone_into(&mut self.parser.unfolded);
                while self.rest.starts_with(' ') {
                    let more = self.take();
                    self.parser.unfolded.push_str(&more[1..]);
                }
            }
            if !first.starts_with('#') {
                break if is_folded { &self.parser.unfolded } else { first };
            }
        };
        let Some(colon) = line.bytes().position(|byte| byte == b':') else {
            return match line.trim_ascii_end() {
                END => Ok(Some((END, b""))),
                _ => Err(bad("a line has no colon", "write it as `name: value`, or start it with a space to go on")),
            };
        };
        let (name, decoded) = (line[..colon].trim_ascii_end(), &mut self.parser.decoded);
        decoded.clear();
        match &line.as_bytes()[colon + 1..] {
            [b':', encoded @ ..] => BASE64
                .decode_vec(encoded.trim_ascii(), decoded)
                .map_err(|_| bad("a value after `::` is not base64", "encode it, or write it after one colon"))?,
            [b'<', url @ ..] => {
                url::read(url.trim_ascii(), self.parser.url_folder.as_deref(), self.room, decoded)?;
                self.room -= decoded.len();
            }
            plain => return Ok(Some((name, &plain[plain.iter().take_while(|&&byte| byte == b' ').count()..]))),
        }
        Ok(Some((name, decoded)))
    }

    /// One line as the file has it.
    #[inline]
    fn take(&mut self) -> &'a str {
        let (length, bytes) = first_line(self.rest.as_bytes(), true).expect("the record is complete");
        let line = &self.rest[..length];
        (self.rest, self.next) = (&self.rest[bytes..], self.next + 1);
        line
    }
}

/// Adds a value of a whole entry.
#[inline]
fn push(name: &str, value: &[u8], entry: &mut Entry) -> Result<()> {
    if entry.attributes().next_back().is_none_or(|latest| latest.name != name) {
        if name.eq_ignore_ascii_case("dn") {
            return Err(bad("the record has a second `dn:`", "put an empty line before it"));
        }
        if name == END || name.eq_ignore_ascii_case("changetype") {
            return Err(bad("an entry has lines of a change", "put `changetype:` right below `dn:`, and only there"));
        }
        entry.push_attribute(Verb::Replace, name);
    }
    entry.push_value(value);
    Ok(())
}

fn verb(name: &str) -> Option<Verb> {
    [Verb::Add, Verb::Delete, Verb::Replace, Verb::Increment]
        .into_iter()
        .find(|it| it.as_str().eq_ignore_ascii_case(name))
}

fn text(value: &[u8]) -> Result<&str> {
    str::from_utf8(value).map_err(|_| bad("a name is not UTF-8", "encode it as UTF-8 before base64"))
}

#[cold]
pub(super) fn bad(cause: &str, remedy: &str) -> Error {
    Error::record(cause).with_remedy(remedy)
}
