//! Sets of a column's values: as a predicate for the source, and as a test for stored rows.

use chrono_tz::Tz;
use tidemill_model::window::Span;
use tidemill_model::zone::day_start;
use tidemill_model::{Column, ColumnType};
use tidemill_sources::Predicate;
use tidemill_storage::manifest::ChunkInfo;

/// `from..to`, where the ends of `i64` mean no bound.
pub(crate) type Interval = (i64, i64);
pub(crate) const UNBOUNDED: Interval = (i64::MIN, i64::MAX);

#[derive(Debug, Clone)]
pub(crate) struct Ranges {
    pub column: usize,
    kind: ColumnType,
    /// In order, with gaps between them.
    intervals: Vec<Interval>,
    nulls: bool,
}

impl Ranges {
    /// `None` stands for NULL.
    pub fn new(columns: &[Column], column: usize, parts: impl IntoIterator<Item = Option<Interval>>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().collect();
        parts.sort_unstable();
        let mut intervals: Vec<Interval> = Vec::new();
        for (from, to) in parts.iter().flatten().copied().filter(|(from, to)| from < to) {
            match intervals.last_mut().filter(|last| from <= last.1) {
                Some(last) => last.1 = last.1.max(to),
                None => intervals.push((from, to)),
            }
        }
        Self { column, kind: columns[column].kind.clone(), intervals, nulls: parts.contains(&None) }
    }

    pub fn predicate(&self) -> Predicate {
        let ranges = self.intervals.iter().map(|(from, to)| {
            Predicate::range(
                self.column,
                &self.kind,
                Some(*from).filter(|from| *from > i64::MIN),
                Some(*to).filter(|to| *to < i64::MAX),
            )
        });
        if self.nulls && self.intervals == [UNBOUNDED] {
            return Predicate::ALWAYS;
        }
        Predicate::Or(ranges.chain(self.nulls.then_some(Predicate::IsNull(self.column))).collect())
    }

    /// The first interval that ends above `value`.
    fn reaching(&self, value: i64) -> Option<Interval> {
        self.intervals.get(self.intervals.partition_point(|(_, to)| *to <= value && *to < i64::MAX)).copied()
    }

    pub fn holds(&self, value: Option<i64>) -> bool {
        value.map_or(self.nulls, |value| self.meets(value, value))
    }

    pub fn meets(&self, min: i64, max: i64) -> bool {
        self.reaching(min).is_some_and(|(from, _)| from <= max)
    }

    pub fn takes_nulls_of(&self, chunk: &ChunkInfo) -> bool {
        self.nulls && chunk.nulls > 0
    }

    pub fn may_meet(&self, chunk: &ChunkInfo) -> bool {
        self.takes_nulls_of(chunk) || chunk.bounds.is_some_and(|(min, max)| self.meets(min, max))
    }

    pub fn covers(&self, chunk: &ChunkInfo) -> bool {
        let inside = |(min, max)| self.reaching(min).is_some_and(|(from, to)| from <= min && max < to);
        (self.nulls || chunk.nulls == 0) && chunk.bounds.is_none_or(inside)
    }
}

/// A table's partition column, which turns days into its values.
#[derive(Debug, Clone)]
pub(crate) struct Axis {
    pub columns: Vec<Column>,
    pub column: usize,
    pub zone: Tz,
}

impl Axis {
    pub fn start_of(&self, day: chrono::NaiveDate) -> i64 {
        day_start(day, &self.columns[self.column].kind, self.zone)
    }

    /// `None` for the undated rows.
    pub fn interval(&self, span: &Span) -> Option<Interval> {
        match span {
            Span::All => Some(UNBOUNDED),
            Span::Dates(range) => Some((self.start_of(range.start), self.start_of(range.end))),
            Span::Future(start) => Some((self.start_of(*start), i64::MAX)),
            Span::Undated => None,
        }
    }

    pub fn ranges<'a>(&self, spans: impl IntoIterator<Item = &'a Span>) -> Ranges {
        Ranges::new(&self.columns, self.column, spans.into_iter().map(|span| self.interval(span)))
    }
}

/// Finds the span that a row belongs to.
pub(crate) struct Router {
    /// The column that rows are routed and sorted by.
    pub column: Option<usize>,
    targets: Vec<(Interval, usize)>,
    undated: Option<usize>,
}

impl Router {
    /// Sends every row to span 0, in the order of `column`.
    pub fn single(column: Option<usize>) -> Self {
        Self { column, targets: vec![(UNBOUNDED, 0)], undated: Some(0) }
    }

    /// `spans` are in order.
    pub fn new(axis: &Axis, spans: &[Span]) -> Self {
        let targets = spans.iter().enumerate().filter_map(|(at, span)| Some((axis.interval(span)?, at)));
        Self {
            column: Some(axis.column),
            targets: targets.collect(),
            undated: spans.iter().position(|span| *span == Span::Undated),
        }
    }

    fn nearest_target(&self, value: i64) -> Option<&(Interval, usize)> {
        self.targets.get(self.targets.partition_point(|((from, _), _)| *from <= value).saturating_sub(1))
    }

    pub fn route(&self, value: Option<i64>) -> Option<usize> {
        let Some(value) = value else { return self.undated };
        self.nearest_target(value)
            .filter(|((from, to), _)| *from <= value && (value < *to || *to == i64::MAX))
            .map(|(_, at)| *at)
    }

    /// For a row that the source gave for these spans. A skipped wall time can lie just outside them.
    pub fn nearest(&self, value: Option<i64>) -> usize {
        value.and_then(|value| self.nearest_target(value)).map_or(self.undated.unwrap_or(0), |(_, at)| *at)
    }
}
