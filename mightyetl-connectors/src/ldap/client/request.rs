//! The requests of RFC 4511, and of paging (RFC 2696).

use mightyetl_core::value::Verb;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Filter;
use super::ber::{BOOLEAN, ENUMERATED, INTEGER, SEQUENCE, SET, STRING, Writer};

pub(super) const PAGING: &str = "1.2.840.113556.1.4.319";
const START_TLS: &str = "1.3.6.1.4.1.1466.20037";
const PERMISSIVE_MODIFY: &str = "1.2.840.113556.1.4.1413";

/// How much of a directory a search covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// The base entry alone.
    Base,
    /// The children of the base entry.
    One,
    /// The base entry and everything below it.
    #[default]
    Sub,
}

/// An operation and its controls, encoded.
#[derive(Clone)]
#[must_use]
pub(in crate::ldap) struct Request {
    operation: Vec<u8>,
    controls: Vec<u8>,
}

/// The attributes of an add, or the modifications of a modify, as they are written.
pub(in crate::ldap) struct List<'a>(&'a mut Writer);

impl List<'_> {
    pub(in crate::ldap) fn attribute(&mut self, name: &str, values: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        self.0.nested(SEQUENCE, |out| {
            out.bytes(STRING, name);
            out.nested(SET, |out| values.into_iter().for_each(|value| out.bytes(STRING, value)));
        });
    }

    pub(in crate::ldap) fn edit(&mut self, verb: Verb, name: &str, values: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        let operation = match verb {
            Verb::Add => 0,
            Verb::Delete => 1,
            Verb::Replace => 2,
            Verb::Increment => 3,
        };
        self.0.nested(SEQUENCE, |out| {
            out.number(ENUMERATED, operation);
            List(out).attribute(name, values);
        });
    }
}

impl Request {
    fn new(tag: u8, fill: impl FnOnce(&mut Writer)) -> Self {
        let mut out = Writer(Vec::with_capacity(512));
        out.nested(tag, fill);
        Self { operation: out.0, controls: Vec::new() }
    }

    fn with_list(tag: u8, dn: &str, fill: impl FnOnce(&mut List<'_>)) -> Self {
        Self::new(tag, |out| {
            out.bytes(STRING, dn);
            out.nested(SEQUENCE, |out| fill(&mut List(out)));
        })
    }

    fn control(self, name: &str, is_critical: bool, value: Option<&[u8]>) -> Self {
        let mut out = Writer(self.controls);
        out.nested(SEQUENCE, |out| {
            out.bytes(STRING, name);
            if is_critical {
                out.boolean(BOOLEAN, true);
            }
            value.into_iter().for_each(|value| out.bytes(STRING, value));
        });
        Self { controls: out.0, ..self }
    }

    pub(super) fn start_tls() -> Self {
        Self::new(0x77, |out| out.bytes(0x80, START_TLS))
    }

    pub(super) fn bind(name: &str, password: &str) -> Self {
        Self::new(0x60, |out| {
            out.number(INTEGER, 3);
            out.bytes(STRING, name);
            out.bytes(0x80, password);
        })
    }

    /// Aliases are read as the entries that they are.
    pub(in crate::ldap) fn search(base: &str, scope: Scope, filter: &Filter, attributes: &[impl AsRef<str>]) -> Self {
        Self::new(0x63, |out| {
            out.bytes(STRING, base);
            for (tag, number) in [(ENUMERATED, scope as u32), (ENUMERATED, 0), (INTEGER, 0), (INTEGER, 0)] {
                out.number(tag, number);
            }
            out.boolean(BOOLEAN, false);
            out.0.extend_from_slice(&filter.0);
            out.nested(SEQUENCE, |out| attributes.iter().for_each(|name| out.bytes(STRING, name.as_ref())));
        })
    }

    /// A search for one entry.
    pub(in crate::ldap) fn read(dn: &str, attributes: &[&str]) -> Self {
        Self::search(dn, Scope::Base, &Filter::any(), attributes)
    }

    pub(in crate::ldap) fn add(dn: &str, fill: impl FnOnce(&mut List<'_>)) -> Self {
        Self::with_list(0x68, dn, fill)
    }

    /// It asks the server to overlook the add of a value that is there.
    pub(in crate::ldap) fn modify(dn: &str, fill: impl FnOnce(&mut List<'_>)) -> Self {
        Self::with_list(0x66, dn, fill).control(PERMISSIVE_MODIFY, false, None)
    }

    pub(in crate::ldap) fn delete(dn: &str) -> Self {
        Self::new(0x4a, |out| out.0.extend_from_slice(dn.as_bytes()))
    }

    pub(in crate::ldap) fn rename(dn: &str, rdn: &str, deletes_old: bool, parent: Option<&str>) -> Self {
        Self::new(0x6c, |out| {
            out.bytes(STRING, dn);
            out.bytes(STRING, rdn);
            out.boolean(BOOLEAN, deletes_old);
            parent.into_iter().for_each(|parent| out.bytes(0x80, parent));
        })
    }

    pub(in crate::ldap) fn compare(dn: &str, attribute: &str, value: &[u8]) -> Self {
        Self::new(0x6e, |out| {
            out.bytes(STRING, dn);
            out.nested(SEQUENCE, |out| {
                out.bytes(STRING, attribute);
                out.bytes(STRING, value);
            });
        })
    }

    /// A server that cannot page refuses the search.
    pub(in crate::ldap) fn paged(self, size: u32, cookie: &[u8]) -> Self {
        let mut value = Writer::default();
        value.nested(SEQUENCE, |out| {
            out.number(INTEGER, size.min(i32::MAX as u32));
            out.bytes(STRING, cookie);
        });
        self.control(PAGING, true, Some(&value.0))
    }

    pub(super) fn write(&self, id: u32, out: &mut Writer) {
        out.nested(SEQUENCE, |out| {
            out.number(INTEGER, id);
            out.0.extend_from_slice(&self.operation);
            if !self.controls.is_empty() {
                out.bytes(0xa0, &self.controls);
            }
        });
    }
}
