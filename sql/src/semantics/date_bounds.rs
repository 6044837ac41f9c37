//! `day >= current_date - INTERVAL '7 days'` compares timestamps. This rule makes it a comparison of dates again,
//! which prunes partitions and can be sent to a source.

use chrono_tz::Tz;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use tidemill_model::zone::{self, MICROS_PER_DAY};

use super::TIMEZONE;

#[derive(Debug)]
pub(super) struct DateBounds;

/// The date whose midnight `expr` is, and the zone of that midnight.
fn midnight_of<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<(&'a Expr, Tz)> {
    match expr {
        Expr::Cast(cast) => match (cast.expr.get_type(schema).ok()?, cast.field.data_type()) {
            (DataType::Date32, DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
                Some((&cast.expr, zone.as_ref().map_or(Ok(Tz::UTC), |zone| zone.parse()).ok()?))
            }
            (from, to) => midnight_of(&cast.expr, schema).filter(|_| from == *to),
        },
        Expr::ScalarFunction(call)
            if call.name() == TIMEZONE && matches!(call.args[1].get_type(schema), Ok(DataType::Timestamp(_, None))) =>
        {
            let (day, _) = midnight_of(&call.args[1], schema).filter(|(_, zone)| *zone == Tz::UTC)?;
            Some((day, call.args[0].as_literal()?.try_as_str()??.parse().ok()?))
        }
        _ => None,
    }
}

fn as_dates(BinaryExpr { left, op, right }: &BinaryExpr, schema: &DFSchema) -> Option<Expr> {
    let (value, operator, limit) =
        if right.as_literal().is_some() { (left, *op, right) } else { (right, op.swap()?, left) };
    let (ScalarValue::TimestampMicrosecond(Some(limit), _), (day, zone)) =
        (limit.as_literal()?, midnight_of(value, schema)?)
    else {
        return None;
    };
    let first_from = |limit: i64| {
        let near = limit.div_euclid(MICROS_PER_DAY);
        let first =
            (near - 1..=near + 2).find(|day| zone::to_instant(&zone, day.saturating_mul(MICROS_PER_DAY)) >= limit)?;
        Some(lit(ScalarValue::Date32(Some(first.try_into().ok()?))))
    };
    let (at_least, above, day) = (first_from(*limit)?, first_from(limit.checked_add(1)?)?, day.clone());
    Some(match operator {
        Operator::GtEq => day.gt_eq(at_least),
        Operator::Gt => day.gt_eq(above),
        Operator::Lt => day.lt(at_least),
        Operator::LtEq => day.lt(above),
        Operator::Eq if at_least != above => day.eq(at_least),
        _ => return None,
    })
}

impl OptimizerRule for DateBounds {
    fn name(&self) -> &str {
        "date_bounds"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let schema = filter.input.schema().clone();
        plan.map_expressions(|condition| {
            condition.transform_up(|expr| {
                let simpler = if let Expr::BinaryExpr(binary) = &expr { as_dates(binary, &schema) } else { None };
                Ok(simpler.map_or(Transformed::no(expr), Transformed::yes))
            })
        })
    }
}
