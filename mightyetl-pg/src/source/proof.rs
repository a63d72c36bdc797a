//! The source's side of a verification: which rows the pipeline reads, and how far a target has got with them.

use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::copy::Stage;
use mightyetl_core::proof::{SourceProof, SourceRows};
use mightyetl_core::{Catalog, Error, Offset, Result, Resume, Table, async_trait};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::catalog::Survey;
use super::ledger::Ledger;
use super::preflight::Findings;
use super::session::Session;
use super::stream::WAL;
use super::{Mode, lock, preflight, shape};
use crate::proof::PgRows;
use crate::sql::select;

const STANDBY_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Origin {
    session: Session,
    catalog: Catalog,
    survey: Survey,
}

impl Origin {
    pub(super) async fn new(session: Session) -> Result<Self> {
        let (catalog, Findings { survey, .. }) = preflight::run(&session, true).await.map_err(Error::first_of)?;
        Ok(Self { session, catalog, survey })
    }

    fn has_log(&self) -> bool {
        self.session.config.mode != Mode::Copy
    }
}

#[async_trait]
impl SourceProof for Origin {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    async fn rows<'a>(&'a self, table: &'a Table) -> Result<Box<dyn SourceRows + 'a>> {
        let found = self.survey.tables.get(&table.name).ok_or_else(|| Error::transient("the table was dropped"))?;
        let filter = shape::row_filter(&self.session, found);
        Ok(Box::new(PgRows::open(&self.session.sql, &table.name, table, filter).await?))
    }

    async fn position(&self) -> Result<Offset> {
        Ok(if self.has_log() { self.session.horizon().await?.into() } else { Offset::default() })
    }

    fn reached(&self, held: &Resume, tables: &[Arc<Table>]) -> Result<Option<Offset>> {
        let ledger = Ledger::load(held)?;
        // Without a log a table's last stage is its copy, and the checkpoint itself says when that is finished.
        let is_whole = |stage: &Stage| *stage == Stage::Live || !self.has_log() && matches!(stage, Stage::Copying(_));
        if !tables.iter().all(|table| ledger.tables.get(&table.name).is_some_and(|entry| is_whole(&entry.stage))) {
            return Ok(None);
        }
        Ok(if self.has_log() { held.position(WAL).map(|position| position.offset) } else { Some(Offset::default()) })
    }

    /// A commit that waits for a synchronous standby is in the log, and not yet in any snapshot.
    async fn await_commits(&self) -> Result<()> {
        #[derive(Deserialize, PartialEq)]
        struct Commit {
            id: String,
        }
        let query = "SELECT backend_xid::text AS id FROM pg_stat_activity
            WHERE wait_event = 'SyncRep' AND datname = current_database() AND backend_xid IS NOT NULL";
        let (mut waiting, started) = (select::<Commit>(&self.session.sql, query).await?, Instant::now());
        while !waiting.is_empty() {
            if started.elapsed() > STANDBY_PATIENCE {
                let cause = format!("a commit has waited {STANDBY_PATIENCE:?} for a synchronous standby");
                return Err(Error::transient(cause));
            }
            sleep(Duration::from_millis(10)).await;
            let still: Vec<Commit> = select(&self.session.sql, query).await?;
            waiting.retain(|commit| still.contains(commit));
        }
        Ok(())
    }

    async fn is_running(&self) -> Result<bool> {
        lock::is_held(&self.session).await
    }
}
