//! Runs jobs, each exactly once.
//!
//! A job's rows commit together with its change from running to succeeded, under the lock of its row. That alone keeps
//! a second worker from storing it again. The claim before it commits separately, so that an attempt counts even if it
//! kills the process, and such a job cannot stop every worker in turn for ever.

use std::convert::Infallible;
use std::time::Duration;

use mightyetl_core::admission::Refusal;
use tokio::time::{sleep, timeout};

use super::key::Hash;
use super::loader::write;
use super::transaction::Failure;
use super::{Jobs, Pooled};

/// Each state has a search of its own, which the index answers without sorting the backlog.
const CLAIM: &str = "
    WITH next AS (
        SELECT job_record_id AS id, attempt_count AS before FROM etl_job_records WHERE job_record_id = coalesce(
            (SELECT job_record_id FROM etl_job_records
             WHERE job_status = 'RUNNING' AND updated_at <= now() - make_interval(secs => $1)
             ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED),
            (SELECT job_record_id FROM etl_job_records WHERE job_status = 'PENDING'
             ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED)))
    UPDATE etl_job_records
    SET job_status = 'RUNNING', attempt_count = attempt_count + (before < $2)::int, updated_at = now()
    FROM next WHERE job_record_id = id RETURNING id::text, before";
const HOLD: &str = "
    SELECT request_payload, request_digest FROM etl_job_records
    WHERE job_record_id = $1::text::uuid AND job_status = 'RUNNING' FOR UPDATE";
const SUCCEED: &str = "
    UPDATE etl_job_records
    SET job_status = 'SUCCEEDED', request_payload = NULL, failure_code = NULL, updated_at = clock_timestamp()
    WHERE job_record_id = $1::text::uuid";
const BURY: &str = "
    WITH letter AS (
        INSERT INTO etl_job_dead_letters (job_record_id, request_payload, reason)
        SELECT job_record_id, request_payload, $3 FROM etl_job_records
        WHERE job_record_id = $1::text::uuid AND job_status = 'RUNNING' FOR UPDATE
        ON CONFLICT (job_record_id) DO UPDATE SET request_payload = excluded.request_payload, reason = excluded.reason
        RETURNING job_record_id)
    UPDATE etl_job_records j SET job_status = 'FAILED', failure_code = $2, request_payload = NULL, updated_at = now()
    FROM letter WHERE j.job_record_id = letter.job_record_id";

/// The settings of [`Jobs::work`].
#[derive(Clone, Debug)]
pub struct Worker {
    poll: Duration,
    lease: Duration,
    max_attempts: i32,
}

impl Default for Worker {
    fn default() -> Self {
        Self { poll: Duration::from_secs(1), lease: Duration::from_secs(5), max_attempts: 3 }
    }
}

impl Worker {
    /// How often to look for jobs while there is none: every second by default. One that comes through a clone of the
    /// same [`Jobs`] starts at once.
    pub fn poll(self, interval: Duration) -> Self {
        Self { poll: interval.max(Duration::from_millis(1)), ..self }
    }

    /// How long after its start a failed or abandoned attempt is followed by the next: 5 seconds by default, and at most
    /// a year. An attempt that is still writing is never overtaken, so this need not cover a job's run.
    pub fn lease(self, duration: Duration) -> Self {
        Self { lease: duration.min(Duration::from_hours(365 * 24)), ..self }
    }

    /// How many transient failures or crashes make a job a dead letter: 3 by default, and at least 1.
    pub fn max_attempts(self, count: u32) -> Self {
        Self { max_attempts: count.max(1).try_into().unwrap_or(i32::MAX), ..self }
    }
}

/// Why a job has failed for good.
struct Verdict {
    code: &'static str,
    reason: String,
}

impl Jobs {
    /// Runs jobs one at a time, oldest first, until it is dropped, which is safe at any moment. It outlasts outages.
    ///
    /// Any number of workers may run, in any number of processes.
    pub async fn work(&self, worker: Worker) -> Infallible {
        loop {
            match self.run_next(&worker).await {
                Ok(true) => {}
                Ok(false) => drop(timeout(worker.poll, self.arrived.notified()).await),
                Err(failure) => {
                    tracing::warn!(error = mightyetl_core::Error::from(failure).cause(), "the job worker is held up");
                    sleep(worker.poll).await;
                }
            }
        }
    }

    /// Whether there was a job to run.
    async fn run_next(&self, worker: &Worker) -> Result<bool, Failure> {
        let connection = self.loader.database.lease().await?;
        let (lease, most) = (worker.lease.as_secs_f64(), worker.max_attempts);
        let Some(claim) = connection.atomically(connection.run(CLAIM, &[&lease, &most])).await?.pop() else {
            return Ok(false);
        };
        let (id, before): (&str, i32) = (claim.try_get(0)?, claim.try_get(1)?);
        let verdict = if before >= most {
            let reason = format!("none of {before} attempts came to an end, as their workers stopped or were cut off");
            Some(Verdict { code: "etl_worker_attempts_exhausted", reason })
        } else {
            // If the commit is in doubt, the job's state will tell.
            match connection.atomically(self.store(&connection, id)).await.map_err(Failure::when_repeatable) {
                Ok(verdict) => verdict,
                Err(Failure::Failed(error)) if error.is_transient() && before + 1 < most => {
                    tracing::warn!(job = id, error = error.cause(), "a job failed and will be tried again");
                    None
                }
                Err(failure) => {
                    let refusal = Refusal::from(failure);
                    Some(Verdict { code: refusal.code().as_str(), reason: refusal.to_string() })
                }
            }
        };
        drop(connection);
        if let Some(Verdict { code, reason }) = verdict {
            let (connection, text) = (self.loader.database.lease().await?, reason.replace('\0', " "));
            connection.atomically(connection.run(BURY, &[&id, &code, &text])).await?;
            tracing::error!(job = id, code, "a job has failed for good");
        }
        Ok(true)
    }

    /// Writes the job's rows and its success, unless it has been cancelled or run since it was claimed.
    async fn store(&self, connection: &Pooled, id: &str) -> Result<Option<Verdict>, Failure> {
        let Some(job) = connection.run(HOLD, &[&id]).await?.pop() else { return Ok(None) };
        let (payload, digest): (&str, &str) = (job.try_get(0)?, job.try_get(1)?);
        if Hash::of(payload).to_string() != digest {
            let reason = "the stored payload is not the one that was submitted".to_owned();
            return Ok(Some(Verdict { code: "etl_job_integrity_failure", reason }));
        }
        let batch = self.loader.admit(payload.as_bytes()).await?;
        write(connection, &batch).await?;
        connection.run(SUCCEED, &[&id]).await?;
        Ok(None)
    }
}
