//! How much a client may ask for.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A message or a request's body: the longest SQL, and room for its parameters.
pub const REQUEST_BYTES_MAX: usize = 8 << 20;
/// For each port.
pub const CONNECTIONS_MAX: usize = 1000;
/// From connecting to being logged in, or to the end of a request's headers.
pub const GREETING_TIME_MAX: Duration = Duration::from_secs(20);
const TRACKED_MAX: usize = 100_000;

/// Allows `burst` events at once for each key, and then one in each `interval`.
pub struct Rate<K> {
    burst: u32,
    interval: Duration,
    /// When each key's allowance is whole again.
    rested_at: Mutex<HashMap<K, Instant>>,
}

impl<K: Hash + Eq> Rate<K> {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, rested_at: Mutex::default() }
    }

    pub fn allows(&self, key: &K) -> bool {
        self.rested_at
            .lock()
            .get(key)
            .is_none_or(|rested| rested.saturating_duration_since(Instant::now()) <= self.interval * (self.burst - 1))
    }

    pub fn spend(&self, key: K) {
        let (mut rested_at, now) = (self.rested_at.lock(), Instant::now());
        if rested_at.len() >= TRACKED_MAX {
            rested_at.retain(|_, rested| *rested > now + self.interval);
        }
        if rested_at.len() < TRACKED_MAX || rested_at.contains_key(&key) {
            let rested = rested_at.entry(key).or_insert(now);
            *rested = now.max(*rested) + self.interval;
        }
    }
}
