//! The server's named locks, each of which lasts as long as the session that took it.

use std::time::Duration;

use mightyetl_core::{Error, Result};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_128;

use crate::mysql::error::{Doing, classify, code};

const TAKEOVER_PATIENCE: Duration = Duration::from_secs(10);
/// How many instances can help with a copy.
const SEATS: u32 = 64;
const TURNS: [&str; 2] = ["turn of rows", "turn of tables"];
const NO_SUCH_SESSION: u16 = 1094;
const NOT_ITS_OWNER: u16 = 1095;

/// The locks of one pipeline, or of one of its shards, in one database.
pub(super) struct Locks {
    pub(super) database: String,
    pub(super) pipeline: String,
}

impl Locks {
    /// A name has at most 64 characters, and holds for the whole server.
    fn name(&self, purpose: &str) -> String {
        format!("'mightyetl {:032x}'", xxh3_128([&self.database, &self.pipeline, purpose].join("\0").as_bytes()))
    }

    /// Takes the lock for writing rows, and ends the older writer and its partners. Merely waiting would leave us
    /// behind a frozen process.
    pub(super) async fn take_rows(&self, conn: &mut Conn) -> Result<()> {
        self.take_over(conn, "rows").await?;
        self.dismiss(conn).await
    }

    /// Takes the lock for DDL, which the server goes on with after its client has died.
    pub(super) async fn take_tables(&self, conn: &mut Conn) -> Result<()> {
        self.take_over(conn, "tables").await
    }

    /// Waits until no other shard is changing tables. Both sessions hold the turn, as the server goes on with either's
    /// statement after the client has died.
    pub(super) async fn take_turn(&self, sessions: [&mut Conn; 2]) -> Result<()> {
        for (conn, purpose) in sessions.into_iter().zip(TURNS) {
            // Short waits, so that the session of a client that has gone does not stay in the queue.
            while !self.take_within(conn, purpose, 1).await? {}
        }
        Ok(())
    }

    pub(super) async fn end_turn(&self, sessions: [&mut Conn; 2]) -> Result<()> {
        for (conn, purpose) in sessions.into_iter().zip(TURNS) {
            self.let_go(conn, purpose).await?;
        }
        Ok(())
    }

    async fn take_over(&self, conn: &mut Conn, purpose: &str) -> Result<()> {
        while !self.take(conn, purpose).await? {
            end_holders(conn, &[self.name(purpose)]).await?;
        }
        Ok(())
    }

    pub(super) async fn open_door(&self, conn: &mut Conn) -> Result<()> {
        // A session can hold a lock many times over.
        self.let_go(conn, "door").await?;
        self.take_over(conn, "door").await
    }

    pub(super) async fn dismiss(&self, conn: &mut Conn) -> Result<()> {
        self.let_go(conn, "door").await?;
        // An older writer's locks end one by one.
        end_holders(conn, &[self.name("door")]).await?;
        end_holders(conn, &(0..SEATS).map(|seat| self.name(&format!("seat {seat}"))).collect::<Vec<_>>()).await
    }

    /// Takes a seat, and says whether there was one and the door is open.
    pub(super) async fn enter(&self, conn: &mut Conn) -> Result<bool> {
        for seat in 0..SEATS {
            if self.take(conn, &format!("seat {seat}")).await? {
                return Ok(!holders(conn, &[self.name("door")]).await?.is_empty());
            }
        }
        Ok(false)
    }

    pub(super) async fn claim(&self, conn: &mut Conn, lane: &str) -> Result<bool> {
        self.take(conn, &format!("lane {lane}")).await
    }

    pub(super) async fn release(&self, conn: &mut Conn, lane: &str) -> Result<()> {
        self.let_go(conn, &format!("lane {lane}")).await
    }

    async fn take(&self, conn: &mut Conn, purpose: &str) -> Result<bool> {
        self.take_within(conn, purpose, 0).await
    }

    async fn take_within(&self, conn: &mut Conn, purpose: &str, seconds: u32) -> Result<bool> {
        let taken = conn.query_first(format!("SELECT GET_LOCK({}, {seconds}) <=> 1", self.name(purpose))).await;
        Ok(taken.doing("taking a lock")? == Some(true))
    }

    async fn let_go(&self, conn: &mut Conn, purpose: &str) -> Result<()> {
        conn.query_drop(format!("DO RELEASE_LOCK({})", self.name(purpose))).await.doing("releasing a lock")
    }
}

async fn holders(conn: &mut Conn, names: &[String]) -> Result<Vec<u64>> {
    let asked: Vec<_> = names.iter().map(|name| format!("IS_USED_LOCK({name})")).collect();
    let listed = conn.query_first::<String, _>(format!("SELECT CONCAT_WS(' ', '', {})", asked.join(", "))).await;
    Ok(listed.doing("looking for locks")?.unwrap_or_default().split(' ').filter_map(|id| id.parse().ok()).collect())
}

/// Ends the sessions that hold these locks, and waits until they are gone.
async fn end_holders(conn: &mut Conn, names: &[String]) -> Result<()> {
    let deadline = Instant::now() + TAKEOVER_PATIENCE;
    loop {
        let sessions = holders(conn, names).await?;
        if sessions.is_empty() {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(Error::transient("the session of another instance of the pipeline has not ended yet"));
        }
        for id in sessions {
            conn.query_drop(format!("KILL {id}")).await.or_else(|error| match code(&error) {
                Some(NO_SUCH_SESSION) => Ok(()),
                Some(NOT_ITS_OWNER) => {
                    Err(Error::transient("another instance of the pipeline writes to the target, as another user")
                        .with_remedy("stop it, or run both as one user"))
                }
                _ => Err(classify(error)),
            })?;
        }
        sleep(Duration::from_millis(10)).await;
    }
}
