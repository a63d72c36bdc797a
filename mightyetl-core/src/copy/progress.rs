//! How far one table's copy has got, for the pipeline's status.

use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use crate::{Context, CopyProgress, Offset, TableName};

pub(super) struct Progress {
    table: String,
    estimate: u64,
    state: Mutex<State>,
}

struct State {
    /// When this run first saw it move, and its rows then.
    started: Option<(Instant, u64)>,
    /// The rows of each range, and whether those are all.
    ranges: Vec<(u64, bool)>,
}

impl State {
    fn rows(&self) -> u64 {
        self.ranges.iter().map(|(rows, _)| rows).sum()
    }

    fn start(&mut self) {
        self.started = self.started.or_else(|| Some((Instant::now(), self.rows())));
    }
}

impl Progress {
    /// `offsets` says where each range stands.
    pub(super) fn new(table: &TableName, estimate: u64, offsets: impl Iterator<Item = Offset>) -> Self {
        Self {
            table: table.to_string(),
            estimate,
            state: State { started: None, ranges: offsets.map(rows).collect() }.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    pub(super) fn start(&self) {
        self.state().start();
    }

    pub(super) fn add(&self, range: usize, rows: u64, is_done: bool, pipeline: &Context) {
        let mut state = self.state();
        state.ranges[range] = (state.ranges[range].0 + rows, is_done);
        drop(state);
        self.report(pipeline);
    }

    /// Hears where a range stands that another instance may read. Returns whether it has moved.
    pub(super) fn observe(&self, range: usize, offset: Offset, pipeline: &Context) -> bool {
        let mut state = self.state();
        let has_moved = std::mem::replace(&mut state.ranges[range], rows(offset)) != rows(offset);
        if has_moved {
            state.start();
            drop(state);
            self.report(pipeline);
        }
        has_moved
    }

    pub(super) fn report(&self, pipeline: &Context) {
        let state = self.state();
        let (rows, done) = (state.rows(), state.ranges.iter().all(|(_, done)| *done));
        let total_rows = if done { rows } else { self.estimate.max(rows) };
        let mut progress = CopyProgress { rows, total_rows, done, ..CopyProgress::default() };
        if let Some((started, earlier)) = state.started.filter(|(_, earlier)| rows > *earlier) {
            progress.rows_per_second = (rows - earlier) as f64 / started.elapsed().as_secs_f64().max(1e-6);
            progress.seconds_left = Some((total_rows - rows) as f64 / progress.rows_per_second);
        }
        pipeline.report(|status| _ = status.copies.insert(self.table.clone(), progress));
    }
}

fn rows(offset: Offset) -> (u64, bool) {
    if offset >= Offset::END { (offset.1, true) } else { (offset.0, false) }
}
