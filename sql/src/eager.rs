//! Aggregating one table before it is joined.
//!
//! `stores LEFT JOIN sales … GROUP BY city` would multiply each store by its sales. With `sales` grouped by its
//! join key first, each store meets one row, and the measures are merged afterwards.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, Result, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Projection, TableScan, lit, when};
use tidemill_sources::Function;

use crate::flatten::{Flat, LinkKind, Origin};
use crate::measures::{Measure, Partial};

/// Starts the names of the columns that hold measures computed early.
const PREFIX: &str = "__early";

pub(crate) fn column(measure: usize) -> Column {
    Column::new_unqualified(format!("{PREFIX}{measure}"))
}

/// `input` with `new` in the place of the scan that passes `is_replaced`. Early measures are carried to the top.
pub(crate) fn replace_scan(
    input: &LogicalPlan,
    is_replaced: impl Fn(&TableScan) -> bool,
    new: &LogicalPlan,
) -> Result<Arc<LogicalPlan>> {
    let replaced = input.clone().transform_up(|node| {
        Ok(Transformed::yes(match node {
            LogicalPlan::TableScan(scan) if is_replaced(&scan) => new.clone(),
            LogicalPlan::Projection(Projection { mut expr, input, .. }) => {
                let added = input.schema().columns().into_iter().filter(|column| column.name.starts_with(PREFIX));
                expr.extend(added.map(Expr::Column));
                LogicalPlan::Projection(Projection::try_new(expr, input)?)
            }
            other @ (LogicalPlan::Join(_) | LogicalPlan::SubqueryAlias(_)) => other.recompute_schema()?,
            other => other,
        }))
    });
    replaced.data().map(Arc::new)
}

/// A plan with the result of `partial` over `input`, if all its measures are of the many side of a left join.
/// `inlined` is `partial` in terms of the leaves of `flat`.
pub(crate) fn left_join(
    partial: &Partial,
    inlined: &Partial,
    flat: &Flat,
    input: &LogicalPlan,
) -> Result<Option<LogicalPlan>> {
    let Some((at, leaf)) =
        flat.leaves.iter().enumerate().rfind(|(_, leaf)| matches!(leaf.link, Some((LinkKind::Left, _))))
    else {
        return Ok(None);
    };
    let (Origin::Table(table, scan), Some((_, keys))) = (&leaf.origin, &leaf.link) else { return Ok(None) };
    let own = |expr: &Expr| {
        crate::encoded::underlying(expr, &leaf.schema).and_then(|column| leaf.schema.maybe_index_of_column(column))
    };
    let is_used_elsewhere = inlined.groups.iter().chain(flat.joining()).any(|expr| flat.leaves_of(expr).contains(&at));
    let is_count_of_rows = |measure: &Measure| {
        measure.function == Function::Count && measure.argument.as_literal().is_some_and(|value| !value.is_null())
    };
    // A row without a match must add nothing, as it does to a measure of a column or a cast of one.
    let is_strict = |expr: &Expr| own(if let Expr::Cast(cast) = expr { &cast.expr } else { expr }).is_some();
    let can_merge = inlined
        .measures
        .iter()
        .all(|measure| !measure.is_distinct && (is_count_of_rows(measure) || is_strict(&measure.argument)));
    let is_scanned_once = flat
        .leaves
        .iter()
        .filter(|other| {
            matches!(&other.origin, Origin::Table(same, _) if same.name == table.name)
                || matches!(other.origin, Origin::Plan(_))
        })
        .count()
        == 1;
    let is_filtered_in_scan =
        leaf.filters.len() == Flat::of(&LogicalPlan::TableScan(scan.as_ref().clone()))?.leaves[0].filters.len();
    let keys = keys.iter().map(|(_, key)| own(key)).collect::<Option<Vec<usize>>>();
    let Some(keys) = keys
        .filter(|_| can_merge && is_scanned_once && is_filtered_in_scan && !is_used_elsewhere && table.live.is_none())
    else {
        return Ok(None);
    };
    if table.rows.is_unique(&keys)? {
        return Ok(None);
    }

    let columns: Vec<Expr> = table
        .rows
        .schema
        .fields()
        .iter()
        .map(|field| Expr::Column(Column::new(Some(scan.table_name.clone()), field.name())))
        .collect();
    let measure = |(at, measure): (usize, &Measure)| {
        Ok(crate::flatten::inline(&measure.expr(), &leaf.schema, &columns)?.alias(column(at).name))
    };
    let grouped = LogicalPlanBuilder::new(LogicalPlan::TableScan(scan.as_ref().clone())).aggregate(
        keys.iter().map(|key| columns[*key].clone()),
        inlined.measures.iter().enumerate().map(measure).collect::<Result<Vec<_>>>()?,
    )?;
    let output = |(table, field): (Option<&_>, &datafusion::arrow::datatypes::FieldRef)| {
        let column = Column::from((table, field));
        Ok(if grouped.schema().has_column(&column) {
            Expr::Column(column)
        } else {
            lit(ScalarValue::try_from(field.data_type())?).alias_qualified(table.cloned(), field.name())
        })
    };
    let outputs = scan
        .projected_schema
        .iter()
        .map(output)
        .chain((0..inlined.measures.len()).map(|at| Ok(Expr::Column(column(at)))))
        .collect::<Result<Vec<_>>>()?;
    let input_after = replace_scan(input, |other| other == scan.as_ref(), &grouped.project(outputs)?.build()?)?;
    let merging = inlined.measures.iter().enumerate().map(|(at, measure)| {
        let (early, unmatched) = (Expr::Column(column(at)), i64::from(is_count_of_rows(measure)));
        Ok(measure.merging(if measure.function == Function::Count {
            when(early.clone().is_null(), lit(unmatched)).otherwise(early)?
        } else {
            early
        }))
    });
    merged(partial, merging.collect::<Result<_>>()?, input, input_after).map(Some)
}

/// `partial` over `before`, computed as `measures` over `after`, which has them computed early.
pub(crate) fn merged(
    partial: &Partial,
    measures: Vec<Measure>,
    before: &LogicalPlan,
    after: Arc<LogicalPlan>,
) -> Result<LogicalPlan> {
    let plan = Partial { groups: partial.groups.clone(), measures }.plan(after)?;
    // A sum of sums is of a wider type.
    datafusion::logical_expr::expr_rewriter::coerce_plan_expr_for_schema(
        plan,
        partial.plan(Arc::new(before.clone()))?.schema(),
    )
}
