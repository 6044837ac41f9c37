//! Small files that any process may change: each is read and replaced whole, under a lock of its own.

use std::fs::File;
use std::io::Write;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemill_model::Result;

use crate::{Store, envelope};

/// No other process changes the document while this lives.
pub struct Locked<'a, T> {
    pub value: T,
    store: &'a Store,
    key: &'a str,
    _lock: File,
}

impl Store {
    /// The default, if the document has never been saved.
    pub fn document<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        self.get(key)?.map_or_else(|| Ok(T::default()), |bytes| envelope::open(&bytes, 0, &self.place(key)))
    }

    /// Differs after each save, and is cheap to ask for.
    pub fn document_mark(&self, key: &str) -> Option<[u8; 32]> {
        let mut header = [0; 32];
        std::io::Read::read(&mut File::open(self.folder().join(key)).ok()?, &mut header).ok().map(|_| header)
    }

    /// Opens the file that stands for a lock.
    fn lock_file(&self, key: &str) -> Result<File> {
        std::fs::create_dir_all(self.folder()).map_err(self.failed(""))?;
        File::create(self.folder().join(format!("{key}.lock"))).map_err(self.failed(key))
    }

    /// Takes a lock that ends with the file that is returned, or with the process.
    pub fn hold(&self, key: &str) -> Result<File> {
        let lock = self.lock_file(key)?;
        lock.lock().map(|()| lock).map_err(self.failed(key))
    }

    /// Whether any process has that lock. The file of one that has ended is removed.
    pub fn is_held(&self, key: &str) -> bool {
        let path = self.folder().join(format!("{key}.lock"));
        let is_held = File::open(&path).is_ok_and(|lock| lock.try_lock_shared().is_err());
        if !is_held {
            drop(std::fs::remove_file(path));
        }
        is_held
    }

    pub fn lock_document<'a, T: DeserializeOwned + Default>(&'a self, key: &'a str) -> Result<Locked<'a, T>> {
        let lock = self.hold(key)?;
        Ok(Locked { value: self.document(key)?, store: self, key, _lock: lock })
    }

    /// Changes a document durably, unless `change` fails.
    pub fn update<T: Serialize + DeserializeOwned + Default, R>(
        &self,
        key: &str,
        change: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let mut locked = self.lock_document(key)?;
        change(&mut locked.value).and_then(|outcome| locked.save().map(|()| outcome))
    }
}

impl<T: Serialize> Locked<'_, T> {
    pub fn save(&self) -> Result<()> {
        let (store, key) = (self.store, self.key);
        let (bytes, staged) =
            (envelope::seal(&[envelope::line(&self.value)?]), store.folder().join(format!("{key}.staged")));
        let mut options = File::options();
        // The server's documents hold password hashes and sealed secrets.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(
            &mut options,
            if store.name().starts_with('.') { 0o600 } else { 0o666 },
        );
        let written = options.write(true).create(true).truncate(true).open(&staged).and_then(|mut file| {
            file.write_all(&bytes)?;
            file.sync_all()?;
            std::fs::rename(&staged, store.folder().join(key))
        });
        written.map_err(store.failed(key)).and_then(|()| store.sync(""))
    }
}

/// A hidden file in the folder of `path`, to be renamed to it once it is whole.
pub fn staged_beside(path: &std::path::Path) -> std::io::Result<tempfile::NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    std::fs::create_dir_all(&folder)?;
    // Temporary files are otherwise for their owner alone.
    tempfile::Builder::new().prefix(".tidemill-").make_in(folder, |name| File::create_new(name))
}
