//! Copies `public.orders` to the topic `shop.public.orders` and follows it, exactly once, until Ctrl-C.
//! Needs `SOURCE_URL` and `KAFKA_BOOTSTRAP_SERVERS`.
use std::env;

use mightyetl::{KafkaTarget, PgSource, Pipeline};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = PgSource::new(env::var("SOURCE_URL")?).tables(["public.orders"]);
    let target = KafkaTarget::new(env::var("KAFKA_BOOTSTRAP_SERVERS")?).topic_prefix("shop");
    let pipeline = Pipeline::new("shop", source).to(target).spawn();

    tokio::select! {
        ended = pipeline.wait() => ended?,
        _ = tokio::signal::ctrl_c() => pipeline.stop().await?,
    };
    Ok(())
}
