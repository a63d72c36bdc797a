//! `csv`: a CSV file through three steps into a typed table, against psql's `\copy` of it into the same table.
//!
//! psql transforms nothing. The table has no index, which would hide the difference between the two.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use mightyetl_test_servers::{Postgres, unique};

use crate::contenders::Contender::{Ours, Psql};
use crate::contenders::ours;
use crate::process::{Process, cpu_seconds};
use crate::report::Sample;
use crate::source::SETTINGS;
use crate::workload::Workload;
use crate::{Bench, Case};

pub const WORKLOADS: &[Workload] =
    &[Workload::backlog("2m", &[], 2_000_000), Workload::backlog("20m", &[], 20_000_000).on_request()];

const TABLE: &str = "DROP TABLE IF EXISTS orders;
    CREATE TABLE orders (id bigint, customer text, email text, amount numeric, status text, placed timestamp);
    CHECKPOINT";

const STEPS: &str = "
  - {type: rename, config: {columns: {name: customer}}}
  - {type: cast, config: {columns: {id: bigint, amount: decimal, placed: timestamp}}}
  - {type: validate, config: {columns: {email: {required: true}, amount: {min: 0, max: 1000000}}}}";

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Csv) {
        eprintln!("CSV {}, in rows a second", workload.name);
        let builder =
            SETTINGS.iter().fold(Postgres::builder().version(18), |it, (name, value)| it.setting(name, value));
        let (db, folder) = (builder.start().database(), tempfile::tempdir().expect("a temporary folder"));
        let file = folder.path().join("orders.csv");
        write_orders(&file, workload.rows).expect("cannot write the CSV file");

        let samples = bench.interleave([Some(Ours), Some(Psql)], &[Psql], |contender| {
            db.execute(TABLE);
            let mut command = if contender == Ours {
                let descriptor = folder.path().join(format!("{}.yaml", unique("run")));
                let source = "  - {type: file, config: {path: orders.csv}}";
                let target = format!("{{type: postgres, config: {{url: '{}'}}}}", db.url());
                let text = format!("extract:\n{source}{STEPS}\nconsume: [{target}]\n");
                fs::write(&descriptor, text).expect("cannot write the descriptor");
                ours::command(&descriptor)
            } else {
                let mut psql = Command::new(db.server().bin("psql"));
                let copy = format!("\\copy orders FROM '{}' (FORMAT csv, HEADER)", file.display());
                psql.args(["--no-psqlrc", "--quiet", "--command", &copy, &db.url()]);
                psql
            };
            let before = cpu_seconds(db.server().pid());
            let usage = Process::spawn(&mut command).wait();
            let target_cpu_s = cpu_seconds(db.server().pid()) - before;

            let rows = workload.rows;
            let found = db.value("SELECT count(customer) || ' ' || sum(id) FROM orders");
            assert_eq!(found, format!("{rows} {}", rows * (rows + 1) / 2), "the table is incomplete");
            let (result, cpu_s) = (rows as f64 / usage.seconds, usage.cpu_seconds);
            Sample { result, cpu_s, rss_mib: usage.rss_mib, postgres_cpu_s: 0.0, target_cpu_s }
        });
        bench.report.add("csv", workload.name, Some(Psql), samples);
    }
}

/// About 85 bytes a row. Every tenth name needs quotes.
fn write_orders(path: &Path, rows: u64) -> std::io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    writeln!(out, "id,name,email,amount,status,placed")?;
    for id in 1..=rows {
        let (customer, cents) = (id * 7919 % 100_000, id * 104_729 % 1_000_000);
        match id % 10 {
            0 => write!(out, "{id},\"Customer {customer}, Zoë\",")?,
            _ => write!(out, "{id},Customer {customer},")?,
        }
        let status = ["new", "paid", "shipped"][id as usize % 3];
        write!(out, "customer{customer}@example.com,{}.{:02},{status},", cents / 100, cents % 100)?;
        writeln!(out, "2024-{:02}-{:02} {:02}:{:02}:00", 1 + id % 12, 1 + id % 28, id % 24, id % 60)?;
    }
    out.into_inner()?.sync_all()
}
