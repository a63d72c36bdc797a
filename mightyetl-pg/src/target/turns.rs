//! How the shards of a pipeline take turns to change its tables.
//!
//! Every transaction of a shard begins by taking one lock: shared to write rows, and alone to change tables. Such a
//! change has [a transaction to itself](mightyetl_core::Target::isolates), so it waits while holding nothing, where two
//! shards that had both written to a table would deadlock on altering it. With the lock, a shard sees whether another
//! has changed the tables since it last looked.

use mightyetl_core::Result;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::error::from_sql;
use crate::sql::{fingerprint, literal};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Turn {
    Shared,
    Alone,
}

pub(super) struct Turns {
    key: u64,
    /// Gives another answer whenever a table's record has been written.
    version_query: String,
    version: Option<String>,
    /// In the open transaction.
    held: Option<Turn>,
}

impl Turns {
    pub(super) fn new(pipeline: &str) -> Self {
        let version_query = format!(
            "SELECT count(*) || ' ' || sum(xmin::text::int8) FROM mightyetl.tables WHERE pipeline = {}",
            literal(pipeline)
        );
        Self { key: fingerprint(&("tables", pipeline)) >> 1, version_query, version: None, held: None }
    }

    pub(super) fn has(&self, turn: Turn) -> bool {
        self.held >= Some(turn)
    }

    /// Waits for a turn, which lasts until the transaction ends. Returns whether the tables may have changed.
    pub(super) async fn take(&mut self, client: &Client, turn: Turn) -> Result<bool> {
        let function = if turn == Turn::Alone { "pg_advisory_xact_lock" } else { "pg_advisory_xact_lock_shared" };
        // Two statements, so that the second sees what was committed during the wait.
        let answers = client.simple_query(&format!("SELECT {function}({}); {}", self.key, self.version_query)).await;
        let version = answers.map_err(from_sql)?.into_iter().rev().find_map(|answer| match answer {
            SimpleQueryMessage::Row(row) => Some(row.get(0).map(str::to_owned)),
            _ => None,
        });
        self.held = Some(turn);
        let earlier = std::mem::replace(&mut self.version, version.flatten());
        Ok(earlier != self.version)
    }

    pub(super) fn ended(&mut self) {
        self.held = None;
    }
}
