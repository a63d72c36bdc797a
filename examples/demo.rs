//! What `scripts/demo` runs: it changes rows in a throwaway Postgres and prints the events that Kafka then holds.
use std::error::Error;
use std::time::Duration;

use mightyetl::{KafkaTarget, PgSource, Pipeline};
use mightyetl_test_servers::{Postgres, unique};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::mocking::MockCluster;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // A name of its own keeps each run apart from whatever a real broker already holds.
    let name = unique("demo");
    let topic = format!("{name}.public.orders");
    let mock;
    let brokers = match std::env::var("KAFKA_BOOTSTRAP_SERVERS") {
        Ok(brokers) if !brokers.is_empty() => {
            println!("Kafka: {brokers}");
            brokers
        }
        _ => {
            println!("Kafka: librdkafka's in-process mock broker. Set KAFKA_BOOTSTRAP_SERVERS to use a real one.");
            mock = MockCluster::new(1)?;
            mock.create_topic(&topic, 1, 1)?;
            mock.bootstrap_servers()
        }
    };
    let db = Postgres::builder().start().database();
    println!("Postgres: a throwaway server, version {}\n", db.server().version());

    let sql = |statement: &str| {
        println!("sql> {statement}");
        db.execute(statement);
    };
    let catch_up = async || {
        let source = PgSource::new(db.url()).tables(["public.orders"]);
        let target = KafkaTarget::new(&brokers).topic_prefix(&name);
        Pipeline::new(&name, source).to(target).until_caught_up().run().await
    };
    sql("CREATE TABLE orders (id int PRIMARY KEY, item text, total numeric(8,2));");
    sql("INSERT INTO orders VALUES (1, 'kettle', 39.90);");
    println!("The pipeline copies the row that is there.\n");
    catch_up().await?;
    sql("INSERT INTO orders VALUES (2, 'teapot', 24.50);");
    sql("UPDATE orders SET total = 34.90 WHERE id = 1;");
    sql("DELETE FROM orders WHERE id = 2;");
    println!("The pipeline resumes from its checkpoint in Kafka, and streams the changes.\n");
    catch_up().await?;

    println!("Read back from the topic {topic}:");
    print_topic(&brokers, &topic)
}

fn print_topic(brokers: &str, topic: &str) -> Result<(), Box<dyn Error>> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", topic)
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_committed")
        .create()?;
    let mut partitions = TopicPartitionList::new();
    for partition in consumer.fetch_metadata(Some(topic), PATIENCE)?.topics().iter().flat_map(|t| t.partitions()) {
        partitions.add_partition_offset(topic, partition.id(), Offset::Beginning)?;
    }
    consumer.assign(&partitions)?;
    let mut unfinished = partitions.count();
    while unfinished > 0 {
        match consumer.poll(PATIENCE).ok_or("Kafka did not answer")? {
            Err(KafkaError::PartitionEOF(_)) => unfinished -= 1,
            message => {
                let message = message?;
                let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                println!("\nkey   {}", text(message.key()).unwrap_or_default());
                println!("value {}", text(message.payload()).unwrap_or("null (a tombstone)".into()));
            }
        }
    }
    Ok(())
}
