//! Arithmetic that neither wraps nor runs out of digits at ordinary sizes.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Decimal128Array};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, i256};
use datafusion::arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, Operator};
use datafusion::physical_expr_common::datum::apply;

use super::function::Kernel;

/// The places of a decimal quotient or average.
pub(super) const QUOTIENT_SCALE: i8 = 16;
/// A product with more places would leave too few of a decimal's 38 digits before the point.
pub(super) const PRODUCT_SCALE_MAX: i8 = 20;

/// Integer arithmetic that fails where DataFusion's would wrap.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Checked(pub Operator);

/// The operands of `+`, `-` or `*`, checked or not.
pub(crate) fn arithmetic(expr: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    match (expr, Checked::of(expr)) {
        (
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
                right,
            }),
            _,
        ) => Some((left, *op, right)),
        (_, Some((Checked(operator), [left, right]))) => Some((left, *operator, right)),
        _ => None,
    }
}

impl Kernel for Checked {
    fn name(&self) -> &'static str {
        match self.0 {
            Operator::Plus => "add",
            Operator::Minus => "subtract",
            _ => "multiply",
        }
    }

    fn return_type(&self, arguments: &[DataType]) -> DataType {
        arguments[0].clone()
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, _: &DataType) -> Result<ArrayRef> {
        let kernel = match self.0 {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        apply(&arguments[0], &arguments[1], kernel)?.into_array(rows)
    }
}

/// The quotient or product of two decimals, rounded to [`QUOTIENT_SCALE`] places or to those of an operand.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Rounded(pub Operator);

fn scale(data_type: &DataType) -> i8 {
    if let DataType::Decimal128(_, scale) = data_type { *scale } else { 0 }
}

/// Halves go away from zero.
fn rounded_quotient(dividend: i256, divisor: i256) -> Option<i128> {
    let half = divisor.checked_abs()? >> 1_u8;
    let nudged = dividend.checked_add(if dividend.is_negative() { half.wrapping_neg() } else { half })?;
    match nudged.to_i128().zip(divisor.to_i128()) {
        Some((dividend, divisor)) => dividend.checked_div(divisor),
        None => nudged.checked_div(divisor)?.to_i128(),
    }
}

impl Kernel for Rounded {
    fn name(&self) -> &'static str {
        if self.0 == Operator::Divide { "divide" } else { "rounded_multiply" }
    }

    fn return_type(&self, arguments: &[DataType]) -> DataType {
        DataType::Decimal128(38, arguments.iter().map(scale).fold(QUOTIENT_SCALE, i8::max))
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, result: &DataType) -> Result<ArrayRef> {
        const LIMIT: u128 = 10_u128.pow(38);
        let (left, right) = (arguments[0].to_array(rows)?, arguments[1].to_array(rows)?);
        let [of_left, of_right, of_result] =
            [left.data_type(), right.data_type(), result].map(|of| i32::from(scale(of)));
        let divides = self.0 == Operator::Divide;
        let factor = i256::from(10).checked_pow(
            if divides { of_result + of_right - of_left } else { of_left + of_right - of_result }.unsigned_abs(),
        );
        let values: Decimal128Array = try_binary(
            left.as_primitive::<Decimal128Type>(),
            right.as_primitive::<Decimal128Type>(),
            |left, right| {
                let compute = |left: i256, right: i256| {
                    if divides {
                        rounded_quotient(left.checked_mul(factor?)?, right)
                    } else {
                        rounded_quotient(left.checked_mul(right)?, factor?)
                    }
                };
                compute(left.into(), right.into()).filter(|value| value.unsigned_abs() < LIMIT).ok_or_else(|| {
                    match right {
                        0 => ArrowError::DivideByZero,
                        _ => ArrowError::ArithmeticOverflow(format!(
                            "a result has more than {} digits before the point; cast an operand to double",
                            38 - of_result
                        )),
                    }
                })
            },
        )?;
        Ok(Arc::new(values.with_data_type(result.clone())))
    }
}

/// Rounds a float as PostgreSQL's cast to an integer does.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct RoundHalfEven;

impl Kernel for RoundHalfEven {
    fn name(&self) -> &'static str {
        "round_half_even"
    }

    fn return_type(&self, _: &[DataType]) -> DataType {
        DataType::Float64
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(
            arguments[0].to_array(rows)?.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even),
        ))
    }
}
