//! Shares the ranges out among the readers.
//!
//! One reader is often faster than the targets. More would only load the source, compete with the targets for a shared
//! machine, and mix up the order of the rows. So by default the others take a range only when the queue runs low.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mightyetl_core::{Error, Feed, Result};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::range::Range;
use crate::replication::Scan;

/// Long enough for one more reader to fill the queue, if it can.
const TRIAL: Duration = Duration::from_millis(300);

struct Work {
    ranges: Mutex<std::vec::IntoIter<Range>>,
    all_taken: watch::Sender<bool>,
    out: Feed,
}

/// Reads every range. Unless it is `on_demand`, all readers work throughout.
pub(super) async fn read(ranges: Vec<Range>, readers: Vec<Scan>, on_demand: bool, out: &Feed) -> Result<()> {
    let ranges = Mutex::new(ranges.into_iter());
    let work = Arc::new(Work { ranges, all_taken: watch::Sender::new(false), out: out.clone() });
    let mut workers = JoinSet::new();
    for (place, reader) in (0..).zip(readers) {
        workers.spawn(work.clone().share(reader, (on_demand && place > 0).then(|| TRIAL * place)));
    }
    while let Some(done) = workers.join_next().await {
        done.map_err(|_| Error::fatal("a step panicked during the copy"))??;
    }
    Ok(())
}

impl Work {
    /// A reader with a `rest` starts after that, and rests again whenever the targets have enough to do.
    async fn share(self: Arc<Self>, mut reader: Scan, rest: Option<Duration>) -> Result<()> {
        let (mut all_taken, mut needed) = (self.all_taken.subscribe(), false);
        loop {
            if let Some(rest) = rest {
                while !needed && timeout(rest, all_taken.wait_for(|&taken| taken)).await.is_err() {
                    needed = self.out.runs_low();
                }
            }
            let Some(range) = self.take() else { break };
            range.read(&mut reader, &self.out).await?;
            needed = self.out.runs_low();
        }
        reader.close().await;
        Ok(())
    }

    fn take(&self) -> Option<Range> {
        let mut ranges = self.ranges.lock().expect("nothing panics under this lock");
        if ranges.len() <= 1 {
            self.all_taken.send_replace(true);
        }
        ranges.next()
    }
}
