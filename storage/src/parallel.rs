//! Blocking work on a few threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tidemill_model::{Cancel, Error, Result};

/// Waits for `future` on this thread. Inside a Tokio task, a future that used up the task's budget would otherwise
/// wait for that task to yield, which it never does.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures::executor::block_on(tokio::task::coop::unconstrained(future))
}

pub fn cores() -> usize {
    // Finding out reads several files.
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Runs `work`, and turns a panic into an error.
pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::panic(&*panic)))
}

/// Maps `items` in order on up to `threads` threads. The first failure cancels the rest.
pub fn map<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    cancel: &Cancel,
    work: impl Fn(&T, &Cancel) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (next, stop) = (AtomicUsize::new(0), cancel.child());
    let (results, failure) = (Mutex::new(Vec::new()), Mutex::new(None));
    let worker = || {
        let mut tasks =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|at| *at < items.len());
        let outcome = tasks.try_for_each(|at| {
            stop.check()?;
            caught(|| work(&items[at], &stop)).map(|result| results.lock().push((at, result)))
        });
        if let Err(error) = outcome {
            failure.lock().get_or_insert(error);
            stop.cancel();
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // Without the thread the work is only slower.
            drop(std::thread::Builder::new().spawn_scoped(scope, worker));
        }
        worker();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(at, _)| *at);
    failure.into_inner().map_or_else(|| Ok(results.into_iter().map(|(_, result)| result).collect()), Err)
}
