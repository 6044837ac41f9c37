//! `history`: runs as rows, or as a tree of their steps.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use tidemill::{Run, RunStep};
use tidemill_sql::system;

use crate::Result;
use crate::arguments::Common;
use crate::output::{Format, coloured, printable};

#[derive(Args)]
pub struct History {
    /// The model file [default: every model of the store]
    model: Option<PathBuf>,
    /// Every model of the store
    #[arg(long)]
    all: bool,
    /// Show each run's tables and their steps; in CSV and JSON, a row for each step
    #[arg(long)]
    tree: bool,
    /// Only this run, as a tree
    #[arg(long, value_name = "ID")]
    run: Option<u64>,
    /// Only the newest N runs
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

fn duration(seconds: f64) -> String {
    let text = if seconds < 60.0 {
        format!("{seconds:.3} s")
    } else {
        format!("{} min {:02} s", seconds as u64 / 60, seconds as u64 % 60)
    };
    coloured(&text, seconds)
}

fn step_line(step: &RunStep) -> String {
    let status = if step.status == tidemill::RunStatus::Succeeded { &step.action } else { step.status.word() };
    let rate = step.rows_per_second().map_or(String::new(), |rate| format!(", {} rows/s", HumanCount(rate)));
    let reason = if step.reason.is_empty() { String::new() } else { format!(" ({})", printable(&step.reason)) };
    format!("{}: {status}, {} rows{rate}, {}{reason}", step.step, HumanCount(step.rows), duration(step.seconds))
}

fn write_tree(out: &mut impl Write, run: &Run, zone: chrono_tz::Tz) -> std::io::Result<()> {
    let schedule = run.schedule.as_ref().map_or(String::new(), |name| format!(" on schedule {}", printable(name)));
    let version = run.version.map_or(String::new(), |version| format!(", version {version}"));
    let (Run { model, id, kind, .. }, time) = (run, run.started_at.with_timezone(&zone).format("%F %T %Z"));
    writeln!(
        out,
        "{model} run {id}: {kind} {} at {time} by {}{schedule}, {}{version}",
        run.status.word(),
        printable(&run.user),
        duration(run.seconds)
    )?;
    let owner = |step: &'_ RunStep| {
        (step.name.clone(), Some(step.step.clone()).filter(|kind| kind == "check" || kind == "script"))
    };
    let firsts: Vec<usize> = (0..run.steps.len())
        .filter(|at| run.steps[..*at].iter().all(|earlier| owner(earlier) != owner(&run.steps[*at])))
        .collect();
    let branch = |is_last: bool| if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
    for first in &firsts {
        let (fork, stem) = branch(Some(first) == firsts.last());
        writeln!(out, "{fork}{}", printable(&run.steps[*first].name))?;
        let steps: Vec<&RunStep> = run.steps.iter().filter(|step| owner(step) == owner(&run.steps[*first])).collect();
        for (at, step) in steps.iter().enumerate() {
            let (fork, twig) = branch(at + 1 == steps.len());
            writeln!(out, "{stem}{fork}{}", step_line(step))?;
            step.warnings
                .iter()
                .try_for_each(|warning| writeln!(out, "{stem}{twig}warning: {}", printable(warning)))?;
        }
    }
    let is_shown =
        |warning: &&String| run.steps.iter().flat_map(|step| &step.warnings).any(|own| warning.ends_with(own));
    run.warnings
        .iter()
        .filter(|warning| !is_shown(warning))
        .try_for_each(|warning| writeln!(out, "warning: {}", printable(warning)))?;
    run.error.iter().try_for_each(|error| writeln!(out, "error: {}", printable(error)))
}

impl History {
    pub fn run(self, common: &Common) -> Result {
        let (store, limit) = (common.store(self.model.as_deref())?, self.limit.unwrap_or(usize::MAX));
        let models = match self.model.as_ref().filter(|_| !self.all) {
            Some(file) => vec![common.published(file)?],
            None => store.names()?.iter().map(|name| store.published(name)).collect::<tidemill::Result<_>>()?,
        };
        let mut runs = models.iter().map(|model| model.history(limit)).collect::<tidemill::Result<Vec<_>>>()?.concat();
        runs.sort_by_key(|run| (models.len() > 1).then_some(run.started_at));
        runs.drain(..runs.len().saturating_sub(limit));
        runs.retain(|run| self.run.is_none_or(|id| id == run.id));
        if let Some(id) = self.run.filter(|_| runs.is_empty()) {
            return Err(format!("the history has no run {id}").into());
        }
        let zone = if let [only] = &models[..] { only.time_zone() } else { chrono_tz::Tz::UTC };
        match (self.tree || self.run.is_some(), common.format) {
            (false, format) => format.print_timed(&system::history(&runs, zone)?),
            (true, Format::Table) => {
                Ok(runs.iter().try_for_each(|run| write_tree(&mut std::io::stdout().lock(), run, zone))?)
            }
            (true, format) => format.print_batch(&system::history_steps(&runs)?),
        }
    }
}
