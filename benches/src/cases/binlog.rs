//! `binlog`: draining a backlog in MySQL's binlog into Kafka.

use mightyetl_test_servers::{Flavour, MySqlDatabase, unique};

use crate::contenders::Contender::{self, Debezium, Ours};
use crate::contenders::{debezium, measure_on, ours};
use crate::workload::{Workload, script};
use crate::{Bench, Case, mysql};

pub const WORKLOADS: &[Workload] = &[
    Workload::backlog("inserts", &[script!("binlog_inserts")], 1_000_000),
    Workload::backlog("single", &[script!("binlog_single")], 200_000),
    Workload { deletes: 100_000, ..Workload::backlog("mixed", &[script!("binlog_mixed")], 1_000_000) },
];

/// How many runs of ours may go to warming the broker.
const MOST_WARM_UPS: u32 = 15;

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Binlog).map(|workload| bench.sized(workload)) {
        eprintln!("binlog {}, in changes a second", workload.name);
        // With this name, the topics are called as those of Postgres's tables are.
        let source = mysql::source(Flavour::MySql, "public");
        mysql::load(&source, script!("binlog_schema"), workload.rows);

        // A binlog has no slots to copy, so each of our runs gets its checkpoint before the backlog is written.
        let broker = &*bench.broker;
        let warm_ups = if bench.is_warm(Ours) { 1 } else { MOST_WARM_UPS };
        let count = if bench.options.only_peers { 0 } else { bench.options.runs + warm_ups };
        let mut pipelines: Vec<_> = (0..count).map(|_| start_pipeline(bench, &source)).collect();
        workload.scripts.iter().for_each(|script| mysql::load(&source, script, workload.rows));
        mysql::settle(source.server());

        let mut drain = |each: Contender| {
            let pipeline = each.is_ours().then(|| pipelines.pop().expect("a pipeline for each run"));
            let run = pipeline.as_ref().map_or_else(|| begin_run(bench), |(run, _)| run.clone());
            let servers = [source.server().pid(), broker.server.pid()];
            let sample = measure_on(servers, workload.events(), || match &pipeline {
                Some((_, descriptor)) => descriptor.spawn("run", &["--until-caught-up"]).wait(),
                None => debezium::drain_binlog(bench, &source, &workload, &run),
            });
            broker.check_complete(&run, &workload);
            broker.delete_topics(&run);
            sample
        };
        for round in 0..count.min(warm_ups) {
            if round == 0 || !bench.is_warm(Ours) {
                eprintln!("  warm-up, {}: {}", Ours.name(), drain(Ours));
            }
        }
        let samples = bench.interleave([Some(Ours), Some(Debezium)], &[Debezium], drain);
        bench.report.add("binlog", workload.name, Some(Debezium), samples);
        pipelines.iter().for_each(|(run, _)| broker.delete_topics(run));
    }
}

fn begin_run(bench: &Bench) -> String {
    let run = unique("run");
    bench.broker.create_topics(&run, &["public.orders".into(), "public.done".into()]);
    run
}

fn start_pipeline(bench: &Bench, source: &MySqlDatabase) -> (String, ours::Descriptor) {
    let (run, url, brokers) = (begin_run(bench), source.url(), bench.broker.server.brokers());
    let descriptor = ours::Descriptor::new(&format!(
        "name: {run}
extract: [{{type: mysql, config: {{url: '{url}?ssl-mode=disabled', tables: [orders, done], mode: follow}}}}]
consume: [{{type: kafka, config: {{brokers: '{brokers}', topic_prefix: {run}}}}}]"
    ));
    descriptor.spawn("run", &["--until-caught-up"]).wait();
    (run, descriptor)
}
