//! The seam between reading records and making changes of them.

use std::fmt::Debug;
use std::sync::Arc;

use mightyetl_core::{Batch, Catalog, Context, Error, Offset, Result, Table, Transaction, async_trait};
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers, Message};

use crate::client::Connection;

/// A committed record of a partition.
#[derive(Clone, Copy, Default)]
pub(crate) struct Record<'a> {
    pub(crate) topic: &'a str,
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    /// In milliseconds since 1970.
    pub(crate) timestamp: Option<i64>,
    /// Its headers are parsed only on request.
    pub(crate) message: Option<&'a BorrowedMessage<'a>>,
}

impl<'a> Record<'a> {
    #[inline]
    pub(crate) fn of(topic: &'a str, message: &'a BorrowedMessage<'a>) -> Self {
        Self {
            topic,
            partition: message.partition(),
            offset: message.offset(),
            key: message.key(),
            value: message.payload(),
            timestamp: message.timestamp().to_millis(),
            message: Some(message),
        }
    }

    /// The offset of each of its changes in the partition's lane: that of the record to read next.
    #[inline]
    pub(crate) fn at(&self) -> Offset {
        Offset(self.offset as u64 + 1, 0)
    }

    /// The value of the header with this name. A null value is given as empty.
    pub(crate) fn header(&self, name: &str) -> Option<&'a [u8]> {
        let headers: &'a BorrowedHeaders = self.message?.headers()?;
        headers.iter().find(|header| header.key == name).map(|header| header.value.unwrap_or_default())
    }

    /// Says where an error is.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.at(format_args!("offset {} of {}, partition {}", self.offset, self.topic, self.partition))
    }
}

/// What became of a record.
pub(crate) enum Decoded {
    /// Its changes, if it has any, are in the batch, or it was [rejected](Batch::reject) there.
    Done,
    /// Nothing was added. It comes again after [`Decoder::learn`].
    Unknown,
    /// It empties this table. The reader adds the change, once for all partitions.
    Truncate {
        table: Arc<Table>,
        /// It has no id if the truncate [starts a copy](mightyetl_core::Change::starts_copy).
        transaction: Transaction,
        /// Whether its writer puts it into every partition that has rows of the table, as our target does.
        everywhere: bool,
    },
}

/// Makes changes of the records of one shard. Batches are sent in the order in which they were filled.
#[async_trait]
pub(crate) trait Decoder: Send + Sync {
    /// Adds a record's changes, all [at its offset](Record::at). An error ends the attempt.
    fn decode(&mut self, record: &Record<'_>, batch: &mut Batch) -> Result<Decoded>;

    /// Finds out what it lacks for a record that was [unknown](Decoded::Unknown).
    async fn learn(&mut self, _record: &Record<'_>) -> Result<()> {
        Ok(())
    }
}

/// How a source's records are to be read.
#[async_trait]
pub(crate) trait Decoding: Debug + Send + Sync {
    /// A decoder for one attempt, or for a check, and the catalog but for its identity. `topics` are those that exist.
    async fn open(
        &self,
        connection: &Connection,
        topics: &[String],
        pipeline: &Context,
    ) -> Result<(Box<dyn Decoder>, Catalog)>;
}
