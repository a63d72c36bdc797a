//! A source row in one allocation. Its text is part of the saved format.
//!
//! A cell is `LENGTH:TEXT`, or `-` for NULL. A row is its cells, those of the key first, after the length of the part
//! that identifies it: `3:1:75:hello-` is the row (7, 'hello', NULL) with the key 7. A row without a key is identified
//! by all its cells, and by `#N` after them if N equal rows came before it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// It compares and hashes as its identity does.
#[derive(Clone)]
pub(super) struct Stored(pub(super) Arc<str>);

impl Stored {
    pub(super) fn new(identity: &str, rest: &str) -> Self {
        Self(format!("{}:{identity}{rest}", identity.len()).into())
    }

    pub(super) fn identity(&self) -> &str {
        split(&self.0).map_or("", |(identity, _)| identity)
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = Option<&str>> {
        let mut text = self.0.split_once(':').map_or("", |(_, cells)| cells);
        std::iter::from_fn(move || {
            let (cell, rest) = match text.strip_prefix('-') {
                Some(rest) => (None, rest),
                None => split(text).map(|(cell, rest)| (Some(cell), rest))?,
            };
            text = rest;
            Some(cell)
        })
    }
}

pub(super) fn encode<'c>(cells: impl Iterator<Item = Option<&'c str>>) -> String {
    let mut text = String::new();
    for cell in cells {
        match cell {
            Some(value) => _ = write!(text, "{}:{value}", value.len()),
            None => text.push('-'),
        }
    }
    text
}

/// The identity of a keyless row that has `earlier` equals.
pub(super) fn numbered(cells: &str, earlier: usize) -> String {
    if earlier == 0 { cells.to_owned() } else { format!("{cells}#{earlier}") }
}

fn split(text: &str) -> Option<(&str, &str)> {
    let (length, rest) = text.split_once(':')?;
    rest.split_at_checked(length.parse().ok()?)
}

impl Borrow<str> for Stored {
    fn borrow(&self) -> &str {
        self.identity()
    }
}

impl Hash for Stored {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl PartialEq for Stored {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Stored {}

impl PartialOrd for Stored {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Stored {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(other.identity())
    }
}
