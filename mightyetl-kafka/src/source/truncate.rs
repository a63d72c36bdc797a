//! Empties a table once, after the earlier rows of every partition and before any later one.
//!
//! Our target writes a truncate into each partition. Applied for each, it would remove later rows of the others; and
//! those may be read by other instances. So each partition halts at the record, and they meet through the group's
//! offsets, which tell only what is durable in every target:
//!
//! 1. Each is [waiting](Halt::Waiting).
//! 2. Partition 0 sees that, and has the table [emptied](Halt::Emptied).
//! 3. The others see that, and have [passed](Place::passed).
//! 4. Partition 0 sees that, and passes too. Until then no other could have missed step 2.
//!
//! Each step is in the checkpoint, so a crash or a rebalance resumes it, and an older writer can only tell of an
//! earlier one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mightyetl_core::{Batch, Error, Feed, Op, Result, Table, Transaction};
use tokio::sync::Notify;

use super::desk::{Bounds, Desk};
use super::place::{Halt, Partition, Place};

/// A partition at a truncate.
pub(super) struct Meeting {
    pub(super) partition: Partition,
    /// Just before the record.
    pub(super) place: Place,
    pub(super) timestamp: Option<i64>,
    /// Of the record's value, which is the same in every partition.
    pub(super) checksum: u32,
    pub(super) table: Arc<Table>,
    pub(super) transaction: Transaction,
    pub(super) everywhere: bool,
    pub(super) desk: Arc<Desk>,
    pub(super) out: Feed,
    /// Asks for what is durable to be published now.
    pub(super) publish: Arc<Notify>,
}

/// What another partition's place means for one that waits for it.
#[derive(Debug, PartialEq)]
enum Sign {
    Ready,
    NotYet,
    /// It would never get there.
    Missed,
}

impl Meeting {
    /// Returns the place after the record, which is durable.
    pub(super) async fn hold(mut self) -> Result<Place> {
        let (offset, checksum) = (self.place.next, self.checksum);
        let (others, is_alone) = self.others().await?;
        if !is_alone && !self.everywhere {
            return Err(self.refusal("is in one partition only, so it has no order among the rows of the others"));
        }
        let passed = if is_alone || self.partition.index == 0 {
            if self.place.halt != Some(Halt::Emptied(checksum)) {
                let passed = self.place.passed;
                self.wait_for(&others, |other| has_arrived(other, checksum, passed)).await?;
                self.reach(Place { halt: Some(Halt::Emptied(checksum)), ..self.place }).await?;
            }
            // A partition that had no rows may have got some too early.
            let (others, _) = self.others().await?;
            self.wait_for(&others, |other| has_passed(other, offset)).await?;
            if self.partition.index == 0 { Some(offset) } else { self.place.passed }
        } else {
            self.reach(Place { halt: Some(Halt::Waiting(checksum)), ..self.place }).await?;
            let (first, passed) = (Partition { index: 0, ..self.partition.clone() }, self.place.passed);
            Some(self.wait_for(&[first], |first| has_emptied(first, checksum, passed)).await?[0].next)
        };
        let last = Some((offset, self.timestamp));
        self.reach(Place { last, passed, ..Place::at(offset + 1) }).await?;
        Ok(self.place)
    }

    /// The topic's other partitions that have records, and whether this one may go ahead by itself. A table without
    /// a key uses only the first.
    async fn others(&self) -> Result<(Vec<Partition>, bool)> {
        let topic = self.partition.topic.clone();
        let mut bounds = self.desk.ask(move |desk| desk.bounds(&desk.partitions(Some(&topic))?)).await?;
        bounds.retain(|partition, offsets| *partition != self.partition && !offsets.is_empty());
        let is_alone = bounds.is_empty();
        Ok((bounds.into_keys().collect(), is_alone))
    }

    async fn reach(&mut self, place: Place) -> Result<()> {
        let lane = self.partition.lane();
        let mut batch = Batch::new(lane.clone());
        if matches!(place.halt, Some(Halt::Emptied(_))) {
            batch.begin(self.transaction.clone());
            // A target may drop its indexes for a copy, until the table is ready.
            for op in [Op::Truncate, Op::Ready] {
                batch.start(op, &self.table, place.offset()).finish()?;
            }
        }
        batch.mark(lane, place.position());
        self.out.send(batch).await?;
        self.out.flush().await?;
        self.place = place;
        self.publish.notify_one();
        Ok(())
    }

    /// Waits until each of these partitions is ready, and returns their places.
    async fn wait_for(&mut self, others: &[Partition], sign: impl Fn(&Place) -> Sign) -> Result<Vec<Place>> {
        if others.is_empty() {
            return Ok(Vec::new());
        }
        if self.place.halt.is_none() {
            self.reach(Place { halt: Some(Halt::Waiting(self.checksum)), ..self.place }).await?;
        }
        let (started, epoch, others) = (Instant::now(), self.out.context().epoch(), Arc::<[_]>::from(others));
        let mut bounds = None::<Bounds>;
        loop {
            let asked = others.clone();
            let places = self.desk.ask(move |desk| desk.published(&asked, epoch)).await?;
            if places.iter().all(|place| place.as_ref().is_some_and(|place| sign(place) == Sign::Ready)) {
                return Ok(places.into_iter().flatten().collect());
            }
            if let Some(bounds) = &bounds {
                for (other, place) in others.iter().zip(&places) {
                    let offsets = &bounds[other];
                    let has_missed = match place.map(|place| (sign(&place), place)) {
                        Some((Sign::NotYet, place)) => place.halt.is_none() && place.next >= offsets.end,
                        Some((sign, _)) => sign == Sign::Missed,
                        None => offsets.is_empty(),
                    };
                    if has_missed {
                        return Err(self.refusal(&format!(
                            "is missing from partition {}, which was added later, or has lost it to retention",
                            other.index
                        )));
                    }
                }
            } else if started.elapsed() > self.desk.settings.session * 2 {
                // By now the record is written everywhere, and each shard has a live owner that has published.
                let asked = others.clone();
                bounds = Some(self.desk.ask(move |desk| desk.bounds(&asked)).await?);
            }
            tokio::time::sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(500)))
                .await;
        }
    }

    fn refusal(&self, flaw: &str) -> Error {
        Error::fatal(format!("the truncate at offset {} of {} {flaw}", self.place.next, self.partition))
            .in_table(&self.table.name)
            .with_remedy("set `truncates: false` to pass it over, and delete the table's earlier rows yourself")
    }
}

/// Step 2, for a first partition that last `passed` that truncate.
fn has_arrived(other: &Place, checksum: u32, passed: Option<i64>) -> Sign {
    match other.halt {
        Some(Halt::Waiting(_)) if other.passed.is_some() && other.passed < passed => Sign::NotYet,
        Some(Halt::Waiting(theirs)) if theirs == checksum => Sign::Ready,
        Some(_) => Sign::Missed,
        None => Sign::NotYet,
    }
}

/// Step 3, for a partition that last `passed` that truncate.
fn has_emptied(first: &Place, checksum: u32, passed: Option<i64>) -> Sign {
    match first.halt {
        _ if Some(first.next) <= passed => Sign::NotYet,
        Some(Halt::Emptied(theirs)) if theirs == checksum => Sign::Ready,
        Some(Halt::Waiting(theirs) | Halt::Emptied(theirs)) if theirs != checksum => Sign::Missed,
        _ => Sign::NotYet,
    }
}

/// Step 4, for the truncate at this offset of the first partition.
fn has_passed(other: &Place, offset: i64) -> Sign {
    if other.passed == Some(offset) { Sign::Ready } else { Sign::NotYet }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_truncates_that_look_alike_are_kept_apart() {
        let at = |next, halt, passed| Place { halt: Some(halt), passed, ..Place::at(next) };
        let first = at(10, Halt::Emptied(0), None);
        assert_eq!(has_emptied(&first, 0, None), Sign::Ready);
        assert_eq!(has_emptied(&first, 0, Some(10)), Sign::NotYet);
        assert_eq!(has_passed(&at(4, Halt::Waiting(0), Some(10)), 10), Sign::Ready);
        assert_eq!(has_arrived(&at(4, Halt::Waiting(0), Some(10)), 0, Some(10)), Sign::Ready);
        assert_eq!(has_arrived(&at(3, Halt::Waiting(0), Some(7)), 0, Some(10)), Sign::NotYet);
        assert_eq!(has_arrived(&at(4, Halt::Waiting(1), Some(10)), 0, Some(10)), Sign::Missed);
    }
}
