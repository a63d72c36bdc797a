//! Requests to copy a table again, which wait in a table of the source's database for the instance that is active.

use std::collections::BTreeMap;

use mightyetl_core::selection::Pattern;
use mightyetl_core::{Error, Result};

use super::session::{DENIED, NO_SUCH_TABLE, Session, is_one_of};
use crate::mysql::catalog;
use crate::mysql::error::Doing;
use crate::mysql::sql::literal;

const TABLE: &str = "_mightyetl_copies";

/// For each table, a number that grows with each request.
pub(super) type Requests = BTreeMap<String, u64>;

pub(super) async fn make(session: &Session, table: &str) -> Result<()> {
    let read = catalog::read(&mut *session.sql.lock().await, session.server, &session.selection).await?;
    let pattern = Pattern::parse(table, session.settings.database())?;
    let found = pattern.pick(&read, |definition| &definition.name).ok_or_else(|| {
        Error::config(format!("the pipeline reads no table {table}")).with_remedy("name one that `tables` selects")
    })?;
    // The time, so that a request is new even if someone has dropped the earlier ones.
    let statements = format!(
        "CREATE TABLE IF NOT EXISTS {TABLE} (pipeline VARBINARY(255), table_name VARBINARY(1024),
            requested BIGINT NOT NULL, PRIMARY KEY (pipeline, table_name)) COMMENT 'mightyETL 1';
        REPLACE INTO {TABLE} VALUES ({}, {}, UNIX_TIMESTAMP(NOW(6)) * 1000000)",
        literal(&session.pipeline),
        literal(&found.name.to_string())
    );
    session.query::<u64>(&statements).await.doing(format!("leaving the request in {TABLE}")).map(drop)
}

pub(super) async fn read(session: &Session) -> Result<Requests> {
    let query = format!("SELECT table_name, requested FROM {TABLE} WHERE pipeline = {}", literal(&session.pipeline));
    match session.query::<(String, u64)>(&query).await {
        Err(error) if is_one_of(&error, &NO_SUCH_TABLE) || is_one_of(&error, &DENIED) => Ok(Requests::new()),
        requests => Ok(requests.doing(format!("reading {TABLE}"))?.into_iter().collect()),
    }
}

pub(super) async fn remove(session: &Session) -> Result<Vec<String>> {
    if read(session).await?.is_empty() {
        return Ok(Vec::new());
    }
    let delete = format!("DELETE FROM {TABLE} WHERE pipeline = {}", literal(&session.pipeline));
    session.query::<u64>(&delete).await.doing(format!("deleting from {TABLE}"))?;
    Ok(vec![format!("removed the pipeline's rows from {TABLE}, and left that table")])
}
