//! The settings of an API that is read, as a source or as a step.

mod bookmark;
mod reader;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Once;

use mightyetl_core::{
    Catalog, Context, Error, Feed, JsonRows, LookupOptions, LookupStep, Result, Resume, Source, TableName, Transform,
    async_trait,
};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

use self::bookmark::SHORTEST_SECRET;
use self::reader::Reader;
use super::client::server;
use super::request::RequestTemplate;
use super::step::HttpLookup;
use super::{Auth, Client, ClientOptions, Method, Pagination, hex_digest, sha256};

/// Reads the records of a JSON API, and after a restart goes on from its page.
///
/// Each record comes once if the API's pages stay as they are meanwhile. It is also the `config` of a descriptor's
/// `http` entry under `extract`, whose keys have the names of these methods.
///
/// ```
/// use mightyetl_connectors::http::{Auth, HttpSource, Pagination};
///
/// let orders = HttpSource::new("https://shop.example/orders").auth(Auth::bearer("token"));
/// let orders = orders.records("data").pagination(Pagination::LinkHeader);
/// let customer = HttpSource::new("https://shop.example/customers/{{ customer_id }}").into_step()?;
/// # Ok::<_, mightyetl_core::Error>(())
/// ```
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct HttpSource {
    /// The address. In a step its path and query may have `{{ field }}`s.
    #[schemars(with = "String")]
    url: SecretString,
    /// Default: GET, or POST if there is a `body`.
    method: Option<Method>,
    /// Further headers.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, String>")]
    headers: BTreeMap<String, SecretString>,
    /// Credentials.
    auth: Option<Auth>,
    /// Keys with values, or a list, to send as JSON.
    body: Option<Value>,
    /// The path to the records, such as `data.items`. Default: the whole response.
    #[serde(default)]
    records: String,
    /// How to get the next page. Default: there is none.
    #[serde(default)]
    pagination: Pagination,
    /// The name of a source's table. Default: the pipeline's.
    table: Option<String>,
    /// Timeouts, retries and limits.
    #[serde(default)]
    client: ClientOptions,
    /// How a step's lookups are run and joined.
    lookup: Option<LookupOptions>,
    /// It outlives an attempt, and with it a pause that the server asked for.
    #[serde(skip)]
    reader: Option<Box<Reader>>,
}

impl HttpSource {
    /// The API at `url`.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into().into(),
            method: None,
            headers: BTreeMap::new(),
            auth: None,
            body: None,
            records: String::new(),
            pagination: Pagination::None,
            table: None,
            client: ClientOptions::new(),
            lookup: None,
            reader: None,
        }
    }

    /// Default: GET, or POST if there is a body. A request may be repeated, so it should change nothing.
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into().into());
        self
    }

    /// Sets the credentials.
    pub fn auth(self, auth: Auth) -> Self {
        Self { auth: Some(auth), ..self }
    }

    /// An object or an array to send. In a step, a string that is just one `{{ field }}` takes that field's type.
    pub fn body(self, body: Value) -> Self {
        Self { body: Some(body), ..self }
    }

    /// The path to a list of records or to a single one, such as `data.items`. Default: the whole response.
    pub fn records(self, path: impl Into<String>) -> Self {
        Self { records: path.into(), ..self }
    }

    /// How to get the next page. Default: there is none.
    pub fn pagination(self, pagination: Pagination) -> Self {
        Self { pagination, ..self }
    }

    /// The name of a source's table. Default: the pipeline's.
    pub fn table(self, name: impl Into<String>) -> Self {
        Self { table: Some(name.into()), ..self }
    }

    /// Timeouts, retries and limits.
    pub fn client(self, client: ClientOptions) -> Self {
        Self { client, ..self }
    }

    /// How a [step's](Self::into_step) lookups are run and joined.
    pub fn lookup(self, lookup: LookupOptions) -> Self {
        Self { lookup: Some(lookup), ..self }
    }

    /// Itself, if its settings are those of a source.
    pub fn checked(self) -> Result<Self> {
        self.new_reader().map(|_| self)
    }

    /// The step that calls the API for each record, with `{{ field }}`s filled from that record.
    ///
    /// A 404 or a 410 is no match, and so is NULL in the URL or in a header.
    pub fn into_step(self) -> Result<impl Transform> {
        if self.table.is_some() {
            return Err(Error::config("`table` names a source's table, and this is a step")
                .with_remedy("to look up the records of one table only, set `lookup.table`"));
        }
        let request = self.request()?;
        let (fields, client) = (request.fields.clone(), Client::new(&request.home, self.auth.as_ref(), &self.client)?);
        let Self { records, pagination, .. } = self;
        let lookup = HttpLookup { client, request, records, pagination, first_not_found: Once::new() };
        let step = LookupStep::new("http", fields, lookup, self.lookup.unwrap_or_default());
        Ok(step.paced(self.client.rate_limit.unwrap_or(f64::INFINITY)))
    }

    fn request(&self) -> Result<RequestTemplate> {
        let method = self.method.unwrap_or(if self.body.is_some() { Method::Post } else { Method::Get });
        RequestTemplate::new(method, &self.url, &self.headers, self.body.as_ref())
    }

    fn new_reader(&self) -> Result<Reader> {
        if self.lookup.is_some() {
            return Err(Error::config("`lookup` is for a step, and this is the source")
                .with_remedy("remove it, or put another source first in `extract`"));
        }
        let first = self.request()?.fixed()?;
        let words = self.headers.values().flat_map(|value| value.expose_secret().split_whitespace());
        let values = first.url.query_pairs().map(|(_, value)| value.into_owned()).chain(words.map(Into::into));
        let credentials = self.auth.iter().flat_map(Auth::secrets).filter(|secret| !secret.is_empty());
        Ok(Reader {
            client: Client::new(&first.url, self.auth.as_ref(), &self.client)?,
            secrets: values.filter(|value| value.len() >= SHORTEST_SECRET).chain(credentials.map(Into::into)).collect(),
            first,
            records: self.records.clone(),
            pagination: self.pagination.clone(),
        })
    }
}

/// A page of one list says nothing of another list, so the identity covers what chooses the list.
fn catalog(reader: &Reader) -> Catalog {
    let (first, mut digest) = (&reader.first, sha256());
    for part in [first.url.as_str().as_bytes(), first.body.as_deref().unwrap_or_default(), reader.records.as_bytes()] {
        digest.update(part);
        digest.update(b"\0");
    }
    let identity = format!("{} (request {})", server(&first.url), hex_digest(digest, 4));
    Catalog { system: "http".into(), identity, finite: true, ..Catalog::default() }
}

#[async_trait]
impl Source for HttpSource {
    async fn open(&mut self, _: &Context) -> Result<Catalog> {
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => Box::new(self.new_reader()?),
        };
        Ok(catalog(self.reader.insert(reader)))
    }

    async fn run(&mut self, from: Resume, out: &Feed) -> Result<()> {
        let reader = self.reader.as_ref().ok_or_else(|| Error::fatal("the source was run before it was opened"))?;
        let table = TableName::new("", self.table.as_deref().unwrap_or(out.context().name()));
        reader.run(&from, JsonRows::new(table), out).await
    }

    async fn check(&self, _: &Context) -> Result<Catalog, Vec<Error>> {
        let reader = self.new_reader().map_err(|error| vec![error])?;
        reader.probe().await.map_err(|error| vec![error])?;
        Ok(catalog(&reader))
    }
}

/// Leaves out the body, which may hold a secret.
impl fmt::Debug for HttpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("HttpSource");
        fields.field("records", &self.records).field("pagination", &self.pagination).finish_non_exhaustive()
    }
}
