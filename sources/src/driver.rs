//! Runs a database's asynchronous client on the thread that uses it, so that rows are decoded where they arrive.

use std::pin::pin;
use std::time::Duration;

use tidemill_model::{Cancel, Error, ErrorKind, Result};

const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A runtime that may be dropped anywhere, also inside another.
pub(crate) struct Driver(Option<tokio::runtime::Runtime>);

impl Driver {
    /// `on_idle` is called whenever the thread is about to wait.
    pub fn new(on_idle: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().on_thread_park(on_idle).build();
        Ok(Self(Some(runtime.map_err(|error| Error::io("starting a connection", error))?)))
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("the runtime lives until the driver is dropped").block_on(work)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

/// Waits for `work`, unless the caller cancels or the source stays silent for too long.
pub(crate) async fn patiently<T>(work: impl Future<Output = T>, timeout: Duration, cancel: &Cancel) -> Result<T> {
    let (mut work, mut waited) = (pin!(work), Duration::ZERO);
    // Most rows have arrived already, and need no timer.
    if let std::task::Poll::Ready(outcome) = futures::poll!(&mut work) {
        return Ok(outcome);
    }
    while waited < timeout {
        match tokio::time::timeout(CANCEL_CHECK_INTERVAL, &mut work).await {
            Ok(outcome) => return Ok(outcome),
            Err(_) => cancel.check()?,
        }
        waited += CANCEL_CHECK_INTERVAL;
    }
    Err(stalled(timeout))
}

pub(crate) fn stalled(timeout: Duration) -> Error {
    let seconds = timeout.as_secs();
    Error::new(
        ErrorKind::Stalled,
        format!("timed out: the source sent nothing for {seconds} seconds; raise its `timeout` if it needs longer"),
    )
}

pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {}", causes(cause)))
}
