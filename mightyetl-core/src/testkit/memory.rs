//! A source and a target in memory, for tests.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;

use crate::{
    Batch, Cell, Change, Checkpoint, Context, Durable, Error, Feed, Holds, Op, Result, Resume, Row, Source, TableName,
    Target,
};

/// A finite source of prepared batches. It waits for each transaction to be durable, so each gets its own commit.
#[derive(Clone, Debug)]
pub struct Script(pub Vec<Batch>);

#[async_trait]
impl Source for Script {
    async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
        for batch in &self.0 {
            out.send(batch.clone()).await?;
            if !batch.mid_transaction {
                out.flush().await?;
            }
        }
        Ok(())
    }
}

/// An owned copy of a change. A NULL is `None`, and an unchanged cell is [`Recorded::UNCHANGED`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recorded {
    /// What happened.
    pub op: Op,
    /// The table.
    pub table: TableName,
    /// The names of its columns.
    pub columns: Vec<String>,
    /// The indexes of its key's columns.
    pub key: Vec<usize>,
    /// The old row, or nothing.
    pub before: Vec<Option<String>>,
    /// The new row, or nothing.
    pub after: Vec<Option<String>>,
}

impl Recorded {
    /// Stands for [`Cell::Unchanged`].
    pub const UNCHANGED: &str = "<unchanged>";
}

impl From<Change<'_>> for Recorded {
    fn from(change: Change<'_>) -> Self {
        let owned = |row: Option<Row<'_>>| {
            let cells = row.into_iter().flat_map(Row::cells);
            cells
                .map(|cell| if cell == Cell::Unchanged { Some(Self::UNCHANGED) } else { cell.value() }.map(Into::into))
                .collect()
        };
        let table = change.table();
        Self {
            op: change.op(),
            table: table.name.clone(),
            columns: table.columns.iter().map(|column| column.name.clone()).collect(),
            key: table.key.clone(),
            before: owned(change.before()),
            after: owned(change.after()),
        }
    }
}

/// An exactly-once target that keeps every change. Clones share what is committed, as clients of one server do.
#[derive(Clone, Debug, Default)]
pub struct Recorder {
    committed: Arc<Mutex<Committed>>,
    pending: Vec<Recorded>,
    writer: u64,
    shard: Option<u32>,
    splits: bool,
    has_twins: bool,
}

#[derive(Debug, Default)]
struct Committed {
    changes: Vec<Recorded>,
    /// By shard.
    places: HashMap<Option<u32>, Place>,
}

#[derive(Debug, Default)]
struct Place {
    checkpoint: Checkpoint,
    writer: u64,
}

impl Recorder {
    /// Lets it commit inside a source transaction, as a broker does.
    pub fn splitting(mut self) -> Self {
        self.splits = true;
        self
    }

    /// Lets the [shards](crate::Group) of a source write to it side by side.
    pub fn with_twins(mut self) -> Self {
        self.has_twins = true;
        self
    }

    /// Every committed change, in order.
    pub fn changes(&self) -> Vec<Recorded> {
        self.committed().changes.clone()
    }

    /// The committed checkpoint.
    pub fn checkpoint(&self) -> Checkpoint {
        self.checkpoint_of(None)
    }

    fn checkpoint_of(&self, shard: Option<u32>) -> Checkpoint {
        self.committed().places.entry(shard).or_default().checkpoint.clone()
    }

    fn committed(&self) -> MutexGuard<'_, Committed> {
        self.committed.lock().expect("nothing panics under this lock")
    }
}

#[async_trait]
impl Target for Recorder {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.pending.clear();
        self.shard = pipeline.shard().map(|shard| shard.index);
        self.writer = {
            let mut committed = self.committed();
            let place = committed.places.entry(self.shard).or_default();
            place.writer += 1;
            place.writer
        };
        Ok(Holds::Checkpoint(self.checkpoint_of(self.shard)))
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        self.pending.extend(batch.iter().map(Recorded::from));
        Ok(())
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        let pending = std::mem::take(&mut self.pending);
        let mut committed = self.committed();
        let place = committed.places.entry(self.shard).or_default();
        if place.writer != self.writer {
            return Err(Error::transient("a later writer has opened the recorder"));
        }
        place.checkpoint = at.clone();
        committed.changes.extend(pending);
        Ok(Durable::now())
    }

    fn name(&self) -> &str {
        "recorder"
    }

    fn splits_transactions(&self) -> bool {
        self.splits
    }

    fn twin(&self) -> Option<Box<dyn Target>> {
        self.has_twins.then(|| Box::new(self.clone()) as _)
    }

    async fn peek(&self, pipeline: &Context) -> Result<Option<Checkpoint>> {
        Ok(Some(self.checkpoint_of(pipeline.shard().map(|shard| shard.index))))
    }
}
