//! `map`: the in-memory replica's bytes a row, its p99 from commit to visible, and its reads a second during writes.
//!
//! It runs in `mightyetl-bench-map`, beside this program, which waits after each line that it prints.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::thread;

use super::latency::{RATE, SETTLING, p99};
use crate::process::{Process, cpu_seconds, peak_rss_mib};
use crate::report::Sample;
use crate::source::Source;
use crate::workload::{Workload, script};
use crate::{Bench, Case};

const INSERTS: u64 = SETTLING + 10 * RATE;
/// They outlast the reads.
const UPDATES: u64 = 5 * RATE;

const UNSAVED: Workload = Workload::backlog("unsaved", &[script!("map")], 1_000_000);

pub const WORKLOADS: &[Workload] = &[UNSAVED, Workload { name: "saved", ..UNSAVED }];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Map).filter(|_| !bench.options.only_peers) {
        eprintln!("Map {}", workload.name);
        let runs: Vec<_> = (0..bench.options.runs).map(|_| once(workload)).collect();
        for (index, case) in ["map memory", "map latency", "map reads"].into_iter().enumerate() {
            let samples: Vec<_> = runs.iter().map(|figures| figures[index]).collect();
            bench.report.add(case, workload.name, None, [Sample::median(&samples), None]);
        }
    }
}

fn once(workload: &Workload) -> [Sample; 3] {
    let source = Source::load_with(workload, &[("track_commit_timestamp", "on")]);
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut command = Command::new(std::env::current_exe().expect("our path").with_file_name("mightyetl-bench-map"));
    command.args([source.url(), INSERTS.to_string()]);
    command.args((workload.name == "saved").then(|| folder.path().join("orders")));
    let (process, mut input, output) = Process::spawn_piped(&mut command);
    let mut lines = BufReader::new(output).lines();
    let mut hear = || lines.next().expect("the map's process ended early").expect("a line");
    let mut go_on = || writeln!(input).expect("the map's process ended early");
    let peak_mib = || peak_rss_mib(process.id()).expect("the map's process ended early");

    let cpu = || [process.id(), source.db.server().pid()].map(cpu_seconds);
    let mut before = cpu();
    let mut sample = |result: f64| {
        let (now, rss_mib) = (cpu(), peak_mib());
        let [cpu_s, postgres_cpu_s] = [0, 1].map(|index| now[index] - before[index]);
        before = now;
        let sample = Sample { result, cpu_s, rss_mib, postgres_cpu_s, target_cpu_s: 0.0 };
        eprintln!("  {sample}");
        sample
    };

    hear();
    let empty_mib = peak_mib();
    let mut during = |sql: &str| {
        go_on();
        thread::scope(|scope| {
            scope.spawn(|| source.db.execute(sql));
            hear()
        })
    };
    assert_eq!(during(""), workload.rows.to_string(), "the map lacks rows");
    let memory = sample((peak_mib() - empty_mib) * 1024.0 * 1024.0 / workload.rows as f64);

    let visible = during(&format!("\\set rows {INSERTS}\n\\set rate {RATE}\n{}", script!("steady")));
    let visible: Vec<f64> = serde_json::from_str(&visible).expect("a time for each insert");
    let arrivals = (1..).map(|id: u64| format!(r#"{{"id":{id}}}"#).into_bytes()).zip(visible).collect();
    let latency = sample(p99(&source, &arrivals));

    let reads = during(&format!("CALL updates({UPDATES}, {RATE}, {})", workload.rows));
    let reads = sample(reads.parse().expect("a rate"));
    go_on();
    process.wait();
    [memory, latency, reads]
}
