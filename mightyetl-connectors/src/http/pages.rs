//! Walks through the pages of a list.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use mightyetl_core::{Error, Result};
use reqwest::header::{HeaderMap, LINK};
use reqwest::{StatusCode, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::client::server;
use super::path::select;
use super::{Request, Response};

/// How an API leads from one page to the next.
///
/// A `param` goes into the query, unless `body` has a key of that name. Set the size of a page in `url` or `body`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Pagination {
    /// There is one page.
    #[default]
    None,
    /// The `Link` header has the next page as `rel="next"`.
    LinkHeader,
    /// The response has the next page's address.
    Link {
        /// Where in the response.
        path: String,
    },
    /// The response has a value that asks for the next page.
    Cursor {
        /// The parameter that takes it.
        param: String,
        /// Where in the response it is.
        path: String,
    },
    /// Pages are numbered, and the first empty one is the end.
    Page {
        /// The parameter that takes the number.
        param: String,
        /// The first page's number. Default: 1.
        #[serde(default = "one")]
        start: u64,
    },
    /// A page starts after a count of records, and the first empty one is the end.
    Offset {
        /// The parameter that takes the count.
        param: String,
    },
}

fn one() -> u64 {
    1
}

/// What it takes to ask for a page.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// How many pages come before it.
    pub(super) page: u64,
    /// How many records come before it.
    pub(super) records: u64,
    /// Its address, or its cursor as JSON.
    pub(super) token: Option<String>,
}

pub(super) struct Pages<'a> {
    first: &'a Request,
    records: &'a str,
    pagination: &'a Pagination,
    /// The page to ask for, until the last has been read.
    pub(super) next: Option<Place>,
    /// Hashes of the tokens so far, or of the pages where there are no tokens.
    seen: HashSet<u64>,
    hasher: RandomState,
}

impl<'a> Pages<'a> {
    pub(super) fn new(first: &'a Request, records: &'a str, pagination: &'a Pagination, from: Place) -> Self {
        let hasher = RandomState::new();
        let seen = from.token.iter().map(|token| hasher.hash_one(token)).collect();
        Self { first, records, pagination, next: Some(from), seen, hasher }
    }

    /// The request for the page at `place`.
    pub(super) fn request(&self, place: &Place) -> Result<Request> {
        let mut request = self.first.clone();
        let (param, value) = match (self.pagination, &place.token) {
            (Pagination::Page { param, start }, _) => (param, Some(start.saturating_add(place.page).to_string())),
            (Pagination::Offset { param }, _) => (param, Some(place.records.to_string())),
            (Pagination::Cursor { param, .. }, cursor) => (param, cursor.clone()),
            (_, Some(link)) => return Ok(Request { url: Url::parse(link).map_err(|_| bad_link())?, ..request }),
            (_, None) => return Ok(request),
        };
        let members = self.first.body.as_ref().and_then(|body| serde_json::from_slice(body).ok());
        match members.filter(|members: &BTreeMap<String, &RawValue>| members.contains_key(param)) {
            Some(mut members) => {
                match value.as_deref().and_then(|value| serde_json::from_str(value).ok()) {
                    Some(value) => _ = members.insert(param.clone(), value),
                    None => members.retain(|key, value| key != param || value.get() != "null"),
                }
                request.body = Some(serde_json::to_vec(&members).map_err(Error::fatal)?.into());
            }
            None => value.iter().for_each(|value| set_param(&mut request.url, param, value)),
        }
        Ok(request)
    }

    /// The records in the response for the page at `place`. Moves on to the next page.
    pub(super) fn read<'r>(&mut self, place: &Place, response: &'r Response) -> Result<Vec<&'r RawValue>> {
        self.next = None;
        if !response.status.is_success() {
            return Err(response.refusal());
        }
        if response.status == StatusCode::NO_CONTENT {
            return Ok(Vec::new());
        }
        let body = response.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&response.body);
        let json: &RawValue = serde_json::from_slice(body).map_err(|error| {
            let (server, line, column) = (server(&response.url), error.line(), error.column());
            Error::record(format!("{server} sent a response that is not JSON, at line {line}, column {column}"))
                .with_remedy("check that `url` is that of the API, and not of a web page")
        })?;
        let list = select(json, self.records).map(RawValue::get);
        let records: Vec<&RawValue> = match list.map(|list| (list, list.as_bytes()[0])) {
            Some((list, b'[')) => serde_json::from_str(list).map_err(|_| no_records())?,
            Some((object, b'{')) => vec![serde_json::from_str(object).map_err(|_| no_records())?],
            Some(("null", _)) => Vec::new(),
            _ => return Err(no_records()),
        };

        let marker = |path: &str| {
            let found = select(json, path).map(RawValue::get);
            found.filter(|found| !matches!(*found, "null" | "false" | "\"\""))
        };
        let link = |link: &str| response.url.join(link).map(String::from).map_err(|_| bad_link());
        let token = match self.pagination {
            Pagination::None => return Ok(records),
            Pagination::Page { .. } | Pagination::Offset { .. } if records.is_empty() => return Ok(records),
            Pagination::Page { .. } | Pagination::Offset { .. } => None,
            Pagination::LinkHeader => match next_link(&response.headers) {
                Some(next) => Some(link(next)?),
                None => return Ok(records),
            },
            Pagination::Link { path } => match marker(path) {
                Some(next) => Some(link(&serde_json::from_str::<String>(next).map_err(|_| bad_link())?)?),
                None => return Ok(records),
            },
            Pagination::Cursor { path, .. } => match marker(path) {
                Some(cursor) => Some(cursor.to_owned()),
                None => return Ok(records),
            },
        };
        // Some APIs say that there is no more by handing the same cursor back.
        if records.is_empty() && token == place.token {
            return Ok(records);
        }
        if !self.seen.insert(self.hasher.hash_one(token.as_deref().or(list).unwrap_or_default())) {
            return Err(Error::record(format!("the pages go round in a loop at page {}", place.page + 1))
                .with_remedy("check the names in `pagination` against the API's manual"));
        }
        self.next = Some(Place { page: place.page + 1, records: place.records + records.len() as u64, token });
        Ok(records)
    }
}

/// Sets a parameter to a JSON value's text, and leaves the others exactly as they were written.
fn set_param(url: &mut Url, param: &str, json: &str) {
    let mut others = query_parts(url);
    others.retain(|(_, name, _)| name != param);
    let others: Vec<_> = others.into_iter().map(|(written, ..)| written).collect();
    url.set_query(Some(&others.join("&")));
    url.query_pairs_mut().append_pair(param, &serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()));
}

/// Each parameter as it is written, with its decoded name and value.
pub(super) fn query_parts(url: &Url) -> Vec<(String, String, String)> {
    let written = url.query().unwrap_or_default().split('&').filter(|part| !part.is_empty());
    written.zip(url.query_pairs()).map(|(written, (name, value))| (written.into(), name.into(), value.into())).collect()
}

/// The target of `rel="next"` in the `Link` headers of RFC 8288.
pub(super) fn next_link(headers: &HeaderMap) -> Option<&str> {
    headers.get_all(LINK).iter().find_map(|header| {
        let mut rest = str::from_utf8(header.as_bytes()).ok()?;
        loop {
            let target;
            (target, rest) = rest.split_once('<')?.1.split_once('>')?;
            // A link's parameters end at a comma, but neither they nor it end inside quotes.
            let (mut quoted, mut escaped, mut start) = (false, false, 0);
            for (at, character) in rest.char_indices().chain([(rest.len(), ',')]) {
                match character {
                    _ if escaped => escaped = false,
                    '\\' if quoted => escaped = true,
                    '"' => quoted = !quoted,
                    ';' | ',' if !quoted => {
                        let (name, value) = rest[start..at].split_once('=').unwrap_or_default();
                        let mut relations = value.trim().trim_matches('"').split_whitespace();
                        if name.trim().eq_ignore_ascii_case("rel")
                            && relations.any(|it| it.eq_ignore_ascii_case("next"))
                        {
                            return Some(target);
                        }
                        start = (at + 1).min(rest.len());
                        if character == ',' {
                            break;
                        }
                    }
                    _ => {}
                }
            }
            rest = &rest[start..];
        }
    })
}

fn no_records() -> Error {
    Error::record("the response has no list or object at `records`")
        .with_remedy("set `records` to the keys that lead to it, such as data.items")
}

fn bad_link() -> Error {
    Error::record("the link to the next page is not a URL").with_remedy("check `pagination` against the API's manual")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_link_is_found_among_others() {
        for (header, expected) in [
            (r#"</p?a=1,2;3>; rel="next""#, Some("/p?a=1,2;3")),
            (r#"</1>; rel=prev, </3>; title="a,b"; REL=Next"#, Some("/3")),
            (r#"</1>; title="\", </2>; rel=next"; rel="first", </4>; rel="last next""#, Some("/4")),
            (r#"</1>; rel="next-archive", </2>; rev=next"#, None),
            (r#"</1>; title="open"#, None),
        ] {
            assert_eq!(next_link(&HeaderMap::from_iter([(LINK, header.parse().unwrap())])), expected, "{header}");
        }
    }
}
