//! Keeps `orders` in a map for the case `map`: `mightyetl-bench-map URL INSERTS [FILE]`.
//!
//! It prints a line when it starts, one when the map is ready, one with the time at which each insert was visible, and
//! one with the reads a second of one thread during the updates that follow. After each it waits for a line of input.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant, UNIX_EPOCH};

use mightyetl_core::replica::Event;
use mightyetl_core::{Pipeline, Replica};
use mightyetl_pg::PgSource;

const READ_TIME: Duration = Duration::from_secs(4);

#[derive(serde::Deserialize)]
#[allow(dead_code, reason = "the fields are there to take up memory")]
struct Order {
    id: i64,
    customer_id: i32,
    status: String,
    amount: rust_decimal::Decimal,
    note: String,
    attrs: String,
    created_at: String,
    paid: bool,
}

fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    println!("{line}");
    std::io::stdin().read_line(&mut String::new()).map(drop)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, inserts, file @ ..] = &arguments[..] else { return Err("scripts/bench runs this program".into()) };
    say("started")?;
    let mut replica = file.first().map_or_else(Replica::new, Replica::saved);
    let orders = replica.map("public.orders", |order: &Order| order.id);
    let pipeline = Pipeline::new("map", PgSource::new(url).tables(["public.orders"])).to(replica).spawn();
    pipeline.caught_up().await?;
    let mut events = orders.subscribe(1 << 16);
    let Some(Event::Loaded(existing)) = events.next().await else { return Err("the map is not ready".into()) };
    let rows = existing.len() as u64;
    drop(existing);
    say(rows)?;

    let mut visible = Vec::new();
    for id in 1..=inserts.parse()? {
        assert!(matches!(events.next().await, Some(Event::Changed { key, .. }) if key == id), "an insert is missing");
        assert!(orders.get(&id).is_some());
        visible.push(UNIX_EPOCH.elapsed()?.as_secs_f64());
    }
    say(format!("{visible:?}"))?;

    events.next().await;
    drop(events);
    let (start, mut reads) = (Instant::now(), 0_u64);
    while start.elapsed() < READ_TIME {
        for _ in 0..1000 {
            reads += 1;
            let id = -1 - (reads * 104_729 % rows) as i64;
            black_box(orders.get(&id).ok_or("a row is missing")?.amount);
        }
    }
    say(reads as f64 / start.elapsed().as_secs_f64())?;
    pipeline.stop().await?;
    Ok(())
}
