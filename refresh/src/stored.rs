//! Reading a stored table's rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use chrono_tz::Tz;
use tidemill_model::{Column, Error, Result, find_column};
use tidemill_storage::encoding::Picks;
use tidemill_storage::manifest::{Segment, Table};
use tidemill_storage::row_id::row_ids;
use tidemill_storage::values::{UTC, batch_of, cast_in_zone, optional_ints, schema};
use tidemill_storage::{Files, SegmentReader, Writer};

use crate::ranges::{Ranges, Router};
use crate::write::SegmentWriter;

const BLOCKS_PER_BATCH: usize = 32;
const LARGE_SEGMENT_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Stored {
    pub files: Arc<Files>,
    pub schema: SchemaRef,
    /// The types that scans give, which are wider than the stored ones once a learned type has grown.
    scanned: SchemaRef,
    zone: Tz,
}

/// A count of rows and the sum of their identities: equal for the same rows in any order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Content {
    pub rows: u64,
    sum: u128,
}

impl Content {
    pub fn add(&mut self, id: u128) {
        *self = Self { rows: self.rows + 1, sum: self.sum.wrapping_add(id) };
    }

    pub fn merge(&mut self, other: Self) {
        *self = Self { rows: self.rows + other.rows, sum: self.sum.wrapping_add(other.sum) };
    }
}

pub(crate) fn project(batch: &RecordBatch, columns: &[usize]) -> Vec<ArrayRef> {
    columns.iter().map(|column| Arc::clone(batch.column(*column))).collect()
}

pub(crate) fn keep_rows(batch: &RecordBatch, keep: impl IntoIterator<Item = bool>) -> Result<RecordBatch> {
    filter_record_batch(batch, &BooleanArray::from(keep.into_iter().collect::<Vec<_>>())).map_err(Error::bug)
}

impl Stored {
    pub fn new(files: &Arc<Files>, columns: &[Column]) -> Self {
        let schema = schema(columns, UTC);
        Self { files: Arc::clone(files), scanned: Arc::clone(&schema), schema, zone: Tz::UTC }
    }

    /// `zone` is what zoneless values mean.
    pub fn cast_to(self, columns: &[Column], zone: Tz) -> Self {
        Self { scanned: schema(columns, UTC), zone, ..self }
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.schema.fields().len()).collect()
    }

    pub fn reader(&self, segment: &Segment) -> SegmentReader {
        // Mapped pages count as memory in use, so large files stay mapped only while they are read.
        if segment.blob.len > LARGE_SEGMENT_BYTES {
            self.files.unmap();
        }
        SegmentReader::new(segment.clone(), Arc::clone(&self.files), Arc::clone(&self.schema))
    }

    /// Visits the live rows that lie `within` some ranges, with their row numbers.
    pub fn scan(
        &self,
        segment: &Segment,
        columns: &[usize],
        within: Option<&Ranges>,
        mut visit: impl FnMut(RecordBatch, Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        if within.is_some_and(|ranges| !ranges.may_meet(&segment.chunks[ranges.column])) {
            return Ok(());
        }
        let within = within.filter(|ranges| !ranges.covers(&segment.chunks[ranges.column]));
        let reader = self.reader(segment);
        let mut blocks: Vec<usize> = (0..reader.blocks()).collect();
        if let Some(ranges) = within.filter(|ranges| !ranges.takes_nulls_of(&segment.chunks[ranges.column]))
            && let Some(ints) = reader.chunk(ranges.column)?.ints()
        {
            blocks.retain(|block| ranges.meets(ints.bounds(*block).0, ints.bounds(*block).1));
        }
        for blocks in blocks.chunks(BLOCKS_PER_BATCH) {
            let mut picks = reader.pick_live(blocks.iter().copied())?;
            let mut rows = picks.rows();
            if let Some(ranges) = within {
                let mut values = optional_ints(&reader.chunk(ranges.column)?.decode(&picks)?)?;
                rows.retain(|_| ranges.holds(values.next().flatten()));
                picks = Picks::of_rows(&rows);
            }
            if !rows.is_empty() {
                let arrays = columns.iter().map(|column| {
                    let field = self.scanned.field(*column);
                    cast_in_zone(&reader.chunk(*column)?.decode(&picks)?, field.data_type(), self.zone)
                        .map_err(|error| Error::at_source(format!("column `{}`: {error}", field.name())))
                });
                visit(batch_of(arrays.collect::<Result<_>>()?, rows.len())?, rows)?;
            }
        }
        Ok(())
    }

    /// Visits one column's values `within` some ranges of it.
    pub fn values(&self, segment: &Segment, within: &Ranges, mut visit: impl FnMut(Option<i64>)) -> Result<()> {
        self.scan(segment, &[within.column], Some(within), |batch, _| {
            optional_ints(batch.column(0)).map(|values| values.for_each(&mut visit))
        })
    }

    pub fn count<'a>(&self, segments: impl IntoIterator<Item = &'a Segment>, within: &Ranges) -> Result<u64> {
        let mut count = 0;
        for segment in segments {
            if within.covers(&segment.chunks[within.column]) {
                count += segment.live_rows();
            } else {
                self.values(segment, within, |_| count += 1)?;
            }
        }
        Ok(count)
    }

    /// Marks more rows of `segment` as deleted.
    pub fn delete(&self, segment: &mut Segment, mut rows: Vec<u32>, writer: &Writer) -> Result<()> {
        if !rows.is_empty() {
            rows.extend(self.reader(segment).deleted()?.iter());
            rows.sort_unstable();
            segment.deleted = Some(writer.keep_deleted(rows)?);
        }
        Ok(())
    }

    pub fn content(&self, segments: &[Segment]) -> Result<Content> {
        let mut content = Content::default();
        for segment in segments {
            self.scan(segment, &self.all_columns(), None, |batch, _| {
                row_ids(batch.columns()).map(|ids| ids.into_iter().for_each(|id| content.add(id)))
            })?;
        }
        Ok(content)
    }

    pub fn verify(&self, segments: &[Segment]) -> Result<()> {
        segments.iter().try_for_each(|segment| self.reader(segment).verify())
    }

    /// Whether `old` is sound and holds just the rows of `new`.
    pub fn same_rows(&self, old: &[Segment], new: &[Segment]) -> Result<bool> {
        let rows = |segments: &[Segment]| segments.iter().map(Segment::live_rows).sum::<u64>();
        if rows(old) != rows(new) || self.verify(old).is_err() {
            return Ok(false);
        }
        let same_bytes = old.len() == new.len()
            && old.iter().zip(new).all(|(old, new)| old.deleted.is_none() && old.chunks == new.chunks);
        Ok(same_bytes || self.content(old)? == self.content(new)?)
    }
}

/// Reads a stored table's rows as other columns: matched by name, cast, and NULL where it has none.
pub(crate) struct Reshape {
    stored: Stored,
    schema: SchemaRef,
    /// For each column, the stored one.
    origins: Vec<Option<usize>>,
}

impl Reshape {
    pub fn new(files: &Arc<Files>, table: &Table, columns: &[Column]) -> Self {
        let origins: Vec<_> = columns.iter().map(|column| find_column(&table.columns, &column.name).ok()).collect();
        let mut cast = table.columns.clone();
        origins
            .iter()
            .zip(columns)
            .for_each(|(origin, column)| origin.iter().for_each(|at| cast[*at] = column.clone()));
        let stored = Stored::new(files, &table.columns).cast_to(&cast, table.source_zone.unwrap_or(table.model_zone));
        Self { stored, schema: schema(columns, UTC), origins }
    }

    pub fn changes_rows(&self) -> bool {
        self.stored.schema != self.schema
    }

    pub fn scan(
        &self,
        segment: &Segment,
        within: Option<&Ranges>,
        mut visit: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.stored.scan(segment, &Vec::from_iter(self.origins.iter().flatten().copied()), within, |batch, rows| {
            let mut read = batch.columns().iter();
            let arrays = self.origins.iter().zip(self.schema.fields()).map(|(origin, field)| {
                origin
                    .and_then(|_| read.next().cloned())
                    .unwrap_or_else(|| new_null_array(field.data_type(), rows.len()))
            });
            visit(batch_of(arrays.collect(), rows.len())?)
        })
    }

    /// Writes the live rows of `segments` anew.
    pub fn rewrite(
        &self,
        segments: &[Segment],
        writer: &Writer,
        key: &[usize],
        sort_column: Option<usize>,
    ) -> Result<Vec<Segment>> {
        let router = Router::single(sort_column);
        let mut writer = SegmentWriter::new(writer, key, &router);
        segments.iter().try_for_each(|segment| self.scan(segment, None, |batch| writer.push(batch)))?;
        Ok(writer.finish()?.into_iter().map(|(_, segment)| segment).collect())
    }
}
