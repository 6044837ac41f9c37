//! Progress on standard error: a bar on a terminal, and warnings everywhere.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressState, ProgressStyle};
use tidemill::{Cancel, Event, Progress, RefreshOptions};

/// What shells report for a process that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

const TEMPLATE: &str = "{spinner} {prefix:.bold} {partitions} {human_pos} rows, {rate} rows/s, {elapsed}";
const BAR_WIDTH: usize = 20;

/// Its bar is cleared when it is dropped.
pub struct Reporter {
    bar: ProgressBar,
    /// Loaded and planned.
    partitions: Arc<[AtomicUsize; 2]>,
}

impl Reporter {
    pub fn new() -> Self {
        let partitions = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
        let counted = Arc::clone(&partitions);
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_spinner());
        let style = style.with_key("rate", |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            _ = write!(out, "{}", HumanCount(state.per_sec() as u64))
        });
        let style = style.with_key("partitions", move |_: &ProgressState, out: &mut dyn std::fmt::Write| {
            let (loaded, planned) = (counted[0].load(Relaxed), counted[1].load(Relaxed));
            let filled = "=".repeat((loaded * BAR_WIDTH / planned.max(1)).min(BAR_WIDTH));
            _ = write!(out, "[{filled:BAR_WIDTH$}] {loaded}/{planned} partitions,");
        });
        let bar = ProgressBar::no_length().with_style(style).with_prefix("connecting");
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { bar, partitions }
    }

    /// Options that show progress, and that Ctrl-C cancels. A second Ctrl-C ends the process, which is as safe.
    pub fn watching(&self, options: RefreshOptions) -> RefreshOptions {
        let cancel = Cancel::default();
        let own = cancel.clone();
        tokio::spawn(async move {
            if tokio::signal::ctrl_c().await.is_ok() {
                own.cancel();
                drop(tokio::signal::ctrl_c().await);
                std::process::exit(INTERRUPTED.into());
            }
        });
        RefreshOptions { cancel, progress: Some(self.progress()), ..options }
    }

    pub fn progress(&self) -> Progress {
        let (bar, partitions) = (self.bar.clone(), Arc::clone(&self.partitions));
        let running = Mutex::new(Vec::new());
        Arc::new(move |event| match event {
            Event::Waiting => {
                bar.suspend(|| eprintln!("another refresh of this model is running; waiting for it to finish"))
            }
            Event::Warning(warning) => bar.suspend(|| eprintln!("warning: {warning}")),
            Event::Started(name) | Event::Finished(name) => {
                let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
                running.retain(|other| other != name);
                running.extend((event == Event::Started(name)).then(|| name.to_owned()));
                bar.set_prefix(running.join(", "));
            }
            Event::PartitionsLoaded(count) => _ = partitions[0].fetch_add(count, Relaxed),
            Event::PartitionsPlanned(count) => _ = partitions[1].fetch_add(count, Relaxed),
            Event::Rows(count) => bar.inc(count as u64),
            _ => {}
        })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
