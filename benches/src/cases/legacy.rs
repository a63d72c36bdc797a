//! `legacy`: one migration of four MariaDB tables into Postgres, which is killed about halfway, resumed and verified.

use std::time::{Duration, Instant};

use mightyetl_test_servers::{Database, Flavour, MySqlDatabase};

use crate::contenders::{measure_on, ours};
use crate::process::Usage;
use crate::report::Sample;
use crate::workload::{Workload, script};
use crate::{Bench, Case, mysql, replica};

const SCRIPTS: &[&str] =
    &[script!("legacy_customers"), script!("legacy_attributes"), script!("legacy_orders"), script!("legacy_items")];
/// Each script's share of the rows.
const TENTHS: [u64; 4] = [1, 3, 2, 4];
/// About what a row takes in Postgres.
const ROW_BYTES: u64 = 150;

pub const WORKLOADS: &[Workload] = &[
    Workload::backlog("shop", SCRIPTS, 73_000_000).copied("shop"),
    Workload::backlog("small", SCRIPTS, 1_000_000).copied("small").on_request(),
];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Legacy).map(|workload| bench.sized(workload)) {
        let (rows, start) = (workload.rows, Instant::now());
        eprintln!("legacy {}: generating {rows} rows", workload.name);
        let source = mysql::source(Flavour::MariaDb, "shop");
        std::thread::scope(|scope| {
            for (script, tenths) in workload.scripts.iter().zip(TENTHS) {
                let source = &source;
                scope.spawn(move || mysql::load(source, script, rows / 10 * tenths));
            }
        });
        source.execute("ANALYZE TABLE tbl_customer, tbl_attribute, tbl_order, tbl_order_item");
        mysql::settle(source.server());
        eprintln!("  generated in {:.0} s", start.elapsed().as_secs_f64());

        // The disk has to hold the rows twice already.
        let target = replica::server(&[("max_wal_size", "4GB")]).database();
        let descriptor = include_str!("../../workloads/legacy.yaml");
        let descriptor = descriptor.replace("${SOURCE_URL}", &source.url()).replace("${TARGET_URL}", &target.url());
        let descriptor = ours::Descriptor::new(&descriptor);
        let servers = [source.server().pid(), target.server().pid()];
        let migrated = measure_on(servers, rows, || migrate(&descriptor, &target, rows));
        eprintln!("  migrated, in rows a second: {migrated}");
        // Waiting fails unless every row is equal.
        let verified = measure_on(servers, rows, || descriptor.spawn("verify", &[]).wait());
        eprintln!("  verified, in rows a second: {verified}");
        check_complete(&source, &target, rows);

        let report = |case, result, sample| {
            bench.report.add(case, workload.name, None, [Some(Sample { result, ..sample }), None]);
        };
        report("legacy", migrated.result * 60.0, migrated);
        report("legacy run", rows as f64 / migrated.result, migrated);
        report("legacy verify", rows as f64 / verified.result, verified);
    }
}

/// The time of both processes together, and the higher of their peaks.
fn migrate(descriptor: &ours::Descriptor, target: &Database, rows: u64) -> Usage {
    // Counting would scan the tables, and Postgres's statistics lag.
    let size = "SELECT coalesce(sum(pg_relation_size(relid)), 0) FROM pg_stat_user_tables WHERE schemaname = 'public'";
    let mut process = descriptor.spawn("run", &[]);
    while target.value(size).parse::<u64>().expect("a size") < rows / 2 * ROW_BYTES {
        assert!(process.is_running(), "mightyetl ended before it was halfway");
        std::thread::sleep(Duration::from_millis((rows / 50_000).clamp(50, 1000)));
    }
    let first = process.kill();
    eprintln!("  killed after {:.1} s, at {:.0} MiB", first.seconds, first.rss_mib);
    let second = descriptor.spawn("run", &[]).wait();
    eprintln!("  resumed for {:.1} s, at {:.0} MiB", second.seconds, second.rss_mib);
    Usage {
        seconds: first.seconds + second.seconds,
        cpu_seconds: first.cpu_seconds + second.cpu_seconds,
        rss_mib: first.rss_mib.max(second.rss_mib),
    }
}

/// `verify` runs the same steps as the migration, so the servers also check what those did.
fn check_complete(source: &MySqlDatabase, target: &Database, rows: u64) {
    let expected = source.query(&format!(
        "SELECT count(*), sum(newsletter) FROM tbl_customer;
        SELECT count(*), sum(seq * 7919 % 2000000 + (1 + seq % 9) * (seq % 4 = 1)) FROM seq_1_to_{};
        SELECT count(*), sum(cust_id) FROM tbl_order WHERE status <> 'deleted';
        SELECT count(*), sum(owner_id) FROM tbl_order_item",
        rows / 10 * TENTHS[1]
    ));
    let found = target.query(
        "SELECT count(*), sum(newsletter) FROM customers;
        SELECT count(*), sum(product_id + (data->>'qty')::int * (data->>'tone' = 'grün')::int) FROM attributes;
        SELECT count(*), sum(customer_id) FROM orders;
        SELECT count(*), sum(product_id) FROM order_items",
    );
    assert_eq!(found, expected, "the target lacks the expected rows");
}
