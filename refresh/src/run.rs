//! A run: take the lock, refresh each table from one snapshot of its source, commit all or nothing, record it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use chrono::NaiveDate;
use parking_lot::Mutex;
use tidemill_model::window::Span;
use tidemill_model::{Error, ErrorKind, Model, Result};
use tidemill_sources::{Snapshot, Source};
use tidemill_storage::Writer;
use tidemill_storage::history::Run;
use tidemill_storage::manifest::{Manifest, Table, Tables, Unpublished};
use tidemill_storage::parallel;

use crate::plan::{Plan, chosen};
use crate::table::{Prepared, Shared, Work, apply_of};
use crate::{Event, RefreshOptions, RefreshReport, Refresher, guard};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(30);

/// For each table, the partitions that a repair reloads.
pub(crate) type Repairs = BTreeMap<String, Vec<Span>>;

/// The table that a run is at, so that a failure can be judged by that table's source.
pub(crate) type Position<'a> = Option<&'a str>;

pub(crate) fn in_table(name: &str) -> impl Fn(Error) -> Error {
    move |error| if error.kind() == ErrorKind::Cancelled { error } else { error.within(format_args!("table `{name}`")) }
}

/// Whether queries cannot tell the two apart.
fn reads_alike(a: &Table, b: &Table) -> bool {
    (&a.definition, a.model_zone, a.source_zone, &a.columns, &a.key, a.window)
        == (&b.definition, b.model_zone, b.source_zone, &b.columns, &b.key, b.window)
        && a.partitions
            .iter()
            .map(|part| (part.span, &part.segments))
            .eq(b.partitions.iter().map(|part| (part.span, &part.segments)))
}

/// One snapshot of each source that is asked for.
pub(crate) struct Snapshots<'a> {
    refresher: &'a Refresher,
    options: &'a RefreshOptions,
    taken: BTreeMap<String, Snapshot>,
}

impl<'a> Snapshots<'a> {
    pub fn new(refresher: &'a Refresher, options: &'a RefreshOptions) -> Self {
        Self { refresher, options, taken: BTreeMap::new() }
    }

    pub fn of(&mut self, model: &Model, name: &str) -> Result<&Snapshot> {
        if !self.taken.contains_key(name) {
            let definition = model
                .sources
                .get(name)
                .ok_or_else(|| Error::model(format!("its source `{name}` is gone; refresh the table")))?;
            let context = tidemill_sources::Context { model_zone: model.time_zone, ..self.refresher.context.clone() };
            let source = Source::new(name, definition, &context)?;
            self.taken.insert(name.to_owned(), source.snapshot(source.max_parallel_reads(), &self.options.cancel)?);
        }
        Ok(&self.taken[name])
    }
}

impl Refresher {
    pub(crate) fn today(&self, options: &RefreshOptions) -> Result<NaiveDate> {
        let today = (self.clock)().with_timezone(&self.model.time_zone).date_naive();
        match options.as_of {
            Some(day) if day > today => Err(Error::model(format!(
                "--as-of {day} lies in the future: in {} it is {today}",
                self.model.time_zone
            ))),
            Some(day) if chrono::Datelike::year(&day) < 1002 => {
                Err(Error::model(format!("--as-of {day} is too early; give a four-digit year")))
            }
            day => Ok(day.unwrap_or(today)),
        }
    }

    /// Plans the chosen tables, and matches each to its source before any row is read.
    pub(crate) fn prepare<'a>(
        &'a self,
        options: &RefreshOptions,
        tables: &'a Tables,
        repairs: Option<&Repairs>,
        relearn: &BTreeSet<String>,
        position: &mut Position<'a>,
    ) -> Result<Vec<Prepared<'a>>> {
        let (today, mut snapshots, mut prepared) = (self.today(options)?, Snapshots::new(self, options), Vec::new());
        let mut names = chosen(&self.model, options)?;
        names.retain(|name| repairs.is_none_or(|repairs| repairs.contains_key(*name)));
        if options.range.is_some() {
            if !names.iter().any(|name| self.model.tables[*name].incremental.is_some()) {
                return Err(Error::model("--range needs a table with an [incremental] section"));
            }
            // Other tables are loaded only if they are new, so that a sample can be queried.
            names.retain(|name| self.model.tables[*name].incremental.is_some() || !tables.contains_key(*name));
        }
        for name in names {
            *position = Some(name);
            let mut prepare = || {
                let plan = Plan::new(
                    &self.model,
                    name,
                    tables.get(name),
                    today,
                    options,
                    repairs.map(|repairs| repairs[name].as_slice()),
                )?;
                let snapshot = snapshots.of(&self.model, &plan.definition.source)?;
                Prepared::new(plan, snapshot, relearn.contains(name))
            };
            prepared.push(prepare().map_err(in_table(name))?);
        }
        Ok(prepared)
    }

    /// Refreshes the model, and publishes a version if anything changed. Waits for any other writer of the model.
    pub fn refresh(&self, options: &RefreshOptions) -> Result<RefreshReport> {
        self.today(options)?;
        chosen(&self.model, options)?;
        self.recorded("refresh", options, |writer, report| self.refresh_with(writer, options, None, report))
    }

    /// Runs `work` as the model's writer, cleans up after it, and records how it went.
    pub(crate) fn recorded(
        &self,
        kind: &str,
        options: &RefreshOptions,
        work: impl FnOnce(&Writer, &mut RefreshReport) -> Result<()>,
    ) -> Result<RefreshReport> {
        let writer = self.store.writer(&options.cancel, || options.tell(Event::Waiting))?;
        let (started_at, started, mut report) = ((self.clock)(), Instant::now(), RefreshReport::default());
        let outcome = parallel::caught(|| work(&writer, &mut report));
        let status = match outcome.as_ref().map_err(Error::kind) {
            Ok(()) => "succeeded",
            Err(ErrorKind::Cancelled) => "cancelled",
            Err(_) => "failed",
        };
        let recorded = writer.record(Run {
            id: 0,
            kind: kind.to_owned(),
            status: status.to_owned(),
            started_at,
            seconds: started.elapsed().as_secs_f64(),
            version: report.version,
            tables: report.tables.clone(),
            warnings: report.warnings.clone(),
            error: outcome.as_ref().err().map(Error::to_string),
        });
        // The run's outcome stands whether or not the housekeeping works.
        if let Err(error) = recorded.and(writer.clean_up((self.clock)())) {
            warn(options, &mut report, format!("could not tidy the store: {error}"));
        }
        outcome.map(|()| report)
    }

    pub(crate) fn refresh_with(
        &self,
        writer: &Writer,
        options: &RefreshOptions,
        repairs: Option<&Repairs>,
        report: &mut RefreshReport,
    ) -> Result<()> {
        let version = self.store.latest()?;
        let published = version.as_ref().map(|version| &version.manifest);
        let unpublished = Mutex::new(writer.unpublished(published.map_or(0, |manifest| manifest.number))?);
        let mut before = published.map(|manifest| manifest.tables.clone()).unwrap_or_default();
        before.extend(unpublished.lock().checked.clone());
        let removed: Vec<String> =
            before.keys().filter(|name| !self.model.tables.contains_key(*name)).cloned().collect();
        for name in removed {
            before
                .remove(&name)
                .filter(|_| !options.discard_archive)
                .map_or(Ok(()), |table| guard::check_removal(&table).map_err(in_table(&name)))?;
        }

        for (name, source) in &self.model.sources {
            if published.and_then(|manifest| manifest.model.sources.get(name)).is_some_and(|old| old.url != source.url)
            {
                warn(
                    options,
                    report,
                    format!(
                        "the `url` of source `{name}` changed, and the stored rows are kept; if it is other data, use `--load full`"
                    ),
                );
            }
        }

        let (mut relearn, mut failures) = (BTreeSet::new(), 0);
        let mut tables = loop {
            let (mut position, retried) = (None, report.warnings.clone());
            let attempt = Attempt {
                refresher: self,
                shared: Shared { writer, options, now: (self.clock)() },
                unpublished: &unpublished,
            };
            let outcome = self.prepare(options, &before, repairs, &relearn, &mut position);
            let error = match outcome.and_then(|prepared| attempt.run(&prepared, &before, &mut position, report)) {
                Ok(tables) => break tables,
                Err(error) => error,
            };
            let retries = position.map_or(0, |name| self.model.sources[&self.model.tables[name].source].retries());
            match (error.kind(), position) {
                (ErrorKind::Outgrown, Some(name)) if relearn.insert(name.to_owned()) => report.warnings = retried,
                (ErrorKind::Unavailable, _) if failures < retries => {
                    let backoff = BACKOFF_MAX.min(FIRST_BACKOFF * 2_u32.pow(failures));
                    warn(options, report, format!("{error}; trying again in {:.2} s", backoff.as_secs_f64()));
                    options.cancel.sleep(backoff)?;
                    failures += 1;
                }
                _ => return Err(error),
            }
            report.tables.clear();
            writer.release();
        };

        options.cancel.check()?;
        let base = unpublished.into_inner().base;
        let is_unchanged = |manifest: &&Manifest| {
            manifest.model == self.model
                && manifest.tables.keys().eq(tables.keys())
                && manifest.tables.values().zip(tables.values()).all(|(old, new)| reads_alike(old, new))
        };
        if let Some(published) = published.filter(is_unchanged) {
            tables.retain(|name, table| published.tables[name] != *table);
            return writer.save_unpublished(&Unpublished { base, checked: tables, interrupted: Tables::new() });
        }
        writer.settle_version(&mut tables)?;
        options.cancel.check()?;
        writer.commit(&Manifest {
            number: base + 1,
            created_at: (self.clock)(),
            restores: None,
            model: self.model.clone(),
            tables,
        })?;
        report.version = Some(base + 1);
        Ok(())
    }
}

fn warn(options: &RefreshOptions, report: &mut RefreshReport, warning: String) {
    if !report.warnings.contains(&warning) {
        options.tell(Event::Warning(&warning));
        report.warnings.push(warning);
    }
}

/// One try at all tables, on one set of snapshots.
struct Attempt<'a> {
    refresher: &'a Refresher,
    shared: Shared<'a>,
    unpublished: &'a Mutex<Unpublished>,
}

impl Attempt<'_> {
    fn run<'p>(
        &self,
        prepared: &[Prepared<'p>],
        before: &Tables,
        position: &mut Position<'p>,
        report: &mut RefreshReport,
    ) -> Result<Tables> {
        let Shared { writer, options, .. } = self.shared;
        let mut tables = before.clone();
        for prepared in prepared {
            let (name, started) = (prepared.plan.name, Instant::now());
            *position = Some(name);
            options.tell(Event::Table(name));
            let checkpoint = |finished: &Table| {
                let mut unpublished = self.unpublished.lock();
                unpublished.interrupted.insert(name.to_owned(), finished.clone());
                writer.save_unpublished(&unpublished)
            };
            let interrupted = self.unpublished.lock().interrupted.get(name).cloned();
            let apply =
                apply_of(&prepared.plan, &self.refresher.model.sources[&prepared.plan.definition.source], options.load);
            let mut refreshed =
                Work::new(self.shared, prepared, interrupted, &checkpoint).run(apply).map_err(in_table(name))?;
            refreshed
                .warnings
                .into_iter()
                .for_each(|warning| warn(options, report, format!("table `{name}`: {warning}")));
            tables.insert(name.to_owned(), refreshed.table);
            if writer.is_crowded() {
                writer.settle(tables.values_mut().flat_map(Table::segments_mut))?;
                writer.release();
            }
            refreshed.report.seconds = started.elapsed().as_micros() as f64 / 1e6;
            report.tables.push(refreshed.report);
        }
        Ok(tables)
    }
}
