//! The threads that all stores of a process share.

use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;

use futures::FutureExt;
use futures::future::RemoteHandle;
use tidemill_model::{Error, Result};
use tokio::runtime::Runtime;

/// Planning recurses over a query's expressions. The memory is touched only as it is used.
const STACK_BYTES: usize = 256 << 20;

fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
    let build = || {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("tidemill")
            .thread_stack_size(STACK_BYTES)
            .enable_time()
            .build();
        runtime.map_err(|error| Error::io("starting threads", error))
    };
    RUNTIME.get_or_init(build).as_ref().map_err(Error::clone)
}

/// Starts `work` on the query threads. It stops when the handle is dropped.
pub(crate) fn spawn(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<RemoteHandle<Result<()>>> {
    let caught =
        AssertUnwindSafe(work).catch_unwind().map(|outcome| outcome.unwrap_or_else(|panic| Err(Error::panic(&*panic))));
    let (task, handle) = caught.remote_handle();
    runtime()?.spawn(task);
    Ok(handle)
}

/// Runs blocking work on a thread of its own.
pub(crate) async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = futures::channel::oneshot::channel();
    let thread = std::thread::Builder::new().name("tidemill-refresh".to_owned()).stack_size(STACK_BYTES);
    thread.spawn(move || drop(sender.send(work()))).map_err(|error| Error::io("starting a thread", error))?;
    receiver.await.unwrap_or_else(|_| Err(Error::bug("the work panicked")))
}
