//! Counts and sums by group, kept up to date from the changes.

use std::borrow::Borrow;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use rust_decimal::Decimal;

use super::Key;
use super::read::{Part, Shared};
use crate::{Error, Result};

/// The rows of one group. The default stands for a group without rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Total {
    /// How many there are.
    pub count: u64,
    /// The exact sum of their amounts.
    pub sum: Decimal,
}

/// A [`Total`] for each group of a map's rows. Clones read the same totals.
#[derive(Clone)]
pub struct Totals<G> {
    pub(super) shared: Arc<Shared>,
    pub(super) part: usize,
    pub(super) group: PhantomData<fn() -> G>,
}

impl<G: Key> Totals<G> {
    /// A group's latest total. [`Snapshot::totals`](super::Snapshot::totals) gives those that go with a snapshot.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, group: &Q) -> Total
    where
        G: Borrow<Q>,
    {
        self.shared.latest.load().part::<Groups<G>>(self.part).get(group)
    }
}

/// The totals as of one snapshot.
pub struct Groups<G>(pub(super) imbl::HashMap<G, Total>);

impl<G: Key> Groups<G> {
    /// One group's total.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, group: &Q) -> Total
    where
        G: Borrow<Q>,
    {
        self.0.get(group).copied().unwrap_or_default()
    }

    /// Every group that has rows, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&G, Total)> {
        self.0.iter().map(|(group, total)| (group, *total))
    }
}

pub(super) trait Tally<V>: Send + Sync {
    /// Adds a row if `sign` is 1, and retracts it if -1.
    fn count(&mut self, value: &V, sign: i8) -> Result<()>;
    fn clear(&mut self);
    fn show(&self, parts: &mut [Part]);
}

pub(super) struct Running<G, F> {
    pub(super) part: usize,
    pub(super) measure: F,
    pub(super) groups: imbl::HashMap<G, Total>,
}

impl<V, G: Key, F: Fn(&V) -> (G, Decimal) + Send + Sync> Tally<V> for Running<G, F> {
    fn count(&mut self, value: &V, sign: i8) -> Result<()> {
        let (group, amount) = (self.measure)(value);
        let total = self.groups.remove(&group).unwrap_or_default();
        let count = total.count.checked_add_signed(sign.into()).ok_or_else(|| {
            Error::fatal("a value has changed its group since it was counted")
                .with_remedy("work out the group and the amount from the value alone")
        })?;
        if count > 0 {
            let sum = exact_sum(total.sum, amount, sign).ok_or_else(|| {
                Error::record("a total needs more than the 28 digits of a `Decimal`")
                    .with_remedy("round the amounts to fewer places")
            })?;
            self.groups.insert(group, Total { count, sum });
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.groups.clear();
    }

    fn show(&self, parts: &mut [Part]) {
        parts[self.part] = Arc::new(Groups(self.groups.clone()));
    }
}

/// `Decimal`'s own addition rounds when it runs out of digits, which no retraction could undo.
fn exact_sum(sum: Decimal, amount: Decimal, sign: i8) -> Option<Decimal> {
    let add = |sum: Decimal, amount: Decimal| {
        let scale = sum.scale().max(amount.scale());
        let digits = |number: Decimal| number.mantissa().checked_mul(10_i128.pow(scale - number.scale()));
        let digits = digits(sum)?.checked_add(digits(amount)? * i128::from(sign))?;
        Decimal::try_from_i128_with_scale(digits, scale).ok()
    };
    add(sum, amount).or_else(|| add(sum.normalize(), amount.normalize()))
}
