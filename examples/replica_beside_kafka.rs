//! Keeps a Postgres replica of `public.orders` and a Kafka topic of its changes, from one slot, until Ctrl-C.
//! Needs `SOURCE_URL`, `TARGET_URL` and `KAFKA_BOOTSTRAP_SERVERS`.
use std::env;

use mightyetl::{KafkaTarget, PgSource, PgTarget, Pipeline};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = PgSource::new(env::var("SOURCE_URL")?).tables(["public.orders"]);
    let replica = PgTarget::new(env::var("TARGET_URL")?);
    let topics = KafkaTarget::new(env::var("KAFKA_BOOTSTRAP_SERVERS")?).topic_prefix("shop");
    // Each target keeps its own checkpoint, so each gets every change exactly once.
    let pipeline = Pipeline::new("replica_beside_kafka", source).to(replica).to(topics).spawn();

    tokio::select! {
        ended = pipeline.wait() => ended?,
        _ = tokio::signal::ctrl_c() => pipeline.stop().await?,
    };
    Ok(())
}
