//! Corrections to the syntax tree: forms that would be parsed or planned wrongly, and the names of result columns.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, SelectItem, SetExpr, UnaryOperator, VisitMut, VisitorMut,
};

use crate::semantics::TIMEZONE;

/// Follows a column's name, with a number, where DataFusion needs the name to be unique.
pub(crate) const NAME_END: char = '\0';

struct Corrections;

/// Why a query is refused.
type Visited = ControlFlow<&'static str>;

pub(crate) fn correct(tree: &mut impl VisitMut) -> Result<()> {
    tree.visit(&mut Corrections).break_value().map_or(Ok(()), |refusal| Err(plan_datafusion_err!("{refusal}")))
}

fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args =
        arguments.into_iter().map(|argument| ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(ast::Function {
        name: vec![ast::Ident::new(name)].into(),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(ast::Value::Null))
}

/// The last operand of `expr`, if it is one of the operators that the parser lets swallow a following AND or OR.
fn swallowed(expr: &mut Expr) -> Option<&mut Expr> {
    let (operand, swallows_and) = match expr {
        Expr::IsDistinctFrom(_, last)
        | Expr::IsNotDistinctFrom(_, last)
        | Expr::UnaryOp { op: UnaryOperator::Not, expr: last } => (last, true),
        Expr::BinaryOp { op: BinaryOperator::And, right, .. } => (right, false),
        _ => return None,
    };
    let is_looser = matches!(&**operand, Expr::BinaryOp { op, .. } if *op == BinaryOperator::Or || (swallows_and && *op == BinaryOperator::And));
    is_looser.then_some(operand)
}

/// `a IS DISTINCT FROM b AND c` is parsed as `a IS DISTINCT FROM (b AND c)`, and this turns it back.
fn rotate(expr: &mut Expr) {
    let Some(operand) = swallowed(expr) else { return };
    let mut junction = take(operand);
    if let Expr::BinaryOp { left, .. } = &mut junction {
        *operand = take(left);
        rotate(expr);
        **left = take(expr);
    }
    *expr = junction;
}

/// The column that `expr` is, perhaps with casts.
fn column_of(expr: &Expr) -> Option<&ast::Ident> {
    match expr {
        Expr::Identifier(name) => Some(name),
        Expr::CompoundIdentifier(parts) => parts.last(),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => column_of(expr),
        _ => None,
    }
}

/// Names a cast as its column and any other expression as its text, and lets names repeat.
fn name_columns(items: &mut [SelectItem]) {
    let folded = |name: &ast::Ident| {
        if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
    };
    let name = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(expr) => Some(column_of(expr).map_or_else(|| expr.to_string(), folded)),
        SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
        _ => None,
    };
    let is_column =
        |item: &SelectItem| matches!(item, SelectItem::UnnamedExpr(Expr::Identifier(_) | Expr::CompoundIdentifier(_)));
    let (names, mut owners): (Vec<_>, HashMap<String, Vec<String>>) =
        (items.iter().map(name).collect(), HashMap::new());
    // A name goes first to the items that ORDER BY and outer queries would mean by it.
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by_key(|at| (!matches!(items[*at], SelectItem::ExprWithAlias { .. }), !is_column(&items[*at])));
    for (at, name) in order.into_iter().filter_map(|at| Some((at, names[at].clone()?))) {
        let (is_plain, earlier) = (is_column(&items[at]), owners.entry(name.clone()).or_default());
        let written = if is_plain { items[at].to_string().to_ascii_lowercase() } else { String::new() };
        // Columns of one name from different tables are no repeat to DataFusion.
        let differs = |other: &String| written.contains('.') && other.contains('.') && *other != written;
        let may_be_in_wildcard = names.contains(&None)
            && matches!(&items[at], SelectItem::UnnamedExpr(expr) if !is_plain && column_of(expr).is_some());
        let is_repeat = may_be_in_wildcard || !earlier.iter().all(differs);
        earlier.push(written);
        if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = &mut items[at]
            && (is_repeat || !is_plain)
        {
            let alias = ast::Ident::with_quote('"', if is_repeat { format!("{name}{NAME_END}{at}") } else { name });
            items[at] = SelectItem::ExprWithAlias { expr: take(expr), alias };
        }
    }
}

/// With DISTINCT, DataFusion finds a sort key among the columns only if the column has no name of its own.
fn sort_by_position(query: &mut ast::Query) {
    let (SetExpr::Select(select), Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), .. })) =
        (query.body.as_ref(), &mut query.order_by)
    else {
        return;
    };
    let exprs = select.projection.iter().map_while(|item| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    });
    for key in keys.iter_mut().filter(|key| {
        select.distinct == Some(ast::Distinct::Distinct) && !matches!(key.expr, Expr::Identifier(_) | Expr::Value(_))
    }) {
        if let Some(at) = exprs.clone().position(|expr| *expr == key.expr) {
            key.expr = Expr::value(ast::Value::Number((at + 1).to_string(), false));
        }
    }
}

/// The decimal places that a number is written with.
fn places(expr: &Expr) -> i64 {
    match expr {
        Expr::Cast { expr, .. } | Expr::Nested(expr) | Expr::UnaryOp { expr, .. } => places(expr),
        Expr::Value(ast::ValueWithSpan {
            value: ast::Value::Number(text, _) | ast::Value::SingleQuotedString(text),
            ..
        }) => text.trim().split_once('.').map_or(0, |(_, places)| places.len() as i64),
        _ => 0,
    }
}

fn counts_duplicates(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { op, set_quantifier, left, right } = body else { return false };
    (*op != ast::SetOperator::Union && *set_quantifier == ast::SetQuantifier::All)
        || counts_duplicates(left)
        || counts_duplicates(right)
}

impl VisitorMut for Corrections {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> Visited {
        sort_by_position(query);
        if let Some(fetch) = query.fetch.take_if(|fetch| !fetch.with_ties && !fetch.percent) {
            let rows = fetch.quantity.unwrap_or_else(|| Expr::value(ast::Value::Number("1".to_owned(), false)));
            let clause = query.limit_clause.get_or_insert(ast::LimitClause::LimitOffset {
                limit: None,
                offset: None,
                limit_by: Vec::new(),
            });
            let ast::LimitClause::LimitOffset { limit: limit @ None, .. } = clause else {
                return ControlFlow::Break("give either LIMIT or FETCH");
            };
            *limit = Some(rows);
        }
        if counts_duplicates(&query.body) {
            ControlFlow::Break("INTERSECT ALL and EXCEPT ALL are not supported; leave out ALL")
        } else {
            ControlFlow::Continue(())
        }
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> Visited {
        // DataFusion would give the rows of `FROM sales` without any column.
        if select.flavor == ast::SelectFlavor::FromFirstNoSelect {
            select.projection = vec![SelectItem::Wildcard(ast::WildcardAdditionalOptions::default())];
            select.flavor = ast::SelectFlavor::Standard;
        }
        name_columns(&mut select.projection);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut ast::TableFactor) -> Visited {
        if matches!(table, ast::TableFactor::Table { sample: Some(_), .. }) {
            ControlFlow::Break("TABLESAMPLE is not supported; filter on random()")
        } else {
            ControlFlow::Continue(())
        }
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Visited {
        let is_named = |function: &ast::Function, name: &str| function.name.to_string().eq_ignore_ascii_case(name);
        match expr {
            Expr::BinaryOp { op: BinaryOperator::BitwiseXor, .. } => {
                return ControlFlow::Break("`^` is a power in some dialects and XOR in others; write power(a, b)");
            }
            Expr::Collate { .. } => {
                return ControlFlow::Break("COLLATE is not supported; text is always ordered by its bytes");
            }
            Expr::SimilarTo { .. } => {
                return ControlFlow::Break("SIMILAR TO is not supported; use LIKE, or ~ with a regular expression");
            }
            Expr::AtTimeZone { timestamp, time_zone } => *expr = call(TIMEZONE, vec![take(time_zone), take(timestamp)]),
            Expr::Function(function) if is_named(function, "sign") => {
                function.name = vec![ast::Ident::new("signum")].into()
            }
            Expr::Function(function) if is_named(function, "localtimestamp") => {
                *expr = call("to_local_time", vec![call("now", Vec::new())])
            }
            Expr::Cast { data_type: ast::DataType::Uuid, expr: text, .. } => *expr = call("lower", vec![take(text)]),
            Expr::Cast {
                data_type:
                    ast::DataType::Numeric(size @ ast::ExactNumberInfo::None)
                    | ast::DataType::Decimal(size @ ast::ExactNumberInfo::None),
                expr: value,
                ..
            } => *size = ast::ExactNumberInfo::PrecisionAndScale(38, places(value).clamp(10, 37)),
            // A decimal cannot hold 1e300.
            Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(number, _), .. })
                if number.contains(['e', 'E']) =>
            {
                let value = ast::Value::SingleQuotedString(number.clone()).into();
                *expr = Expr::TypedString(ast::TypedString {
                    data_type: ast::DataType::DoublePrecision,
                    value,
                    uses_odbc_syntax: false,
                });
            }
            _ => rotate(expr),
        }
        ControlFlow::Continue(())
    }
}
