//! Row-level security. A viewer's catalog gives each table as a plan over the rows and columns that they may see, so
//! views, lookups, measures and every cache key follow from it.
//!
//! The optimizer may still run a viewer's expression before the filter, where its failure would tell of another's row.
//! So a plan that holds an expression which can fail is made again behind a barrier that nothing is moved past.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, Result, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use tidemill_model::roles::Policy;
use tidemill_model::syntax::identifier;
use tidemill_model::{Error, ErrorKind, Model};

use crate::added_columns::{labelled, scan};
use crate::catalog::Catalog;
use crate::error::external;
use crate::session::has_none;
use crate::table::ModelTable;

/// No filter is moved below a limit.
const BARRIER_ROWS: usize = 1 << 60;
/// They give a value for every argument.
const TOTAL_FUNCTIONS: [&str; 12] = [
    "date_trunc",
    "date_part",
    "coalesce",
    "nullif",
    "lower",
    "upper",
    "starts_with",
    "ends_with",
    "btrim",
    "character_length",
    "concat",
    "to_local_time",
];

#[derive(Debug, Clone)]
pub(crate) struct Guard {
    pub policy: Arc<Policy>,
    /// The model as far as the viewer's measures and messages may know it.
    pub model: Arc<Model>,
    /// Filters are planned on all rows, and in the model's zone.
    pub open: (Arc<Catalog>, Arc<SessionState>),
    pub has_barrier: bool,
}

impl Guard {
    pub fn touches(&self, table: &str) -> bool {
        self.policy.conditions.contains_key(table) || self.policy.hidden_columns.iter().any(|(own, _)| own == table)
    }
}

impl Catalog {
    /// The stored columns of a table, as far as the viewer sees them.
    pub async fn visible(&self, table: &ModelTable) -> Result<LogicalPlanBuilder> {
        let name = table.name.to_ascii_lowercase();
        let Some(guard) = self.guard.as_ref().filter(|guard| guard.touches(&name)) else {
            return scan(&name, Arc::new(table.clone()));
        };
        let (open, state) = &guard.open;
        let rows = match guard.policy.conditions.get(&name) {
            Some(condition) => {
                let sql = format!("SELECT * FROM {} WHERE {condition}", identifier(&name));
                // The planner's message may name what is hidden.
                let unplanned = |_| external(filter_fails());
                let mut plan = LogicalPlanBuilder::new(Box::pin(open.plan(&sql, state)).await.map_err(unplanned)?.plan);
                let asked = self.state()?.config_options().execution.time_zone.clone();
                if let Some(asked) =
                    asked.filter(|asked| Some(asked) != state.config_options().execution.time_zone.as_ref())
                {
                    let analyzed =
                        state.analyzer().execute_and_check(plan.build()?, state.config_options(), |_, _| {})?;
                    plan = labelled(LogicalPlanBuilder::new(analyzed), &asked)?;
                }
                if guard.has_barrier { plan.limit(0, Some(BARRIER_ROWS))? } else { plan }
            }
            None => scan(&name, Arc::new(table.clone()))?,
        };
        let shown = table.rows.schema.fields().iter().filter(|field| !guard.policy.hides(&name, field.name()));
        rows.project(shown.map(|field| Expr::Column(Column::new_unqualified(field.name()))))?
            .alias(TableReference::bare(name))
    }
}

pub(crate) fn filter_fails() -> Error {
    Error::denied("your role's filter cannot be applied; tell the model's owner")
}

/// An error of a source or of the store may quote any row.
pub(crate) fn masked(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Query | ErrorKind::Denied | ErrorKind::Cancelled | ErrorKind::Busy => error,
        kind => Error::new(kind, "the rows could not be read; a contributor who runs the query is told why"),
    }
}

fn is_widening(from: &DataType, to: &DataType) -> bool {
    use DataType::{Date32, Decimal128, Float64, Int16, Int32, Int64, Timestamp};
    let digits = |kind: &DataType| match kind {
        Int16 => Some(5),
        Int32 => Some(10),
        Int64 => Some(19),
        Decimal128(precision, scale) => Some(i16::from(*precision) - i16::from(*scale)),
        _ => None,
    };
    match (from, to) {
        (Date32 | Timestamp(..), Date32 | Timestamp(datafusion::arrow::datatypes::TimeUnit::Microsecond, _)) => true,
        (_, Float64) => from.is_numeric(),
        _ if from == to || from.is_string() && to.is_string() => true,
        _ => {
            (from.is_integer() || to.is_decimal()) && digits(from).zip(digits(to)).is_some_and(|(from, to)| from <= to)
        }
    }
}

fn may_fail(expr: &Expr, schema: &DFSchema, may_overflow: bool) -> bool {
    let fails = |expr: &Expr| {
        Ok(match expr {
            _ if crate::semantics::arithmetic(expr).is_some() => !may_overflow,
            Expr::BinaryExpr(binary) => {
                !(binary.op.is_logic_operator() || binary.op.negate().is_some() && binary.op.swap().is_some())
            }
            Expr::Cast(cast) => {
                !cast.expr.get_type(schema).is_ok_and(|from| is_widening(&from, cast.field.data_type()))
            }
            Expr::Like(like) => like.pattern.as_literal().is_none(),
            Expr::ScalarFunction(call) => {
                !TOTAL_FUNCTIONS.contains(&call.name())
                    || call.name().starts_with("date_") && call.args[0].as_literal().is_none()
            }
            Expr::AggregateFunction(call) => !["count", "sum", "min", "max", "avg"].contains(&call.func.name()),
            Expr::Column(_)
            | Expr::Literal(..)
            | Expr::Alias(_)
            | Expr::Not(_)
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::IsTrue(_)
            | Expr::IsFalse(_)
            | Expr::IsNotTrue(_)
            | Expr::IsNotFalse(_)
            | Expr::Between(_)
            | Expr::InList(_)
            | Expr::Case(_)
            | Expr::TryCast(_)
            | Expr::GroupingSet(_)
            | Expr::ScalarSubquery(_) => false,
            _ => true,
        })
    };
    expr.exists(fails).unwrap_or(true)
}

/// Whether the node's inputs are rows of tables, and not yet results.
fn has_raw_inputs(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::TableScan(_))
        || node.inputs().into_iter().any(|input| !matches!(input, LogicalPlan::Aggregate(_)) && has_raw_inputs(input))
}

/// Whether the optimized `plan` can run without a barrier.
///
/// Sums of products may: they fail, if at all, before the first row is given, and the query is then run again.
pub(crate) fn is_leakproof(plan: &LogicalPlan) -> bool {
    fn ends_in_aggregate(plan: &LogicalPlan) -> bool {
        matches!(plan, LogicalPlan::Aggregate(_)) || matches!(plan.inputs()[..], [only] if ends_in_aggregate(only))
    }
    let may_overflow = ends_in_aggregate(plan);
    has_none(plan, |node| {
        let schema = match node {
            LogicalPlan::TableScan(scan) => {
                DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())
                    .unwrap_or_else(|_| DFSchema::empty())
            }
            _ => merge_schema(&node.inputs()),
        };
        let may_overflow = may_overflow && matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Projection(_));
        has_raw_inputs(node) && node.expressions().iter().any(|expr| may_fail(expr, &schema, may_overflow))
    })
}
