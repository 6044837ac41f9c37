//! Waiting for the engine while other Python threads run, and Ctrl-C still works.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use pyo3::prelude::*;

const SIGNALS_CHECKED_EVERY: Duration = Duration::from_millis(50);

struct Sleeper(Thread);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Calls `meanwhile` now and then, and at the end. If that or a signal handler fails, `work` is dropped, which cancels it.
pub fn wait<T: Send>(
    py: Python<'_>,
    work: impl Future<Output = T> + Send,
    mut meanwhile: impl FnMut() -> PyResult<()>,
) -> PyResult<T> {
    let (mut work, waker) = (std::pin::pin!(work), Waker::from(Arc::new(Sleeper(std::thread::current()))));
    loop {
        let polled = py.detach(|| {
            let mut poll = || work.as_mut().poll(&mut Context::from_waker(&waker));
            match poll() {
                Poll::Pending => {
                    std::thread::park_timeout(SIGNALS_CHECKED_EVERY);
                    poll()
                }
                ready => ready,
            }
        });
        meanwhile()?;
        match polled {
            Poll::Ready(outcome) => return Ok(outcome),
            Poll::Pending => py.check_signals()?,
        }
    }
}
