//! How far one table's copy has got, for the pipeline's status.

use std::sync::Mutex;
use std::time::Instant;

use mightyetl_core::{Context, CopyProgress, TableName};

pub(super) struct Progress {
    table: String,
    /// Rows that earlier runs copied.
    earlier: u64,
    estimate: u64,
    state: Mutex<State>,
}

struct State {
    started: Option<Instant>,
    rows: u64,
    ranges_left: usize,
}

impl Progress {
    pub(super) fn new(table: &TableName, earlier: u64, estimate: u64, ranges_left: usize) -> Self {
        Self {
            table: table.to_string(),
            earlier,
            estimate,
            state: State { started: None, rows: 0, ranges_left }.into(),
        }
    }

    pub(super) fn start_range(&self) {
        self.state.lock().expect("nothing panics under this lock").started.get_or_insert_with(Instant::now);
    }

    pub(super) fn finish_range(&self, pipeline: &Context) {
        self.state.lock().expect("nothing panics under this lock").ranges_left -= 1;
        self.add(0, pipeline);
    }

    pub(super) fn add(&self, rows: usize, pipeline: &Context) {
        let mut state = self.state.lock().expect("nothing panics under this lock");
        state.rows += rows as u64;
        let mut progress = CopyProgress::default();
        (progress.rows, progress.done) = (self.earlier + state.rows, state.ranges_left == 0);
        progress.total_rows = if progress.done { progress.rows } else { self.estimate.max(progress.rows) };
        if let Some(started) = state.started.filter(|_| state.rows > 0) {
            progress.rows_per_second = state.rows as f64 / started.elapsed().as_secs_f64().max(1e-6);
            progress.seconds_left = Some((progress.total_rows - progress.rows) as f64 / progress.rows_per_second);
        }
        pipeline.report(|status| _ = status.copies.insert(self.table.clone(), progress));
    }
}
