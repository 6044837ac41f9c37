//! The days of a derived table that can no longer be computed.
//!
//! With `sales` kept for three months and `daily` for five years, each day that leaves `sales` is *frozen* in `daily`:
//! its rows stay as they are. That is right only if a day of `daily` is complete by the time that it leaves `sales`.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use tidemill_model::window::Window;
use tidemill_model::{Cancel, Error, Model, Result, Sql};
use tidemill_storage::manifest::{Table, Tables};

use crate::ranges::{Axis, Interval, Ranges};
use crate::run::Running;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Frozen {
    /// Half-open runs of days, in order.
    days: Vec<(NaiveDate, NaiveDate)>,
    /// Where the window of each input began when the table was last computed.
    starts: BTreeMap<String, NaiveDate>,
}

impl Frozen {
    pub fn of(table: &Table) -> Self {
        serde_json::from_value(table.source_notes.clone()).unwrap_or_default()
    }

    /// The end of the last frozen day.
    pub fn until(&self) -> Option<NaiveDate> {
        self.days.last().map(|(_, end)| *end)
    }

    /// With the days that have left the inputs since, and without those that have left `window`.
    pub fn moved(mut self, starts: BTreeMap<String, NaiveDate>, before: Option<Window>, window: Window) -> Self {
        let computed = before.map_or(NaiveDate::MIN..NaiveDate::MIN, |before| before.archive_start..before.import_end);
        self.days.extend(starts.iter().filter_map(|(name, start)| Some((*self.starts.get(name)?, *start))));
        self.days.sort_unstable();
        let mut days: Vec<(NaiveDate, NaiveDate)> = Vec::new();
        for (start, end) in self.days {
            let (start, end) = (start.max(computed.start).max(window.archive_start), end.min(computed.end));
            match days.last_mut() {
                _ if start >= end => {}
                Some(last) if start <= last.1 => last.1 = last.1.max(end),
                _ => days.push((start, end)),
            }
        }
        Self { days, starts }
    }

    pub fn intervals(&self, axis: &Axis) -> Vec<Interval> {
        self.days.iter().map(|(start, end)| (axis.start_of(*start), axis.start_of(*end))).collect()
    }

    /// All that lies before, between and after the frozen days.
    pub fn gaps(&self, axis: &Axis) -> Vec<Interval> {
        let (starts, ends): (Vec<_>, Vec<_>) = self.intervals(axis).into_iter().unzip();
        [i64::MIN].into_iter().chain(ends).zip(starts.into_iter().chain([i64::MAX])).collect()
    }
}

/// The tables behind a derived one, as far as the first that have rolling windows.
pub(crate) struct Upstream {
    /// The derived tables on the way are views here, so that one plan reaches through them.
    model: Model,
    tables: Tables,
    /// Whether some table on the way could not be made a view.
    is_opaque: bool,
}

impl Upstream {
    pub fn of(running: &Running<'_>, at: usize, stored: &Tables) -> Self {
        let (graph, model) = (&running.choice.graph, &*running.choice.model);
        let mut upstream = Self { model: model.clone(), tables: Tables::new(), is_opaque: false };
        let (mut open, mut seen) = (vec![at], std::collections::BTreeSet::new());
        while let Some(at) = open.pop() {
            for input in graph.inputs(model, at).into_iter().filter(|input| seen.insert(*input)) {
                let Some((name, table)) = stored.get_key_value(&graph.nodes[input].name) else { continue };
                let sql = table.definition.sql.clone().filter(|_| table.window.is_none());
                open.extend(sql.as_ref().map(|_| input));
                match sql {
                    Some(sql) if !table.definition.has_added_columns() => {
                        upstream.model.views.insert(name.clone(), Sql { sql });
                    }
                    sql => {
                        upstream.is_opaque |= sql.is_some();
                        upstream.tables.insert(name.clone(), table.clone());
                    }
                }
            }
        }
        upstream
    }

    /// Where the window begins of each input that `sql` reads. Fails if `window` cannot outlast one that it would.
    pub fn starts(
        self,
        running: &Running<'_>,
        sql: &str,
        (axis, window): (&Axis, Window),
        cancel: &Cancel,
    ) -> Result<BTreeMap<String, NaiveDate>> {
        let (model, mut starts) = (Arc::new(self.model), BTreeMap::new());
        for (name, input) in &self.tables {
            let (Some(own), Some(own_axis)) = (input.window, Axis::of(input)?) else { continue };
            if window.archive_start < own.archive_start {
                let gone = (axis.start_of(window.archive_start), axis.start_of(own.archive_start));
                let sql = axis.queries(sql, &Ranges::new(&axis.columns, axis.column, [Some(gone)])).concat();
                let scope = running.queries.on(&model, self.tables.clone(), cancel)?;
                match scope.reads(&sql, name, own_axis.column, own_axis.start_of(own.refresh_start))? {
                    Some(true) => return Err(outlasting(name)),
                    None if !self.is_opaque => continue,
                    _ => {}
                }
            }
            starts.insert(name.clone(), own.archive_start);
        }
        Ok(starts)
    }
}

fn outlasting(input: &str) -> Error {
    Error::model(format!(
        "its `archive` is longer than that of `{input}`, yet its rows for the days that have left `{input}` also depend \
         on that table's newest rows, so they can be neither kept nor computed; give both the same `archive`, or read \
         a table that sums `{input}` by day and keeps them as long"
    ))
}
