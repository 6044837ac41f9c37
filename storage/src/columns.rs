//! Turns a list of records into a batch, for system tables and reports.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Date32Array, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use chrono::{DateTime, NaiveDate, Utc};
use chrono_tz::Tz;
use tidemill_model::{Error, Result};

/// Each method adds a column, whose value for a record is what the closure gives.
pub struct Columns<'a, T> {
    rows: &'a [T],
    arrays: Vec<(&'static str, ArrayRef, bool)>,
}

impl<'a, T> Columns<'a, T> {
    pub fn of(rows: &'a [T]) -> Self {
        Self { rows, arrays: Vec::new() }
    }

    fn add<A: arrow::array::Array + FromIterator<V> + 'static, V>(
        mut self,
        name: &'static str,
        value: impl Fn(&'a T) -> V,
    ) -> Self {
        self.arrays.push((name, Arc::new(self.rows.iter().map(value).collect::<A>()), true));
        self
    }

    pub fn text<S: AsRef<str>>(self, name: &'static str, value: impl Fn(&'a T) -> S) -> Self {
        self.some_text(name, |row| Some(value(row)))
    }

    pub fn some_text<S: AsRef<str>>(self, name: &'static str, value: impl Fn(&'a T) -> Option<S>) -> Self {
        self.add::<StringArray, _>(name, value)
    }

    pub fn count<N: Into<Option<u64>>>(self, name: &'static str, value: impl Fn(&'a T) -> N) -> Self {
        self.add::<Int64Array, _>(name, |row| value(row).into().map(|count| count as i64))
    }

    /// Rounded to three places.
    pub fn figure<N: Into<Option<f64>>>(self, name: &'static str, value: impl Fn(&'a T) -> N) -> Self {
        self.add::<Float64Array, _>(name, |row| value(row).into().map(|figure| (figure * 1000.0).round() / 1000.0))
    }

    pub fn truth(self, name: &'static str, value: impl Fn(&'a T) -> bool) -> Self {
        self.add::<BooleanArray, _>(name, |row| Some(value(row)))
    }

    pub fn day(self, name: &'static str, value: impl Fn(&'a T) -> Option<NaiveDate>) -> Self {
        self.add::<Date32Array, _>(name, |row| Some(value(row)?.to_epoch_days()))
    }

    pub fn instant(mut self, name: &'static str, zone: Tz, value: impl Fn(&'a T) -> Option<DateTime<Utc>>) -> Self {
        let micros: TimestampMicrosecondArray =
            self.rows.iter().map(|row| Some(value(row)?.timestamp_micros())).collect();
        self.arrays.push((name, Arc::new(micros.with_timezone(zone.name())), true));
        self
    }

    pub fn batch(self) -> Result<RecordBatch> {
        RecordBatch::try_from_iter_with_nullable(self.arrays).map_err(Error::bug)
    }
}
