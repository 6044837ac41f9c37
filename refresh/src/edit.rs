//! Changing single rows: old copies are marked deleted, and new ones go to small segments of their own.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use tidemill_model::{Apply, Result};
use tidemill_sources::{Predicate, Read};
use tidemill_storage::manifest::Segment;
use tidemill_storage::row_id::{RowIdMap, row_ids};
use tidemill_storage::values::{batch_of, optional_ints};

use crate::keys::{Keys, Place};
use crate::ranges::{Ranges, Router};
use crate::stored::{keep_rows, project};
use crate::table::Work;
use crate::write::{BUFFER_BYTES_MAX, SegmentWriter};

impl Work<'_> {
    fn router(&self) -> Router {
        let spans: Vec<_> = self.table.partitions.iter().map(|partition| partition.span).collect();
        self.axis.as_ref().map_or_else(|| Router::single(self.sort_column), |axis| Router::new(axis, &spans))
    }

    pub fn touch(&mut self, partition: usize) -> &mut Vec<Segment> {
        let partition = &mut self.table.partitions[partition];
        partition.proof = None;
        partition.refreshed_at = self.now;
        &mut partition.segments
    }

    fn append(&mut self, segments: Vec<(usize, Segment)>) {
        segments.into_iter().for_each(|(partition, segment)| self.touch(partition).push(segment));
    }

    pub fn note_moved_out(&mut self, place: &Place) {
        *self.moved_out.entry(self.table.partitions[place.partition].span).or_default() += 1;
    }

    /// `places` are in order.
    pub fn delete(&mut self, places: &[Place]) -> Result<()> {
        for run in places.chunk_by(|a, b| (a.partition, a.segment) == (b.partition, b.segment)) {
            let Place { partition, segment, .. } = run[0];
            let (stored, writer) = (self.stored.clone(), self.writer);
            stored.delete(&mut self.touch(partition)[segment], run.iter().map(|place| place.row).collect(), writer)?;
        }
        Ok(())
    }

    /// Puts each row in its partition, in place of the row with its key. A row outside the window only removes
    /// its old copy. Returns whether an update was left out.
    pub fn upsert(&mut self, batches: Vec<RecordBatch>, apply: Apply) -> Result<bool> {
        let key_batches = batches.iter().map(|batch| batch_of(project(batch, &self.table.key), batch.num_rows()));
        let Some(keys) = Keys::of(&key_batches.collect::<Result<Vec<_>>>()?)? else { return Ok(false) };
        self.first_repeat(&keys)?;
        let (router, mut targets, mut contents) = (self.router(), Vec::new(), Vec::new());
        for batch in &batches {
            contents.extend(row_ids(batch.columns())?);
            match router.column {
                Some(column) => targets.extend(optional_ints(batch.column(column))?.map(|value| router.route(value))),
                None => targets.resize(contents.len(), Some(0)),
            }
        }

        let copies = self.locate(&keys, |_| true)?;
        let old_contents = self.contents_at(&copies.iter().map(|(place, _)| *place).collect::<Vec<_>>())?;
        let (mut stale, mut replaces, mut left_out) = (Vec::new(), vec![false; targets.len()], false);
        for ((place, row), old_content) in copies.into_iter().zip(old_contents) {
            if old_content == contents[row] || apply == Apply::AddOnly {
                left_out |= old_content != contents[row];
                targets[row] = None;
                continue;
            }
            if targets[row] != Some(place.partition) {
                self.note_moved_out(&place);
            }
            replaces[row] = true;
            stale.push(place);
        }
        self.confirm_unique_at_source(keys.keeping(|row| replaces[row])?)?;
        self.delete(&stale)?;

        let mut writer = SegmentWriter::new(self.writer, &self.relation.key, &router);
        let mut targets = targets.into_iter();
        for batch in batches {
            writer.push(keep_rows(&batch, targets.by_ref().take(batch.num_rows()).map(|target| target.is_some()))?)?;
        }
        self.append(writer.finish()?);
        Ok(left_out)
    }

    /// Reads the rows that pass `filter`, and upserts them. Returns whether an update was left out.
    pub fn fetch_and_upsert(&mut self, filter: Predicate, apply: Apply) -> Result<bool> {
        // The rows are staged as segments, because applying them may need the connection that they arrive on.
        let router = Router::single(None);
        let mut staging = SegmentWriter::new(self.writer, &[], &router);
        let (mut batches, mut bytes) = (Vec::new(), 0);
        self.fetch(&Read::new(self.stored.all_columns(), filter), &self.options.cancel, |batch| {
            bytes += batch.get_array_memory_size();
            if bytes > BUFFER_BYTES_MAX / 2 {
                return staging.push(batch);
            }
            batches.push(batch);
            Ok(())
        })?;
        let staged = staging.finish()?.into_iter().map(|(_, segment)| segment).collect();
        Ok(self.upsert(batches, apply)? | self.upsert_segments(staged, apply)?)
    }

    /// As [`Self::upsert`], a segment at a time.
    pub fn upsert_segments(&mut self, segments: Vec<Segment>, apply: Apply) -> Result<bool> {
        let mut left_out = false;
        for segment in segments {
            let mut batches = Vec::new();
            self.stored.scan(&segment, &self.stored.all_columns(), None, |batch, _| {
                batches.push(batch);
                Ok(())
            })?;
            left_out |= self.upsert(batches, apply)?;
        }
        Ok(left_out)
    }

    /// Without a key: adds the source's rows within `marks` that are not stored yet, twin for twin. Stored rows that
    /// the source lacks were edited if as many rows with their mark are new, and go; else they were purged, and stay.
    /// Returns whether such a removal was left out.
    pub fn fetch_and_match(&mut self, marks: &Ranges, apply: Apply) -> Result<bool> {
        let columns = self.stored.all_columns();
        let mut unmatched = RowIdMap::<Vec<(Place, Option<i64>)>>::default();
        for (at, segment) in self.table.partitions[0].segments.iter().enumerate() {
            self.stored.scan(segment, &columns, Some(marks), |batch, rows| {
                let chosen =
                    self.companies.map(|companies| companies.holds(batch.column(companies.column))).transpose()?;
                let found =
                    row_ids(batch.columns())?.into_iter().zip(optional_ints(batch.column(marks.column))?).zip(rows);
                for (_, ((id, mark), row)) in
                    found.enumerate().filter(|(at, _)| chosen.as_ref().is_none_or(|chosen| chosen[*at]))
                {
                    unmatched.entry(id).or_default().push((Place { partition: 0, segment: at, row }, mark));
                }
                Ok(())
            })?;
        }
        // For each mark that is stored, the rows that were added less those that the source lacks.
        let mut balances: HashMap<i64, i64> =
            unmatched.values().flatten().filter_map(|(_, mark)| Some(((*mark)?, 0))).collect();
        let router = self.router();
        let mut writer = SegmentWriter::new(self.writer, &[], &router);
        self.fetch(&Read::new(columns, marks.predicate()), &self.options.cancel, |batch| {
            let is_new =
                row_ids(batch.columns())?.into_iter().map(|id| unmatched.get_mut(&id).and_then(Vec::pop).is_none());
            let new = keep_rows(&batch, is_new)?;
            optional_ints(new.column(marks.column))?
                .flatten()
                .for_each(|mark| _ = balances.entry(mark).and_modify(|balance| *balance += 1));
            writer.push(new)
        })?;
        unmatched
            .values()
            .flatten()
            .filter_map(|(_, mark)| *mark)
            .for_each(|mark| *balances.entry(mark).or_default() -= 1);
        let stale = unmatched.into_values().flatten().filter(|(_, mark)| mark.is_none_or(|mark| balances[&mark] >= 0));
        let mut stale: Vec<Place> = stale.map(|(place, _)| place).collect();
        stale.sort_unstable();
        if apply == Apply::AddAndUpdate {
            self.delete(&std::mem::take(&mut stale))?;
        }
        self.append(writer.finish()?);
        Ok(!stale.is_empty())
    }
}
