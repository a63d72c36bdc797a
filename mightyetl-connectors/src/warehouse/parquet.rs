//! Arrow's columns into a Parquet file. It blocks, so it belongs off the async runtime.

use std::io::{self, Write};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use mightyetl_core::{Error, Result};
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

/// A row group is held in memory, encoded, until it is written.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// A column of distinct values gives up its dictionary at this size. Until then it pays for hashing each value.
const DICTIONARY_BYTES: usize = 128 << 10;

/// Snappy, which every reader has, and statistics.
pub(crate) fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::SNAPPY).set_dictionary_page_size_limit(DICTIONARY_BYTES)
}

/// A full disk may pass.
pub(crate) fn error(error: ParquetError) -> Error {
    match &error {
        ParquetError::External(cause) if let Some(cause) = cause.downcast_ref() => {
            crate::file::failed("write", "a Parquet file", cause)
        }
        _ => Error::fatal(error),
    }
}

/// Writes one file, and holds no more than a row group.
pub(crate) struct ParquetWriter<W: Write + Send> {
    writer: ArrowWriter<Lent<W>>,
}

impl<W: Write + Send> ParquetWriter<W> {
    pub(crate) fn new(out: W, schema: SchemaRef) -> Result<Self> {
        Self::with_properties(out, schema, properties().build())
    }

    pub(crate) fn with_properties(out: W, schema: SchemaRef, properties: WriterProperties) -> Result<Self> {
        // Parquet's own types say all there is to say of these columns.
        let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        Ok(Self { writer: ArrowWriter::try_new_with_options(Lent(Some(out)), schema, options).map_err(error)? })
    }

    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.writer.write(batch).map_err(error)?;
        // Each column has buffers of its own, which alone must not end a wide table's row groups after a few rows.
        if self.writer.in_progress_size() >= ROW_GROUP_BYTES || self.writer.memory_size() >= 4 * ROW_GROUP_BYTES {
            self.writer.flush().map_err(error)?;
        }
        Ok(())
    }

    /// About how large the file would be if it ended here.
    pub(crate) fn size(&self) -> usize {
        self.writer.bytes_written() + self.writer.in_progress_size()
    }

    /// Ends the file, and gives back what it was written to, flushed.
    pub(crate) fn finish(mut self) -> Result<(W, ParquetMetaData)> {
        let metadata = self.writer.finish().map_err(error)?;
        Ok((self.writer.inner_mut().0.take().expect("only this takes it"), metadata))
    }
}

/// Arrow's writer ends by giving either its output or the file's metadata, so the output is only lent to it.
struct Lent<W>(Option<W>);

impl<W: Write> Write for Lent<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().map_or(Ok(0), |out| out.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), W::flush)
    }
}

#[cfg(test)]
mod tests {
    use mightyetl_core::Cell;

    use super::*;
    use crate::warehouse::arrow::Columns;
    use crate::warehouse::types::WarehouseType;

    #[test]
    fn a_row_group_ends_once_it_is_large() {
        let mut columns = Columns::new([("text", WarehouseType::Text)]);
        let plain = properties().set_compression(Compression::UNCOMPRESSED).set_dictionary_enabled(false).build();
        let mut writer = ParquetWriter::with_properties(io::sink(), columns.schema().clone(), plain).unwrap();
        columns.push([Cell::Value(&"x".repeat(ROW_GROUP_BYTES / 4))]).unwrap();
        let batch = columns.finish();
        (0..5).for_each(|_| writer.write(&batch).unwrap());
        let (_, metadata) = writer.finish().unwrap();
        assert!(metadata.row_groups().iter().map(|group| group.num_rows()).eq([4, 1]));
    }
}
