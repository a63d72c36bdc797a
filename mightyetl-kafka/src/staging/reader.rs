//! Reads one partition, outside any group, and knows how far it has got even past what it is not shown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mightyetl_core::staging::Reader;
use mightyetl_core::{Error, Result, async_trait};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::client::{Adopted, Closer, Connection, find_leaders, on_thread};
use crate::source::explain;

const MOST_BYTES: usize = 512 << 10;
/// How long a new partition or a new leader may take to answer.
const SETTLING: Duration = Duration::from_secs(10);

/// Offsets and values.
type Records = Vec<(u64, Vec<u8>)>;

pub(super) struct PartitionReader {
    partition: Arc<Partition>,
    position: u64,
    is_assigned: bool,
    /// An end that was known before reading began. Aborted records just below it show only by the end-of-file event.
    first_end: u64,
}

struct Partition {
    consumer: Adopted,
    connection: Connection,
    closer: Arc<Closer>,
    topic: String,
    index: i32,
}

impl PartitionReader {
    pub(super) fn new(
        connection: Connection,
        closer: &Arc<Closer>,
        topic: String,
        index: u32,
        from: u64,
    ) -> Result<Self> {
        let fixed = [("enable.partition.eof", "true"), ("auto.offset.reset", "error")];
        let consumer = closer.adopt(connection.reader(&topic, &fixed)?);
        let partition = Partition { consumer, connection, closer: closer.clone(), topic, index: index as i32 };
        Ok(Self { partition: partition.into(), position: from, is_assigned: false, first_end: 0 })
    }
}

#[async_trait]
impl Reader for PartitionReader {
    async fn next(&mut self, patience: Duration) -> Result<Records> {
        if !std::mem::replace(&mut self.is_assigned, true) {
            let (partition, position) = (self.partition.clone(), self.position);
            on_thread(move || partition.assign(position)).await?;
        }
        let (partition, first_end) = (self.partition.clone(), self.first_end);
        let (records, position) = on_thread(move || partition.poll(patience, first_end)).await?;
        self.position = self.position.max(position);
        Ok(records)
    }

    fn position(&self) -> u64 {
        self.position
    }

    async fn end(&mut self, open: bool) -> Result<u64> {
        let partition = self.partition.clone();
        let end = on_thread(move || partition.end(open)).await?;
        if !open && !self.is_assigned {
            self.first_end = end;
        }
        Ok(end)
    }
}

impl Partition {
    fn assign(&self, from: u64) -> Result<()> {
        let mut list = TopicPartitionList::new();
        let added = list.add_partition_offset(&self.topic, self.index, Offset::Offset(from as i64));
        find_leaders(&self.consumer, &list);
        added.and_then(|()| self.consumer.assign(&list)).map_err(|error| self.explain(&error))
    }

    /// The records that have come, and the offset that it has reached.
    fn poll(&self, mut patience: Duration, first_end: u64) -> Result<(Records, u64)> {
        let (mut records, mut bytes, mut position) = (Vec::new(), 0, 0);
        while bytes < MOST_BYTES
            && let Some(polled) = self.consumer.poll(std::mem::take(&mut patience))
        {
            match polled {
                Ok(record) => {
                    bytes += 64 + record.payload_len();
                    records.push((record.offset() as u64, record.payload().unwrap_or_default().to_vec()));
                }
                Err(KafkaError::PartitionEOF(_)) => position = first_end,
                // librdkafka insists on a group, though this reader never joins it.
                Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed)) => {}
                Err(error) => return Err(self.explain(&error)),
            }
        }
        // It also counts the markers of transactions.
        let own = self.consumer.position().map_err(|error| self.explain(&error))?;
        if let Some(Offset::Offset(next)) = own.find_partition(&self.topic, self.index).map(|it| it.offset()) {
            position = position.max(next as u64);
        }
        Ok((records, position))
    }

    fn end(&self, open: bool) -> Result<u64> {
        let peeker =
            open.then(|| self.connection.consumer(&self.topic, &[], &[("isolation.level", "read_uncommitted")]));
        let peeker = peeker.transpose()?.map(|peeker| self.closer.adopt(peeker));
        let (consumer, started) = (peeker.as_ref().unwrap_or(&self.consumer), Instant::now());
        loop {
            match consumer.fetch_watermarks(&self.topic, self.index, SETTLING).map_err(|error| self.explain(&error)) {
                Err(error) if error.is_transient() && started.elapsed() < SETTLING => {
                    std::thread::sleep(Duration::from_millis(10).max(started.elapsed() / 4));
                }
                found => return found.map(|(_, end)| end as u64),
            }
        }
    }

    fn explain(&self, error: &KafkaError) -> Error {
        match error.rdkafka_error_code() {
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                Error::fatal(format!("records have been removed from the staging topic {}", self.topic)).with_remedy(
                    "a topic that the job creates keeps them: start anew with one after `mightyetl drop FILE`",
                )
            }
            _ => explain(&self.consumer, &format!("cannot read the Kafka topic {}", self.topic), error),
        }
    }
}
