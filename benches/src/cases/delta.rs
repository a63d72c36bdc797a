//! `delta`: existing rows into Delta tables in a folder, against dlt.
//!
//! `delta-batch`: what one transaction of 1,000 changes costs a mirror that is running, against a table a tenth the size.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mightyetl_test_servers::{Lake, eventually};

use crate::contenders::Contender::{Dlt, Ours, OursAtATenth};
use crate::contenders::{dlt, ours};
use crate::process::{Process, Usage, cpu_seconds, peak_rss_mib};
use crate::report::Sample;
use crate::source::Source;
use crate::workload::{Workload, script};
use crate::{Bench, Case};

pub const WORKLOADS: &[Workload] = &[Workload::existing("orders", 2_000_000)];
pub const BATCH_WORKLOADS: &[Workload] = &[
    Workload::existing("orders", 10_000_000),
    Workload::backlog("uuid", &[script!("uuid_key"), script!("existing")], 10_000_000).copied("uuid"),
];

/// The names of a batch's two lines in the report, and its statement. `:last` is the highest id.
const BATCHES: [(&str, &str, &str); 3] = [
    (
        "delta-batch inserts",
        "delta-written inserts",
        "INSERT INTO orders SELECT m.* FROM generate_series(:last + 1, :last + 1000) g, mk(g, 0) m",
    ),
    ("delta-batch recent", "delta-written recent", "UPDATE orders SET amount = amount + 1 WHERE id > :last - 1000"),
    (
        "delta-batch scattered",
        "delta-written scattered",
        // Other rows each time: those that have just changed are together in one small file.
        "UPDATE orders SET amount = amount + 1 WHERE id = ANY (ARRAY(
            SELECT g * (:last / 1000) - random(0, :last / 1000 - 1) FROM generate_series(1, 1000) g))",
    ),
];

/// Every value of a row but its time, as both Postgres and DuckDB print it.
const VALUES: &str =
    "id, customer_id, status, (amount * 10000)::bigint, note, attrs::json->>'channel', attrs::json->>'sku',
    attrs::json->>'qty', attrs::json->>'gift', attrs::json->>'region', paid::int";

pub fn run(bench: &Bench) {
    bench.workloads(Case::Delta).for_each(|workload| copy(bench, &bench.sized(workload)));
    bench.workloads(Case::DeltaBatch).for_each(|workload| batches(bench, &bench.sized(workload)));
}

fn copy(bench: &Bench, workload: &Workload) {
    eprintln!("delta {}, in rows a second", workload.name);
    let source = Source::load(workload);
    let expected = source_digest(&source);
    let fill = |work: &dyn Fn(&Lake) -> Usage| {
        let (lake, server) = (Lake::local(), source.db.server().pid());
        let (before, usage) = (cpu_seconds(server), work(&lake));
        let postgres_cpu_s = cpu_seconds(server) - before;
        source.end_run();
        assert_eq!(lake_digest(&lake), expected, "the Delta table differs from the source");
        let result = workload.events() as f64 / usage.seconds;
        Sample { result, cpu_s: usage.cpu_seconds, rss_mib: usage.rss_mib, postgres_cpu_s, target_cpu_s: 0.0 }
    };
    let theirs = |backend| fill(&|lake| dlt::copy(&source, backend, lake));
    let mut backend = None;
    let samples = bench.interleave([Some(Ours), Some(Dlt)], &[], |each| match each {
        Dlt => theirs(*backend.get_or_insert_with(|| dlt::fastest(theirs))),
        _ => fill(&|lake| mirror_until_caught_up(&source, &source.begin_run(), lake)),
    });
    bench.report.add("delta", workload.name, Some(Dlt), samples);
}

fn mirror_until_caught_up(source: &Source, run: &str, lake: &Lake) -> Usage {
    let (process, _folder) = ours::spawn_into(source, run, "delta", &lake.config(), &["--until-caught-up"]);
    process.wait()
}

fn batches(bench: &Bench, workload: &Workload) {
    let mirrors = [workload.rows, workload.rows / 10].map(|rows| Mirror::start(&Workload { rows, ..*workload }));
    for (time_line, size_line, statement) in BATCHES {
        eprintln!("{time_line} {}, in milliseconds from the commit to the new version", workload.name);
        // A first batch would pay for what the writer has not read of the table yet.
        mirrors.iter().for_each(|mirror| _ = mirror.apply(statement));
        let mut sizes = [Vec::new(), Vec::new()];
        let samples = bench.interleave([Some(Ours), Some(OursAtATenth)], &[], |each| {
            let which = usize::from(each == OursAtATenth);
            let (sample, kib) = mirrors[which].apply(statement);
            sizes[which].push(Sample { result: kib, ..sample });
            sample
        });
        bench.report.add(time_line, workload.name, Some(OursAtATenth), samples);
        bench.report.add(size_line, workload.name, Some(OursAtATenth), sizes.map(|sizes| Sample::median(&sizes)));
    }
    for Mirror { process, source, lake, .. } in mirrors {
        process.terminate();
        assert_eq!(lake_digest(&lake), source_digest(&source), "the Delta table differs from the source");
    }
}

/// A table whose copy is done, and a new process that follows it.
struct Mirror {
    process: Process,
    source: Source,
    lake: Lake,
    _folder: tempfile::TempDir,
}

impl Mirror {
    fn start(workload: &Workload) -> Self {
        let (source, lake) = (Source::load(workload), Lake::local());
        let run = source.begin_run();
        mirror_until_caught_up(&source, &run, &lake);
        // The wait between commits is a choice, and no cost.
        let config = format!("{}, commit_interval: 1ms", lake.config());
        let (process, _folder) = ours::spawn_into(&source, &run, "delta", &config, &[]);
        Self { process, source, lake, _folder }
    }

    /// Commits a statement. Returns what that cost, and the KiB of data files that were written for it.
    fn apply(&self, statement: &str) -> (Sample, f64) {
        let (db, pid) = (&self.source.db, self.process.id());
        let table = Path::new(self.lake.root()).join("public/orders");
        let versions = || files(&table.join("_delta_log"), "json").count();
        let bytes = || files(&table, "parquet").filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum::<u64>();
        let last = db.value("SELECT max(id) FROM orders");
        let before = (versions(), bytes(), cpu_seconds(pid));

        // The clock starts once the statement has run, so that only its decoding is counted.
        let end = db.value(&format!("\\set last {last}\n{statement}; SELECT pg_current_wal_lsn()"));
        let start = Instant::now();
        while versions() == before.0 {
            assert!(peak_rss_mib(pid).is_some(), "mightyetl ended early");
            std::thread::sleep(Duration::from_millis(2));
        }
        let result = start.elapsed().as_secs_f64() * 1000.0;

        let confirmed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
        eventually("the batch to be confirmed", || db.value(&confirmed) == "t");
        let (cpu_s, rss_mib) = (cpu_seconds(pid) - before.2, peak_rss_mib(pid).unwrap_or(f64::NAN));
        let sample = Sample { result, cpu_s, rss_mib, postgres_cpu_s: f64::NAN, target_cpu_s: 0.0 };
        (sample, (bytes() - before.1) as f64 / 1024.0)
    }
}

fn files(folder: &Path, extension: &'static str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).expect("the table's folder").flatten();
    entries.map(|entry| entry.path()).filter(move |path| path.extension().is_some_and(|it| it == extension))
}

/// The count of the orders and a checksum of their values.
fn source_digest(source: &Source) -> String {
    let row = format!("concat_ws('|', {VALUES}, (extract(epoch FROM created_at) * 1000000)::bigint)");
    source
        .db
        .value(&format!("SELECT count(*) || ' ' || sum(('x' || left(md5({row}), 8))::bit(32)::bigint) FROM orders"))
}

/// The same of the Delta table, as DuckDB reads it.
fn lake_digest(lake: &Lake) -> String {
    let row = format!("concat_ws('|', {VALUES}, epoch_us(created_at))");
    let query = format!("SELECT count(*), sum(('0x' || left(md5({row}), 8))::bigint) FROM ");
    lake.python(&format!("print(*duck.sql({query:?} + scan('public/orders')).fetchone(), end='')"))
}
