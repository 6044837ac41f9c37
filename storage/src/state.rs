//! What holds for a model across its versions.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::Result;

use crate::{Locked, Store, envelope};

const REFRESHED: &str = "refreshed";
const STATE: &str = "state";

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

    /// When a refresh last reached all the sources that it was to read, whether or not they had changed.
    pub fn refreshed_at(&self) -> Option<DateTime<Utc>> {
        self.document(REFRESHED).unwrap_or(None)
    }

    pub fn note_refreshed(&self, time: DateTime<Utc>) -> Result<()> {
        self.put(REFRESHED, envelope::seal(&[envelope::line(&time)?]))
    }

    pub fn lock_state(&self) -> Result<Locked<'_, State>> {
        self.lock_document(STATE)
    }

    pub fn update_state<R>(&self, change: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.versions()?.last().ok_or_else(|| self.unrefreshed())?;
        self.update(STATE, change)
    }
}
