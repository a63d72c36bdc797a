//! `memory`: our peak on inputs that would show a buffer without a bound.

use crate::contenders::Contender::Ours;
use crate::source::Source;
use crate::workload::{Condition, INSERTS, TABLES, Workload, script};
use crate::{Bench, Case};

const COPY: Workload = Workload::existing("copy-2m", 2_000_000);

pub const WORKLOADS: &[Workload] = &[
    Workload::backlog("transaction", &[script!("backlog_transaction")], 10_000_000),
    COPY,
    Workload::existing("copy-20m", 20_000_000),
    TABLES,
    TABLES.copied("copy-tables"),
    INSERTS.under("stalled", Condition::Stall),
    COPY.under("copy-stalled", Condition::Stall),
];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Memory) {
        eprintln!("Memory {}, in rows a second", workload.name);
        let source = Source::load(workload);
        let samples = bench.interleave([Some(Ours), None], &[], |ours| ours.drain(bench, &source));
        bench.report.add("memory", workload.name, None, samples);
    }
}
