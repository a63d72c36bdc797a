//! Turns the log's events into batches, with no I/O.
//!
//! The log can hold rows that were never committed: those before a `ROLLBACK TO`, and those of a prepared XA
//! transaction. Holding rows back would take memory without bound. So such a transaction is only scouted the first
//! time, and is read again once it is known which of its rows count.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::copy::{OnDrift, encode, fingerprint};
use mightyetl_core::{Batch, Binlog, Error, Lane, Limits, Offset, Op, Position, Result, TableName, Transaction};

use super::{Log, defined};
use crate::mysql::binlog::{Begin, Event, Layout, Rows, Statement, TableMap};
use crate::mysql::catalog::Definition;
use crate::mysql::source::footprint::Entry;
use crate::mysql::source::place::{Place, Prepared, Undone, gap};
use crate::mysql::source::session::Session;
use crate::mysql::value::RowCodec;

/// A table that is being streamed.
pub(super) struct Tracked {
    name: TableName,
    from: u64,
    overlap_until: u64,
    definition: Definition,
    codec: RowCodec,
    /// With the table map that it was made for.
    layout: Option<(Vec<u8>, Layout)>,
}

impl Tracked {
    pub(super) fn new(session: &Session, name: &TableName, entry: &Entry) -> Result<Self> {
        let (from, overlap_until, codec) = (entry.from, entry.overlap_until, entry.footprint.codec(session)?);
        let definition = entry.footprint.definition.clone().expect("it has a codec");
        Ok(Self { name: name.clone(), from, overlap_until, definition, codec, layout: None })
    }
}

/// What the caller has to do at the end of a transaction, before it passes it.
pub(super) enum Ending {
    Nothing,
    /// Send the batch after it, full or not.
    Cut,
    /// Read again from what was last sent.
    Rewind,
    /// Put these to the ledger.
    Statements(Vec<Statement>),
}

/// The transaction that is arriving.
#[derive(Default)]
struct Arriving {
    number: u64,
    begin: Option<Begin>,
    /// Counts its row events, whichever table they are of, so that a replay numbers them alike.
    events: u32,
    /// The last of them that was delivered.
    delivered: u32,
    transaction: Option<Transaction>,
    /// Whether an earlier batch has part of it.
    split: bool,
    /// After which event each savepoint was set, by the fingerprint of its name.
    savepoints: HashMap<u64, u32>,
    undone: Undone,
    reading: Reading,
    xa: Option<Xa>,
    statements: Vec<Statement>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Reading {
    #[default]
    First,
    /// Nothing is delivered, and `undone` is being found out.
    Scouting,
    /// `undone` is complete.
    Second,
}

enum Xa {
    Active(Vec<TableName>),
    Prepared(Prepared),
    Ended(String),
}

pub(super) struct Assembler<'a> {
    session: &'a Session,
    /// In order of name.
    pub(super) tables: Vec<Tracked>,
    /// The tables that the transaction has mapped, by their number in the log.
    mapped: Vec<(u64, Option<usize>)>,
    batch: Batch,
    arriving: Arriving,
    /// A transaction that was scouted.
    scouted: Option<(u64, Undone)>,
    /// The lane has been sent up to here, and the log can be read again from that place.
    pub(super) sent: (Offset, Place),
    limits: Limits,
}

impl<'a> Assembler<'a> {
    pub(super) fn new(session: &'a Session, lane: Lane, sent: (Offset, Place), limits: Limits) -> Self {
        let (batch, arriving) = (Batch::new(lane), Arriving::default());
        Self { session, tables: Vec::new(), mapped: Vec::new(), batch, arriving, scouted: None, sent, limits }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    /// Takes an event. Returns a prepared transaction whose rows are now committed, and have to be read.
    #[inline]
    pub(super) fn accept(&mut self, event: Event<'_>, log: &Log) -> Result<Option<Prepared>> {
        match event {
            Event::Begin(begin) => self.begin(begin, log.number),
            Event::Statement(statement) => return self.statement(statement, log),
            Event::XaPrepare { xid, one_phase } => return Ok(self.prepare(xid.to_string(), one_phase, log)),
            event => self.accept_rows(event, log)?,
        }
        Ok(None)
    }

    /// Takes an event, of which only rows count.
    #[inline]
    pub(super) fn accept_rows(&mut self, event: Event<'_>, log: &Log) -> Result<()> {
        match event {
            Event::Table(map) => self.map(&map).map_err(|error| error.at(&log.place)),
            Event::Rows(rows) => self.rows(rows, log),
            _ => Ok(()),
        }
    }

    fn begin(&mut self, begin: Begin, number: u64) {
        self.mapped.clear();
        let prepares = begin.opens && begin.xa.is_some();
        self.arriving = Arriving { number, begin: Some(begin), ..Arriving::default() };
        if let Some((_, undone)) = self.scouted.take_if(|(scouted, _)| *scouted == number) {
            (self.arriving.undone, self.arriving.reading) = (undone, Reading::Second);
        } else if prepares {
            self.start_xa();
        }
    }

    fn start_xa(&mut self) {
        (self.arriving.xa, self.arriving.reading) = (Some(Xa::Active(Vec::new())), Reading::Scouting);
    }

    /// The table of this name, if it takes the changes of the transaction that is arriving.
    #[inline]
    fn find(&self, schema: &str, name: &str) -> Option<usize> {
        let found = self.tables.binary_search_by(|table| (&*table.name.schema, &*table.name.name).cmp(&(schema, name)));
        found.ok().filter(|&index| self.tables[index].from <= self.arriving.number)
    }

    #[inline]
    fn map(&mut self, map: &TableMap<'_>) -> Result<()> {
        let mut found = self.find(map.database, map.table);
        let is_it = |name: &TableName| name.schema == map.database && name.name == map.table;
        if let Some(Xa::Active(tables)) = &mut self.arriving.xa
            && !tables.iter().any(is_it)
        {
            tables.push(TableName::new(map.database, map.table));
        }
        for statement in &mut self.arriving.statements {
            // The rows of CREATE TABLE ... SELECT come before anyone could know its definition, so it is copied.
            if let Statement::Create { table, selects, .. } = statement
                && is_it(table)
            {
                (*selects, found) = (true, None);
            }
        }
        self.mapped.retain(|(id, _)| *id != map.id);
        self.mapped.push((map.id, found));

        let Some(table) = found.map(|index| &mut self.tables[index]) else { return Ok(()) };
        if table.layout.as_ref().is_none_or(|(bytes, _)| bytes != map.bytes()) {
            let layout = map.layout(&table.definition, &table.codec)?.map_err(|misfit| {
                let cause = format!(
                    "the log's rows do not fit the table, as after an ALTER TABLE that was not logged: {misfit}"
                );
                needs_copy(&table.name, cause)
            })?;
            table.layout = Some((map.bytes().to_vec(), layout));
        }
        Ok(())
    }

    #[inline]
    fn rows(&mut self, mut rows: Rows<'_>, log: &Log) -> Result<()> {
        let mapped = self.mapped.iter().find(|(id, _)| *id == rows.table_id).map(|(_, table)| *table);
        if mapped.is_none() && !rows.is_empty() {
            return Err(gap("the log has rows of a table that it has not named").at(&log.place));
        }
        let Some((index, first)) = self.admit(mapped.flatten(), log) else { return Ok(()) };
        let Tracked { name, codec, layout, .. } = &mut self.tables[index];
        let (layout, start) = (&mut layout.as_mut().expect("the table was mapped").1, log.decoder.place().start);
        let mut row = 0;
        while !rows.is_empty() {
            let offset = Offset(first.0, first.1 + u64::from(row));
            let mut draft = self.batch.start(rows.op, codec.table(), offset).at(Binlog::position(start, row));
            match rows.write_next(layout, &mut draft).map_err(|error| error.in_table(&*name).at(&log.place))? {
                Ok(()) => draft.finish()?,
                Err(rejected) => {
                    drop(draft);
                    self.batch.reject(offset, &rejected.original, rejected.error.in_table(&*name).at(&log.place));
                }
            }
            row += 1;
        }
        Ok(())
    }

    /// Counts an event. If it is to be delivered, readies the batch and returns the offset of its first change.
    #[inline]
    fn admit(&mut self, table: Option<usize>, log: &Log) -> Option<(usize, Offset)> {
        let arriving = &mut self.arriving;
        arriving.events += 1;
        let (table, event) = (table?, arriving.events);
        let offset = Offset(arriving.number, u64::from(event) << 32);
        let is_undone = arriving.undone.get(arriving.undone.partition_point(|(_, last)| *last < event));
        if offset <= self.sent.0 || arriving.reading == Reading::Scouting || is_undone.is_some_and(|it| it.0 < event) {
            return None;
        }
        arriving.delivered = event;
        let overlaps_copy = arriving.number < self.tables[table].overlap_until;
        if arriving.transaction.as_ref().is_none_or(|known| known.overlaps_copy != overlaps_copy) {
            let (begin, mut transaction) = (arriving.begin.as_ref()?, Transaction::default());
            let (server_id, gtid) = (log.decoder.place().server_id, begin.gtid.as_ref().map(ToString::to_string));
            transaction.binlog = Some(Arc::new(Binlog { server_id, gtid, file: log.place.file.clone() }));
            (transaction.id, transaction.time_us) = (Some(arriving.number), begin.time_us);
            transaction.overlaps_copy = overlaps_copy;
            self.batch.begin(arriving.transaction.insert(transaction).clone());
        }
        Some((table, offset))
    }

    fn statement(&mut self, statement: Statement, log: &Log) -> Result<Option<Prepared>> {
        match statement {
            Statement::Begin | Statement::Commit | Statement::XaEnd | Statement::Other => {}
            Statement::Savepoint(name) => _ = self.arriving.savepoints.insert(fingerprint(&name), self.arriving.events),
            // A savepoint from before the first row is not logged.
            Statement::RollbackTo(name) => {
                self.undo(self.arriving.savepoints.get(&fingerprint(&name)).copied().unwrap_or(0), log)?;
            }
            Statement::Rollback => self.undo(0, log)?,
            Statement::XaStart(_) => self.start_xa(),
            Statement::XaRollback(xid) => self.arriving.xa = Some(Xa::Ended(xid.to_string())),
            Statement::XaCommit(ref xid) => {
                let xid = xid.to_string();
                let prepared = log.place.prepared.iter().find(|prepared| prepared.xid == xid);
                self.arriving.xa = Some(Xa::Ended(xid));
                match prepared {
                    Some(prepared) if prepared.server == log.place.server => {
                        return Ok(self.commit_xa(prepared.clone()));
                    }
                    _ => self.arriving.statements.push(statement),
                }
            }
            Statement::Truncate(table) => {
                if let Some((index, offset)) = self.admit(self.find(&table.schema, &table.name), log) {
                    let at = Binlog::position(log.decoder.place().start, 0);
                    self.batch.start(Op::Truncate, self.tables[index].codec.table(), offset).at(at).finish()?;
                }
            }
            Statement::Write(names) => self.refuse_write(names.as_deref()).map_err(|error| error.at(&log.place))?,
            Statement::DropDatabase(ref name) if self.tables.iter().any(|table| table.name.schema == *name) => {
                self.arriving.statements.push(statement);
            }
            statement if defined(&statement).into_iter().any(|name| self.session.selects(name)) => {
                self.arriving.statements.push(statement);
            }
            _ => {}
        }
        Ok(None)
    }

    fn refuse_write(&self, names: Option<&[TableName]>) -> Result<()> {
        let mut tables = self.tables.iter().filter(|table| table.from <= self.arriving.number);
        let Some(table) = tables.find(|table| names.is_none_or(|names| names.contains(&table.name))) else {
            return Ok(());
        };
        let cause =
            "a statement that may have changed the table was logged as text: its session's binlog_format was not ROW";
        if self.session.config.on_drift() == OnDrift::Ignore {
            tracing::warn!(pipeline = self.session.pipeline, "{}: {cause}", table.name);
            return Ok(());
        }
        Err(needs_copy(&table.name, cause))
    }

    /// Notes that the events after `kept` were rolled back.
    fn undo(&mut self, kept: u32, log: &Log) -> Result<()> {
        let arriving = &mut self.arriving;
        if arriving.reading == Reading::Second || kept == arriving.events {
            return Ok(());
        }
        arriving.undone.retain(|(after, _)| *after < kept);
        arriving.undone.push((kept, arriving.events));
        if arriving.delivered > kept {
            if arriving.split && self.sent.0 >= Offset(arriving.number, u64::from(kept + 1) << 32) {
                return Err(
                    gap("a large transaction was logged and rolled back, and some of it was sent").at(&log.place)
                );
            }
            arriving.reading = Reading::Scouting;
        }
        Ok(())
    }

    fn prepare(&mut self, xid: String, commits: bool, log: &Log) -> Option<Prepared> {
        let Some(Xa::Active(tables)) = self.arriving.xa.take() else { return None };
        let (server, file, undone) = (log.place.server.clone(), log.place.file.clone(), self.arriving.undone.clone());
        let prepared = Prepared { xid: xid.clone(), server, file, offset: log.start(), tables, undone };
        if commits {
            self.arriving.xa = Some(Xa::Ended(xid));
            return self.commit_xa(prepared);
        }
        self.arriving.xa = Some(Xa::Prepared(prepared));
        None
    }

    fn commit_xa(&mut self, prepared: Prepared) -> Option<Prepared> {
        prepared.tables.iter().find_map(|table| self.find(&table.schema, &table.name))?;
        let arriving = &mut self.arriving;
        (arriving.events, arriving.undone, arriving.reading) = (0, prepared.undone.clone(), Reading::Second);
        Some(prepared)
    }

    /// Ends the transaction that was arriving.
    #[inline]
    pub(super) fn end(&mut self, prepared: &mut Vec<Prepared>) -> Ending {
        let arrived = &mut self.arriving;
        match arrived.xa.take() {
            Some(Xa::Prepared(new)) => prepared.push(new),
            Some(Xa::Ended(xid)) if arrived.statements.is_empty() => prepared.retain(|known| known.xid != xid),
            None if arrived.reading == Reading::Scouting => {
                self.scouted = Some((arrived.number, std::mem::take(&mut arrived.undone)));
                self.batch = Batch::new(self.batch.lane().clone());
                return Ending::Rewind;
            }
            _ => {}
        }
        if !arrived.statements.is_empty() {
            Ending::Statements(std::mem::take(&mut arrived.statements))
        } else if arrived.split || arrived.reading == Reading::Second || self.limits.is_full(&self.batch) {
            Ending::Cut
        } else {
            Ending::Nothing
        }
    }

    /// Whether the batch has to go before its transaction ends.
    #[inline]
    pub(super) fn must_split(&mut self) -> bool {
        // Waiting for twice the limit lets most batches end with a transaction, where any target can commit.
        if self.batch.len() / 2 < self.limits.batch_rows && self.batch.size() / 2 < self.limits.batch_bytes {
            return false;
        }
        if self.arriving.reading == Reading::First && !self.arriving.savepoints.is_empty() {
            self.arriving.reading = Reading::Scouting;
        }
        self.arriving.reading != Reading::Scouting
    }

    /// Finishes the batch, even if only the position has moved, and says where it ends.
    pub(super) fn cut(&mut self, log: &Log, mid_transaction: bool) -> Option<(Batch, Offset)> {
        let end = match self.arriving.delivered {
            event @ 1.. if log.in_transaction() => Offset(log.number, u64::from(event) << 32 | u64::from(u32::MAX)),
            _ => log.number.into(),
        };
        if end <= self.sent.0 {
            return None;
        }
        self.batch.mark(self.batch.lane().clone(), Position::new(end, encode(&log.place)));
        self.batch.set_mid_transaction(mid_transaction);
        self.arriving.split |= mid_transaction;
        self.sent = (end, log.place.clone());
        Some((self.batch.take(), end))
    }
}

fn needs_copy(table: &TableName, cause: impl std::fmt::Display) -> Error {
    Error::fatal(cause).in_table(table).with_remedy(format!(
        "see that it does not happen again, have the table copied with `mightyetl copy FILE '{table}'`, and then run"
    ))
}
