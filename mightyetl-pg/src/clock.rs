//! Time, in microseconds.

use std::time::SystemTime;

/// Microseconds from 1970 to 2000, where the protocol's clock starts.
pub(crate) const POSTGRES_EPOCH_US: i64 = 946_684_800_000_000;

/// Microseconds since 1970.
pub(crate) fn now_us() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}
