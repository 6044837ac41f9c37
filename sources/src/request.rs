//! What can be asked of a source. Columns are named by position.

use std::ops::Range;

use tidemill_model::{ColumnType, Error, Result};
use tidemill_storage::manifest::Fingerprint;

use crate::Predicate;

#[derive(Debug, Clone)]
pub struct Read {
    pub columns: Vec<usize>,
    pub filter: Predicate,
    pub slice: Option<Slice>,
    /// The source may stop after this many rows.
    pub limit: Option<usize>,
    /// With measures, the rows are grouped by `columns`. Only a source with `comparable` columns takes them.
    pub measures: Vec<Measure>,
}

impl Read {
    pub fn new(columns: impl IntoIterator<Item = usize>, filter: Predicate) -> Self {
        Self { columns: columns.into_iter().collect(), filter, slice: None, limit: None, measures: Vec::new() }
    }
}

/// A physical part of a table: a run of its pages, files or row groups.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slice(pub(crate) Range<u64>);

/// The source's guess at the cost of reading ranges of a table.
#[derive(Debug, Clone)]
pub struct Estimate {
    pub rows: Vec<u64>,
    /// Whether a range is found without scanning the others.
    pub seeks: bool,
}

/// Asks for a fingerprint of `hashed` for each bucket of `column`. A value's bucket is the number of `cuts`
/// at or below it; NULL has the bucket after the last of those.
#[derive(Debug, Clone)]
pub struct Probe {
    pub filter: Predicate,
    pub column: usize,
    pub cuts: Vec<i64>,
    pub hashed: Vec<usize>,
    /// Whether so many rows are expected that more connections pay.
    pub is_large: bool,
}

impl Probe {
    pub fn buckets(&self) -> usize {
        self.cuts.len() + 2
    }

    /// Adds a database's answer to `found`: rows of a bucket, which is empty for NULL's, a count and a sum.
    pub(crate) fn add_rows(&self, rows: &[Vec<String>], found: &mut [Fingerprint]) -> Result<()> {
        let add = |row: &Vec<String>| {
            let [bucket, rows, sum] = row.as_slice() else { return None };
            let bucket = found.get_mut(if bucket.is_empty() { self.bucket(None) } else { bucket.parse().ok()? })?;
            *bucket = *bucket + Fingerprint { rows: rows.parse().ok()?, sum: sum.parse::<i128>().ok()? as u64 };
            Some(())
        };
        rows.iter().try_for_each(add).ok_or_else(|| Error::at_source("the server gave a malformed fingerprint"))
    }

    pub fn bucket(&self, value: Option<i64>) -> usize {
        value.map_or(self.cuts.len() + 1, |value| self.cuts.partition_point(|cut| *cut <= value))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd)]
pub enum Function {
    Count,
    Sum,
    Min,
    Max,
}

impl Function {
    pub fn name(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Sum => "sum",
            Self::Min => "min",
            Self::Max => "max",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Measure {
    pub function: Function,
    pub argument: Term,
    pub kind: ColumnType,
}

/// Arithmetic that every database does as tidemill does.
#[derive(Debug, Clone)]
pub enum Term {
    Column(usize),
    /// An integer or a decimal.
    Number(String),
    Null,
    /// `+`, `-` or `*`.
    Arithmetic(Box<Term>, char, Box<Term>),
    If(Predicate, Box<Term>, Box<Term>),
}
