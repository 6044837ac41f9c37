//! One derived table. Each partition keeps a digest of its inputs, and is computed again only when that differs.

use std::collections::BTreeMap;

use tidemill_model::syntax;
use tidemill_model::window::{Span, Window};
use tidemill_model::{Cancel, Column, Error, Load, Result, find_column};
use tidemill_storage::Writer;
use tidemill_storage::manifest::{Partition, Proof, Segment, Table};
use tidemill_storage::values::{batch_of, column_type, strict_cast};

use crate::frozen::{Frozen, Upstream};
use crate::journal::Task;
use crate::ranges::{Axis, Interval, Ranges, Router};
use crate::run::Running;
use crate::stored::{Reshape, Stored};
use crate::transform::Scope;
use crate::write::SegmentWriter;
use crate::{compact, guard, keys, window};

pub(crate) struct Derivation<'a> {
    pub running: &'a Running<'a>,
    pub name: &'a str,
    pub previous: Option<&'a Table>,

    pub scope: Scope<'a>,
    pub writer: &'a Writer,
    pub task: Task<'a>,
    pub cancel: &'a Cancel,
}

/// A table's query, cut into periods.
struct Periods<'a> {
    sql: &'a str,
    axis: Option<Axis>,
    frozen: Frozen,
}

/// The values of `spans` that lie in `intervals`, and NULL if it is wanted.
fn common(axis: &Axis, spans: &[Span], intervals: &[Interval], with_null: bool) -> Ranges {
    let parts = spans.iter().map(|span| axis.interval(span)).flat_map(|span| {
        intervals.iter().map(move |(start, end)| span.map(|(from, to)| (from.max(*start), to.min(*end))))
    });
    Ranges::new(&axis.columns, axis.column, parts.filter(|part| with_null || part.is_some()))
}

impl Periods<'_> {
    fn queries(&self, spans: &[Span]) -> Vec<String> {
        match &self.axis {
            Some(axis) => axis.queries(self.sql, &common(axis, spans, &self.frozen.gaps(axis), true)),
            None => vec![self.sql.to_owned(); spans.len()],
        }
    }
}

impl Derivation<'_> {
    /// The table with its columns and window, and no rows.
    fn outline(&self, sql: &str) -> Result<Table> {
        let (model, schema) = (&self.running.choice.model, self.scope.describe(sql)?);
        let column = |field: &arrow::datatypes::FieldRef| {
            let unfit = || {
                Error::model(format!(
                    "column `{}` is of type {}, which cannot be stored; cast it",
                    field.name(),
                    field.data_type()
                ))
            };
            Ok(Column::new(field.name(), column_type(field.data_type()).ok_or_else(unfit)?))
        };
        let (definition, columns) =
            (&model.tables[self.name], schema.fields().iter().map(column).collect::<Result<Vec<_>>>()?);
        tidemill_sql::check_distinct(&Vec::from_iter(columns.iter().map(|column| column.name.clone())))?;
        let key = definition
            .key
            .iter()
            .flatten()
            .map(|name| find_column(&columns, name).map_err(|error| error.within("`key`")));
        let before = self.previous.and_then(|previous| previous.window);
        Ok(Table {
            key: key.collect::<Result<_>>()?,
            window: definition
                .incremental
                .as_ref()
                .map(|policy| Window::new(policy, self.running.today, before.as_ref())),
            definition: definition.clone(),
            model_zone: model.time_zone,
            source_zone: None,
            columns,
            partitions: Vec::new(),
            watermark: None,
            source_notes: serde_json::Value::Null,
        })
    }

    /// The days that were frozen before, unless they are to be dropped.
    fn frozen_before(&self, table: &Table) -> Result<Frozen> {
        let (Some(previous), options) = (self.previous, self.running.options) else { return Ok(Frozen::default()) };
        let column = |table: &Table| table.definition.incremental.as_ref().map(|policy| policy.column.to_lowercase());
        let is_alike = previous.definition.is_derived() && column(previous) == column(table);
        match table.window {
            _ if options.discard_archive => {}
            _ if !is_alike => guard::check_removal(previous)?,
            Some(window) => guard::check_move(previous, &window, &self.writer.files)?,
            None => {}
        }
        let is_kept = is_alike && !(options.discard_archive && options.load == Load::Full);
        Ok(if is_kept { Frozen::of(previous) } else { Frozen::default() })
    }

    fn proof(&self, periods: &Periods<'_>, span: Span) -> Result<Option<Proof>> {
        let digests =
            periods.queries(&[span]).iter().map(|sql| self.scope.digest(sql)).collect::<Result<Option<Vec<_>>>>()?;
        Ok(digests.map(|digests| Proof::Mark(digests.concat())))
    }

    /// The rows of `spans`: computed, and carried over where they are frozen.
    fn compute(&self, table: &Table, periods: &Periods<'_>, spans: &[Span]) -> Result<Vec<Vec<Segment>>> {
        let router = periods.axis.as_ref().map_or_else(|| Router::single(None), |axis| Router::new(axis, spans));
        let (mut writer, stored) =
            (SegmentWriter::new(self.writer, &table.key, &router), Stored::new(&self.writer.files, &table.columns));
        for sql in periods.queries(spans) {
            for batch in self.scope.start(&sql)?.1 {
                let batch = batch?;
                let arrays = batch.columns().iter().zip(stored.schema.fields()).map(|(array, field)| {
                    strict_cast(array, field.data_type())
                        .map_err(|error| Error::model(format!("column `{}`: {error}", field.name())))
                });
                self.task.add_rows(batch.num_rows());
                writer.push(batch_of(arrays.collect::<Result<_>>()?, batch.num_rows())?)?;
            }
        }
        if let (Some(previous), Some(axis), Some(until)) = (self.previous, &periods.axis, periods.frozen.until()) {
            let (old, reshape) = (
                Axis::of(previous)?.unwrap_or_else(|| axis.clone()),
                Reshape::new(&self.writer.files, previous, &table.columns),
            );
            let carried = common(&old, spans, &periods.frozen.intervals(&old), false);
            let outcome = previous
                .segments()
                .try_for_each(|segment| reshape.scan(segment, Some(&carried), |batch| writer.push(batch)));
            outcome.map_err(|error| error.within(format_args!(
                "its rows before {until} can no longer be computed, and cannot be kept (to drop them, use --load full --discard-archive)"
            )))?;
        }
        let mut segments = vec![Vec::new(); spans.len()];
        writer.finish()?.into_iter().for_each(|(at, segment)| segments[at].push(segment));
        Ok(segments)
    }

    fn why_afresh(&self, table: &Table) -> Option<&'static str> {
        let Some(previous) = self.previous else { return Some("first load") };
        let column = |table: &Table| table.definition.incremental.as_ref().map(|policy| policy.column.clone());
        [
            (previous.definition.sql != table.definition.sql, "its `sql` changed"),
            (previous.columns != table.columns, "the columns of its inputs changed"),
            (previous.key != table.key, "its `key` changed"),
            (column(previous) != column(table), "its `incremental.column` changed"),
            (self.running.options.load == Load::Full, "a full load was asked for"),
        ]
        .into_iter()
        .find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// `upstream` is given if the table has a rolling window.
    pub fn run(self, upstream: Option<Upstream>) -> Result<Table> {
        let statements =
            syntax::statements(self.running.choice.model.tables[self.name].sql.as_deref().unwrap_or_default());
        let (sql, now) = (statements.first().map_or("", String::as_str), (self.running.refresher.clock)());
        let mut table = self.outline(sql)?;
        let (axis, mut frozen, afresh) = (Axis::of(&table)?, self.frozen_before(&table)?, self.why_afresh(&table));
        if let (Some(upstream), Some(axis), Some(window)) = (upstream, &axis, table.window) {
            let starts = upstream.starts(self.running, sql, (axis, window), self.cancel)?;
            frozen = frozen.moved(starts, self.previous.and_then(|previous| previous.window), window);
            table.source_notes = serde_json::to_value(&frozen).map_err(Error::bug)?;
        }
        let periods = Periods { sql, axis, frozen };
        let stored = Stored::new(&self.writer.files, &table.columns);

        let alike = self.previous.filter(|previous| (&previous.columns, &previous.key) == (&table.columns, &table.key));
        let old: BTreeMap<Span, &Partition> =
            alike.iter().flat_map(|table| &table.partitions).map(|old| (old.span, old)).collect();
        let pieces = table.window.map_or(vec![Span::All], |window| window.pieces(&Vec::from_iter(old.keys().copied())));
        let repairs = self.running.repairs.and_then(|repairs| repairs.get(self.name));
        let (mut stale, mut is_provable) = (Vec::new(), true);
        for span in pieces {
            let (proof, old) = (self.proof(&periods, span)?, old.get(&span));
            let is_current = afresh.is_none()
                && old.is_some_and(|old| old.proof == proof || proof == Some(Proof::Mark(String::new())));
            is_provable &= proof.is_some();
            if !is_current || proof.is_none() || repairs.is_some_and(|spans| spans.contains(&span)) {
                stale.push(table.partitions.len());
            }
            let (segments, refreshed_at) =
                old.map_or((Vec::new(), now), |old| (old.segments.clone(), old.refreshed_at));
            table.partitions.push(Partition { span, segments, refreshed_at, proof });
        }
        let spans: Vec<Span> = stale.iter().map(|at| table.partitions[*at].span).collect();
        let mut is_changed = false;
        for (at, segments) in stale.iter().zip(self.compute(&table, &periods, &spans)?) {
            let partition = &mut table.partitions[*at];
            if !stored.same_rows(&partition.segments, &segments)? {
                (partition.segments, partition.refreshed_at, is_changed) = (segments, now, true);
            }
        }
        let computed = stale.iter().filter(|at| table.partitions[**at].is_listed()).count();
        if is_changed {
            keys::confirm_unique(&table, &stored, &Vec::from_iter(table.segments()), self.cancel)?;
            periods.axis.iter().try_for_each(|axis| axis.check_day_numbers(&table))?;
        }
        if let Some(window) = table.window {
            let layout = window.layout(&Vec::from_iter(table.partitions.iter().map(|partition| partition.span)));
            table.partitions = window::merged(std::mem::take(&mut table.partitions), layout);
            for partition in table.partitions.iter_mut().filter(|partition| partition.proof.is_none() && is_provable) {
                partition.proof = self.proof(&periods, partition.span)?;
            }
        }
        compact::compact(
            &mut table,
            self.previous,
            self.writer,
            periods.axis.as_ref().map(|axis| axis.column),
            self.cancel,
        )?;

        let changed = table.partitions_changed_since(self.previous);
        self.task.changed_partitions(changed);
        let cause = if is_provable { "its inputs changed" } else { "it reads live rows, or its result is by chance" };
        match afresh {
            Some(reason) => self.task.did("full", reason),
            None if repairs.is_some() => self.task.did("repair", "it was damaged"),
            None if stale.is_empty() && changed == 0 => self.task.did("skipped", "its inputs have not changed"),
            None if table.window.is_some() => {
                self.task.did("incremental", format!("{computed} partition(s) computed, since {cause}"))
            }
            None => self.task.did("full", cause),
        }
        if let Some(until) = periods.frozen.until().filter(|_| afresh.is_some()) {
            self.task
                .warn(format!("its rows before {until} are kept as they were, since those days have left its inputs"));
        }
        Ok(table)
    }
}
