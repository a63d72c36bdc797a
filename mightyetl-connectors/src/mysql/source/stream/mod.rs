//! Follows the binary log.
//!
//! A change's offset is its transaction's [number](super::place), and then which row event of the transaction it is in
//! and which row of that. A place between transactions is its number with 0.

mod ahead;
mod assemble;
pub(super) mod history;
mod log;

use std::pin::pin;
use std::time::Duration;

use mightyetl_core::copy::{Stage, decode};
use mightyetl_core::{Error, Feed, Lane, Offset, Position, Result};
use mysql_async::binlog::events::Event as Raw;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

pub(super) use self::ahead::{Ahead, Later};
use self::assemble::{Assembler, Ending, Tracked};
pub(super) use self::log::{Log, defined};
use super::footprint::Ledger;
use super::gauge::Gauge;
use super::place::{LOG, Place, Prepared, gap};
use super::session::Session;
use crate::mysql::binlog::{Event, Statement};

/// How often the position is saved while only other tables change.
const TICK: Duration = Duration::from_secs(1);

/// Statements that the ledger has to take in before the stream goes on. All that precedes them is durable.
pub(super) struct Halt {
    pub(super) number: u64,
    pub(super) statements: Vec<Statement>,
    pub(super) after: Place,
}

pub(super) struct Follower<'a> {
    session: &'a Session,
    gauge: &'a Gauge,
    out: &'a Feed,
    log: Log,
    assembler: Assembler<'a>,
    /// Where targets stand that are further along. A promoted replica may have its transactions in another order.
    further: Vec<Place>,
    /// Ticks without anything but heartbeats, though the log goes on.
    stalled: u32,
}

impl<'a> Follower<'a> {
    /// Starts after `from`, and sends into `lane`.
    pub(super) async fn start(
        session: &'a Session,
        gauge: &'a Gauge,
        lane: Lane,
        from: &Position,
        out: &'a Feed,
    ) -> Result<Self> {
        let (place, held): (Place, _) = (decode(from)?, out.durable().borrow().clone());
        let further = held.checkpoints().filter_map(|held| held.get(&lane)).filter(|at| at.offset.0 > from.offset.0);
        let further = further.map(decode).collect::<Result<_>>()?;
        let log = Log::open(session, place.clone()).await?;
        let assembler = Assembler::new(session, lane, (from.offset, place), out.context().limits().clone());
        Ok(Self { session, gauge, out, log, assembler, further, stalled: 0 })
    }

    /// Takes up the tables of the ledger that are in some stage.
    pub(super) fn track(&mut self, ledger: &Ledger, stage: impl Fn(&Stage) -> bool) -> Result<()> {
        let tables = ledger.tables.iter().filter(|(_, entry)| stage(&entry.stage));
        self.assembler.tables =
            tables.map(|(name, entry)| Tracked::new(self.session, name, entry)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Whether all that precedes the place numbered `goal` has arrived.
    #[inline]
    pub(super) fn has_reached(&self, goal: u64) -> bool {
        self.log.number >= goal.max(self.assembler.sent.0.0 + u64::from(self.assembler.sent.0.1 > 0))
            && !self.log.in_transaction()
    }

    /// Streams to the first place between transactions that is at or past `goal`, or that comes after `interrupt`, and
    /// makes all of it durable.
    pub(super) async fn follow(&mut self, mut goal: u64, interrupt: impl Future<Output = ()>) -> Result<Option<Halt>> {
        let (mut interrupt, mut ticks) = (pin!(interrupt), interval_at(Instant::now() + TICK, TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (out, mut nudged) = (self.out, false);
        while !self.has_reached(goal) {
            let raw = match self.log.arrived() {
                Some(raw) => raw?,
                None => {
                    if nudged || !self.assembler.is_empty() && !self.gauge.is_behind(self.log.number) {
                        self.send_if_whole().await?;
                    }
                    tokio::select! {
                        biased;
                        () = &mut interrupt, if goal > 0 => { goal = 0; continue }
                        () = out.context().nudged() => { nudged = true; continue }
                        _ = ticks.tick() => { nudged = false; self.tick().await?; continue }
                        raw = self.log.next() => raw?,
                    }
                }
            };
            if let Some(halt) = self.take(&raw).await? {
                return Ok(Some(halt));
            }
        }
        self.send_if_whole().await?;
        out.flush().await?;
        Ok(None)
    }

    #[inline]
    async fn take(&mut self, raw: &Raw) -> Result<Option<Halt>> {
        let (event, ends) = self.log.read(raw)?;
        if !matches!(event, Event::Heartbeat) {
            self.stalled = 0;
        }
        if let Some(prepared) = self.assembler.accept(event, &self.log)? {
            Box::pin(self.fetch(prepared)).await?;
        }
        if !ends {
            if self.assembler.must_split() {
                self.send(true).await?;
            }
            return Ok(None);
        }
        match self.assembler.end(&mut self.log.place.prepared) {
            Ending::Nothing => self.pass()?,
            Ending::Cut => {
                self.pass()?;
                self.send(false).await?;
            }
            Ending::Rewind => self.log = Box::pin(Log::open(self.session, self.assembler.sent.1.clone())).await?,
            Ending::Statements(statements) => return self.halt(statements).await.map(Some),
        }
        Ok(None)
    }

    #[inline]
    fn pass(&mut self) -> Result<()> {
        self.log.pass()?;
        let number = self.log.number;
        if self
            .further
            .extract_if(.., |place| place.number() <= number)
            .any(|place| place.gtids != self.log.place.gtids)
        {
            return Err(gap("the targets stand at different places, and this server has another order between them"));
        }
        Ok(())
    }

    async fn halt(&mut self, statements: Vec<Statement>) -> Result<Halt> {
        self.send(false).await?;
        self.out.flush().await?;
        let number = self.log.number;
        for statement in &statements {
            if let Statement::XaCommit(xid) = statement {
                self.log.place.prepared.retain(|prepared| prepared.xid != xid.to_string());
            }
        }
        self.pass()?;
        let after = self.log.place.clone();
        if Offset::from(self.log.number) > self.assembler.sent.0 {
            // The caller saves that place with the ledger.
            self.assembler.sent = (self.log.number.into(), after.clone());
        }
        Ok(Halt { number, statements, after })
    }

    /// Reads the rows of an XA transaction from where it was prepared.
    async fn fetch(&mut self, prepared: Prepared) -> Result<()> {
        let mut earlier =
            Log::reread(self.session, Place::in_file(self.session, &prepared.file, prepared.offset)).await?;
        loop {
            let raw = earlier.next().await?;
            match earlier.read(&raw)? {
                (Event::XaPrepare { xid, .. }, _) if xid.to_string() == prepared.xid => return Ok(()),
                (event, false) => self.assembler.accept_rows(event, &earlier)?,
                _ => return Err(gap("a prepared XA transaction is no longer where it was in the log")),
            }
            if self.assembler.must_split() {
                self.send(true).await?;
            }
        }
    }

    async fn tick(&mut self) -> Result<()> {
        self.stalled = if self.gauge.is_behind(self.log.number) { self.stalled + 1 } else { 0 };
        // Also GTIDs that were added without their transactions look like this. Asked again, the server says so.
        if TICK * self.stalled > log::DEAD_AFTER {
            return Err(Error::transient("the server has more transactions than it sends"));
        }
        self.send_if_whole().await
    }

    async fn send_if_whole(&mut self) -> Result<()> {
        if self.log.in_transaction() { Ok(()) } else { self.send(false).await }
    }

    async fn send(&mut self, mid_transaction: bool) -> Result<()> {
        let Some((mut batch, end)) = self.assembler.cut(&self.log, mid_transaction) else { return Ok(()) };
        batch.set_more_follows(mid_transaction || self.gauge.is_behind(self.log.number));
        if let Some(first) = batch.iter().next().filter(|_| **batch.lane() == *LOG) {
            self.gauge.sent(end, first.transaction().time_us);
        }
        self.out.send(batch).await
    }
}
