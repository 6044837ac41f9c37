//! What holds for a model across its versions.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::Result;

use crate::{Locked, Store, envelope};

const REFRESHED: &str = "refreshed";
const STATE: &str = "state";

/// By table.
type Times = BTreeMap<String, DateTime<Utc>>;

/// Whether a model is checked out, paused or deleted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct State {
    /// While it is checked out, no refresh is published.
    pub checked_out: Option<Act>,
    /// While it is paused, its schedules do not fire.
    pub paused: Option<Act>,
    /// A deleted model is not served or scheduled, and keeps its versions.
    pub deleted: Option<Act>,
}

/// Who did something, and when.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Act {
    /// The user's name.
    pub by: String,
    /// The time.
    pub at: DateTime<Utc>,
    /// Such as `rollback` or `pause`.
    pub what: String,
}

/// The login name that this process runs under.
pub fn process_user() -> String {
    ["USER", "USERNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|user| !user.is_empty()))
        .or_else(|| whoami::username().ok())
        .unwrap_or_else(|| "unknown".to_owned())
}

impl Store {
    pub fn state(&self) -> Result<State> {
        self.document(STATE)
    }

    /// When the table that has waited longest was last compared with its source, whether or not it had changed.
    pub fn refreshed_at(&self) -> Option<DateTime<Utc>> {
        self.document::<Times>(REFRESHED).ok()?.into_values().min()
    }

    /// Notes that `tables` were refreshed. Only the `watched` ones count.
    pub fn note_refreshed(&self, tables: &[String], watched: &BTreeSet<String>, time: DateTime<Utc>) -> Result<()> {
        let before: Times = self.document(REFRESHED).unwrap_or_default();
        let oldest = before.values().min().copied().unwrap_or(time);
        let of = |name: &String| if tables.contains(name) { time } else { before.get(name).copied().unwrap_or(oldest) };
        let times: Times = watched.iter().map(|name| (name.clone(), of(name))).collect();
        self.put(REFRESHED, envelope::seal(&[envelope::line(&times)?]), crate::medium::Care::None)
    }

    pub fn lock_state(&self) -> Result<Locked<'_, State>> {
        self.lock_document(STATE)
    }

    pub fn update_state<R>(&self, change: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.versions()?.last().ok_or_else(|| self.unrefreshed())?;
        self.update(STATE, change)
    }
}
