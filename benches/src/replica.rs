//! A second Postgres, which every run fills anew.

use mightyetl_test_servers::{Database, Postgres};

use crate::contenders::postgres::dump_command;
use crate::process::{Process, Usage, cpu_seconds};
use crate::report::Sample;
use crate::source::{SETTINGS, Source};

pub struct Replica<'s> {
    server: Postgres,
    source: &'s Source,
    expected: String,
}

impl<'s> Replica<'s> {
    pub fn of(source: &'s Source) -> Self {
        Self { server: server(&[]), source, expected: digest(source, &source.db) }
    }

    /// Measures `work`, which gets the run's name and a new database, and then compares that with the source.
    pub fn fill(&self, work: impl FnOnce(&str, &Database) -> Usage) -> Sample {
        let (source, db) = (self.source, self.server.database());
        if !source.workload.copy {
            Process::spawn(&mut dump_command(source, &db, "--schema-only")).wait();
            // Every script but the last makes what was there before the backlog.
            source.workload.scripts.iter().rev().skip(1).rev().for_each(|script| db.execute(script));
        }
        db.execute("CHECKPOINT");
        let run = source.begin_run();

        let servers = [source.db.server().pid(), self.server.pid()];
        let before = servers.map(cpu_seconds);
        let usage = work(&run, &db);
        let [postgres_cpu_s, target_cpu_s] = [0, 1].map(|server| cpu_seconds(servers[server]) - before[server]);

        assert_eq!(digest(source, &db), self.expected, "the replica differs from the source");
        source.end_run();
        self.server.existing_database("postgres").execute(&format!("DROP DATABASE {} WITH (FORCE)", db.name()));
        let result = source.workload.events() as f64 / usage.seconds;
        Sample { result, cpu_s: usage.cpu_seconds, rss_mib: usage.rss_mib, postgres_cpu_s, target_cpu_s }
    }
}

/// A Postgres to write to, with these settings over the usual ones.
pub fn server(settings: &[(&str, &str)]) -> Postgres {
    let builder = Postgres::builder().version(18);
    SETTINGS.iter().chain(settings).fold(builder, |builder, (name, value)| builder.setting(name, value)).start()
}

/// The count and a checksum of each table's rows, and its number of indexes.
fn digest(source: &Source, db: &Database) -> String {
    let queries = source.tables.iter().map(|table| {
        format!(
            "SELECT count(*), sum(hashtextextended(t::text, 0)),
                (SELECT count(*) FROM pg_index WHERE indrelid = '{table}'::regclass) FROM {table} t;"
        )
    });
    format!("{:?}", db.query(&queries.collect::<String>()))
}
