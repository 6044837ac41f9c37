//! A lock in object storage: an object that its holder keeps rewriting, each time on condition that no one else has.
//!
//! Clocks only decide when a silent holder is replaced. One that was merely slow finds that out at its next write.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};

use bytes::Bytes;
use object_store::{ObjectMeta, PutMode, UpdateVersion};
use parking_lot::Mutex;
use tidemill_model::{Error, ErrorKind, Result};

use super::bucket::{Objects, age, version_of};
use super::{Lock, Standing};

const RENEWALS_PER_LEASE: u32 = 4;

#[derive(Debug)]
struct Held {
    objects: Arc<Objects>,
    key: String,
    /// `None` once it is lost or given up.
    version: Mutex<Option<UpdateVersion>>,
}

#[derive(Debug)]
pub(super) struct Lease {
    held: Arc<Held>,
    was_taken_over: bool,
    /// Dropping it ends the renewals.
    _renewing: mpsc::Sender<()>,
}

/// An object's tag may be a hash of its content.
fn unique() -> Bytes {
    uuid::Uuid::new_v4().to_string().into()
}

pub(super) fn standing(objects: &Objects, meta: &ObjectMeta) -> Standing {
    if age(meta) > objects.lease { Standing::Abandoned } else { Standing::Held }
}

impl Held {
    fn renew(&self) -> Result<()> {
        let mut version = self.version.lock();
        if let Some(own) = version.clone() {
            *version = self.objects.put_once(&self.key, unique(), PutMode::Update(own))?;
        }
        let lost = || {
            format!(
                "another process has taken over {}, since this one was silent for too long",
                self.objects.place(&self.key)
            )
        };
        version.as_ref().map(drop).ok_or_else(|| Error::new(ErrorKind::Conflict, lost()))
    }
}

impl Lease {
    pub fn take(objects: &Arc<Objects>, key: &str, is_new: bool) -> Result<Option<Self>> {
        let mode = match objects.get(key)? {
            None => PutMode::Create,
            Some((_, meta)) if is_new || standing(objects, &meta) == Standing::Held => return Ok(None),
            Some((_, meta)) => PutMode::Update(version_of(meta)),
        };
        let was_taken_over = mode != PutMode::Create;
        let Some(version) = objects.put_once(key, unique(), mode)? else { return Ok(None) };
        let held =
            Arc::new(Held { objects: Arc::clone(objects), key: key.to_owned(), version: Mutex::new(Some(version)) });
        let (own, (_renewing, ended)) = (Arc::clone(&held), mpsc::channel());
        let renew = move || {
            while ended.recv_timeout(own.objects.lease / RENEWALS_PER_LEASE) == Err(RecvTimeoutError::Timeout) {
                drop(own.renew());
            }
        };
        let lease = Self { held, was_taken_over, _renewing };
        std::thread::Builder::new()
            .name("tidemill-lease".to_owned())
            .spawn(renew)
            .map(|_| Some(lease))
            .map_err(Error::bug)
    }
}

impl Lock for Lease {
    fn confirm(&self) -> Result<()> {
        self.held.renew()
    }

    fn was_taken_over(&self) -> bool {
        self.was_taken_over
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.held.renew().is_ok() && self.held.version.lock().take().is_some() {
            drop(self.held.objects.delete(&self.held.key));
        }
    }
}
