//! Keeps a query away from the source when its filters exclude the live range, directly or through a join.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, Filter, Join, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, lit,
};
use datafusion::physical_plan::collect;
use tidemill_storage::values::from_ints;

use super::aggregate::reads_live_rows;
use super::stored_only;
use crate::flatten::{Flat, Leaf, Origin, inline, is_movable};
use crate::operator::physical;
use crate::rewrite::{Rewriter, Scope};
use crate::semantics::arithmetic;
use crate::session::is_repeatable;
use crate::table::ModelTable;

/// A hybrid table's partition column, and its first live value.
struct Seam<'a> {
    column: Expr,
    schema: DFSchema,
    first: RecordBatch,
    state: &'a SessionState,
}

impl<'a> Seam<'a> {
    fn of(leaf: &Leaf, state: &'a SessionState) -> Option<Self> {
        let Origin::Table(table, _) = &leaf.origin else { return None };
        let (at, start) = table.live.as_ref()?.start?;
        let (name, field) = leaf.schema.qualified_field(at);
        let schema = DFSchema::new_with_metadata(vec![(name.cloned(), Arc::clone(field))], Default::default()).ok()?;
        let first = RecordBatch::try_new(
            Arc::clone(schema.inner()),
            vec![from_ints(vec![start], None, field.data_type()).ok()?],
        )
        .ok()?;
        Some(Self { column: Expr::Column((name, field).into()), schema, first, state })
    }

    /// Whether `expr` is a function of the column that never falls as the column rises.
    fn rises(&self, expr: &Expr) -> bool {
        let text =
            |expr: &Expr| expr.as_literal().and_then(|value| value.try_as_str().flatten().map(str::to_lowercase));
        let is_ordered = |data_type: &DataType| {
            data_type.is_numeric() || matches!(data_type, DataType::Date32 | DataType::Timestamp(..))
        };
        match (expr, arithmetic(expr)) {
            (_, Some((left, Operator::Plus | Operator::Minus, Expr::Literal(..)))) => self.rises(left),
            (Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }), _) => {
                matches!(right.as_literal(), Some(ScalarValue::Int64(Some(1..)))) && self.rises(left)
            }
            (Expr::Cast(cast), _) => is_ordered(cast.field.data_type()) && self.rises(&cast.expr),
            (Expr::ScalarFunction(call), _) => match (call.name(), &call.args[..]) {
                ("date_trunc" | crate::semantics::TIMEZONE, [unit, value]) => text(unit).is_some() && self.rises(value),
                ("date_part", [unit, value]) => text(unit).is_some_and(|unit| unit == "year") && self.rises(value),
                _ => false,
            },
            _ => *expr == self.column,
        }
    }

    /// Whether the first live row, and so every later one, passes `value operator limit`.
    fn starts_past(&self, value: &Expr, operator: Operator, limit: &Expr) -> bool {
        let test = Expr::BinaryExpr(BinaryExpr::new(Box::new(value.clone()), operator, Box::new(limit.clone())));
        let evaluate = || {
            ScalarValue::try_from_array(
                &self.state.create_physical_expr(test, &self.schema)?.evaluate(&self.first)?.into_array(1)?,
                0,
            )
        };
        matches!(limit, Expr::Literal(..))
            && self.rises(value)
            && evaluate().is_ok_and(|answer| answer == ScalarValue::Boolean(Some(true)))
    }

    /// Whether no live row passes `condition`.
    fn is_excluded_by(&self, condition: &Expr) -> bool {
        match condition {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => self.is_excluded_by(left) || self.is_excluded_by(right),
                Operator::Or => self.is_excluded_by(left) && self.is_excluded_by(right),
                Operator::Lt => self.starts_past(left, Operator::GtEq, right),
                Operator::LtEq => self.starts_past(left, Operator::Gt, right),
                Operator::Gt => self.starts_past(right, Operator::GtEq, left),
                Operator::GtEq => self.starts_past(right, Operator::Gt, left),
                Operator::Eq => {
                    self.starts_past(left, Operator::Gt, right) || self.starts_past(right, Operator::Gt, left)
                }
                _ => false,
            },
            Expr::InList(list) => {
                !list.negated && list.list.iter().all(|value| self.starts_past(&list.expr, Operator::Gt, value))
            }
            Expr::Between(between) => !between.negated && self.starts_past(&between.expr, Operator::Gt, &between.high),
            Expr::IsNull(value) => **value == self.column,
            _ => false,
        }
    }
}

/// A join or filter that keeps only those rows of a hybrid table whose `key` is at most the result of `greatest`.
struct Bound {
    leaf: Leaf,
    key: Expr,
    greatest: LogicalPlan,
}

/// Pairs of which the first is at most the second in each row that passes `condition`.
fn at_most(condition: &Expr) -> Vec<(&Expr, &Expr)> {
    let pairs = split_conjunction(condition).into_iter().flat_map(|part| match part {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Lt | Operator::LtEq, right })
        | Expr::BinaryExpr(BinaryExpr { left: right, op: Operator::Gt | Operator::GtEq, right: left }) => {
            vec![(&**left, &**right)]
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            vec![(&**left, &**right), (&**right, &**left)]
        }
        _ => Vec::new(),
    });
    pairs.collect()
}

/// Where a node drops the rows of an input whose key is above all of some values: the input's position, the key,
/// and the plan and expression that give those values.
fn limits(plan: &LogicalPlan) -> Vec<(usize, &Expr, &Arc<LogicalPlan>, Expr)> {
    let is_over =
        |expr: &Expr, plan: &LogicalPlan| expr.column_refs().into_iter().all(|column| plan.schema().has_column(column));
    let mut limits = Vec::new();
    match plan {
        LogicalPlan::Filter(filter) => {
            for (key, limit) in at_most(&filter.predicate) {
                let Expr::ScalarSubquery(Subquery { subquery, outer_ref_columns, .. }) = limit else { continue };
                limits.extend(
                    subquery
                        .schema()
                        .columns()
                        .pop()
                        .filter(|_| outer_ref_columns.is_empty())
                        .map(|value| (0, key, subquery, Expr::Column(value))),
                );
            }
        }
        LogicalPlan::Join(join) => {
            let sides = [(&join.left, &join.right, JoinType::Right), (&join.right, &join.left, JoinType::Left)];
            for (side, (own, other, outer)) in sides.into_iter().enumerate() {
                let drops_unmatched =
                    [JoinType::Inner, JoinType::LeftSemi, JoinType::RightSemi, outer].contains(&join.join_type);
                let pairs = join
                    .on
                    .iter()
                    .flat_map(|(left, right)| [(left, right), (right, left)])
                    .chain(join.filter.iter().flat_map(at_most));
                let pairs = pairs.filter(|(key, limit)| drops_unmatched && is_over(key, own) && is_over(limit, other));
                limits.extend(pairs.map(|(key, limit)| (side, key, other, limit.clone())));
            }
        }
        _ => {}
    }
    limits
}

/// The bounds that `plan` puts on hybrid tables, each with the position of the input that it concerns.
fn bounds(plan: &LogicalPlan, state: &SessionState) -> Result<Vec<(usize, Bound)>> {
    let mut bounds = Vec::new();
    for (side, key, other, limit) in limits(plan) {
        let own = plan.inputs()[side];
        if !reads_live_rows(own) || reads_live_rows(other) || !is_movable(&limit) || !is_repeatable(other) {
            continue;
        }
        let flat = Flat::of(own)?;
        let key = inline(key, own.schema(), &flat.outputs)?;
        if let Some(leaf) = flat
            .leaves
            .iter()
            .find(|leaf| leaf.link.is_none() && Seam::of(leaf, state).is_some_and(|seam| seam.rises(&key)))
        {
            let greatest = LogicalPlanBuilder::new_from_arc(Arc::clone(other))
                .aggregate(Vec::<Expr>::new(), [max(limit)])?
                .build()?;
            bounds.push((side, Bound { leaf: leaf.clone(), key, greatest }));
        }
    }
    Ok(bounds)
}

fn without_live_rows(plan: LogicalPlan, is_excluded: impl Fn(&LogicalPlan) -> Result<bool>) -> Result<LogicalPlan> {
    plan.transform_up_with_subqueries(|node| match &node {
        LogicalPlan::TableScan(scan) => match ModelTable::of(scan).filter(|table| table.live.is_some()) {
            Some(table) if is_excluded(&node)? => {
                Ok(Transformed::yes(LogicalPlan::TableScan(stored_only(scan, &table))))
            }
            _ => Ok(Transformed::no(node)),
        },
        _ => Ok(Transformed::no(node)),
    })
    .data()
}

fn live_scans(plan: &LogicalPlan) -> Result<usize> {
    let mut count = 0;
    plan.apply_with_subqueries(|node| {
        count += usize::from(matches!(node, LogicalPlan::TableScan(_)) && reads_live_rows(node));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(count)
}

pub(crate) async fn prune(plan: LogicalPlan, state: &Arc<SessionState>) -> Result<LogicalPlan> {
    if !reads_live_rows(&plan) {
        return Ok(plan);
    }
    let plan = without_live_rows(plan, |scan| {
        let leaf = &Flat::of(scan)?.leaves[0];
        Ok(Seam::of(leaf, state).is_some_and(|seam| leaf.filters.iter().any(|filter| seam.is_excluded_by(filter))))
    })?;

    let mut questions = Vec::new();
    plan.apply_with_subqueries(|node| {
        questions.extend(bounds(node, state)?.into_iter().map(|(_, bound)| bound.greatest));
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mut answers = HashMap::new();
    for question in questions {
        let rewritten = Rewriter::new(Scope::Everything).rewrite(question.clone())?;
        let batches = collect(physical(&rewritten, state).await?, state.task_ctx()).await?;
        if let Some(batch) = batches.iter().find(|batch| batch.num_rows() > 0) {
            answers.insert(question, ScalarValue::try_from_array(batch.column(0), 0)?);
        }
    }

    plan.transform_down_with_subqueries(|mut node| {
        for (side, Bound { leaf, key, greatest }) in bounds(&node, state)? {
            let excludes = |limit: &ScalarValue| {
                limit.is_null()
                    || Seam::of(&leaf, state)
                        .is_some_and(|seam| seam.starts_past(&key, Operator::Gt, &lit(limit.clone())))
            };
            let input = match &mut node {
                LogicalPlan::Join(join) if side == 1 => &mut join.right,
                LogicalPlan::Join(Join { left: input, .. }) | LogicalPlan::Filter(Filter { input, .. }) => input,
                _ => continue,
            };
            if let (Origin::Table(_, bounded), true) = (&leaf.origin, answers.get(&greatest).is_some_and(excludes)) {
                let pruned = without_live_rows(input.as_ref().clone(), |scan| {
                    Ok(matches!(scan, LogicalPlan::TableScan(scan) if scan == bounded.as_ref()))
                })?;
                // A table that is joined to itself has scans that cannot be told apart.
                if live_scans(&pruned)? + 1 == live_scans(input)? {
                    *input = Arc::new(pruned);
                }
            }
        }
        Ok(Transformed::yes(node))
    })
    .data()
}
