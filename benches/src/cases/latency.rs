//! `latency`: from a commit to a `read_committed` consumer, at a steady rate of one-row transactions.
//!
//! Commit times come from Postgres and arrival times from the consumer, so nothing that a contender says is trusted.

use std::collections::HashMap;
use std::thread;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use mightyetl_test_servers::eventually;
use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;

use crate::broker::PATIENCE;
use crate::contenders::Contender::{self, Debezium, DebeziumExactlyOnce, Ours, OursAtLeastOnce};
use crate::contenders::{debezium, measure, ours};
use crate::process::{Usage, cpu_seconds};
use crate::report::Sample;
use crate::source::Source;
use crate::workload::{Condition, Workload, script};
use crate::{Bench, Case};

pub const RATE: u64 = 5_000;
/// The first changes of each run, which do not count.
pub const SETTLING: u64 = 3 * RATE;

const EMPTY: &str =
    "CREATE PUBLICATION p FOR TABLE orders, done; SELECT pg_create_logical_replication_slot('s', 'pgoutput')";
const STEADY: Workload = Workload::backlog("steady", &[EMPTY], SETTLING + 10 * RATE);

pub const WORKLOADS: &[Workload] =
    &[STEADY, STEADY.under("tls", Condition::Tls).on_request(), STEADY.under("delay", Condition::Delay).on_request()];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Latency) {
        eprintln!("Latency {}, p99 in milliseconds", workload.name);
        let contenders = [Ours, Debezium, OursAtLeastOnce, DebeziumExactlyOnce].map(Some);
        let [ours, theirs, ours_at_least_once, theirs_exactly_once] =
            bench.interleave(contenders, &[Ours, Debezium], |each| once(bench, workload, each));
        bench.report.add("latency", workload.name, Some(Debezium), [ours, theirs]);
        // A transaction is most of the delay, so each guarantee is also compared with its like.
        let name = |guarantee| &*format!("{}, both {guarantee}", workload.name).leak();
        bench.report.add("latency", name("exactly once"), Some(Debezium), [ours, theirs_exactly_once]);
        bench.report.add("latency", name("at least once"), Some(Debezium), [ours_at_least_once, theirs]);
    }
}

fn once(bench: &Bench, workload: &Workload, contender: Contender) -> Sample {
    let source = Source::load_with(workload, &[("track_commit_timestamp", "on")]);
    let run = source.begin_run();
    bench.broker.create_topics(&run, &source.tables);
    let consumer = bench.broker.consumer(&run, false);
    let mut arrivals = HashMap::new();
    let mut sample = measure(bench, &source, || {
        if contender.is_ours() {
            let delivery = if contender == Ours { "exactly_once" } else { "at_least_once" };
            let (mut process, _folder) = ours::spawn(bench, &source, &run, delivery, &[]);
            eventually("mightyetl to stream", || {
                assert!(process.is_running(), "mightyetl ended early");
                !source.db.query("SELECT 1 FROM pg_replication_slots WHERE active").is_empty()
            });
            arrivals = write_and_receive(&source, &consumer);
            process.terminate()
        } else {
            debezium::stream(bench, &source, &run, contender == DebeziumExactlyOnce);
            let (start, before) = (Instant::now(), cpu_seconds(bench.debezium.pid()));
            arrivals = write_and_receive(&source, &consumer);
            let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), cpu_seconds(bench.debezium.pid()) - before);
            bench.debezium.end_job();
            Usage { seconds, cpu_seconds, rss_mib: debezium::rss_mib(bench) }
        }
    });
    drop(consumer);
    sample.result = p99(&source, &arrivals);
    bench.broker.check_complete(&run, workload);
    bench.broker.delete_topics(&run);
    sample
}

/// Runs the load, and returns when each key reached the consumer, in seconds since 1970.
fn write_and_receive(source: &Source, consumer: &BaseConsumer) -> HashMap<Vec<u8>, f64> {
    let rows = source.workload.rows;
    let mut arrivals = HashMap::with_capacity(rows as usize);
    thread::scope(|scope| {
        scope.spawn(|| source.db.execute(&format!("\\set rows {rows}\n\\set rate {RATE}\n{}", script!("steady"))));
        for _ in 0..source.workload.events() {
            let message = consumer.poll(PATIENCE).expect("no more changes arrive").expect("a record");
            let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock past 1970");
            arrivals.entry(message.key().expect("a key").to_vec()).or_insert(now.as_secs_f64());
        }
    });
    arrivals
}

pub fn p99(source: &Source, arrivals: &HashMap<Vec<u8>, f64>) -> f64 {
    let rows = source.db.query(&format!(
        r#"SELECT format('{{"id":%s}}', id), extract(epoch FROM pg_xact_commit_timestamp(xmin))
           FROM orders WHERE id > {SETTLING} ORDER BY id"#
    ));
    let times = |row: &Vec<Option<String>>| {
        let [Some(key), Some(commit)] = &row[..] else { panic!("a row has no commit time") };
        (commit.parse::<f64>().expect("a time"), *arrivals.get(key.as_bytes()).expect("a change did not arrive"))
    };
    let times: Vec<_> = rows.iter().map(times).collect();
    let rate = times.len() as f64 / (times[times.len() - 1].0 - times[0].0);
    assert!(rate > 0.98 * RATE as f64, "Postgres committed only {rate:.0} changes a second; is the machine busy?");
    let mut delays: Vec<_> = times.iter().map(|(commit, arrival)| (arrival - commit) * 1000.0).collect();
    delays.sort_by(f64::total_cmp);
    delays[delays.len() * 99 / 100]
}
