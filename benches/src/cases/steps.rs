//! `steps`: what each step adds to a row, in nanoseconds, in a pipeline that reads from memory and writes nowhere.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use mightyetl_core::steps::*;
use mightyetl_core::{
    Batch, Column, Feed, Op, Pipeline, Result, Resume, Source, Table, TableName, Type, async_trait, for_each_batch,
};

use crate::report::Sample;
use crate::workload::Workload;
use crate::{Bench, Case};

const BATCH_ROWS: u64 = 2000;
const ROWS: u64 = 500 * BATCH_ROWS;

type Steps = fn(Pipeline) -> Pipeline;

macro_rules! cases {
    ($($name:literal => $($step:expr),+;)*) => {
        pub const WORKLOADS: &[Workload] = &[$(Workload::backlog($name, &[], ROWS)),*];
        const STEPS: &[(&str, Steps)] = &[$(($name, |pipeline| pipeline$(.transform($step))+)),*];
    };
}

cases! {
    "select" => Select::new(["id", "name", "amount"]);
    "drop" => DropColumns::new(["email"]);
    "rename" => rename();
    "key" => Key::new(["id"]);
    "filter" => Filter::new().column("language", Condition::new().allowed(["deu", "eng"]));
    "cast" => cast();
    "compute" => Compute::new().column("contact", "{{ name }} <{{ email }}>".parse().expect("a template"));
    "rules" => Rules::standard();
    "locale-number" => Locale::new().from("de").number("price");
    "locale-zone" => Locale::new().timestamp("created").from_zone("Europe/Berlin");
    "locale-language" => Locale::new().language("language").code("deu", "de").code("eng", "en");
    "mask-hash" => Mask::new().hash("email").key("0123456789abcdef");
    "mask-redact" => Mask::new().redact("email");
    "validate" => validate();
    "validate-pattern" => Validate::new().column("email", Condition::new().pattern(r"[^@ ]+@[^@ ]+\.[a-z]+"));
    "three-fused" => rename(), cast(), validate();
}

fn rename() -> Rename {
    Rename::new().column("name", "customer")
}

fn cast() -> Cast {
    Cast::new()
        .column("id", Type::Int64)
        .column("amount", Type::Decimal(None))
        .column("created", Type::Timestamp { precision: 6 })
}

fn validate() -> Validate {
    Validate::new()
        .column("email", Condition::new().required())
        .column("amount", Condition::new().min(0).max(1_000_000))
}

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Steps).filter(|_| !bench.options.only_peers) {
        let (_, steps) = STEPS.iter().find(|(name, _)| *name == workload.name).expect("every workload has steps");
        let samples = (0..bench.options.runs).map(|_| {
            let result = (seconds(*steps) - seconds(|pipeline| pipeline)) * 1e9 / ROWS as f64;
            Sample { result, cpu_s: f64::NAN, rss_mib: f64::NAN, postgres_cpu_s: f64::NAN, target_cpu_s: f64::NAN }
        });
        bench.report.add("steps", workload.name, None, [Sample::median(&samples.collect::<Vec<_>>()), None]);
    }
}

fn seconds(steps: Steps) -> f64 {
    let arrived = Arc::new(AtomicUsize::new(0));
    let counter = arrived.clone();
    let target = for_each_batch(move |batch: &Batch| {
        counter.fetch_add(batch.len(), Ordering::Relaxed);
        async { Ok(()) }
    });
    let state = tempfile::tempdir().expect("a temporary folder");
    let pipeline = steps(Pipeline::new("steps", Repeated(rows())).state(state.path())).to(target);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let started = Instant::now();
    runtime.block_on(pipeline.run()).expect("no row is rejected");
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(arrived.load(Ordering::Relaxed) as u64, ROWS);
    seconds
}

/// Rows as a CSV file gives them: text, without a key.
fn rows() -> Batch {
    let columns =
        ["id", "name", "email", "amount", "price", "created", "language"].map(|name| Column::new(name, Type::Text));
    let (table, mut batch) = (Arc::new(Table::new(TableName::new("", "orders"), columns)), Batch::new("rows"));
    for n in 0..BATCH_ROWS {
        let cells = [
            (n * 7919).to_string(),
            format!("Customer {n}"),
            format!("user{n}@example.com"),
            format!("{}.{:02}", n * 37, n % 100),
            format!("{}.{:03},50", n % 9 + 1, n % 1000),
            format!("2024-{:02}-{:02} 12:{:02}:00", n % 12 + 1, n % 28 + 1, n % 60),
            ["deu", "eng"][n as usize % 2].into(),
        ];
        batch.push(Op::Read, &table, n, cells.iter().map(String::as_str)).expect("a whole row");
    }
    batch
}

/// Sends the rows of one batch again and again.
struct Repeated(Batch);

#[async_trait]
impl Source for Repeated {
    async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
        let mut batch = Batch::new("rows");
        for (offset, row) in (1..=ROWS).zip(self.0.iter().cycle()) {
            batch.push(Op::Read, row.table(), offset, row.after().expect("a new row").cells())?;
            if offset % BATCH_ROWS == 0 {
                batch.set_more_follows(true);
                out.send(batch.take()).await?;
            }
        }
        Ok(())
    }
}
