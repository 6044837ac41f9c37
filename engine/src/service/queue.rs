//! The queue, the times that schedules are next due, and the spells of trouble: one stored document, which every
//! node of a store changes under its lock. So it survives a restart, and each run is queued and taken once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::{Configuration, Error, ErrorKind, Model, Result};
use tidemill_storage::history::{Run, RunStatus};

use super::Node;
use super::directory::Entry;
use super::notices::Notice;
use crate::UNATTENDED;

pub(super) const QUEUE: &str = "queue";
const JOBS_OF_A_MODEL_MAX: usize = 64;

/// What a queued refresh processes. The default is an incremental refresh of every table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRequest {
    /// A schedule, whose choices and credentials are used.
    pub schedule: Option<String>,
    /// A configuration of the model.
    pub configuration: Option<String>,
    /// More choices.
    pub choice: Configuration,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Job {
    pub model: String,
    pub run_id: u64,
    pub user: String,
    pub request: JobRequest,
    /// A definition to publish, and the version that was the latest when it was sent.
    pub definition: Option<(Arc<Model>, u64)>,
    /// The node that runs it.
    pub node: Option<String>,
    pub cancelled_by: Option<String>,
    /// How often a node has died under it.
    pub crashes: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Due {
    /// The cron pattern and zone that `at` follows from.
    rule: String,
    pub at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Queue {
    pub jobs: VecDeque<Job>,
    /// By model and schedule.
    pub due: BTreeMap<String, BTreeMap<String, Due>>,
    /// Each model and matter that the owners have been told of, until it is well again.
    pub spells: BTreeSet<(String, String)>,
    pub outbox: Vec<Notice>,
    /// Those that run jobs.
    pub nodes: BTreeMap<String, super::placement::Standing>,
}

impl Node {
    /// Changes the queue under its lock, and saves it if it has changed.
    pub(super) fn transact<R>(&self, change: impl FnOnce(&mut Queue) -> Result<R>) -> Result<R> {
        let mut locked = self.scheduler.files.lock_document::<Queue>(QUEUE)?;
        let before = locked.value.clone();
        let outcome = change(&mut locked.value);
        if locked.value != before {
            locked.save()?;
        }
        outcome
    }

    /// Writes the record of a job that is not running. A job without a run gets one.
    pub(super) fn record(&self, job: &mut Job, status: RunStatus, error: Option<String>) -> Result<()> {
        let recording = self.store.files_of(&job.model).record(Some(job.run_id).filter(|id| *id > 0))?;
        job.run_id = recording.id;
        let (user, schedule) = (job.user.clone(), job.request.schedule.clone());
        recording.finish(&Run {
            kind: "refresh".to_owned(),
            status,
            user,
            schedule,
            started_at: self.now(),
            error,
            ..Run::default()
        })
    }

    pub(super) fn enqueue(&self, queue: &mut Queue, mut job: Job, is_urgent: bool) -> Result<u64> {
        if is_urgent && queue.jobs.iter().filter(|other| other.model == job.model).count() >= JOBS_OF_A_MODEL_MAX {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("{JOBS_OF_A_MODEL_MAX} jobs of `{}` are queued already", job.model),
            ));
        }
        self.record(&mut job, RunStatus::Queued, None)?;
        let id = job.run_id;
        // Definitions are published in the order that they were sent.
        let earlier = queue
            .jobs
            .iter()
            .rposition(|other| other.model == job.model && other.definition.is_some() && job.definition.is_some());
        queue.jobs.insert(if is_urgent { earlier.map_or(0, |at| at + 1) } else { queue.jobs.len() }, job);
        Ok(id)
    }

    /// Takes the waiting jobs that pass `test` out of the queue, and records that they were cancelled.
    pub(super) fn cancel_waiting(&self, queue: &mut Queue, why: &str, test: impl Fn(&Job) -> bool) -> Result<usize> {
        let (cancelled, rest): (VecDeque<Job>, _) =
            std::mem::take(&mut queue.jobs).into_iter().partition(|job| job.node.is_none() && test(job));
        queue.jobs = rest;
        for mut job in cancelled.iter().cloned() {
            self.record(&mut job, RunStatus::Cancelled, Some(why.to_owned()))?;
            self.conclude(queue, &job, RunStatus::Cancelled, why);
        }
        Ok(cancelled.len())
    }

    /// Queues the model's schedules that are due. However many runs were missed, one is made up.
    pub(super) fn fire(&self, queue: &mut Queue, entry: &Entry) -> Result<()> {
        let (model, now) = (&entry.model, self.now());
        let (known, mut next) = (queue.due.remove(&model.name).unwrap_or_default(), BTreeMap::new());
        let mut outcome = Ok(());
        for (name, schedule) in model.schedules.iter().filter(|(_, schedule)| schedule.is_enabled()) {
            let rule = format!("{} {}", schedule.cron, model.time_zone);
            let due = known.get(name).filter(|due| due.rule == rule);
            if let Some(later) = due.filter(|due| due.at > now) {
                next.insert(name.clone(), later.clone());
                continue;
            }
            if due.is_some() {
                let request = JobRequest { schedule: Some(name.clone()), ..JobRequest::default() };
                let user = schedule.run_as.as_deref().unwrap_or(UNATTENDED).to_owned();
                let job = Job { model: model.name.clone(), user, request, ..Job::default() };
                let is_same = |other: &Job| other.model == job.model && other.request == job.request;
                let replaced =
                    self.cancel_waiting(queue, "it was still waiting when its schedule fired again", is_same);
                outcome = outcome.and(replaced.and_then(|_| self.enqueue(queue, job, false)).map(drop));
            }
            next.extend(schedule.next(model.time_zone, now).ok().map(|at| (name.clone(), Due { rule, at })));
        }
        queue.due.extend((!next.is_empty()).then(|| (model.name.clone(), next)));
        outcome
    }
}
