//! Lengths of time. A difference of timestamps is an Arrow duration, which adds and averages well; these
//! functions let it meet intervals, which Arrow would compare field by field.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, IntervalMonthDayNanoArray};
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, DurationMicrosecondType, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    IntervalUnit, TimeUnit,
};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, cast, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use tidemill_model::zone::MICROS_PER_DAY;
use tidemill_storage::values::strict_cast;

use super::function::Kernel;

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

pub(super) fn is_length(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Duration(_) | DataType::Interval(_))
}

/// A duration's whole days are counted as days.
fn intervals(lengths: &ColumnarValue, rows: usize) -> Result<IntervalMonthDayNanoArray> {
    let lengths = lengths.to_array(rows)?;
    if !matches!(lengths.data_type(), DataType::Duration(_)) {
        return Ok(strict_cast(&lengths, &INTERVAL)?.as_primitive().clone());
    }
    let micros = strict_cast(&lengths, &DataType::Duration(TimeUnit::Microsecond))?;
    Ok(micros
        .as_primitive::<DurationMicrosecondType>()
        .unary(|micros| IntervalMonthDayNano::new(0, (micros / MICROS_PER_DAY) as i32, micros % MICROS_PER_DAY * 1000)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Length {
    /// As an interval of days and time.
    Justified,
    /// In nanoseconds, with 30 days to a month: what PostgreSQL compares.
    Span,
    /// Times a float.
    Scaled,
}

/// Fractions of months become days, and those of days become time.
fn scaled(interval: IntervalMonthDayNano, factor: f64) -> Result<IntervalMonthDayNano, ArrowError> {
    let settled = |value: f64| (value * 1e9).round() / 1e9;
    let months = settled(f64::from(interval.months) * factor);
    let days = settled(f64::from(interval.days) * factor + months.fract() * 30.0);
    let micros = (interval.nanoseconds as f64 / 1000.0 * factor + days.fract() * MICROS_PER_DAY as f64).round();
    let fits = months.abs() < 2e9 && days.abs() < 2e9 && micros.abs() < 9e15;
    fits.then(|| IntervalMonthDayNano::new(months as i32, days as i32, micros as i64 * 1000))
        .ok_or_else(|| ArrowError::ArithmeticOverflow("an interval is too long".to_owned()))
}

impl Kernel for Length {
    fn name(&self) -> &'static str {
        match self {
            Self::Justified => "justify_hours",
            Self::Span => "interval_span",
            Self::Scaled => "scale_interval",
        }
    }

    fn return_type(&self, _: &[DataType]) -> DataType {
        if *self == Self::Span { DataType::Decimal128(38, 0) } else { INTERVAL }
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, result: &DataType) -> Result<ArrayRef> {
        let intervals = intervals(&arguments[0], rows)?;
        let span = |own: IntervalMonthDayNano| {
            (i128::from(own.months) * 30 + i128::from(own.days)) * i128::from(MICROS_PER_DAY) * 1000
                + i128::from(own.nanoseconds)
        };
        Ok(match self {
            Self::Justified => Arc::new(intervals),
            Self::Span => Arc::new(intervals.unary::<_, Decimal128Type>(span).with_data_type(result.clone())),
            Self::Scaled => Arc::new(try_binary::<_, _, _, IntervalMonthDayNanoType>(
                &intervals,
                arguments[1].to_array(rows)?.as_primitive::<Float64Type>(),
                scaled,
            )?),
        })
    }
}

/// Plans `2 * INTERVAL '1 day'` and `INTERVAL '1 day' / 2`, which Arrow lacks.
#[derive(Debug)]
pub(super) struct ScaledLengths;

impl ExprPlanner for ScaledLengths {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let scales = matches!(expr.op, BinaryOperator::Multiply | BinaryOperator::Divide);
        let is_own = |operand: &Expr| scales && operand.get_type(schema).is_ok_and(|of| is_length(&of));
        let (length, factor) = match (is_own(&expr.left), &expr.op, is_own(&expr.right)) {
            (true, BinaryOperator::Multiply, false) => (expr.left, cast(expr.right, DataType::Float64)),
            (false, BinaryOperator::Multiply, true) => (expr.right, cast(expr.left, DataType::Float64)),
            (true, BinaryOperator::Divide, false) => (expr.left, lit(1.0) / cast(expr.right, DataType::Float64)),
            _ => return Ok(PlannerResult::Original(expr)),
        };
        Ok(PlannerResult::Planned(Length::Scaled.call(vec![length, factor])))
    }
}
