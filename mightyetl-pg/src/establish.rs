//! Chooses the host and the encryption, once for SQL and replication connections.

use mightyetl_core::{Error, Result};

use crate::error::for_role;
use crate::link::Link;
use crate::settings::{Host, Settings, SslMode, Wanted};
use crate::tls;

/// A kind of connection.
pub(crate) trait Session: Sized + Send {
    /// Logs in. `settings` are narrowed to `host`.
    fn log_in(link: Link, settings: &Settings, host: &Host) -> impl Future<Output = Result<Self, Refusal>> + Send;

    /// The first value that a query returns.
    fn value(&mut self, sql: &str) -> impl Future<Output = Result<Option<String>>> + Send;
}

/// A failed attempt to log in.
pub(crate) struct Refusal {
    error: Error,
    /// Whether the server may answer differently with the encryption switched.
    depends_on_tls: bool,
}

impl Refusal {
    pub(crate) fn new(error: Error, sqlstate: &str) -> Self {
        // pg_hba.conf refuses with 28000. A wrong password is 28P01, and is not sent again in the clear.
        Self { error, depends_on_tls: sqlstate == "28000" }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, depends_on_tls: false }
    }
}

/// Tries each address of each host. As in libpq, a server that is reached and refuses the login ends the search.
pub(crate) async fn establish<S: Session>(settings: &Settings) -> Result<S> {
    let mut second_best = None;
    let mut failures = Vec::new();
    for host in &settings.hosts {
        let context = |error: Error| error.context(format!("cannot connect to {host}"));
        let mut failure = None;
        let addresses = in_time(settings, resolve(host)).await.unwrap_or_else(|error| {
            failure = Some(error);
            Vec::new()
        });
        for address in addresses {
            // With its TLS state this future is large, and every caller's own would grow by as much.
            match in_time(settings, Box::pin(open::<S>(settings, address))).await {
                Ok((session, true)) => return Ok(session),
                Ok((session, false)) if matches!(settings.wanted, Wanted::PreferPrimary | Wanted::PreferStandby) => {
                    second_best.get_or_insert(session);
                }
                Ok(_) => {
                    failure = Some(Error::transient("it is not the kind of server that target_session_attrs names"))
                }
                Err(error) if error.is_transient() => failure = Some(error),
                Err(error) => return Err(context(for_role(error, settings.user()))),
            }
        }
        failures.extend(failure.map(context));
    }
    second_best.ok_or_else(|| {
        let error = Error::transient(failures.iter().map(Error::cause).collect::<Vec<_>>().join("; "));
        failures.iter().find_map(Error::remedy).into_iter().fold(error, Error::with_remedy)
    })
}

pub(crate) async fn in_time<T>(settings: &Settings, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(limit) = settings.connect_timeout else { return work.await };
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        Err(Error::transient(format!("no answer within {} s", limit.as_secs()))
            .with_remedy("check the host, the port and any firewall, or raise connect_timeout"))
    })
}

async fn resolve(host: &Host) -> Result<Vec<Host>> {
    if host.address.is_some() || host.is_socket() {
        return Ok(vec![host.clone()]);
    }
    let found = tokio::net::lookup_host((host.name.as_str(), host.port)).await;
    let found = found.map_err(|error| Error::transient(error).with_remedy("check the host name"))?;
    Ok(found.map(|address| Host { address: Some(address.ip()), ..host.clone() }).collect())
}

/// A session on one address, and whether the server is of the wanted kind.
async fn open<S: Session>(settings: &Settings, host: Host) -> Result<(S, bool)> {
    let mut settings = settings.clone();
    settings.hosts = vec![host.clone()];
    let mode = if host.is_socket() { SslMode::Disable } else { settings.tls.mode };
    let encrypt = mode >= SslMode::Prefer;
    let mut session = match attempt::<S>(&settings, &host, encrypt).await {
        Ok(session) => session,
        Err(first) if first.depends_on_tls && matches!(mode, SslMode::Allow | SslMode::Prefer) => {
            let second = attempt(&settings, &host, !encrypt).await;
            // When both are turned away, the encrypted attempt has more to tell.
            second.map_err(|second| if second.depends_on_tls && encrypt { first.error } else { second.error })?
        }
        Err(refusal) => return Err(refusal.error),
    };

    // Servers that lack these would reject them in the start-up packet.
    let newer = ["idle_session_timeout", "transaction_timeout"];
    let newer: Vec<_> = newer.into_iter().filter(|name| !settings.parameters.contains_key(*name)).collect();
    let pin = format!(
        "SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.unnest('{{{}}}'::text[]) name \
         WHERE pg_catalog.current_setting(name, true) IS NOT NULL",
        newer.join(",")
    );
    session.value(&pin).await?;

    let (question, answer) = match settings.wanted {
        Wanted::Any => return Ok((session, true)),
        Wanted::ReadWrite => ("SHOW transaction_read_only", "off"),
        Wanted::ReadOnly => ("SHOW transaction_read_only", "on"),
        Wanted::Primary | Wanted::PreferPrimary => ("SELECT pg_catalog.pg_is_in_recovery()", "f"),
        Wanted::Standby | Wanted::PreferStandby => ("SELECT pg_catalog.pg_is_in_recovery()", "t"),
    };
    let suits = session.value(question).await?.as_deref() == Some(answer);
    Ok((session, suits))
}

async fn attempt<S: Session>(settings: &Settings, host: &Host, encrypt: bool) -> Result<S, Refusal> {
    let connector = encrypt.then(|| tls::connector(&settings.tls)).transpose()?;
    let mut link = Link::dial(settings, host).await?;
    if let Some(connector) = &connector {
        let encrypted = link.encrypt(connector, host, settings.tls.mode).await;
        link = encrypted.map_err(|error| Refusal { error, depends_on_tls: true })?;
    }
    // If the server has no TLS, there is no other way to try.
    let has_choice = !encrypt || link.is_encrypted();
    let session = S::log_in(link, settings, host).await;
    session.map_err(|refusal| Refusal { depends_on_tls: refusal.depends_on_tls && has_choice, ..refusal })
}

#[cfg(test)]
mod tests;
