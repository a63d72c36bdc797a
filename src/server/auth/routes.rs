//! `POST /auth/signup` and `POST /auth/signin`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::accounts::{self, ADMIN, USER};
use super::credentials::{Caller, Login, MAX_BYTES};
use super::{Denial, Gate, passwords, patiently};

const BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn router(gate: Arc<Gate>) -> Router {
    Router::new()
        .route("/auth/signin", post(sign_in))
        .route("/auth/signup", post(sign_up))
        .layer(DefaultBodyLimit::max(MAX_BYTES))
        .with_state(gate)
}

async fn sign_in(State(gate): State<Arc<Gate>>, request: Parts, body: Body) -> Result<impl IntoResponse, Denial> {
    let login: Login = read(&request, body).await?;
    let token = patiently(gate.sign_in(&Caller::of(&request), &login)).await?;
    let answer = json!({ "token": token, "tokenType": "Bearer", "expiresIn": gate.tokens.lifetime });
    Ok(([(CACHE_CONTROL, "no-store")], Json(answer)))
}

#[derive(Deserialize)]
struct SignUp {
    username: String,
    password: String,
    #[serde(default)]
    roles: Vec<String>,
}

async fn sign_up(State(gate): State<Arc<Gate>>, request: Parts, body: Body) -> Result<impl IntoResponse, Denial> {
    let is_anonymous = gate.open_signup && !request.headers.contains_key(AUTHORIZATION);
    let by_admin = !is_anonymous && gate.identify(&request).await?.is_admin;
    if !by_admin && !gate.open_signup {
        return Err(Denial::NotAdmin);
    }

    let SignUp { username, password, roles } = read(&request, body).await?;
    if roles.iter().any(|role| role != USER && role != ADMIN) {
        return Err(Denial::Unacceptable("The roles are ROLE_USER and ROLE_ADMIN."));
    }
    let roles: &[_] = match (roles.iter().any(|role| role == ADMIN), by_admin) {
        (false, _) => &[USER],
        (true, true) => &[USER, ADMIN],
        (true, false) => return Err(Denial::NotAdmin),
    };
    accounts::check_new(&username)?;
    passwords::check_new(&password)?;
    if !by_admin {
        gate.throttle.sign_up(Caller::of(&request).network)?;
    }

    let _place = gate.waiting.try_acquire().map_err(|_| Denial::Unavailable)?;
    patiently(async {
        let hash = gate.hasher.core().await?.hash(password).await?;
        gate.accounts.create(&username, &hash, roles).await
    })
    .await?;
    Ok((StatusCode::CREATED, Json(json!({ "username": username, "roles": roles }))))
}

async fn read<T: DeserializeOwned>(request: &Parts, body: Body) -> Result<T, Denial> {
    let bytes = Bytes::from_request(Request::from_parts(request.clone(), body), &());
    let bytes = tokio::time::timeout(BODY_TIMEOUT, bytes).await.map_err(|_| Denial::SlowBody)?;
    let bytes = bytes.map_err(|refusal| match refusal.status() {
        StatusCode::PAYLOAD_TOO_LARGE => Denial::LargeBody,
        _ => Denial::MalformedBody,
    })?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|_| Denial::MalformedBody)
}
