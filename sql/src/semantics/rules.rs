//! Rewrites of expressions around DataFusion's type coercion, before any constant is folded.

use chrono_tz::Tz;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::math::expr_fn::round;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Union, cast, lit};
use datafusion::optimizer::AnalyzerRule;

use super::QUOTIENT_SCALE;
use super::functions::{checked, round_half_even, timezone};

/// Applies `rewrite` to every expression from the leaves up, and keeps the names of the plan's columns.
fn rewrite_all(plan: LogicalPlan, rewrite: impl Fn(Expr, &DFSchema) -> Result<Expr>) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        let rewritten = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr
                .transform_up(|expr| rewrite(expr, &schema).map(Transformed::yes))?
                .update_data(|expr| name.restore(expr)))
        })?;
        Ok(Transformed::yes(match rewritten.data {
            LogicalPlan::Union(union) => {
                let has_nanoseconds = union.schema.fields().iter().any(|field| is_nanoseconds(field.data_type()));
                LogicalPlan::Union(if has_nanoseconds { Union::try_new_with_loose_types(union.inputs)? } else { union })
            }
            other => other.recompute_schema()?,
        }))
    })
    .data()
}

fn is_nanoseconds(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(TimeUnit::Nanosecond, _))
}

/// The type, if it can be told yet.
fn type_of(expr: &Expr, schema: &DFSchema) -> DataType {
    expr.get_type(schema).unwrap_or(DataType::Null)
}

/// Nanoseconds reach only to 2262, so functions that give them are cast to microseconds.
fn without_nanoseconds(call: Expr, schema: &DFSchema) -> Expr {
    match type_of(&call, schema) {
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => cast(call, DataType::Timestamp(TimeUnit::Microsecond, zone)),
        _ => call,
    }
}

#[derive(Debug)]
pub(super) struct BeforeCoercion;

/// The operands of `expr` that are brought to one type.
fn alike_operands(expr: &mut Expr) -> Vec<&mut Expr> {
    const CHOOSERS: [&str; 6] = ["coalesce", "greatest", "least", "nullif", "nvl", "make_array"];
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, right, .. }) => vec![left, right],
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => [list.expr.as_mut()].into_iter().chain(&mut list.list).collect(),
        Expr::Case(case) => {
            case.when_then_expr.iter_mut().map(|(_, then)| then.as_mut()).chain(case.else_expr.as_deref_mut()).collect()
        }
        Expr::ScalarFunction(call) if CHOOSERS.contains(&call.name()) => call.args.iter_mut().collect(),
        _ => Vec::new(),
    }
}

impl AnalyzerRule for BeforeCoercion {
    fn name(&self) -> &str {
        "postgres_operand_types"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_all(plan, |mut expr, schema| {
            // DataFusion would make the float a decimal, and lose its small digits or fail on its large ones.
            let operands: Vec<_> =
                alike_operands(&mut expr).into_iter().map(|operand| (type_of(operand, schema), operand)).collect();
            if operands.iter().any(|(data_type, _)| data_type.is_floating()) {
                for (_, decimal) in operands.into_iter().filter(|(data_type, _)| data_type.is_decimal()) {
                    *decimal = cast(std::mem::take(decimal), DataType::Float64);
                }
            }
            Ok(match expr {
                Expr::ScalarFunction(_) => without_nanoseconds(expr, schema),
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) => {
                    // Arrow gives a quotient only four places more than its dividend.
                    let scale = QUOTIENT_SCALE - 4;
                    match (type_of(&left, schema), type_of(&right, schema)) {
                        (DataType::Decimal128(_, own), _) if own < scale => {
                            cast(*left, DataType::Decimal128(38, scale)) / *right
                        }
                        (whole, DataType::Decimal128(..)) if whole.is_integer() => {
                            cast(*left, DataType::Decimal128(38, scale)) / *right
                        }
                        _ => *left / *right,
                    }
                }
                other => other,
            })
        })
    }
}

#[derive(Debug)]
pub(super) struct AfterCoercion {
    pub zone: Tz,
}

impl AfterCoercion {
    fn cast(&self, value: Expr, to: &DataType, schema: &DFSchema) -> Expr {
        let from = type_of(&value, schema);
        let convert = |value, zone: &Option<_>| {
            timezone(self.zone).call(vec![
                lit(self.zone.name()),
                cast(value, DataType::Timestamp(TimeUnit::Microsecond, zone.clone())),
            ])
        };
        let to = match to {
            DataType::Timestamp(TimeUnit::Nanosecond, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
            other => other.clone(),
        };
        let value = match (&from, &to) {
            // Arrow takes an instant's wall time in UTC, and fails on a wall time that a clock change repeats or skips.
            (DataType::Timestamp(_, zone @ Some(_)), DataType::Timestamp(_, None)) if self.zone != Tz::UTC => {
                convert(value, zone)
            }
            (DataType::Timestamp(_, None) | DataType::Date32, DataType::Timestamp(_, Some(_)))
                if self.zone != Tz::UTC =>
            {
                convert(value, &None)
            }
            (DataType::Int64, DataType::Timestamp(_, zone)) => {
                cast(value, DataType::Timestamp(TimeUnit::Second, zone.clone()))
            }
            (DataType::Decimal128(_, 1..) | DataType::Decimal256(_, 1..), _) if to.is_integer() => round(vec![value]),
            _ if from.is_floating() && to.is_integer() => round_half_even(cast(value, DataType::Float64)),
            _ => value,
        };
        cast(value, to)
    }
}

impl AnalyzerRule for AfterCoercion {
    fn name(&self) -> &str {
        "postgres_overflow_and_time"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        rewrite_all(plan, |expr, schema| {
            let is_integer = |operand: &Expr| type_of(operand, schema).is_integer();
            Ok(match expr {
                Expr::BinaryExpr(BinaryExpr {
                    left,
                    op: op @ (Operator::Plus | Operator::Minus | Operator::Multiply),
                    right,
                }) if is_integer(&left) && is_integer(&right) => checked(*left, op, *right),
                Expr::Negative(value) if is_integer(&value) => {
                    checked(lit(ScalarValue::new_zero(&value.get_type(schema)?)?), Operator::Minus, *value)
                }
                Expr::Cast(own) => self.cast(*own.expr, own.field.data_type(), schema),
                Expr::ScalarFunction(_) => without_nanoseconds(expr, schema),
                other => other,
            })
        })
    }
}
