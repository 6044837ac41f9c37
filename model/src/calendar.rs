//! Calendar periods. 2021-02-02 lies in the day `2021-02-02`, the month `2021-02`, the quarter `2021-Q1`
//! and the year `2021`; each is a half-open [`DateRange`].

use std::fmt;

use chrono::{Datelike, Days, Months, NaiveDate};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grain {
    Day,
    Month,
    Quarter,
    Year,
}

impl Grain {
    pub const COARSEST_FIRST: [Self; 4] = [Self::Year, Self::Quarter, Self::Month, Self::Day];

    fn months(self) -> u32 {
        match self {
            Self::Day => 0,
            Self::Month => 1,
            Self::Quarter => 3,
            Self::Year => 12,
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
            Self::Quarter => "quarter",
            Self::Year => "year",
        }
    }

    /// The first day of the period that holds `date`.
    pub fn start_of(self, date: NaiveDate) -> NaiveDate {
        match self.months() {
            0 => date,
            months => NaiveDate::from_ymd_opt(date.year(), date.month0() / months * months + 1, 1).unwrap_or(date),
        }
    }

    /// `date` moved by whole periods, stopping at the ends of the calendar.
    pub fn shift(self, date: NaiveDate, periods: i32) -> NaiveDate {
        let count = periods.unsigned_abs();
        let months = Months::new(count.saturating_mul(self.months()));
        match (self, periods < 0) {
            (Self::Day, false) => date.checked_add_days(Days::new(count.into())).unwrap_or(NaiveDate::MAX),
            (Self::Day, true) => date.checked_sub_days(Days::new(count.into())).unwrap_or(NaiveDate::MIN),
            (_, false) => date.checked_add_months(months).unwrap_or(NaiveDate::MAX),
            (_, true) => date.checked_sub_months(months).unwrap_or(NaiveDate::MIN),
        }
    }

    /// The period that holds `date`.
    pub fn period(self, date: NaiveDate) -> DateRange {
        let start = self.start_of(date);
        DateRange { start, end: self.shift(start, 1) }
    }
}

/// The days from `start` up to, but without, `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DateRange {
    /// The first day.
    pub start: NaiveDate,
    /// The day after the last.
    pub end: NaiveDate,
}

impl DateRange {
    /// Whether every day of `other` lies in this range.
    pub fn contains(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether the ranges share a day.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// A date as users write it in options.
pub fn day(text: &str) -> Result<NaiveDate, String> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a date; write it like 2025-03-01"))
}

impl std::str::FromStr for DateRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, end) = text.split_once("..").ok_or("write it like 2025-03-01..2025-04-01")?;
        let range = Self { start: day(start)?, end: day(end)? };
        if range.start < range.end { Ok(range) } else { Err("TO is not included, so it must be after FROM".to_owned()) }
    }
}

impl fmt::Display for DateRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, end } = self;
        match Grain::COARSEST_FIRST.into_iter().find(|grain| grain.period(*start) == *self) {
            Some(Grain::Year) => write!(f, "{:04}", start.year()),
            Some(Grain::Quarter) => write!(f, "{:04}-Q{}", start.year(), start.month0() / 3 + 1),
            Some(Grain::Month) => write!(f, "{:04}-{:02}", start.year(), start.month()),
            Some(Grain::Day) => write!(f, "{start}"),
            None => write!(f, "{start}..{end}"),
        }
    }
}

/// A number of periods, as in `"3 years"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Periods {
    pub count: i32,
    pub grain: Grain,
}

impl Periods {
    const COUNT_MAX: i32 = 20_000;
    const YEARS_MAX: f64 = 1000.0;

    /// The length in days, on average.
    pub fn days(self) -> f64 {
        f64::from(self.count) * if self.grain == Grain::Day { 1.0 } else { f64::from(self.grain.months()) * 30.4375 }
    }
}

/// Splits `"3 years"` into 3 and `"year"`.
pub(crate) fn count_and_unit(text: &str) -> Option<(u32, String)> {
    let text = text.trim();
    let (count, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let unit = unit.trim().to_lowercase();
    Some((count.parse().ok()?, unit.strip_suffix('s').unwrap_or(&unit).to_owned()))
}

impl TryFrom<String> for Periods {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = count_and_unit(&text).and_then(|(count, unit)| {
            let grain = Grain::COARSEST_FIRST.into_iter().find(|grain| grain.word() == unit)?;
            Some(Self { count: i32::try_from(count).unwrap_or(i32::MAX), grain })
        });
        match parsed {
            None => {
                Err(format!("`{text}` is not a number of days, months, quarters or years; write it like \"10 days\""))
            }
            Some(periods)
                if !(1..=Self::COUNT_MAX).contains(&periods.count) || periods.days() > Self::YEARS_MAX * 366.0 =>
            {
                Err(format!(
                    "`{text}` must be from 1 to {} periods, and at most {} years",
                    Self::COUNT_MAX,
                    Self::YEARS_MAX
                ))
            }
            Some(periods) => Ok(periods),
        }
    }
}

impl fmt::Display for Periods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.count, self.grain.word(), if self.count == 1 { "" } else { "s" })
    }
}

impl From<Periods> for String {
    fn from(periods: Periods) -> Self {
        periods.to_string()
    }
}
