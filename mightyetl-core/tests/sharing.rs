//! A standby's part in another instance's run, with a target in memory.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mightyetl_core::copy::{
    Copier, Entry, Footprint, Found, Header, Ledger, Mode, Moment, Reader, Rows, Schema, SharedTarget, Stage,
};
use mightyetl_core::{
    Batch, Catalog, Checkpoint, Column, Context, Durable, Error, Feed, Holds, Lane, Offset, Outcome, Phase, Pipeline,
    Result, Resume, Source, Table, TableName, Target, Type, async_trait,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const RANGES: usize = 8;

#[derive(Default)]
struct State {
    held: Checkpoint,
    fails_a_peek: bool,
    has_peeked: bool,
    /// Whether other instances have finished every range.
    is_copied: bool,
    claims: usize,
    locks: HashSet<Lane>,
    most_locks: usize,
}

#[derive(Clone, Default)]
struct Store(Arc<Mutex<State>>, watch::Sender<()>);

impl Store {
    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let result = act(&mut self.0.lock().unwrap());
        self.1.send_replace(());
        result
    }

    async fn until(&self, holds: fn(&State) -> bool) {
        self.1.subscribe().wait_for(|()| holds(&self.0.lock().unwrap())).await.unwrap();
    }
}

#[async_trait]
impl Target for Store {
    async fn open(&mut self, _: &Context) -> Result<Holds> {
        Ok(Holds::Checkpoint(self.with(|state| state.held.clone())))
    }

    async fn write(&mut self, _: &Batch) -> Result<()> {
        Ok(())
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        self.with(|state| state.held = at.clone());
        Ok(Durable::now())
    }

    async fn peek(&self, _: &Context) -> Result<Option<Checkpoint>> {
        self.with(|state| {
            if std::mem::take(&mut state.fails_a_peek) {
                return Err(Error::transient("too many connections"));
            }
            state.has_peeked = true;
            Ok(Some(state.held.clone()))
        })
    }

    async fn close(&mut self) {
        self.with(|state| state.locks.clear());
    }

    fn shared(&mut self) -> Option<&mut dyn SharedTarget> {
        Some(self)
    }
}

#[async_trait]
impl SharedTarget for Store {
    async fn admit(&mut self, _: &Arc<Table>) -> Result<()> {
        Ok(())
    }

    async fn invite(&mut self) -> Result<()> {
        Ok(())
    }

    async fn dismiss(&mut self) -> Result<()> {
        Ok(())
    }

    async fn join(&mut self, _: &Context) -> Result<Option<Checkpoint>> {
        Ok(Some(self.with(|state| state.held.clone())))
    }

    async fn claim(&mut self, lane: &Lane) -> Result<bool> {
        self.with(|state| {
            state.locks.insert(lane.clone());
            (state.claims, state.most_locks) = (state.claims + 1, state.most_locks.max(state.locks.len()));
        });
        Ok(true)
    }

    async fn release(&mut self, lane: &Lane) -> Result<()> {
        self.with(|state| state.locks.remove(lane));
        Ok(())
    }

    async fn positions(&mut self, lanes: &[Lane]) -> Result<Checkpoint> {
        let (mut stored, end) = (Checkpoint::default(), self.with(|state| state.is_copied.then_some(Offset::END)));
        lanes.iter().for_each(|lane| stored.set(lane.clone(), end.map(Into::into)));
        Ok(stored)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Kept {}

impl Header for Kept {
    const LANE: &str = "kept";
}

impl Footprint for Kept {
    fn id(&self) -> u64 {
        1
    }
}

struct Broken;

#[async_trait]
impl Reader for Broken {
    type Query = ();

    async fn read(&mut self, _: &(), _: Option<&[String]>, _: Option<&[String]>, _: &mut Rows<'_>) -> Result<()> {
        Err(Error::fatal("it reads nothing"))
    }
}

/// Plans the copy of one table. It stands by until the store is in the state that it `awaits`.
#[derive(Clone)]
struct Planner {
    store: Store,
    awaits: fn(&State) -> bool,
}

#[async_trait]
impl Source for Planner {
    async fn open(&mut self, pipeline: &Context) -> Result<Catalog> {
        if !pipeline.is_partner() && !self.store.with(|state| (self.awaits)(state)) {
            pipeline.report(|status| status.phase = Phase::Standby);
            self.store.until(self.awaits).await;
        }
        Ok(Catalog::default())
    }

    async fn run(&mut self, from: Resume, out: &Feed) -> Result<()> {
        let (mut ledger, name) = (Ledger::<Kept, Kept>::load(&from)?, TableName::new("s", "t"));
        let new = Entry::new(name.clone(), Stage::Pending { wipe: false }, Kept {}, Vec::new(), 0);
        ledger.tables.entry(name.clone()).or_insert(new);
        let schema = Schema::new(Arc::new(Table::new(name, [Column::new("id", Type::Int32)]).with_key([0])));
        let (footprint, key, bytes) = (Kept {}, Vec::new(), 1 << 30);
        let found = Found { schema, footprint, key, ordered: true, unchanged: true, bytes, rows: 0, query: () };
        let mut copier = Copier::new(&mut ledger, Moment::default(), Mode::Copy, Some(1), out);
        copier.add(found, async |_| Ok(((1..RANGES).map(|id| vec![id.to_string()]).collect(), 0))).await?;
        copier.run(vec![Broken]).await
    }

    fn partner(&self) -> Option<Box<dyn Source>> {
        Some(Box::new(self.clone()))
    }
}

fn pipeline(store: &Store, awaits: fn(&State) -> bool) -> Pipeline {
    Pipeline::new("p", Planner { store: store.clone(), awaits }).to(store.clone())
}

async fn run(pipeline: Pipeline) -> Result<Outcome> {
    tokio::time::timeout(Duration::from_secs(60), pipeline.spawn().wait()).await.expect("it hangs")
}

#[tokio::test]
async fn no_instance_keeps_the_lock_of_a_range_that_another_has_finished() {
    let store = Store::default();
    run(pipeline(&store, |_| true)).await.unwrap_err();
    store.with(|state| *state = State { held: state.held.clone(), is_copied: true, ..State::default() });
    run(pipeline(&store, |state| state.claims >= RANGES)).await.unwrap();
    assert_eq!(store.with(|state| (state.claims, state.most_locks)), (2 * RANGES, 1));
}

#[tokio::test]
async fn a_standby_that_first_fails_to_reach_the_target_does_not_start_over_a_second_time() {
    let store = Store::default();
    store.with(|state| (state.fails_a_peek, state.is_copied) = (true, true));
    let standby = tokio::spawn(run(pipeline(&store, |state| state.held.is_finished()).again()));
    store.until(|state| state.has_peeked).await;
    run(pipeline(&store, |_| true).again()).await.unwrap();
    assert_eq!((standby.await.unwrap().unwrap(), store.with(|state| state.held.epoch())), (Outcome::Finished, 1));
}
