//! What a server answers.

use mightyetl_core::{Error, ErrorKind, Result};

use super::ber::{BOOLEAN, ENUMERATED, INTEGER, Reader, SEQUENCE, SET, STRING};
use super::request::PAGING;

/// The result codes that are acted on.
pub(in crate::ldap) mod code {
    pub const SUCCESS: u32 = 0;
    pub const SIZE_LIMIT: u32 = 4;
    pub const COMPARES_UNEQUAL: u32 = 5;
    pub const COMPARES_EQUAL: u32 = 6;
    pub const NO_SUCH_VALUE: u32 = 16;
    pub const VALUE_EXISTS: u32 = 20;
    pub const NO_SUCH_ENTRY: u32 = 32;
    pub const HAS_CHILDREN: u32 = 66;
    pub const EXISTS: u32 = 68;
}

const MOST_MESSAGE_CHARACTERS: usize = 300;

/// Everything that the server sent in answer to one request.
#[derive(Default)]
pub(in crate::ldap) struct Reply {
    pub(in crate::ldap) code: u32,
    message: String,
    /// What asks for the next page, if there is one.
    pub(in crate::ldap) cookie: Vec<u8>,
    /// Whether a search has left a part of its scope to another server.
    pub(in crate::ldap) refers: bool,
    entries: Vec<u8>,
}

/// An entry that a search found.
pub(in crate::ldap) struct Found<'a> {
    pub(in crate::ldap) dn: &'a str,
    /// Each value with its attribute's name.
    pub(in crate::ldap) values: Vec<(&'a str, &'a [u8])>,
}

impl<'a> Found<'a> {
    pub(in crate::ldap) fn get(&self, attribute: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values.iter().filter(move |(name, _)| name.eq_ignore_ascii_case(attribute)).map(|&(_, value)| value)
    }

    pub(in crate::ldap) fn texts(&self, attribute: &str) -> impl Iterator<Item = &'a str> {
        self.get(attribute).filter_map(|value| str::from_utf8(value).ok())
    }
}

impl Reply {
    /// Takes in a message after its id, and says whether it was the last.
    pub(super) fn absorb(&mut self, mut message: Reader<'_>) -> Result<bool> {
        let whole = message.0;
        let (tag, content) = message.any()?;
        match tag {
            0x64 => self.entries.extend_from_slice(&whole[..whole.len() - message.0.len()]),
            0x73 => self.refers = true,
            0x79 => {}
            _ => return self.finish(Reader(content), message).map(|()| true),
        }
        Ok(false)
    }

    fn finish(&mut self, mut result: Reader<'_>, mut rest: Reader<'_>) -> Result<()> {
        self.code = result.number(ENUMERATED)?;
        result.bytes(STRING)?;
        self.message = String::from_utf8_lossy(result.bytes(STRING)?).into_owned();
        let mut controls = Reader(rest.optional(0xa0)?.unwrap_or_default());
        while let Some(mut control) = controls.optional(SEQUENCE)?.map(Reader) {
            if control.text()? == PAGING {
                control.optional(BOOLEAN)?;
                let mut value = control.nested(STRING)?.nested(SEQUENCE)?;
                value.bytes(INTEGER)?;
                self.cookie = value.bytes(STRING)?.into();
            }
        }
        Ok(())
    }

    pub(super) fn size(&self) -> usize {
        self.entries.len()
    }

    pub(in crate::ldap) fn entries(&self) -> Result<Vec<Found<'_>>> {
        let (mut entries, mut found) = (Reader(&self.entries), Vec::new());
        while let Some(mut entry) = entries.optional(0x64)?.map(Reader) {
            let (dn, mut attributes, mut values) = (entry.text()?, entry.nested(SEQUENCE)?, Vec::new());
            while !attributes.0.is_empty() {
                let mut attribute = attributes.nested(SEQUENCE)?;
                let (name, mut set) = (attribute.text()?, attribute.nested(SET)?);
                while !set.0.is_empty() {
                    values.push((name, set.bytes(STRING)?));
                }
            }
            found.push(Found { dn, values });
        }
        Ok(found)
    }

    /// Itself if it is a success. The refusal of anything but a write is no one record's fault.
    pub(in crate::ldap) fn success(self, doing: &str) -> Result<Self> {
        match self.code {
            code::SUCCESS => Ok(self),
            _ => Err(self.error(ErrorKind::Fatal).context(doing)),
        }
    }

    /// Why a write failed.
    pub(in crate::ldap) fn refusal(&self) -> Error {
        self.error(ErrorKind::Record)
    }

    fn error(&self, usual: ErrorKind) -> Error {
        const ENCRYPT: &str = "use an ldaps:// `url`, or set `start_tls` to true";
        const LIMIT: &str = "raise the server's limits for `bind_dn`, or read a part at a time";
        let (kind, name, remedy) = match self.code {
            1 => (ErrorKind::Fatal, "operations error", ""),
            2 => (ErrorKind::Fatal, "protocol error", ""),
            3 => (usual, "time limit exceeded", LIMIT),
            code::SIZE_LIMIT => (usual, "size limit exceeded", LIMIT),
            8 => (ErrorKind::Fatal, "stronger authentication required", "set `bind_dn` and `password`, and use TLS"),
            10 => (usual, "referral", "set `url` to the server that holds this part of the directory"),
            11 => (usual, "administrative limit exceeded", LIMIT),
            12 => (ErrorKind::Fatal, "a control is not supported", ""),
            13 => (ErrorKind::Fatal, "confidentiality required", ENCRYPT),
            code::NO_SUCH_VALUE => (usual, "no such attribute", ""),
            17 => (usual, "undefined attribute type", "rename or drop the column, or add it to the server's schema"),
            18 => (usual, "inappropriate matching", ""),
            19 => (usual, "constraint violation", ""),
            code::VALUE_EXISTS => (usual, "attribute or value exists", ""),
            21 => (usual, "invalid attribute syntax", ""),
            code::NO_SUCH_ENTRY => (usual, "no such entry", ""),
            34 => (usual, "invalid DN syntax", ""),
            48 | 49 => (ErrorKind::Fatal, "invalid credentials", "check `bind_dn` and `password`"),
            50 => (usual, "insufficient access", "give `bind_dn` the right to do this"),
            51 => (ErrorKind::Transient, "busy", ""),
            52 => (ErrorKind::Transient, "unavailable", ""),
            53 => (usual, "unwilling to perform", ""),
            64 | 67 => (usual, "naming violation", "an attribute that names the entry changes only together with `dn`"),
            65 | 69 => (usual, "object class violation", ""),
            code::HAS_CHILDREN => (usual, "the entry has children", ""),
            code::EXISTS => (usual, "the entry already exists", ""),
            71 => (usual, "affects several servers", ""),
            _ => (ErrorKind::Fatal, "failure", "see the server's log"),
        };
        // Some servers quote the entry's values, as a filter or a DN.
        let said = self.message.split_once('=').map_or(&*self.message, |(before, _)| before.trim_end_matches('('));
        let said: String = said.chars().filter(|it| !it.is_control()).take(MOST_MESSAGE_CHARACTERS).collect();
        let colon = if said.is_empty() { "" } else { ": " };
        let error = Error::new(kind, format!("the server answered {name} ({}){colon}{said}", self.code));
        if remedy.is_empty() { error } else { error.with_remedy(remedy) }
    }
}
