//! What Postgres says of a replication slot.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::postgres::{Connection, Settings};
use crate::{Error, Result};

/// The status must come even if the database is silent.
const PATIENCE: Duration = Duration::from_secs(2);

const QUERY: &str = "SELECT json_build_object('slotName', slot_name, 'available', true, 'found', true,
        'plugin', plugin, 'slotType', slot_type, 'active', active,
        'restartLsn', restart_lsn, 'confirmedFlushLsn', confirmed_flush_lsn,
        'restartLagBytes', log_end - restart_lsn, 'flushLagBytes', log_end - confirmed_flush_lsn)::text
    FROM pg_catalog.pg_replication_slots,
        (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END AS log_end) l
    WHERE slot_name = $1";

/// Asks over one connection, however many callers there are.
pub(super) struct Slots {
    settings: Settings,
    connection: Mutex<Option<Connection>>,
}

impl Slots {
    pub(super) fn new(url: &str) -> Result<Self> {
        Ok(Self { settings: Settings::parse(url)?, connection: Mutex::default() })
    }

    /// The `replicationSlot` of the status.
    pub(super) async fn describe(&self, slot: &str) -> Value {
        let silent = |_| Err(Error::transient(format!("the database has not answered for {PATIENCE:?}")));
        match timeout(PATIENCE, self.find(slot)).await.unwrap_or_else(silent) {
            Ok(Some(found)) => found,
            Ok(None) => json!({
                "slotName": slot, "available": true, "found": false, "active": false,
                "message": "the slot does not exist; a start creates it",
            }),
            Err(error) => json!({
                "slotName": slot, "available": false, "found": false, "error": "query_failed", "message": error.cause(),
            }),
        }
    }

    async fn find(&self, slot: &str) -> Result<Option<Value>> {
        let mut kept = self.connection.lock().await;
        // It is put back only after an answer, so one that has gone silent is not asked again.
        let connection = match kept.take().filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => self.settings.connect().await?,
        };
        let row = connection.query_opt(QUERY, &[&slot]).await.map_err(Error::transient)?;
        *kept = Some(connection);
        row.map(|row| serde_json::from_str(row.get(0))).transpose().map_err(Error::fatal)
    }
}
