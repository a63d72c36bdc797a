//! Prints a customer's total whenever one of their orders changes. It saves its rows in `running_total.replica`, and
//! the next run resumes from there. Needs `SOURCE_URL` and a table `orders (id, customer_id, total)`.
use mightyetl::replica::Event;
use mightyetl::{PgSource, Pipeline, Replica};

#[derive(serde::Deserialize)]
struct Order {
    id: i64,
    customer_id: i64,
    total: rust_decimal::Decimal,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = PgSource::new(std::env::var("SOURCE_URL")?).tables(["public.orders"]);
    let mut replica = Replica::saved("running_total.replica");
    let orders = replica.map("public.orders", |order: &Order| order.id);
    let spent = replica.totals(&orders, |order| (order.customer_id, order.total));
    let pipeline = Pipeline::new("running_total", source).to(replica).spawn();

    let mut events = orders.subscribe(1024);
    while let Some(event) = events.next().await {
        let mut customers: Vec<_> = match event {
            Event::Loaded(all) | Event::Lagged(all) => all.totals(&spent).iter().map(|(&id, _)| id).collect(),
            Event::Changed { old, new, .. } => old.iter().chain(&new).map(|order| order.customer_id).collect(),
        };
        customers.dedup();
        for customer in customers {
            let total = spent.get(&customer);
            println!("customer {customer}: {} orders, {} in all", total.count, total.sum);
        }
    }
    pipeline.wait().await?;
    Ok(())
}
