//! A digest of all that a query's result depends on, found without running it.
//!
//! For `SELECT * FROM (SELECT day, sum(amount) FROM sales GROUP BY 1) WHERE day >= DATE '2025-03-01'`, the optimizer
//! moves the condition down to the scan. So the digest covers the plan, and the columns `day` and `amount` of the
//! segments that reach March. Where a condition cannot move down, as past a running total, it covers them all.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Column, DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, TableScan};
use tidemill_storage::values::{batch_with, from_ints};
use xxhash_rust::xxh3::Xxh3;

use crate::error::external;
use crate::table::ModelTable;

/// Functions that never decrease as their one argument that is not a constant grows.
const MONOTONE: [&str; 4] = ["date_trunc", "date_bin", "to_local_time", crate::semantics::TIMEZONE];

/// The column that `expr` follows in order, and is NULL with.
fn followed<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a Column> {
    let is_moment = |expr: &Expr| matches!(expr.get_type(schema), Ok(DataType::Date32 | DataType::Timestamp(..)));
    let is_integer = |expr: &Expr| expr.get_type(schema).is_ok_and(|kind| kind.is_signed_integer());
    let inner = match expr {
        Expr::Column(column) => return (is_moment(expr) || is_integer(expr)).then_some(column),
        Expr::Cast(cast) if is_integer(expr) && is_integer(&cast.expr) => return followed(&cast.expr, schema),
        Expr::Cast(cast) => &cast.expr,
        Expr::ScalarFunction(call) if MONOTONE.contains(&call.name()) => {
            let varying: Vec<&Expr> = call.args.iter().filter(|argument| argument.as_literal().is_none()).collect();
            <[&Expr; 1]>::try_from(varying).ok()?[0]
        }
        _ => return None,
    };
    followed(inner, schema).filter(|_| is_moment(expr) && is_moment(inner))
}

/// The column that `condition` bounds or tests for NULL.
fn tested<'a>(condition: &'a Expr, schema: &DFSchema) -> Option<&'a Column> {
    let tested = match condition {
        Expr::IsNull(inner) => inner,
        Expr::BinaryExpr(test)
            if matches!(test.op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq)
                && test.right.as_literal().is_some() =>
        {
            &test.left
        }
        _ => return None,
    };
    followed(tested, schema)
}

/// Whether each of `values` of `column` may pass `condition`.
fn passing(
    condition: &Expr,
    column: &Column,
    values: Vec<i64>,
    schema: &DFSchema,
    state: &SessionState,
) -> Result<Vec<bool>> {
    let field = schema.field(schema.index_of_column(column)?);
    let values = from_ints(values, None, field.data_type()).map_err(external)?;
    let (rows, only) = (values.len(), Arc::new(Schema::new(vec![Arc::clone(field)])));
    let qualified = DFSchema::from_field_specific_qualified_schema(vec![column.relation.clone()], &only)?;
    let test = state.create_physical_expr(condition.clone(), &qualified)?;
    let passes = test.evaluate(&batch_with(&only, vec![values], rows)?)?.into_array(rows)?;
    Ok((0..rows).map(|row| passes.is_null(row) || passes.as_boolean().value(row)).collect())
}

/// For each segment, whether a row of it may pass `condition`; `None` if that cannot be told.
fn may_pass(
    condition: &Expr,
    table: &ModelTable,
    schema: &DFSchema,
    state: &SessionState,
) -> Result<Option<Vec<bool>>> {
    let Some(column) = tested(condition, schema) else { return Ok(None) };
    let at = schema.index_of_column(column)?;
    let chunks = || crate::table::chunk_infos(&table.rows.segments, at);
    if matches!(condition, Expr::IsNull(_)) {
        return Ok(Some(chunks().map(|chunk| chunk.nulls > 0).collect()));
    }
    let ends = chunks().flat_map(|chunk| <[i64; 2]>::from(chunk.bounds.unwrap_or_default())).collect();
    let passes = passing(condition, column, ends, schema, state)?;
    Ok(Some(
        chunks().zip(passes.chunks(2)).map(|(chunk, ends)| chunk.bounds.is_some() && ends.contains(&true)).collect(),
    ))
}

/// Whether the optimized `plan` may read a row of `name` with `value` in column `at`; `None` if it reads none at all.
pub(crate) fn reads(
    plan: &LogicalPlan,
    state: &SessionState,
    name: &str,
    at: usize,
    value: i64,
) -> Result<Option<bool>> {
    let mut reads = None;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(table) = ModelTable::of(scan).filter(|table| table.name == name)
        {
            let schema = DFSchema::try_from_qualified_schema(scan.table_name.clone(), &table.rows.schema)?;
            let refuses = |condition: &Expr| {
                let own = tested(condition, &schema).filter(|column| schema.maybe_index_of_column(column) == Some(at));
                own.is_some_and(|column| {
                    passing(condition, column, vec![value], &schema, state).is_ok_and(|passes| !passes[0])
                })
            };
            reads = reads.max(Some(!scan.filters.iter().flat_map(split_conjunction).any(refuses)));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(reads)
}

/// The same for the same values in the columns and segments that `scan` reads.
fn content(scan: &TableScan, table: &ModelTable, state: &SessionState) -> Result<u128> {
    let schema = DFSchema::try_from_qualified_schema(scan.table_name.clone(), &table.rows.schema)?;
    let mut columns = scan.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
    let mut is_read = vec![true; table.rows.segments.len()];
    for condition in scan.filters.iter().flat_map(split_conjunction) {
        columns.extend(condition.column_refs().into_iter().filter_map(|column| schema.maybe_index_of_column(column)));
        // A condition that fails on a segment's bounds rules nothing out.
        for (is_read, passes) in
            is_read.iter_mut().zip(may_pass(condition, table, &schema, state).ok().flatten().unwrap_or_default())
        {
            *is_read &= passes;
        }
    }
    columns.sort_unstable();
    let mut types = Xxh3::new();
    columns.iter().for_each(|at| types.update(schema.field(*at).data_type().to_string().as_bytes()));
    let read = table.rows.segments.iter().zip(is_read).filter(|(_, is_read)| *is_read);
    Ok(read.fold(types.digest128(), |sum, (reader, _)| {
        sum.wrapping_add(reader.segment.content_of(columns.iter().copied()))
    }))
}

/// `None` if the optimized `plan` reads live rows or chance, and so may differ each time.
pub(crate) fn digest(plan: &LogicalPlan, state: &SessionState) -> Result<Option<String>> {
    let mut digest = Xxh3::new();
    digest.update(state.config_options().execution.time_zone.as_deref().unwrap_or_default().as_bytes());
    let outcome = plan.apply_with_subqueries(|node| {
        digest.update(format!("{} {}\n", node.inputs().len(), node.display()).as_bytes());
        match node {
            _ if node.expressions().iter().any(Expr::is_volatile) => return Ok(TreeNodeRecursion::Stop),
            // These are not displayed.
            LogicalPlan::Join(join) => digest.update(format!("{:?}", (join.null_equality, join.null_aware)).as_bytes()),
            LogicalPlan::Unnest(unnest) => digest.update(format!("{:?}", unnest.options).as_bytes()),
            // Only the first few rows are displayed.
            LogicalPlan::Values(values) => {
                values.values.iter().flatten().for_each(|value| digest.update(value.to_string().as_bytes()))
            }
            LogicalPlan::TableScan(scan) => match ModelTable::of(scan) {
                Some(table) if table.live.is_some() => return Ok(TreeNodeRecursion::Stop),
                Some(table) => digest.update(&content(scan, &table, state)?.to_le_bytes()),
                // A table function's arguments are not displayed.
                None => digest
                    .update(format!("{:?}", datafusion::datasource::source_as_provider(&scan.source).ok()).as_bytes()),
            },
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok((outcome != TreeNodeRecursion::Stop).then(|| format!("{:032x}", digest.digest128())))
}
