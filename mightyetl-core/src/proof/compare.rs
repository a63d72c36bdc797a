//! Narrows a table down to suspects: from ranges of its key, through buckets of a range, to single rows.
//!
//! The ends are read at slightly different moments and the target lags, so a suspect proves nothing yet.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::Arc;

use futures_util::future::try_join;

use super::lag::Lag;
use super::{Checksum, Key, KeyRange, Selection, SourceRows, TableReport, TargetProof, TargetRows, Terms};
use crate::{Result, Table};

const BUCKET_ROWS: u64 = 32;
const MOST_BUCKETS: u64 = 1 << 16;
/// About how many rows' keys are held at once.
const MOST_KEYS: usize = 20_000;

/// Keys that may differ, by id.
pub(super) type Suspects = BTreeMap<i64, Key>;

/// One table in the source and in one target.
pub(super) struct Comparison<'a> {
    pub(super) lag: &'a Lag<'a>,
    pub(super) table: &'a [Arc<Table>],
    pub(super) source: Box<dyn SourceRows + 'a>,
    pub(super) target: Box<dyn TargetRows + 'a>,
    pub(super) terms: Terms,
    pub(super) repair: bool,
}

impl<'a> Comparison<'a> {
    pub(super) async fn run(
        lag: &'a Lag<'a>,
        target: &'a dyn TargetProof,
        table: &'a Arc<Table>,
        repair: bool,
    ) -> TableReport {
        tracing::info!("comparing {} in {}", table.name, lag.outlet.name);
        let mut report = TableReport::new(&lag.outlet.name, table);
        let compared = async { Self::open(lag, target, table, repair).await?.scan(&mut report).await }.await;
        report.problem = compared.err();
        report
    }

    async fn open(lag: &'a Lag<'a>, target: &'a dyn TargetProof, table: &'a Arc<Table>, repair: bool) -> Result<Self> {
        let tables = slice::from_ref(table);
        lag.reached(tables).await?;
        let source = lag.source.rows(table).await?;
        let target = match target.rows(table).await {
            Ok(rows) => rows,
            // A column that was just added may be on its way.
            Err(error) => {
                lag.catch_up(tables).await.map_err(|_| error)?;
                target.rows(table).await?
            }
        };
        let terms = Terms::between(&source.layout(), &target.layout());
        Ok(Self { lag, table: tables, source, target, terms, repair })
    }

    async fn scan(&self, report: &mut TableReport) -> Result<()> {
        let bounds = if self.terms.by_range { self.source.split().await? } else { Vec::new() };
        let bound = |index: usize| bounds.get(index).map(Vec::as_slice);
        let mut suspects = Suspects::new();
        for index in 0..=bounds.len() {
            let range = KeyRange { after: index.checked_sub(1).and_then(bound), last: bound(index) };
            let (rows, unequal) = self.unequal_buckets(range, 1).await?;
            report.rows += rows;
            let Some(&(_, rows)) = unequal.first() else { continue };

            let count = (rows / BUCKET_ROWS).clamp(1, MOST_BUCKETS) as u32;
            let mut unequal = self.unequal_buckets(range, count).await?.1.into_iter().peekable();
            while unequal.peek().is_some() {
                let (mut buckets, mut rows) = (Vec::new(), 0);
                while let Some((bucket, more)) = unequal.next_if(|_| rows < MOST_KEYS as u64) {
                    buckets.push(bucket);
                    rows += more;
                }
                suspects.extend(self.unequal_rows(Selection::Buckets(range, &buckets, count)).await?);
                if suspects.len() >= MOST_KEYS {
                    self.judge(std::mem::take(&mut suspects), report).await?;
                }
            }
        }
        self.judge(suspects, report).await
    }

    /// The source's rows in a range, and each bucket that differs, with its rows at the end that has more.
    async fn unequal_buckets(&self, range: KeyRange<'_>, count: u32) -> Result<(u64, Vec<(u32, u64)>)> {
        let terms = &self.terms;
        let (source, target) =
            try_join(self.source.checksums(terms, range, count), self.target.checksums(terms, range, count)).await?;
        let buckets: BTreeSet<_> = source.keys().chain(target.keys()).collect();
        let unequal = buckets.into_iter().filter_map(|bucket| {
            let [source, target]: [Checksum; 2] =
                [&source, &target].map(|sums| sums.get(bucket).copied().unwrap_or_default());
            (source != target).then_some((*bucket, source.rows.max(target.rows)))
        });
        Ok((source.values().map(|checksum| checksum.rows).sum(), unequal.collect()))
    }

    async fn unequal_rows(&self, selection: Selection<'_>) -> Result<Suspects> {
        let (source, mut target) =
            try_join(self.source.digests(&self.terms, selection), self.target.digests(&self.terms, selection)).await?;
        let mut suspects = Suspects::new();
        for (id, digest) in source {
            if target.remove(&id).is_none_or(|held| held.checksum != digest.checksum) {
                suspects.insert(id, digest.key);
            }
        }
        suspects.extend(target.into_iter().map(|(id, digest)| (id, digest.key)));
        Ok(suspects)
    }
}
