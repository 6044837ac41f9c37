//! What a refresh will do to a table, decided from the model, the options and the last version alone.

use std::collections::BTreeSet;

use chrono::NaiveDate;
use chrono_tz::Tz;
use tidemill_model::window::{Span, Window};
use tidemill_model::{ColumnType, Error, Model, Result, TableDef, suggestion};
use tidemill_storage::manifest::Table;

use crate::{Load, RefreshOptions};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Treatment {
    Keep,
    /// Read again unless it proves unchanged.
    Check,
    Load,
}

#[derive(Debug, Clone)]
pub(crate) struct Plan<'a> {
    pub name: &'a str,
    pub definition: &'a TableDef,
    pub model_zone: Tz,
    pub source_zone: Option<Tz>,
    pub previous: Option<&'a Table>,
    /// Why nothing that is stored can be built on.
    pub afresh: Option<String>,
    /// `range` or `repair`, for a run that reloads some partitions and moves no bookmark.
    pub partial: Option<&'static str>,
    pub window: Option<Window>,
    pub pieces: Vec<(Span, Treatment)>,
    pub warnings: Vec<String>,
}

/// The names of the tables that the options choose.
pub(crate) fn chosen<'a>(model: &'a Model, options: &RefreshOptions) -> Result<Vec<&'a str>> {
    let tags: BTreeSet<&str> = model.tables.values().flat_map(|table| &table.tags).map(String::as_str).collect();
    let choices = [
        ("table", &options.tables, model.tables.keys().map(String::as_str).collect::<Vec<_>>()),
        ("tag", &options.tags, tags.into_iter().collect()),
        ("source", &options.sources, model.sources.keys().map(String::as_str).collect()),
    ];
    for (what, wanted, known) in &choices {
        if let Some(unknown) = wanted.iter().find(|name| !known.contains(&name.as_str())) {
            return Err(Error::model(format!(
                "the model has no {what} `{unknown}`: {}",
                suggestion(unknown, known.iter().copied())
            )));
        }
    }
    let takes_all = choices.iter().all(|(_, wanted, _)| wanted.is_empty());
    let matching = model.tables.iter().filter(|(name, table)| {
        takes_all
            || options.tables.contains(name)
            || options.sources.contains(&table.source)
            || table.tags.iter().any(|tag| options.tags.contains(tag))
    });
    Ok(matching.map(|(name, _)| name.as_str()).collect())
}

/// The first key whose edit changes which rows, or which values, the table holds.
fn edited_key(old: &Table, new: &TableDef, zones: (Tz, Option<Tz>)) -> Option<&'static str> {
    let was = &old.definition;
    let column = |definition: &TableDef| definition.incremental.as_ref().map(|policy| policy.column.clone());
    let has_times =
        old.columns.iter().any(|column| matches!(column.kind, ColumnType::Timestamp | ColumnType::TimestampTz));
    [
        ("source", was.source != new.source),
        ("from", was.from != new.from),
        ("query", was.query != new.query),
        ("filter", was.filter != new.filter),
        ("columns", was.columns != new.columns),
        ("types", was.types != new.types),
        ("mode", was.mode != new.mode),
        ("watermark", was.watermark != new.watermark),
        ("incremental.column", column(was) != column(new)),
        ("delimiter", was.delimiter != new.delimiter),
        ("decimal_mark", was.decimal_mark != new.decimal_mark),
        ("date_order", was.date_order != new.date_order),
        ("encoding", was.encoding != new.encoding),
        ("skip_rows", was.skip_rows != new.skip_rows),
        ("time_zone", has_times && (old.model_zone, old.source_zone) != zones),
    ]
    .into_iter()
    .find_map(|(key, differs)| differs.then_some(key))
}

impl<'a> Plan<'a> {
    /// `repairs` names the partitions that a repair reloads.
    pub fn new(
        model: &'a Model,
        name: &'a str,
        previous: Option<&'a Table>,
        today: NaiveDate,
        options: &RefreshOptions,
        repairs: Option<&[Span]>,
    ) -> Result<Self> {
        let definition = &model.tables[name];
        let (model_zone, source_zone) = (model.time_zone, model.sources[&definition.source].time_zone);
        let range = options.range.filter(|_| definition.incremental.is_some());
        let afresh = match previous.map(|previous| edited_key(previous, definition, (model_zone, source_zone))) {
            None => Some("first load".to_owned()),
            Some(Some(key)) if range.is_some() => {
                return Err(Error::model(format!(
                    "its `{key}` changed, so all of it must be reloaded; refresh without --range"
                )));
            }
            Some(Some(key)) => Some(format!("its `{key}` changed")),
            Some(None) => {
                (options.load == Load::Full && range.is_none()).then(|| "a full load was asked for".to_owned())
            }
        };
        let partial = repairs.map(|_| "repair").or(range.map(|_| "range"));
        let mut plan = Self {
            name,
            definition,
            model_zone,
            source_zone,
            previous,
            afresh,
            partial,
            window: None,
            pieces: Vec::new(),
            warnings: Vec::new(),
        };
        let Some(policy) = &definition.incremental else {
            plan.pieces = vec![(
                Span::All,
                if plan.afresh.is_some() || partial.is_some() { Treatment::Load } else { Treatment::Check },
            )];
            return Ok(plan);
        };

        if range.is_some() && previous.is_some_and(|previous| previous.definition.incremental.as_ref() != Some(policy))
        {
            return Err(Error::model("its [incremental] section changed; refresh without --range first"));
        }
        let before = previous.and_then(|previous| previous.window);
        let window =
            before.filter(|_| partial.is_some()).unwrap_or_else(|| Window::new(policy, today, before.as_ref()));
        if window.today > today && partial.is_none() {
            plan.warnings.push(format!("the window stays at {}, since it never moves back", window.today));
        }
        let stored: Vec<Span> =
            plan.base().iter().flat_map(|base| &base.partitions).map(|partition| partition.span).collect();
        let treat = |span: Span| {
            let is_stored = stored.binary_search(&span).is_ok();
            let is_named = repairs.is_some_and(|spans| spans.contains(&span))
                || range.zip(span.dates()).is_some_and(|(range, days)| range.overlaps(&days));
            let treatment = match () {
                () if partial.is_some() && !is_named => is_stored.then_some(Treatment::Keep)?,
                () if partial.is_some() || !is_stored => Treatment::Load,
                () if window.is_archive(&span) && before.is_some_and(|before| before.is_archive(&span)) => {
                    Treatment::Keep
                }
                () => Treatment::Check,
            };
            Some((span, treatment))
        };
        plan.pieces = window.pieces(&stored).into_iter().filter_map(treat).collect();
        plan.window = Some(window);
        if let Some(range) = range.filter(|_| plan.spans(Treatment::Load).is_empty()) {
            let (start, end) = (window.archive_start, window.import_end);
            plan.warnings
                .push(format!("{}..{} touches no partition of its window, {start}..{end}", range.start, range.end));
        }
        Ok(plan)
    }

    /// The stored table that this refresh builds on.
    pub fn base(&self) -> Option<&'a Table> {
        self.previous.filter(|_| self.afresh.is_none())
    }

    /// The partitions that the pieces are merged into.
    pub fn layout(&self) -> Vec<Span> {
        self.window.map_or(vec![Span::All], |window| {
            window.layout(&self.pieces.iter().map(|(span, _)| *span).collect::<Vec<_>>())
        })
    }

    /// The positions of the pieces whose proof is asked for: those to check, and those that the next refresh will.
    pub fn covered(&self) -> Vec<usize> {
        let is_covered = |(span, treatment): &(Span, Treatment)| match treatment {
            Treatment::Load => !self.window.is_some_and(|window| window.is_archive(span)),
            other => *other == Treatment::Check,
        };
        (0..self.pieces.len()).filter(|at| is_covered(&self.pieces[*at])).collect()
    }

    pub fn spans(&self, treatment: Treatment) -> Vec<Span> {
        self.pieces.iter().filter(|(_, own)| *own == treatment).map(|(span, _)| *span).collect()
    }
}
