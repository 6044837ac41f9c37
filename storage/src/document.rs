//! Small files that any process may change: each is read and replaced whole, under a lock of its own.

use std::fs::File;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemill_model::{Cancel, Error, ErrorKind, Result};

use crate::medium::{Care, Lock, Standing};
use crate::{Store, envelope};

/// No other process changes the document while this lives.
pub struct Locked<'a, T> {
    pub value: T,
    store: &'a Store,
    key: &'a str,
    /// As it is stored.
    bytes: Option<Bytes>,
    _lock: Box<dyn Lock>,
}

impl Store {
    /// The default, if the document has never been saved.
    pub fn document<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        self.parsed(key, self.get(key)?.as_ref())
    }

    fn parsed<T: DeserializeOwned + Default>(&self, key: &str, bytes: Option<&Bytes>) -> Result<T> {
        bytes.map_or_else(|| Ok(T::default()), |bytes| envelope::open(bytes, 0, &self.place(key)))
    }

    /// Differs after each save, and takes no parsing.
    pub fn document_mark(&self, key: &str) -> Option<[u8; 32]> {
        self.get(key).ok()??.first_chunk().copied()
    }

    /// Waits for the lock in the file `key`, and calls `on_wait` once if it must.
    pub(crate) fn wait_for(&self, key: &str, cancel: &Cancel, on_wait: impl FnOnce()) -> Result<Box<dyn Lock>> {
        let (mut on_wait, mut pause) = (Some(on_wait), Duration::from_millis(1));
        loop {
            if let Some(lock) = self.medium().try_lock(&self.key(key), false)? {
                return Ok(lock);
            }
            on_wait.take().into_iter().for_each(|on_wait| on_wait());
            cancel.sleep(pause)?;
            pause = (pause * 2).min(Duration::from_millis(if self.root().is_remote() { 250 } else { 20 }));
        }
    }

    /// Takes a lock that ends with the value that is returned, or with the process.
    pub fn hold(&self, key: &str) -> Result<Box<dyn Lock>> {
        self.wait_for(&format!("{key}.lock"), &Cancel::default(), || ())
    }

    /// Whether any process has that lock, which is never taken twice. The file of one that has ended is removed.
    pub fn is_held(&self, key: &str) -> Result<bool> {
        let key = format!("{key}.lock");
        match self.medium().standing(&self.key(&key))? {
            Standing::Abandoned => self.delete(&key).map(|()| false),
            standing => Ok(standing == Standing::Held),
        }
    }

    pub fn lock_document<'a, T: DeserializeOwned + Default>(&'a self, key: &'a str) -> Result<Locked<'a, T>> {
        let (_lock, bytes) = (self.hold(key)?, self.medium().get(&self.key(key), false)?);
        Ok(Locked { value: self.parsed(key, bytes.as_ref())?, store: self, key, bytes, _lock })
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
    pub fn save(&mut self) -> Result<()> {
        // The server's documents hold password hashes and sealed secrets.
        let care = if self.store.name().starts_with('.') { Care::Private } else { Care::Durable };
        let (store, bytes) = (self.store, Bytes::from(envelope::seal(&[envelope::line(&self.value)?])));
        if !store.medium().replace(&store.key(self.key), self.bytes.as_ref(), bytes.clone(), care)? {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("another process changed {} first; try again", store.place(self.key)),
            ));
        }
        self.bytes = Some(bytes);
        Ok(())
    }
}

/// A hidden file in the folder of `path`, to be renamed to it once it is whole.
pub fn staged_beside(path: &std::path::Path) -> std::io::Result<tempfile::NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    std::fs::create_dir_all(&folder)?;
    // Temporary files are otherwise for their owner alone.
    tempfile::Builder::new().prefix(".tidemill-").make_in(folder, |name| File::create_new(name))
}
