//! SQL connections.

use std::convert::Infallible;
use std::fmt;
use std::future::{Ready, ready};
use std::ops::{Deref, DerefMut};

use mightyetl_core::Result;
use secrecy::ExposeSecret;
use tokio::task::JoinHandle;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_postgres::{Client, Config, SimpleQueryMessage};

use crate::error::from_sql;
use crate::establish::{Refusal, Session, establish};
use crate::link::Link;
use crate::settings::{Host, Settings};

/// A SQL connection, used as a [`tokio_postgres::Client`]. Dropping it closes the socket.
pub struct Connection {
    client: Client,
    driver: JoinHandle<()>,
    settings: Settings,
}

impl Settings {
    /// Opens a SQL connection. Of several hosts it prefers a primary, unless `target_session_attrs` is set.
    pub async fn connect(&self) -> Result<Connection> {
        establish(self).await
    }
}

impl Connection {
    /// The settings, narrowed to the address that was reached, for further connections to the same server.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }
}

impl Session for Connection {
    async fn log_in(link: Link, settings: &Settings, host: &Host) -> Result<Self, Refusal> {
        let mut config = Config::new();
        config
            .user(settings.user())
            .dbname(settings.database())
            .application_name(&settings.application_name)
            .options(settings.startup_options())
            .channel_binding(settings.channel_binding)
            // With these two, tokio-postgres negotiates nothing and hands the link to `AsNegotiated`.
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(SslNegotiation::Direct);
        if let Some(password) = settings.password(host) {
            config.password(password.expose_secret());
        }
        let (client, connection) = config.connect_raw(link, AsNegotiated).await.map_err(|error| {
            let sqlstate = error.code().map(|code| code.code().to_owned()).unwrap_or_default();
            Refusal::new(from_sql(error), &sqlstate)
        })?;
        let driver = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(error = from_sql(error).cause(), "a SQL connection ended");
            }
        });
        Ok(Self { client, driver, settings: settings.clone() })
    }

    async fn value(&mut self, sql: &str) -> Result<Option<String>> {
        let messages = self.client.simple_query(sql).await.map_err(from_sql)?;
        Ok(messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok()??.to_owned()),
            _ => None,
        }))
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Leaves a link as encrypted or as plain as it already is.
struct AsNegotiated;

impl TlsConnect<Link> for AsNegotiated {
    type Stream = Link;
    type Error = Infallible;
    type Future = Ready<Result<Link, Infallible>>;

    fn connect(self, link: Link) -> Self::Future {
        ready(Ok(link))
    }
}

impl TlsStream for Link {
    fn channel_binding(&self) -> ChannelBinding {
        Link::channel_binding(self).map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}
