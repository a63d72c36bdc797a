//! Serves `GET /orders/ID` from memory, on the address that it prints.
//! Needs `SOURCE_URL` and a table `orders (id, total)`.
use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use mightyetl::{PgSource, Pipeline, Replica};

#[derive(serde::Deserialize, serde::Serialize)]
struct Order {
    id: i64,
    total: rust_decimal::Decimal,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = PgSource::new(std::env::var("SOURCE_URL")?).tables(["public.orders"]);
    let mut replica = Replica::new();
    let orders = replica.map("public.orders", |order: &Order| order.id);
    let pipeline = Pipeline::new("live_cache", source).to(replica).spawn();
    pipeline.caught_up().await?;

    let order = move |Path(id): Path<i64>| async move { orders.get(&id).map(Json).ok_or(StatusCode::NOT_FOUND) };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("try http://{}/orders/1", listener.local_addr()?);
    let service = axum::serve(listener, axum::Router::new().route("/orders/{id}", get(order)));
    // A cache whose pipeline has failed would go stale, so the service ends with it.
    tokio::select! {
        served = service => served?,
        ended = pipeline.wait() => ended.map(drop)?,
    }
    Ok(())
}
