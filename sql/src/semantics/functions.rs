//! Scalar functions that stand in for operators and casts.

use std::sync::Arc;

use chrono_tz::Tz;
use datafusion::arrow::array::{Array, AsArray, timezone};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{
    DataType, Field, FieldRef, Float64Type, TimeUnit, TimestampMicrosecondType as Micros,
};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err, plan_err};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use tidemill_model::zone;

pub(crate) const TIMEZONE: &str = "timezone";

/// Integer arithmetic that fails where DataFusion's would wrap.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operator: Operator,
    signature: Signature,
}

pub(super) fn checked(left: Expr, operator: Operator, right: Expr) -> Expr {
    ScalarUDF::from(Checked { operator, signature: Signature::any(2, Volatility::Immutable) }).call(vec![left, right])
}

/// The operands of `+`, `-` or `*`, checked or not.
pub(crate) fn arithmetic(expr: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) => Some((left, *op, right)),
        Expr::ScalarFunction(call) => {
            Some((call.args.first()?, call.func.inner().downcast_ref::<Checked>()?.operator, call.args.get(1)?))
        }
        _ => None,
    }
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "add",
            Operator::Minus => "subtract",
            _ => "multiply",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let is_nullable = args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), args.arg_fields[0].data_type().clone(), is_nullable)))
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        datafusion::physical_expr_common::datum::apply(&args.args[0], &args.args[1], |left, right| {
            kernel(left, right).map_err(|error| match error {
                ArrowError::ArithmeticOverflow(what) => {
                    ArrowError::ArithmeticOverflow(format!("integer out of range. {what}"))
                }
                other => other,
            })
        })
    }
}

/// Rounds a float as PostgreSQL's cast to an integer does.
#[derive(Debug, PartialEq, Eq, Hash)]
struct RoundHalfEven(Signature);

pub(super) fn round_half_even(double: Expr) -> Expr {
    ScalarUDF::from(RoundHalfEven(Signature::any(1, Volatility::Immutable))).call(vec![double])
}

impl ScalarUDFImpl for RoundHalfEven {
    fn name(&self) -> &str {
        "round_half_even"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = args.args[0].to_array(args.number_rows)?;
        Ok(ColumnarValue::Array(Arc::new(
            values.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even),
        )))
    }
}

/// `timezone(zone, value)`, which is `value AT TIME ZONE zone`: an instant's wall time there, or a wall time's instant.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Timezone {
    session_zone: Tz,
    signature: Signature,
}

pub(super) fn timezone(session_zone: Tz) -> Arc<ScalarUDF> {
    Arc::new(Timezone { session_zone, signature: Signature::user_defined(Volatility::Immutable) }.into())
}

fn named_zone(name: &str) -> Result<timezone::Tz> {
    if name.starts_with(['+', '-']) {
        return exec_err!(
            "PostgreSQL and ISO 8601 read the sign of '{name}' in opposite ways; name a zone, such as 'Europe/Berlin'"
        );
    }
    let known =
        || chrono_tz::TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name))?.name().parse().ok();
    name.parse().ok().or_else(known).ok_or_else(|| exec_datafusion_err!("unknown time zone '{name}'"))
}

impl Timezone {
    fn timestamp(&self, is_instant: bool) -> DataType {
        DataType::Timestamp(TimeUnit::Microsecond, is_instant.then(|| self.session_zone.name().into()))
    }
}

impl ScalarUDFImpl for Timezone {
    fn name(&self) -> &str {
        TIMEZONE
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match types {
            [_, DataType::Timestamp(_, zone)] => {
                Ok(vec![DataType::Utf8, DataType::Timestamp(TimeUnit::Microsecond, zone.clone())])
            }
            [_, other] if other.is_string() || matches!(other, DataType::Date32 | DataType::Null) => {
                Ok(vec![DataType::Utf8, self.timestamp(true)])
            }
            _ => plan_err!("AT TIME ZONE takes a timestamp and the name of a zone"),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(self.timestamp(matches!(types.get(1), Some(DataType::Timestamp(_, None)))))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = args.args[1].to_array(args.number_rows)?;
        let to_instant = matches!(values.data_type(), DataType::Timestamp(_, None));
        let shift = |zone: &timezone::Tz, micros| {
            if to_instant { zone::to_instant(zone, micros) } else { zone::to_wall(zone, micros) }
        };
        let micros = values.as_primitive::<Micros>();
        let shifted = match &args.args[0] {
            ColumnarValue::Scalar(ScalarValue::Utf8(Some(name))) => {
                named_zone(name).map(|zone| micros.unary::<_, Micros>(|value| shift(&zone, value)))?
            }
            names => {
                let names = names.to_array(args.number_rows)?;
                let pairs = names.as_string::<i32>().iter().zip(micros).map(|(name, value)| name.zip(value));
                pairs
                    .map(|pair| pair.map(|(name, value)| Ok(shift(&named_zone(name)?, value))).transpose())
                    .collect::<Result<_>>()?
            }
        };
        Ok(ColumnarValue::Array(Arc::new(shifted.with_data_type(self.timestamp(to_instant)))))
    }
}
