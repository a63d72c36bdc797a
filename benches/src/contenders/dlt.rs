//! dlt's `sql_table` source into its `filesystem` destination, as Delta tables.

use std::process::Command;

use mightyetl_test_servers::{Lake, installed};

use crate::process::{Process, Usage};
use crate::report::Sample;
use crate::source::Source;

/// The ways in which dlt reads straight into Arrow. Which is fastest depends on the table and the machine.
const BACKENDS: [&str; 3] = ["connectorx", "connectorx-stream", "pyarrow"];

/// Tries each backend in a run that does not count.
pub fn fastest(run: impl Fn(&'static str) -> Sample) -> &'static str {
    // The first run also compiles dlt's modules.
    run(BACKENDS[0]);
    let rates = BACKENDS.map(|backend| {
        let sample = run(backend);
        eprintln!("  trial, dlt with {backend}: {sample}");
        (backend, sample.result)
    });
    rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).expect("there are backends").0
}

/// Copies the published tables. Its whole life is counted.
pub fn copy(source: &Source, backend: &str, lake: &Lake) -> Usage {
    let work = tempfile::tempdir().expect("a temporary folder");
    let mut command = Command::new(installed("dlt").join("python"));
    command.arg("-I").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/dlt/load.py")).current_dir(work.path());
    command.args([&source.url(), lake.root()]).arg(work.path()).arg(backend);
    command.args(source.tables.iter().map(|table| table.trim_start_matches("public.")));
    Process::spawn(&mut command).wait()
}
