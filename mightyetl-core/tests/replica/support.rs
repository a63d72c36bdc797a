//! Drives a replica as the engine would.

use std::collections::BTreeMap;
use std::sync::Arc;

use mightyetl_core::replica::{Key, Map};
use mightyetl_core::{
    Batch, Cell, Checkpoint, Column, Context, Holds, Offset, Op, Replica, Result, Table, TableName, Target,
    Transaction, Type,
};

pub const LANE: &str = "log";
/// Stand for cells without text.
pub const NULL: &str = "<null>";
pub const SAME: &str = "<unchanged>";

/// `s.NAME`, with numbered columns. `id` is an integer and the key, `amount` is a decimal, and the rest are text.
pub fn table(name: &str, columns: &[(u32, &str)]) -> Arc<Table> {
    let columns = columns.iter().map(|&(id, name)| {
        let ty = match name {
            "id" => Type::Int64,
            "amount" => Type::Decimal(None),
            _ => Type::Text,
        };
        let mut column = Column::new(name, ty);
        column.id = Some(id);
        column
    });
    let table = Table::new(TableName::new("s", name), columns);
    let key = table.column("id");
    Arc::new(table.with_key(key))
}

pub fn contents<K: Key + Ord, V: Clone + Send + Sync + 'static>(map: &Map<K, V>) -> Vec<(K, V)> {
    let snapshot = map.snapshot();
    BTreeMap::from_iter(snapshot.iter().map(|(key, value)| (key.clone(), value.clone()))).into_iter().collect()
}

pub struct Driver {
    pub replica: Replica,
    pub at: Checkpoint,
    pub transaction: Transaction,
}

impl Driver {
    pub async fn open(replica: Replica) -> Result<Self> {
        let mut driver = Self { replica, at: Checkpoint::default(), transaction: Transaction::default() };
        driver.transaction.id = Some(1);
        driver.reopen().await?;
        Ok(driver)
    }

    pub async fn reopen(&mut self) -> Result<()> {
        self.replica.close().await;
        self.at = match self.replica.open(&Context::new("test")).await? {
            Holds::Checkpoint(at) | Holds::InMemory(at) => at,
            other => panic!("{other:?}"),
        };
        Ok(())
    }

    /// How many changes it has been given.
    pub fn count(&self) -> u64 {
        self.at.get(LANE).map_or(0, |position| position.offset.0)
    }

    /// Writes a change, and leaves its transaction open.
    pub async fn write(&mut self, op: Op, table: &Arc<Table>, cells: &[&str]) -> Result<()> {
        let (mut batch, offset) = (Batch::new(LANE), Offset::from(self.count() + 1));
        let cells = cells.iter().map(|&cell| match cell {
            NULL => Cell::Null,
            SAME => Cell::Unchanged,
            text => Cell::Value(text),
        });
        batch.begin(self.transaction.clone());
        batch.push(op, table, offset, cells)?;
        self.at.set(LANE.into(), Some(offset.into()));
        self.replica.write(&batch).await
    }

    pub async fn end(&mut self) -> Result<()> {
        self.replica.reached(&self.at).await
    }

    /// A transaction of one change.
    pub async fn try_apply(&mut self, op: Op, table: &Arc<Table>, cells: &[&str]) -> Result<()> {
        self.write(op, table, cells).await?;
        self.end().await
    }

    pub async fn apply(&mut self, op: Op, table: &Arc<Table>, cells: &[&str]) {
        self.try_apply(op, table, cells).await.unwrap();
    }

    pub async fn start_copy(&mut self, table: &Arc<Table>) {
        let id = self.transaction.id.take();
        self.apply(Op::Truncate, table, &[]).await;
        self.transaction.id = id;
    }

    pub async fn copy(&mut self, table: &Arc<Table>, rows: &[&[&str]]) {
        for row in rows {
            self.apply(Op::Read, table, row).await;
        }
        self.apply(Op::Ready, table, &[]).await;
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.replica.commit(&self.at).await?.await
    }
}
