//! Sets of a column's values: as a predicate for the source, and as a test for stored rows.

use chrono_tz::Tz;
use tidemill_model::window::Span;
use tidemill_model::zone::day_start;
use tidemill_model::{Column, ColumnType, Error, Result, TableDef, find_column};
use tidemill_sources::Predicate;
use tidemill_storage::manifest::{ChunkInfo, Table};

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

    /// A condition in tidemill's SQL for each interval, and for NULL.
    fn conditions<'a>(&'a self, column: &'a str) -> impl Iterator<Item = String> + 'a {
        let literal = |value: i64| {
            let time = chrono::DateTime::from_timestamp_micros(value).unwrap_or_default().naive_utc();
            match self.kind {
                ColumnType::Date => {
                    format!("DATE '{}'", chrono::NaiveDate::from_epoch_days(value as i32).unwrap_or_default())
                }
                ColumnType::Timestamp => format!("TIMESTAMP '{time}'"),
                ColumnType::TimestampTz => format!("TIMESTAMPTZ '{time}+00:00'"),
                _ => value.to_string(),
            }
        };
        let ranges = self.intervals.iter().map(move |(from, to)| match *to {
            i64::MAX => format!("{column} >= {}", literal(*from)),
            to => format!("{column} >= {} AND {column} < {}", literal(*from), literal(to)),
        });
        ranges.chain(self.nulls.then(|| format!("{column} IS NULL")))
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

/// The position of the column that `key` names, which must have an order.
pub(crate) fn ordered_column(columns: &[Column], key: &str, name: &str) -> Result<usize> {
    let column = find_column(columns, name).map_err(|error| error.within(format_args!("`{key}`")))?;
    match &columns[column].kind {
        kind if kind.is_moment() || kind.is_integer() => Ok(column),
        kind => Err(Error::model(format!(
            "`{key}` must name a date, a timestamp or an integer, and `{name}` is {kind}; choose another column, or set its type with `types`"
        ))),
    }
}

impl Axis {
    /// `sql` limited to `ranges`: one query for each run of days, since only a plain range is moved down to the inputs.
    pub fn queries(&self, sql: &str, ranges: &Ranges) -> Vec<String> {
        let column = tidemill_model::syntax::identifier(&self.columns[self.column].name);
        ranges
            .conditions(&column)
            .map(|condition| format!("SELECT * FROM ({sql}\n) AS derived WHERE {condition}"))
            .collect()
    }

    /// `None` for a table without a rolling window.
    pub fn new(definition: &TableDef, columns: &[Column], zone: Tz) -> Result<Option<Self>> {
        let column = definition.incremental.as_ref().map(|policy| ordered_column(columns, "column", &policy.column));
        Ok(column.transpose()?.map(|column| Self { columns: columns.to_vec(), column, zone }))
    }

    pub fn of(table: &Table) -> Result<Option<Self>> {
        Self::new(&table.definition, &table.columns, table.model_zone)
    }

    /// A number that is no day would put every row in `future`.
    pub fn check_day_numbers(&self, table: &Table) -> Result<()> {
        let column = &table.columns[self.column];
        let greatest =
            table.segments().filter_map(|segment| segment.chunks[self.column].bounds).map(|(_, max)| max).max();
        match greatest.filter(|greatest| column.kind.is_integer() && *greatest > 99_999_999) {
            Some(value) => Err(Error::model(format!(
                "column `{}` holds {value}, which is not a day written yyyymmdd",
                column.name
            ))),
            None => Ok(()),
        }
    }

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
