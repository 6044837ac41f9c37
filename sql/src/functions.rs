//! A model's SQL functions. With `net(a integer) RETURN a - 1`, the call `net(x)` becomes `(CAST(x AS integer) - 1)`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, VisitMut, visit_expressions, visit_expressions_mut,
};
use tidemill_model::script::Function;
use tidemill_model::syntax::{folded, parts};

use crate::syntax;

pub(crate) type Functions = BTreeMap<String, Function>;

/// A function that uses its parameter twice doubles the expression at each level.
const EXPANDED_NODES_MAX: usize = 50_000;

fn cast(expr: Expr, data_type: &ast::DataType) -> Expr {
    Expr::Cast {
        kind: ast::CastKind::Cast,
        expr: Box::new(expr),
        data_type: data_type.clone(),
        array: false,
        format: None,
    }
}

fn each_expr(tree: &mut impl VisitMut, mut visit: impl FnMut(&mut Expr) -> Result<()>) -> Result<()> {
    let visited =
        visit_expressions_mut(tree, |expr| visit(expr).map_or_else(ControlFlow::Break, ControlFlow::Continue));
    visited.break_value().map_or(Ok(()), Err)
}

fn spend(expr: &Expr, nodes: &mut usize) -> Result<()> {
    _ = visit_expressions(expr, |_| {
        *nodes += 1;
        ControlFlow::<()>::Continue(())
    });
    if *nodes > EXPANDED_NODES_MAX { plan_err!("the model's functions make the SQL too large") } else { Ok(()) }
}

fn body(function: &Function, call: &ast::Function, functions: &Functions, nodes: &mut usize) -> Result<Expr> {
    let given = if let FunctionArguments::List(list) = &call.args { &list.args[..] } else { &[] };
    let arguments = given.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    let arguments: Vec<&Expr> = arguments.collect();
    let count = function.parameters.len();
    if [given.len(), arguments.len()] != [count; 2] || call.over.is_some() || call.filter.is_some() {
        return plan_err!("function `{}` takes {count} argument(s) by position, and no OVER or FILTER", function.name);
    }
    let mut body = function.body.clone();
    spend(&body, nodes)?;
    syntax::correct(&mut body)?;
    expand_counting(&mut body, functions, nodes)?;
    each_expr(&mut body, |expr| {
        let named = match expr {
            Expr::Identifier(name) => function.parameters.iter().position(|(own, _)| *own == folded(name)),
            Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(mark), .. }) => {
                (0..count).find(|at| *mark == format!("${}", at + 1))
            }
            _ => None,
        };
        if let Some(at) = named {
            spend(arguments[at], nodes)?;
            *expr = cast(arguments[at].clone(), &function.parameters[at].1);
        }
        Ok(())
    })?;
    Ok(Expr::Nested(Box::new(function.returns.iter().fold(body, cast))))
}

fn expand_counting(tree: &mut impl VisitMut, functions: &Functions, nodes: &mut usize) -> Result<()> {
    each_expr(tree, |expr| {
        if let Expr::Function(call) = expr
            && let Some(function) = parts(&call.name).pop().and_then(|name| functions.get(&name))
        {
            *expr = body(function, call, functions, nodes)?;
        }
        Ok(())
    })
}

pub(crate) fn expand(tree: &mut impl VisitMut, functions: &Functions) -> Result<()> {
    if functions.is_empty() { Ok(()) } else { expand_counting(tree, functions, &mut 0) }
}
