//! The requests of a producer and their responses, free of I/O, in versions that brokers from 2.1 on take.

use std::collections::HashMap;
use std::io;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use mightyetl_core::Error;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::RDKafkaRespErr;

use super::PATIENCE;
use super::pack::{Partition, RecordBatch};
use crate::client::{Topic, sort};

/// A broker's host and port.
pub(crate) type Address = (String, u16);
type Leaders = HashMap<String, Vec<Option<Address>>>;

/// Who writes.
#[derive(Default)]
pub(super) struct Identity {
    /// The transactional id.
    pub(super) name: Option<String>,
    pub(super) id: i64,
    pub(super) epoch: i16,
}

/// Why a step failed, by what mends it.
#[derive(Debug)]
pub(super) enum Fault {
    /// Waiting.
    Busy,
    /// Asking again who leads.
    Moved(String),
    /// Connecting again.
    Broken(String),
    /// Nothing that the producer can do.
    Lasting(Error),
}

impl Fault {
    /// The one that matters more.
    pub(super) fn or(self, other: Self) -> Self {
        if matches!(self, Self::Lasting(_)) { self } else { other }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<TryGetError> for Fault {
    fn from(_: TryGetError) -> Self {
        Self::Broken("a broker's response is malformed".into())
    }
}

/// Sorts a broker's error code, which is about `subject`.
fn judge(code: i16, subject: &str) -> Result<(), Fault> {
    let code = RDKafkaRespErr::try_from(i32::from(code)).map_or(Code::Unknown, Code::from);
    let cause = || format!("{subject}: {code}");
    match code {
        Code::NoError | Code::DuplicateSequenceNumber => Ok(()),
        Code::ConcurrentTransactions => Err(Fault::Busy),
        Code::UnknownTopicOrPartition
        | Code::LeaderNotAvailable
        | Code::NotLeaderForPartition
        | Code::RequestTimedOut
        | Code::NetworkException
        | Code::CoordinatorLoadInProgress
        | Code::CoordinatorNotAvailable
        | Code::NotCoordinator
        | Code::NotEnoughReplicas
        | Code::NotEnoughReplicasAfterAppend
        | Code::OperationNotAttempted
        | Code::KafkaStorageError => Err(Fault::Moved(cause())),
        _ => Err(Fault::Lasting(sort(code, &cause()))),
    }
}

pub(super) struct Request {
    /// Its key and version.
    api: [i16; 2],
    pub(super) body: Vec<u8>,
}

impl Request {
    fn new(key: i16, version: i16) -> Self {
        Self { api: [key, version], body: Vec::new() }
    }

    /// What goes before the body.
    pub(super) fn header(&self, correlation: i32, client: &str) -> Vec<u8> {
        let length = (10 + client.len() + self.body.len()) as i32;
        let header = Self::new(0, 0).int32(length).int16(self.api[0]).int16(self.api[1]);
        header.int32(correlation).string(client).body
    }

    pub(super) fn produce(me: &Identity, batches: &[&RecordBatch]) -> Self {
        const ALL_REPLICAS: i16 = -1;
        let mut request = Self::new(0, 7).name(me).int16(ALL_REPLICAS).int32(PATIENCE.as_millis() as i32 / 2);
        request.body.reserve(batches.iter().map(|batch| batch.bytes.len() + 64).sum());
        request.by_topic(
            batches,
            |batch| &batch.topic.name,
            |request, batch| request.int32(batch.partition).bytes(&batch.bytes),
        )
    }

    pub(super) fn metadata(topics: &[&Topic]) -> Self {
        let request = Self::new(3, 4).int32(topics.len() as i32);
        topics.iter().fold(request, |request, topic| request.string(&topic.name)).flag(false)
    }

    pub(super) fn find_coordinator(transactional_id: &str) -> Self {
        Self::new(10, 1).string(transactional_id).flag(true)
    }

    pub(super) fn init_producer(me: &Identity, timeout_ms: i32) -> Self {
        Self::new(22, 1).name(me).int32(timeout_ms)
    }

    pub(super) fn add_partitions(me: &Identity, partitions: &[Partition]) -> Self {
        Self::new(24, 1).identity(me).by_topic(
            partitions,
            |(topic, _)| topic,
            |request, (_, index)| request.int32(*index),
        )
    }

    pub(super) fn end_transaction(me: &Identity, commit: bool) -> Self {
        Self::new(26, 1).identity(me).flag(commit)
    }

    pub(super) fn sasl_handshake(mechanism: &str) -> Self {
        Self::new(17, 1).string(mechanism)
    }

    pub(super) fn sasl_authenticate(message: &str) -> Self {
        Self::new(36, 0).bytes(message.as_bytes())
    }

    /// The items of one topic follow each other.
    fn by_topic<T>(self, items: &[T], topic: impl Fn(&T) -> &str, put: impl Fn(Self, &T) -> Self) -> Self {
        let topics = || items.chunk_by(|one, next| topic(one) == topic(next));
        topics().fold(self.int32(topics().count() as i32), |request, items| {
            items.iter().fold(request.string(topic(&items[0])).int32(items.len() as i32), &put)
        })
    }

    fn identity(self, me: &Identity) -> Self {
        self.name(me).put(&me.id.to_be_bytes()).int16(me.epoch)
    }

    fn name(self, me: &Identity) -> Self {
        match &me.name {
            Some(name) => self.string(name),
            None => self.int16(-1),
        }
    }

    fn string(self, text: &str) -> Self {
        self.int16(text.len() as i16).put(text.as_bytes())
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        self.int32(bytes.len() as i32).put(bytes)
    }

    fn flag(self, flag: bool) -> Self {
        self.put(&[flag.into()])
    }

    fn int16(self, number: i16) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn int32(self, number: i32) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn put(mut self, bytes: &[u8]) -> Self {
        self.body.put_slice(bytes);
        self
    }
}

/// A response's body. Most start with a time of throttling, which the broker enforces by itself.
pub(super) struct Response(pub(super) Bytes);

type Outcomes = Vec<(Partition, Result<(), Fault>)>;

impl Response {
    pub(super) fn produced(mut self) -> Result<Outcomes, Fault> {
        // The first offset, the time, and the start of the log.
        self.outcomes(24)
    }

    pub(super) fn leaders(mut self) -> Result<(Vec<Address>, Leaders), Fault> {
        self.take(4)?;
        let brokers = self.array(|this| {
            let broker = (this.0.try_get_i32()?, this.address()?);
            this.string().map(|_rack| broker)
        })?;
        let (_cluster, _controller) = (self.string()?, self.take(4)?);
        let topics = self.array(|this| {
            let (code, name, _internal) = (this.0.try_get_i16()?, this.string()?, this.take(1)?);
            judge(code, &format!("the topic {name}"))?;
            let mut partitions = this.array(|this| {
                let (_code, index, leader) = (this.take(2)?, this.0.try_get_i32()?, this.0.try_get_i32()?);
                let (_replicas, _in_sync) = (this.array(|this| this.take(4))?, this.array(|this| this.take(4))?);
                Ok((index, brokers.iter().find(|(id, _)| *id == leader).map(|(_, address)| address.clone())))
            })?;
            partitions.sort_unstable();
            Ok((name, partitions.into_iter().map(|(_, leader)| leader).collect()))
        })?;
        Ok((brokers.into_iter().map(|(_, address)| address).collect(), topics.into_iter().collect()))
    }

    pub(super) fn coordinator(mut self) -> Result<Address, Fault> {
        self.status()?;
        let (_message, _id) = (self.string()?, self.take(4)?);
        self.address()
    }

    /// Its id and epoch.
    pub(super) fn producer(mut self) -> Result<(i64, i16), Fault> {
        self.status()?;
        Ok((self.0.try_get_i64()?, self.0.try_get_i16()?))
    }

    pub(super) fn added(mut self) -> Result<(), Fault> {
        self.take(4)?;
        self.outcomes(0)?.into_iter().filter_map(|(_, outcome)| outcome.err()).reduce(Fault::or).map_or(Ok(()), Err)
    }

    pub(super) fn ended(mut self) -> Result<(), Fault> {
        self.status()
    }

    pub(super) fn sasl_agreed(mut self) -> Result<(), Fault> {
        judge(self.0.try_get_i16()?, "SASL")
    }

    pub(super) fn sasl_reply(mut self) -> Result<String, Fault> {
        judge(self.0.try_get_i16()?, "SASL")?;
        let (_message, length) = (self.string()?, self.0.try_get_i32()?);
        self.text(length)
    }

    fn status(&mut self) -> Result<(), Fault> {
        self.take(4)?;
        judge(self.0.try_get_i16()?, "the coordinator")
    }

    /// The code of each partition, after which come `more` bytes.
    fn outcomes(&mut self, more: usize) -> Result<Outcomes, Fault> {
        let topics = self.array(|this| {
            let topic = this.string()?;
            let subject = format!("the topic {topic}");
            this.array(|this| {
                let outcome = ((topic.clone(), this.0.try_get_i32()?), judge(this.0.try_get_i16()?, &subject));
                this.take(more).map(|_| outcome)
            })
        })?;
        Ok(topics.into_iter().flatten().collect())
    }

    fn array<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        (0..self.0.try_get_i32()?).map(|_| item(self)).collect()
    }

    fn address(&mut self) -> Result<Address, Fault> {
        Ok((self.string()?, self.0.try_get_i32()? as u16))
    }

    fn string(&mut self) -> Result<String, Fault> {
        let length = self.0.try_get_i16()?;
        self.text(length.into())
    }

    /// Null, with its length of -1, is empty.
    fn text(&mut self, length: i32) -> Result<String, Fault> {
        Ok(String::from_utf8_lossy(&self.take(length.max(0) as usize)?).into())
    }

    fn take(&mut self, requested: usize) -> Result<Bytes, Fault> {
        let available = self.0.len();
        if requested > available {
            Err(TryGetError { requested, available }.into())
        } else {
            Ok(self.0.split_to(requested))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn a_response_that_ends_early_is_a_fault(noise in prop::collection::vec(prop::sample::select(&[0u8, 0, 0, 1, 2, 255][..]), 0..60)) {
            // It announces more items than there are bytes.
            let response = |start: &[u8]| Response([start, &[0, 0, 1, 0], &noise].concat().into());
            prop_assert!(response(&[]).produced().is_err());
            prop_assert!(response(&[0; 4]).leaders().is_err());
            prop_assert!(response(&[0; 4]).added().is_err());
            prop_assert!(response(&[0; 4]).sasl_reply().is_err());
        }
    }
}
