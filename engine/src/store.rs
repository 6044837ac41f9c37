use std::path::{Path, PathBuf};
use std::sync::Arc;

use tidemill_model::{Error, Result};
use tidemill_refresh::Clock;
use tidemill_sql::Resources;

use crate::Model;

/// How a [`Store`] uses the machine.
#[derive(Clone, Default)]
pub struct StoreOptions {
    /// The memory that all running queries may use together. Past it they spill to disk or fail.
    /// By default it is half of what the machine or container has.
    pub query_memory_bytes: Option<usize>,
    /// The threads that one query may use. By default, one for each core.
    pub query_threads: Option<usize>,
    /// By default, the system's clock.
    pub clock: Option<Clock>,
}

/// A folder that holds models' versions. Any number of processes may have it open.
#[derive(Clone)]
pub struct Store {
    pub(crate) root: PathBuf,
    pub(crate) resources: Resources,
    pub(crate) clock: Clock,
}

fn machine_memory_bytes() -> u64 {
    const UNKNOWN: u64 = 4 << 30;
    let Ok(mut system) = sysinfo::System::new() else { return UNKNOWN };
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
        .filter(|bytes| *bytes > 0)
        .unwrap_or(UNKNOWN)
}

impl Store {
    /// Opens the store in `folder`, which the first refresh creates.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(folder, StoreOptions::default())
    }

    /// As [`Self::open`], with options.
    pub fn open_with(folder: impl AsRef<Path>, options: StoreOptions) -> Result<Self> {
        let folder = folder.as_ref();
        let folder = match folder.to_str().and_then(|text| text.split_once("://")) {
            Some(("file", path)) => Path::new(path),
            Some((scheme, _)) => {
                return Err(Error::model(format!("`{scheme}://` stores are not supported; give a folder")));
            }
            None => folder,
        };
        let memory_bytes =
            options.query_memory_bytes.unwrap_or_else(|| (machine_memory_bytes() / 2).try_into().unwrap_or(usize::MAX));
        #[allow(clippy::disallowed_methods, reason = "this is where the clock is passed in from")]
        let clock = options.clock.unwrap_or_else(|| Arc::new(chrono::Utc::now));
        Ok(Self {
            root: std::path::absolute(folder).map_err(|error| Error::io(folder.display(), error))?,
            resources: Resources::new(
                memory_bytes,
                options.query_threads.unwrap_or_else(tidemill_storage::parallel::cores).max(1),
            )?,
            clock,
        })
    }

    /// The folder that the command line uses for a model file: `.tidemill` beside it.
    pub fn default_folder(model_file: impl AsRef<Path>) -> PathBuf {
        model_file.as_ref().with_file_name(".tidemill")
    }

    /// Reads and checks a model file. Later edits to the file need another call.
    pub fn model(&self, file: impl AsRef<Path>) -> Result<Model> {
        Model::open(self, file.as_ref())
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.root).finish()
    }
}
