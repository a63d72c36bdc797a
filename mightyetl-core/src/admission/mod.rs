//! Bounded batches: a JSON array of records is checked whole, and turned into stored text, before anything is written.
//!
//! ```
//! use mightyetl_core::admission::{Admission, Code};
//!
//! let admission = Admission::default();
//! let batch = admission.admit(br#"[{"id": "inv-7", "name": "Mira", "amount": "48.125"}]"#)?;
//! assert!(batch.rows().eq(["ID:inv-7,NAME:MIRA,AMOUNT:48.13,"]));
//! assert_eq!(admission.admit(br#"[{"id": 7}]"#).unwrap_err().code(), Code::InvalidRecord);
//! # Ok::<(), mightyetl_core::admission::Refusal>(())
//! ```

mod names;
mod reader;
mod refusal;
mod text;

use std::fmt;

pub use self::refusal::{Code, Refusal};
use crate::{Error, Result, Rules};

/// The limits and rules that a batch has to pass.
///
/// By default a batch has at most 1 MiB and 1,000 records, and the rules are [`Rules::standard`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Admission {
    max_payload_bytes: usize,
    max_records: usize,
    rules: Rules,
}

impl Default for Admission {
    fn default() -> Self {
        Self { max_payload_bytes: 1 << 20, max_records: 1000, rules: Rules::standard() }
    }
}

impl Admission {
    /// The highest that [`max_payload_bytes`](Self::max_payload_bytes) can be: 64 MiB.
    pub const PAYLOAD_CEILING: usize = 64 << 20;
    /// The highest that [`max_records`](Self::max_records) can be.
    pub const RECORD_CEILING: usize = 100_000;

    /// Sets how many bytes a body may have, from 1 to [`PAYLOAD_CEILING`](Self::PAYLOAD_CEILING).
    pub fn max_payload_bytes(self, bytes: usize) -> Result<Self> {
        Ok(Self { max_payload_bytes: limit("payload bytes", bytes, Self::PAYLOAD_CEILING)?, ..self })
    }

    /// Sets how many records a batch may have, from 1 to [`RECORD_CEILING`](Self::RECORD_CEILING).
    pub fn max_records(self, records: usize) -> Result<Self> {
        Ok(Self { max_records: limit("records", records, Self::RECORD_CEILING)?, ..self })
    }

    /// Replaces the rules. Their [`table`](Rules::table) plays no part here.
    pub fn rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    /// How many bytes a body may have, so that a server can stop reading there.
    pub fn payload_limit(&self) -> usize {
        self.max_payload_bytes
    }

    /// Refuses a body over the byte limit. It is the first check of [`admit`](Self::admit).
    pub fn check_size(&self, body: &[u8]) -> Result<(), Refusal> {
        if body.len() > self.max_payload_bytes {
            let cause = format!("the body has more than {} bytes; send smaller batches", self.max_payload_bytes);
            return Err(Refusal::new(Code::PayloadTooLarge, cause));
        }
        Ok(())
    }

    /// Checks the whole batch and applies the rules, in one pass.
    ///
    /// Of several faults, it reports the first in this order: size, JSON, record count, the earliest bad record.
    pub fn admit(&self, body: &[u8]) -> Result<Admitted, Refusal> {
        self.check_size(body)?;
        reader::read(body, self.max_records, &self.rules)
    }
}

fn limit(what: &str, value: usize, ceiling: usize) -> Result<usize> {
    if !(1..=ceiling).contains(&value) {
        return Err(Error::config(format!("{value} cannot be a batch's limit on {what}"))
            .with_remedy(format!("choose a limit from 1 to {ceiling}")));
    }
    Ok(value)
}

/// A batch that has passed every check.
#[derive(Clone)]
pub struct Admitted {
    text: String,
    /// Where each row starts in `text`, and then where the last one ends.
    bounds: Vec<usize>,
    response: String,
}

impl Admitted {
    /// How many records it has.
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Whether it has no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The text to store for each record, in order. None holds U+0000.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.bounds.array_windows().map(|&[start, end]| &self.text[start..end])
    }

    /// A line `Processed: <id>` for each record, with no line break after the last.
    pub fn response(&self) -> String {
        self.response.clone()
    }
}

impl fmt::Debug for Admitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admitted").field("records", &self.len()).finish_non_exhaustive()
    }
}
