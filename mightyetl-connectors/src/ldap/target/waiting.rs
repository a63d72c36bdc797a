//! Changes that the directory is not ready for, such as a child whose parent is missing.
//!
//! Each heads a queue of the later changes that must not overtake it. Other changes go on, as what it waits for is
//! likely to be among them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use mightyetl_core::{Error, Op};
use tokio::time::Instant;

use super::task::{Key, Task, Try};

pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The tasks that can be sent, by number.
pub(super) type Ready = BTreeMap<u64, Task>;

/// What a change waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lack {
    Parent,
    /// The entry that it modifies or renames.
    Entry,
    /// The deletes of the children of the entry that it deletes.
    Deletes,
}

impl Lack {
    pub(super) fn error(self, after: Try) -> Error {
        let (cause, remedy) = match self {
            Self::Parent => ("the entry's parent is not in the directory", "add the parent, or correct the `dn`"),
            Self::Entry => ("the entry to modify is not in the directory", "add the entry, or correct the `dn`"),
            Self::Deletes => ("the entry to delete has children", "delete or move them"),
        };
        match after {
            Try::Overflow => Error::record(format!("{cause}, and `waiting_bytes` leaves it no room to wait"))
                .with_remedy("put parents before their children, or raise `waiting_bytes`"),
            _ => Error::record(cause).with_remedy(remedy),
        }
    }
}

#[derive(Default)]
pub(super) struct Waiting {
    /// By the key of their first task.
    queues: HashMap<Key, Queue>,
    /// The keys of the queues, by the number of their first task.
    order: BTreeMap<u64, Key>,
    /// By the entry that they wait for.
    groups: HashMap<Key, Group>,
    /// The number and the queue of each waiting rename, by both of its names.
    renames: HashMap<Key, Vec<(u64, Key)>>,
    /// The queues that a delete heads.
    deletes: HashSet<Key>,
}

struct Queue {
    lack: Lack,
    awaits: Key,
    tasks: Vec<Task>,
}

/// Queues that wait for the same entry, so that one can try for all.
struct Group {
    queues: BTreeMap<u64, Key>,
    next_try: Instant,
}

impl Waiting {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.queues.values().map(|queue| queue.tasks.len()).sum()
    }

    /// Starts a queue with a task that the server has turned down.
    pub(super) fn hold(&mut self, mut task: Task, lack: Lack) {
        let (now, key) = (Instant::now(), task.key());
        if self.queues.contains_key(&key) {
            return self.join(key, task);
        }
        let awaits = match lack {
            Lack::Parent => task.path.parent(),
            Lack::Entry | Lack::Deletes => task.former.as_ref().unwrap_or(&task.path).key(),
        };
        let next_try = now + pause(*task.waits_since.get_or_insert(now));
        let group = self.groups.entry(awaits).or_insert(Group { queues: BTreeMap::new(), next_try });
        group.queues.insert(task.number, key);
        self.order.insert(task.number, key);
        self.deletes.extend((lack == Lack::Deletes).then_some(key));
        self.queues.insert(key, Queue { lack, awaits, tasks: Vec::new() });
        self.join(key, task);
    }

    /// Takes the waiting changes that this one makes pointless: any of an entry that it deletes, and those that wait
    /// for an entry that it adds to be there, or to be gone.
    pub(super) fn supersede(&mut self, task: &mut Task) -> Vec<Task> {
        let key = task.key();
        let Some(queue) = self.queues.get(&key) else { return Vec::new() };
        let is_moot = task.op == Op::Delete || task.adds() && queue.lack != Lack::Parent;
        if !is_moot || queue.tasks.iter().any(|held| held.former.is_some() || held.number > task.number) {
            return Vec::new();
        }
        task.replaces = queue.lack == Lack::Deletes;
        self.take(key)
    }

    /// The queue that a task must not overtake.
    pub(super) fn ahead_of(&self, task: &Task) -> Option<Key> {
        if self.is_empty() {
            return None;
        }
        let own = task.paths().map(|path| path.key()).find(|key| self.queues.contains_key(key));
        let renames = task.paths().flat_map(|path| path.keys()).filter_map(|key| self.renames.get(key));
        let rename = || renames.flatten().find(|(number, _)| *number < task.number).map(|&(_, queue)| queue);
        // Moved away, an entry would seem to have been deleted.
        let delete = || {
            let from = task.former.as_ref()?.key();
            let is_moved = |held: &Task| held.number < task.number && held.path.keys().contains(&from);
            self.deletes.iter().copied().find(|key| is_moved(&self.queues[key].tasks[0]))
        };
        own.or_else(rename).or_else(delete)
    }

    pub(super) fn join(&mut self, queue: Key, task: Task) {
        for path in task.paths().filter(|_| task.former.is_some()) {
            self.renames.entry(path.key()).or_default().push((task.number, queue));
        }
        self.queues.get_mut(&queue).expect("the queue was just found").tasks.push(task);
    }

    /// Lets go of those that wait for an entry which is now there.
    pub(super) fn wake(&mut self, entry: Key, ready: &mut Ready) {
        let keys: Vec<_> = self.groups.get(&entry).into_iter().flat_map(|it| it.queues.values().copied()).collect();
        keys.into_iter().for_each(|key| self.release(key, Try::Patient, ready));
    }

    /// Lets the oldest queues try again.
    pub(super) fn release_oldest(&mut self, count: usize, next: Try, ready: &mut Ready) {
        let keys: Vec<_> = self.order.values().take(count).copied().collect();
        keys.into_iter().for_each(|key| self.release(key, next, ready));
    }

    /// Has one of each group try again when its pause is over, since another writer may have added what it lacks.
    /// Those that have waited long enough all try for the last time.
    pub(super) fn poll(&mut self, is_overdue: impl Fn(&Task) -> bool, ready: &mut Ready) {
        let (now, mut tries) = (Instant::now(), Vec::new());
        for group in self.groups.values_mut().filter(|group| group.next_try <= now) {
            let mut heads = group.queues.values().map(|key| (*key, &self.queues[key].tasks[0])).peekable();
            let &(key, first) = heads.peek().expect("no group is empty");
            group.next_try = now + pause(first.waits_since.unwrap_or(now));
            match is_overdue(first) {
                true => tries.extend(heads.take_while(|(_, head)| is_overdue(head)).map(|(key, _)| (key, Try::Last))),
                false => tries.push((key, Try::Patient)),
            }
        }
        tries.into_iter().for_each(|(key, next)| self.release(key, next, ready));
    }

    fn release(&mut self, key: Key, next: Try, ready: &mut Ready) {
        let mut tasks = self.take(key);
        tasks[0].next = next;
        ready.extend(tasks.into_iter().map(|task| (task.number, task)));
    }

    fn take(&mut self, key: Key) -> Vec<Task> {
        let Queue { awaits, tasks, .. } = self.queues.remove(&key).expect("keys come from the queues");
        let group = self.groups.get_mut(&awaits).expect("each queue is in a group");
        group.queues.remove(&tasks[0].number);
        if group.queues.is_empty() {
            self.groups.remove(&awaits);
        }
        self.order.remove(&tasks[0].number);
        self.deletes.remove(&key);
        for path in tasks.iter().filter(|task| task.former.is_some()).flat_map(Task::paths) {
            let Some(renames) = self.renames.get_mut(&path.key()) else { continue };
            renames.retain(|(_, queue)| *queue != key);
            if renames.is_empty() {
                self.renames.remove(&path.key());
            }
        }
        tasks
    }
}

fn pause(since: Instant) -> Duration {
    (since.elapsed() / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}
