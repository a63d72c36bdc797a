//! Stores a batch while its sender waits.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_util::future::try_join;
use mightyetl_core::admission::{Admission, Admitted, Code, Refusal};
use tokio::sync::OnceCell;

use super::key::Hash;
use super::transaction::{Failure, repeat, retry};
use super::{Database, Pooled};

/// A larger body would keep other tasks off the runtime's thread for many milliseconds.
const ADMIT_IN_PLACE: usize = 1024 * 1024;

const FIND: &str = "SELECT request_digest, response_body FROM etl_idempotency_records WHERE idempotency_key_hash = $1";
const RECORD: &str =
    "INSERT INTO etl_idempotency_records (idempotency_key_hash, request_digest, response_body) VALUES ($1, $2, $3)";

/// Stores each batch in `processed_data` in one transaction, a row for each record, in their order.
///
/// A transient failure is tried three times in all, a second apart, and then gives [`Code::TargetUnavailable`].
#[derive(Clone)]
pub struct Loader {
    pub(super) database: Database,
    admission: Admission,
}

/// A stored batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// A line `Processed: <id>` for each record.
    pub response: String,
    /// Whether the batch had been stored under its key before.
    pub replayed: bool,
}

impl Loader {
    /// Loads what `admission` admits. [`Database::migrate`] makes the tables.
    pub fn new(database: Database, admission: Admission) -> Self {
        Self { database, admission }
    }

    /// Stores a batch, however often it has been stored before.
    ///
    /// If the connection is lost during the commit, the batch is not tried again, and the refusal is
    /// [`Code::InternalError`]. After any other refusal, nothing is stored.
    pub async fn load(&self, body: &[u8]) -> Result<Loaded, Refusal> {
        let batch = self.admit(body).await?;
        if !batch.is_empty() {
            retry(|| async {
                let connection = self.database.lease().await?;
                connection.atomically(write(&connection, &batch)).await
            })
            .await?;
        }
        Ok(Loaded { response: batch.response(), replayed: false })
    }

    /// Stores a batch unless this principal has already stored it under this key, which may be in double quotes.
    ///
    /// The call can be repeated after any refusal, cancellation or crash. While it runs, another with the same principal
    /// and key gets [`Code::RequestInProgress`]; afterwards, one with another body gets [`Code::KeyReused`].
    pub async fn load_once(&self, principal: &str, key: &str, body: &[u8]) -> Result<Loaded, Refusal> {
        if body.is_empty() {
            return Err(Refusal::new(Code::InvalidJson, "the body is empty; send a JSON array"));
        }
        let request = Hash::of_request(principal, key)?;
        self.admission.check_size(body)?;
        let (lock, request, digest) = (request.lock(), request.to_string(), Hash::of(body).to_string());
        // Admitted only after the ledger is read: a replay stands even if the rules have changed since.
        let batch = OnceCell::new();
        let attempt = || async {
            let connection = self.database.lease().await?;
            let work = async {
                if let Some(row) = connection.lock_and_find((lock, Code::RequestInProgress), FIND, &[&request]).await? {
                    if row.try_get::<_, &str>(0)? != digest {
                        let cause = "this key was used for another body; use a new key for each batch";
                        return Err(Refusal::new(Code::KeyReused, cause).into());
                    }
                    return Ok(Loaded { response: row.try_get(1)?, replayed: true });
                }
                let batch = batch.get_or_try_init(|| self.admit(body)).await?;
                let response = batch.response();
                let record = connection.prepared(RECORD).await?;
                let record = async { Ok(connection.execute(&record, &[&request, &digest, &response]).await?) };
                try_join(record, write(&connection, batch)).await?;
                Ok(Loaded { response, replayed: false })
            };
            connection.atomically(work).await
        };
        Ok(repeat(attempt).await?)
    }

    pub(super) async fn admit(&self, body: &[u8]) -> Result<Admitted, Refusal> {
        self.admission.check_size(body)?;
        // A rule of the application's that panics on one job must not end the worker.
        let admitted = if body.len() <= ADMIT_IN_PLACE {
            catch_unwind(AssertUnwindSafe(|| self.admission.admit(body))).ok()
        } else {
            let (admission, body) = (self.admission.clone(), body.to_vec());
            tokio::task::spawn_blocking(move || admission.admit(&body)).await.ok()
        };
        admitted.unwrap_or_else(|| Err(Refusal::new(Code::InternalError, "a rule panicked")))
    }
}

/// Writes a batch's rows, in their order.
///
/// COPY takes the server half as long again for a thousand rows, and would pass over a table's rules.
pub(super) async fn write(connection: &Pooled, batch: &Admitted) -> Result<(), Failure> {
    let rows: Vec<_> = batch.rows().collect();
    connection.run("INSERT INTO processed_data (data) SELECT pg_catalog.unnest($1::text[])", &[&rows]).await?;
    Ok(())
}
