//! An open target: routes each change to its topic, encodes it, and hands the records on.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use mightyetl_core::{
    Batch, Change, Checkpoint, Context, Durable, Error, ErrorKind, Iter, Op, Result, Row, Sequel, TableName,
};

use super::Settings;
use super::checkpoint::Journal;
use super::dispatch::Dispatch;
use super::names::{self, Names, Owner};
use crate::avro::Registry;
use crate::client::Topic;
use crate::format::{self, Encoder, Plan, Records};

/// Records are handed over once they reach this size, while they are still in the processor's cache.
const BUFFER_BYTES: usize = 32 << 10;

pub(super) struct Writer {
    dispatch: Dispatch,
    records: Records,
    checkpoint_topic: Arc<Topic>,
    router: Router,
    journal: Journal,
    registry: Option<Registry>,
}

impl Writer {
    pub(super) async fn open(
        settings: Settings,
        registry: Option<Registry>,
        pipeline: &Context,
    ) -> Result<(Self, Checkpoint)> {
        let router = Router {
            encoder: Encoder::new(settings.style, &settings.prefix, pipeline.catalog()),
            names: Names::new(&settings.prefix),
            topics: HashMap::new(),
            plans: Vec::new(),
            by_name: HashMap::new(),
            by_address: HashMap::new(),
            last_plan: 0,
            largest_record: settings.largest_record,
            truncates: settings.style.truncates,
            pipeline: pipeline.clone(),
            follows_reject: false,
        };
        let (dispatch, start) = Dispatch::open(settings, pipeline.catalog().tables.clone()).await?;
        let (records, journal) = Default::default();
        Ok((
            Self { dispatch, records, checkpoint_topic: start.checkpoint_topic.into(), router, journal, registry },
            start.held,
        ))
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Result<()> {
        let mut rest = batch.iter();
        self.router.follows_reject = false;
        while rest.len() > 0 {
            let is_held_up = self.router.fill(&mut rest, &mut self.records)?;
            if self.records.len() > 0 {
                self.dispatch.send(&mut self.records).await?;
            }
            let unregistered = self.router.plans.get_mut(self.router.last_plan).filter(|plan| plan.needs_registry());
            if let Some((plan, registry)) = unregistered.zip(self.registry.as_mut()) {
                plan.register(registry).await?;
            } else if is_held_up {
                let topics = self.dispatch.prepare(self.router.unknown_topics(rest.clone())?).await?;
                self.router.topics.extend(topics.into_iter().map(|topic| (topic.name.clone(), Arc::new(topic))));
            }
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        let (key, value) = self.journal.record(at);
        self.dispatch.commit(Records::of(&self.checkpoint_topic, key, &value)).await
    }

    pub(super) async fn close(self) {
        self.dispatch.close().await;
    }
}

struct Router {
    encoder: Encoder,
    names: Names,
    /// The topics that are known to exist.
    topics: HashMap<String, Arc<Topic>>,
    /// One for each table name: a new version of a table replaces the old.
    plans: Vec<Plan>,
    by_name: HashMap<TableName, usize>,
    /// A plan holds its table, so no other table can come to have that address.
    by_address: HashMap<usize, usize>,
    last_plan: usize,
    largest_record: usize,
    truncates: bool,
    pipeline: Context,
    /// Whether it has rejected a change of this batch.
    follows_reject: bool,
}

impl Router {
    /// Encodes changes until the buffer is full. Says whether it stopped at one whose topic, or whose schema's
    /// id, is not known yet.
    fn fill(&mut self, rest: &mut Iter<'_>, records: &mut Records) -> Result<bool> {
        self.encoder.start();
        while records.size() < BUFFER_BYTES
            && let Some(change) = rest.clone().next()
        {
            let (len, size) = (records.len(), records.size());
            let is_withheld = self.follows_reject && self.pipeline.sequel(change)? == Sequel::Withhold;
            match if is_withheld { Ok(Some(())) } else { self.add(change, records) } {
                Ok(Some(())) => {}
                Ok(None) => return Ok(true),
                Err(error) if error.kind() == ErrorKind::Record => {
                    records.truncate(len, size);
                    self.pipeline.reject_in_order(change, blame(change, error))?;
                    self.follows_reject = true;
                }
                Err(error) => return Err(blame(change, error)),
            }
            rest.next();
        }
        Ok(false)
    }

    /// Adds the records of a change, or nothing if a topic of its is not known yet.
    #[inline]
    fn add(&mut self, change: Change<'_>, records: &mut Records) -> Result<Option<()>> {
        let first = records.len();
        let topic = match change.op() {
            Op::Publish => {
                let (name, row) = published(change)?;
                let Some(topic) = self.topics.get(name) else { return Ok(None) };
                format::publish(row, topic, records)?;
                topic
            }
            Op::Ready => return Ok(Some(())),
            Op::Schema | Op::Drop => {
                let has_topic = change.op() == Op::Drop || self.plan(change)?.is_some();
                let topic = self.topics.get(&self.names.claim(Owner::SchemaChanges)?);
                let Some(topic) = topic.filter(|_| has_topic) else { return Ok(None) };
                self.encoder.schema_change(change, topic, records)?;
                topic
            }
            _ => {
                let Some(index) = self.plan(change)? else { return Ok(None) };
                self.encoder.encode(&self.plans[index], change, records)?;
                &self.plans[index].topic
            }
        };
        let limit = topic.largest_batch(self.largest_record);
        for record in records.iter_from(first) {
            if record.size() > limit {
                return Err(too_large(change, topic, record.size(), limit));
            }
            if record.key.is_none() && topic.is_compacted() {
                let cause = format!("the Kafka topic {} is compacted, and this record has no key", topic.name);
                return Err(
                    Error::record(cause).with_remedy("give it a key, or set the topic's `cleanup.policy` to `delete`")
                );
            }
        }
        Ok(Some(()))
    }

    #[inline]
    fn plan(&mut self, change: Change<'_>) -> Result<Option<usize>> {
        if !self.plans.get(self.last_plan).is_some_and(|plan| Arc::ptr_eq(&plan.table, change.table())) {
            self.last_plan = match self.by_address.get(&Arc::as_ptr(change.table()).addr()) {
                Some(&index) => index,
                None => return self.compile(change),
            };
        }
        Ok(Some(self.last_plan))
    }

    #[cold]
    fn compile(&mut self, change: Change<'_>) -> Result<Option<usize>> {
        let table = change.table();
        let Some(topic) = self.topics.get(&self.names.claim(owner(change))?) else { return Ok(None) };
        names::suits(topic, table, self.truncates && change.op() != Op::Message)?;
        let plan = self.encoder.plan(change, topic.clone());
        let index = *self.by_name.entry(table.name.clone()).or_insert(self.plans.len());
        match self.plans.get_mut(index) {
            Some(old) => _ = self.by_address.remove(&Arc::as_ptr(&std::mem::replace(old, plan).table).addr()),
            None => self.plans.push(plan),
        }
        self.by_address.insert(Arc::as_ptr(table).addr(), index);
        self.last_plan = index;
        Ok((!self.plans[index].needs_registry()).then_some(index))
    }

    /// Every topic that these changes need and that is not known yet, so that one request creates them all.
    fn unknown_topics(&mut self, changes: Iter<'_>) -> Result<Vec<String>> {
        let mut wanted = BTreeSet::new();
        for change in changes {
            if matches!(change.op(), Op::Schema | Op::Drop) {
                wanted.insert(self.names.claim(Owner::SchemaChanges)?);
            }
            wanted.insert(match change.op() {
                Op::Ready | Op::Drop => continue,
                Op::Publish => match published(change) {
                    Ok((topic, _)) => topic.to_owned(),
                    // It is rejected when its turn comes.
                    Err(_) => continue,
                },
                _ => self.names.claim(owner(change))?,
            });
        }
        Ok(wanted.into_iter().filter(|name| !self.topics.contains_key(name)).collect())
    }
}

fn owner(change: Change<'_>) -> Owner {
    if change.op() == Op::Message { Owner::Messages } else { Owner::Table(change.table().name.clone()) }
}

/// The topic and the row of an `Op::Publish`.
fn published(change: Change<'_>) -> Result<(&str, Row<'_>)> {
    let row = change.after().filter(|row| row.cells().len() >= 3);
    let row = row.ok_or_else(|| Error::record("a record to publish needs a topic, a key and a payload"))?;
    let topic = row.cell(0).value().unwrap_or_default();
    match names::flaw(topic) {
        None => Ok((topic, row)),
        Some(flaw) => Err(Error::record(format!("the topic of a record to publish {flaw}"))
            .in_column(&row.table().columns[0].name)
            .with_remedy("correct or filter out such records in a step before this target")),
    }
}

#[cold]
fn blame(change: Change<'_>, error: Error) -> Error {
    let error = error.at(change.offset());
    if change.op() == Op::Message { error } else { error.in_table(&change.table().name) }
}

#[cold]
fn too_large(change: Change<'_>, topic: &Topic, size: usize, limit: usize) -> Error {
    let table = change.table();
    let key: Vec<_> = table.key.iter().map(|&index| table.columns[index].name.as_str()).collect();
    let key = if key.is_empty() { "without a key".into() } else { format!("keyed by {}", key.join(", ")) };
    Error::record(format!(
        "a record of {size} bytes, {key}, is over the limit of {limit} for the Kafka topic {}",
        topic.name
    ))
    .with_remedy(format!(
        "set both `message.max.bytes` in `properties` and the topic's `max.message.bytes` to at least {size}, or \
             leave the large column out"
    ))
}
