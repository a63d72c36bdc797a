//! `replica` and `copy`: the backlogs and the existing rows, into another Postgres.

use mightyetl_test_servers::Database;

use crate::contenders::Contender::{Dump, Ours, Subscription};
use crate::contenders::{ours, postgres};
use crate::process::Usage;
use crate::replica::Replica;
use crate::source::Source;
use crate::{Bench, Case};

pub fn run(bench: &Bench) {
    for (case, name, peer) in [(Case::Replica, "replica", Subscription), (Case::Copy, "copy", Dump)] {
        for workload in bench.workloads(case) {
            eprintln!("{name} {}, in rows a second", workload.name);
            let source = Source::load(workload);
            let replica = Replica::of(&source);
            let fill = |each| {
                replica.fill(|run, db| match each {
                    Subscription => postgres::subscribe(&source, run, db),
                    Dump => postgres::dump(&source, db),
                    _ => direct(&source, run, db),
                })
            };
            // Whoever came first would pay for the new server's first use of its memory and its WAL files.
            fill(peer);
            let samples = bench.interleave([Some(Ours), Some(peer)], &[], fill);
            bench.report.add(name, workload.name, Some(peer), samples);
        }
    }
}

/// Has mightyetl apply the source to `db`.
pub fn direct(source: &Source, run: &str, db: &Database) -> Usage {
    let config = format!("url: '{}'", db.url());
    let (process, _folder) = ours::spawn_into(source, run, "postgres", &config, &["--until-caught-up"]);
    process.wait()
}
