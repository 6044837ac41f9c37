//! Removes what no version needs.

use std::collections::BTreeSet;
use std::fs::File;

use chrono::{DateTime, TimeDelta, Utc};
use tidemill_model::Result;

use crate::manifest;
use crate::store::{DATA, DRAFTS, Summary, VERSIONS, numbered};
use crate::{Writer, envelope};

const RECENT_VERSIONS: usize = 3;
const DAILY_VERSIONS_FOR: TimeDelta = TimeDelta::days(7);

impl Writer {
    /// Keeps the last three versions, the last of each day for a week, those that a reader in any process
    /// holds, the segments of interrupted loads, and the draft unless it is `superseded`.
    pub fn clean_up(&self, now: DateTime<Utc>, superseded: bool) -> Result<()> {
        let store = &self.store;
        let versions = store.versions()?;
        let unpublished = self.unpublished(versions.last().copied().unwrap_or(0))?;
        if unpublished.is_empty() {
            self.save_unpublished(&unpublished)?;
        }
        let mut needed = Some(manifest::files_of(&unpublished.interrupted));
        let mut days = BTreeSet::new();
        let shelves =
            [(VERSIONS, versions, RECENT_VERSIONS), (DRAFTS, store.numbers(DRAFTS)?, usize::from(!superseded))];
        let manifests = shelves.into_iter().flat_map(|(folder, numbers, recent)| {
            numbers.into_iter().rev().enumerate().map(move |(age, number)| (folder, number, age < recent))
        });
        for (folder, number, is_recent) in manifests {
            let key = numbered(folder, number);
            let summary = store.get(&key)?.and_then(|bytes| envelope::open::<Summary>(&bytes, 0, &key).ok());
            let is_daily = summary.as_ref().filter(|_| folder == VERSIONS).is_some_and(|summary| {
                now - summary.created_at < DAILY_VERSIONS_FOR && days.insert(summary.created_at.date_naive())
            });
            if !is_recent && !is_daily {
                let manifest = File::open(store.folder().join(&key)).map_err(store.failed(&key))?;
                if manifest.try_lock().is_ok() {
                    store.delete(&key)?;
                    continue;
                }
            }
            // While a kept manifest cannot be read, any file may be one of its own.
            needed = needed.zip(summary).map(|(mut needed, summary)| {
                needed.extend(summary.files);
                needed
            });
        }
        for name in store.list(VERSIONS)?.iter().filter(|name| name.starts_with("staged")) {
            store.delete(&format!("{VERSIONS}/{name}"))?;
        }
        let Some(needed) = needed else { return Ok(()) };
        let mut unused = store.list(DATA)?.into_iter().filter(|name| name.contains(".seg") && !needed.contains(name));
        unused.try_for_each(|name| store.delete(&format!("{DATA}/{name}")))
    }
}
