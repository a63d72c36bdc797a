//! Keeps a MySQL or MariaDB table in memory, and prints each order that changes.
//! Needs `SOURCE_URL`, such as `mysql://etl:secret@localhost/shop`, and a table `shop.orders (id, total)`.
use mightyetl::replica::Event;
use mightyetl::{MySqlSource, Pipeline, Replica};

#[derive(serde::Deserialize)]
struct Order {
    id: i64,
    total: rust_decimal::Decimal,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = MySqlSource::new(std::env::var("SOURCE_URL")?).tables(["shop.orders"]);
    let mut replica = Replica::new();
    let orders = replica.map("shop.orders", |order: &Order| order.id);
    let pipeline = Pipeline::new("mysql_cache", source).to(replica).spawn();

    let mut events = orders.subscribe(1024);
    while let Some(event) = events.next().await {
        match event {
            Event::Loaded(all) | Event::Lagged(all) => println!("{} orders", all.len()),
            Event::Changed { key, new: Some(order), .. } => println!("order {key} is now {}", order.total),
            Event::Changed { key, .. } => println!("order {key} is gone"),
        }
    }
    pipeline.wait().await?;
    Ok(())
}
