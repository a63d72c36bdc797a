//! The letters of an open pipeline: what is in the store, and what has to be saved before the next commit.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use super::letter::Fate;
use super::order::Watch;
use super::share::Share;
use super::{DeadLetters, Letter, LetterStore, Order, State, Trace};
use crate::{Catalog, Change, Context, Error, Result};

const MOST_BYTES: usize = 512 << 20;

pub(crate) struct Ledger {
    store: tokio::sync::Mutex<Box<dyn LetterStore>>,
    max_share: Option<f64>,
    book: Mutex<Book>,
}

pub(super) struct Book {
    pub(super) catalog: Arc<Catalog>,
    pub(super) letters: HashMap<String, Letter>,
    /// By target.
    pub(super) watches: HashMap<String, Watch>,
    /// The ids of the letters that differ from the store's, by when they changed.
    unsaved: BTreeMap<u64, String>,
    changes: u64,
    waiting: u64,
    bytes: usize,
    max_letters: usize,
    share: Share,
}

/// A target's or a step's verdict on a record.
pub(super) struct Verdict<'a> {
    pub(super) by: &'a str,
    pub(super) error: &'a Error,
    /// The one change that the target lacks. `None` if it lacks all that the steps make of the record.
    pub(super) part: Option<Change<'a>>,
    pub(super) upsert: bool,
}

impl Ledger {
    pub(crate) fn new(DeadLetters { store, max_share, max_letters }: DeadLetters) -> Self {
        Self { store: store.into(), max_share, book: Book::new(Arc::default(), max_share, max_letters).into() }
    }

    pub(super) fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().expect("nothing panics under this lock")
    }

    pub(crate) async fn open(&self, context: &Context) -> Result<()> {
        self.store.lock().await.open(context).await
    }

    pub(crate) async fn close(&self) {
        self.store.lock().await.close().await;
    }

    pub(crate) async fn place(&self, context: &Context) -> String {
        self.store.lock().await.place(context)
    }

    /// Reads the store as it is, with what no target has committed.
    pub(crate) async fn read(&self, context: &Context) -> Result<()> {
        let mut store = self.store.lock().await;
        let stored = store.read().await?;
        let mut book = self.book();
        *book = Book::new(context.catalog.clone(), self.max_share, book.max_letters);
        for (index, line) in stored.iter().enumerate() {
            let unreadable = |error: Error| error.context(format!("letter {} in {}", index + 1, store.place(context)));
            let letter = Letter::decode(line).map_err(unreadable)?;
            book.letters.insert(letter.id.clone(), letter);
        }
        book.bytes = book.letters.values().map(Letter::size).sum();
        book.waiting = book.letters.values().filter(|letter| letter.is_waiting()).count() as u64;
        Ok(())
    }

    /// The highest number of a batch that any letter bears.
    pub(crate) fn last_batch(&self) -> u64 {
        self.book()
            .letters
            .values()
            .flat_map(|letter| letter.targets.values())
            .map(|fate| fate.batch)
            .max()
            .unwrap_or(0)
    }

    /// Undoes for a target what came after the batch that it has committed, and starts to watch what is left.
    pub(crate) fn recover(&self, target: &str, committed: u64) {
        let mut book = self.book();
        let mut watch = Watch::default();
        for id in book.ids_for(target) {
            let stored = book.letters[&id].targets[target].clone();
            let (batch, had_past) = (stored.batch, stored.was.is_some());
            let mut fate = Some(stored);
            while let Some(undone) = fate.take_if(|fate| fate.batch > committed) {
                fate = undone.was.map(|was| *was);
            }
            let fate = fate.filter(|fate| fate.state != State::Delivered).map(|fate| Fate { was: None, ..fate });
            if let Some(fate) = fate.as_ref().filter(|fate| fate.state == State::Waiting) {
                watch.open(&book.letters[&id], fate.order);
            }
            if had_past || batch > committed || fate.is_none() {
                book.set(&id, target, fate);
            }
        }
        book.watches.insert(target.into(), watch);
    }

    /// Makes every change so far durable. Called before anything stores a checkpoint.
    pub(crate) async fn save(&self, context: &Context) -> Result<()> {
        // Also waits for a save under way, which may carry this caller's letters.
        let mut store = self.store.lock().await;
        let (changes, upto) = {
            let book = self.book();
            let mut seen = std::collections::HashSet::new();
            let ids = book.unsaved.values().filter(|id| seen.insert(*id));
            let changes: Vec<_> = ids.map(|id| (id.clone(), book.letters.get(id).map(Letter::encode))).collect();
            (changes, book.changes)
        };
        if !changes.is_empty() {
            store.save(changes).await?;
        }
        let mut book = self.book();
        book.unsaved.retain(|&change, _| change > upto);
        context
            .status
            .send_if_modified(|status| std::mem::replace(&mut status.dead_letters, book.waiting) != book.waiting);
        Ok(())
    }

    /// Fails if a finite run of this many records has rejected more than its stated share.
    pub(crate) fn finish(&self, read: u64) -> Result<()> {
        self.book().share.finish(read)
    }

    /// Shows each letter to `look`, in no order.
    pub(crate) fn each(&self, look: impl FnMut(&Letter)) {
        self.book().letters.values().for_each(look);
    }

    /// Removes the superseded letters of a target, and returns its waiting ones in the order that it was given them.
    pub(crate) fn take_up(&self, target: &str) -> Vec<Letter> {
        let (mut book, mut waiting) = (self.book(), Vec::new());
        for id in book.ids_for(target) {
            match book.letters[&id].targets[target].state {
                State::Waiting => waiting.push(book.letters[&id].clone()),
                _ => book.set(&id, target, None),
            }
        }
        waiting.sort_by(|a, b| (a.targets[target].order, &a.id).cmp(&(b.targets[target].order, &b.id)));
        waiting
    }

    /// Removes a letter for every target.
    pub(crate) fn forget(&self, id: &str) {
        let book = &mut *self.book();
        let Some(letter) = book.letters.get(id).cloned() else { return };
        for (target, fate) in &letter.targets {
            book.watches.entry(target.clone()).or_default().close(&letter, fate.order);
            book.set(id, target, None);
        }
    }

    /// Notes that a retry gives a target this letter in a batch. It is waiting again if anyone then rejects it.
    pub(crate) fn deliver(&self, id: &str, target: &str, batch: u64) {
        self.book().settle(id, target, State::Delivered, batch);
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ledger")
    }
}

impl Book {
    fn new(catalog: Arc<Catalog>, max_share: Option<f64>, max_letters: usize) -> Self {
        let (letters, watches, unsaved) = Default::default();
        let share = Share::new(max_share);
        Self { catalog, letters, watches, unsaved, changes: 0, waiting: 0, bytes: 0, max_letters, share }
    }

    pub(super) fn watch(&mut self, target: &str) -> &mut Watch {
        self.watches.get_mut(target).expect("every target is recovered when it opens")
    }

    pub(super) fn ids_for(&self, target: &str) -> Vec<String> {
        let letters = self.letters.values().filter(|letter| letter.targets.contains_key(target));
        letters.map(|letter| letter.id.clone()).collect()
    }

    /// Sets or removes a letter's fate for one target. A letter that no target lacks goes.
    fn set(&mut self, id: &str, target: &str, fate: Option<Fate>) {
        let letter = self.letters.get_mut(id).expect("ids come from the letters");
        self.waiting -= u64::from(letter.is_waiting());
        match fate {
            Some(fate) => letter.targets.insert(target.into(), fate),
            None => letter.targets.remove(target),
        };
        self.waiting += u64::from(letter.is_waiting());
        if letter.targets.is_empty() {
            self.bytes -= letter.size();
            self.letters.remove(id);
        }
        self.changes += 1;
        self.unsaved.insert(self.changes, id.into());
    }

    /// Ends a letter's wait for one target, once that has committed `batch`.
    pub(super) fn settle(&mut self, id: &str, target: &str, state: State, batch: u64) {
        let letter = &self.letters[id];
        let was = letter.targets[target].clone();
        self.watches.entry(target.into()).or_default().close(letter, was.order);
        self.set(id, target, Some(Fate { state, batch, was: Some(was.clone().into()), ..was }));
    }

    /// Notes that a target lacks a record of a batch.
    pub(super) fn reject(&mut self, target: &str, trace: &Trace, origin: u32, verdict: Verdict<'_>) -> Result<()> {
        let letter = trace.letter(origin, &self.catalog);
        self.add(target, trace, letter, trace.order(origin), verdict)
    }

    pub(super) fn add(
        &mut self,
        target: &str,
        trace: &Trace,
        letter: Letter,
        order: Order,
        Verdict { by, error, part, upsert }: Verdict<'_>,
    ) -> Result<()> {
        let id = letter.id.clone();
        if trace.retried.is_empty() {
            // A step may mask the key, which the letter itself has in any case.
            let at = if letter.at.starts_with("key ") { &id } else { &letter.at };
            let reason = || format!("{by} at {at}: {}", error.cause());
            self.share.count(trace.read_before + order.1 / 2 + 1, u64::from(crc32fast::hash(id.as_bytes())), reason)?;
        }
        if !self.letters.contains_key(&id) {
            self.make_room(&letter)?;
            self.letters.insert(id.clone(), letter);
        }
        let earlier = self.letters[&id].targets.get(target).cloned();
        if earlier.as_ref().is_some_and(|earlier| earlier.batch >= trace.number && earlier.state == State::Superseded) {
            return Ok(());
        }
        let (same_batch, was) = match earlier {
            Some(mut earlier) if earlier.batch == trace.number => {
                let was = earlier.was.take();
                (Some(earlier), was)
            }
            earlier => (None, earlier.map(Box::new)),
        };
        if let Some(was) = &was {
            self.watches.entry(target.into()).or_default().close(&self.letters[&id], was.order);
        }
        let parts = match part {
            Some(part) => {
                Some(trace.outputs[part.entry.origin as usize]).filter(|&outputs| outputs > 1).map(|outputs| {
                    let lacking = same_batch.filter(|fate| fate.state == State::Waiting).and_then(|fate| fate.parts);
                    let mut lacking = lacking.unwrap_or_default().0;
                    lacking.extend((!lacking.contains(&part.entry.part)).then_some(part.entry.part));
                    (lacking, outputs)
                })
            }
            None => was.as_ref().and_then(|was| was.parts.clone()),
        };
        let (by, reason, column) = (by.to_owned(), error.cause().to_owned(), error.column().map(str::to_owned));
        let fate = Fate { state: State::Waiting, by, reason, column, parts, upsert, order, batch: trace.number, was };
        self.set(&id, target, Some(fate));
        let (letter, watch) = (&self.letters[&id], self.watches.entry(target.into()).or_default());
        match watch.emptied_after(letter, order) {
            Some(batch) => self.settle(&id, target, State::Superseded, batch),
            None => watch.open(letter, order),
        }
        Ok(())
    }

    fn make_room(&mut self, letter: &Letter) -> Result<()> {
        let limit = match self.letters.len() >= self.max_letters {
            true => format!("the `max_letters` of {}", self.max_letters),
            false if self.bytes + letter.size() > MOST_BYTES => format!("{} MiB", MOST_BYTES >> 20),
            false => {
                self.bytes += letter.size();
                return Ok(());
            }
        };
        Err(Error::fatal(format!("the dead letters have reached {limit}"))
            .with_remedy("clear them with `mightyetl retry FILE`, or remove those that you give up on, and run again"))
    }
}
