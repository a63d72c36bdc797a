//! What only a source's table is asked.

use mightyetl_core::proof::{Activity, SourceRows};
use mightyetl_core::{Result, async_trait};
use serde::Deserialize;

use super::{PgRows, VERSION};
use crate::ranges;
use crate::sql::{ident, select_one};

/// Small ranges are read at nearly the same moment at both ends, and are quick to read again.
const LEAST_RANGE_PAGES: u64 = 512;
const MOST_RANGES: u64 = 256;
const SAMPLED_PAGES_PER_RANGE: u64 = 4;

impl PgRows<'_> {
    /// A query for the OIDs of the table and its partitions.
    fn parts(&self) -> String {
        format!("SELECT {0}::oid UNION SELECT relid::oid FROM pg_partition_tree({0}::oid::regclass)", self.stored.oid)
    }
}

#[async_trait]
impl SourceRows for PgRows<'_> {
    async fn split(&self, column: usize) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Size {
            pages: u64,
        }
        let query = format!(
            "SELECT coalesce(sum(pg_relation_size(oid)), 0)::int8 / current_setting('block_size')::int AS pages
            FROM ({}) parts (oid)",
            self.parts()
        );
        let Size { pages } = select_one(self.client, &query).await?;
        let count = (pages / LEAST_RANGE_PAGES).min(MOST_RANGES);
        if count < 2 {
            return Ok(Vec::new());
        }
        let share = (count * SAMPLED_PAGES_PER_RANGE) as f64 / pages as f64;
        let column = ident(&self.stored.fields[column].name);
        Ok(ranges::cuts(self.client, &self.from(), &column, count, share).await?.0.concat())
    }

    /// The server's statistics would be cheaper than a scan, but they come seconds late.
    async fn activity(&self) -> Result<Activity> {
        #[derive(Deserialize)]
        struct Count {
            count: u64,
            sum: i128,
        }
        // Locks come first, so that a writer that commits between the two queries is seen by one of them. Whoever has
        // written has a transaction id, which one that only holds or awaits a lock has not.
        let writers = format!(
            "WITH locks AS (SELECT * FROM pg_locks)
            SELECT count(DISTINCT virtualtransaction), 0 AS sum FROM locks
            WHERE mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND relation IN ({})
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND virtualtransaction IN (SELECT virtualtransaction FROM locks WHERE locktype = 'transactionid')",
            self.parts()
        );
        let open_writers = select_one::<Count>(self.client, &writers).await?.count;
        if open_writers > 0 {
            return Ok(Activity { open_writers, ..Activity::default() });
        }
        let versions = format!("SELECT count(*), coalesce(sum({VERSION}), 0) AS sum {}", self.clauses(""));
        let Count { count, sum } = select_one(self.client, &versions).await?;
        Ok(Activity { open_writers, version: (count, sum), next_numbers: self.next_numbers().await? })
    }
}
