//! Live maps of tables, in memory and as your own types.
//!
//! A [`Replica`] is a target that applies each change exactly once. Its [`Map`]s and [`Totals`] all show one moment
//! between source transactions, and move on together. While any of its tables is being copied again they all stay as
//! they were.
//!
//! ```no_run
//! # use mightyetl_core::{Pipeline, Replica, Result, Source};
//! # async fn example(source: impl Source) -> Result<()> {
//! #[derive(serde::Deserialize)]
//! struct User {
//!     email: String,
//!     name: String,
//! }
//!
//! let mut replica = Replica::new();
//! let users = replica.map("public.users", |user: &User| user.email.clone());
//! Pipeline::new("users", source).to(replica).spawn();
//!
//! users.ready().await?;
//! let name = users.get("ada@example.com").map(|user| user.name.clone());
//! # Ok(()) }
//! ```

mod file;
mod mirror;
mod read;
mod shape;
mod stored;
mod subscribe;
mod target;
mod totals;
mod view;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

use rust_decimal::Decimal;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use self::mirror::{Mirror, Trail};
pub use self::read::{Map, Snapshot};
use self::read::{Moment, Part, Shared};
pub use self::subscribe::{Event, Subscription};
use self::target::Saver;
use self::totals::Running;
pub use self::totals::{Groups, Total, Totals};
use self::view::{AnyView, Entries, View};
use crate::Checkpoint;

const START_OVER: &str = "start over with `Pipeline::again`";

/// What the key of a map or of a group must be. Every type that qualifies has it.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<T: Hash + Eq + Clone + Send + Sync + 'static> Key for T {}

/// The source's rows, and how far they reach. It is what is saved.
#[derive(Clone, Default)]
struct State {
    position: Arc<Checkpoint>,
    tables: BTreeMap<String, Mirror>,
    /// Tables whose changes went by without a map, so that one added later would lack them.
    skipped: Arc<BTreeSet<String>>,
}

/// A target that keeps tables in memory. Add its maps, and then give it to [`Pipeline::to`](crate::Pipeline::to).
pub struct Replica {
    /// With every change so far.
    working: State,
    /// As of the end of the last whole transaction. Readers may have seen it, so nothing goes back before it.
    whole: State,
    trails: BTreeMap<String, Trail>,
    /// Each with its table.
    views: Vec<(String, Box<dyn AnyView>)>,
    saver: Option<Saver>,
    shared: Arc<Shared>,
    swapped: watch::Sender<()>,
}

impl Replica {
    /// A replica that ends with the process. Each run copies the tables, and leaves no slot behind.
    ///
    /// It cannot share a pipeline with a target that keeps its position.
    pub fn new() -> Self {
        let swapped = watch::Sender::new(());
        let shared = Shared { latest: Default::default(), swapped: swapped.subscribe(), pipeline: Default::default() };
        Self {
            working: State::default(),
            whole: State::default(),
            trails: BTreeMap::new(),
            views: Vec::new(),
            saver: None,
            shared: Arc::new(shared),
            swapped,
        }
    }

    /// A replica that is kept in a file together with its checkpoint, so that the next run resumes.
    ///
    /// The file has the source's rows, so types, keys and totals may differ from run to run.
    pub fn saved(file: impl Into<PathBuf>) -> Self {
        let mut replica = Self::new();
        replica.saver = Some(Saver::new(file.into()));
        replica
    }

    /// Adds a map of a table, named as in `public.orders`. Rows are read as by
    /// [`Row::deserialize`](crate::Row::deserialize), and are always whole. The key need not be the source's.
    pub fn map<K: Key, V: DeserializeOwned + Send + Sync + 'static>(
        &mut self,
        table: &str,
        key: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> Map<K, V> {
        self.map_with(table, move |row: V| Some((key(&row), row)))
    }

    /// Adds a map of whatever key and value `mapping` makes of each row. `None` leaves a row out.
    pub fn map_with<T: DeserializeOwned, K: Key, V: Send + Sync + 'static>(
        &mut self,
        table: &str,
        mapping: impl Fn(T) -> Option<(K, V)> + Send + Sync + 'static,
    ) -> Map<K, V> {
        let part = self.add_part(Arc::new(Entries::<K, V>::new()));
        let view = View::new(part, Box::new(move |row| row.deserialize().map(&mapping)));
        let subscribers = Arc::downgrade(&view.subscribers);
        self.views.push((table.into(), Box::new(view)));
        self.trails.entry(table.into()).or_default();
        Map { shared: self.shared.clone(), part, view: self.views.len() - 1, subscribers }
    }

    /// Adds a count and a sum for each group of a map's rows. `measure` gives a value's group and amount, and must
    /// give the same again when the value is retracted. Rows that share a key in the map each count.
    ///
    /// # Panics
    /// If the map belongs to another replica.
    pub fn totals<K: Key, V: Send + Sync + 'static, G: Key, A: Into<Decimal>>(
        &mut self,
        map: &Map<K, V>,
        measure: impl Fn(&V) -> (G, A) + Send + Sync + 'static,
    ) -> Totals<G> {
        assert!(Arc::ptr_eq(&self.shared, &map.shared), "the map belongs to another replica");
        let part = self.add_part(Arc::new(Groups::<G>(imbl::HashMap::new())));
        let measure = move |value: &V| {
            let (group, amount) = measure(value);
            (group, amount.into())
        };
        let view: &mut dyn Any = self.views[map.view].1.as_mut();
        let view: &mut View<K, V> = view.downcast_mut().expect("a map has its view's types");
        view.tallies.push(Box::new(Running { part, measure, groups: imbl::HashMap::<G, Total>::new() }));
        Totals { shared: self.shared.clone(), part, group: PhantomData }
    }

    fn add_part(&mut self, empty: Part) -> usize {
        let mut moment = Moment::clone(&self.shared.latest.load());
        moment.parts.push(empty);
        self.shared.latest.swap(Arc::new(moment)).parts.len()
    }
}

impl Default for Replica {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        // A pipeline's handles learn of its end when the last context goes.
        self.shared.pipeline.store(None);
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("tables", &self.trails.keys()).finish_non_exhaustive()
    }
}
