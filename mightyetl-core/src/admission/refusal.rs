//! Why a request was not carried out.

use std::fmt::{self, Display};

/// A request that was not carried out. Its text is for the Rust caller, and holds no name or value from the batch.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Refusal {
    code: Code,
    cause: String,
    record: Option<usize>,
}

impl Refusal {
    /// A refusal with this code.
    #[cold]
    pub fn new(code: Code, cause: impl Display) -> Self {
        Self { code, cause: cause.to_string(), record: None }
    }

    pub(super) fn in_record(self, index: usize) -> Self {
        Self { record: Some(index), ..self }
    }

    /// What kind of refusal it is.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The index, from 0, of the record at fault.
    pub fn record(&self) -> Option<usize> {
        self.record
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.record.map_or(Ok(()), |index| write!(f, " (record at index {index})"))
    }
}

/// The kinds of [`Refusal`]. Clients rely on their [names](Self::as_str), which never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// The body is not one strict JSON array, or an object in it repeats a name.
    InvalidJson,
    /// The idempotency key is malformed, or missing where one is needed.
    InvalidIdempotencyKey,
    /// A request with a key has no usable principal.
    PrincipalRequired,
    /// The principal has no such job.
    JobNotFound,
    /// A batch with the same principal and key is being loaded now.
    RequestInProgress,
    /// A job with the same principal and key is being submitted now.
    JobSubmissionInProgress,
    /// The body has too many bytes.
    PayloadTooLarge,
    /// The batch has too many records.
    BatchTooLarge,
    /// A record is not an object with a valid id and distinct names, or breaks a rule.
    InvalidRecord,
    /// The key was used for a batch with another body.
    KeyReused,
    /// The key was used for a job with another body.
    JobKeyReused,
    /// The database refused the batch, and would again.
    TargetFailure,
    /// Anything else.
    InternalError,
    /// A transient database error outlasted the retries.
    TargetUnavailable,
}

impl Code {
    /// Its name as an `errorCode`, such as `etl_invalid_json`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidJson => "etl_invalid_json",
            Self::InvalidIdempotencyKey => "etl_invalid_idempotency_key",
            Self::PrincipalRequired => "etl_idempotency_principal_required",
            Self::JobNotFound => "etl_job_not_found",
            Self::RequestInProgress => "etl_idempotency_request_in_progress",
            Self::JobSubmissionInProgress => "etl_job_submission_in_progress",
            Self::PayloadTooLarge => "etl_payload_too_large",
            Self::BatchTooLarge => "etl_batch_too_large",
            Self::InvalidRecord => "etl_invalid_record",
            Self::KeyReused => "etl_idempotency_key_reused",
            Self::JobKeyReused => "etl_job_submission_key_reused",
            Self::TargetFailure => "etl_target_failure",
            Self::InternalError => "etl_internal_error",
            Self::TargetUnavailable => "etl_target_unavailable",
        }
    }
}
