//! The `mask` step.

use hmac::{Hmac, KeyInit, Mac};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use sha2::Sha256;

use super::fused::{Step, step};
use super::options::require_work;
use super::plan::{Made, Planner};
use crate::{Error, Result, Type};

/// Whoever guesses the key can test guesses at the values.
const SHORTEST_KEY: usize = 16;

/// Hides the values of columns, in old rows as in new. The columns become text, and NULL stays NULL.
///
/// An array has each of its values hashed, and is redacted as a whole.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Mask {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// Columns whose values become their HMAC-SHA-256 under `key`, in hex.
    #[serde(default)]
    hash: Vec<String>,
    /// The secret of `hash`, of at least 16 bytes.
    #[schemars(with = "Option<String>")]
    key: Option<SecretString>,
    /// Columns whose values become `replacement`.
    #[serde(default)]
    redact: Vec<String>,
    /// What stands for a redacted value. Default: `***`.
    replacement: Option<String>,
}

impl Mask {
    /// Masks nothing so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces each value with its HMAC-SHA-256 in hex. Equal text stays equal, so keys and joins still work.
    pub fn hash(mut self, column: impl Into<String>) -> Self {
        self.hash.push(column.into());
        self
    }

    /// Sets the secret of [`hash`](Self::hash), of at least 16 bytes.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into().into()), ..self }
    }

    /// Replaces each value with the [`replacement`](Self::replacement). The column cannot be in the table's key.
    pub fn redact(mut self, column: impl Into<String>) -> Self {
        self.redact.push(column.into());
        self
    }

    /// Sets what stands for a redacted value. Default: `***`.
    pub fn replacement(self, text: impl Into<String>) -> Self {
        Self { replacement: Some(text.into()), ..self }
    }

    fn secret(&self) -> &[u8] {
        self.key.as_ref().map_or(&[], |key| key.expose_secret().as_bytes())
    }
}

step!(Mask, "mask");

impl Step for Mask {
    fn verify(&self) -> Result<()> {
        if !self.hash.is_empty() && self.secret().len() < SHORTEST_KEY {
            return Err(Error::config(format!("`hash` needs a `key` of at least {SHORTEST_KEY} bytes"))
                .with_remedy("set `key: ${MASK_KEY}`, and that variable to what `openssl rand -hex 32` prints"));
        }
        require_work(self.hash.len() + self.redact.len(), "`hash` or `redact`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let columns = planner.find_each(self.hash.iter().chain(&self.redact))?;
        planner.masks_key |= columns.iter().any(|&index| planner.shows_key(index));
        let (hashed, redacted) = columns.split_at(self.hash.len());
        for &index in hashed {
            let keyed = Hmac::<Sha256>::new_from_slice(self.secret()).expect("HMAC takes a key of any length");
            let hash = move |text: &str, out: &mut String| {
                let digest = keyed.clone().chain_update(text).finalize().into_bytes();
                let mut hex = [0; 64];
                for (pair, byte) in hex.as_chunks_mut().0.iter_mut().zip(digest) {
                    *pair = [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]);
                }
                out.push_str(str::from_utf8(&hex).expect("hex is ASCII"));
                Ok(Made::Text)
            };
            planner.per_value(index, |planner| {
                planner.retype(index, Type::Text);
                planner.edit(index, hash)
            })?;
        }
        for &index in redacted {
            planner.refuse_key(index, "`hash` the column")?;
            let replacement = self.replacement.clone().unwrap_or_else(|| "***".into());
            planner.retype(index, Type::Text);
            planner.edit(index, move |_, out| {
                out.push_str(&replacement);
                Ok(Made::Text)
            })?;
        }
        Ok(())
    }
}
