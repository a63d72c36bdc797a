//! How a pipeline is divided into shards, as its targets remember it.
//!
//! Each shard has checkpoints of its own. The checkpoint under the pipeline's own name then holds only a marker, with
//! the number of shards and the epoch that they all have. So a run that divides the source in another way, or not at
//! all, cannot take the lack of its own checkpoints for a first run, and one commit starts every shard over.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Engine, Outlet};
use crate::{Checkpoint, Context, Error, Offset, Result, Resume, Shard};

const MARKER_LANE: &str = "mightyetl:shards";
const MOST_SHARDS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Division {
    pub(super) count: u32,
    pub(super) epoch: u64,
}

impl Division {
    /// What this checkpoint says, if it is a marker.
    pub(super) fn of(checkpoint: &Checkpoint) -> Option<Self> {
        let count = checkpoint.get(MARKER_LANE)?.offset.0.min(MOST_SHARDS.into()) as u32;
        Some(Self { count, epoch: checkpoint.epoch })
    }

    fn marker(self) -> Checkpoint {
        let mut marker = Checkpoint { epoch: self.epoch, ..Checkpoint::default() };
        marker.set(MARKER_LANE.into(), Some(Offset::from(u64::from(self.count)).into()));
        marker
    }

    pub(super) fn shards(self) -> impl Iterator<Item = Shard> {
        (0..self.count).map(move |index| Shard { index, count: self.count })
    }

    /// Voids what a shard held before the pipeline last started over.
    pub(super) fn current(self, held: Option<Checkpoint>) -> Checkpoint {
        held.filter(|held| held.epoch >= self.epoch).unwrap_or_default()
    }

    /// The error for a run that would read the source in one piece.
    pub(super) fn refuse_whole(self) -> Error {
        Error::fatal(format!("the pipeline has run in {} shards, and would now run in one piece", self.count))
            .with_remedy(
                "leave out the target or store of dead letters that instances cannot write to side by side, or start \
                 over with `mightyetl run FILE --again`",
            )
    }

    /// Fails if a checkpoint of this epoch is of a run that was divided in another way.
    fn admit(self, held: &Checkpoint) -> Result<()> {
        let was = match Self::of(held) {
            _ if held.epoch < self.epoch => return Ok(()),
            Some(was) if was.count != self.count => format!("{} shards", was.count),
            None if held.finished || !held.lanes.is_empty() => "one piece".into(),
            _ => return Ok(()),
        };
        Err(Error::fatal(format!("the pipeline has run in {was}, and would now run in {} shards", self.count))
            .with_remedy("restore the earlier source and targets, or start over with `mightyetl run FILE --again`"))
    }
}

impl Engine {
    /// Has every target remember the number of shards. Also says of each whether it keeps a position.
    pub(super) async fn divide(&mut self, count: u32) -> Result<(Division, Vec<bool>)> {
        if !(1..=MOST_SHARDS).contains(&count) {
            return Err(Error::config(format!("a source has 1 to {MOST_SHARDS} shards, not {count}")));
        }
        let found = self.markers().await?;
        self.is_patient |= found.iter().all(Option::is_some);
        let epoch = found.iter().flatten().map(|held| held.epoch).max();
        let starts_over = self.again && epoch.is_some();
        if starts_over {
            // A shard that runs elsewhere would go on in the old epoch.
            self.open_alone("stop every instance, and give `--again` to only the first that you start").await?;
        }
        let epoch = (epoch.unwrap_or(0) + u64::from(starts_over)).max(self.context.stage_of_run.unwrap_or(0));
        let division = Division { count, epoch };
        found.iter().flatten().try_for_each(|held| division.admit(held))?;

        let mut keeps = Vec::new();
        for (outlet, found) in self.outlets.iter().zip(found) {
            if found.as_ref().and_then(Division::of) == Some(division) {
                keeps.push(true);
                continue;
            }
            let mut outlet = outlet.lock().await;
            let held = outlet.open(&self.context).await?;
            self.is_patient = true;
            keeps.push(held.is_some());
            if let Some(held) = held.filter(|held| Division::of(held) != Some(division)) {
                division.admit(&held)?;
                if held.epoch > division.epoch {
                    return Err(Error::transient("another instance has just started over"));
                }
                outlet.remove_shards(&held, count, &self.context).await?;
                outlet.reset(&division.marker(), None).await?;
                // The other targets follow the one with the highest epoch.
                self.again = false;
            }
            outlet.close().await;
        }
        if starts_over {
            self.source.close(&Resume::default()).await;
        }
        self.again = false;
        Ok((division, keeps))
    }

    /// How the pipeline was last divided, if it was.
    pub(super) async fn division(&self) -> Result<Option<Division>> {
        Ok(self.markers().await?.iter().flatten().max_by_key(|held| held.epoch).and_then(Division::of))
    }

    async fn markers(&self) -> Result<Vec<Option<Checkpoint>>> {
        try_join_all(self.outlets.iter().map(|outlet| async { outlet.lock().await.peek(&self.context).await })).await
    }
}

impl Outlet {
    /// [Peeks](Self::peek), and gives the checkpoints of all shards as one.
    pub(crate) async fn peek_all(&self, context: &Context) -> Result<Option<Arc<Checkpoint>>> {
        let held = self.peek(context).await?;
        let Some(division) = held.as_ref().and_then(Division::of) else { return Ok(held.map(Arc::new)) };
        let peeks = division.shards().map(|shard| async move { self.peek(&context.for_shard(shard)).await });
        let mut all = Checkpoint { epoch: division.epoch, finished: true, ..Checkpoint::default() };
        for held in try_join_all(peeks).await?.into_iter().map(|held| division.current(held)) {
            all.source = all.source.max(held.source);
            all.finished &= held.finished;
            all.lanes.extend(held.lanes);
        }
        Ok(Some(Arc::new(all)))
    }

    /// Removes the checkpoints of the shards that `held` tells of, if it is a marker, from the `first` on.
    pub(super) async fn remove_shards(&self, held: &Checkpoint, first: u32, context: &Context) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        for shard in Division::of(held).into_iter().flat_map(Division::shards).skip(first as usize) {
            removed.extend(self.remove(&context.for_shard(shard)).await?);
        }
        Ok(removed)
    }

    /// Removes every checkpoint, and the marker last: it is what finds the others.
    pub(crate) async fn remove_all(&self, context: &Context) -> Result<Vec<String>> {
        let held = match self.peek(context).await {
            Err(error) if error.is_transient() => return Err(error),
            // A damaged checkpoint is a reason to remove it.
            held => held.ok().flatten().unwrap_or_default(),
        };
        let mut removed = self.remove_shards(&held, 0, context).await?;
        removed.extend(self.remove(context).await?);
        removed.dedup();
        Ok(removed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_marker_opens_and_is_what_we_write() {
        let stored =
            r#"{"version":1,"source":"","epoch":2,"finished":false,"lanes":{"mightyetl:shards":{"offset":[8,0]}}}"#;
        let division = Division::of(&Checkpoint::decode(stored.as_bytes()).unwrap()).unwrap();
        assert_eq!(division, Division { count: 8, epoch: 2 });
        assert_eq!(division.marker().encode(), stored);
    }
}
