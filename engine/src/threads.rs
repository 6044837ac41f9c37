//! The threads that queries and refreshes run on, and how they share the cores.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock, OnceLock};

use futures::FutureExt;
use futures::future::RemoteHandle;
use tidemill_model::{Error, Result};
use tidemill_storage::parallel::{STACK_BYTES, caught};
use tokio::runtime::Runtime;

/// Query threads, which start when they are first needed.
#[derive(Default)]
pub(crate) struct Threads(OnceLock<Result<Runtime>>);

impl Threads {
    /// Those that all stores of a process share.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Threads>> = LazyLock::new(Arc::default);
        Arc::clone(&SHARED)
    }

    /// Threads that leave the last `reserved` cores alone.
    pub fn sparing(reserved: usize) -> Result<Arc<Self>> {
        let start = move || Share::AllBut(reserved).take().and_then(|()| tidemill_sql::runtime("tidemill"));
        let runtime = std::thread::spawn(start).join().unwrap_or_else(|panic| Err(Error::panic(&*panic)))?;
        Ok(Arc::new(Self(OnceLock::from(Ok(runtime)))))
    }

    /// Starts `work`. It stops when the handle is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<RemoteHandle<Result<T>>> {
        let caught = AssertUnwindSafe(work)
            .catch_unwind()
            .map(|outcome| outcome.unwrap_or_else(|panic| Err(Error::panic(&*panic))));
        let (task, handle) = caught.remote_handle();
        self.0.get_or_init(|| tidemill_sql::runtime("tidemill")).as_ref().map_err(Error::clone)?.spawn(task);
        Ok(handle)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().flatten().for_each(Runtime::shutdown_background);
    }
}

/// Starts blocking work on a thread of its own.
pub(crate) fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(format!("tidemill-{name}")).stack_size(STACK_BYTES);
    thread.spawn(work).map_err(|error| Error::io("starting a thread", error))
}

/// Runs blocking work on a thread of its own.
pub(crate) async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = futures::channel::oneshot::channel();
    start("refresh", move || drop(sender.send(caught(work))))?;
    receiver.await.unwrap_or_else(|_| Err(Error::bug("the work panicked")))
}

/// A thread's claim on the cores, which the threads that it starts inherit.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Share {
    /// Any core, while nothing else wants it.
    Spare,
    Last(usize),
    AllBut(usize),
}

impl Share {
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    pub fn take(self) -> Result<()> {
        // SAFETY: each call concerns the calling thread alone, and is given a plain struct that lives across it,
        // of which all zeroes is a valid value, with its true size. The core numbers are below CPU_SETSIZE.
        let status = unsafe {
            let (mut cores, size) = (std::mem::zeroed::<libc::cpu_set_t>(), size_of::<libc::cpu_set_t>());
            libc::sched_getaffinity(0, size, &mut cores);
            let allowed: Vec<usize> =
                (0..libc::CPU_SETSIZE as usize).filter(|core| libc::CPU_ISSET(*core, &cores)).collect();
            match self {
                Self::Spare => libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()),
                Self::Last(count) | Self::AllBut(count) => {
                    let (first, last) = allowed.split_at(allowed.len().saturating_sub(count));
                    let given_up = if matches!(self, Self::Last(_)) { first } else { last };
                    given_up.iter().for_each(|core| libc::CPU_CLR(*core, &mut cores));
                    libc::sched_setaffinity(0, size, &cores)
                }
            }
        };
        if status == 0 { Ok(()) } else { Err(Error::io("sharing the cores", std::io::Error::last_os_error())) }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn take(self) -> Result<()> {
        Err(Error::model("cores can be shared out on Linux only"))
    }
}
