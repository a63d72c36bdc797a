//! Decides which instance of a pipeline is active, by a named lock.
//!
//! The holder shows the server a sign of life every second, and the server ends its session after [`LEASE`] without
//! one. A frozen process or a dead host so frees the lock, which a closed socket alone would not. An instance that
//! wakes up after that is harmless: the targets shut it out.

use std::time::Duration;

use mightyetl_core::{Context, Error, Phase, Result};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::session::{LEASE, Session};
use crate::mysql::error::Doing;

const HEARTBEAT: Duration = Duration::from_secs(1);

/// Held until it is dropped.
pub(super) struct Lock {
    shared: watch::Sender<bool>,
    lost: watch::Receiver<Option<Error>>,
    heartbeat: JoinSet<()>,
}

impl Lock {
    /// For a run that is in no other's way.
    pub(super) fn none() -> Self {
        Self { shared: watch::Sender::new(true), lost: watch::channel(None).1, heartbeat: JoinSet::new() }
    }

    /// Takes the lock, as a standby for as long as another instance has it.
    pub(super) async fn wait(session: &Session, pipeline: &Context) -> Result<Self> {
        let mut conn = connect(session).await?;
        if !try_lock(session, &mut conn, 0).await? {
            tracing::info!(pipeline = pipeline.name(), "another instance is active; waiting as its standby");
            pipeline.report(|status| status.phase = Phase::Standby);
            while !try_lock(session, &mut conn, 1).await? {}
            tracing::info!(pipeline = pipeline.name(), "taking over");
        }
        Ok(Self::keep(conn))
    }

    /// Takes the lock of a pipeline that should not be running.
    pub(super) async fn take(session: &Session) -> Result<Self> {
        let mut conn = connect(session).await?;
        // The server may need a moment to notice that an instance has just ended.
        match try_lock(session, &mut conn, 2).await? {
            true => Ok(Self::keep(conn)),
            false => Err(Error::fatal("the pipeline is running").with_remedy("stop every instance of it first")),
        }
    }

    /// Lets other instances run beside this one. The heartbeat goes on, as it also notices a dead link.
    pub(super) fn share(&self) {
        self.shared.send_replace(true);
    }

    /// Frees it before returning, so that the next attempt is not its own standby.
    pub(super) async fn release(self) {
        let Self { shared, mut heartbeat, .. } = self;
        drop(shared);
        _ = timeout(HEARTBEAT, heartbeat.join_next()).await;
    }

    /// Waits for `work`, unless the heartbeat finds the server out of reach first.
    pub(super) async fn while_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut lost = self.lost.clone();
        tokio::select! {
            biased;
            done = work => done,
            Ok(lost) = lost.wait_for(Option::is_some) => Err(lost.clone().expect("it was waited for")),
        }
    }

    fn keep(mut conn: Conn) -> Self {
        let ((shared, mut sharing), (loss, lost)) = (watch::channel(false), watch::channel(None));
        let mut heartbeat = JoinSet::new();
        heartbeat.spawn(async move {
            loop {
                let woken = timeout(HEARTBEAT, sharing.changed()).await;
                let statement = if woken.is_ok() { "DO RELEASE_ALL_LOCKS()" } else { "DO 0" };
                let answer = answered(conn.query_drop(statement)).await;
                if answer.is_err() || matches!(woken, Ok(Err(_))) {
                    loss.send_replace(answer.err());
                    break;
                }
            }
        });
        Self { shared, lost, heartbeat }
    }
}

/// Whether an instance is active. Trying the lock to find out would turn one away.
pub(super) async fn is_held(session: &Session) -> Result<bool> {
    let held = session.query(&format!("SELECT IS_USED_LOCK('{}') IS NOT NULL", name(session))).await;
    Ok(held.doing("looking for the pipeline's lock")?.contains(&true))
}

async fn connect(session: &Session) -> Result<Conn> {
    let mut conn = session.another().await?;
    answered(conn.query_drop(format!("SET wait_timeout = {}", LEASE.as_secs()))).await?;
    Ok(conn)
}

fn name(session: &Session) -> String {
    crate::mysql::source_lock(session.settings.database(), &session.pipeline)
}

async fn try_lock(session: &Session, conn: &mut Conn, seconds: u32) -> Result<bool> {
    let query = format!("SELECT GET_LOCK('{}', {seconds}) <=> 1", name(session));
    Ok(answered(conn.query_first(query)).await? == Some(true))
}

/// Puts a deadline on a request that the server answers soon unless the link is dead.
async fn answered<T>(request: impl Future<Output = mysql_async::Result<T>>) -> Result<T> {
    let silent = |_| Error::transient(format!("the server has not answered for {LEASE:?}"));
    timeout(LEASE, request).await.map_err(silent)?.doing("keeping the pipeline's lock")
}
