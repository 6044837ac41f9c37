//! The types that the places of a statement's parameters call for.

use std::collections::HashMap;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use crate::semantics::CHOOSERS;

/// The operands of `expr` whose types it settles, where DataFusion does not see that.
fn settled<'a>(expr: &'a Expr, schema: &DFSchema) -> Vec<(&'a Expr, DataType)> {
    let known = |expr: &Expr| expr.get_type(schema).ok().filter(|kind| !kind.is_null());
    let Expr::ScalarFunction(call) = expr else {
        let Expr::Cast(cast) = expr else { return Vec::new() };
        return vec![(&cast.expr, cast.field.data_type().clone())];
    };
    match (call.name(), &call.args[..]) {
        ("array_has", [list, item]) => Vec::from_iter(known(item).map(|kind| (list, DataType::new_list(kind, true)))),
        ("round" | "trunc" | "left" | "right" | "repeat" | "substr", [_, counts @ ..]) => {
            counts.iter().map(|count| (count, DataType::Int32)).collect()
        }
        (name, all) if CHOOSERS.contains(&name) => {
            all.iter().filter_map(|own| Some((own, all.iter().find_map(known)?))).collect()
        }
        _ => Vec::new(),
    }
}

/// By the names `$1`, `$2` and so on.
pub(crate) fn types(plan: &LogicalPlan) -> Result<HashMap<String, Option<DataType>>> {
    let mut types = plan.get_parameter_types()?;
    let mut note = |expr: &Expr, kind: DataType| {
        if let Expr::Placeholder(mark) = expr {
            types.entry(mark.id.clone()).or_default().get_or_insert(kind);
        }
    };
    plan.apply_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        node.apply_expressions(|expr| {
            if matches!(node, LogicalPlan::Limit(_)) {
                note(expr, DataType::Int64);
            }
            expr.apply(|expr| {
                settled(expr, &schema).into_iter().for_each(|(operand, kind)| note(operand, kind));
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(types)
}
