//! A measure taken apart: into plain aggregates of one table each, and a formula over those.
//!
//! With `margin` as `measure(revenue) - sum(cost)`, the formula is `(($m0) - $m1)`, and the aggregates are those of
//! `revenue` and `sum(cost)`.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use sqlparser::ast::{self, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Value, VisitMut, VisitorMut};

use super::rewrite::Texts;
use crate::syntax::{Names, parts};
use crate::{Model, suggestion};

pub(super) type Outcome<T> = Result<T, String>;

const DEPTH_MAX: usize = 32;
/// A measure that uses another twice doubles the formula.
const USES_MAX: usize = 2000;

/// How the days of a group are changed.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Shift {
    pub table: String,
    pub column: String,
    pub years_back: u32,
    pub is_to_date: bool,
}

/// The rows that an aggregate is taken over.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Scope {
    pub table: String,
    pub using: BTreeSet<String>,
    pub shift: Option<Shift>,
}

/// Changes each expression from the top down, but none in a subquery. `change` says whether it is done with one.
pub(super) fn change_each(
    tree: &mut impl VisitMut,
    change: impl FnMut(&mut Expr) -> Outcome<Option<Expr>>,
) -> Outcome<()> {
    struct Changer<F> {
        change: F,
        depth: usize,
        /// What takes the place of the expression that is being left.
        held: Option<Expr>,
    }
    impl<F: FnMut(&mut Expr) -> Outcome<Option<Expr>>> VisitorMut for Changer<F> {
        type Break = String;

        fn pre_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<String> {
            self.depth += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<String> {
            self.depth -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<String> {
            if self.depth == 0 {
                self.held = (self.change)(expr).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
                self.held.iter().for_each(|_| *expr = Expr::value(Value::Null));
            }
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<String> {
            self.held.take().into_iter().for_each(|held| *expr = held);
            ControlFlow::Continue(())
        }
    }
    tree.visit(&mut Changer { change, depth: 0, held: None }).break_value().map_or(Ok(()), Err)
}

/// The name in `measure(name)`.
pub(super) fn called(expr: &Expr) -> Outcome<Option<&str>> {
    let Expr::Function(call) = expr else { return Ok(None) };
    let (FunctionArguments::List(list), true) = (&call.args, parts(&call.name) == ["measure"]) else { return Ok(None) };
    match &list.args[..] {
        _ if call.over.is_some() || call.filter.is_some() || list.duplicate_treatment.is_some() => None,
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(Ident { value, .. })))] => Some(value),
        [
            FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(ast::ValueWithSpan {
                value: Value::SingleQuotedString(name),
                ..
            }))),
        ] => Some(name),
        _ => None,
    }
    .map(|name| Some(name.as_str()))
    .ok_or_else(|| "write measure(NAME), without DISTINCT, FILTER or OVER".to_owned())
}

/// Whether some part of `expr` outside its subqueries passes `test`.
pub(super) fn holds(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    change_each(&mut expr.clone(), |expr| if test(expr) { Err(String::new()) } else { Ok(None) }).is_err()
}

/// A call that is written wrongly counts too.
pub(super) fn uses_measure(expr: &Expr) -> bool {
    holds(expr, |expr| called(expr) != Ok(None))
}

/// Replaces the mark of each aggregate.
pub(super) fn fill(tree: &mut impl VisitMut, mut with: impl FnMut(usize) -> Outcome<Expr>) -> Outcome<()> {
    change_each(tree, |expr| {
        let Expr::Value(ast::ValueWithSpan { value: Value::Placeholder(mark), .. }) = expr else { return Ok(None) };
        mark.strip_prefix("$m").and_then(|at| at.parse().ok()).map(&mut with).transpose()
    })
}

/// The aggregates that one SELECT needs.
pub(super) struct Formulas<'a> {
    pub model: &'a Model,
    pub texts: &'a mut Texts,
    pub aggregates: Vec<(Scope, Expr)>,
    open: Vec<&'a str>,
    uses: usize,
}

impl<'a> Formulas<'a> {
    pub fn new(model: &'a Model, texts: &'a mut Texts) -> Self {
        Self { model, texts, aggregates: Vec::new(), open: Vec::new(), uses: 0 }
    }

    fn mark(&mut self, scope: &Scope, aggregate: &Expr) -> Expr {
        let known = self.aggregates.iter().position(|known| (&known.0, &known.1) == (scope, aggregate));
        let at = known.unwrap_or(self.aggregates.len());
        self.aggregates.extend(known.is_none().then(|| (scope.clone(), aggregate.clone())));
        Expr::value(Value::Placeholder(format!("$m{at}")))
    }

    pub fn count_use(&mut self) -> Outcome<()> {
        self.uses += 1;
        if self.open.len() == DEPTH_MAX || self.uses > USES_MAX {
            return Err(format!("measures may nest {DEPTH_MAX} deep, and be used {USES_MAX} times in a SELECT"));
        }
        Ok(())
    }

    /// The formula of the measure that `expr` calls, if it calls one.
    pub fn of_call(&mut self, expr: &Expr, scope: &Scope) -> Outcome<Option<Expr>> {
        called(expr)?.map(|name| self.of(&self.texts.restored(name), scope.clone())).transpose()
    }

    fn of(&mut self, name: &str, mut scope: Scope) -> Outcome<Expr> {
        let measures = &self.model.measures;
        let (name, measure) = measures.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!("there is no measure `{name}`: {}", suggestion(name, measures.keys().map(String::as_str)))
        })?;
        if let Some(start) = self.open.iter().position(|open| open == name) {
            return Err(format!(
                "these measures use each other in a cycle: {} -> {name}",
                self.open[start..].join(" -> ")
            ));
        }
        self.count_use()?;
        self.open.push(name);
        scope.using.extend(measure.using.iter().cloned());
        let formula = match (&measure.sql, measure.year_to_date.as_ref().or(measure.same_period_last_year.as_ref())) {
            (_, Some(inner)) => {
                let (table, column) = self.model.column_named(measure.date.as_deref().unwrap_or_default())?;
                let (table, column) = (table.clone(), column.to_ascii_lowercase());
                let shift = scope.shift.get_or_insert(Shift {
                    table: table.clone(),
                    column: column.clone(),
                    years_back: 0,
                    is_to_date: false,
                });
                if (&shift.table, &shift.column) != (&table, &column) {
                    return Err(format!("measure `{name}` and one that uses it have different dates"));
                }
                shift.is_to_date |= measure.year_to_date.is_some();
                shift.years_back += u32::from(measure.same_period_last_year.is_some());
                self.of(inner, scope)?
            }
            (sql, None) => {
                let mut formula = self.texts.expression(sql.as_deref().unwrap_or_default())?;
                let table = measure.table.as_ref().map(|table| self.model.table_named(table)).transpose()?;
                scope.table = table.cloned().unwrap_or_default();
                change_each(&mut formula, |expr| {
                    let (names, is_plain) = (Names::of(expr), !uses_measure(expr));
                    let is_constant = names.columns.is_empty() && names.functions.is_empty();
                    match table {
                        Some(_) if is_plain && names.functions.is_empty() && !is_constant => {
                            Err(format!("measure `{name}` must aggregate its columns, as in sum({expr})"))
                        }
                        Some(_) if is_plain && !is_constant => Ok(Some(self.mark(&scope, expr))),
                        None if is_plain && (!names.columns.is_empty() || names.functions.contains("count")) => {
                            Err(format!("measure `{name}` aggregates rows, and so needs a `table`"))
                        }
                        _ => self.of_call(expr, &scope),
                    }
                })?;
                Expr::Nested(Box::new(formula))
            }
        };
        self.open.pop();
        Ok(formula)
    }
}
