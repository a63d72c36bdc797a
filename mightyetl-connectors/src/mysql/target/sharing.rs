//! Lets several instances copy into one database, by its named locks.

use std::sync::Arc;

use mightyetl_core::copy::SharedTarget;
use mightyetl_core::{Checkpoint, Context, Lane, Result, Table, async_trait};
use mysql_async::Conn;

use super::locks::Locks;
use super::writer::Writer;
use super::{MySqlTarget, checkpoints};

impl MySqlTarget {
    async fn session(&mut self) -> Result<(&mut Conn, &Locks)> {
        self.writer()?.session().await
    }
}

#[async_trait]
impl SharedTarget for MySqlTarget {
    async fn admit(&mut self, table: &Arc<Table>) -> Result<()> {
        let admitted = self.writer()?.admit(table).await;
        self.close_after(admitted)
    }

    async fn invite(&mut self) -> Result<()> {
        let (conn, locks) = self.session().await?;
        locks.open_door(conn).await
    }

    async fn dismiss(&mut self) -> Result<()> {
        let (conn, locks) = self.session().await?;
        locks.dismiss(conn).await
    }

    async fn join(&mut self, pipeline: &Context) -> Result<Option<Checkpoint>> {
        self.writer = None;
        let Some((writer, held)) = Writer::open(self, pipeline, true).await? else { return Ok(None) };
        self.writer = Some(Box::new(writer));
        Ok(Some(held))
    }

    async fn claim(&mut self, lane: &Lane) -> Result<bool> {
        let (conn, locks) = self.session().await?;
        locks.claim(conn, lane).await
    }

    async fn release(&mut self, lane: &Lane) -> Result<()> {
        let (conn, locks) = self.session().await?;
        locks.release(conn, lane).await
    }

    async fn positions(&mut self, lanes: &[Lane]) -> Result<Checkpoint> {
        let (conn, locks) = self.session().await?;
        checkpoints::positions(conn, &locks.pipeline, lanes).await
    }
}
