//! Reacts to each new or changed order, at least once. Needs `SOURCE_URL` and a table `orders (id, total)`.
use mightyetl::{PgSource, Pipeline, for_each};

#[derive(serde::Deserialize)]
struct Order {
    id: i64,
    total: rust_decimal::Decimal,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = PgSource::new(std::env::var("SOURCE_URL")?).tables(["public.orders"]);
    let react = for_each(|change| {
        if let Some(row) = change.after() {
            let order: Order = row.deserialize()?;
            println!("order {} is now {}", order.id, order.total);
        }
        Ok(())
    });
    Pipeline::new("in_your_service", source).to(react).run().await?;
    Ok(())
}
