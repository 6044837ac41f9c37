//! The watermark rule: remember each range of the column that was read, and check it again by fingerprint.
//!
//! A load at noon reads marks up to 100, and remembers `..100`, `100..101` and the open `101..`. At one o'clock
//! the open range has gained rows, which are read; so has `..100`, from a late commit, and it is read again.
//! The first check from noon tomorrow on is the last for `..100`. The range of the mark itself stays for ties.

use chrono::TimeDelta;
use tidemill_model::zone::{MICROS_PER_DAY, MICROS_PER_SECOND};
use tidemill_model::{Apply, ColumnType, Result};
use tidemill_sources::{Predicate, Probe, Read, Relation};
use tidemill_storage::encoding::{BLOCK_ROWS, Picks};
use tidemill_storage::manifest::{Checked, Fingerprint, MarkRange, Table, Watermark};
use tidemill_storage::row_id::{RowIdMap, row_ids};
use tidemill_storage::values::optional_ints;

use crate::keys::Place;
use crate::load::PARALLEL_ROWS_MIN;
use crate::ranges::{Interval, Ranges, UNBOUNDED};
use crate::table::{Work, hashed_with};

/// A large load is remembered in parts of about this many blocks, so that a late row costs only its part.
const BLOCKS_PER_RANGE: usize = 32;
const RANGES_MAX: usize = 400;
/// Changed ranges are read together up to this many rows.
const REREAD_ROWS_MAX: u64 = 1 << 20;

/// What the rule is applied to.
pub(crate) struct Marked {
    pub column: usize,
    /// The days outside the refresh window, when the rule follows edits to an archive.
    pub scope: Option<Ranges>,
    pub apply: Apply,
}

impl Marked {
    pub fn within_scope(&self, marks: &Ranges) -> Predicate {
        marks.predicate().and(self.scope.as_ref().map_or(Predicate::ALWAYS, Ranges::predicate))
    }

    /// A probe whose buckets are `intervals`, which adjoin, and then NULL.
    fn probe(&self, relation: &Relation, intervals: &[Interval], with_nulls: bool) -> Probe {
        let marks = Ranges::new(
            &relation.columns,
            self.column,
            intervals.iter().copied().map(Some).chain(with_nulls.then_some(None)),
        );
        let cuts = intervals.iter().skip(1).map(|(from, _)| *from).collect();
        Probe {
            filter: self.within_scope(&marks),
            column: self.column,
            cuts,
            hashed: hashed_with(relation, self.column),
            is_large: false,
        }
    }

    /// The probe that checks every remembered range.
    pub fn probe_of(&self, relation: &Relation, watermark: &Watermark) -> Probe {
        let rows: u64 = watermark.ranges.iter().map(|range| range.checked.fingerprint.rows).sum();
        Probe { is_large: rows >= PARALLEL_ROWS_MIN, ..self.probe(relation, &intervals(&watermark.ranges), true) }
    }
}

/// The marks above all that has been read.
pub(crate) fn unread(relation: &Relation, column: usize, watermark: &Watermark) -> Ranges {
    Ranges::new(&relation.columns, column, [Some(intervals(&watermark.ranges).pop().unwrap_or(UNBOUNDED))])
}

/// The marks that are still checked, with those above them and NULL.
pub(crate) fn remembered(relation: &Relation, column: usize, watermark: &Watermark) -> Ranges {
    Ranges::new(&relation.columns, column, intervals(&watermark.ranges).into_iter().map(Some).chain([None]))
}

fn intervals(ranges: &[MarkRange]) -> Vec<Interval> {
    let ends = ranges.iter().skip(1).map(|next| next.from.unwrap_or(i64::MIN)).chain([i64::MAX]);
    ranges.iter().map(|range| range.from.unwrap_or(i64::MIN)).zip(ends).collect()
}

impl Work<'_> {
    fn marks(&self, column: usize, parts: impl IntoIterator<Item = Option<Interval>>) -> Ranges {
        Ranges::new(&self.table.columns, column, parts)
    }

    /// The stored stamps that are too close to the source's clock to prove that their row has not changed again,
    /// with their partitions. A stamp in whole seconds is taken to have that resolution, whatever its column has.
    pub fn fresh_stamps(&self, column: usize) -> Result<Vec<(usize, i64)>> {
        let Some(clock) = self.relation.clock_as(column) else { return Ok(Vec::new()) };
        let coarsest = if self.table.columns[column].kind == ColumnType::Date { 1 } else { MICROS_PER_SECOND };
        let resolution = |stamp: i64| {
            std::iter::successors(Some(coarsest), |unit| Some(unit / 10)).find(|unit| stamp % unit == 0).unwrap_or(1)
        };
        let (near, mut fresh) = (self.marks(column, [Some((clock - coarsest, clock + coarsest))]), Vec::new());
        for (at, partition) in self.table.partitions.iter().enumerate() {
            for segment in &partition.segments {
                self.stored.values(segment, &near, |stamp| {
                    fresh.extend(
                        stamp.filter(|stamp| (stamp - clock).abs() < resolution(*stamp)).map(|stamp| (at, stamp)),
                    );
                })?;
            }
        }
        Ok(fresh)
    }

    /// The greatest stored value from `from` on that has not passed the source's clock.
    fn greatest_mark(&self, column: usize, from: i64) -> Result<Option<i64>> {
        let limit = self.relation.clock_as(column).unwrap_or(i64::MAX - 2);
        let (candidates, mut greatest) = (self.marks(column, [Some((from, limit + 1))]), None);
        for segment in self.table.segments() {
            match segment.chunks[column].bounds {
                Some((_, max)) if max <= limit => greatest = greatest.max(Some(max).filter(|max| *max >= from)),
                _ => self.stored.values(segment, &candidates, |value| greatest = greatest.max(value))?,
            }
        }
        Ok(greatest)
    }

    /// Values that cut the stored marks within `interval` into parts of about equal size.
    fn even_cuts(&self, column: usize, interval: Interval) -> Result<Vec<i64>> {
        let (within, mut sample) = (self.marks(column, [Some(interval)]), Vec::new());
        for segment in self
            .table
            .segments()
            .filter(|segment| segment.rows as usize > BLOCK_ROWS && within.may_meet(&segment.chunks[column]))
        {
            let firsts = Picks::of_rows(&(0..segment.rows).step_by(BLOCK_ROWS).collect::<Vec<_>>());
            sample.extend(optional_ints(&self.stored.reader(segment).chunk(column)?.decode(&firsts)?)?.flatten());
        }
        sample.retain(|value| within.holds(Some(*value)));
        sample.sort_unstable();
        let step = BLOCKS_PER_RANGE.max(sample.len().div_ceil(RANGES_MAX / 2));
        Ok(sample.into_iter().skip(step).step_by(step).collect())
    }

    /// Moves the mark up to what is now stored, by cutting the open range. Returns the new ranges and,
    /// if it had to ask the source, the fingerprint of the NULLs.
    fn cut_open_range(
        &self,
        marked: &Marked,
        open: MarkRange,
        is_known: bool,
    ) -> Result<(Vec<MarkRange>, Fingerprint)> {
        let mut from = open.from.unwrap_or(i64::MIN);
        let mark = self.greatest_mark(marked.column, from)?;
        let mut cuts = Vec::new();
        if let Some(mark) = mark {
            if marked.scope.is_some() && !is_known && self.table.columns[marked.column].kind.is_moment() {
                // A late commit is stamped within `lookback` of the newest stamp, so older archived rows need no checks.
                let lookback = self.plan.definition.lookback().as_micros() as i64;
                let is_date = self.table.columns[marked.column].kind == ColumnType::Date;
                from = mark.saturating_sub(if is_date { lookback / MICROS_PER_DAY + 1 } else { lookback });
            }
            cuts = self.even_cuts(marked.column, (from, mark))?;
            cuts.extend([mark, mark + 1]);
        } else if is_known {
            return Ok((vec![open], Fingerprint::default()));
        }
        cuts.insert(0, from);
        cuts.dedup();
        let range =
            |from: &i64| MarkRange { from: Some(*from).filter(|from| *from > i64::MIN), read_at: self.now, ..open };
        let mut ranges: Vec<MarkRange> = cuts.iter().map(range).collect();
        if is_known && open.checked.fingerprint.rows == 0 {
            return Ok((ranges, Fingerprint::default()));
        }
        let found = self.relation.fingerprints(&marked.probe(self.relation, &intervals(&ranges), !is_known))?;
        ranges.iter_mut().zip(&found).for_each(|(range, found)| range.checked.fingerprint = *found);
        Ok((ranges, found[found.len() - 1]))
    }

    /// Keeps the ranges that hold a fresh stamp open for another read.
    fn set_watermark(&mut self, marked: &Marked, mut watermark: Watermark) -> Result<()> {
        let in_scope =
            |partition: usize| marked.scope.is_none() || self.table.is_archive(&self.table.partitions[partition].span);
        for (_, stamp) in self.fresh_stamps(marked.column)?.into_iter().filter(|(partition, _)| in_scope(*partition)) {
            let range = watermark.ranges.iter_mut().rfind(|range| range.from <= Some(stamp));
            range.into_iter().for_each(|range| range.checked.complete = false);
        }
        self.table.watermark = Some(watermark);
        Ok(())
    }

    /// Starts the rule. Rows that were not just read are first brought level with the source.
    pub fn start_watermark(&mut self, marked: &Marked, is_just_read: bool) -> Result<()> {
        let checked = Checked { fingerprint: Fingerprint::default(), complete: true };
        if !is_just_read {
            let unread = Checked { complete: false, ..checked };
            return self.advance_watermark(
                marked,
                Watermark { ranges: vec![MarkRange { from: None, read_at: self.now, checked: unread }], nulls: unread },
                None,
            );
        }
        let (ranges, nulls) =
            self.cut_open_range(marked, MarkRange { from: None, read_at: self.now, checked }, false)?;
        self.set_watermark(marked, Watermark { ranges, nulls: Checked { fingerprint: nulls, ..checked } })
    }

    /// The fingerprints of `table`'s rows within `marks`, in the buckets of `probe`.
    fn stored_fingerprints(
        &self,
        table: &Table,
        marked: &Marked,
        probe: &Probe,
        marks: &Ranges,
    ) -> Result<Vec<Fingerprint>> {
        let in_scope =
            table.partitions.iter().filter(|partition| marked.scope.is_none() || table.is_archive(&partition.span));
        self.fingerprints(&in_scope.flat_map(|partition| &partition.segments).collect::<Vec<_>>(), probe, Some(marks))
    }

    fn reread(&mut self, marked: &Marked, parts: &[Option<Interval>]) -> Result<bool> {
        let marks = self.marks(marked.column, parts.iter().copied());
        if self.table.key.is_empty() {
            return self.fetch_and_match(&marks, marked.apply);
        }
        let left_out = self.fetch_and_upsert(marked.within_scope(&marks), marked.apply)?;
        Ok((marked.scope.is_none() && parts.contains(&None) && self.drop_deleted_nulls(marked)?) || left_out)
    }

    /// A row without a mark has nothing to be judged purged by, so its deletion is followed.
    /// Returns whether one was left out.
    fn drop_deleted_nulls(&mut self, marked: &Marked) -> Result<bool> {
        let (nulls, mut unseen) = (self.marks(marked.column, [None]), RowIdMap::default());
        for (at, segment) in self.table.partitions[0].segments.iter().enumerate() {
            self.stored.scan(segment, &self.table.key, Some(&nulls), |batch, rows| {
                unseen.extend(row_ids(batch.columns())?.into_iter().zip(rows.into_iter().map(|row| Place {
                    partition: 0,
                    segment: at,
                    row,
                })));
                Ok(())
            })?;
        }
        let keys = Read::new(self.table.key.clone(), nulls.predicate());
        self.relation.read(&keys, &self.options.cancel, &mut |batch| {
            row_ids(batch.columns()).map(|ids| ids.iter().for_each(|id| _ = unseen.remove(id)))
        })?;
        let mut gone: Vec<Place> = unseen.into_values().collect();
        gone.sort_unstable();
        if marked.apply == Apply::AddAndUpdate {
            self.delete(&std::mem::take(&mut gone))?;
        }
        Ok(!gone.is_empty())
    }

    /// Reads what is new or has changed in the remembered ranges, and moves the mark.
    /// `found` is the answer to [`Marked::probe_of`], if it has been asked already.
    pub fn advance_watermark(
        &mut self,
        marked: &Marked,
        watermark: Watermark,
        found: Option<Vec<Fingerprint>>,
    ) -> Result<()> {
        let probe = marked.probe_of(self.relation, &watermark);
        let Watermark { mut ranges, mut nulls } = watermark;
        let parts: Vec<Option<Interval>> = intervals(&ranges).into_iter().map(Some).chain([None]).collect();
        let found = found.map_or_else(|| self.relation.fingerprints(&probe), Ok)?;
        let open = ranges.len() - 1;
        let mut states: Vec<&mut Checked> =
            ranges.iter_mut().map(|range| &mut range.checked).chain([&mut nulls]).collect();
        let must_complete = |state: &Checked| !state.complete && marked.apply == Apply::AddAndUpdate;
        let changed: Vec<usize> =
            (0..parts.len()).filter(|at| states[*at].fingerprint != found[*at] || must_complete(states[*at])).collect();
        // The open range goes first: an update raises a row's mark, and once that is applied its old range agrees again.
        let (first, rest): (Vec<usize>, Vec<usize>) = changed.iter().partition(|at| **at == open);
        for stage in [first, rest] {
            let marks = |some: &[usize]| self.marks(marked.column, some.iter().map(|at| parts[*at]));
            let stored = self.stored_fingerprints(&self.table, marked, &probe, &marks(&stage))?;
            let mut differing: Vec<usize> =
                stage.iter().copied().filter(|at| stored[*at] != found[*at] || must_complete(states[*at])).collect();
            // Purged rows, and those outside the window, keep the two apart for good. It is enough that both changed alike.
            if let Some(base) = self.plan.base().filter(|base| base.columns == self.table.columns) {
                let before = self.stored_fingerprints(base, marked, &probe, &marks(&differing))?;
                differing.retain(|at| {
                    states[*at].fingerprint + stored[*at] != found[*at] + before[*at] || must_complete(states[*at])
                });
            }
            while !differing.is_empty() {
                let mut rows = 0;
                let fitting = differing.iter().take_while(|at| {
                    let fits = rows < REREAD_ROWS_MAX;
                    rows += found[**at].rows;
                    fits
                });
                let together: Vec<usize> = differing.drain(..fitting.count()).collect();
                let left_out = self.reread(marked, &together.iter().map(|at| parts[*at]).collect::<Vec<_>>())?;
                together.into_iter().for_each(|at| states[at].complete = !left_out);
            }
            stage.into_iter().for_each(|at| states[at].fingerprint = found[at]);
        }

        if let Some(open) = ranges.pop() {
            let cut = self.cut_open_range(marked, open, true)?.0;
            // Ties with the old mark could begin until the mark moved, which is now.
            ranges.last_mut().filter(|_| cut.len() > 1).into_iter().for_each(|old_mark| old_mark.read_at = self.now);
            ranges.extend(cut);
        }
        let lookback = TimeDelta::from_std(self.plan.definition.lookback()).unwrap_or(TimeDelta::MAX);
        let closed =
            ranges.iter().take_while(|range| range.checked.complete && self.now - range.read_at >= lookback).count();
        ranges.drain(..closed.min(ranges.len().saturating_sub(2)));
        while ranges.len() > RANGES_MAX {
            let pair_rows = |at: &usize| ranges[*at].checked.fingerprint.rows + ranges[at + 1].checked.fingerprint.rows;
            let lightest = (0..ranges.len() - 3).min_by_key(pair_rows).unwrap_or(0);
            let MarkRange { read_at, checked, .. } = ranges.remove(lightest + 1);
            let into = &mut ranges[lightest];
            into.read_at = read_at;
            into.checked = Checked {
                fingerprint: into.checked.fingerprint + checked.fingerprint,
                complete: into.checked.complete && checked.complete,
            };
        }
        self.set_watermark(marked, Watermark { ranges, nulls })
    }
}
