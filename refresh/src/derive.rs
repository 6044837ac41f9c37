//! One derived table. Each partition keeps a digest of its inputs, and is computed again only when that differs.
//!
//! With `sales` kept for three months and `daily` for five years, the days that have left `sales` are *frozen* in
//! `daily`: they can no longer be computed, so their rows stay as they are.

use std::collections::BTreeMap;

use chrono::NaiveDate;
use tidemill_model::syntax::{self, identifier};
use tidemill_model::window::{Span, Window};
use tidemill_model::{Cancel, Column, Error, Load, Result, find_column};
use tidemill_storage::Writer;
use tidemill_storage::manifest::{Partition, Proof, Segment, Table};
use tidemill_storage::values::{batch_of, column_type, strict_cast};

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
    pub inputs_start: Option<NaiveDate>,
    pub scope: Scope<'a>,
    pub writer: &'a Writer,
    pub task: Task<'a>,
    pub cancel: &'a Cancel,
}

/// The day before which a derived table's stored rows cannot be computed again, if it has such days.
pub(crate) fn frozen_until(table: &Table) -> Option<NaiveDate> {
    let until = serde_json::from_value(table.source_notes.clone()).ok()?;
    table.window.filter(|window| window.archive_start < until).map(|_| until)
}

/// A table's query, cut into periods.
struct Periods<'a> {
    sql: &'a str,
    axis: Option<Axis>,
    /// Empty if no day is frozen.
    frozen: Interval,
}

impl Periods<'_> {
    /// The values of `spans` that can be computed.
    fn open(&self, spans: &[Span]) -> Option<Ranges> {
        let (axis, (start, end)) = (self.axis.as_ref()?, self.frozen);
        let parts = spans.iter().flat_map(|span| match axis.interval(span) {
            Some((from, to)) => [Some((from, to.min(start))), Some((from.max(end), to))],
            None => [None; 2],
        });
        Some(Ranges::new(&axis.columns, axis.column, parts))
    }

    /// One query for each run of days, since only a plain range is moved down to the inputs.
    fn queries(&self, spans: &[Span]) -> Vec<String> {
        let Some((axis, open)) = self.axis.as_ref().zip(self.open(spans)) else {
            return vec![self.sql.to_owned(); spans.len()];
        };
        let column = identifier(&axis.columns[axis.column].name);
        open.conditions(&column)
            .map(|condition| format!("SELECT * FROM ({}\n) AS derived WHERE {condition}", self.sql))
            .collect()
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

    /// The stored days that can no longer be computed.
    fn frozen_days(&self, table: &Table) -> Result<Option<(NaiveDate, NaiveDate)>> {
        let Some(previous) = self.previous else { return Ok(None) };
        let options = self.running.options;
        let column = |table: &Table| table.definition.incremental.as_ref().map(|policy| policy.column.to_lowercase());
        if !previous.definition.is_derived() || column(previous) != column(table) {
            return if options.discard_archive { Ok(None) } else { guard::check_removal(previous).map(|()| None) };
        }
        let (Some(before), Some(window)) = (previous.window, table.window) else { return Ok(None) };
        if !options.discard_archive {
            guard::check_move(previous, &window, &self.writer.files)?;
        }
        let until = frozen_until(previous).max(self.inputs_start).map(|until| until.min(before.import_end));
        let is_discarded = options.discard_archive && options.load == Load::Full;
        Ok(until
            .filter(|until| before.archive_start < *until && !is_discarded)
            .map(|until| (before.archive_start, until)))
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
        if let Some((previous, axis)) =
            self.previous.zip(periods.axis.as_ref()).filter(|_| periods.frozen.0 < periods.frozen.1)
        {
            let (old, reshape) = (
                Axis::of(previous)?.unwrap_or_else(|| axis.clone()),
                Reshape::new(&self.writer.files, previous, &table.columns),
            );
            let (Some(before), Some(until)) = (previous.window, frozen_until(table)) else {
                return Err(Error::bug("frozen days are unknown"));
            };
            let days = spans.iter().filter_map(Span::dates).filter(|days| days.start < until);
            let parts = days.map(|days| {
                Some((old.start_of(days.start.max(before.archive_start)), old.start_of(days.end.min(until))))
            });
            let carried = Ranges::new(&old.columns, old.column, parts);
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

    pub fn run(self) -> Result<Table> {
        let statements =
            syntax::statements(self.running.choice.model.tables[self.name].sql.as_deref().unwrap_or_default());
        let (sql, now) = (statements.first().map_or("", String::as_str), (self.running.refresher.clock)());
        let mut table = self.outline(sql)?;
        let (axis, frozen, afresh) = (Axis::of(&table)?, self.frozen_days(&table)?, self.why_afresh(&table));
        table.source_notes = frozen.map(|(_, until)| until.to_string()).into();
        let frozen =
            axis.as_ref().zip(frozen).map(|(axis, (start, until))| (axis.start_of(start), axis.start_of(until)));
        let periods = Periods { sql, axis, frozen: frozen.unwrap_or((i64::MIN, i64::MIN)) };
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
        if let Some(until) = frozen_until(&table).filter(|_| afresh.is_some()) {
            self.task.warn(format!(
                "its rows before {until} are kept as they were, since its inputs no longer reach back so far"
            ));
        }
        Ok(table)
    }
}
