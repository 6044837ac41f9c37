//! Refreshing a table with a rolling window: prove, patch or reload each partition that the refresh covers,
//! follow edits to the archive, then merge.

use parking_lot::Mutex;
use tidemill_model::window::{Span, Window};
use tidemill_model::zone::LAST_DAY;
use tidemill_model::{Apply, Error, Result};
use tidemill_sources::Probe;
use tidemill_storage::manifest::{Fingerprint, Partition, Proof, Segment, Table};
use tidemill_storage::parallel;

use crate::load::{PARALLEL_ROWS_MIN, is_long};
use crate::plan::{Plan, Treatment};
use crate::ranges::{Axis, Ranges, Router};
use crate::stored::Reshape;
use crate::table::{Work, hashed_with};
use crate::watermark::{Marked, unread};
use crate::write::SegmentWriter;

/// A probe that keeps `spans` apart, and each span's bucket in it.
pub(crate) fn span_probe(plan: &Plan<'_>, axis: &Axis, spans: &[Span], hashed: Vec<usize>) -> (Probe, Vec<usize>) {
    let starts: Vec<Option<i64>> = spans.iter().map(|span| axis.interval(span).map(|(from, _)| from)).collect();
    let stored =
        plan.base().map(|base| base.partitions.iter().filter(|partition| spans.binary_search(&partition.span).is_ok()));
    let is_large = stored.is_none_or(|partitions| partitions.map(Partition::rows).sum::<u64>() >= PARALLEL_ROWS_MIN);
    let probe = Probe {
        is_large,
        filter: axis.ranges(spans).predicate(),
        column: axis.column,
        cuts: starts.iter().flatten().copied().collect(),
        hashed,
    };
    let buckets = starts.into_iter().map(|start| probe.bucket(start)).collect();
    (probe, buckets)
}

/// The days that no refresh of this window covers, and where an edit can still concern a stored row.
pub(crate) fn beyond_refresh(axis: &Axis, window: &Window) -> Ranges {
    let later = (!window.keeps_future).then(|| Some((axis.start_of(window.import_end), i64::MAX)));
    Ranges::new(
        &axis.columns,
        axis.column,
        [Some((i64::MIN, axis.start_of(window.refresh_start)))].into_iter().chain(later),
    )
}

/// Joins pieces into the partitions of `layout` that they fill.
pub(crate) fn merged(pieces: Vec<Partition>, layout: Vec<Span>) -> Vec<Partition> {
    let (mut pieces, mut partitions) = (pieces.into_iter().peekable(), Vec::new());
    for span in layout {
        let mut parts: Vec<Partition> =
            std::iter::from_fn(|| pieces.next_if(|piece| span.contains(&piece.span))).collect();
        let days = |span: &Span| span.dates().map(|days| days.end - days.start).unwrap_or_default();
        if parts.len() > 1 && parts.iter().map(|part| days(&part.span)).sum::<chrono::TimeDelta>() == days(&span) {
            let refreshed_at = parts.iter().map(|part| part.refreshed_at).max().unwrap_or_default();
            let proof = parts.iter().try_fold(Fingerprint::default(), |sum, part| match part.proof {
                Some(Proof::Fingerprint(own)) => Some(sum + own),
                _ => None,
            });
            let segments = parts.into_iter().flat_map(|part| part.segments).collect();
            parts = vec![Partition { span, segments, refreshed_at, proof: proof.map(Proof::Fingerprint) }];
        }
        partitions.extend(parts);
    }
    partitions
}

impl Work<'_> {
    fn spans_at(&self, partitions: &[usize]) -> Vec<Span> {
        partitions.iter().map(|at| self.table.partitions[*at].span).collect()
    }

    pub fn span_fingerprints(&self, axis: &Axis, spans: &[Span], hashed: Vec<usize>) -> Result<Vec<Fingerprint>> {
        if spans.is_empty() {
            return Ok(Vec::new());
        }
        let (probe, buckets) = span_probe(self.plan, axis, spans, hashed);
        let found = self.relation.fingerprints(&probe)?;
        Ok(buckets.into_iter().map(|bucket| found[bucket]).collect())
    }

    /// What the source says of each of `spans`, as far as the policy lets it be asked.
    fn proofs(&self, axis: &Axis, spans: &[Span]) -> Result<Vec<Option<Proof>>> {
        if let Some(poll) = self.plan.definition.incremental.as_ref().and_then(|policy| policy.poll.as_ref()) {
            let last = chrono::NaiveDate::from_epoch_days(LAST_DAY as i32).map_or(i64::MAX, |day| axis.start_of(day));
            let ask =
                |(from, to): (i64, i64)| self.relation.poll(poll, axis.column, [from, to.min(last)]).map(Proof::Mark);
            return spans
                .iter()
                .map(|span| axis.interval(span).map(ask).transpose().map_err(|error| error.within("`poll`")))
                .collect();
        }
        let marks: Vec<_> =
            spans.iter().map(|span| self.relation.mark(&axis.ranges([span]).predicate()).map(Proof::Mark)).collect();
        match self.stamp.filter(|_| marks.contains(&None)) {
            Some(stamp) => Ok(self
                .span_fingerprints(axis, spans, hashed_with(self.relation, stamp))?
                .into_iter()
                .map(|found| Some(Proof::Fingerprint(found)))
                .collect()),
            None => Ok(marks),
        }
    }

    /// The fingerprint of each list of segments.
    fn totals(&self, axis: &Axis, lists: &[&[Segment]], hashed: &[usize]) -> Result<Vec<Fingerprint>> {
        parallel::map(lists, parallel::cores(), &self.options.cancel, |segments, _| {
            let probe = span_probe(self.plan, axis, &[], hashed.to_vec()).0;
            let found = self.fingerprints(&segments.iter().collect::<Vec<_>>(), &probe, None)?;
            Ok(found.into_iter().fold(Fingerprint::default(), |sum, part| sum + part))
        })
    }

    /// Fetches the rows of the `changed` partitions that are stamped above the mark, and returns the partitions
    /// that then still differ from the source.
    fn patch(&mut self, axis: &Axis, changed: Vec<usize>, proofs: &[Option<Proof>]) -> Result<Vec<usize>> {
        let Some((stamp, watermark)) = self.stamp.zip(self.table.watermark.as_ref()) else { return Ok(changed) };
        let is_patchable = |at: &usize| {
            matches!((&self.table.partitions[*at].proof, &proofs[*at]), (Some(_), Some(Proof::Fingerprint(_))))
        };
        let (patched, mut differing): (Vec<usize>, Vec<usize>) = changed.into_iter().partition(is_patchable);
        if !patched.is_empty() {
            let filter = axis
                .ranges(&self.spans_at(&patched))
                .predicate()
                .and(unread(self.relation, stamp, watermark).predicate());
            self.fetch_and_upsert(filter, Apply::AddAndUpdate)?;
            let lists: Vec<&[Segment]> =
                patched.iter().map(|at| self.table.partitions[*at].segments.as_slice()).collect();
            let stored = self.totals(axis, &lists, &hashed_with(self.relation, stamp))?;
            differing.extend(
                patched
                    .into_iter()
                    .zip(stored)
                    .filter(|(at, stored)| proofs[*at] != Some(Proof::Fingerprint(*stored)))
                    .map(|(at, _)| at),
            );
        }
        Ok(differing)
    }

    /// The partitions of `spans` that an interrupted load finished, and that still equal the source in every column.
    fn resumable(&self, axis: &Axis, spans: &[Span]) -> Result<Vec<Partition>> {
        let is_alike = |earlier: &&Table| {
            (&earlier.definition, &earlier.columns, &earlier.key, earlier.model_zone, earlier.source_zone)
                == (
                    &self.table.definition,
                    &self.table.columns,
                    &self.table.key,
                    self.table.model_zone,
                    self.table.source_zone,
                )
        };
        let finished = self.interrupted.iter().filter(is_alike).flat_map(|earlier| &earlier.partitions);
        let sound: Vec<&Partition> = finished
            .filter(|partition| {
                spans.binary_search(&partition.span).is_ok() && self.stored.verify(&partition.segments).is_ok()
            })
            .collect();
        let columns = self.stored.all_columns();
        let stored = self.totals(
            axis,
            &sound.iter().map(|partition| partition.segments.as_slice()).collect::<Vec<_>>(),
            &columns,
        )?;
        let found =
            self.span_fingerprints(axis, &sound.iter().map(|partition| partition.span).collect::<Vec<_>>(), columns)?;
        Ok(sound
            .into_iter()
            .zip(stored.into_iter().zip(found))
            .filter(|(_, (stored, found))| stored == found)
            .map(|(partition, _)| partition.clone())
            .collect())
    }

    /// Reloads the partitions at `reloaded`, and returns what they were.
    fn reload(&mut self, axis: &Axis, reloaded: &[usize]) -> Result<Vec<Partition>> {
        let spans = self.spans_at(reloaded);
        let is_long = is_long(self.plan, self.relation, &spans);
        let reused = self.resumable(axis, &spans)?;
        let missing: Vec<Span> = spans
            .iter()
            .copied()
            .filter(|span| reused.binary_search_by_key(span, |partition| partition.span).is_err())
            .collect();
        self.reused = reused.len();
        let progress = Mutex::new(Table { partitions: reused.clone(), watermark: None, ..self.table.clone() });
        let loaded = self.load(&missing, is_long, |finished| {
            if !is_long || finished.iter().all(|(_, segments)| segments.is_empty()) {
                return Ok(());
            }
            self.writer.settle(finished.iter_mut().flat_map(|(_, segments)| segments))?;
            let mut progress = progress.lock();
            progress.partitions.extend(
                finished
                    .iter()
                    .map(|(span, segments)| Partition { segments: segments.clone(), ..self.empty_partition(*span) }),
            );
            progress.partitions.sort_by_key(|partition| partition.span);
            (self.checkpoint)(&progress)
        })?;
        let mut new: Vec<(Span, Vec<Segment>)> = missing
            .into_iter()
            .zip(loaded)
            .chain(reused.into_iter().map(|partition| (partition.span, partition.segments)))
            .collect();
        new.sort_by_key(|(span, _)| *span);
        self.confirm_unique(&new.iter().flat_map(|(_, segments)| segments).collect::<Vec<_>>())?;
        self.replace(reloaded.iter().copied().zip(new.into_iter().map(|(_, segments)| segments)).collect())
    }

    /// Moves the rows of stored periods that the window now cuts finer into their pieces, without reading the source.
    fn split(&mut self, axis: &Axis, displaced: &mut Vec<Partition>) -> Result<()> {
        let spans: Vec<Span> = self.table.partitions.iter().map(|partition| partition.span).collect();
        let is_cut =
            |old: &mut Partition| self.plan.afresh.is_none() && spans.iter().any(|span| old.span.contains(span));
        for old in displaced.extract_if(.., is_cut).collect::<Vec<_>>() {
            let (router, reshape) =
                (Router::new(axis, &spans), Reshape::new(&self.writer.files, &self.table, &self.table.columns));
            let (mut writer, kept) =
                (SegmentWriter::new(self.writer, &self.relation.key, &router), axis.ranges(&spans));
            old.segments
                .iter()
                .try_for_each(|segment| reshape.scan(segment, Some(&kept), |batch| writer.push(batch)))?;
            writer.finish()?.into_iter().for_each(|(at, segment)| self.table.partitions[at].segments.push(segment));
        }
        Ok(())
    }

    /// Archived partitions keep no proof. Those that a longer refresh window takes back get one from their rows.
    fn prove_returning(&mut self, axis: &Axis, proofs: &[Option<Proof>]) -> Result<()> {
        let is_returning = |at: &usize| {
            let (span, treatment) = &self.plan.pieces[*at];
            *treatment == Treatment::Check
                && (self.was_archive(span) || self.files_are_unchanged())
                && !self.plan.is_reshaped
        };
        for at in (0..proofs.len()).filter(is_returning).collect::<Vec<_>>() {
            self.table.partitions[at].proof = match (&proofs[at], self.stamp) {
                (Some(Proof::Fingerprint(_)), Some(stamp)) => {
                    let totals =
                        self.totals(axis, &[&self.table.partitions[at].segments], &hashed_with(self.relation, stamp))?;
                    Some(Proof::Fingerprint(totals[0]))
                }
                (mark, _) => {
                    mark.clone().filter(|_| self.files_are_unchanged()).or(self.table.partitions[at].proof.take())
                }
            };
        }
        Ok(())
    }

    /// Returns the reason to report.
    pub fn refresh_window(&mut self, axis: &Axis, window: &Window, mut displaced: Vec<Partition>) -> Result<String> {
        let pieces = &self.plan.pieces;
        let covered = self.plan.covered();
        let mut proofs = vec![None; pieces.len()];
        covered.iter().zip(self.proofs(axis, &self.spans_at(&covered))?).for_each(|(at, proof)| proofs[*at] = proof);

        self.split(axis, &mut displaced)?;
        self.prove_returning(axis, &proofs)?;

        let (checked, forced): (Vec<usize>, Vec<usize>) = (0..pieces.len())
            .filter(|at| pieces[*at].1 != Treatment::Keep)
            .partition(|at| pieces[*at].1 == Treatment::Check);
        let changed: Vec<usize> = checked
            .iter()
            .copied()
            .filter(|at| proofs[*at].is_none() || proofs[*at] != self.table.partitions[*at].proof)
            .collect();
        let is_skipped = |at: &&usize| changed.binary_search(at).is_err() && self.table.partitions[**at].is_listed();
        let (skipped, changed_count) = (checked.iter().filter(is_skipped).count(), changed.len());
        let follows_archive = !self.table.key.is_empty() && (self.plan.partial.is_none() || self.plan.afresh.is_some());
        let marked = self.stamp.filter(|_| follows_archive).map(|column| Marked {
            column,
            scope: Some(beyond_refresh(axis, window)),
            apply: Apply::AddAndUpdate,
        });
        let (relation, watermark) =
            (self.relation, self.table.watermark.as_ref().filter(|_| !self.files_are_unchanged()));
        let probe = marked.as_ref().zip(watermark).map(|(marked, watermark)| marked.probe_of(relation, watermark));
        // The source checks the archive while the patch is worked on here.
        let (differing, archive) = std::thread::scope(|scope| {
            let archive = probe.as_ref().map(|probe| scope.spawn(|| relation.fingerprints(probe)));
            (
                self.patch(axis, changed, &proofs),
                archive.map(|thread| thread.join().unwrap_or_else(|panic| Err(Error::panic(&*panic)))),
            )
        });
        let (differing, archive) = (differing?, archive.transpose()?);
        let patched = changed_count - differing.len();
        let mut reloaded = [forced, differing].concat();
        reloaded.sort_unstable();

        // What is known to be empty need not be read.
        let is_empty = |at: &usize| matches!(proofs[*at], Some(Proof::Fingerprint(Fingerprint { rows: 0, .. })));
        let (emptied, read): (Vec<usize>, Vec<usize>) = reloaded.iter().copied().partition(is_empty);
        displaced.extend(self.replace(emptied.into_iter().map(|at| (at, Vec::new())).collect())?);
        displaced.extend(self.reload(axis, &read)?);
        self.follow_moves(&reloaded, &displaced)?;
        axis.check_day_numbers(&self.table)?;

        let rows_before = self.rows_read();
        match (marked, self.table.watermark.clone().zip(archive)) {
            (Some(marked), Some((watermark, found))) => self.advance_watermark(&marked, watermark, Some(found))?,
            (Some(marked), None) if self.table.watermark.is_none() => {
                self.start_watermark(&marked, self.plan.afresh.is_some())?
            }
            _ => {}
        }
        let unproven = self.stamp.map(|stamp| self.fresh_stamps(stamp)).transpose()?.unwrap_or_default();
        for at in covered {
            let is_proven = |proof: &Proof| {
                matches!(proof, Proof::Mark(_)) || !unproven.iter().any(|(partition, _)| *partition == at)
            };
            self.table.partitions[at].proof = proofs[at].take().filter(is_proven);
        }
        let read_count = reloaded.iter().filter(|at| self.table.partitions[**at].is_listed()).count();
        self.table.partitions = merged(std::mem::take(&mut self.table.partitions), self.plan.layout());

        let counts = [
            (read_count.saturating_sub(self.reused), "partition(s) loaded"),
            (self.reused, "kept from an interrupted load"),
            (patched, "patched by key"),
            (skipped, "unchanged"),
            ((self.rows_read() - rows_before) as usize, "row(s) checked outside the refresh window"),
        ];
        Ok(counts
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect::<Vec<_>>()
            .join(", "))
    }
}
