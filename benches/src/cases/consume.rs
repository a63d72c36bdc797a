//! `consume`: our own events of a backlog, from Kafka into Postgres, beside the replica that reads the WAL itself.

use crate::cases::replica::direct;
use crate::contenders::Contender::{Direct, Ours};
use crate::contenders::ours::{self, Descriptor};
use crate::process::cpu_seconds;
use crate::replica::Replica;
use crate::report::Sample;
use crate::source::Source;
use crate::{Bench, Case};

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Consume) {
        eprintln!("consume {}, in rows a second", workload.name);
        let (source, broker) = (Source::load(workload), &bench.broker);
        let prefix = source.begin_run();
        broker.create_topics(&prefix, &source.tables);
        ours::drain(bench, &source, &prefix);
        broker.check_complete(&prefix, workload);
        source.end_run();

        let (replica, brokers) = (Replica::of(&source), broker.server.brokers());
        let fill = |each| {
            if each == Direct {
                return replica.fill(|run, db| direct(&source, run, db));
            }
            let before = cpu_seconds(broker.server.pid());
            let sample = replica.fill(|run, db| {
                let descriptor = Descriptor::new(&format!(
                    "name: {run}
extract: [{{type: kafka, config: {{brokers: '{brokers}', topic_prefix: {prefix}}}}}]
consume: [{{type: postgres, config: {{url: '{}'}}}}]
",
                    db.url()
                ));
                descriptor.spawn("run", &["--until-caught-up"]).wait()
            });
            Sample { postgres_cpu_s: cpu_seconds(broker.server.pid()) - before, ..sample }
        };
        // These pay for the broker's first group and fetches, and for the new server's first use of its memory.
        _ = [Direct, Ours].map(fill);
        let samples = bench.interleave([Some(Ours), Some(Direct)], &[], fill);
        bench.report.add("consume", workload.name, Some(Direct), samples);
        broker.delete_topics(&prefix);
    }
}
