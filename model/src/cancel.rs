use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// Asks running work to stop. Clones share one flag.
#[derive(Debug, Clone, Default)]
pub struct Cancel {
    flag: Arc<AtomicBool>,
    parent: Option<Arc<Cancel>>,
}

impl Cancel {
    /// Asks the work to stop at its next safe point.
    pub fn cancel(&self) {
        self.flag.store(true, Ordering::Relaxed);
    }

    /// A flag that follows this one, and can also be raised alone.
    pub fn child(&self) -> Self {
        Self { flag: Arc::default(), parent: Some(Arc::new(self.clone())) }
    }

    /// A value that cancels the work when it is dropped.
    pub fn on_drop(&self) -> impl Drop + Send + Sync + use<> {
        struct Guard(Cancel);
        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }
        Guard(self.clone())
    }

    /// Sleeps, unless the work is cancelled first.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        const STEP: Duration = Duration::from_millis(20);
        (0..time.as_millis().div_ceil(STEP.as_millis()))
            .try_for_each(|_| self.check().map(|()| std::thread::sleep(STEP)))
    }

    /// Fails once the work has been cancelled.
    pub fn check(&self) -> Result<()> {
        if self.flag.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "cancelled"));
        }
        self.parent.as_ref().map_or(Ok(()), |parent| parent.check())
    }
}
