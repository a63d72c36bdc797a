//! Turns files into rows: bytes into text, text into records, and records into cells.

mod csv;
mod decode;
mod fields;
mod json;
mod layout;
mod ldif;
#[cfg(feature = "parquet")]
mod parquet;
mod records;
mod text;

use std::sync::Arc;

use mightyetl_core::{Batch, Offset, Result, Table, TableName};

pub(super) use self::records::Records;
pub(super) use self::text::Text;
use super::Format;
use super::options::Options;

/// Reads the files of one text format into one table, one file after the other.
pub(super) trait Reader: Send {
    /// Starts on a file, and takes whatever comes before its first record.
    fn begin(&mut self, text: &mut Text) -> Result<()>;

    /// Makes the next record the text's [latest](Text::record), or returns false at the end. An error means that the
    /// records from here on cannot be told apart.
    fn next(&mut self, text: &mut Text) -> Result<bool>;

    /// Adds the latest record to a batch. An error is that one record's.
    fn push(&mut self, record: &str, line: u64, batch: &mut Batch, offset: Offset) -> Result<()>;

    /// The table, as far as it is known.
    fn table(&self) -> &Arc<Table>;

    /// Whether anything is known of the table.
    fn knows_table(&self) -> bool {
        !self.table().columns.is_empty()
    }

    /// Whether the table depends on the records, and not only on what comes before them.
    fn learns(&self) -> bool {
        false
    }

    /// Grows the table for the latest record.
    fn learn(&mut self, _record: &str) {}
}

pub(super) fn records(format: Format, table: TableName, options: &Options) -> Box<dyn Records> {
    match format {
        #[cfg(feature = "parquet")]
        Format::Parquet => Box::new(parquet::Parquet::new(table, options.max_record_bytes)),
        _ => Box::new(records::TextRecords {
            reader: reader(format, table, options),
            options: options.clone(),
            text: None,
        }),
    }
}

pub(super) fn reader(format: Format, table: TableName, options: &Options) -> Box<dyn Reader> {
    match format {
        Format::Csv | Format::Tsv => Box::new(csv::Csv::new(table, options.clone(), format.usual_delimiter())),
        Format::Json => Box::new(json::Json::values(table)),
        Format::Jsonl => Box::new(json::Json::lines(table)),
        Format::Ldif => Box::new(ldif::Ldif::new(table, options)),
        Format::Parquet => unreachable!("Parquet is not text"),
    }
}
