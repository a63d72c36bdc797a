//! Queries on PostgreSQL.

use std::sync::Arc;

use mightyetl_core::{Column, Result, Table, async_trait};
use mightyetl_pg::{Query, Settings};

use super::Lookback;
use super::database::{CHUNK_BYTES, Connection, Database, Dialect, Parameter, Rows};

pub(super) const DIALECT: Dialect = Dialect {
    system: "postgresql",
    parameter: '$',
    name_quotes: &[('"', '"')],
    postgres_strings: true,
    is_mysql: false,
    type_of: None,
    is_behind: |cursor, newest, lookback| match lookback {
        Lookback::Time(time) => format!("{cursor} <= {newest} - interval '{} seconds'", time.as_secs_f64()),
        Lookback::Amount(amount) => format!("{cursor} <= {newest} - {amount}"),
    },
};

pub(super) struct Postgres(pub(super) Settings);

#[async_trait]
impl Database for Postgres {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn name(&self) -> String {
        self.0.database().into()
    }

    async fn describe(&self, sql: &str) -> Result<(usize, Vec<Column>)> {
        Query::describe(&self.0, sql).await.map(|described| (described.parameters, described.columns))
    }

    async fn connect(&self, repeatable: bool) -> Result<Box<dyn Connection>> {
        let mut query = Query::connect(&self.0).await?;
        if repeatable {
            // Otherwise a scan starts wherever the last one stopped, and workers' rows come as they are ready.
            query.execute("SET synchronize_seqscans = off; SET max_parallel_workers_per_gather = 0").await?;
        }
        Ok(Box::new(Session { query, reading: None }))
    }
}

struct Session {
    query: Query,
    reading: Option<Arc<Table>>,
}

#[async_trait]
impl Connection for Session {
    async fn start(&mut self, sql: &str, parameters: &[Parameter], table: &Arc<Table>) -> Result<()> {
        let texts: Vec<_> = parameters.iter().map(|Parameter(_, text)| text.as_deref()).collect();
        self.reading = Some(table.clone());
        self.query.start(sql, &texts).await
    }

    async fn next(&mut self) -> Result<Option<Rows>> {
        let Some(table) = self.reading.take() else { return Ok(None) };
        let mut rows = Rows::new();
        if self.query.read(&table, &mut rows.batch, CHUNK_BYTES).await? {
            self.reading = Some(table);
        }
        Ok(Some(rows))
    }

    fn is_idle(&self) -> bool {
        self.query.is_idle()
    }

    async fn close(self: Box<Self>) {
        self.query.close().await;
    }
}
