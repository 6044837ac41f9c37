//! The loaded models and the running jobs, within one budget of bytes.
//!
//! Invariants: a model that is leased is never unloaded. Where a node does both kinds of work, its jobs together
//! and any one model are each charged at most half of the budget, so neither can shut the other out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill_model::{Error, ErrorKind, Result};
use tidemill_storage::usage::{Usage, UsageLog};
use tokio::sync::Notify;

use super::Mode;
use super::directory::Entry;
use crate::{Model, Store};

/// A loaded model's sessions and plans.
const MODEL_OVERHEAD_BYTES: u64 = 1 << 20;
const WAIT_MAX: Duration = Duration::from_secs(60);

struct Loaded {
    model: Model,
    bytes: u64,
    leases: usize,
    last_use: u64,
}

#[derive(Default)]
struct Held {
    models: HashMap<String, Loaded>,
    job_bytes: u64,
    /// What the job at the head of the queue waits for, which loads leave free.
    wanted_bytes: u64,
    uses: u64,
}

impl Held {
    fn bytes(&self) -> u64 {
        self.job_bytes + self.models.values().map(|loaded| loaded.bytes).sum::<u64>()
    }
}

pub(super) struct Cache {
    store: Store,
    usage: Arc<UsageLog>,
    budget: u64,
    /// The most that one model, or all jobs, are charged.
    share: u64,
    held: Mutex<Held>,
    freed: Notify,
    /// Loads that must wait do so in turn, or small models would keep a large one out.
    turn: tokio::sync::Mutex<()>,
}

/// Keeps a model loaded.
pub(super) struct Lease {
    pub model: Model,
    cache: Arc<Cache>,
}

/// A job's part of the budget.
pub(super) struct Room {
    bytes: u64,
    cache: Arc<Cache>,
}

impl Cache {
    pub fn new(store: &Store, budget: u64, mode: Mode, usage: &Arc<UsageLog>) -> Arc<Self> {
        let (share, (held, freed, turn)) = (if mode == Mode::Both { budget / 2 } else { budget }, Default::default());
        Arc::new(Self { store: store.clone(), usage: Arc::clone(usage), budget, share, held, freed, turn })
    }

    fn record(&self, event: &str, model: &str, bytes: u64) {
        let (model, event) = (model.to_owned(), event.to_owned());
        self.usage.append(&Usage {
            at: (self.store.clock)(),
            model,
            event,
            bytes: Some(bytes),
            succeeded: true,
            ..Usage::default()
        });
    }

    /// Unloads the longest-idle models until `more` bytes fit, unless unloading all idle ones would not do.
    /// The caller drops them once it has let go of the lock.
    fn make_room(&self, held: &mut Held, more: u64) -> Option<Vec<Loaded>> {
        let mut excess = (held.bytes() + more).saturating_sub(self.budget);
        let mut idle: Vec<(u64, u64, &String)> = held
            .models
            .iter()
            .filter(|(_, loaded)| excess > 0 && loaded.leases == 0)
            .map(|(name, loaded)| (loaded.last_use, loaded.bytes, name))
            .collect();
        if idle.iter().map(|(_, bytes, _)| bytes).sum::<u64>() < excess {
            return None;
        }
        idle.sort_unstable();
        let needed = idle.into_iter().take_while(|(_, bytes, _)| {
            let is_needed = excess > 0;
            excess = excess.saturating_sub(*bytes);
            is_needed
        });
        let names: Vec<String> = needed.map(|(.., name)| name.clone()).collect();
        Some(
            names
                .iter()
                .filter_map(|name| held.models.remove(name).inspect(|gone| self.record("unload", name, gone.bytes)))
                .collect(),
        )
    }

    fn try_lease(self: &Arc<Self>, name: &str, bytes: u64, may_load: bool) -> Result<Option<Lease>> {
        let _unloaded;
        let mut held = self.held.lock();
        let charged = held.models.get_mut(name).map(|loaded| {
            loaded.leases += 1;
            loaded.bytes
        });
        let more = charged.map_or(bytes + held.wanted_bytes, |charged| bytes.saturating_sub(charged));
        _unloaded = (more > 0 && (may_load || charged.is_some())).then(|| self.make_room(&mut held, more)).flatten();
        if charged.is_none() {
            if _unloaded.is_none() {
                return Ok(None);
            }
            held.models
                .insert(name.to_owned(), Loaded { model: self.store.published(name)?, bytes, leases: 1, last_use: 0 });
            self.record("load", name, bytes);
        }
        // A model that has grown is charged for it even if there is no room; the next load then waits longer.
        Ok(held.models.get_mut(name).map(|loaded| {
            loaded.bytes = bytes;
            Lease { model: loaded.model.clone(), cache: Arc::clone(self) }
        }))
    }

    pub async fn lease(self: &Arc<Self>, entry: &Entry) -> Result<Lease> {
        let (name, bytes) = (&entry.model.name, (entry.bytes + MODEL_OVERHEAD_BYTES).min(self.share));
        if let Some(lease) = self.try_lease(name, bytes, false)? {
            return Ok(lease);
        }
        let waited = tokio::time::timeout(WAIT_MAX, async {
            let _turn = self.turn.lock().await;
            loop {
                let freed = self.freed.notified();
                match self.try_lease(name, bytes, true)? {
                    Some(lease) => return Ok(lease),
                    None => freed.await,
                }
            }
        });
        let full = || {
            Error::new(
                ErrorKind::Busy,
                format!("for a minute the models in use have left no room to load `{name}`; raise --memory"),
            )
        };
        waited.await.unwrap_or_else(|_| Err(full()))
    }

    /// Room for a job, if it can be made now. If only models in use are in the way, loads leave the room to it.
    pub fn try_reserve(self: &Arc<Self>, wanted: u64) -> Option<Room> {
        let (bytes, _unloaded);
        let mut held = self.held.lock();
        bytes = wanted.min(self.share);
        if held.job_bytes + bytes > self.share {
            return None;
        }
        held.wanted_bytes = bytes;
        _unloaded = self.make_room(&mut held, bytes)?;
        (held.job_bytes, held.wanted_bytes) = (held.job_bytes + bytes, 0);
        Some(Room { bytes, cache: Arc::clone(self) })
    }

    /// No job waits for room any more.
    pub fn want_nothing(&self) {
        self.held.lock().wanted_bytes = 0;
        self.freed.notify_waiters();
    }

    /// Unloads the idle models that fail `is_wanted`.
    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        let gone: Vec<_> =
            self.held.lock().models.extract_if(|name, loaded| loaded.leases == 0 && !is_wanted(name)).collect();
        gone.iter().for_each(|(name, loaded)| self.record("unload", name, loaded.bytes));
    }

    pub fn is_loaded(&self, name: &str) -> bool {
        self.held.lock().models.contains_key(name)
    }

    /// What neither jobs nor models in use take.
    pub fn free_bytes(&self) -> u64 {
        let held = self.held.lock();
        let in_use: u64 = held.models.values().filter(|loaded| loaded.leases > 0).map(|loaded| loaded.bytes).sum();
        self.budget.saturating_sub(held.job_bytes + in_use)
    }

    /// The loaded models, and the bytes that they and the jobs are charged.
    pub fn used(&self) -> (usize, u64) {
        let held = self.held.lock();
        (held.models.len(), held.bytes())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let held = &mut *self.cache.held.lock();
        held.uses += 1;
        if let Some(loaded) = held.models.get_mut(self.model.name()) {
            (loaded.leases, loaded.last_use) = (loaded.leases - 1, held.uses);
        }
        self.cache.freed.notify_waiters();
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.cache.held.lock().job_bytes -= self.bytes;
        self.cache.freed.notify_waiters();
    }
}
