//! A part of the queries' memory that one user's queries share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};

/// The most bytes, and those that are in use.
#[derive(Debug, Clone)]
pub struct Allowance {
    pub bytes_max: usize,
    pub used: Arc<AtomicUsize>,
}

#[derive(Debug)]
pub(crate) struct Limited {
    pub allowance: Allowance,
    pub pool: Arc<dyn MemoryPool>,
}

impl std::fmt::Display for Limited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for Limited {
    fn name(&self) -> &str {
        "a user's memory"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.pool.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.pool.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.allowance.used.fetch_add(bytes, Relaxed);
        self.pool.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.allowance.used.fetch_sub(bytes, Relaxed);
        self.pool.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let Allowance { bytes_max, used } = &self.allowance;
        let grown = if used.fetch_add(bytes, Relaxed).saturating_add(bytes) > *bytes_max {
            resources_err!("your queries together may use {} MB", bytes_max >> 20)
        } else {
            self.pool.try_grow(reservation, bytes)
        };
        grown.inspect_err(|_| _ = used.fetch_sub(bytes, Relaxed))
    }

    fn reserved(&self) -> usize {
        self.allowance.used.load(Relaxed)
    }
}
