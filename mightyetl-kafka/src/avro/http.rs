//! Requests to a schema registry. An error names the server, and no other part of its URL.

use std::error::Error as StdError;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use mightyetl_core::{Error, RelativePath, Result};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Url, redirect};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use secrecy::ExposeSecret;

use super::settings::{RegistryAuth, SchemaRegistry, Settings};

const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_RESPONSE: usize = 16 << 20;

pub(super) struct Client {
    http: reqwest::Client,
    nodes: Vec<Url>,
    /// The node that answered last.
    current: AtomicUsize,
    auth: Option<RegistryAuth>,
}

impl Client {
    pub(super) fn new(SchemaRegistry(settings): &SchemaRegistry) -> Result<Self> {
        let node = |url: &str| Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let nodes: Vec<_> =
            settings.url.expose_secret().split(',').map(node).collect::<Option<_>>().ok_or_else(|| {
                Error::config("`schema_registry` is not an http or https URL")
                    .with_remedy("give one such as http://localhost:8081, and put credentials in its `auth`")
            })?;
        if settings.auth.is_some() && nodes.iter().any(|url| !url.username().is_empty()) {
            return Err(Error::config("`schema_registry` has credentials both in `url` and in `auth`")
                .with_remedy("remove one of them"));
        }
        let secure = nodes.iter().any(|url| url.scheme() == "https");
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls(settings, secure)?)
            .user_agent(concat!("mightyetl/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(PATIENCE / 3)
            .timeout(PATIENCE);
        let local = |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let builder = if nodes.iter().all(local) { builder.no_proxy() } else { builder };
        let http = builder.build().map_err(|error| Error::fatal(format!("cannot set up HTTP: {error}")))?;
        Ok(Self { http, nodes, current: AtomicUsize::new(0), auth: settings.auth.clone() })
    }

    /// A GET, or with a body a POST that is safe to repeat. The error is transient if no node can serve it now.
    pub(super) async fn send(&self, path: &[&str], body: Option<String>) -> Result<(u16, Vec<u8>)> {
        let first = self.current.load(Ordering::Relaxed);
        let mut node = first;
        loop {
            let answer = self.ask(&self.nodes[node], path, body.clone()).await;
            node = (node + 1) % self.nodes.len();
            if node == first || !answer.as_ref().is_err_and(Error::is_transient) {
                return answer;
            }
            self.current.store(node, Ordering::Relaxed);
        }
    }

    async fn ask(&self, node: &Url, path: &[&str], body: Option<String>) -> Result<(u16, Vec<u8>)> {
        let mut url = node.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(path);
        if path.first() == Some(&"compatibility") {
            url.query_pairs_mut().append_pair("verbose", "true");
        }
        let request = match body {
            Some(body) => self.http.post(url).header(CONTENT_TYPE, MEDIA_TYPE).body(body),
            None => self.http.get(url),
        };
        let request = match &self.auth {
            Some(RegistryAuth::Bearer(token)) => request.bearer_auth(token.expose_secret().trim()),
            Some(RegistryAuth::Basic { user, password }) => request.basic_auth(user, Some(password.expose_secret())),
            None => request,
        };
        let server = format!("the schema registry at {}", node.origin().ascii_serialization());
        let failed = |error| failure(&server, error);
        let accepted = format!("{MEDIA_TYPE}, application/json");
        let mut response = request.header(ACCEPT, accepted).send().await.map_err(failed)?;
        let answered = format!("{server} answered {}", response.status());
        match response.status().as_u16() {
            408 | 429 | 500.. => Err(Error::transient(answered).with_remedy("if it lasts, see the registry's log")),
            401 => Err(Error::fatal(answered).with_remedy("set or correct `schema_registry.auth`")),
            300..=399 => Err(Error::fatal(answered).with_remedy("set `schema_registry` to where it redirects")),
            status => {
                let mut body = Vec::new();
                while let Some(chunk) = response.chunk().await.map_err(failed)? {
                    if body.len() + chunk.len() > LARGEST_RESPONSE {
                        return Err(Error::fatal(format!("{server} sent more than {LARGEST_RESPONSE} bytes"))
                            .with_remedy("check `schema_registry`"));
                    }
                    body.extend_from_slice(&chunk);
                }
                Ok((status, body))
            }
        }
    }
}

fn failure(server: &str, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let mut cause: &(dyn StdError + 'static) = &error;
    // An I/O error's `source` passes over the error that it wraps.
    while let Some(inner) = match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => cause.source(),
    } {
        cause = inner;
    }
    if error.is_builder() {
        Error::config(format!("cannot make a request to {server}: {cause}")).with_remedy("check `schema_registry.auth`")
    } else if cause.is::<rustls::Error>() {
        Error::fatal(format!("TLS with {server} failed: {cause}"))
            .with_remedy("check `url`, `ca_file` and `cert_file` in `schema_registry`")
    } else {
        Error::transient(format!("cannot reach {server}: {cause}"))
            .with_remedy("check `schema_registry`, and that the registry runs")
    }
}

fn tls(settings: &Settings, secure: bool) -> Result<ClientConfig> {
    let unusable = |key: &str, path: &RelativePath, why: &dyn StdError| {
        Error::config(format!("cannot use `schema_registry.{key}` {path}: {why}"))
            .with_remedy("name a readable PEM file")
    };
    let certificates = |key, path: &RelativePath| {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        read.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
            .map_err(|error| unusable(key, path, &error))
    };
    let mut roots = RootCertStore::empty();
    if secure {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else if settings.ca_file.is_some() || settings.cert_file.is_some() {
        return Err(Error::config("`schema_registry` has certificates, but its URL is not https")
            .with_remedy("start the URL with https://"));
    }
    if let Some(path) = &settings.ca_file {
        roots.add_parsable_certificates(certificates("ca_file", path)?);
    }
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::fatal)?.with_root_certificates(roots);
    match (&settings.cert_file, &settings.key_file) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (None, Some(_)) => Err(Error::config("`schema_registry` has a key alone").with_remedy("add `cert_file`")),
        (Some(path), key_path) => {
            let key_path = key_path.as_ref().unwrap_or(path);
            let chain = certificates("cert_file", path)?;
            let key = PrivateKeyDer::from_pem_file(key_path).map_err(|error| unusable("key_file", key_path, &error))?;
            builder.with_client_auth_cert(chain, key).map_err(|error| unusable("key_file", key_path, &error))
        }
    }
}
