//! Keeps a partition's segments few and full, and its stored types and key those of the table.

use tidemill_model::Result;
use tidemill_storage::manifest::{Segment, Table};
use tidemill_storage::parallel;

use crate::ranges::Router;
use crate::stored::Stored;
use crate::table::Work;
use crate::write::SegmentWriter;

/// A segment this large is not worth merging.
const FULL_ROWS: u64 = 128 << 10;
const FULL_BYTES: u64 = 16 << 20;
/// A small segment is merged with all smaller ones once they hold this share of its rows. So a partition
/// has a handful of small segments, and a row is rewritten a few dozen times at most.
const MERGE_PERCENT: u64 = 12;
/// A partition this small is always one segment, since each costs a little space and time of its own.
const TINY_ROWS: u64 = 1024;
const DELETED_PERCENT_MAX: u64 = 8;
/// Each thread holds a segment's rows.
const THREADS_MAX: usize = 4;

/// Splits segments into those that stay and those to rewrite together.
fn choose(segments: &[Segment]) -> (Vec<Segment>, Vec<Segment>) {
    let is_worn =
        |segment: &Segment| u64::from(segment.deleted_rows()) * 100 > u64::from(segment.rows) * DELETED_PERCENT_MAX;
    let is_small = |segment: &Segment| segment.live_rows() < FULL_ROWS && segment.blob.len < FULL_BYTES;
    let mut sizes: Vec<u64> = segments.iter().filter(|segment| is_small(segment)).map(Segment::live_rows).collect();
    sizes.sort_unstable();
    let (mut smaller, mut merge_up_to) = (0, None);
    for size in sizes {
        if smaller > 0 && (smaller * 100 >= size * MERGE_PERCENT || size < TINY_ROWS) {
            merge_up_to = Some(size);
        }
        smaller += size;
    }
    let worn_rows = segments.iter().filter(|segment| is_worn(segment)).map(Segment::live_rows).max();
    let merge_up_to = merge_up_to.max(worn_rows);
    segments
        .iter()
        .cloned()
        .partition(|segment| !is_worn(segment) && (!is_small(segment) || Some(segment.live_rows()) > merge_up_to))
}

impl Work<'_> {
    /// Writes the live rows of `segments` anew, with the table's key.
    fn rewrite(&self, segments: &[Segment], stored: &Stored) -> Result<Vec<Segment>> {
        let router = Router::single(self.sort_column);
        let mut writer = SegmentWriter::new(self.writer, &self.relation.key, &router);
        for segment in segments {
            stored.scan(segment, &stored.all_columns(), None, |batch, _| writer.push(batch))?;
        }
        Ok(writer.finish()?.into_iter().map(|(_, segment)| segment).collect())
    }

    /// Compacts the partitions that this refresh changed.
    pub fn compact(&mut self) -> Result<()> {
        let partitions = self.table.partitions.iter().enumerate().filter(|(_, partition)| self.has_changed(partition));
        let chosen: Vec<_> = partitions
            .map(|(at, partition)| (at, choose(&partition.segments)))
            .filter(|(_, (_, worn))| !worn.is_empty())
            .collect();
        let threads = parallel::cores().min(THREADS_MAX);
        let rewritten = parallel::map(&chosen, threads, &self.options.cancel, |(_, (_, worn)), _| {
            self.rewrite(worn, &self.stored)
        })?;
        for ((at, (kept, _)), new) in chosen.into_iter().zip(rewritten) {
            self.table.partitions[at].segments = [kept, new].concat();
        }
        Ok(())
    }

    /// `base` with the columns and the key that the table has now.
    pub fn conformed(&self, base: &Table) -> Result<Table> {
        let mut table = Table { columns: self.table.columns.clone(), key: self.table.key.clone(), ..base.clone() };
        let stored = Stored::new(&self.writer.files, &base.columns)
            .cast_to(&table.columns, table.source_zone.unwrap_or(table.model_zone));
        if stored.schema != self.stored.schema || base.key != table.key {
            for partition in &mut table.partitions {
                self.options.cancel.check()?;
                partition.segments = self.rewrite(&partition.segments, &stored)?;
                partition.proof = None;
            }
        }
        Ok(table)
    }
}
