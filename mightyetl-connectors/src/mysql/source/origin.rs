//! What a verification needs of the source: which rows the pipeline reads, and how far a target has got with them.

use std::sync::Arc;

use mightyetl_core::copy::Stage;
use mightyetl_core::{Catalog, Error, Offset, Result, Resume, Table, TableName};

use super::footprint::Ledger;
use super::place::{LOG, Place};
use super::session::Session;
use super::{lock, preflight};
use crate::mysql::catalog::Definition;
use crate::mysql::settings::Settings;
use crate::mysql::types::ZeroDates;

pub(crate) struct Origin {
    session: Session,
    catalog: Catalog,
    definitions: Vec<Definition>,
}

impl Origin {
    pub(super) async fn new(session: Session) -> Result<Self> {
        let (catalog, definitions) = preflight::run(&session).await.map_err(Error::first_of)?;
        Ok(Self { session, catalog, definitions })
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.session.settings
    }

    pub(crate) fn zero_dates(&self) -> ZeroDates {
        self.session.config.zero_dates
    }

    pub(crate) fn definition(&self, name: &TableName) -> Option<&Definition> {
        self.definitions.iter().find(|definition| definition.name == *name)
    }

    /// The condition on the rows that the pipeline reads.
    pub(crate) fn filter(&self, name: &TableName) -> Option<&str> {
        self.session.wanted(name)?.filter.as_deref()
    }

    pub(crate) async fn position(&self) -> Result<Offset> {
        Ok(if self.session.config.follows() { Place::end(&self.session).await?.number() } else { 0 }.into())
    }

    pub(crate) fn reached(&self, held: &Resume, tables: &[Arc<Table>]) -> Result<Option<Offset>> {
        let (ledger, follows) = (Ledger::load(held)?, self.session.config.follows());
        if follows && ledger.header.as_ref().is_some_and(|header| header.gtids != self.session.gtids) {
            return Err(Error::fatal(
                "gtid_mode has changed since the pipeline began, so their positions differ in kind",
            )
            .with_remedy("start over with `mightyetl run FILE --again`"));
        }
        // Without a log a table's last stage is its copy, and the checkpoint itself says when that is finished.
        let is_whole = |stage: &Stage| *stage == Stage::Live || !follows && matches!(stage, Stage::Copying(_));
        if !tables.iter().all(|table| ledger.tables.get(&table.name).is_some_and(|entry| is_whole(&entry.stage))) {
            return Ok(None);
        }
        Ok(if follows { held.position(LOG).map(|position| position.offset) } else { Some(Offset::default()) })
    }

    pub(crate) async fn is_running(&self) -> Result<bool> {
        lock::is_held(&self.session).await
    }
}
