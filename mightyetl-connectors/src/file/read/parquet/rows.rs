//! The rows of one Parquet file as cells, decoded a few at a time from wherever they are first asked for.

use std::fs::File;
use std::ops::Range;

use arrow_array::RecordBatch;
use mightyetl_core::{Cell, Error, Result};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

use crate::warehouse::arrow_text::Texts;

/// About how much is decoded at once, and how much of that is turned into text at once.
const DECODED_BYTES: u64 = 1 << 20;
const MOST_DECODED_ROWS: u64 = 1024;
const TEXT_BYTES: usize = 256 << 10;

pub(super) struct Rows {
    file: File,
    metadata: ArrowReaderMetadata,
    /// The number of the row after each row group.
    ends: Vec<u64>,
    /// The row group that is being read, and the number of the row after it.
    group: Option<(ParquetRecordBatchReader, u64)>,
    /// The rows that follow `converted`.
    decoded: RecordBatch,
    /// The numbers of the rows that the fields below hold.
    converted: Range<u64>,
    text: String,
    /// Where in the text each cell ends, row by row, and what it is.
    cells: Vec<(usize, Kind)>,
    /// The first error of each row that has one.
    errors: Vec<(u64, Error)>,
}

#[derive(Clone, Copy)]
enum Kind {
    Value,
    Null,
    Unreadable,
}

pub(super) struct Row<'a> {
    text: &'a str,
    start: usize,
    cells: &'a [(usize, Kind)],
    error: Option<&'a Error>,
}

impl Rows {
    pub(super) fn new(file: File, metadata: ArrowReaderMetadata) -> Result<Self> {
        let mut end = 0u64;
        let ends = metadata.metadata().row_groups().iter().map(|group| {
            end = end.checked_add(group.num_rows().try_into().ok()?)?;
            Some(end)
        });
        let ends = ends.collect::<Option<_>>().ok_or_else(miscounted)?;
        let (group, converted, text, cells, errors) = Default::default();
        let decoded = RecordBatch::new_empty(metadata.schema().clone());
        Ok(Self { file, metadata, ends, group, decoded, converted, text, cells, errors })
    }

    pub(super) fn count(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The row of a number below [`Self::count`]. After the first, each has to be the next.
    pub(super) fn get(&mut self, number: u64) -> Result<Row<'_>> {
        if !self.converted.contains(&number) {
            if self.decoded.num_rows() == 0 {
                self.decode(number)?;
            }
            self.convert(number)?;
        }
        let width = self.decoded.num_columns();
        let (before, cells) = self.cells.split_at((number - self.converted.start) as usize * width);
        let error = self.errors.binary_search_by_key(&number, |(row, _)| *row).ok().map(|at| &self.errors[at].1);
        Ok(Row { text: &self.text, start: before.last().map_or(0, |cell| cell.0), cells: &cells[..width], error })
    }

    fn decode(&mut self, number: u64) -> Result<()> {
        self.group.take_if(|(_, end)| *end <= number);
        let (reader, end) = match &mut self.group {
            Some(group) => group,
            None => {
                let index = self.ends.partition_point(|&end| end <= number);
                let group = self.metadata.metadata().row_group(index);
                let (rows, end) = (group.num_rows() as u64, self.ends[index]);
                let row_bytes = (group.total_byte_size() as u64 / rows).max(1);
                let file = self.file.try_clone().map_err(Error::fatal)?;
                let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
                    .with_row_groups(vec![index])
                    .with_batch_size((DECODED_BYTES / row_bytes).clamp(1, MOST_DECODED_ROWS) as usize);
                let reader = match (number - (end - rows)) as usize {
                    0 => reader,
                    passed => reader.with_offset(passed),
                };
                self.group.insert((reader.build().map_err(Error::fatal)?, end))
            }
        };
        self.decoded = reader.next().ok_or_else(miscounted)?.map_err(Error::fatal)?;
        if (1..=*end - number).contains(&(self.decoded.num_rows() as u64)) { Ok(()) } else { Err(miscounted()) }
    }

    fn convert(&mut self, first: u64) -> Result<()> {
        let (fields, arrays) = (self.metadata.schema().fields(), self.decoded.columns());
        let columns = fields.iter().zip(arrays).map(|(field, array)| Texts::of(field, array));
        let (columns, mut scratch, mut rows) = (columns.collect::<Result<Vec<_>>>()?, String::new(), 0);
        self.text.clear();
        self.cells.clear();
        self.errors.clear();
        while rows < self.decoded.num_rows() && self.text.len() < TEXT_BYTES {
            let number = first + rows as u64;
            for (column, field) in columns.iter().zip(fields) {
                let kind = match column.cell(rows, &mut scratch) {
                    Ok(Cell::Value(text)) => {
                        self.text.push_str(text);
                        Kind::Value
                    }
                    Ok(_) => Kind::Null,
                    Err(error) => {
                        let is_first = self.errors.last().is_none_or(|(row, _)| *row != number);
                        self.errors.extend(is_first.then(|| (number, error.in_column(field.name()))));
                        Kind::Unreadable
                    }
                };
                self.cells.push((self.text.len(), kind));
            }
            rows += 1;
        }
        drop(columns);
        self.decoded = self.decoded.slice(rows, self.decoded.num_rows() - rows);
        self.converted = first..first + rows as u64;
        Ok(())
    }
}

impl<'a> Row<'a> {
    /// A cell that cannot be read counts as not sent.
    pub(super) fn cell(&self, column: usize) -> Cell<'a> {
        let start = column.checked_sub(1).map_or(self.start, |before| self.cells[before].0);
        match self.cells[column] {
            (end, Kind::Value) => Cell::Value(&self.text[start..end]),
            (_, Kind::Null) => Cell::Null,
            (_, Kind::Unreadable) => Cell::Unchanged,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.cells.last().map_or(0, |(end, _)| end - self.start)
    }

    pub(super) fn error(&self) -> Option<&'a Error> {
        self.error
    }
}

fn miscounted() -> Error {
    Error::fatal("a row group does not have the rows that the footer counts")
}
