//! The archive is often the only copy: the stops before its rows are lost.

use std::sync::Arc;

use tidemill_model::calendar::DateRange;
use tidemill_model::window::{Span, Window};
use tidemill_model::{ArchiveDeletes, Error, ErrorKind, Result, find_column};
use tidemill_storage::Files;
use tidemill_storage::manifest::{Partition, Table};

use crate::frozen::Frozen;
use crate::keys::{Keys, namesake};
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
    let is_only_copy = !table.definition.is_derived() || Frozen::of(table).until().is_some();
    let Some(window) = table.window.filter(|_| is_only_copy) else { return Ok(()) };
    if start > window.archive_grain.shift(window.archive_start, 1) && rows * 2 > table.rows() {
        return Err(stop(format!("{how} would drop {rows} of its {} rows", table.rows())));
    }
    Ok(())
}

pub(crate) fn check_removal(table: &Table) -> Result<()> {
    check_drop(table, chrono::NaiveDate::MAX, archived(table).map(Partition::rows).sum(), "removing it from the model")
}

/// Stops before the window's move drops most of the table. It needs nothing from the source.
pub(crate) fn check_move(previous: &Table, window: &Window, files: &Arc<Files>) -> Result<()> {
    let Some((axis, before)) = Axis::of(previous)?.zip(previous.window) else { return Ok(()) };
    let dropped = axis.ranges(&[Span::Dates(DateRange { start: before.archive_start, end: window.archive_start })]);
    let rows = Stored::new(files, &previous.columns).count(previous.segments(), &dropped)?;
    check_drop(previous, window.archive_start, rows, &format!("starting the archive at {}", window.archive_start))
}

impl Work<'_> {
    /// The keys that a reloaded partition had, and that the table now has nowhere.
    fn lost_keys(&self, previous: &Table, old: &Partition) -> Result<u64> {
        let key = |table: &Table| {
            table.key.iter().map(|column| (*column, table.columns[*column].clone())).collect::<Vec<_>>()
        };
        if self.table.key.is_empty() || key(previous) != key(&self.table) {
            return Ok(0);
        }
        let Some(gone) = Keys::of(&self.keys_beyond(&old.segments, namesake(&self.table.partitions, old))?)? else {
            return Ok(0);
        };
        Ok(gone.ids.len().saturating_sub(self.locate(&gone, |_| true)?.len()) as u64)
    }

    /// The rows that an archived partition had, and those that the table now has for its days.
    fn counts(&self, previous: &Table, old: &Partition) -> Result<(u64, u64)> {
        let alike = |axis: &Axis| {
            let was = &axis.columns[axis.column];
            let column = find_column(&self.table.columns, &was.name).ok()?;
            let kind = &self.table.columns[column].kind;
            let is_alike = (kind.is_moment() && was.kind.is_moment()) || (kind.is_integer() && was.kind.is_integer());
            is_alike.then(|| Axis { columns: self.table.columns.clone(), column, zone: axis.zone })
        };
        let axes = Axis::of(previous)?.and_then(|axis| Some((alike(&axis)?, axis)));
        let (Span::Dates(mut days), Some((new_axis, old_axis))) = (old.span, axes) else {
            // Without days to go by, a shortfall of the whole table is laid to each partition in turn.
            let archive: u64 = archived(previous).map(Partition::rows).sum::<u64>().max(old.rows());
            return Ok((old.rows(), old.rows().saturating_sub(archive.saturating_sub(self.table.rows()))));
        };
        days.start = days.start.max(self.plan.window.map_or(days.start, |window| window.archive_start));
        let before = Stored::new(&self.writer.files, &previous.columns)
            .count(&old.segments, &old_axis.ranges(&[Span::Dates(days)]))?;
        Ok((before, self.stored.count(self.table.segments(), &new_axis.ranges(&[Span::Dates(days)]))?))
    }

    /// Stops if the table, as it now is, lacks archived rows that it had.
    pub fn guard_archive(&self) -> Result<()> {
        let Some(previous) = self.plan.previous.filter(|_| !self.options.discard_archive) else { return Ok(()) };
        self.guard_reused_keys(previous)?;
        if self
            .plan
            .definition
            .incremental
            .as_ref()
            .is_some_and(|policy| policy.archive_deletes == ArchiveDeletes::Follow)
        {
            return Ok(());
        }
        // Only a full load is meant to cost a watermark table its purged rows.
        let is_repaired = self.plan.partial == Some("repair") && self.plan.definition.watermark.is_some();
        let (kept, start) = (self.plan.spans(Treatment::Keep), self.plan.window.map(|window| window.archive_start));
        let is_reloaded = |old: &&Partition| {
            (is_repaired || previous.is_archive(&old.span))
                && kept.binary_search(&old.span).is_err()
                && old.span.dates().is_none_or(|days| Some(days.end) > start)
        };
        let mut losses = Vec::new();
        for old in previous.partitions.iter().filter(is_reloaded) {
            let (before, after) = self.counts(previous, old)?;
            // New rows can make up the count of purged ones.
            let lost = if after < before || before < old.rows() {
                before.saturating_sub(after)
            } else {
                self.lost_keys(previous, old)?
            };
            losses.extend((lost > 0).then(|| (lost, format!("{lost} of the {before} in {}", old.span))));
        }
        let (lost, shown): (Vec<u64>, Vec<String>) = losses.into_iter().unzip();
        if lost.is_empty() {
            return Ok(());
        }
        Err(stop(format!(
            "{} archived rows would be lost, since the source no longer gives them ({})",
            lost.iter().sum::<u64>(),
            first_few(&shown)
        )))
    }

    /// A source that starts its keys again makes new rows look like old ones whose date has moved. But a row
    /// cannot move out of a period that the source has purged.
    fn guard_reused_keys(&self, previous: &Table) -> Result<()> {
        let moves: Vec<(&Partition, u64)> =
            archived(previous).filter_map(|old| Some((old, *self.moved_out.get(&old.span)?))).collect();
        let (Some(axis), Some((last, _))) = (&self.axis, moves.last()) else { return Ok(()) };
        let moved: u64 = moves.iter().map(|(_, moved)| moved).sum();
        let remaining = |(old, moved): &(&Partition, u64)| old.rows().saturating_sub(*moved);
        let at_source = |spans: &[Span]| self.span_fingerprints(axis, spans, vec![axis.column]);
        let spans: Vec<Span> = moves.iter().map(|(old, _)| old.span).collect();
        let found = at_source(&spans)?;
        let purged = moves.iter().zip(&found).filter(|(own, found)| found.rows + WHOLESALE_ROWS_MIN <= remaining(own));
        let is_partly_purged = purged.map(|((_, moved), _)| moved).sum::<u64>() >= WHOLESALE_ROWS_MIN;
        let is_emptied = found.iter().all(|found| found.rows == 0)
            && (moved > 2 || moves.iter().map(remaining).sum::<u64>() >= WHOLESALE_ROWS_MIN);
        // One day that is given another date is an edit, if the source still has the days before it.
        let earlier: Vec<Span> = archived(previous).map(|old| old.span).filter(|span| *span < last.span).collect();
        let is_reused = is_partly_purged || (is_emptied && at_source(&earlier)?.iter().all(|found| found.rows == 0));
        if !is_reused {
            return Ok(());
        }
        Err(stop(format!(
            "{moved} archived rows (in {}) would be replaced by rows with the same keys and other dates; the source seems to reuse its keys",
            first_few(&spans.iter().map(Span::to_string).collect::<Vec<_>>())
        )))
    }
}

fn first_few(names: &[String]) -> String {
    const SHOWN_MAX: usize = 8;
    names[..names.len().min(SHOWN_MAX)].join(", ") + if names.len() > SHOWN_MAX { ", …" } else { "" }
}
