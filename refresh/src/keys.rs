//! Finding stored rows by key, and keeping a key unique across the table.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::util::display::array_value_to_string;
use tidemill_model::{Apply, Cancel, Error, ErrorKind, Result};
use tidemill_sources::{Predicate, Read};
use tidemill_storage::encoding::Picks;
use tidemill_storage::manifest::{Partition, Segment, Table};
use tidemill_storage::row_id::{RowId, RowIdMap, row_ids};
use tidemill_storage::values::to_ints;
use tidemill_storage::{SEGMENT_ROWS_MAX, parallel};

use crate::stored::{Stored, keep_rows};
use crate::table::Work;

/// Keys in one statement.
const LOOKUP_KEYS_MAX: usize = 50_000;
/// Keys that one pass of the uniqueness check holds.
const PASS_KEYS_MAX: u64 = 8 << 20;

/// A stored row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub partition: usize,
    pub segment: usize,
    pub row: u32,
}

/// Rows of key columns.
pub(crate) struct Keys {
    pub values: RecordBatch,
    pub ids: Vec<RowId>,
}

impl Keys {
    /// `None` if there are no rows.
    pub fn of(batches: &[RecordBatch]) -> Result<Option<Self>> {
        let Some(first) = batches.iter().find(|batch| batch.num_rows() > 0) else { return Ok(None) };
        let values = concat_batches(first.schema_ref(), batches).map_err(Error::bug)?;
        Ok(Some(Self { ids: row_ids(values.columns())?, values }))
    }

    pub fn keeping(&self, keep: impl Fn(usize) -> bool) -> Result<Option<Self>> {
        Self::of(&[keep_rows(&self.values, (0..self.ids.len()).map(keep))?])
    }

    pub fn positions(&self) -> RowIdMap<usize> {
        self.ids.iter().copied().zip(0..).collect()
    }
}

fn duplicate_key(table: &Table, values: &[ArrayRef], row: usize) -> Error {
    let names: Vec<&str> = table.key.iter().map(|column| table.columns[*column].name.as_str()).collect();
    let shown: Vec<String> = values.iter().map(|array| array_value_to_string(array, row).unwrap_or_default()).collect();
    Error::at_source(format!(
        "its key ({}) is not unique: {} has several rows with ({}); correct them, or change or remove `key`",
        names.join(", "),
        if table.definition.is_derived() { "its result" } else { "the source" },
        shown.join(", ")
    ))
}

fn passes_of(rows: u64, keys_max: u64) -> impl Iterator<Item = impl Fn(&RowId) -> bool> {
    let passes = rows.div_ceil(keys_max).next_power_of_two();
    (0..passes).map(move |pass| move |id: &RowId| (id >> 64) as u64 & (passes - 1) == pass)
}

/// Tests that divide the rows of `segments` into parts whose identities fit in memory.
pub(crate) fn passes(segments: &[Segment]) -> impl Iterator<Item = impl Fn(&RowId) -> bool + use<>> + use<> {
    passes_of(segments.iter().map(Segment::live_rows).sum(), PASS_KEYS_MAX / 4)
}

/// Fails if two rows of `segments` have one key.
pub(crate) fn confirm_unique(table: &Table, stored: &Stored, segments: &[&Segment], cancel: &Cancel) -> Result<()> {
    let each_batch = |visit: &mut dyn FnMut(&RecordBatch, Vec<RowId>) -> Result<()>| {
        segments.iter().try_for_each(|segment| {
            stored.scan(segment, &table.key, None, |batch, _| visit(&batch, row_ids(batch.columns())?))
        })
    };
    for is_in_pass in passes_of(segments.iter().map(|segment| segment.live_rows()).sum(), PASS_KEYS_MAX)
        .filter(|_| !table.key.is_empty())
    {
        cancel.check()?;
        let mut halves = Vec::new();
        each_batch(&mut |_, ids| {
            halves.extend(ids.into_iter().filter(&is_in_pass).map(|id| id as u64));
            Ok(())
        })?;
        halves.sort_unstable();
        let suspects: Vec<u64> = halves.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
        let mut seen = RowIdMap::default();
        if !suspects.is_empty() {
            each_batch(&mut |batch, ids| {
                let repeat = ids
                    .iter()
                    .position(|id| suspects.binary_search(&(*id as u64)).is_ok() && seen.insert(*id, ()).is_some());
                repeat.map_or(Ok(()), |row| Err(duplicate_key(table, batch.columns(), row)))
            })?;
        }
    }
    Ok(())
}

impl Work<'_> {
    /// The stored rows that have one of `keys`, each with the key's position, in the partitions that pass `searched`.
    pub fn locate(&self, keys: &Keys, searched: impl Fn(usize) -> bool) -> Result<Vec<(Place, usize)>> {
        let (mut wanted, mut found) = (keys.positions(), Vec::new());
        let leading = to_ints(keys.values.column(0)).filter(|_| keys.values.column(0).null_count() == 0);
        // Most old copies are recent, and a key that is found there need not be sought in the archive.
        for in_archive in [false, true] {
            let partitions = self.table.partitions.iter().enumerate();
            let partitions =
                partitions.filter(|(at, partition)| searched(*at) && self.was_archive(&partition.span) == in_archive);
            let segments: Vec<_> = partitions
                .flat_map(|(at, partition)| (0..partition.segments.len()).map(move |segment| (at, segment)))
                .collect();
            let hits = parallel::map(&segments, parallel::cores(), &self.options.cancel, |&(partition, at), _| {
                let segment = &self.table.partitions[partition].segments[at];
                let bounds = segment.chunks[self.table.key[0]].bounds.zip(leading.as_ref());
                let in_bounds =
                    |key: usize| bounds.is_none_or(|((min, max), leading)| (min..=max).contains(&leading[key]));
                let mut candidates = wanted.iter().filter(|(_, key)| in_bounds(**key)).map(|(id, _)| *id).peekable();
                // Past this many lookups, scanning the segment's keys is quicker.
                let is_worth_asking = wanted.len() < segment.rows as usize;
                let mut hits = Vec::new();
                if candidates.peek().is_some()
                    && (!is_worth_asking || self.stored.reader(segment).may_hold(candidates)?)
                {
                    self.stored.scan(segment, &self.table.key, None, |batch, rows| {
                        let known = row_ids(batch.columns())?
                            .into_iter()
                            .zip(rows)
                            .filter_map(|(id, row)| Some((row, *wanted.get(&id)?)));
                        hits.extend(known.map(|(row, key)| (Place { partition, segment: at, row }, key)));
                        Ok(())
                    })?;
                }
                Ok(hits)
            })?;
            for (place, key) in hits.into_iter().flatten() {
                wanted.remove(&keys.ids[key]);
                found.push((place, key));
            }
        }
        found.sort_unstable();
        Ok(found)
    }

    /// The identity of each row's values. `places` are in order.
    pub fn contents_at(&self, places: &[Place]) -> Result<Vec<RowId>> {
        let runs: Vec<&[Place]> =
            places.chunk_by(|a, b| (a.partition, a.segment) == (b.partition, b.segment)).collect();
        let ids = parallel::map(&runs, parallel::cores(), &self.options.cancel, |run, _| {
            let reader = self.stored.reader(&self.table.partitions[run[0].partition].segments[run[0].segment]);
            row_ids(&reader.decode(
                self.stored.all_columns(),
                &Picks::of_rows(&run.iter().map(|place| place.row).collect::<Vec<_>>()),
            )?)
        })?;
        Ok(ids.concat())
    }

    /// Reads the source's rows that have one of `keys` and pass `filter`.
    pub fn look_up(&self, keys: &Keys, columns: &[usize], filter: &Predicate) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        for start in (0..keys.ids.len()).step_by(LOOKUP_KEYS_MAX) {
            let some = keys.values.slice(start, LOOKUP_KEYS_MAX.min(keys.ids.len() - start));
            let filter = Predicate::In(self.table.key.clone(), some.columns().to_vec()).and(filter.clone());
            self.fetch_any(&Read::new(columns.iter().copied(), filter), &self.options.cancel, |batch| {
                batches.push(batch);
                Ok(())
            })?;
        }
        Ok(batches)
    }

    pub fn first_repeat(&self, keys: &Keys) -> Result<()> {
        let mut seen = RowIdMap::default();
        let repeat = keys.ids.iter().position(|id| seen.insert(*id, ()).is_some());
        repeat.map_or(Ok(()), |row| Err(duplicate_key(&self.table, keys.values.columns(), row)))
    }

    /// An old copy may be removed only if the source no longer has it. Where only the model says that the key
    /// is unique, the source is asked.
    pub fn confirm_unique_at_source(&self, keys: Option<Keys>) -> Result<()> {
        let Some(keys) = keys.filter(|_| !self.relation.key_is_enforced) else { return Ok(()) };
        let found = Keys::of(&self.look_up(&keys, &self.table.key, &Predicate::ALWAYS)?)?;
        found.map_or(Ok(()), |found| self.first_repeat(&found))
    }

    /// Checks a key that the source does not enforce.
    pub fn confirm_unique(&self, segments: &[&Segment]) -> Result<()> {
        if self.relation.key_is_enforced {
            Ok(())
        } else {
            confirm_unique(&self.table, &self.stored, segments, &self.options.cancel)
        }
    }

    /// The keys of `segments` that `others` lack. Damaged segments, which are being replaced, count as empty.
    pub fn keys_beyond(&self, segments: &[Segment], others: &[Segment]) -> Result<Vec<RecordBatch>> {
        let each_batch = |segments: &[Segment], visit: &mut dyn FnMut(&RecordBatch, Vec<RowId>) -> Result<()>| {
            segments.iter().try_for_each(|segment| {
                match self
                    .stored
                    .scan(segment, &self.table.key, None, |batch, _| visit(&batch, row_ids(batch.columns())?))
                {
                    Err(error) if error.kind() == ErrorKind::Damaged => Ok(()),
                    outcome => outcome,
                }
            })
        };
        let mut beyond = Vec::new();
        for is_in_pass in passes(others).filter(|_| segments != others) {
            let mut known = RowIdMap::default();
            each_batch(others, &mut |_, ids| {
                known.extend(ids.into_iter().filter(&is_in_pass).map(|id| (id, ())));
                Ok(())
            })?;
            each_batch(segments, &mut |batch, ids| {
                keep_rows(batch, ids.iter().map(|id| is_in_pass(id) && !known.contains_key(id)))
                    .map(|rows| beyond.push(rows))
            })?;
        }
        Ok(beyond)
    }

    /// Removes the copies that rows with `keys` have left in the partitions that pass `is_kept`.
    fn remove_old_copies(&mut self, keys: Option<Keys>, is_kept: impl Fn(usize) -> bool) -> Result<()> {
        let Some(keys) = keys else { return Ok(()) };
        let copies = self.locate(&keys, is_kept)?;
        let mut moved = vec![false; keys.ids.len()];
        copies.iter().for_each(|(_, key)| moved[*key] = true);
        self.confirm_unique_at_source(keys.keeping(|key| moved[key])?)?;
        let places: Vec<Place> = copies.into_iter().map(|(place, _)| place).collect();
        places.iter().for_each(|place| self.note_moved_out(place));
        self.delete(&places)
    }

    /// After the partitions at `reloaded` have replaced `old` ones: removes the old copies of rows that moved
    /// into them, and fetches the rows that moved out of them into others.
    pub fn follow_moves(&mut self, reloaded: &[usize], old: &[Partition]) -> Result<()> {
        let is_kept = |at: usize| reloaded.binary_search(&at).is_err();
        let kept: Vec<_> = self
            .table
            .partitions
            .iter()
            .enumerate()
            .filter(|(at, _)| is_kept(*at))
            .map(|(_, partition)| partition.span)
            .collect();
        let Some(axis) = self.axis.as_ref().filter(|_| !self.table.key.is_empty() && !kept.is_empty()) else {
            return Ok(());
        };
        let elsewhere = axis.ranges(&kept).predicate();
        let new: Vec<Partition> = reloaded.iter().map(|at| self.table.partitions[*at].clone()).collect();
        let went = parallel::map(old, parallel::cores(), &self.options.cancel, |own, _| {
            self.keys_beyond(&own.segments, namesake(&new, own))
        })?;
        let went = Keys::of(&went.concat())?;
        let mut vanished = went.as_ref().map(Keys::positions).unwrap_or_default();

        // All keys of a partition that is new have appeared, so they are taken a few segments at a time.
        let parts = new.iter().flat_map(|own| {
            let before = namesake(old, own);
            own.segments.chunks(if before.is_empty() { 1 } else { usize::MAX }).map(move |segments| (segments, before))
        });
        let (mut parts, mut came) = (parts.peekable(), Vec::new());
        while let Some((segments, before)) = parts.next() {
            came.extend(self.keys_beyond(segments, before)?);
            if parts.peek().is_none() || came.iter().map(RecordBatch::num_rows).sum::<usize>() >= SEGMENT_ROWS_MAX {
                let Some(came) = Keys::of(&std::mem::take(&mut came))? else { continue };
                let has_appeared: Vec<bool> = came.ids.iter().map(|id| vanished.remove(id).is_none()).collect();
                self.remove_old_copies(came.keeping(|key| has_appeared[key])?, is_kept)?;
            }
        }
        if let Some(vanished) =
            went.map(|went| went.keeping(|key| vanished.contains_key(&went.ids[key]))).transpose()?.flatten()
        {
            let rows = self.look_up(&vanished, &self.stored.all_columns(), &elsewhere)?;
            self.upsert(rows, Apply::AddAndUpdate)?;
        }
        Ok(())
    }
}

/// The segments of the partition among `others` that has the span of `own`.
pub(crate) fn namesake<'a>(others: &'a [Partition], own: &Partition) -> &'a [Segment] {
    others.iter().find(|other| other.span == own.span).map_or(&[], |other| &other.segments)
}
