//! Cuts tables into ranges, or takes up the ranges of an interrupted copy.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Offset, Result, Resume, Transaction};
use serde::Deserialize;
use tokio_postgres::Client;

use super::Moment;
use super::progress::Progress;
use super::range::Range;
use crate::ranges;
use crate::source::catalog::{Definition, Survey};
use crate::source::drift::Footprint;
use crate::source::ledger::{Ledger, Plan, Stage};
use crate::source::session::{Session, oid_array, select};
use crate::source::shape::{Shape, row_filter};
use crate::sql::ident;

/// Below this a range is not worth a query of its own.
const LEAST_RANGE_BYTES: u64 = 8 << 20;
/// More ranges than readers even out ranges that turn out unequal.
const RANGES_PER_JOB: u64 = 2;
const SAMPLED_PAGES_PER_RANGE: u64 = 32;

/// All that the readers need to know of one table.
pub(super) struct TableCopy {
    pub(super) shape: Shape,
    pub(super) plan: Plan,
    pub(super) transaction: Transaction,
    pub(super) lsn: u64,
    pub(super) progress: Progress,
    /// Whether it is read in the order of its key.
    pub(super) ordered: bool,
    /// Whether the server may sort its ranges. A sort costs more than following the index, unless that means reading
    /// the disk at random.
    pub(super) may_sort: bool,
    oid: u32,
    /// The query, as far as its row filter.
    select: String,
}

#[derive(Default, Deserialize)]
struct Size {
    oid: u32,
    /// With its large values.
    bytes: u64,
    pages: u64,
    rows: f64,
    /// How much the server expects to have cached at once.
    cache_bytes: u64,
}

/// Plans each table in the ledger, the largest first, leaving out those that every target already has whole.
#[allow(clippy::too_many_arguments, reason = "it is one step of `copy::run`, and takes what that has gathered")]
pub(super) async fn make(
    session: &Session,
    reader: &Client,
    ledger: &mut Ledger,
    survey: &Survey,
    tables: &[&Definition],
    moment: &Moment,
    held: &Resume,
    jobs: usize,
) -> Result<Vec<Arc<TableCopy>>> {
    let (round, mode, sizes) = (ledger.next_round(), session.config.mode, sizes(reader, tables).await?);
    let mut copies = Vec::new();
    for &table in tables {
        let entry = ledger.tables.get_mut(&table.name).expect("the table came from the ledger");
        let (shape, footprint) = (Shape::of(session, table)?, Footprint::of(session, survey, table));
        let ordered = table.key(mode).is_some_and(|key| key.ordered);
        let mut size = Size::default();
        for leaf in table.leaves.iter().filter_map(|leaf| sizes.get(&leaf.oid)) {
            (size.bytes, size.pages, size.rows) =
                (size.bytes + leaf.bytes, size.pages + leaf.pages, size.rows + leaf.rows);
        }

        let plan = match &entry.stage {
            Stage::Copying(plan) if is_whole(plan, entry.footprint.oid, held) => continue,
            Stage::Copying(plan)
                if ordered
                    && entry.key == table.key_columns(mode)
                    && entry.footprint.has_columns_of(&footprint)
                    && entry.footprint.drift(&footprint, reader, session, table, false).await?.is_none() =>
            {
                entry.overlap_until = moment.lsn;
                plan.clone()
            }
            stage => {
                let wipe = *stage != Stage::Pending { wipe: false };
                let count = (size.bytes / LEAST_RANGE_BYTES).min(RANGES_PER_JOB * jobs as u64);
                let splits = ordered && count > 1 && jobs > 1;
                let bounds = if splits { bounds(reader, table, &shape, count, &mut size).await? } else { Vec::new() };
                (entry.footprint, entry.key) = (footprint, table.key_columns(mode).to_vec());
                (entry.from, entry.overlap_until, entry.ready) = (moment.lsn, 0, None);
                Plan { round, wipe, bounds }
            }
        };
        entry.stage = Stage::Copying(plan.clone());

        let columns: Vec<_> = shape.table.columns.iter().map(|column| ident(&column.name)).collect();
        let filter = row_filter(session, table);
        let select = format!("SELECT {} FROM {} t WHERE ({filter}\n)", columns.join(", "), table.in_from());
        let mut transaction = Transaction::default();
        transaction.time_us = moment.time_us;
        let lanes =
            || (0..=plan.bounds.len()).map(|range| held.position(&plan.lane(table.oid, range)).map(|at| at.offset));
        let rows = lanes().flatten().map(|offset| if offset >= Offset::END { offset.1 } else { offset.0 }).sum();
        let ranges = lanes().filter(|offset| *offset < Some(Offset::END)).count();
        let may_sort = sizes.values().next().is_some_and(|any| size.bytes > any.cache_bytes);
        let progress = Progress::new(&table.name, rows, size.rows as u64, ranges);
        let copy = TableCopy {
            shape,
            plan,
            transaction,
            lsn: moment.lsn,
            progress,
            ordered,
            may_sort,
            oid: table.oid,
            select,
        };
        copies.push((size.bytes, Arc::new(copy)));
    }
    copies.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    Ok(copies.into_iter().map(|(_, copy)| copy).collect())
}

fn is_whole(plan: &Plan, oid: u32, held: &Resume) -> bool {
    (0..=plan.bounds.len())
        .all(|range| held.position(&plan.lane(oid, range)).is_some_and(|at| at.offset >= Offset::END))
}

async fn sizes(reader: &Client, tables: &[&Definition]) -> Result<HashMap<u32, Size>> {
    // A table that was never analysed is taken to have 50 rows a page.
    let query = format!(
        "SELECT oid::int8, pg_table_size(oid) AS bytes, pages,
            pg_size_bytes(current_setting('effective_cache_size')) AS cache_bytes,
            pages * CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 50 END AS rows
        FROM pg_class, LATERAL (SELECT pg_relation_size(oid) / current_setting('block_size')::int AS pages) p
        WHERE oid = ANY({})",
        oid_array(tables.iter().flat_map(|table| &table.leaves).map(|leaf| leaf.oid))
    );
    Ok(select::<Size>(reader, &query).await?.into_iter().map(|size| (size.oid, size)).collect())
}

/// Keys that cut a table into about `count` equal ranges. Their sample also improves the estimate of its rows.
async fn bounds(
    reader: &Client,
    table: &Definition,
    shape: &Shape,
    count: u64,
    size: &mut Size,
) -> Result<Vec<Vec<String>>> {
    let share = (count * SAMPLED_PAGES_PER_RANGE) as f64 / size.pages as f64;
    let (bounds, rows) = ranges::cuts(reader, &table.in_from(), &key_list(shape), count, share).await?;
    size.rows = rows;
    Ok(bounds)
}

fn key_list(shape: &Shape) -> String {
    shape.table.key.iter().map(|&index| ident(&shape.table.columns[index].name)).collect::<Vec<_>>().join(", ")
}

impl TableCopy {
    /// The ranges that some target still lacks.
    pub(super) fn ranges(self: &Arc<Self>, held: &Resume) -> Vec<Range> {
        let range = |index: usize| {
            let lane = self.plan.lane(self.oid, index);
            let mut starts: Vec<_> =
                held.checkpoints().map(|held| held.get(&lane).cloned().unwrap_or_default()).collect();
            starts.retain(|position| position.offset < Offset::END);
            starts.sort_by_key(|position| position.offset);
            starts.dedup_by_key(|position| position.offset);
            (!starts.is_empty()).then(|| Range { table: self.clone(), index, lane, starts })
        };
        (0..=self.plan.bounds.len()).filter_map(range).collect()
    }

    /// The statement that reads the keys after `after`, up to and including `last`.
    pub(super) fn statement(&self, after: Option<&[String]>, last: Option<&[String]>) -> String {
        let (table, key) = (&self.shape.table, key_list(&self.shape));
        let types: Vec<_> = table.key.iter().map(|&index| &*table.columns[index].declared_type).collect();
        let mut query = self.select.clone() + &ranges::conditions(&key, &types, after, last);
        if self.ordered {
            query += &format!(" ORDER BY {key}");
        }
        query
    }
}
