//! Errors as RFC 9457 problems. Their texts are constants, so nothing of a request or of the database can leak.

use axum::extract::{OriginalUri, Request};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::admission::{Code, Refusal};

/// An error for a handler to return. [`render`] writes its body, which needs the request's path.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    status: StatusCode,
    code: &'static str,
    detail: &'static str,
}

impl Problem {
    pub(super) const TIMEOUT: Self =
        Self::new(StatusCode::REQUEST_TIMEOUT, "etl_request_timeout", "The request's body arrived too slowly.");

    pub(super) const fn new(status: StatusCode, code: &'static str, detail: &'static str) -> Self {
        Self { status, code, detail }
    }

    /// The whole response, for a request to the path `instance`.
    pub(super) fn at(self, instance: &str) -> Response {
        let body = serde_json::json!({
            "type": format!("urn:mightyetl:problem:{}", self.code.replace('_', "-")),
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "detail": self.detail,
            "instance": instance,
            "errorCode": self.code,
        });
        let headers = [(CONTENT_TYPE, "application/problem+json"), (CACHE_CONTROL, "no-store")];
        let mut response = (self.status, headers, body.to_string()).into_response();
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}

impl From<Code> for Problem {
    fn from(code: Code) -> Self {
        let (status, detail) = match code {
            Code::InvalidJson => (400, "The body must be one JSON array in UTF-8, with no member name repeated."),
            Code::InvalidIdempotencyKey => {
                (400, "Send one Idempotency-Key of 16 to 128 letters, digits, dots, colons, hyphens or underscores.")
            }
            Code::PrincipalRequired => (401, "This request needs a signed-in user with a name of 1 to 512 characters."),
            Code::JobNotFound => (404, "You have no job with this id."),
            Code::RequestInProgress | Code::JobSubmissionInProgress => {
                (409, "A request with this key is running. Send it again shortly.")
            }
            Code::PayloadTooLarge => (413, "The body has more bytes than the service takes. Split the batch."),
            Code::BatchTooLarge => (413, "The batch has more records than the service takes. Split it."),
            Code::InvalidRecord => (
                422,
                "Each record must be an object with a valid string id, member names that differ in more than case, \
                 and values that the rules accept, such as a decimal amount. Nothing was stored.",
            ),
            Code::KeyReused | Code::JobKeyReused => (422, "This key was used with another body. Use a new key."),
            Code::TargetFailure => (500, "The database refused the request. The service's log has the cause."),
            Code::TargetUnavailable => {
                (503, "The service is busy or cannot reach its database. Send the request again shortly.")
            }
            _ => (500, "The request failed. The service's log has the cause."),
        };
        Self::new(StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), code.as_str(), detail)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let problem = Self::from(refusal.code());
        match problem.status.is_server_error() {
            true => tracing::warn!("{}: {refusal}", problem.code),
            false => tracing::debug!("{}: {refusal}", problem.code),
        }
        problem
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

/// Middleware that completes the problems returned beneath it.
pub(super) async fn render(request: Request, next: Next) -> Response {
    let uri = request.extensions().get::<OriginalUri>().map_or(request.uri(), |original| &original.0).clone();
    let response = next.run(request).await;
    match response.extensions().get::<Problem>() {
        Some(problem) => problem.at(uri.path()),
        None => response,
    }
}
