//! `verify`: comparing a table with its equal copy in another database of the same server. It has no peer.

use std::fs;
use std::process::Command;

use crate::contenders::Contender::Ours;
use crate::process::{Process, cpu_seconds};
use crate::report::Sample;
use crate::source::Source;
use crate::workload::{UUID, WIDE, Workload};
use crate::{Bench, Case};

pub const WORKLOADS: &[Workload] =
    &[Workload::existing("orders", 2_000_000), WIDE.copied("wide").on_request(), UUID.copied("uuid").on_request()];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Verify) {
        eprintln!("Verify {}, in rows a second", workload.name);
        let source = Source::load(workload);
        let target = source.db.server().database();
        let (from, tables, to) = (source.url(), source.tables.join(", "), target.url());
        let descriptor = format!(
            "extract: [{{type: postgres, config: {{url: '{from}', tables: [{tables}], mode: copy}}}}]
consume: [{{type: postgres, config: {{url: '{to}'}}}}]"
        );
        let folder = tempfile::tempdir().expect("a temporary folder");
        let file = folder.path().join("pipeline.yaml");
        fs::write(&file, descriptor).expect("cannot write the descriptor");
        let binary = std::env::current_exe().expect("our own path").with_file_name("mightyetl");
        // Waiting fails unless the command succeeds, which `verify` does only if every row is equal.
        let mightyetl = |verb: &str| Process::spawn(Command::new(&binary).arg(verb).arg(&file)).wait();
        mightyetl("run");
        target.execute("VACUUM (FREEZE, ANALYZE); CHECKPOINT");

        let [ours] = bench.interleave([Some(Ours)], &[Ours], |_| {
            let server = source.db.server().pid();
            let (before, usage) = (cpu_seconds(server), mightyetl("verify"));
            Sample {
                result: workload.events() as f64 / usage.seconds,
                cpu_s: usage.cpu_seconds,
                rss_mib: usage.rss_mib,
                postgres_cpu_s: cpu_seconds(server) - before,
                target_cpu_s: 0.0,
            }
        });
        bench.report.add("verify", workload.name, None, [ours, None]);
    }
}
