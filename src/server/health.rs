//! Whether the database is there, and the actuator endpoints.
//!
//! One task asks the database, on a connection of its own. So strangers cannot make the service query it, and a busy
//! pool does not pass for an outage.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::capture::Capture;
use crate::postgres::batches::Database;
use crate::postgres::{Connection, Settings};
use crate::{Error, Result};

const ASK_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Unknown,
    /// The tables are yet to be created.
    Unprepared,
    Up,
    Down,
}

#[derive(Clone)]
pub(super) struct Health(watch::Receiver<Condition>);

impl Health {
    /// The future migrates the database once it is there, and then watches it for good.
    pub(super) fn new(settings: Settings, database: Database) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = watch::channel(Condition::Unknown);
        (Self(receiver), monitor(settings, database, sender))
    }

    pub(super) fn is_migrated(&self) -> bool {
        matches!(*self.0.borrow(), Condition::Up | Condition::Down)
    }

    fn is_up(&self) -> bool {
        let is_watched = self.0.has_changed().is_ok();
        is_watched && *self.0.borrow() == Condition::Up
    }

    /// Waits a little for the first attempt to migrate, so that a healthy service never starts with a 503.
    pub(super) async fn first_attempt(mut self) {
        _ = timeout(ANSWER_WITHIN, self.0.wait_for(|&condition| condition != Condition::Unknown)).await;
    }

    pub(super) async fn migrated(mut self) {
        _ = self.0.wait_for(|condition| matches!(condition, Condition::Up | Condition::Down)).await;
    }

    pub(super) fn routes(&self, capture: Capture) -> Router {
        let (all, ready) = (self.clone(), self.clone());
        let info = json!({ "app": { "name": "mightyETL", "version": env!("CARGO_PKG_VERSION") } });
        liveness()
            .route("/actuator/health", get(move || async move { report(all.is_up() && capture.is_healthy()) }))
            .route("/actuator/health/readiness", get(move || async move { report(ready.is_up()) }))
            .route("/actuator/info", get(|| async { Json(info) }))
    }
}

/// A busy service answers this too, or it would be restarted for being busy.
pub(super) fn liveness() -> Router {
    Router::new().route("/actuator/health/liveness", get(|| async { report(true) }))
}

fn report(up: bool) -> impl IntoResponse {
    let (code, status) = if up { (StatusCode::OK, "UP") } else { (StatusCode::SERVICE_UNAVAILABLE, "DOWN") };
    (code, Json(json!({ "status": status })))
}

async fn monitor(settings: Settings, database: Database, condition: watch::Sender<Condition>) {
    let (mut connection, mut migrated, mut last_failure) = (None, false, None);
    loop {
        let answer = if migrated { ping(&settings, &mut connection).await } else { migrate(&database).await };
        migrated |= answer.is_ok();
        let failure = answer.err().map(|error| error.to_string());
        match &failure {
            _ if failure == last_failure => {}
            Some(failure) => tracing::warn!("the database cannot be used, and is tried every second: {failure}"),
            None => tracing::info!("the database is ready"),
        }
        condition.send_replace(match (migrated, &failure) {
            (false, _) => Condition::Unprepared,
            (true, Some(_)) => Condition::Down,
            (true, None) => Condition::Up,
        });
        last_failure = failure;
        sleep(ASK_EVERY).await;
    }
}

/// The database may have a `users` table of another kind, which should cost the stored accounts and nothing else.
async fn migrate(database: &Database) -> Result<()> {
    database.migrate_batches().await?;
    match database.migrate().await {
        Err(error) if !error.is_transient() => {
            tracing::warn!("only the administrator from the settings can sign in: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}

async fn ping(settings: &Settings, kept: &mut Option<Connection>) -> Result<()> {
    let attempt = async {
        *kept = Some(match kept.take() {
            Some(connection) if connection.batch_execute("").await.is_ok() => connection,
            _ => settings.connect().await?,
        });
        Ok(())
    };
    timeout(ANSWER_WITHIN, attempt).await.unwrap_or_else(|_| Err(Error::transient("it does not answer")))
}
