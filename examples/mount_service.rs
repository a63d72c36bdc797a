//! Mounts the service in an application, with a rule and a route of its own.
//!
//! Needs `PGHOST`, `PGDATABASE`, `PGUSER`, `PGPASSWORD` and `SPRING_SECURITY_USER_PASSWORD`.
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use mightyetl::server::{Config, Principal, Service};
use mightyetl::{Rules, registry};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config::from_env()?.with("mightyetl.cdc.autostart", "false");
    let service = Service::start_with_rules(config, registry(), Rules::standard().upper("country")).await?;

    let hello = Router::new().route("/hello", get(async |caller: Principal| format!("Hello, {}", caller.name)));
    let app = service.auth().guard(hello).nest("/etl", service.router());

    let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
    println!("POST batches to http://127.0.0.1:8080/etl/api/etl/process");
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    service.stop().await;
    Ok(())
}
