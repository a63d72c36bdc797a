//! One round of copying: cuts tables into ranges, or takes up those of an interrupted copy, and has them read.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ledger::{Entry, Footprint, Header, Ledger, Plan, Stage, wipe_lane};
use super::notices::{Schema, announce_all, announced, notify_dropped, notify_ready};
use super::progress::Progress;
use super::range::{Range, Reader, TableCopy};
use super::{Mode, crew, sharing};
use crate::{Batch, Feed, Offset, Op, Phase, Result, Resume, Table, TableName, Transaction};

/// The most readers that a copy uses unless `copy_jobs` is set.
pub const DEFAULT_JOBS: usize = 4;
/// Below this a range is not worth a query of its own.
const LEAST_RANGE_BYTES: u64 = 8 << 20;
/// More ranges than readers even out ranges that turn out unequal.
const RANGES_PER_JOB: u64 = 2;
/// A plan cannot know how many instances will come to share it.
const SHARED_RANGE_BYTES: u64 = 64 << 20;
const MOST_SHARED_RANGES: u64 = 128;

/// The snapshot that a [`Copier`]'s readers see.
#[derive(Clone, Debug, Default)]
pub struct Moment {
    /// It holds the transactions that commit before this place in the log. A partner may give a later place.
    pub at: u64,
    /// Whatever else the source needs to read its log from there.
    pub detail: Option<String>,
    /// When it was taken, in microseconds since 1970.
    pub time_us: i64,
}

/// A table as the snapshot has it.
pub struct Found<F, Q> {
    /// What its rows are delivered under.
    pub schema: Schema,
    /// For its [`Entry`].
    pub footprint: F,
    /// For its [`Entry`].
    pub key: Vec<String>,
    /// Whether it is read in the order of a unique key without NULLs. Only then can it be cut, resumed and shared.
    pub ordered: bool,
    /// Whether the footprint in its entry still describes it, so that an interrupted copy may go on.
    pub unchanged: bool,
    /// An estimate of its size.
    pub bytes: u64,
    /// An estimate of its rows.
    pub rows: u64,
    /// All that a [`Reader`] needs to know of it.
    pub query: Q,
}

/// Copies the tables that a [`Ledger`] has waiting, under one snapshot, in parallel across and within them.
///
/// A source [adds](Self::add) or [leaves](Self::leave) each [waiting](Self::waiting) table, connects the
/// [readers](Self::readers), and [runs](Self::run) it. In a [partner](crate::Context::is_partner) the same calls copy
/// some ranges of the stored plans, and change nothing else.
pub struct Copier<'a, H, F, Q> {
    ledger: &'a mut Ledger<H, F>,
    moment: Moment,
    mode: Mode,
    jobs: Option<usize>,
    out: &'a Feed,
    held: Resume,
    /// Those that some target lacks rows of, each with its size.
    copies: Vec<(u64, Arc<TableCopy<Q>>)>,
    added: Vec<Arc<Table>>,
    gone: Vec<TableName>,
}

impl<'a, H: Header, F: Footprint, Q: Send + Sync + 'static> Copier<'a, H, F, Q> {
    /// `jobs` is the source's `copy_jobs`.
    pub fn new(ledger: &'a mut Ledger<H, F>, moment: Moment, mode: Mode, jobs: Option<usize>, out: &'a Feed) -> Self {
        let phase = if out.context().is_partner() { Phase::Helping } else { Phase::Copying };
        out.context().report(|status| status.phase = phase);
        let held = out.durable().borrow().clone();
        Self { ledger, moment, mode, jobs, out, held, copies: Vec::new(), added: Vec::new(), gone: Vec::new() }
    }

    /// The tables that are pending or half copied.
    pub fn waiting(&self) -> Vec<TableName> {
        self.ledger.tables.iter().filter(|(_, entry)| entry.stage.is_copied()).map(|(name, _)| name.clone()).collect()
    }

    /// The entry of a waiting table. It panics for a table that the ledger lacks.
    pub fn entry(&self, name: &TableName) -> &Entry<F> {
        &self.ledger.tables[name]
    }

    /// Gives up a table that can no longer be read. If it was `dropped`, the targets hear of that.
    pub fn leave(&mut self, name: &TableName, dropped: bool) {
        self.ledger.tables.entry(name.clone()).and_modify(|entry| entry.stage = Stage::Left);
        self.gone.extend(dropped.then(|| name.clone()));
    }

    /// Says that the table which the targets know by this name is gone, and another has taken the name.
    pub fn replaced(&mut self, name: &TableName) {
        self.gone.push(name.clone());
    }

    /// Plans a waiting table, unless every target has it whole.
    ///
    /// If it needs new ranges, `cut` is told about how many. It returns the last key of each but the final one, in
    /// order, and a better estimate of the rows.
    pub async fn add(
        &mut self,
        found: Found<F, Q>,
        cut: impl AsyncFnOnce(u64) -> Result<(Vec<Vec<String>>, u64)>,
    ) -> Result<()> {
        let count = self.range_count(found.bytes);
        let Found { schema, footprint, key, ordered, unchanged, bytes, mut rows, query } = found;
        let (round, name, moment) = (self.ledger.next_round(), &schema.table.name, &self.moment);
        let entry = self.ledger.tables.get_mut(name).expect("the table came from the ledger");
        self.added.push(schema.table.clone());

        let is_partner = self.out.context().is_partner();
        // A partner may have been given a server that lags behind the leader's.
        let may_go_on = !is_partner
            || announced(&self.held, name) == Some(schema.fingerprint)
                && (self.mode == Mode::Copy || moment.at >= entry.from);
        let is_read = |lane: &str| self.held.position(lane).is_some_and(|at| at.offset >= Offset::END);
        let plan = match &entry.stage {
            Stage::Copying(plan) if plan.lanes(entry.footprint.id()).all(|lane| is_read(&lane)) => return Ok(()),
            Stage::Copying(plan) if ordered && unchanged && entry.key == key && may_go_on => {
                entry.overlap_until = moment.at;
                plan.clone()
            }
            _ if is_partner => return Ok(()),
            stage => {
                let (wipe, mut bounds) = (*stage != Stage::Pending { wipe: false }, Vec::new());
                if ordered && count > 1 {
                    (bounds, rows) = cut(count).await?;
                }
                (entry.footprint, entry.key, entry.from_detail) = (footprint, key, moment.detail.clone());
                (entry.from, entry.overlap_until, entry.ready) = (moment.at, 0, None);
                Plan { round, wipe, bounds }
            }
        };
        entry.stage = Stage::Copying(plan.clone());

        let lanes: Vec<_> = plan.lanes(entry.footprint.id()).collect();
        let offsets = lanes.iter().map(|lane| self.held.position(lane).map_or(Offset::default(), |at| at.offset));
        let progress = Progress::new(name, rows, offsets);
        let transaction = Transaction { time_us: moment.time_us, ..Transaction::default() };
        let copy = TableCopy { schema, plan, lanes, transaction, at: moment.at, progress, ordered, query };
        self.copies.push((bytes, Arc::new(copy)));
        Ok(())
    }

    fn range_count(&self, bytes: u64) -> u64 {
        let jobs = self.jobs.unwrap_or(DEFAULT_JOBS) as u64;
        let for_readers = if jobs > 1 { (bytes / LEAST_RANGE_BYTES).min(RANGES_PER_JOB * jobs) } else { 1 };
        let for_partners = if self.out.is_shared() { (bytes / SHARED_RANGE_BYTES).min(MOST_SHARED_RANGES) } else { 1 };
        for_readers.max(for_partners)
    }

    /// How many readers it can use. Fewer only take longer.
    pub fn readers(&self) -> usize {
        self.ranges().len().min(self.jobs.unwrap_or(DEFAULT_JOBS))
    }

    fn ranges(&self) -> Vec<Range<Q>> {
        self.copies.iter().flat_map(|(_, copy)| copy.ranges(&self.held)).collect()
    }

    /// Copies the tables, the largest first, and returns once all of it is durable.
    pub async fn run<R: Reader<Query = Q>>(mut self, readers: Vec<R>) -> Result<()> {
        self.copies.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let (ranges, out, at) = (self.ranges(), self.out, self.moment.at);
        let copies: Vec<_> = self.copies.into_iter().map(|(_, copy)| copy).collect();
        let leads = !out.context().is_partner();
        if leads {
            notify_dropped(self.gone, at, out).await?;
            self.ledger.save(out, None).await?;
            announce_all(&copies.iter().map(|copy| copy.schema.clone()).collect::<Vec<_>>(), at, out).await?;
            wipe(&copies, out).await?;
        }
        copies.iter().for_each(|copy| copy.progress.report(out.context()));

        let shared: Vec<_> = copies.iter().filter(|copy| copy.ordered).map(|copy| copy.schema.table.clone()).collect();
        let invites = leads && out.is_shared() && !shared.is_empty() && ranges.len() > 1;
        if invites {
            sharing::invite(&shared, self.moment.time_us, out).await?;
        }
        crew::read(ranges, readers, self.jobs.is_none(), invites || !leads, out).await?;
        if invites {
            sharing::close(out).await?;
        }
        if leads && self.mode == Mode::Copy {
            // With no stream to follow, the tables are as whole as they will be.
            notify_ready(&self.added, at, out).await?;
        }
        Ok(())
    }
}

/// Empties, in one change so that their foreign keys allow it, the tables that a round copies anew.
async fn wipe<Q>(copies: &[Arc<TableCopy<Q>>], out: &Feed) -> Result<()> {
    let mut rounds = BTreeMap::new();
    for copy in copies.iter().filter(|copy| copy.plan.wipe) {
        let batch = rounds.entry(copy.plan.round).or_insert_with(|| Batch::new(wipe_lane(copy.plan.round)));
        batch.begin(copy.transaction.clone());
        batch.start(Op::Truncate, &copy.schema.table, 1.into()).at(copy.at).finish()?;
    }
    for batch in rounds.into_values() {
        out.send(batch).await?;
    }
    Ok(())
}
