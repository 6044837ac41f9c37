//! The archive is often the only copy: the stops before its rows are lost.

use tidemill_model::calendar::DateRange;
use tidemill_model::window::Span;
use tidemill_model::{ArchiveDeletes, Error, ErrorKind, Result, find_column};
use tidemill_sources::Probe;
use tidemill_storage::manifest::{Partition, Table};

use crate::plan::Treatment;
use crate::ranges::Axis;
use crate::stored::Stored;
use crate::table::Work;

/// Fewer moved rows are an edit, however small their partition is.
const WHOLESALE_ROWS_MIN: u64 = 10;

fn stop(what: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::WouldLoseArchive,
        format!("{what}. Nothing was changed; to go on and lose them, add --discard-archive"),
    )
}

fn archived(table: &Table) -> impl Iterator<Item = &Partition> {
    table.partitions.iter().filter(|partition| table.is_archive(&partition.span))
}

/// Stops before `table` loses the days before `start`, if those are more than one period and most of its rows.
fn check_drop(table: &Table, start: chrono::NaiveDate, rows: u64, how: &str) -> Result<()> {
    let Some(window) = table.window else { return Ok(()) };
    if start > window.archive_grain.shift(window.archive_start, 1) && rows * 2 > table.rows() {
        return Err(stop(format!("{how} would drop {rows} of its {} rows", table.rows())));
    }
    Ok(())
}

pub(crate) fn check_removal(table: &Table) -> Result<()> {
    check_drop(table, chrono::NaiveDate::MAX, archived(table).map(Partition::rows).sum(), "removing it from the model")
}

impl Work<'_> {
    fn previous_axis(&self, previous: &Table) -> Option<Axis> {
        let column = find_column(&previous.columns, &previous.definition.incremental.as_ref()?.column).ok()?;
        Some(Axis { columns: previous.columns.clone(), column, zone: previous.model_zone })
    }

    /// Stops before the window's move drops most of the table. It needs nothing from the source.
    pub fn guard_drop(&self) -> Result<()> {
        let (Some(previous), Some(window), false) =
            (self.plan.previous, self.plan.window, self.options.discard_archive)
        else {
            return Ok(());
        };
        let Some((axis, before)) = self.previous_axis(previous).zip(previous.window) else { return Ok(()) };
        let dropped = axis.ranges(&[Span::Dates(DateRange { start: before.archive_start, end: window.archive_start })]);
        let rows = Stored::new(&self.writer.files, &previous.columns).count(previous.segments(), &dropped)?;
        check_drop(previous, window.archive_start, rows, &format!("starting the archive at {}", window.archive_start))
    }

    /// Stops if the table, as it now is, lacks archived rows that it had.
    pub fn guard_archive(&self) -> Result<()> {
        let Some(previous) = self.plan.previous.filter(|_| !self.options.discard_archive) else { return Ok(()) };
        if self.plan.partial.is_some()
            && self.plan.definition.watermark.is_some()
            && self.table.rows() < previous.rows()
        {
            return Err(stop(format!(
                "reloading it would leave {} of its {} rows",
                self.table.rows(),
                previous.rows()
            )));
        }
        self.guard_reused_keys(previous)?;
        let follows = self
            .plan
            .definition
            .incremental
            .as_ref()
            .is_some_and(|policy| policy.archive_deletes == ArchiveDeletes::Follow);
        let Some(old_axis) = self.previous_axis(previous).filter(|_| !follows) else { return Ok(()) };
        let old_column = &old_axis.columns[old_axis.column];
        let same_column = find_column(&self.table.columns, &old_column.name).ok().filter(|at| {
            let kind = &self.table.columns[*at].kind;
            (kind.is_moment() && old_column.kind.is_moment()) || (kind.is_integer() && old_column.kind.is_integer())
        });
        let Some(column) = same_column else {
            let (before, after) = (archived(previous).map(Partition::rows).sum::<u64>(), self.table.rows());
            return if after < before {
                Err(stop(format!("its archive holds {before} rows and would hold {after}")))
            } else {
                Ok(())
            };
        };
        let new_axis = Axis { columns: self.table.columns.clone(), column, ..old_axis.clone() };
        let (old_stored, kept) = (Stored::new(&self.writer.files, &previous.columns), self.plan.spans(Treatment::Keep));
        let mut losses = Vec::new();
        for partition in archived(previous).filter(|partition| kept.binary_search(&partition.span).is_err()) {
            let Span::Dates(mut days) = partition.span else { continue };
            days.start = days.start.max(self.plan.window.map_or(days.start, |window| window.archive_start));
            let before = old_stored.count(&partition.segments, &old_axis.ranges(&[Span::Dates(days)]))?;
            let after = self.stored.count(self.table.segments(), &new_axis.ranges(&[Span::Dates(days)]))?;
            losses.extend(
                (after < before).then(|| (before - after, format!("{} from {before} to {after}", partition.span))),
            );
        }
        let (lost, shown): (Vec<u64>, Vec<String>) = losses.into_iter().unzip();
        if lost.is_empty() {
            return Ok(());
        }
        let more = if shown.len() > 8 { ", …" } else { "" };
        Err(stop(format!(
            "the source gives fewer rows than the archive holds, so {} archived rows would be lost ({}{more})",
            lost.iter().sum::<u64>(),
            shown[..shown.len().min(8)].join(", ")
        )))
    }

    /// A source that starts its keys again makes new rows look like old ones whose date has moved.
    fn guard_reused_keys(&self, previous: &Table) -> Result<()> {
        let Some(axis) = &self.axis else { return Ok(()) };
        let moves =
            || archived(previous).filter_map(|partition| Some((partition, *self.moved_out.get(&partition.span)?)));
        let moved: u64 = moves().map(|(_, moved)| moved).sum();
        let in_all: u64 = moves().map(|(partition, _)| partition.rows()).sum();
        let mut is_wholesale = (moved >= WHOLESALE_ROWS_MIN && moved * 2 > in_all)
            || (moved > 2 && moved == archived(previous).map(Partition::rows).sum::<u64>())
            || moves().any(|(partition, moved)| moved >= WHOLESALE_ROWS_MIN && moved * 2 > partition.rows());
        // A row cannot move out of a period that the source has purged.
        let remaining: Vec<Span> = moves()
            .filter(|(partition, moved)| partition.rows() >= moved + WHOLESALE_ROWS_MIN)
            .map(|(partition, _)| partition.span)
            .collect();
        if !is_wholesale && !remaining.is_empty() {
            let probe = Probe {
                filter: axis.ranges(&remaining).predicate(),
                column: axis.column,
                cuts: Vec::new(),
                hashed: vec![axis.column],
                is_large: false,
            };
            is_wholesale = self.relation.fingerprints(&probe)?.iter().all(|found| found.rows == 0);
        }
        if !is_wholesale {
            return Ok(());
        }
        let names: Vec<String> = moves().take(8).map(|(partition, _)| partition.span.to_string()).collect();
        Err(stop(format!(
            "{moved} archived rows (in {}) would be replaced by rows with the same keys and other dates; the source seems to reuse its keys",
            names.join(", ")
        )))
    }
}
