//! The rolling window. With `archive = "3 years"` and `refresh = "1 day"`, on 2021-02-02 the partitions are
//! `2018, 2019, 2020, 2021-01, 2021-02-01, 2021-02-02`, and only the last is read again.

use std::fmt;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

use crate::Incremental;
use crate::calendar::{DateRange, Grain};

/// The rows that one partition holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    /// A table without a rolling window.
    All,
    Dates(DateRange),
    /// Everything from this day on.
    Future(NaiveDate),
    Undated,
}

impl Span {
    /// The days that the span holds, if it is bounded by days.
    pub fn dates(&self) -> Option<DateRange> {
        match *self {
            Self::Dates(range) => Some(range),
            Self::Future(start) => Some(DateRange { start, end: NaiveDate::MAX }),
            Self::All | Self::Undated => None,
        }
    }

    pub fn contains(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::Dates(outer), Self::Dates(inner)) if outer.contains(inner))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Dates(range) => range.fmt(f),
            Self::Future(_) => f.write_str("future"),
            Self::Undated => f.write_str("undated"),
        }
    }
}

/// Where a policy's window stands on one day.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub archive_start: NaiveDate,
    pub refresh_start: NaiveDate,
    pub import_end: NaiveDate,
    /// Whether rows from `import_end` on are stored.
    pub keeps_future: bool,
    pub refresh_grain: Grain,
    pub archive_grain: Grain,
    /// The latest day that any refresh took for today, so that the head never moves back.
    pub today: NaiveDate,
}

impl Window {
    pub fn new(policy: &Incremental, today: NaiveDate, previous: Option<&Self>) -> Self {
        let (fine, coarse) = (policy.refresh.grain, policy.archive.grain);
        let today = fine.start_of(today).max(previous.map_or(NaiveDate::MIN, |previous| previous.today));
        let keeps_future = !(policy.complete_periods_only || policy.real_time);
        let head = fine.shift(fine.start_of(today), if keeps_future { 0 } else { -1 });
        let archive_start = coarse.shift(coarse.start_of(head), -policy.archive.count);
        Self {
            archive_start,
            refresh_start: fine.shift(head, 1 - policy.refresh.count).max(archive_start),
            import_end: fine.shift(head, 1),
            keeps_future,
            refresh_grain: fine,
            archive_grain: coarse,
            today,
        }
    }

    /// The partitions, in order. The dated ones tile `archive_start..import_end`. Where `stored`, which is in order,
    /// has a longer archived period from an earlier policy, that stays whole until all of it is dropped.
    pub fn layout(&self, stored: &[Span]) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut start = self.archive_start;
        while start < self.import_end {
            let merged = Grain::COARSEST_FIRST
                .into_iter()
                .filter(|grain| (self.refresh_grain..=self.archive_grain).contains(grain))
                .map(|grain| grain.period(start))
                .find(|period| period.start == start && period.end <= self.refresh_start);
            let period = merged.unwrap_or_else(|| self.refresh_grain.period(start));
            let holder =
                stored[..stored.partition_point(|span| matches!(span, Span::Dates(own) if own.start <= start))].last();
            let period = holder
                .filter(|span| self.is_archive(span) && span.contains(&Span::Dates(period)))
                .and_then(Span::dates)
                .unwrap_or(period);
            spans.push(Span::Dates(period));
            start = period.end;
        }
        spans.extend(self.keeps_future.then_some(Span::Future(self.import_end)));
        spans.push(Span::Undated);
        spans
    }

    pub fn is_archive(&self, span: &Span) -> bool {
        matches!(span, Span::Dates(range) if range.end <= self.refresh_start)
    }

    /// The pieces that a refresh works on before it merges them into [`Self::layout`]: each stored span
    /// that fits inside a partition of the layout, and the gaps between them. `stored` is in order.
    pub fn pieces(&self, stored: &[Span]) -> Vec<Span> {
        let mut pieces = Vec::new();
        for target in self.layout(stored) {
            let Span::Dates(DateRange { mut start, end }) = target else {
                pieces.push(target);
                continue;
            };
            let first = stored.partition_point(|span| *span < Span::Dates(DateRange { start, end: start }));
            for kept in stored[first..].iter().take_while(|span| target.contains(span)).filter_map(Span::dates) {
                pieces.extend((start < kept.start).then_some(Span::Dates(DateRange { start, end: kept.start })));
                pieces.push(Span::Dates(kept));
                start = kept.end;
            }
            pieces.extend((start < end).then_some(Span::Dates(DateRange { start, end })));
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(archive: &str, refresh: &str, more: &str, today: &str) -> Window {
        let policy = format!("column = 'd'\narchive = '{archive}'\nrefresh = '{refresh}'\n{more}");
        Window::new(&toml::from_str(&policy).unwrap(), today.parse().unwrap(), None)
    }

    fn names(spans: &[Span]) -> String {
        spans.iter().map(Span::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_worked_example() {
        let window = window("3 years", "1 day", "", "2021-02-02");
        assert_eq!(names(&window.layout(&[])), "2018 2019 2020 2021-01 2021-02-01 2021-02-02 future undated");
        assert_eq!(window.layout(&[]).iter().filter(|span| window.is_archive(span)).count(), 5);
    }

    #[test]
    fn complete_periods_end_before_today() {
        let window = window("2 quarters", "2 months", "complete_periods_only = true", "2021-07-15");
        assert_eq!(names(&window.layout(&[])), "2020-Q4 2021-Q1 2021-04 2021-05 2021-06 undated");
    }

    #[test]
    fn an_outage_leaves_no_gap() {
        let before = window("1 year", "2 days", "", "2021-01-02").layout(&[]);
        let pieces = window("1 year", "2 days", "", "2021-02-02").pieces(&before);
        assert_eq!(
            names(&pieces),
            "2020 2021-01-01 2021-01-02 2021-01-03..2021-02-01 2021-02-01 2021-02-02 future undated"
        );
    }
}
