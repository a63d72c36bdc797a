//! What the source stores with a position, so that it can ask for that page again.

use mightyetl_core::{Error, Position, Result};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::http::pages::{Place, query_parts};
use crate::http::{Pagination, hex_digest, sha256};

const VERSION: u32 = 1;
/// A shorter value in the URL or a header is a setting, such as a page's size, and turns up in cursors by chance.
pub(super) const SHORTEST_SECRET: usize = 8;

/// The detail of a position whose offset is a page's index and a serial number within that page.
#[derive(Serialize, Deserialize)]
pub(super) struct Bookmark {
    version: u32,
    /// How many records come before the page.
    pub(super) before: u64,
    /// How many of the page's records have passed.
    pub(super) sent: u64,
    /// Of those records, to tell whether the page still starts with them.
    pub(super) digest: String,
    /// Absent where the page has no token, or where its token might give a secret away.
    pub(super) token: Option<Token>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Token {
    Cursor(String),
    /// The query of a link to the configured path.
    Query(Vec<Param>),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Param {
    /// The configured URL's parameter at this index, which may be a key.
    Configured(usize),
    Written(String),
}

impl Bookmark {
    pub(super) fn encode(before: u64, sent: u64, digest: String, token: Option<Token>) -> String {
        serde_json::to_string(&Self { version: VERSION, before, sent, digest, token }).expect("it is text and numbers")
    }

    pub(super) fn decode(position: &Position) -> Result<Self> {
        let decoded = position.detail.as_deref().and_then(|detail| serde_json::from_str::<Self>(detail).ok());
        decoded.filter(|bookmark| bookmark.version == VERSION && bookmark.sent <= position.offset.1).ok_or_else(|| {
            Error::fatal("the stored page is damaged, or has a format unknown to this release")
                .with_remedy("run the release that wrote it, or start over with `mightyetl run FILE --again`")
        })
    }

    /// Where to start so as to reach the page with this index: there, or else at the first.
    pub(super) fn place(&self, page: u64, pagination: &Pagination, configured: &Url) -> Place {
        let token = match &self.token {
            None if matches!(pagination, Pagination::Page { .. } | Pagination::Offset { .. }) => None,
            None => return Place::default(),
            Some(Token::Cursor(cursor)) => Some(cursor.clone()),
            Some(Token::Query(params)) => {
                let (known, mut url) = (query_parts(configured), configured.clone());
                let written = params.iter().filter_map(|param| match param {
                    Param::Configured(index) => known.get(*index).map(|(written, ..)| written.as_str()),
                    Param::Written(written) => Some(written.as_str()),
                });
                url.set_query(Some(&written.collect::<Vec<_>>().join("&")));
                Some(url.into())
            }
        };
        Place { page, records: self.before, token }
    }
}

impl Token {
    /// What may be stored of a page's token.
    pub(super) fn of(place: &Place, pagination: &Pagination, configured: &Url, secrets: &[String]) -> Option<Self> {
        let token = place.token.as_ref()?;
        let is_safe = |text: &str| {
            let decoded = percent_decode_str(text).decode_utf8_lossy();
            !secrets.iter().any(|secret| text.contains(secret) || decoded.contains(secret))
        };
        if let Pagination::Cursor { .. } = pagination {
            let text = serde_json::from_str(token).unwrap_or_else(|_| token.clone());
            return is_safe(&text).then(|| Self::Cursor(token.clone()));
        }
        // A link to anywhere else may be signed, and so be a credential itself.
        let link = Url::parse(token).ok()?;
        if link.origin() != configured.origin() || link.path() != configured.path() {
            return None;
        }
        let known = query_parts(configured);
        let params = query_parts(&link).into_iter().map(|(written, name, value)| {
            match known.iter().position(|known| known.1 == name && known.2 == value) {
                Some(index) => Some(Param::Configured(index)),
                None => is_safe(&written).then_some(Param::Written(written)),
            }
        });
        params.collect::<Option<_>>().map(Self::Query)
    }
}

/// The digest of a page's first records, as it grows.
pub(super) struct Digest(ring::digest::Context);

impl Digest {
    pub(super) fn of(records: &[&RawValue]) -> Self {
        let mut digest = Self(sha256());
        records.iter().for_each(|record| digest.add(record));
        digest
    }

    pub(super) fn add(&mut self, record: &RawValue) {
        self.0.update(record.get().as_bytes());
        self.0.update(b",");
    }

    pub(super) fn hex(&self) -> String {
        hex_digest(self.0.clone(), 8)
    }
}

#[cfg(test)]
mod tests {
    use mightyetl_core::Offset;

    use super::*;

    #[test]
    fn format_1_opens_and_is_what_we_write() {
        let stored = r#"{"version":1,"before":20,"sent":3,"digest":"ab","token":{"query":["after=x%20y",0]}}"#;
        let configured = Url::parse("http://localhost/list?key=secret").unwrap();
        let bookmark = Bookmark::decode(&Position::new(Offset(2, 3), stored)).unwrap();
        let place = bookmark.place(2, &Pagination::LinkHeader, &configured);
        assert_eq!(place.token.as_deref(), Some("http://localhost/list?after=x%20y&key=secret"));
        let token = Token::of(&place, &Pagination::LinkHeader, &configured, &["secret".into()]);
        assert_eq!(Bookmark::encode(20, 3, "ab".into(), token), stored);
        assert!(Bookmark::decode(&Position::new(Offset(2, 3), stored.replace(":1,", ":2,"))).is_err());
    }
}
