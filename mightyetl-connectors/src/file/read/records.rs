//! The records of a source's files, whether they are text or not.

use std::sync::Arc;

use mightyetl_core::{Batch, Offset, Result, Table};

use super::{Reader, Text};
use crate::file::options::Options;
use crate::file::paths::Input;

/// Reads files into one table, one file after the other.
pub(in crate::file) trait Records: Send {
    /// Learns what a file says of the table, for as long as `go_on` says after so many bytes. Returns how many it read,
    /// or `None` if it was stopped.
    fn survey(&mut self, input: &Input, go_on: &dyn Fn(u64) -> bool) -> Result<Option<u64>>;

    /// Starts on a file.
    fn begin(&mut self, input: &Input) -> Result<()>;

    /// Moves to the next record, or returns false at the end.
    fn next(&mut self) -> Result<bool>;

    /// Adds that record to a batch, as a row or as rejected.
    fn push(&mut self, batch: &mut Batch, offset: Offset) -> Result<()>;

    /// Where in the file that record ends, in a unit of the format's choice.
    fn offset(&self) -> u64;

    /// A checksum of at least all that comes before the offset.
    fn checksum(&mut self) -> u32;

    /// About how many bytes of the file come before the offset.
    fn bytes(&self) -> u64 {
        self.offset()
    }

    /// Whether all that has arrived has been read.
    fn is_drained(&self) -> bool {
        false
    }

    /// The table, as far as it is known.
    fn table(&self) -> &Arc<Table>;

    /// Whether anything is known of the table.
    fn knows_table(&self) -> bool;
}

/// The records of a text format. An offset counts bytes.
pub(super) struct TextRecords {
    pub(super) reader: Box<dyn Reader>,
    pub(super) options: Options,
    pub(super) text: Option<Text>,
}

const BEGUN: &str = "a file is begun first";

impl Records for TextRecords {
    fn survey(&mut self, input: &Input, go_on: &dyn Fn(u64) -> bool) -> Result<Option<u64>> {
        let mut text = Text::open(input, &self.options)?;
        self.reader.begin(&mut text)?;
        while self.reader.learns() && self.reader.next(&mut text)? {
            self.reader.learn(text.record()?.0);
            if !go_on(text.offset()) {
                return Ok(None);
            }
        }
        Ok(Some(text.offset()))
    }

    fn begin(&mut self, input: &Input) -> Result<()> {
        self.reader.begin(self.text.insert(Text::open(input, &self.options)?))
    }

    fn next(&mut self) -> Result<bool> {
        self.reader.next(self.text.as_mut().expect(BEGUN))
    }

    fn push(&mut self, batch: &mut Batch, offset: Offset) -> Result<()> {
        let text = self.text.as_ref().expect(BEGUN);
        let (record, line) = text.record()?;
        if let Err(error) = self.reader.push(record, line, batch, offset) {
            batch.reject(offset, record, error.at(text.place(line)));
        }
        Ok(())
    }

    fn offset(&self) -> u64 {
        self.text.as_ref().expect(BEGUN).offset()
    }

    fn checksum(&mut self) -> u32 {
        self.text.as_mut().expect(BEGUN).checksum()
    }

    fn is_drained(&self) -> bool {
        self.text.as_ref().expect(BEGUN).rest().trim_ascii_start().is_empty()
    }

    fn table(&self) -> &Arc<Table> {
        self.reader.table()
    }

    fn knows_table(&self) -> bool {
        self.reader.knows_table()
    }
}
