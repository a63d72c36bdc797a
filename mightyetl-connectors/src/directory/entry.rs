//! One entry or one change to it, as LDIF and LDAP have them.

use std::ops::Range;

use mightyetl_core::value::{Dn, Verb};
use mightyetl_core::{Error, Result};

/// What is to become of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Action {
    /// It was there, with these attributes.
    #[default]
    Read,
    /// It is new, with these attributes.
    Add,
    /// It is renamed if it has a [former name](Entry::former_dn), and then its attributes change, all or none.
    Modify,
    Delete,
}

/// It is meant to be filled again and again, and then allocates nothing.
#[derive(Clone, Default)]
pub(crate) struct Entry {
    pub(crate) action: Action,
    pub(crate) dn: String,
    /// The name that a modified entry had, if that was another.
    pub(crate) former_dn: Option<String>,
    /// Whether a renamed entry keeps the values of its former name.
    pub(crate) keeps_old_rdn: bool,
    /// Whether a modified entry's attributes are all that it has, so that it can be added if it is missing.
    pub(crate) is_whole: bool,
    names: String,
    bytes: Vec<u8>,
    parts: Vec<Part>,
    values: Vec<Range<usize>>,
}

#[derive(Clone)]
struct Part {
    verb: Verb,
    name: Range<usize>,
    values: Range<usize>,
}

/// An attribute of an [`Entry`], or one change to it.
#[derive(Clone, Copy)]
pub(crate) struct Attribute<'a> {
    /// [`Verb::Replace`], unless single values change.
    pub(crate) verb: Verb,
    pub(crate) name: &'a str,
    bytes: &'a [u8],
    values: &'a [Range<usize>],
}

impl<'a> Attribute<'a> {
    pub(crate) fn values(self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        self.values.iter().map(move |value| &self.bytes[value.clone()])
    }
}

impl Entry {
    /// Becomes an entry without attributes.
    pub(crate) fn start(&mut self, action: Action, dn: &str) {
        (self.action, self.former_dn, self.keeps_old_rdn, self.is_whole) = (action, None, false, false);
        dn.clone_into(&mut self.dn);
        self.names.clear();
        self.bytes.clear();
        self.parts.clear();
        self.values.clear();
    }

    /// Adds an attribute without values. A name may come more than once.
    pub(crate) fn push_attribute(&mut self, verb: Verb, name: &str) {
        let (start, first) = (self.names.len(), self.values.len());
        self.names.push_str(name);
        self.parts.push(Part { verb, name: start..self.names.len(), values: first..first });
    }

    /// Adds a value to the latest attribute.
    pub(crate) fn push_value(&mut self, value: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(value);
        self.values.push(start..self.bytes.len());
        self.parts.last_mut().expect("a value follows its attribute").values.end += 1;
    }

    /// In order. One that is replaced by no values is absent: a new entry leaves it out, and an existing one loses it.
    pub(crate) fn attributes(&self) -> impl DoubleEndedIterator<Item = Attribute<'_>> + ExactSizeIterator + Clone {
        self.parts.iter().map(|part| Attribute {
            verb: part.verb,
            name: &self.names[part.name.clone()],
            bytes: &self.bytes,
            values: &self.values[part.values.clone()],
        })
    }

    pub(super) fn attribute(&self, index: usize) -> Attribute<'_> {
        let Part { verb, name, values } = self.parts[index].clone();
        Attribute { verb, name: &self.names[name], bytes: &self.bytes, values: &self.values[values] }
    }

    /// Reads its name, or a former one, into `dn`. An error is the record's.
    pub(crate) fn read_dn(text: &str, dn: &mut Dn) -> Result<()> {
        dn.read(text).map_err(|invalid| {
            Error::from(invalid)
                .in_column(super::DN)
                .with_remedy(r"write it as cn=Ng\, A,dc=example, or build it with a `dn` step, which escapes values")
        })
    }
}
