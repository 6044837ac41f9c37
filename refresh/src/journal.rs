//! The record of a run while it is going: its steps, its warnings, and saving them where others can see.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidemill_model::{Error, ErrorKind, Result};
use tidemill_storage::history::{Run, RunStatus, RunStep};
use tidemill_storage::{Writer, parallel};

use crate::{Event, RefreshOptions, RefreshReport, Refresher};

const SAVED_EVERY: Duration = Duration::from_millis(400);

pub(crate) struct Journal<'a> {
    options: &'a RefreshOptions,
    /// With the time that it and each of its steps began.
    run: Mutex<(Run, Instant, Vec<Instant>)>,
}

/// One step, as the work on it sees it.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    journal: &'a Journal<'a>,
    at: usize,
}

pub(crate) fn within<'a>(what: &'a str, name: &'a str) -> impl Fn(Error) -> Error + 'a {
    move |error| {
        if error.kind() == ErrorKind::Cancelled { error } else { error.within(format_args!("{what} `{name}`")) }
    }
}

fn seconds_since(start: &Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1e6
}

impl Journal<'_> {
    pub fn update(&self, change: impl FnOnce(&mut Run)) {
        change(&mut self.run.lock().0);
    }

    pub fn warn(&self, warning: String) {
        let is_new = !self.run.lock().0.warnings.contains(&warning);
        if is_new {
            self.options.tell(Event::Warning(&warning));
            self.update(|run| run.warnings.push(warning));
        }
    }

    /// Runs `work` as a step. A table's step that is tried again takes its earlier place.
    pub fn step<T>(&self, name: &str, step: &str, work: impl FnOnce(Task<'_>) -> Result<T>) -> Result<T> {
        let begun =
            RunStep { name: name.to_owned(), step: step.to_owned(), status: RunStatus::Running, ..RunStep::default() };
        let task = {
            let (run, _, starts) = &mut *self.run.lock();
            let earlier =
                run.steps.iter().position(|other| step == "source" && other.step == step && other.name == name);
            let at = earlier.unwrap_or(starts.len());
            drop(run.steps.splice(at..earlier.map_or(at, |at| at + 1), [begun]));
            starts.extend(earlier.is_none().then(Instant::now));
            Task { journal: self, at }
        };
        self.options.tell(Event::Started(name));
        let outcome = parallel::caught(|| work(task));
        let seconds = seconds_since(&self.run.lock().2[task.at]);
        task.update(|step| (step.status, step.seconds) = (RunStatus::of(&outcome), seconds));
        self.options.tell(Event::Finished(name));
        outcome.map_err(within(task.subject(), name))
    }

    fn snapshot(&self) -> Run {
        let (run, started, starts) = &*self.run.lock();
        let mut run = Run { seconds: seconds_since(started), ..run.clone() };
        for (step, started) in run.steps.iter_mut().zip(starts).filter(|(step, _)| !step.status.is_over()) {
            step.seconds = seconds_since(started);
        }
        run
    }
}

impl Task<'_> {
    fn update<T>(&self, change: impl FnOnce(&mut RunStep) -> T) -> T {
        change(&mut self.journal.run.lock().0.steps[self.at])
    }

    fn subject(&self) -> &'static str {
        self.update(|step| ["check", "script"].into_iter().find(|kind| step.step == *kind).unwrap_or("table"))
    }

    pub fn add_rows(&self, rows: usize) {
        self.update(|step| step.rows += rows as u64);
        self.journal.options.tell(Event::Rows(rows));
    }

    pub fn rows(&self) -> u64 {
        self.update(|step| step.rows)
    }

    pub fn did(&self, action: &str, reason: impl Into<String>) {
        self.update(|step| (step.action, step.reason) = (action.to_owned(), reason.into()));
    }

    pub fn changed_partitions(&self, count: u64) {
        self.update(|step| step.partitions_changed = count);
    }

    pub fn warn(&self, warning: String) {
        self.journal.warn(format!("{} `{}`: {warning}", self.subject(), self.update(|step| step.name.clone())));
        self.update(|step| step.warnings.push(warning));
    }
}

impl Refresher {
    /// Runs `work` as the model's writer, cleans up after it, and records how it goes.
    pub(crate) fn recorded(
        &self,
        kind: &str,
        options: &RefreshOptions,
        work: impl FnOnce(&mut Writer, &Journal<'_>) -> Result<()>,
    ) -> Result<RefreshReport> {
        let recording = self.store.record(self.queued_run)?;
        let run = Run {
            model: self.store.name(),
            id: recording.id,
            kind: kind.to_owned(),
            user: options.user(),
            schedule: options.schedule.clone(),
            started_at: (self.clock)(),
            ..Run::default()
        };
        let journal = Journal { options, run: Mutex::new((run, Instant::now(), Vec::new())) };
        // The run's outcome stands whether or not the housekeeping works.
        let save = || drop(recording.save(&journal.snapshot()));
        let mut writer = self.store.writer(&options.cancel, || {
            save();
            options.tell(Event::Waiting);
        });
        let outcome = writer.as_mut().map_err(|error| error.clone()).and_then(|writer| {
            journal.run.lock().1 = Instant::now();
            journal.update(|run| (run.status, run.started_at) = (RunStatus::Running, (self.clock)()));
            save();
            std::thread::scope(|scope| {
                let (_running, ended) = mpsc::channel::<()>();
                drop(std::thread::Builder::new().spawn_scoped(scope, move || {
                    while ended.recv_timeout(SAVED_EVERY) == Err(RecvTimeoutError::Timeout) {
                        save();
                    }
                }));
                parallel::caught(|| work(writer, &journal))
            })
        });
        journal.update(|run| {
            (run.status, run.error) = (RunStatus::of(&outcome), outcome.as_ref().err().map(Error::to_string))
        });
        let run = journal.snapshot();
        let supersedes_draft = outcome.is_ok() && run.kind == "refresh" && !options.published;
        let cleaned = writer.map_or(Ok(()), |writer| writer.clean_up((self.clock)(), supersedes_draft));
        if let Err(error) = recording.finish(&run).and(cleaned) {
            journal.warn(format!("could not tidy the store: {error}"));
        }
        outcome.map(|()| RefreshReport::new(journal.snapshot(), &self.model))
    }
}
