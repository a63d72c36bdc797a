//! Debezium, tuned, in a JVM that earlier runs have warmed. Unless told otherwise it delivers at least once.

use mightyetl_test_servers::MySqlDatabase;

use crate::Bench;
use crate::process::{Usage, peak_rss_mib};
use crate::source::Source;
use crate::workload::Workload;

type Properties<'a> = [(&'a str, &'a str)];

/// Our event format and compression, and no work that we do not do.
const COMMON: &Properties = &[
    ("key.converter.schemas.enable", "false"),
    ("value.converter.schemas.enable", "false"),
    ("decimal.handling.mode", "string"),
    ("extended.headers.enabled", "false"),
    ("statistics.metrics.enabled", "false"),
    ("message.prefix.exclude.list", ".*"),
    ("publication.name", "p"),
    ("publication.autocreate.mode", "disabled"),
    ("max.batch.size", "16384"),
    ("max.queue.size", "65536"),
    ("producer.compression.type", "lz4"),
    ("producer.acks", "all"),
    ("producer.enable.idempotence", "true"),
    ("producer.buffer.memory", "1073741824"),
];

const THROUGHPUT: &Properties = &[
    ("poll.interval.ms", "10"),
    ("snapshot.fetch.size", "20000"),
    ("snapshot.max.threads", "2"),
    ("producer.batch.size", "524288"),
    ("producer.linger.ms", "50"),
];

const LATENCY: &Properties = &[("poll.interval.ms", "1"), ("producer.linger.ms", "0")];

pub fn drain(bench: &Bench, source: &Source, run: &str) -> Usage {
    let records = source.workload.events() + source.workload.deletes;
    let drained = with_properties(source, run, THROUGHPUT, |properties| {
        bench.debezium.drain(&source.db, &bench.broker.server, properties, records)
    });
    Usage { seconds: drained.seconds, cpu_seconds: drained.cpu_seconds, rss_mib: rss_mib(bench) }
}

/// Reads the binlog from its start, which holds the tables' definitions and then the backlog.
pub fn drain_binlog(bench: &Bench, source: &MySqlDatabase, workload: &Workload, run: &str) -> Usage {
    let own = [
        ("topic.prefix", run),
        ("table.include.list", "public.orders,public.done"),
        ("database.ssl.mode", "disabled"),
        ("driver.allowPublicKeyRetrieval", "true"),
        ("snapshot.mode", "configuration_based"),
        ("snapshot.mode.configuration.based.start.stream", "true"),
    ];
    let (properties, records) = ([COMMON, THROUGHPUT, &own].concat(), workload.events() + workload.deletes);
    let drained = bench.debezium.drain(source, &bench.broker.server, &properties, records);
    Usage { seconds: drained.seconds, cpu_seconds: drained.cpu_seconds, rss_mib: rss_mib(bench) }
}

/// Starts streaming with the least delay.
pub fn stream(bench: &Bench, source: &Source, run: &str, exactly_once: bool) {
    let transactions = [("producer.transactional.id", run), ("producer.retry.backoff.ms", "1")];
    let tuning = [LATENCY, if exactly_once { &transactions } else { &[] }].concat();
    with_properties(source, run, &tuning, |properties| {
        bench.debezium.stream(&source.db, &bench.broker.server, properties);
    });
}

/// The JVM's peak, which says more about the heap that it was given than about its needs.
pub fn rss_mib(bench: &Bench) -> f64 {
    peak_rss_mib(bench.debezium.pid()).expect("Debezium has ended")
}

fn with_properties<T>(source: &Source, run: &str, tuning: &Properties, job: impl FnOnce(&Properties) -> T) -> T {
    let port = source.port().to_string();
    let tables = source.tables.join(",");
    let own = [
        ("topic.prefix", run),
        ("slot.name", run),
        ("table.include.list", &tables),
        ("database.port", &port),
        ("database.sslmode", source.sslmode()),
        ("snapshot.mode", if source.workload.copy { "initial" } else { "no_data" }),
    ];
    job(&[COMMON, tuning, &own].concat())
}
