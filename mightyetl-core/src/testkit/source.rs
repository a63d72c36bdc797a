//! The check for sources.

use std::sync::Arc;

use super::fault::Fault;
use super::{Recorded, Recorder};
use crate::{Op, Pipeline, Source};

/// Checks that a source resumes from any checkpoint with nothing lost, repeated or reordered.
///
/// `prepare` gets the name of a new pipeline. It sets up the same few changes each time, ten or so, and returns a
/// function that makes the source, as a restarted process would. The source must end or say that it has
/// [caught up](crate::Feed::caught_up). Returns what a run without faults delivers, for you to check.
///
/// # Panics
/// If a run with a fault delivers anything else.
pub async fn check_source<S: Source, M: Fn() -> S>(prepare: impl AsyncFn(&str) -> M) -> Vec<Recorded> {
    let deliver = async |fault: &Arc<Fault>| {
        let (make, recorder) = (prepare(&fault.name).await, Recorder::default().splitting());
        // Tiny batches and eager commits put a checkpoint at as many places as there can be one.
        let pipeline = || {
            Pipeline::new(&fault.name, make()).to(fault.before(recorder.clone())).limits(|limits| {
                limits.batch_rows = 2;
                limits.commit_interval = std::time::Duration::ZERO;
            })
        };
        while !fault.survived_by(pipeline()).await {}
        recorder.changes()
    };
    let expected = deliver(&Fault::none()).await;
    assert!(!expected.is_empty(), "the source delivered nothing, so there is nothing to check");
    Fault::at_every_step(async |fault| {
        assert_eq!(comparable(deliver(&fault).await), comparable(expected.clone()), "the changes differ {fault}");
    })
    .await;
    expected
}

/// Rows that a copy reads, and the announcements of tables, have no order among themselves.
fn comparable(mut changes: Vec<Recorded>) -> Vec<Recorded> {
    changes.retain(|change| change.op != Op::Ready);
    let unordered = |change: &Recorded| matches!(change.op, Op::Read | Op::Schema);
    for run in changes.chunk_by_mut(|a, b| unordered(a) && unordered(b)) {
        run.sort_by(|a, b| (&a.table, &a.after).cmp(&(&b.table, &b.after)));
    }
    changes
}
