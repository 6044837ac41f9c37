//! Finding stored rows by key, and keeping a key unique across the table.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::util::display::array_value_to_string;
use tidemill_model::{Error, ErrorKind, Result};
use tidemill_sources::{Predicate, Read};
use tidemill_storage::encoding::Picks;
use tidemill_storage::manifest::{Partition, Segment};
use tidemill_storage::parallel;
use tidemill_storage::row_id::{RowId, RowIdMap, row_ids};
use tidemill_storage::values::to_ints;

use crate::stored::keep_rows;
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

impl Work<'_> {
    pub fn duplicate_key(&self, values: &[ArrayRef], row: usize) -> Error {
        let names: Vec<&str> = self.table.key.iter().map(|column| self.table.columns[*column].name.as_str()).collect();
        let shown: Vec<String> =
            values.iter().map(|array| array_value_to_string(array, row).unwrap_or_default()).collect();
        Error::at_source(format!(
            "its key ({}) is not unique: the source has several rows with ({}); correct them, or change or remove `key`",
            names.join(", "),
            shown.join(", ")
        ))
    }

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
            self.fetch(&Read::new(columns.iter().copied(), filter), &self.options.cancel, |batch| {
                batches.push(batch);
                Ok(())
            })?;
        }
        Ok(batches)
    }

    pub fn first_repeat(&self, keys: &Keys) -> Result<()> {
        let mut seen = RowIdMap::default();
        let repeat = keys.ids.iter().position(|id| seen.insert(*id, ()).is_some());
        repeat.map_or(Ok(()), |row| Err(self.duplicate_key(keys.values.columns(), row)))
    }

    /// An old copy may be removed only if the source no longer has it. Where only the model says that the key
    /// is unique, the source is asked.
    pub fn confirm_unique_at_source(&self, keys: Option<Keys>) -> Result<()> {
        let Some(keys) = keys.filter(|_| !self.relation.key_is_enforced) else { return Ok(()) };
        let found = Keys::of(&self.look_up(&keys, &self.table.key, &Predicate::ALWAYS)?)?;
        found.map_or(Ok(()), |found| self.first_repeat(&found))
    }

    /// Checks a key that the source does not enforce, in as many passes as keep memory bounded.
    pub fn confirm_unique(&self, segments: &[&Segment]) -> Result<()> {
        if self.table.key.is_empty() || self.relation.key_is_enforced {
            return Ok(());
        }
        let passes =
            segments.iter().map(|segment| segment.live_rows()).sum::<u64>().div_ceil(PASS_KEYS_MAX).next_power_of_two();
        let each_batch = |visit: &mut dyn FnMut(&RecordBatch, Vec<RowId>) -> Result<()>| {
            segments.iter().try_for_each(|segment| {
                self.stored.scan(segment, &self.table.key, None, |batch, _| visit(&batch, row_ids(batch.columns())?))
            })
        };
        for pass in 0..passes {
            self.options.cancel.check()?;
            let mut halves = Vec::new();
            each_batch(&mut |_, ids| {
                halves
                    .extend(ids.into_iter().filter(|id| (id >> 64) as u64 & (passes - 1) == pass).map(|id| id as u64));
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
                    repeat.map_or(Ok(()), |row| Err(self.duplicate_key(batch.columns(), row)))
                })?;
            }
        }
        Ok(())
    }

    /// The keys of `segments` that `others` lack. Damaged segments, which are being replaced, count as empty.
    fn keys_beyond(&self, segments: &[Segment], others: &[Segment]) -> Result<Vec<RecordBatch>> {
        let each_batch = |segments: &[Segment], visit: &mut dyn FnMut(RecordBatch) -> Result<()>| {
            segments.iter().try_for_each(|segment| {
                match self.stored.scan(segment, &self.table.key, None, |batch, _| visit(batch)) {
                    Err(error) if error.kind() == ErrorKind::Damaged => Ok(()),
                    outcome => outcome,
                }
            })
        };
        let (mut known, mut beyond) = (RowIdMap::default(), Vec::new());
        each_batch(others, &mut |batch| {
            row_ids(batch.columns()).map(|ids| known.extend(ids.into_iter().map(|id| (id, ()))))
        })?;
        each_batch(segments, &mut |batch| {
            beyond.push(keep_rows(&batch, row_ids(batch.columns())?.iter().map(|id| !known.contains_key(id)))?);
            Ok(())
        })?;
        Ok(beyond)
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
        let new: Vec<&Partition> = reloaded.iter().map(|at| &self.table.partitions[*at]).collect();
        let old: Vec<&Partition> = old.iter().collect();
        let beyond = |these: &[&Partition], those: &[&Partition]| {
            let batches = parallel::map(these, parallel::cores(), &self.options.cancel, |partition, _| {
                match those.iter().find(|other| other.span == partition.span) {
                    Some(other) if other.segments == partition.segments => Ok(Vec::new()),
                    other => self.keys_beyond(&partition.segments, other.map_or(&[], |other| &other.segments)),
                }
            });
            Keys::of(&batches?.concat())
        };
        let without = |keys: &Option<Keys>, others: &Option<Keys>| {
            let others = others.as_ref().map(Keys::positions).unwrap_or_default();
            keys.as_ref().map_or(Ok(None), |keys| keys.keeping(|at| !others.contains_key(&keys.ids[at])))
        };
        let (came, went) = (beyond(&new, &old)?, beyond(&old, &new)?);
        let (appeared, vanished) = (without(&came, &went)?, without(&went, &came)?);
        let elsewhere = axis.ranges(&kept).predicate();

        if let Some(appeared) = appeared {
            let copies = self.locate(&appeared, is_kept)?;
            let mut moved = vec![false; appeared.ids.len()];
            copies.iter().for_each(|(_, key)| moved[*key] = true);
            self.confirm_unique_at_source(appeared.keeping(|key| moved[key])?)?;
            let places: Vec<Place> = copies.into_iter().map(|(place, _)| place).collect();
            places.iter().for_each(|place| self.note_moved_out(place));
            self.delete(&places)?;
        }
        if let Some(vanished) = vanished {
            let rows = self.look_up(&vanished, &self.stored.all_columns(), &elsewhere)?;
            self.upsert(rows, tidemill_model::Apply::AddAndUpdate)?;
        }
        Ok(())
    }
}
