//! Principals, keys and their hashes. These are stored, and shared with the Java service, so they cannot change.

use std::fmt;

use mightyetl_core::admission::{Code, Refusal};
use ring::digest::{Digest, SHA256, digest};

/// A SHA-256 hash, shown in lower-case hexadecimal.
pub(super) struct Hash(Digest);

impl Hash {
    pub(super) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(digest(&SHA256, bytes.as_ref()))
    }

    /// Names a principal's key in the ledger.
    pub(super) fn of_request(principal: &str, key: &str) -> Result<Self, Refusal> {
        let (principal, key) = (checked_principal(principal)?, unquoted(key)?);
        Ok(Self::of(format!("{}:{principal}:{key}", principal.encode_utf16().count())))
    }

    pub(super) fn of_principal(principal: &str) -> Result<Self, Refusal> {
        checked_principal(principal).map(Self::of)
    }

    pub(super) fn of_key(key: &str) -> Result<Self, Refusal> {
        unquoted(key).map(Self::of)
    }

    /// The number of its advisory lock.
    pub(super) fn lock(&self) -> i64 {
        i64::from_be_bytes(*self.0.as_ref().first_chunk().expect("a digest has 32 bytes"))
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

fn checked_principal(principal: &str) -> Result<&str, Refusal> {
    if principal.trim().is_empty() || principal.chars().nth(512).is_some() {
        return Err(Refusal::new(Code::PrincipalRequired, "the principal must be 1 to 512 characters, and not blank"));
    }
    Ok(principal)
}

fn unquoted(key: &str) -> Result<&str, Refusal> {
    let key = key.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(key);
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._:-".contains(&byte);
    if !(16..=128).contains(&key.len()) || !key.bytes().all(allowed) {
        let cause = "the key must be 16 to 128 ASCII letters, digits, dots, underscores, colons or hyphens";
        return Err(Refusal::new(Code::InvalidIdempotencyKey, cause));
    }
    Ok(key)
}
