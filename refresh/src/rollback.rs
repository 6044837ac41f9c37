use tidemill_model::{Error, Result};
use tidemill_storage::manifest::Manifest;

use crate::{RefreshOptions, Refresher};

impl Refresher {
    /// Publishes a copy of version `to`, or of the one before the published one; rolling back again goes further
    /// back. Returns the numbers of the version that was copied and of the copy.
    pub fn rollback(&self, to: Option<u64>, options: &RefreshOptions) -> Result<(u64, u64)> {
        self.store.versions()?.last().ok_or_else(|| self.store.unrefreshed())?;
        let mut numbers = (0, 0);
        self.recorded("rollback", options, |writer, report| {
            let kept = self.store.versions()?;
            let latest = kept.last().copied().unwrap_or(0);
            // The latest version may be damaged, which is a reason to roll back.
            let current = self
                .store
                .version(latest)
                .ok()
                .flatten()
                .and_then(|version| version.manifest.restores)
                .unwrap_or(latest);
            let wanted = to.or_else(|| kept.iter().copied().rfind(|number| *number < current));
            let Some(version) = wanted.map(|number| self.store.version(number)).transpose()?.flatten() else {
                let missing =
                    to.map_or_else(|| format!("no version before {current}"), |number| format!("no version {number}"));
                let kept: Vec<String> = kept.iter().map(u64::to_string).collect();
                return Err(Error::model(format!(
                    "there is {missing} to roll back to; the store keeps {}",
                    kept.join(", ")
                )));
            };
            let old = version.manifest.clone();
            numbers = (old.number, latest + 1);
            writer.commit(&Manifest {
                number: latest + 1,
                created_at: (self.clock)(),
                restores: old.restores.or(Some(old.number)),
                ..old
            })?;
            report.version = Some(latest + 1);
            Ok(())
        })?;
        Ok(numbers)
    }
}
