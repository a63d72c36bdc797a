//! One attempt's connection to one server, and what it knows of that server.

use std::time::Duration;

use mightyetl_core::{Error, Result, copy};
use secrecy::ExposeSecret;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_postgres::Client;

use super::Config;
use super::selection::Selection;
pub(super) use crate::sql::{fingerprint, select, select_one};
use crate::{Connection, Settings};

/// How long the server waits for a sign of life before it frees the pipeline's lock and slot for a standby.
pub(super) const LEASE: Duration = Duration::from_secs(6);

/// The end of the log, as a number. On a standby it is what has been replayed.
pub(super) const LOG_END: &str =
    "((CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END) - '0/0')";

#[derive(Debug, Deserialize)]
pub(super) struct Server {
    /// The major version.
    pub(super) version: u32,
    pub(super) system_id: String,
    pub(super) database: String,
    pub(super) user: String,
    pub(super) standby: bool,
    /// How many decimal places `money` has under the source's `lc_monetary`.
    pub(super) money_scale: u8,
}

pub(super) struct Session {
    /// Shared by everything in the attempt, so nothing opens a transaction on it.
    pub(super) sql: Connection,
    pub(super) server: Server,
    pub(super) config: Config,
    pub(super) selection: Selection,
    pub(super) slot: String,
    pub(super) publication: String,
    lost: watch::Sender<Option<Error>>,
}

impl Session {
    pub(super) async fn connect(config: &Config, pipeline: &str) -> Result<Self> {
        let selection = config.selection()?;
        let (slot, publication) = config.names(pipeline)?;
        copy::check_jobs(config.copy_jobs)?;

        // With this search path names print in full, and no user's function can stand in for a built-in one.
        let settings = Settings::parse(config.url.expose_secret())?
            .with_parameter("search_path", "pg_catalog")
            .with_parameter("row_security", "off")
            .with_parameter("jit", "off");
        let sql = settings.connect().await?;
        let server = "SELECT current_setting('server_version_num')::int / 10000 AS version,
                (SELECT system_identifier::text FROM pg_control_system()) AS system_id,
                current_database() AS database, current_user AS user, pg_is_in_recovery() AS standby,
                scale(1::money::numeric) AS money_scale";
        let server: Server = answered(select_one(&sql, server)).await?;
        if server.version < 12 {
            return Err(Error::fatal(format!("the server is PostgreSQL {}", server.version))
                .with_remedy("upgrade it to 12 or later"));
        }
        Ok(Self { sql, server, config: config.clone(), selection, slot, publication, lost: watch::Sender::new(None) })
    }

    /// Reaches the very server that the session is on.
    pub(super) fn settings(&self) -> &Settings {
        self.sql.settings()
    }

    /// A place in the log past every transaction that has committed, which the log is sure to reach soon.
    pub(super) async fn horizon(&self) -> Result<u64> {
        // An asynchronous commit may lie beyond what is flushed, but so may log that nothing will flush for a long
        // time. A commit of our own gets it flushed.
        let query = "SELECT inserted - '0/0' AS lsn,
                CASE WHEN inserted > pg_current_wal_flush_lsn() THEN txid_current() END AS nudge
            FROM pg_current_wal_insert_lsn() inserted";
        Ok(select_one::<Place>(&self.sql, query).await?.lsn)
    }

    /// Ends the attempt from a background task.
    pub(super) fn loss_reporter(&self) -> watch::Sender<Option<Error>> {
        self.lost.clone()
    }

    /// Waits for `work`, unless the lock's heartbeat finds the server out of reach first.
    pub(super) async fn while_reachable<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut lost = self.lost.subscribe();
        tokio::select! {
            biased;
            done = work => done,
            Ok(lost) = lost.wait_for(Option::is_some) => Err(lost.clone().expect("it was waited for")),
        }
    }
}

/// Puts a deadline on a request that the server answers at once unless the link is dead.
pub(super) async fn answered<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::transient(format!("the server has not answered for {LEASE:?}"));
    tokio::time::timeout(LEASE, request).await.map_err(silent)?
}

#[derive(Deserialize)]
struct Place {
    lsn: u64,
}

pub(super) async fn log_end(client: &Client) -> Result<u64> {
    Ok(select_one::<Place>(client, &format!("SELECT {LOG_END} AS lsn")).await?.lsn)
}

/// A place in the log past every transaction that is visible, even one that committed asynchronously.
pub(super) async fn past_visible(client: &Client) -> Result<u64> {
    let end = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' + 1
        ELSE pg_current_wal_insert_lsn() - '0/0' END";
    Ok(select_one::<Place>(client, &format!("SELECT {end} AS lsn")).await?.lsn)
}

/// An array literal of OIDs.
pub(super) fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'::oid[]", oids.into_iter().map(|oid| oid.to_string()).collect::<Vec<_>>().join(","))
}
