//! Reads a source's files into batches, from where the targets are.
//!
//! Each file is a lane. In text, a position is the byte offset at which a record ends, with a checksum of all before it.
//! To resume, that text is read again and checked. A size and a time would be quicker, but would refuse a file whose
//! bad record has been mended, which is the usual reason to resume. Nor can gzip or a pipe seek.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use mightyetl_core::{Batch, Error, Limits, Offset, Op, Position, Result, Resume, Table, TableName};
use tokio::sync::mpsc;

use super::Format;
use super::options::Options;
use super::paths::Input;
use super::read::{self, Records};

/// The lane of the changes that are about the table. No file's name ends in a slash.
const TABLE_LANE: &str = "table/";
/// The second number of the offset at a file's end.
const WHOLE: u64 = 1;
const FINGERPRINT_VERSION: u32 = 1;

/// A batch, or the end.
pub(super) type Sender = mpsc::Sender<Result<Option<(Batch, Progress)>>>;

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) rows: u64,
    pub(super) total_rows: u64,
    pub(super) done: bool,
}

pub(super) struct Scan {
    inputs: Vec<Input>,
    reader: Box<dyn Records>,
    rows: u64,
    /// The size of all files, and of those that have been read.
    total_bytes: u64,
    passed_bytes: u64,
}

impl Scan {
    pub(super) fn new(inputs: Vec<Input>, format: Format, table: TableName, options: Options) -> Self {
        let total_bytes = inputs.iter().filter_map(|input| input.bytes).sum();
        Self { reader: read::records(format, table, &options), inputs, rows: 0, total_bytes, passed_bytes: 0 }
    }

    pub(super) fn table_name(&self) -> &TableName {
        &self.reader.table().name
    }

    pub(super) fn has_pipe(&self) -> bool {
        self.inputs.iter().any(|input| input.bytes.is_none())
    }

    /// Reads ahead for as long as `go_on` says after so many bytes, and returns the table if it is known by then.
    ///
    /// Targets so get one table with every column in its final type, and the same one after a restart.
    pub(super) fn survey(&mut self, go_on: impl Fn(u64) -> bool) -> Result<Option<Arc<Table>>> {
        let mut passed = 0;
        for input in self.inputs.iter().filter(|input| input.bytes.is_some()) {
            let Some(bytes) = self.reader.survey(input, &|bytes| go_on(passed + bytes))? else { return Ok(None) };
            passed += bytes;
        }
        Ok(Some(self.reader.table().clone()).filter(|_| self.reader.knows_table() && !self.has_pipe()))
    }

    pub(super) fn run(&mut self, from: &Resume, limits: &Limits, out: &Sender) -> Result<()> {
        self.refuse_missing(from)?;
        self.survey(|_| !out.is_closed())?;
        for (index, input) in self.inputs.clone().iter().enumerate() {
            self.reader.begin(input)?;
            if index == 0 {
                self.tell(Op::Schema, 1, out)?;
                if from.started_again() {
                    self.tell(Op::Truncate, 2, out)?;
                }
            }
            self.read(input, from, limits, out)?;
            self.passed_bytes += input.bytes.unwrap_or(0);
        }
        self.tell(Op::Ready, 3, out)?;
        let done = Progress { rows: self.rows, total_rows: self.rows, done: true };
        out.blocking_send(Ok(Some((Batch::new(TABLE_LANE), done)))).map_err(|_| stopped())
    }

    fn read(&mut self, input: &Input, from: &Resume, limits: &Limits, out: &Sender) -> Result<()> {
        let start = from.position(&input.name).map(|position| position.offset);
        // Every target's position is checked on the way, the nearest last in the list.
        let mut held: Vec<_> = from.checkpoints().filter_map(|held| held.get(&input.name)).collect();
        held.sort_by_key(|position| Reverse(position.offset));
        let mut batch = Batch::new(input.name.clone());
        loop {
            let found = self.reader.next()?;
            let offset = Offset(self.reader.offset(), if found { 0 } else { WHOLE });
            while let Some(position) = held.pop_if(|position| position.offset <= offset || !found) {
                if *position != self.fingerprinted(offset) {
                    return Err(Error::fatal(format!("{} has changed in the part that was already read", input.name))
                        .with_remedy("put the earlier file back, or start over with `mightyetl run FILE --again`"));
                }
            }
            self.rows += u64::from(found);
            if found && Some(offset) <= start {
                if out.is_closed() {
                    return Err(stopped());
                }
                continue;
            }
            if found {
                self.reader.push(&mut batch, offset)?;
            }
            let may_wait = input.bytes.is_none() && self.reader.is_drained();
            if !found || may_wait || limits.is_full(&batch) {
                batch.mark(input.name.clone(), self.fingerprinted(offset));
                batch.set_more_follows(!may_wait);
                self.send(&mut batch, self.reader.bytes(), out)?;
            }
            if !found {
                return Ok(());
            }
        }
    }

    fn fingerprinted(&mut self, offset: Offset) -> Position {
        Position::new(offset, format!("{FINGERPRINT_VERSION}:{:08x}", self.reader.checksum()))
    }

    fn send(&self, batch: &mut Batch, offset: u64, out: &Sender) -> Result<()> {
        let estimate = self.rows as f64 * self.total_bytes as f64 / (self.passed_bytes + offset).max(1) as f64;
        let progress = Progress { rows: self.rows, total_rows: self.rows.max(estimate as u64), done: false };
        out.blocking_send(Ok(Some((batch.take(), progress)))).map_err(|_| stopped())
    }

    /// Sends a change about the table, which a target that has it skips.
    fn tell(&self, op: Op, offset: u64, out: &Sender) -> Result<()> {
        if op.is_notice() && !self.reader.knows_table() {
            return Ok(());
        }
        let mut batch = Batch::new(TABLE_LANE);
        batch.start(op, self.reader.table(), offset.into()).finish()?;
        // A table that is emptied should not be seen so for longer than it must.
        batch.set_more_follows(true);
        self.send(&mut batch, 0, out)
    }

    /// A file may be moved away once every target has all of it.
    fn refuse_missing(&self, from: &Resume) -> Result<()> {
        let present: HashSet<_> = self.inputs.iter().map(|input| &*input.name).chain([TABLE_LANE]).collect();
        let mut lanes = from.checkpoints().flat_map(|held| held.lanes()).map(|(lane, _)| &**lane);
        let is_read = |lane| from.position(lane).is_some_and(|position| position.offset.1 == WHOLE);
        match lanes.find(|lane| !present.contains(lane) && !is_read(lane)) {
            None => Ok(()),
            Some(lane) => Err(Error::fatal(format!("{lane} is partly read, and no longer there"))
                .with_remedy("put it back, or start over with `mightyetl run FILE --again`")),
        }
    }
}

fn stopped() -> Error {
    Error::transient("the pipeline no longer takes batches")
}
