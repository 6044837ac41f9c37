//! Conditions on rows, in a form that a database can be sent and that files can be tested against.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, Scalar};
use arrow::compute::kernels::cmp;
use arrow::compute::{and_kleene, filter_record_batch, is_null, not, or_kleene};
use arrow::error::ArrowError;
use tidemill_model::{ColumnType, Error, Result};
use tidemill_storage::row_id::{RowId, row_ids};
use tidemill_storage::values::{UTC, arrow_type, from_ints, to_ints};

use crate::{Read, Sink};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

impl Comparison {
    pub(crate) fn symbol(self) -> &'static str {
        match self {
            Self::Equal => "=",
            Self::Less => "<",
            Self::AtMost => "<=",
            Self::Greater => ">",
            Self::AtLeast => ">=",
        }
    }
}

#[derive(Debug, Clone)]
pub enum Predicate {
    And(Vec<Predicate>),
    Or(Vec<Predicate>),
    Not(Box<Predicate>),
    IsNull(usize),
    /// A column against an array of one value.
    Compare(usize, Comparison, ArrayRef),
    /// Columns against the rows of as many arrays.
    In(Vec<usize>, Vec<ArrayRef>),
}

/// One value of a date, time or integer column.
pub(crate) fn value_of(kind: &ColumnType, value: i64) -> ArrayRef {
    // A bound can lie past a narrow column's range.
    let kind = if kind.is_integer() { &ColumnType::BigInt } else { kind };
    from_ints(vec![value], None, &arrow_type(kind, UTC))
        .unwrap_or_else(|_| Arc::new(arrow::array::Int64Array::from(vec![value])))
}

impl Predicate {
    pub const ALWAYS: Self = Self::And(Vec::new());

    /// `from <= column < to`, which NULL never passes.
    pub fn range(column: usize, kind: &ColumnType, from: Option<i64>, to: Option<i64>) -> Self {
        let bounds = [(Comparison::AtLeast, from), (Comparison::Less, to)].into_iter();
        let parts: Vec<_> =
            bounds.filter_map(|(how, bound)| Some(Self::Compare(column, how, value_of(kind, bound?)))).collect();
        if parts.is_empty() { Self::Not(Box::new(Self::IsNull(column))) } else { Self::And(parts) }
    }

    pub fn and(self, other: Self) -> Self {
        Self::And(self.conjuncts().into_iter().chain(other.conjuncts()).cloned().collect())
    }

    pub(crate) fn conjuncts(&self) -> Vec<&Self> {
        match self {
            Self::And(parts) => parts.iter().flat_map(Self::conjuncts).collect(),
            Self::Or(parts) if parts.len() == 1 => parts[0].conjuncts(),
            other => vec![other],
        }
    }

    /// The conjuncts that pass `test`: a predicate that lets at least the same rows through.
    pub(crate) fn keeping(&self, test: impl Fn(&Self) -> bool) -> Self {
        Self::And(self.conjuncts().into_iter().filter(|part| test(part)).cloned().collect())
    }

    /// The same predicate with NOT only before IS NULL. In that form a test may be false where it should be unknown.
    pub(crate) fn negations_inward(&self) -> Self {
        let each = |parts: &[Self], negates: bool| {
            parts
                .iter()
                .map(|part| if negates { Self::Not(Box::new(part.clone())) } else { part.clone() }.negations_inward())
                .collect()
        };
        match self {
            Self::And(parts) => Self::And(each(parts, false)),
            Self::Or(parts) => Self::Or(each(parts, false)),
            Self::Not(inner) => match &**inner {
                Self::And(parts) => Self::Or(each(parts, true)),
                Self::Or(parts) => Self::And(each(parts, true)),
                Self::Not(twice) => twice.negations_inward(),
                Self::Compare(column, how, value) => {
                    let opposites: &[Comparison] = match how {
                        Comparison::Equal => &[Comparison::Less, Comparison::Greater],
                        Comparison::Less => &[Comparison::AtLeast],
                        Comparison::AtMost => &[Comparison::Greater],
                        Comparison::Greater => &[Comparison::AtMost],
                        Comparison::AtLeast => &[Comparison::Less],
                    };
                    Self::Or(opposites.iter().map(|how| Self::Compare(*column, *how, Arc::clone(value))).collect())
                }
                Self::IsNull(_) | Self::In(..) => self.clone(),
            },
            _ => self.clone(),
        }
    }

    pub(crate) fn columns(&self) -> Vec<usize> {
        match self {
            Self::And(parts) | Self::Or(parts) => parts.iter().flat_map(Self::columns).collect(),
            Self::Not(inner) => inner.columns(),
            Self::IsNull(column) | Self::Compare(column, ..) => vec![*column],
            Self::In(columns, _) => columns.clone(),
        }
    }

    /// The predicate for those rows whose `column` is NULL, or for the others.
    pub(crate) fn given_null(&self, column: usize, is_null: bool) -> Self {
        let each = |parts: &[Self]| parts.iter().map(|part| part.given_null(column, is_null)).collect::<Vec<_>>();
        match self {
            Self::And(parts) => Self::And(each(parts)),
            Self::Or(parts) => Self::Or(each(parts).into_iter().filter(|part| part.may_pass(&|_| None)).collect()),
            Self::IsNull(own) if *own == column && is_null => Self::ALWAYS,
            Self::IsNull(own) if *own == column => Self::Or(Vec::new()),
            Self::Compare(own, ..) if *own == column && is_null => Self::Or(Vec::new()),
            other => other.clone(),
        }
    }

    /// False if no row can pass whose columns lie within `bounds`, which gives a column's least and
    /// greatest value and whether it holds NULL.
    pub(crate) fn may_pass(&self, bounds: &impl Fn(usize) -> Option<(i64, i64, bool)>) -> bool {
        match self {
            Self::And(parts) => parts.iter().all(|part| part.may_pass(bounds)),
            Self::Or(parts) => parts.iter().any(|part| part.may_pass(bounds)),
            Self::IsNull(column) => bounds(*column).is_none_or(|(_, _, has_nulls)| has_nulls),
            Self::Compare(column, how, value) => {
                bounds(*column).zip(to_ints(value)).is_none_or(|((min, max, _), value)| match how {
                    Comparison::Equal => (min..=max).contains(&value[0]),
                    Comparison::Less => min < value[0],
                    Comparison::AtMost => min <= value[0],
                    Comparison::Greater => max > value[0],
                    Comparison::AtLeast => max >= value[0],
                })
            }
            Self::Not(_) | Self::In(..) => true,
        }
    }

    /// Prepares the predicate for batches that hold `present`, in that order.
    fn compile(&self, present: &[usize]) -> Result<Test> {
        let place = |column: &usize| {
            present.iter().position(|known| known == column).ok_or_else(|| Error::bug("a tested column was not read"))
        };
        Ok(match self {
            Self::And(parts) | Self::Or(parts) => {
                let is_and = matches!(self, Self::And(_));
                let parts = parts.iter().map(|part| part.compile(present)).collect::<Result<Vec<_>>>()?;
                let combine = if is_and { and_kleene } else { or_kleene };
                Box::new(move |batch| {
                    let start = BooleanArray::from(vec![is_and; batch.num_rows()]);
                    parts.iter().try_fold(start, |so_far, part| combine(&so_far, &part(batch)?))
                })
            }
            Self::Not(inner) => {
                let inner = inner.compile(present)?;
                Box::new(move |batch| not(&inner(batch)?))
            }
            Self::IsNull(column) => {
                let place = place(column)?;
                Box::new(move |batch| is_null(batch.column(place)))
            }
            Self::Compare(column, how, value) => {
                let (place, value) = (place(column)?, Arc::clone(value));
                let compare = match how {
                    Comparison::Equal => cmp::eq,
                    Comparison::Less => cmp::lt,
                    Comparison::AtMost => cmp::lt_eq,
                    Comparison::Greater => cmp::gt,
                    Comparison::AtLeast => cmp::gt_eq,
                };
                Box::new(move |batch| {
                    compare(&arrow::compute::cast(batch.column(place), value.data_type())?, &Scalar::new(&value))
                })
            }
            Self::In(columns, values) => {
                let places = columns.iter().map(place).collect::<Result<Vec<_>>>()?;
                let wanted: HashSet<RowId> = row_ids(values)?.into_iter().collect();
                Box::new(move |batch| {
                    let ids = row_ids(batch.project(&places)?.columns())
                        .map_err(|error| ArrowError::ExternalError(error.into()))?;
                    Ok(ids.iter().map(|id| Some(wanted.contains(id))).collect())
                })
            }
        })
    }
}

type Test = Box<dyn Fn(&RecordBatch) -> Result<BooleanArray, ArrowError>>;

/// Appends the columns of `more` that `columns` lacks, and returns where each of `more` now is.
pub(crate) fn include(columns: &mut Vec<usize>, more: &[usize]) -> Vec<usize> {
    let place = |column: &usize| {
        columns.iter().position(|known| known == column).unwrap_or_else(|| {
            columns.push(*column);
            columns.len() - 1
        })
    };
    more.iter().map(place).collect()
}

/// Serves `read` from a `scan` that gives the columns it is asked for, but does not apply `filter`.
pub(crate) fn scan_and_filter(
    read: &Read,
    filter: &Predicate,
    sink: Sink<'_>,
    scan: impl FnOnce(&[usize], Sink<'_>) -> Result<()>,
) -> Result<Vec<u64>> {
    let mut columns = Vec::new();
    let wanted = include(&mut columns, &read.columns);
    include(&mut columns, &filter.columns());
    let test = filter.compile(&columns)?;
    scan(&columns, &mut |batch| {
        let passed = test(&batch)
            .and_then(|passes| filter_record_batch(&batch.project(&wanted)?, &passes))
            .map_err(Error::bug)?;
        if passed.num_rows() == 0 { Ok(()) } else { sink(passed) }
    })?;
    Ok(Vec::new())
}
