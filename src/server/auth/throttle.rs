//! Limits on failed sign-ins, in fixed memory.
//!
//! A key is hashed to one of a fixed number of slots, under a seed that callers cannot know. Keys that share a slot
//! share its allowance, which only makes the limit stricter. A table that evicts would instead let a guesser wipe its
//! record by trying other names.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use tokio::sync::{Mutex, MutexGuard};

use super::Denial;

const SLOTS: usize = 16_384;
const QUEUES: usize = 256;

pub(super) struct Throttle {
    started: Instant,
    seed: RandomState,
    queues: Box<[Mutex<()>]>,
    by_network_and_name: Limit,
    by_network: Limit,
    by_name: Limit,
    guesses: Limit,
    sign_ups: Limit,
}

impl Throttle {
    pub(super) fn new() -> Self {
        Self {
            started: Instant::now(),
            seed: RandomState::new(),
            queues: (0..QUEUES).map(|_| Mutex::new(())).collect(),
            by_network_and_name: Limit::new(10, 6),
            by_network: Limit::new(100, 1),
            // It recovers faster than one network may fail, so one stranger cannot keep a name from other networks.
            by_name: Limit::new(100, 2),
            // Requests hold their share until they are decided, so this is above the number of connections.
            guesses: Limit::new(5000, 1),
            sign_ups: Limit::new(100, 6),
        }
    }

    /// Waits until no other password is being checked for this name.
    pub(super) async fn turn(&self, name: &str) -> MutexGuard<'_, ()> {
        self.queues[self.hash(name.to_lowercase()) % QUEUES].lock().await
    }

    /// Sets aside the allowance for one failure, or refuses to let the password be checked.
    pub(super) fn attempt(&self, network: Option<Ipv6Addr>, name: &str) -> Result<Attempt<'_>, Denial> {
        let name = name.to_lowercase();
        let mut charges =
            vec![(&self.by_network_and_name, self.hash((network, &name))), (&self.by_name, self.hash(&name))];
        // Callers of unknown address are not one network: any of them could shut out all the others.
        charges.extend(network.map(|network| (&self.by_network, self.hash(network))));
        self.charge(charges)
    }

    /// Sets aside the allowance for comparing a password with those remembered for one name and place.
    pub(super) fn guess(&self, place: &[u8]) -> Result<Attempt<'_>, Denial> {
        self.charge(vec![(&self.guesses, self.hash(place))])
    }

    /// Counts an account that a stranger asks for.
    pub(super) fn sign_up(&self, network: Option<Ipv6Addr>) -> Result<(), Denial> {
        self.charge(vec![(&self.sign_ups, self.hash(network))])?.counts = true;
        Ok(())
    }

    /// Charges every limit, or none.
    fn charge<'a>(&self, charges: Vec<(&'a Limit, usize)>) -> Result<Attempt<'a>, Denial> {
        let now = self.started.elapsed().as_secs();
        let mut attempt = Attempt { charges: Vec::new(), counts: false };
        for (limit, key) in charges {
            limit.take(key, now).map_err(|seconds| Denial::Throttled { seconds })?;
            attempt.charges.push((limit, key));
        }
        Ok(attempt)
    }

    fn hash(&self, key: impl Hash) -> usize {
        self.seed.hash_one(key) as usize
    }
}

/// Gives back what it was charged when dropped, unless it `counts`.
pub(super) struct Attempt<'a> {
    charges: Vec<(&'a Limit, usize)>,
    pub(super) counts: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        // Only its own charge: a client's success must not clear a guesser's failures.
        for (limit, key) in self.charges.iter().filter(|_| !self.counts) {
            limit.slots[key % SLOTS].fetch_sub(limit.interval, Relaxed);
        }
    }
}

/// Allows `burst` at once, and then one every `interval` seconds.
struct Limit {
    burst: u64,
    interval: u64,
    /// The second at which each slot has its whole burst again.
    slots: Box<[AtomicU64]>,
}

impl Limit {
    fn new(burst: u64, interval: u64) -> Self {
        Self { burst, interval, slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect() }
    }

    /// Fails with the seconds to wait.
    fn take(&self, key: usize, now: u64) -> Result<(), u64> {
        let latest = now + self.burst * self.interval;
        let after = |rested: u64| rested.max(now) + self.interval;
        let slot = &self.slots[key % SLOTS];
        let taken = slot.fetch_update(Relaxed, Relaxed, |rested| Some(after(rested)).filter(|&next| next <= latest));
        taken.map(drop).map_err(|rested| after(rested) - latest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_allows_its_burst_and_then_its_rate() {
        let limit = Limit::new(3, 6);
        let take = |now| limit.take(7, now);
        assert_eq!([0, 0, 0, 0, 5, 6, 6].map(take), [Ok(()), Ok(()), Ok(()), Err(6), Err(1), Ok(()), Err(6)]);
        assert_eq!([900; 4].map(take), [Ok(()), Ok(()), Ok(()), Err(6)]);
    }

    /// How many of 1000 failures are let through, on a clock that stands still.
    fn allowed(attempt: impl Fn(u16) -> (Option<u16>, String)) -> usize {
        let throttle = Throttle { started: Instant::now() + std::time::Duration::from_secs(3600), ..Throttle::new() };
        let network = |number: u16| Ipv6Addr::from_bits(number.into());
        let attempts =
            (0..1000).map(attempt).filter_map(|(from, name)| throttle.attempt(from.map(network), &name).ok());
        attempts.map(|mut attempt| attempt.counts = true).count()
    }

    #[test]
    fn guesses_are_limited_however_they_are_spread() {
        assert_eq!(allowed(|_| (Some(1), "mira".into())), 10);
        assert_eq!(allowed(|n| (None, ["mira", "MIRA"][usize::from(n % 2)].into())), 10);
        assert_eq!(allowed(|n| (Some(1), n.to_string())), 100);
        assert_eq!(allowed(|n| (Some(n), "mira".into())), 100);
        assert_eq!(allowed(|n| (None, n.to_string())), 1000);
    }

    #[test]
    fn guesses_at_a_remembered_password_run_out() {
        let throttle = Throttle { started: Instant::now() + std::time::Duration::from_secs(3600), ..Throttle::new() };
        assert!((0..6000).all(|_| throttle.guess(b"here").is_ok()));
        assert_eq!(
            (0..6000).filter_map(|_| throttle.guess(b"here").ok()).map(|mut guess| guess.counts = true).count(),
            5000
        );
    }

    #[test]
    fn successes_are_free() {
        let throttle = Throttle::new();
        assert!((0..1000).all(|_| throttle.attempt(Some(Ipv6Addr::LOCALHOST), "mira").is_ok()));
    }
}
