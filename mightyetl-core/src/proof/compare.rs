//! Narrows a table down to suspects: from ranges of its key, through buckets of a range, to single rows.
//!
//! A row's bucket comes of its id, so the ends need no common order. A range is read once for the buckets' checksums,
//! and once more if some differ. The ends are read at slightly different moments and the target lags, so a suspect
//! proves nothing yet.

use std::collections::BTreeMap;
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::future::try_join;

use super::forms::is_exact_number;
use super::lag::Lag;
use super::piles::{self, Piles};
use super::route::{Route, Terms};
use super::sink::{Checksum, Seen, Visit, Way};
use super::{Difference, Key, Mismatch, Rows, Selection, Sink, SourceRows, TableReport, TargetProof, TargetRows};
use crate::value::{self, Extended};
use crate::{Result, Table, Transform};

const BUCKETS: usize = 1 << 16;
/// How many suspects are judged at once.
const MOST_SUSPECTS: usize = 20_000;

/// Keys that may differ, by id.
pub(super) type Suspects = BTreeMap<u64, Key>;

/// One table in the source and in one target.
pub(super) struct Comparison<'a> {
    pub(super) lag: &'a Lag<'a>,
    pub(super) route: &'a Route,
    steps: &'a [Arc<dyn Transform>],
    pub(super) source: Box<dyn SourceRows + 'a>,
    pub(super) target: Box<dyn TargetRows + 'a>,
    pub(super) terms: Terms,
    pub(super) repair: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Source,
    Target,
}

impl<'a> Comparison<'a> {
    pub(super) async fn run(
        lag: &'a Lag<'a>,
        target: &'a dyn TargetProof,
        route: &'a Route,
        steps: &'a [Arc<dyn Transform>],
        repair: bool,
    ) -> TableReport {
        tracing::info!("comparing {} in {}", route.source.name, lag.outlet.name);
        let mut report = TableReport::new(&lag.outlet.name, route);
        let compared = async {
            let tables = slice::from_ref(&route.source);
            lag.reached(tables).await?;
            let source = lag.source.rows(&route.source).await?;
            let target = match target.rows(&route.result).await {
                Ok(rows) => rows,
                // A column that was just added may be on its way.
                Err(error) => {
                    lag.catch_up(tables).await.map_err(|_| error)?;
                    target.rows(&route.result).await?
                }
            };
            let terms = Terms::between(route, &source.layout(), &target.layout());
            Self { lag, route, steps, source, target, terms, repair }.scan(&mut report).await
        };
        report.problem = compared.await.err();
        report
    }

    /// The source's table, as the lag is asked about it.
    pub(super) fn tables(&self) -> &[Arc<Table>] {
        slice::from_ref(&self.route.source)
    }

    /// The columns in which an end has the key, if the steps leave it alone.
    pub(super) fn key_columns(&self, end: End) -> Vec<usize> {
        match end {
            End::Source => self.route.key_origins().unwrap_or_default(),
            End::Target => self.route.result.key.clone(),
        }
    }

    pub(super) async fn read(&self, end: End, selection: Selection<'_>, visit: Visit<'_>) -> Result<()> {
        let (rows, steps): (&dyn Rows, _) = match end {
            End::Source => (self.source.as_ref(), Some(self.steps)),
            End::Target => (self.target.as_ref(), None),
        };
        let mut sink = Sink::new(Way { route: self.route, forms: &self.terms.forms, steps }, visit);
        rows.read(selection, &mut sink).await?;
        sink.flush().await
    }

    async fn read_range(&self, end: End, [after, last]: [Option<&str>; 2], visit: Visit<'_>) -> Result<()> {
        let selection = match after.or(last) {
            Some(_) => Selection::Range { column: self.key_columns(end)[0], after, last },
            None => Selection::All,
        };
        self.read(end, selection, visit).await
    }

    async fn bounds(&self) -> Result<Vec<String>> {
        if !self.terms.by_range {
            return Ok(Vec::new());
        }
        let column = self.key_columns(End::Source)[0];
        let mut bounds = self.source.split(column).await?;
        bounds.dedup();
        if is_exact_number(&self.route.source.columns[column].ty) {
            bounds.retain(|bound| matches!(value::decimal(bound), Ok(Some(Extended::Finite(_)))));
        }
        Ok(bounds)
    }

    async fn scan(&self, report: &mut TableReport) -> Result<()> {
        let bounds = self.bounds().await?;
        let bound = |index: usize| bounds.get(index).map(String::as_str);
        let mut suspects = Suspects::new();
        for index in 0..=bounds.len() {
            let range = [index.checked_sub(1).and_then(bound), bound(index)];
            let mut unequal = self.unequal_buckets(range, report).await?.into_iter().peekable();
            while unequal.peek().is_some() {
                let (mut chosen, mut rows) = (vec![false; BUCKETS], 0);
                while let Some((bucket, more)) = unequal.next_if(|_| rows < piles::MOST_ROWS) {
                    chosen[bucket] = true;
                    rows += more;
                }
                for pile in self.pile_up(range, &chosen, rows).await?.unequal()? {
                    for (id, key) in pile? {
                        suspects.insert(id, key);
                        if suspects.len() >= MOST_SUSPECTS {
                            self.judge(std::mem::take(&mut suspects), report).await?;
                        }
                    }
                }
            }
        }
        self.judge(suspects, report).await
    }

    /// Each bucket that differs, with its rows at the end that has more. It counts the source's rows, and reports the
    /// rejected ones at once: no waiting would bring them to the target.
    async fn unequal_buckets(&self, range: [Option<&str>; 2], report: &mut TableReport) -> Result<Vec<(usize, u64)>> {
        let [mut source, mut target] = [(); 2].map(|()| vec![Checksum::default(); BUCKETS]);
        let mut in_source = |seen: Seen<'_>| {
            report.rows += 1;
            match seen {
                Seen::Row(row) => source[bucket(row.id)].add(row.hash),
                Seen::Rejected(known, error) => {
                    let (key, kind) = (known.map(|(_, key)| key).unwrap_or_default(), Mismatch::Missing);
                    report.add(Difference { key, kind, rows: 1, repaired: false, rejected: Some(error) });
                }
            }
        };
        let mut in_target = |seen: Seen<'_>| {
            if let Seen::Row(row) = seen {
                target[bucket(row.id)].add(row.hash);
            }
        };
        try_join(
            self.read_range(End::Source, range, &mut in_source),
            self.read_range(End::Target, range, &mut in_target),
        )
        .await?;
        let unequal = source.iter().zip(&target).enumerate().filter(|(_, (source, target))| source != target);
        Ok(unequal.map(|(bucket, (source, target))| (bucket, source.rows.max(target.rows))).collect())
    }

    async fn pile_up(&self, range: [Option<&str>; 2], chosen: &[bool], rows: u64) -> Result<Piles> {
        let piles = Mutex::new(Piles::new(rows));
        let add = |end: End, seen: Seen<'_>| match seen {
            Seen::Row(row) if chosen[bucket(row.id)] => {
                piles.lock().unwrap_or_else(PoisonError::into_inner).add(end as usize, &row);
            }
            _ => {}
        };
        try_join(
            self.read_range(End::Source, range, &mut |seen| add(End::Source, seen)),
            self.read_range(End::Target, range, &mut |seen| add(End::Target, seen)),
        )
        .await?;
        Ok(piles.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

#[inline]
fn bucket(id: u64) -> usize {
    id as usize % BUCKETS
}
