//! Running one job.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidemill_model::{Cancel, Error, Load, Result};
use tidemill_refresh::{RefreshOptions, Refresher};
use tidemill_storage::history::RunStatus;
use tidemill_storage::parallel::caught;
use tidemill_storage::usage::Usage;

use super::cache::Room;
use super::queue::{Job, JobRequest};
use super::{Node, no_such_model};
use crate::{Right, threads};

/// A refresh streams, and needs no more than this however much it reads.
const STREAMING_BYTES_MAX: u64 = 512 << 20;
const JOB_BYTES_MIN: u64 = 8 << 20;

impl JobRequest {
    pub(super) fn options(&self) -> RefreshOptions {
        let (schedule, configuration) = (self.schedule.clone(), self.configuration.clone());
        RefreshOptions { schedule, configuration, ..RefreshOptions::default() }.choosing(self.choice.clone())
    }
}

impl Node {
    /// One and a half times what the job may write again, up to its streaming bound.
    pub(super) fn room_for(&self, job: &Job) -> u64 {
        let Some(entry) = self.directory.last_known(&job.model) else { return STREAMING_BYTES_MAX };
        let model = job.definition.as_ref().map_or(&entry.model, |(model, _)| model);
        let Ok(options) = job.request.options().resolved(model) else { return JOB_BYTES_MIN };
        let size = |name: &String| {
            let (all, open) = entry.sizes.get(name).copied().unwrap_or((STREAMING_BYTES_MAX, STREAMING_BYTES_MAX));
            if options.load == Load::Full || model.tables.get(name) != entry.model.tables.get(name) {
                all
            } else {
                open
            }
        };
        (options.reach(model).iter().map(size).sum::<u64>() * 3 / 2).clamp(JOB_BYTES_MIN, STREAMING_BYTES_MAX)
    }

    /// Returns the rows that it read.
    fn refresh(&self, job: &Job, cancel: Cancel) -> Result<u64> {
        if self.accounts.ledger()?.users.get(&job.user).and_then(|user| user.right(&job.model))
            < Some(Right::Contributor)
        {
            return Err(Error::denied(format!(
                "it runs as `{}`, who is not a contributor of `{}`",
                job.user, job.model
            )));
        }
        let entry = self.directory.current(&job.model)?;
        let published = entry.as_ref().map(|entry| (Arc::clone(&entry.model), entry.version));
        let (model, mut seen) = job.definition.clone().or(published).ok_or_else(|| no_such_model(&job.model))?;
        // What the same user sent just before is no surprise to them.
        if let Some(entry) = entry.as_ref().filter(|entry| entry.publication.by == job.user) {
            seen = seen.max(entry.version);
        }
        let refresher = Refresher {
            queued_run: Some(job.run_id),
            ..self.store.refresher(model, seen, self.folder_of(entry.as_deref())?)
        };
        let (user, progress) = (Some(job.user.clone()), self.options.progress.clone());
        let options =
            RefreshOptions { published: job.definition.is_none(), user, cancel, progress, ..job.request.options() };
        Ok(refresher.refresh(&options)?.tables.iter().map(|table| table.rows_read).sum())
    }

    pub(super) fn folder_of(&self, entry: Option<&super::Entry>) -> Result<std::path::PathBuf> {
        let given = entry.map(|entry| entry.publication.folder.clone()).or(self.options.folder.clone());
        given
            .map_or_else(std::env::current_dir, std::path::absolute)
            .map_err(|error| Error::io("the current folder", error))
    }

    fn finish(&self, mut job: Job, outcome: &Result<u64>) -> Result<()> {
        let (status, error) = (RunStatus::of(outcome), outcome.as_ref().err().map(Error::to_string));
        // A job that fails before its refresh begins is still queued in the history.
        if self
            .store
            .files_of(&job.model)
            .run(job.run_id)
            .ok()
            .flatten()
            .is_some_and(|run| run.status == RunStatus::Queued)
        {
            self.record(&mut job, status, error.clone()).unwrap_or_else(|error| self.log(error));
        }
        self.transact(|queue| {
            let own = queue
                .jobs
                .iter()
                .position(|other| (&other.model, other.run_id, &other.node) == (&job.model, job.run_id, &job.node));
            // Else another node has taken it over.
            let Some(own) = own.and_then(|at| queue.jobs.remove(at)) else { return Ok(()) };
            match own.cancelled_by {
                None if status == RunStatus::Cancelled && self.scheduler.stopping.check().is_err() => {
                    self.enqueue(queue, Job { run_id: 0, node: None, ..job.clone() }, true)?;
                }
                Some(by) if status == RunStatus::Cancelled => {
                    self.conclude(queue, &job, status, &format!("{by} cancelled it"))
                }
                _ => self.conclude(queue, &job, status, error.as_deref().unwrap_or_default()),
            }
            Ok(())
        })
    }

    fn run_job(self: &Arc<Self>, job: Job, room: Room, cancel: Cancel) {
        let (at, started, node, own) = (self.now(), Instant::now(), Arc::clone(self), job.clone());
        // Only the refresh gives way to queries: this thread goes on to take the queue's lock.
        let outcome = tidemill_storage::parallel::block_on(threads::apart(move || {
            node.share.map_or(Ok(()), threads::Share::take).unwrap_or_else(|error| node.log(error));
            node.refresh(&own, cancel)
        }));
        drop(room);
        let (model, user, rows) = (job.model.clone(), Some(job.user.clone()), outcome.as_ref().ok().copied());
        let (event, seconds) = ("refresh".to_owned(), Some(started.elapsed().as_secs_f64()));
        self.usage.append(&Usage { at, model, event, user, seconds, rows, bytes: None, succeeded: outcome.is_ok() });
        self.scheduler.running.lock().remove(&job.model);
        // Until this is saved the model counts as busy, so it is tried until the disk allows it.
        while let Err(error) = caught(|| self.finish(job.clone(), &outcome)) {
            self.log(format_args!("the queue: {error}"));
            if self.scheduler.stopping.sleep(Duration::from_secs(5)).is_err() {
                break;
            }
        }
        self.scheduler.wake();
        self.scheduler.ended.notify_waiters();
    }

    pub(super) fn start_job(self: &Arc<Self>, job: Job, room: Room) {
        let (node, own, cancel) = (Arc::clone(self), job.clone(), self.scheduler.stopping.child());
        self.scheduler.running.lock().insert(job.model.clone(), cancel.clone());
        if let Err(error) = self.scheduler.spawn("job", move || node.run_job(own, room, cancel)) {
            self.finish(job, &Err(error)).unwrap_or_else(|error| self.log(error));
        }
    }
}
