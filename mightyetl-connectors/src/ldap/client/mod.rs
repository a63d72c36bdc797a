//! An LDAP client. It keeps an attribute's values in their order, and never panics on a malformed answer.

mod ber;
mod connection;
mod filter;
mod reply;
mod request;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::{Error, RelativePath, Result};
use rustls::pki_types::ServerName;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub(super) use self::connection::Connection;
pub(super) use self::filter::Filter;
pub use self::filter::escape_filter_value;
pub(super) use self::reply::{Found, Reply, code};
pub(super) use self::request::Request;
pub use self::request::Scope;

/// Where a server is, and how to log in to it.
#[derive(Clone)]
pub(super) struct Server {
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
    starts_tls: bool,
    login: Option<(String, SecretString)>,
    timeout: Duration,
}

impl Server {
    pub(super) fn new(
        url: &SecretString,
        (bind_dn, password): (Option<&String>, Option<&SecretString>),
        start_tls: Option<bool>,
        ca_file: Option<&RelativePath>,
        timeout: Duration,
    ) -> Result<Self> {
        let (is_ldaps, host, port) = parse_url(url.expose_secret()).ok_or_else(|| {
            Error::config("`url` is not the address of an LDAP server")
                .with_remedy("write ldaps://HOST or ldap://HOST, with a :PORT or without, and nothing else")
        })?;
        // A server takes a name with an empty password for an anonymous login.
        let login = match (bind_dn, password.filter(|password| !password.expose_secret().is_empty())) {
            (Some(name), Some(password)) => Some((name.clone(), password.clone())),
            (None, None) => None,
            _ => {
                return Err(Error::config("`bind_dn` and a `password` that is not empty go together")
                    .with_remedy("set both, or neither to stay anonymous"));
            }
        };
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let starts_tls = !is_ldaps && start_tls.unwrap_or(!is_local || ca_file.is_some());
        let tls = (is_ldaps || starts_tls).then(|| crate::tls::config(ca_file, "ca_file")).transpose()?;
        Ok(Self { host, port, tls: tls.map(|config| Arc::new(config).into()), starts_tls, login, timeout })
    }

    pub(super) fn bind_dn(&self) -> Option<&str> {
        self.login.as_ref().map(|(name, _)| name.as_str())
    }

    pub(super) fn host(&self) -> &str {
        &self.host
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        let late = |_| Err(Error::transient(format!("no answer within {:?}", self.timeout)));
        let connection = tokio::time::timeout(self.timeout, self.log_in()).await.unwrap_or_else(late);
        connection.map_err(|error| error.context(format!("cannot connect to LDAP at {}:{}", self.host, self.port)))
    }

    async fn log_in(&self) -> Result<Connection> {
        let unreachable = |error| Error::transient(error).with_remedy("check `url`, and that the server is running");
        let mut stream = TcpStream::connect((&*self.host, self.port)).await.map_err(unreachable)?;
        stream.set_nodelay(true).map_err(unreachable)?;
        if self.starts_tls {
            let remedy = "give the server a certificate, or set `start_tls` to false to send the password in clear";
            let reply = connection::start_tls(&mut stream).await?;
            reply.success("StartTLS was refused").map_err(|error| error.with_remedy(remedy))?;
        }
        let connection = match &self.tls {
            None => Connection::over(Box::pin(stream), self.timeout),
            Some(tls) => {
                let name = ServerName::try_from(self.host.clone()).map_err(Error::config)?;
                let stream =
                    tls.connect(name, stream).await.map_err(|error| match error.downcast::<rustls::Error>() {
                        Ok(error) => Error::fatal(format!("TLS failed: {error}")).with_remedy(
                            "set `ca_file` to the server's authority, and use a host that its certificate names",
                        ),
                        Err(error) => unreachable(error),
                    })?;
                Connection::over(Box::pin(stream), self.timeout)
            }
        };
        if let Some((name, password)) = &self.login {
            connection.call(Request::bind(name, password.expose_secret())).await?.success("the login failed")?;
        }
        Ok(connection)
    }
}

/// Whether the scheme is ldaps, the host and the port.
fn parse_url(url: &str) -> Option<(bool, String, u16)> {
    let url = url.trim().to_ascii_lowercase();
    let (is_ldaps, address) = match url.strip_suffix('/').unwrap_or(&url).split_once("://")? {
        ("ldap", address) => (false, address),
        ("ldaps", address) => (true, address),
        _ => return None,
    };
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (address, if is_ldaps { 636 } else { 389 }),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    ServerName::try_from(host).ok().map(|_| (is_ldaps, host.into(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_spoken_to_in_clear_unasked() {
        let encrypts = |url: &str, start_tls| {
            Server::new(&url.into(), (None, None), start_tls, None, Duration::MAX).map(|server| server.tls.is_some())
        };
        for url in ["ldap://localhost", "ldap://127.0.0.1:389/", "LDAP://[::1]"] {
            assert!(!encrypts(url, None).unwrap() && encrypts(url, Some(true)).unwrap(), "{url}");
        }
        for url in ["ldap://directory.example", "ldap://localhost.example:1389", "ldap://192.0.2.1"] {
            assert!(encrypts(url, None).unwrap() && !encrypts(url, Some(false)).unwrap(), "{url}");
        }
        assert!(encrypts("ldaps://localhost", Some(false)).unwrap());
        for url in ["localhost", "http://a.example", "ldap://", "ldap://me:hush@a.example", "ldap://a.example/dc=a"] {
            assert!(!encrypts(url, None).unwrap_err().to_string().contains("hush"));
        }
    }
}
