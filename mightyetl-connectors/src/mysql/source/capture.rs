//! Takes each table from its copy into the stream, and keeps the set of tables up to date.
//!
//! A table is copied under a snapshot that holds exactly the transactions before some place, and streamed from that
//! place on. While it is copied the other tables stream without it, as far as the next statement that concerns the
//! ledger. Afterwards the log is read a second time, for this table alone, up to where the others are.

use std::collections::BTreeSet;
use std::future::pending;

use mightyetl_core::copy::{Stage, announce_all, catch_up_lane, notify_ready};
use mightyetl_core::{Error, Feed, Phase, Position, Result, Resume};
use tokio::sync::Notify;

use super::footprint::{Header, Ledger};
use super::gauge::Gauge;
use super::place::{LOG, Place, gap};
use super::roster::Roster;
use super::session::Session;
use super::stream::{Ahead, Follower, history};
use super::{copy, requests};
use crate::mysql::binlog::Statement;
use crate::mysql::catalog::{self, Definition};

struct Capture<'a> {
    session: &'a Session,
    gauge: &'a Gauge,
    out: &'a Feed,
    roster: Roster<'a>,
}

/// Runs the source from `from` until it fails or, in `mode: copy`, is done. It empties `again` once that is heeded.
pub(super) async fn run(
    session: &mut Session,
    definitions: Vec<Definition>,
    again: &mut BTreeSet<String>,
    from: &Resume,
    out: &Feed,
) -> Result<()> {
    let mut ledger = Ledger::load(from)?;
    let follows = session.config.follows();
    let is_first = ledger.header.is_none();
    let header = ledger.header.get_or_insert(Header { gtids: session.gtids });
    if follows && header.gtids && !session.gtids {
        return Err(gap("the checkpoint goes by GTIDs, and the server's gtid_mode is no longer ON"));
    }
    session.gtids &= header.gtids;

    let session = &*session;
    if out.context().is_partner() {
        return copy::run(session, &mut ledger, out).await;
    }
    ledger.check_targets(from, session.config.mode)?;
    let mut roster = Roster { session, ledger, requests: Default::default(), ahead: Ahead::default(), out };
    roster.leave_unlisted();
    if follows {
        roster.heed(requests::read(session).await?);
    }
    roster.ledger.copy_again(|name| again.contains(&name.to_string()));
    let mut unlisted: Vec<_> = definitions.into_iter().map(|definition| definition.name).collect();
    unlisted.retain(|name| !roster.has(name));
    let wipe = is_first && from.started_again();
    roster.enlist(&mut unlisted, wipe);
    if !follows {
        roster.ledger.save(out, None).await?;
        return copy::run(session, &mut roster.ledger, out).await;
    }

    let gauge = Gauge::default();
    gauge.requests.send_replace(roster.requests.clone());
    let (newcomers, end) = loop {
        let (pin, newcomers) = session.pin(&unlisted).await?;
        let end = gauge.end(session).await?;
        drop(pin);
        if !is_first {
            break (newcomers, end);
        }
        // A table that was made since the tables were listed is in no part of the log that a first run reads.
        let mut made = catalog::names(&mut *session.sql.lock().await, &session.selection).await?;
        made.retain(|name| !roster.has(name) && !newcomers.iter().any(|known| known.name == *name));
        roster.enlist(&mut made, wipe);
        if made.is_empty() {
            break (newcomers, end);
        }
        unlisted = newcomers.into_iter().map(|known| known.name).chain(made).collect();
    };
    history::check(session, from, &end).await?;
    history::renew_lost_snapshots(session, &mut roster.ledger, from, &end)?;
    let first = from.position(LOG).is_none().then(|| from.furthest(LOG).cloned().unwrap_or_else(|| end.position()));
    if is_first {
        newcomers.iter().try_for_each(|definition| roster.stream(definition, &end))?;
    }
    roster.ledger.save(out, first.map(|position| (LOG, position))).await?;
    again.clear();

    let mut capture = Capture { session, gauge: &gauge, out, roster };
    tokio::try_join!(Box::pin(capture.follow(newcomers, end)), gauge.run(session, out)).map(drop)
}

impl<'a> Capture<'a> {
    /// `newcomers` are streamed from `start` on, unless the log before it shows that they were made in the meantime.
    async fn follow(&mut self, mut newcomers: Vec<Definition>, start: Place) -> Result<()> {
        let (mut follower, mut requests) = (None, self.gauge.requests.subscribe());
        // Where the tables are in a state that the source had. `None` once the targets have been told so.
        let mut goal = Some(start.number());
        loop {
            let joined = self.join().await?;
            if self.roster.ledger.has_copies() {
                self.copy(follower.take(), joined && newcomers.is_empty()).await?;
                goal = Some(self.gauge.end(self.session).await?.number());
                continue;
            }
            self.announce().await?;
            let stream = match &mut follower {
                Some(follower) => follower,
                None => follower.insert(self.start_follower().await?),
            };
            stream.track(&self.roster.ledger, is_live)?;
            self.out.context().report(|status| status.phase = Phase::Streaming);

            let until = if newcomers.is_empty() { goal.unwrap_or(u64::MAX) } else { start.number() };
            if let Some(halt) = stream.follow(until, async { _ = requests.changed().await }).await? {
                Box::pin(self.roster.apply(halt)).await?;
                goal = Some(self.gauge.end(self.session).await?.number());
                continue;
            }
            self.roster.heed(self.gauge.requests.borrow().clone());
            if stream.has_reached(until) && !newcomers.is_empty() {
                for definition in std::mem::take(&mut newcomers) {
                    if !self.roster.has(&definition.name) {
                        self.roster.stream(&definition, &start)?;
                    }
                }
            } else if stream.has_reached(until) && !self.roster.ledger.has_copies() {
                self.tell_ready(until).await?;
                goal = None;
            }
            self.roster.ledger.save(self.out, None).await?;
            if goal.is_none() && !self.roster.ledger.has_copies() {
                self.out.caught_up();
            }
        }
    }

    fn held(&self) -> Resume {
        self.out.durable().borrow().clone()
    }

    async fn start_follower(&self) -> Result<Follower<'a>> {
        let held = self.held();
        let from = held.position(LOG).ok_or_else(|| Error::fatal("a target has no place in the log"))?;
        let mut follower = Follower::start(self.session, self.gauge, LOG.into(), from, self.out).await?;
        follower.track(&self.roster.ledger, is_live)?;
        Ok(follower)
    }

    /// Copies the tables that wait for it, and sets them on their way into the stream.
    async fn copy(&mut self, follower: Option<Follower<'a>>, may_stream: bool) -> Result<()> {
        let (session, out) = (self.session, self.out);
        drop(follower);
        let mut follower = None;
        if may_stream && self.roster.ledger.any(is_live) {
            self.announce().await?;
            follower = Some(self.start_follower().await?);
        }
        let (copied, ledger) = (Notify::new(), &mut self.roster.ledger);
        let copying = async { Box::pin(copy::run(session, ledger, out)).await.map(|()| copied.notify_one()) };
        // What halts it is read again once the ledger is free.
        let streaming = async {
            let Some(mut follower) = follower else { return Ok(()) };
            follower.follow(u64::MAX, copied.notified()).await.map(drop)
        };
        tokio::try_join!(copying, streaming)?;

        // The second pass needs one place, between transactions, at which every target stands.
        if let Some(at) = self.roster.ledger.meeting_point(&self.held(), LOG)
            && let Some(halt) = self.start_follower().await?.follow(at, pending()).await?
        {
            return Box::pin(self.roster.apply(halt)).await;
        }
        let held = self.held();
        self.roster.ledger.hand_over(&held, LOG);
        self.roster.ledger.save(out, None).await
    }

    /// Reads the log again for the tables that were copied while it ran on. Returns `false` if they have to be copied
    /// once more with the stream at rest, as only that knows the XA transactions that were prepared before a snapshot.
    async fn join(&mut self) -> Result<bool> {
        let (held, ledger) = (self.held(), &mut self.roster.ledger);
        let is_joining = |stage: &Stage| matches!(stage, Stage::Joining { .. });
        let first = ledger.tables.values().filter(|entry| is_joining(&entry.stage)).min_by_key(|entry| entry.from);
        let Some((first, &Stage::Joining { at, round })) = first.map(|entry| (entry, &entry.stage)) else {
            return Ok(true);
        };
        let (lane, snapshot) =
            (catch_up_lane(round), Position::new(first.from, first.from_detail.clone().unwrap_or_default()));
        let from = held.position(&lane).unwrap_or(&snapshot);
        let mut follower = Follower::start(self.session, self.gauge, lane.clone(), from, self.out).await?;
        follower.track(ledger, is_joining)?;
        // The first pass did not get past any statement on these tables.
        while let Some(halt) = follower.follow(at, pending()).await? {
            if halt.statements.iter().any(|statement| matches!(statement, Statement::XaCommit(_))) {
                let joining = ledger.tables.values_mut().filter(|entry| is_joining(&entry.stage));
                joining.for_each(|entry| entry.stage = Stage::Pending { wipe: true });
                return ledger.save(self.out, None).await.map(|()| false);
            }
        }
        ledger.joined();
        ledger.save(self.out, None).await.map(|()| true)
    }

    fn schemas(&self) -> Result<Vec<mightyetl_core::copy::Schema>> {
        let live = self.roster.ledger.tables.values().filter(|entry| is_live(&entry.stage));
        live.map(|entry| entry.footprint.schema(self.session)).collect()
    }

    /// Tells the targets of the definitions that they lack. Rows under them have yet to be sent.
    async fn announce(&self) -> Result<()> {
        let at = self.held().position(LOG).map_or(0, |position| position.offset.0);
        announce_all(&self.schemas()?, at, self.out).await
    }

    async fn tell_ready(&mut self, at: u64) -> Result<()> {
        let (schemas, held) = (self.schemas()?, self.held());
        let (ready, _) = self.roster.ledger.newly_ready(schemas, &held);
        notify_ready(&ready, at, self.out).await
    }
}

fn is_live(stage: &Stage) -> bool {
    *stage == Stage::Live
}
