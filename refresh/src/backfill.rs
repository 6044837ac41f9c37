//! Adding a column to rows that are stored. Each row takes its value from the source's row with the same key, or
//! else with the same values. A row that the source has purged stays, with NULL.

use arrow::array::RecordBatch;
use tidemill_model::window::Span;
use tidemill_model::{Result, find_column};
use tidemill_storage::manifest::{Segment, Table};
use tidemill_storage::row_id::{RowId, RowIdMap, row_ids};

use crate::keys::passes;
use crate::ranges::Router;
use crate::stored::{Reshape, keep_rows, project};
use crate::table::Work;
use crate::write::SegmentWriter;

impl Work<'_> {
    /// The rows of `old`, each as `loaded` has it if it does. Also returns how many it does not.
    fn filled(
        &self,
        old: &[Segment],
        mut loaded: Vec<Segment>,
        reshape: &Reshape,
        matched: &[usize],
    ) -> Result<(Vec<Segment>, usize)> {
        let router = Router::single(self.sort_column);
        let mut writer = SegmentWriter::new(self.writer, &self.table.key, &router);
        let (mut strangers, mut purged) = (vec![Vec::new(); loaded.len()], 0);
        for is_in_pass in passes(old) {
            self.options.cancel.check()?;
            let each_old = |visit: &mut dyn FnMut(RecordBatch, Vec<RowId>) -> Result<()>| {
                let mut visit =
                    |batch: RecordBatch| row_ids(&project(&batch, matched)).and_then(|ids| visit(batch, ids));
                old.iter().try_for_each(|segment| reshape.scan(segment, None, &mut visit))
            };
            let mut unmatched = RowIdMap::<u32>::default();
            each_old(&mut |_, ids| {
                ids.into_iter().filter(&is_in_pass).for_each(|id| *unmatched.entry(id).or_default() += 1);
                Ok(())
            })?;
            let mut take =
                |id: &RowId| unmatched.get_mut(id).filter(|count| **count > 0).map(|count| *count -= 1).is_some();
            for (segment, strangers) in loaded.iter().zip(&mut strangers) {
                self.stored.scan(segment, matched, None, |batch, rows| {
                    let ids = row_ids(batch.columns())?.into_iter().zip(rows);
                    strangers.extend(ids.filter(|(id, _)| is_in_pass(id) && !take(id)).map(|(_, row)| row));
                    Ok(())
                })?;
            }
            each_old(&mut |batch, ids| {
                let kept = keep_rows(&batch, ids.iter().map(&mut take))?;
                purged += kept.num_rows();
                writer.push(kept)
            })?;
        }
        // Rows that are new at the source are for the refresh that follows to judge.
        for (segment, mut rows) in loaded.iter_mut().zip(strangers).filter(|(_, rows)| !rows.is_empty()) {
            rows.sort_unstable();
            segment.deleted = Some(self.writer.keep_deleted(rows)?);
        }
        loaded.extend(writer.finish()?.into_iter().map(|(_, segment)| segment));
        Ok((loaded, purged))
    }

    /// `base` with the columns and the key that the table has now.
    pub fn conformed(&self, base: &Table) -> Result<Table> {
        let mut table = Table { columns: self.table.columns.clone(), key: self.table.key.clone(), ..base.clone() };
        let reshape = Reshape::new(&self.writer.files, base, &table.columns);
        let (shared, added): (Vec<usize>, Vec<usize>) =
            (0..table.columns.len()).partition(|at| find_column(&base.columns, &table.columns[*at].name).is_ok());
        if added.is_empty() && (reshape.changes_rows() || base.key != table.key) {
            for partition in &mut table.partitions {
                self.options.cancel.check()?;
                partition.segments = reshape.rewrite(&partition.segments, self.writer, &table.key, self.sort_column)?;
                partition.proof = None;
            }
        } else if !added.is_empty() {
            let is_keyed = !table.key.is_empty() && table.key.iter().all(|column| shared.contains(column));
            let (spans, mut purged) =
                (Vec::<Span>::from_iter(base.partitions.iter().map(|partition| partition.span)), 0);
            for (partition, loaded) in table.partitions.iter_mut().zip(self.load(&spans, false, |_| Ok(()))?) {
                let (segments, count) = self.filled(
                    &partition.segments,
                    loaded,
                    &reshape,
                    if is_keyed { &self.table.key } else { &shared },
                )?;
                purged += if base.window.is_none() || base.is_archive(&partition.span) { count } else { 0 };
                (partition.segments, partition.proof) = (segments, None);
            }
            if purged > 0 {
                let names = Vec::from_iter(added.iter().map(|at| table.columns[*at].name.as_str())).join(", ");
                self.task.warn(format!(
                    "{purged} stored rows are no longer at the source, and are kept with NULL in {names}"
                ));
            }
        }
        Ok(table)
    }
}
