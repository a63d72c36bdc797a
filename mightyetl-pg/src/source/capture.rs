//! Takes each table from its copy into the stream, and keeps the set of tables up to date.
//!
//! A table is copied under a snapshot that holds exactly the transactions before some LSN, and streamed from that LSN
//! on. While it is copied the other tables stream without it and the slot is held where it is. Afterwards the log is
//! read a second time, for this table alone, up to where the others are. Buffering its changes instead would need
//! memory or disk without bound, and would not survive a crash.

use std::sync::Arc;
use std::time::Duration;

use mightyetl_core::copy::{Stage, announce_all, notify_dropped, notify_ready};
use mightyetl_core::{Error, Feed, Phase, Result, Resume};
use tokio::time::{Instant, sleep, sleep_until};

use super::catalog::{self, Survey};
use super::ledger::{Ledger, set_header};
use super::lock::Lock;
use super::preflight::{Findings, Review};
use super::session::Session;
use super::shape::Shape;
use super::slot::{self, Gauge, Snapshot};
use super::stream::{Follower, WAL, first_mark, held_timeline};
use super::{Mode, copy, publication, roster};
use crate::replication::Replication;

const LEAST_SURVEY_PAUSE: Duration = Duration::from_secs(1);

/// A survey, and a place in the log past all that it reflects.
struct Look {
    survey: Arc<Survey>,
    after: u64,
}

pub(super) struct Capture<'a> {
    session: &'a Arc<Session>,
    out: &'a Feed,
    follower: Follower<'a>,
    ledger: Ledger,
    survey: Arc<Survey>,
    /// No position outlives the process, so neither need the slot.
    temporary: bool,
    /// Gives a busy table's writers a rest between attempts to publish it.
    next_look: Instant,
}

/// Runs the source from `from` until it fails or, in `mode: copy`, is done.
pub(super) async fn run(
    session: &Arc<Session>,
    follower: Follower<'_>,
    lock: &Lock,
    Findings { survey, review, replication }: Findings,
    from: &Resume,
    out: &Feed,
) -> Result<()> {
    let mode = session.config.mode;
    let mut ledger = Ledger::load(from)?;
    let slot = (mode != Mode::Copy).then(|| session.slot.clone());
    if ledger.header.as_ref().is_some_and(|header| header.slot != slot) {
        return Err(Error::fatal("the checkpoint was made with another `mode` or `slot`")
            .with_remedy("set them as they were, or start over with `mightyetl run FILE --again`"));
    }
    ledger.check_targets(from, mode)?;
    let survey = Arc::new(survey);
    let Some(replication) = replication else {
        roster::admit(session, &mut ledger, &survey, &review, from.started_again());
        set_header(&mut ledger, None, false, Vec::new());
        ledger.save(out, None).await?;
        return copy::run(session, &mut ledger, None, out).await;
    };

    let temporary = !from.is_lasting() && mode == Mode::CopyAndFollow && session.config.slot.is_none();
    let mut capture = Capture { session, out, follower, ledger, survey, temporary, next_look: Instant::now() };
    let snapshot = capture.prepare(replication, from, &review).await?;
    if temporary {
        lock.share();
    }
    let slot = capture.follower.slot.0.clone();
    tokio::try_join!(Box::pin(capture.follow(snapshot)), gauge(session, &slot, out)).map(drop)
}

impl Capture<'_> {
    /// Readies the publication, then the slot, then the ledger. Returns the snapshot of a slot that is new.
    async fn prepare(
        &mut self,
        mut replication: Replication,
        from: &Resume,
        review: &Review,
    ) -> Result<Option<Snapshot>> {
        let (session, out) = (self.session, self.out);
        let held = held_timeline(from)?;
        self.follower.slot.1 = slot::timeline(&mut replication, held).await?;
        self.follower.link.idle = Some(replication);
        self.follower.track(&self.ledger, &self.survey);

        let mut found = if self.temporary { None } else { slot::find(session, &session.slot).await? };
        // To start over, a slot that can still be read is kept, unless it is the pipeline's own and a copy replaces it.
        let worthless = |slot: &mut slot::Slot| match &self.survey.publication {
            _ if slot.lost => true,
            None => session.config.slot.is_none(),
            Some(found) => session.config.mode != Mode::Follow && found.notes.slot.as_ref() == Some(&session.slot),
        };
        if held.is_none() && from.started_again() && found.take_if(worthless).is_some() {
            slot::drop_slot(session).await?;
        }
        let confirmed = match !self.temporary && (held.is_some() || found.is_some()) {
            true => Some(self.follower.check_slot().await?),
            false => None,
        };
        // A publication that is younger than the slot would make the log before it unreadable.
        if confirmed.is_some() && self.survey.publication.is_none() {
            return Err(publication::missing(session));
        }
        if session.config.take_over_slot && self.ledger.header.is_none() && !from.started_again() && !self.temporary {
            let noted = self.survey.publication.as_ref().and_then(|publication| publication.notes.slot.as_ref());
            if confirmed.is_some() && noted != Some(&session.slot) {
                roster::take_over(session, &mut self.ledger, &self.survey, review);
            }
            // Durable first, or after a crash our own slot and tables would pass for another tool's, with no copy.
            set_header(&mut self.ledger, Some(session.slot.clone()), confirmed.is_none(), Vec::new());
            self.ledger.save(out, None).await?;
        }
        let is_reading = confirmed.is_some() || (self.temporary && self.survey.publication.is_some());
        let mut changed =
            publication::update(session, &self.survey, is_reading, |table| review.is_ready(table)).await?;

        let (start, snapshot) = match confirmed {
            Some(confirmed) => (confirmed, None),
            None => {
                if self.temporary {
                    self.follower.slot.0 = slot::temporary_name(session);
                } else if !self.survey.is_foreign() {
                    publication::edit(session, &[], |notes| notes.slot = Some(session.slot.clone())).await?;
                }
                changed = true;
                let name = &self.follower.slot.0;
                let replication = self.follower.link.idle.as_mut().expect("it was connected above");
                let snapshot = slot::create(session, replication, name, self.temporary, out.context()).await?;
                (snapshot.lsn, Some(snapshot))
            }
        };
        if self.temporary && held.is_some_and(|(_, held)| held > start) {
            return Err(slot::gap(
                "the server's log ends before what was read from it: it was restored or failed over",
            ));
        }

        if changed {
            self.survey = Arc::new(catalog::survey(&session.sql, session).await?);
        }
        let incomplete = self.follower.incomplete();
        self.ledger.copy_again(|name| self.temporary || incomplete.contains(name));
        roster::admit(session, &mut self.ledger, &self.survey, review, from.started_again());
        set_header(&mut self.ledger, Some(session.slot.clone()), snapshot.is_some(), session.selection.patterns());
        let first =
            (self.temporary || from.position(WAL).is_none()).then(|| (WAL, first_mark(self.follower.slot.1, start)));
        self.ledger.save(out, first).await?;
        self.follower.incomplete().clear();
        self.follower.track(&self.ledger, &self.survey);
        Ok(snapshot)
    }

    async fn follow(&mut self, mut snapshot: Option<Snapshot>) -> Result<()> {
        let session = self.session;
        // Whether the ledger reflects the latest survey, with nothing left to do about it.
        let mut settled = false;
        loop {
            self.join().await?;
            if self.ledger.has_copies() {
                self.copy(snapshot.take()).await?;
                continue;
            }
            snapshot = None;
            let (known, next_look) = (self.survey.clone(), self.next_look);
            let look = async {
                sleep_until(next_look).await;
                let look = look(session, settled.then_some(&known)).await?;
                let after = look.after;
                Ok((look, after))
            };
            let look = self.follower.follow_during(look).await?;
            settled = self.settle(look).await?;
            if settled {
                self.out.caught_up();
            }
        }
    }

    /// Copies the tables that wait for it, and sets them on their way into the stream.
    async fn copy(&mut self, snapshot: Option<Snapshot>) -> Result<()> {
        let (session, out) = (self.session, self.out);
        // A temporary slot ends with its stream, so its log cannot be read twice.
        let streams = !self.temporary && snapshot.is_none() && self.ledger.any(|stage| *stage == Stage::Live);
        let copying = Box::pin(copy::run(session, &mut self.ledger, snapshot, out));
        if streams {
            self.follower.follow_during(async { Ok((copying.await?, 0)) }).await?;
            // A new stream also sheds whatever the server had cached of these tables while they were unpublished.
            self.follower.rewind().await;
        } else {
            self.follower.during(copying).await?;
        }

        let held = || out.durable().borrow().clone();
        if let Some(at) = self.ledger.meeting_point(&held(), WAL) {
            self.follower.follow_to(at).await?;
        }
        self.ledger.hand_over(&held(), WAL);
        self.save().await
    }

    /// Reads the log again for the tables that were copied while it ran on.
    async fn join(&mut self) -> Result<()> {
        let Some(at) = self.ledger.joins_at() else { return Ok(()) };
        self.follower.rewind().await;
        self.follower.follow_to(at).await?;
        self.ledger.joined();
        self.save().await
    }

    /// Acts on a survey, now that the stream has delivered all that came before it. Returns whether that is all.
    async fn settle(&mut self, look: Look) -> Result<bool> {
        let (session, out) = (self.session, self.out);
        self.survey = look.survey;
        let survey = &self.survey.clone();
        if survey.publication.is_none() {
            return Err(publication::missing(session));
        }
        let review = self.follower.during(Review::of(session, survey)).await?;
        let blocking = review.blocking(session, survey, false);
        if !blocking.is_empty() {
            return Err(Error::first_of(blocking));
        }
        for problem in review.problems() {
            tracing::warn!(pipeline = out.context().name(), "a table is not ready to be read: {problem}");
            out.context().report(|status| status.last_error = Some(problem.to_string()));
        }

        let truncated = roster::emptied(&self.ledger, survey, |name| self.follower.take_truncated(name));
        let inspected = roster::inspect(session, &mut self.ledger, survey, &truncated, out.context());
        let gone = self.follower.during(inspected).await?;
        self.follower.during(notify_dropped(gone, survey.lsn, out)).await?;
        roster::admit(session, &mut self.ledger, survey, &review, false);
        let all_ready = self.tell_definitions(&review).await?;
        self.save().await?;

        let changed =
            self.follower.during(publication::update(session, survey, true, |table| review.is_ready(table))).await?;
        if changed || !all_ready {
            self.next_look = Instant::now() + LEAST_SURVEY_PAUSE;
        }
        Ok(!changed && all_ready && !self.ledger.has_copies())
    }

    /// Tells the targets of the live tables' definitions, and that they are ready. Returns whether it could for all.
    async fn tell_definitions(&mut self, review: &Review) -> Result<bool> {
        let (session, out) = (self.session, self.out);
        let live = self.survey.tables.values().filter(|table| {
            let live = self.ledger.tables.get(&table.name).filter(|entry| entry.stage == Stage::Live);
            live.is_some_and(|entry| entry.footprint.oid == table.oid)
                && table.published.is_some()
                && review.is_ready(table)
        });
        let schemas = live.map(|table| Ok(Shape::of(session, table)?.schema)).collect::<Result<Vec<_>>>()?;
        // The stream has told of any table that changed since, and may have told of a later definition than this.
        let quiet = schemas.iter().filter(|schema| !self.follower.has_passed(&schema.table.name, self.survey.lsn));
        let quiet: Vec<_> = quiet.cloned().collect();
        let position = out.durable().borrow().furthest(WAL).map_or(0, |position| position.offset.0);
        self.follower.during(announce_all(&quiet, position, out)).await?;

        let (ready, all_ready) = self.ledger.newly_ready(schemas, &out.durable().borrow());
        self.follower.during(notify_ready(&ready, position, out)).await?;
        Ok(all_ready)
    }

    async fn save(&mut self) -> Result<()> {
        self.follower.during(self.ledger.save(self.out, None)).await?;
        self.follower.track(&self.ledger, &self.survey);
        self.out.context().report(|status| status.phase = Phase::Streaming);
        Ok(())
    }
}

/// Surveys the tables, again and again until they differ from `known`.
async fn look(session: &Session, known: Option<&Arc<Survey>>) -> Result<Look> {
    let mut pause = known.map(|_| LEAST_SURVEY_PAUSE);
    loop {
        if let Some(pause) = pause {
            sleep(pause).await;
        }
        let started = Instant::now();
        let survey = catalog::survey(&session.sql, session).await?;
        if known.is_none_or(|known| !known.agrees_with(&survey)) {
            return Ok(Look { survey: Arc::new(survey), after: session.horizon().await? });
        }
        // However large the catalog, watching it takes about a hundredth of one connection's time.
        pause = Some((started.elapsed() * 100).clamp(LEAST_SURVEY_PAUSE, 10 * LEAST_SURVEY_PAUSE));
    }
}

/// Keeps the status's figures of the log current.
async fn gauge(session: &Session, slot: &str, out: &Feed) -> Result<()> {
    let mut gauge = Gauge::default();
    loop {
        if let Some(slot) = slot::find(session, slot).await? {
            let mut log = gauge.read(&slot);
            out.context().report(|status| {
                log.lag_seconds = status.log.as_ref().and_then(|known| known.lag_seconds).or(log.lag_seconds);
                status.log = Some(log);
            });
        }
        sleep(Duration::from_secs(1)).await;
    }
}
