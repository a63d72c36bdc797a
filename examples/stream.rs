//! Takes changes as a stream, and acknowledges each batch once it is done with. Needs `SOURCE_URL`.
use mightyetl::{PgSource, Pipeline};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut deliveries = Pipeline::new("stream", PgSource::new(std::env::var("SOURCE_URL")?)).stream();
    while let Some(delivery) = deliveries.next().await {
        let delivery = delivery?;
        for change in delivery.iter() {
            println!("{} in {}", change.op().as_str(), change.table().name);
        }
        delivery.ack(); // Without this, the batch comes again.
    }
    Ok(())
}
