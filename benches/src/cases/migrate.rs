//! `migrate` and `migrate-php`: the rows of a MariaDB table into Postgres, and into another MariaDB.

use mightyetl_core::copy::DEFAULT_JOBS;
use mightyetl_test_servers::{Flavour, MySqlDatabase};

use crate::contenders::Contender::{Ours, Pgloader, SpringBatch};
use crate::contenders::{measure_on, ours, pgloader, spring_batch};
use crate::process::Usage;
use crate::workload::{Workload, script};
use crate::{Bench, Case, mysql, replica};

pub const WORKLOADS: &[Workload] =
    &[Workload::backlog("orders", &[script!("mariadb_orders")], 2_000_000).copied("orders")];
pub const PHP_WORKLOADS: &[Workload] =
    &[Workload::backlog("orders", &[script!("mariadb_php")], 2_000_000).copied("orders")];

/// The count and a checksum of every value, as each server can compute them, and the number of primary keys.
const MARIADB_DIGEST: &str = "SELECT count(*), sum(cast(conv(left(md5(concat_ws('|', id, customer_id, status, amount, note,
    json_value(attrs, '$.channel'), json_value(attrs, '$.sku'), json_value(attrs, '$.qty'), json_extract(attrs, '$.gift'),
    json_value(attrs, '$.region'), created_at, paid)), 8), 16, 10) AS unsigned)), 1 FROM orders";
const POSTGRES_DIGEST: &str =
    "SELECT count(*), sum(('x' || left(md5(concat_ws('|', id, customer_id, status, amount, note,
    a->>'channel', a->>'sku', a->>'qty', a->>'gift', a->>'region', to_char(created_at, 'YYYY-MM-DD HH24:MI:SS.US'),
    paid::int)), 8))::bit(32)::bigint),
    (SELECT count(*) FROM pg_index WHERE indrelid = 'orders'::regclass AND indisprimary)
    FROM (SELECT *, attrs::jsonb AS a FROM orders OFFSET 0) parsed";

pub fn run(bench: &Bench) {
    bench.workloads(Case::Migrate).for_each(|workload| into_postgres(bench, &bench.sized(workload)));
    bench.workloads(Case::MigratePhp).for_each(|workload| with_php(bench, &bench.sized(workload)));
}

fn into_postgres(bench: &Bench, workload: &Workload) {
    eprintln!("migrate {}, in rows a second", workload.name);
    let (source, server) = (load(workload), replica::server(&[]));
    let expected = source.query(MARIADB_DIGEST);
    let fill = |each| {
        let db = server.database();
        db.execute("CHECKPOINT");
        let sample = measure_on([source.server().pid(), server.pid()], workload.rows, || match each {
            Pgloader => pgloader::migrate(&source, &db),
            _ => migrate(&source, "", "postgres", &db.url()),
        });
        assert_eq!(db.query(POSTGRES_DIGEST), expected, "the target differs from the source");
        server.existing_database("postgres").execute(&format!("DROP DATABASE {} WITH (FORCE)", db.name()));
        sample
    };
    // Whoever came first would pay for the new server's first use of its memory and its WAL files.
    fill(if bench.options.only_ours { Ours } else { Pgloader });
    let samples = bench.interleave([Some(Ours), Some(Pgloader)], &[], fill);
    bench.report.add("migrate", workload.name, Some(Pgloader), samples);
}

fn with_php(bench: &Bench, workload: &Workload) {
    eprintln!("migrate-php {}, in rows a second", workload.name);
    let (source, server) = (load(workload), mysql::target());
    let digest = |db: &MySqlDatabase, table: &str| {
        let row = "concat_ws('|', id, customer_id, status, amount, note, attrs, created_at, paid)";
        db.query(&format!("SELECT count(*), sum(crc32({row})) FROM {table}"))
    };
    let (expected, mut peer) = (digest(&source, "expected"), None);
    let samples = bench.interleave([Some(Ours), Some(SpringBatch)], &[SpringBatch], |each| {
        let db = server.database();
        let sample = measure_on([source.server().pid(), server.pid()], workload.rows, || match each {
            SpringBatch => {
                peer.get_or_insert_with(spring_batch::SpringBatch::start).migrate(&source, &db, DEFAULT_JOBS)
            }
            _ => migrate(&source, ", {type: php_to_json, config: {columns: [attrs]}}", "mysql", &db.url()),
        });
        assert_eq!(digest(&db, "orders"), expected, "the target lacks the expected rows");
        server.execute(&format!("DROP DATABASE {}", db.name()));
        sample
    });
    bench.report.add("migrate-php", workload.name, Some(SpringBatch), samples);
}

fn load(workload: &Workload) -> MySqlDatabase {
    let source = mysql::source(Flavour::MariaDb, "shop");
    workload.scripts.iter().for_each(|script| mysql::load(&source, script, workload.rows));
    mysql::settle(source.server());
    source
}

fn migrate(source: &MySqlDatabase, steps: &str, target: &str, url: &str) -> Usage {
    let descriptor = ours::Descriptor::new(&format!(
        "extract: [{{type: mysql, config: {{url: '{}', mode: copy}}}}{steps}]
consume: [{{type: {target}, config: {{url: '{url}'}}}}]",
        source.url()
    ));
    descriptor.spawn("run", &[]).wait()
}
