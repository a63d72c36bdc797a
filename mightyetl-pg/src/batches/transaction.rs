//! Transactions, and which of their failures may be tried again.
//!
//! COMMIT is sent only once all the work has been answered. One statement that commits by itself would save a round
//! trip, but then any stale connection would leave the outcome in doubt, and not only one lost during the commit.

use std::time::Duration;

use futures_util::future::try_join;
use mightyetl_core::Error;
use mightyetl_core::admission::{Code, Refusal};
use tokio_postgres::Row;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::ToSql;

use super::Pooled;
use crate::error::from_sql;

const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_secs(1);

pub(super) type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Why a transaction is not known to have committed.
pub(super) enum Failure {
    /// The request is at fault.
    Refused(Refusal),
    /// No connection came free. Trying again at once would only add to the load.
    Busy(Error),
    /// Nothing was stored.
    Failed(Error),
    /// It may have committed.
    InDoubt(Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        // A failover leaves the server read-only for a while.
        let passes = error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION);
        let error = from_sql(error);
        Self::Failed(if passes { Error::transient(error.cause()) } else { error })
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => Self::record(refusal),
            Failure::Busy(error) | Failure::Failed(error) | Failure::InDoubt(error) => error,
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal,
            Failure::Failed(error) if !error.is_transient() => Self::new(Code::TargetFailure, error.to_string()),
            Failure::Failed(error) | Failure::Busy(error) => Self::new(Code::TargetUnavailable, error.to_string()),
            // Clients retry `TargetUnavailable`, which could store the rows twice.
            Failure::InDoubt(error) => {
                let error = error.context("the batch may or may not have been stored");
                let remedy = "look for its rows before sending it again; a batch with a key can always be sent again";
                Self::new(Code::InternalError, error.with_remedy(remedy).to_string())
            }
        }
    }
}

impl Failure {
    /// For work that finds out by itself whether it has been done, a doubt is one more transient failure.
    pub(super) fn when_repeatable(self) -> Self {
        match self {
            Self::InDoubt(error) => Self::Failed(Error::transient(error.cause())),
            other => other,
        }
    }
}

/// Makes further attempts after a transient failure that is known to have stored nothing.
pub(super) async fn retry<T, F>(attempt: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    for _ in 1..ATTEMPTS {
        match attempt().await {
            Err(Failure::Failed(error)) if error.is_transient() => {
                tracing::warn!(error = error.cause(), "a transaction failed and will be tried again");
            }
            outcome => return outcome,
        }
        tokio::time::sleep(PAUSE).await;
    }
    attempt().await
}

/// Like [`retry`], for work that does no harm when it is done twice.
pub(super) async fn repeat<T, F>(attempt: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    retry(|| async { attempt().await.map_err(Failure::when_repeatable) }).await
}

impl Pooled {
    /// Runs `work`, which uses this connection, in a transaction. Its first statement travels with the BEGIN.
    pub(super) async fn atomically<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.set_settled(false);
        // At any stricter level, what is read after a lock would be from before it.
        let begin = async {
            self.batch_execute("BEGIN ISOLATION LEVEL READ COMMITTED").await.map_err(|error| {
                // The statement behind a refused BEGIN commits by itself.
                if is_refusal(&error) { Failure::InDoubt(from_sql(error)) } else { error.into() }
            })
        };
        let outcome = match try_join(begin, work).await {
            Ok(((), value)) => match self.batch_execute("COMMIT").await {
                Ok(()) => Ok(value),
                Err(error) if is_refusal(&error) => Err(error.into()),
                Err(error) => Err(Failure::InDoubt(from_sql(error))),
            },
            Err(failure) => {
                // Waited for, so that the caller's next request does not meet the locks of this one.
                if self.batch_execute("ROLLBACK").await.is_err() {
                    self.spoil();
                }
                Err(failure)
            }
        };
        match outcome {
            Ok(_) | Err(Failure::Refused(_)) => self.set_settled(true),
            // The server may have become a standby, or the statements may be for tables that have changed.
            Err(_) => self.spoil(),
        }
        outcome
    }

    /// The rows of a prepared statement.
    pub(super) async fn run(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, Failure> {
        Ok(self.query(&self.prepared(sql).await?, parameters).await?)
    }

    /// Takes an advisory lock until the transaction ends, and then looks a row up, in one round trip.
    ///
    /// They are two statements because one would read from before the last holder's commit.
    pub(super) async fn lock_and_find(
        &self,
        (lock, busy): (i64, Code),
        sql: &'static str,
        parameters: Parameters<'_>,
    ) -> Result<Option<Row>, Failure> {
        let take = self.prepared("SELECT pg_catalog.pg_try_advisory_xact_lock($1)").await?;
        let find = self.prepared(sql).await?;
        let (taken, found) = try_join(self.query_one(&take, &[&lock]), self.query_opt(&find, parameters)).await?;
        if !taken.try_get::<_, bool>(0)? {
            return Err(Refusal::new(busy, "another request with this key is in progress; try again shortly").into());
        }
        Ok(found)
    }
}

/// Whether the server turned a statement down and went on, which it never does once it has committed.
fn is_refusal(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some_and(|error| error.parsed_severity() == Some(Severity::Error))
}
