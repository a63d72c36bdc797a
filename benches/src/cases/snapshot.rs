//! `snapshot`: copying existing rows into Kafka, up to the handover to the stream.

use crate::contenders::Contender::{Debezium, Ours};
use crate::source::Source;
use crate::workload::{Condition, LARGE, TABLES, UUID, WIDE, Workload};
use crate::{Bench, Case};

const ORDERS: Workload = Workload::existing("orders", 2_000_000);

pub const WORKLOADS: &[Workload] = &[
    ORDERS,
    WIDE.copied("wide").on_request(),
    LARGE.copied("large").on_request(),
    UUID.copied("uuid").on_request(),
    TABLES.copied("tables").on_request(),
    ORDERS.under("tls", Condition::Tls).on_request(),
    ORDERS.under("delay", Condition::Delay).on_request(),
];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Snapshot) {
        eprintln!("Snapshot {}, in rows a second", workload.name);
        let source = Source::load(workload);
        let samples =
            bench.interleave([Some(Ours), Some(Debezium)], &[Ours, Debezium], |each| each.drain(bench, &source));
        bench.report.add("snapshot", workload.name, Some(Debezium), samples);
    }
}
