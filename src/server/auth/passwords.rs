//! Slow password hashes.
//!
//! New hashes are bcrypt at Spring Security's cost, like those already in `users`. With a second scheme, the time that
//! a refusal takes would tell old accounts from names that do not exist.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::available_parallelism;

use ring::digest::{SHA256, digest};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Denial;

const COST: u32 = 10;
/// Above these costs, one check would hold a core for longer than a request waits.
const ACCEPTED_COSTS: RangeInclusive<u32> = 4..=16;
/// bcrypt reads no further.
const MAX_BYTES: usize = 72;
const MIN_CHARACTERS: usize = 8;

/// What a password is checked against.
#[derive(Clone)]
pub(super) enum Stored {
    Bcrypt {
        hash: String,
        cost: u32,
    },
    /// The SHA-256 of a password from the settings, so that the time of a comparison says nothing about it.
    Configured(Vec<u8>),
    /// Anything else, which no password matches.
    Unusable,
}

impl Stored {
    /// Reads a bcrypt hash, with or without Spring's prefix.
    pub(super) fn hashed(text: &str) -> Self {
        let hash = text.strip_prefix("{bcrypt}").unwrap_or(text);
        match hash.parse::<bcrypt::HashParts>().map(|parts| parts.get_cost()) {
            Ok(cost) if ACCEPTED_COSTS.contains(&cost) => Self::Bcrypt { hash: hash.to_owned(), cost },
            _ => Self::Unusable,
        }
    }

    /// Reads `SPRING_SECURITY_USER_PASSWORD`, where a leading `{scheme}` says how the rest is encoded.
    pub(super) fn configured(text: &str) -> Self {
        let plain = |password: &str| Self::Configured(digest(&SHA256, password.as_bytes()).as_ref().to_vec());
        match text.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
            None | Some(("", _)) => plain(text),
            Some(("noop", password)) if !password.is_empty() => plain(password),
            Some(_) => Self::hashed(text),
        }
    }

    /// Decoys make up the work to that of one hash at [`COST`]. Each step of cost doubles the work.
    fn matches(&self, password: &str) -> bool {
        let (is_right, decoys) = match self {
            Self::Bcrypt { hash, cost } if is_hashed_whole(password) => {
                (bcrypt::verify(password, hash).unwrap_or(false), *cost..COST)
            }
            Self::Configured(expected) => (digest(&SHA256, password.as_bytes()).as_ref() == expected, COST..COST + 1),
            _ => (false, COST..COST + 1),
        };
        for cost in decoys {
            std::hint::black_box(bcrypt::bcrypt(cost, [0; 16], b"decoy"));
        }
        is_right
    }
}

/// bcrypt ends a password with NUL and repeats it, so `a` and `a\0a` would hash alike.
fn is_hashed_whole(password: &str) -> bool {
    password.len() <= MAX_BYTES && !password.contains('\0')
}

pub(super) fn check_new(password: &str) -> Result<(), Denial> {
    if is_hashed_whole(password) && password.chars().count() >= MIN_CHARACTERS {
        return Ok(());
    }
    Err(Denial::Unacceptable("A password has at least 8 characters, at most 72 bytes of UTF-8, and no NUL."))
}

/// Hashes off the async runtime, on at most half of the cores.
pub(super) struct Hasher(Arc<Semaphore>);

impl Hasher {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))))
    }

    pub(super) async fn core(&self) -> Result<Core, Denial> {
        self.0.clone().acquire_owned().await.map(Core).map_err(|_| Denial::Unavailable)
    }
}

/// The right to compute one hash.
pub(super) struct Core(OwnedSemaphorePermit);

impl Core {
    pub(super) async fn hash(self, password: String) -> Result<String, Denial> {
        self.run(move || bcrypt::hash(password, COST)).await?.map_err(|_| Denial::Unavailable)
    }

    /// Takes as long without a stored password as with one.
    pub(super) async fn verify(self, password: String, stored: Option<Stored>) -> Result<bool, Denial> {
        self.run(move || stored.unwrap_or(Stored::Unusable).matches(&password)).await
    }

    async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Denial> {
        // The thread holds the permit, because it goes on when its request is dropped.
        let done = tokio::task::spawn_blocking(move || {
            let _permit = self.0;
            work()
        });
        done.await.map_err(|_| Denial::Unavailable)
    }
}
