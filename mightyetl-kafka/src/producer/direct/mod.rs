//! A producer that writes whole record batches, which [`Packer`] has compressed while their bytes were still in cache.
//!
//! Each broker has one request at a time, with at most one batch for each partition. A batch is repeated with the same
//! sequence number until it is confirmed, so it is neither doubled nor overtaken. Several requests in flight would
//! hide a little delay, but a partition that has not heard of a producer takes any batch as the first.

mod access;
mod link;
#[cfg(feature = "ssl")]
mod openssl;
mod pack;
mod wire;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::time::{Duration, Instant};

use mightyetl_core::{Error, Result};

pub(crate) use self::access::Access;
use self::link::Link;
pub(crate) use self::pack::{Packer, Shipment};
use self::pack::{Partition, RecordBatch};
use self::wire::{Address, Fault, Identity, Request, Response};
use super::{PATIENCE, Producer, Stop};

/// How soon it notices that a topic has been given more partitions.
const LEADERS_LAST: Duration = Duration::from_secs(300);
/// A partition that is enlisted in vain costs the broker a marker.
const MOST_EXPECTED: usize = 16;
const WRITING: &str = "cannot write to Kafka";

pub(crate) struct Direct {
    access: Access,
    stop: Stop,
    /// Any of them tells where the others are. The first is asked.
    brokers: Vec<Address>,
    links: HashMap<Address, Link>,
    /// By topic and partition.
    leaders: HashMap<String, Vec<Option<Address>>>,
    leaders_since: Instant,
    turns: Vec<Turn>,
    turn: usize,
    /// Whether batches may still be on their way to a broker.
    unconfirmed: bool,
    /// The partitions that got records in the open transaction, and in the one before.
    written: BTreeSet<Partition>,
    last_written: BTreeSet<Partition>,
}

/// What the brokers know as one producer.
#[derive(Default)]
struct Turn {
    identity: Identity,
    coordinator: Option<Address>,
    sequences: HashMap<Partition, i32>,
    /// The partitions of its open transaction.
    enlisted: HashSet<Partition>,
}

impl Direct {
    /// Takes turns with these transactional ids, or works without transactions if there are none.
    pub(crate) fn new(access: Access, brokers: Vec<Address>, ids: &[String], stop: Stop) -> Self {
        let turn = |id: Option<&String>| Turn {
            identity: Identity { name: id.cloned(), ..Identity::default() },
            ..Turn::default()
        };
        let turns = if ids.is_empty() { vec![turn(None)] } else { ids.iter().map(Some).map(turn).collect() };
        Self {
            access,
            stop,
            brokers,
            links: HashMap::new(),
            leaders: HashMap::new(),
            leaders_since: Instant::now(),
            turns,
            turn: 0,
            unconfirmed: false,
            written: BTreeSet::new(),
            last_written: BTreeSet::new(),
        }
    }

    /// Repeats a step for as long as its faults may pass.
    fn persist<T>(&mut self, doing: &str, mut step: impl FnMut(&mut Self) -> Result<T, Fault>) -> Result<T> {
        let started = Instant::now();
        loop {
            let cause = match step(self) {
                Ok(done) => return Ok(done),
                Err(Fault::Lasting(error)) => return Err(error.context(doing)),
                Err(Fault::Busy) => "the previous transaction is not finished".into(),
                Err(Fault::Moved(cause)) => {
                    self.forget_routes();
                    cause
                }
                Err(Fault::Broken(cause)) => {
                    self.forget_routes();
                    // Other links may have a response waiting.
                    self.links.clear();
                    cause
                }
            };
            self.stop.check()?;
            if started.elapsed() > PATIENCE {
                return Err(Error::transient(cause).context(doing));
            }
            std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_micros(300), Duration::from_millis(250)));
        }
    }

    fn forget_routes(&mut self) {
        // The broker that was asked may be the one that is cut off.
        self.brokers.rotate_left(1);
        self.leaders.clear();
        self.turns.iter_mut().for_each(|turn| turn.coordinator = None);
    }

    fn link(&mut self, address: &Address) -> Result<&mut Link, Fault> {
        if self.links.get(address).is_none_or(Link::is_stale) {
            self.links.insert(address.clone(), Link::connect(address, &self.access, self.stop.clone())?);
        }
        Ok(self.links.get_mut(address).expect("it is there by now"))
    }

    fn ask_any(&mut self, request: Request) -> Result<Response, Fault> {
        self.link(&self.brokers[0].clone())?.call(request)
    }

    fn ask_coordinator(&mut self, request: impl FnOnce(&Identity) -> Request) -> Result<Response, Fault> {
        let turn = &self.turns[self.turn];
        let request = request(&turn.identity);
        let address = match (&turn.coordinator, &turn.identity.name) {
            (Some(address), _) => address.clone(),
            (None, Some(name)) => self.ask_any(Request::find_coordinator(name))?.coordinator()?,
            (None, None) => return self.ask_any(request),
        };
        self.turns[self.turn].coordinator = Some(address.clone());
        self.link(&address)?.call(request)
    }

    fn find_leaders(&mut self, batches: &[RecordBatch]) -> Result<(), Fault> {
        if self.leaders_since.elapsed() > LEADERS_LAST {
            (self.leaders, self.leaders_since) = (HashMap::new(), Instant::now());
        }
        let mut unknown: Vec<_> =
            batches.iter().map(|batch| &*batch.topic).filter(|topic| !self.leaders.contains_key(&topic.name)).collect();
        unknown.dedup_by_key(|topic| &topic.name);
        if unknown.is_empty() {
            return Ok(());
        }
        let (brokers, leaders) = self.ask_any(Request::metadata(&unknown))?.leaders()?;
        if let Some(topic) =
            unknown.iter().find(|topic| leaders.get(&topic.name).is_some_and(|now| now.len() > topic.partitions))
        {
            return Err(Fault::Lasting(Error::transient(format!(
                "the topic {} has been given more partitions",
                topic.name
            ))));
        }
        self.leaders.extend(leaders);
        let new: Vec<_> = brokers.into_iter().filter(|broker| !self.brokers.contains(broker)).collect();
        self.brokers.extend(new);
        Ok(())
    }

    /// Adds partitions to the transaction, which the first of them opens. Those of one topic follow each other.
    fn enlist(&mut self, partitions: impl IntoIterator<Item = Partition>) -> Result<()> {
        let enlisted = &mut self.turns[self.turn].enlisted;
        let new: Vec<_> = partitions.into_iter().filter(|partition| enlisted.insert(partition.clone())).collect();
        if new.is_empty() {
            return Ok(());
        }
        self.persist(WRITING, |this| this.ask_coordinator(|me| Request::add_partitions(me, &new))?.added())
    }

    fn end_transaction(&mut self, commit: bool) -> Result<()> {
        self.persist("cannot end a Kafka transaction", |this| {
            match this.ask_coordinator(|me| Request::end_transaction(me, commit)).and_then(Response::ended) {
                // A request that is still under way could end a later transaction. Opening anew makes it void.
                Err(Fault::Broken(cause)) => Err(Fault::Lasting(Error::transient(cause))),
                outcome => outcome,
            }
        })?;
        self.turns[self.turn].enlisted.clear();
        Ok(())
    }

    /// Sends every batch to its leader, and keeps those that were not confirmed.
    fn produce(&mut self, batches: &mut Vec<RecordBatch>) -> Result<(), Fault> {
        self.find_leaders(batches)?;
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for batch in batches.iter() {
            let leader =
                self.leaders.get(&batch.topic.name).and_then(|leaders| leaders.get(batch.partition as usize)?.clone());
            let leader =
                leader.ok_or_else(|| Fault::Moved(format!("a partition of {} has no leader", batch.topic.name)))?;
            by_leader.entry(leader).or_default().push(batch);
        }
        for (leader, batches) in &by_leader {
            let request = Request::produce(&self.turns[self.turn].identity, batches);
            self.link(leader)?.send(request)?;
        }
        let (mut confirmed, mut worst) = (HashSet::new(), Fault::Moved("a broker left a partition unanswered".into()));
        for leader in by_leader.keys() {
            for (partition, outcome) in self.link(leader)?.receive()?.produced()? {
                match outcome {
                    Ok(()) => _ = confirmed.insert(partition),
                    Err(fault) => worst = worst.or(fault),
                }
            }
        }
        batches.retain(|batch| !confirmed.contains(&batch.key()));
        if batches.is_empty() { Ok(()) } else { Err(worst) }
    }
}

impl Producer for Direct {
    type Load = Shipment;

    fn fence(&mut self) -> Result<()> {
        let timeout_ms = self.access.transaction_timeout_ms;
        for turn in 0..self.turns.len() {
            self.turn = turn;
            let begin = |this: &mut Self| this.ask_coordinator(|me| Request::init_producer(me, timeout_ms))?.producer();
            let (id, epoch) = self.persist("cannot start a Kafka producer", begin)?;
            let identity = &mut self.turns[turn].identity;
            (identity.id, identity.epoch) = (id, epoch);
        }
        self.turn = 0;
        Ok(())
    }

    fn send(&mut self, Shipment(mut batches): Shipment) -> Result<()> {
        self.stop.check()?;
        let turn = &mut self.turns[self.turn];
        for batch in &mut batches {
            batch.stamp(&turn.identity, turn.sequences.entry(batch.key()).or_default());
        }
        if turn.identity.name.is_some() {
            self.written.extend(batches.iter().map(RecordBatch::key));
            self.enlist(batches.iter().map(RecordBatch::key))?;
        }
        self.unconfirmed = true;
        self.persist(WRITING, |this| this.produce(&mut batches))?;
        self.unconfirmed = false;
        Ok(())
    }

    fn commit(&mut self, last: Shipment) -> Result<()> {
        self.send(last)?;
        if self.turns[self.turn].identity.name.is_none() {
            return Ok(());
        }
        self.end_transaction(true)?;
        self.last_written = mem::take(&mut self.written);
        self.turn = (self.turn + 1) % self.turns.len();
        Ok(())
    }

    /// Opens the next transaction with the partitions of the last, which spares its records a round trip.
    fn expect_more(&mut self) -> Result<()> {
        let likely = mem::take(&mut self.last_written);
        if likely.len() > MOST_EXPECTED { Ok(()) } else { self.enlist(likely) }
    }

    /// Ends a transaction that was opened in vain, before it times out.
    fn idle(&mut self) -> Result<()> {
        let in_vain = self.written.is_empty() && !self.turns[self.turn].enlisted.is_empty();
        if in_vain { self.end_transaction(false) } else { Ok(()) }
    }
}

/// Aborts an open transaction, which would hold consumers up until it timed out.
///
/// A batch that arrived after the abort would join a later transaction, on brokers before 3.6. Such a transaction is
/// left to the next writer or to its timeout, both of which make the batch void.
impl Drop for Direct {
    fn drop(&mut self) {
        if !self.turns[self.turn].enlisted.is_empty() && !self.unconfirmed {
            self.stop.set();
            // A failure may have left a response unread.
            self.links.clear();
            _ = self.ask_coordinator(|me| Request::end_transaction(me, false));
        }
    }
}
