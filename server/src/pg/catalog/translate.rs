//! A query in PostgreSQL's SQL as one in SQLite's.
//!
//! `SELECT a.attname FROM pg_attribute a WHERE a.attnum = ANY(i.indkey) AND a.attrelid = 'sales'::regclass` becomes
//! `… WHERE a.attnum IN (SELECT value FROM json_each(i.indkey)) AND a.attrelid = (SELECT _oid FROM _objects WHERE …)`.
//! The tree is rewritten from its leaves up, each changed node into its text.

use std::ops::ControlFlow;

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, Expr, FunctionArguments, Ident, SelectItem, Statement, Subscript, TableFactor,
    Value, Visit, VisitMut, Visitor, VisitorMut, visit_expressions_mut,
};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::parser::Parser;
use tidemill_model::syntax::{self, folded, parts, quoted};

use super::functions::expanded;
use super::kinds::{Kind, Kinds, argument, arguments, first_select, of_type, type_name};
use crate::pg::failure::{Failure, LIMIT, Outcome, SYNTAX};

const SQL_BYTES_MAX: usize = 256 << 10;
/// A function that repeats its argument doubles the text at each level.
const TRANSLATED_BYTES_MAX: usize = 16 * SQL_BYTES_MAX;
/// The alias of the rows that a SELECT's set-returning functions walk in step.
const SET: &str = "_set";

pub struct Translated {
    pub sql: String,
    /// For each column, unless there is a `*`.
    columns: Option<Vec<Kind>>,
    kinds: Kinds,
}

impl Translated {
    pub fn kind(&self, at: usize, name: &str) -> Kind {
        self.columns.as_ref().and_then(|kinds| kinds.get(at).cloned()).unwrap_or_else(|| self.kinds.named(name))
    }
}

/// Text that is printed as it is.
fn raw(text: impl Into<String>) -> Expr {
    Expr::Identifier(Ident::new(text))
}

fn call_name(call: &ast::Function) -> String {
    parts(&call.name).pop().unwrap_or_default()
}

fn column_name(expr: &Expr) -> Option<String> {
    let name = |name: &Ident| if name.quote_style.is_some() { name.value.clone() } else { folded(name) };
    match expr {
        Expr::Identifier(own) => Some(name(own)),
        Expr::CompoundIdentifier(names) => names.last().map(name),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => column_name(expr),
        Expr::Function(call) => Some(call_name(call)),
        _ => None,
    }
}

fn counts_from_zero(array: &str) -> bool {
    let name = array.trim_end_matches([')', '"']).to_ascii_lowercase();
    ["indkey", "indoption", "indclass", "indcollation", "proargtypes"].iter().any(|vector| name.ends_with(vector))
}

/// Notes the kinds of aliases, the innermost first.
impl Visitor for Kinds {
    type Break = ();

    fn post_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        let aliases = select.projection.iter().filter_map(|item| match item {
            SelectItem::ExprWithAlias { expr, alias } => Some((folded(alias), self.of(expr))),
            _ => None,
        });
        self.0.extend(aliases.filter(|(_, kind)| *kind != Kind::Unknown).collect::<Vec<_>>());
        ControlFlow::Continue(())
    }
}

struct Translation<'a> {
    kinds: &'a Kinds,
    /// For each open SELECT, the array that its set-returning functions walk.
    sets: Vec<Option<String>>,
}

fn table(text: String) -> TableFactor {
    let (name, with_hints, partitions, index_hints) =
        (vec![Ident::new(text)].into(), Vec::new(), Vec::new(), Vec::new());
    TableFactor::Table {
        name,
        alias: None,
        args: None,
        with_hints,
        version: None,
        with_ordinality: false,
        partitions,
        json_path: None,
        sample: None,
        index_hints,
    }
}

/// The name, arguments and alias of a function in FROM.
fn table_function(factor: &TableFactor) -> Option<(String, Vec<&Expr>, Option<&ast::TableAlias>)> {
    match factor {
        TableFactor::Table { name, args: Some(ast::TableFunctionArgs { args, .. }), alias, .. }
        | TableFactor::Function { name, args, alias, .. } => {
            Some((parts(name).pop()?, args.iter().filter_map(argument).collect(), alias.as_ref()))
        }
        TableFactor::UNNEST { array_exprs, alias, .. } => {
            Some(("unnest".to_owned(), array_exprs.iter().collect(), alias.as_ref()))
        }
        _ => None,
    }
}

/// `json_each` calls its columns `value` and `key`, whatever the query does. For each: the table, the
/// query's name for it, and SQLite's.
fn function_columns(select: &ast::Select) -> Vec<(String, String, String)> {
    let factors = select
        .from
        .iter()
        .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
    let mut renamed = Vec::new();
    for (name, _, alias) in factors.filter_map(table_function).filter(|(name, ..)| name != "pg_get_keywords") {
        let table = alias.map_or(name, |alias| folded(&alias.name));
        let columns = Vec::from_iter(alias.iter().flat_map(|alias| &alias.columns).map(|column| folded(&column.name)));
        renamed.push((table.clone(), columns.first().unwrap_or(&table).clone(), format!("{table}.value")));
        renamed.extend(columns.get(1).map(|column| (table.clone(), column.clone(), format!("({table}.key + 1)"))));
    }
    renamed
}

fn rename(tree: &mut impl VisitMut, renamed: &[(String, String, String)]) {
    _ = visit_expressions_mut(tree, |expr| {
        let (table, column) = match expr {
            Expr::Identifier(column) => (None, folded(column)),
            Expr::CompoundIdentifier(names) if names.len() == 2 => (Some(folded(&names[0])), folded(&names[1])),
            _ => return ControlFlow::<()>::Continue(()),
        };
        if let Some((.., text)) =
            renamed.iter().find(|(own, name, _)| *name == column && table.as_ref().is_none_or(|table| table == own))
        {
            *expr = raw(text);
        }
        ControlFlow::Continue(())
    });
}

/// SQLite drops the brackets of a join that comes first, and its ON would then see later tables too.
fn keep_brackets(from: &mut ast::TableWithJoins) {
    let TableFactor::NestedJoin { table_with_joins, .. } = &mut from.relation else { return };
    keep_brackets(table_with_joins);
    let relation = std::mem::replace(&mut from.relation, table("(SELECT 1)".to_owned()));
    from.joins.insert(
        0,
        ast::Join { relation, global: false, join_operator: ast::JoinOperator::Inner(ast::JoinConstraint::None) },
    );
}

fn cast(value: &Expr, name: &str) -> String {
    let is_name = value.to_string().starts_with('\'');
    match (name, of_type(name)) {
        ("regproc" | "regprocedure", _) => format!("replace({value}, 'pg_catalog.', '')"),
        (_, Kind::Unknown) => {
            let function = if is_name { format!("to_{name}") } else { format!("{name}_name") };
            expanded(&function, &[value.to_string()]).unwrap_or_else(|| value.to_string())
        }
        (_, Kind::Truth) if is_name => format!("(lower({value}) IN ('t', 'true', 'on', '1'))"),
        (_, Kind::Truth | Kind::Integer) => format!("CAST({value} AS INTEGER)"),
        (_, Kind::Real) => format!("CAST({value} AS REAL)"),
        (_, Kind::Array(_)) => format!("_array({value})"),
        _ if is_name => value.to_string(),
        _ => format!("CAST({value} AS TEXT)"),
    }
}

fn matches(left: &Expr, operator: &str, right: &Expr) -> Option<String> {
    let (negation, rest) = operator.strip_prefix('!').map_or(("", operator), |rest| ("NOT ", rest));
    let flags = ["~", "~*"].iter().position(|known| *known == rest).map(|at| ["", "(?i)"][at])?;
    Some(format!("({negation}_matches({left}, '{flags}' || {right}))"))
}

fn like(negated: bool, text: String, pattern: String, escape: Option<String>) -> String {
    format!(
        "({text} {}LIKE {pattern} ESCAPE {})",
        if negated { "NOT " } else { "" },
        escape.as_deref().unwrap_or("'\\'")
    )
}

fn quantified(left: &Expr, operator: &BinaryOperator, right: &Expr, is_any: bool) -> String {
    let items = match right {
        Expr::Subquery(query) => format!("WITH _items(_value) AS ({query}) SELECT _value FROM _items"),
        array => format!("SELECT _item.value AS _value FROM json_each(_array({array})) AS _item"),
    };
    match (operator, is_any) {
        (BinaryOperator::Eq, true) => format!("({left} IN ({items}))"),
        (BinaryOperator::NotEq, false) => format!("({left} NOT IN ({items}))"),
        (_, true) => format!("EXISTS (SELECT 1 FROM ({items}) WHERE {left} {operator} _value)"),
        (_, false) => format!("NOT EXISTS (SELECT 1 FROM ({items}) WHERE NOT {left} {operator} _value)"),
    }
}

fn accessed(root: &Expr, chain: &[AccessExpr]) -> String {
    let mut is_name = matches!(root, Expr::Identifier(name) if !name.value.contains('('));
    chain.iter().fold(root.to_string(), |value, access| match access {
        AccessExpr::Dot(field) if is_name => format!("{value}.{field}"),
        AccessExpr::Dot(field) => format!("({value} ->> {})", quoted(&field.to_string().to_ascii_lowercase())),
        AccessExpr::Subscript(Subscript::Index { index }) => {
            is_name = false;
            format!("({value} ->> (({index}) - {}))", u8::from(!counts_from_zero(&value)))
        }
        AccessExpr::Subscript(Subscript::Slice { .. }) => value,
    })
}

impl Translation<'_> {
    fn call(&mut self, call: &mut ast::Function) -> Option<String> {
        let (name, given) = (call_name(call), Vec::from_iter(arguments(call).iter().map(ToString::to_string)));
        let first = given.first().cloned().unwrap_or_default();
        let (array, item) = match (name.as_str(), &call.args) {
            ("array", FunctionArguments::Subquery(query)) => {
                return Some(format!("(WITH _items(_value) AS ({query}) SELECT json_group_array(_value) FROM _items)"));
            }
            ("unnest", _) => (first.clone(), format!("({first} ->> {SET}.key)")),
            ("generate_subscripts", _) => {
                (first.clone(), format!("({SET}.key + {})", u8::from(!counts_from_zero(&first))))
            }
            ("generate_series", _) => (format!("_series({})", given.join(", ")), format!("({first} + {SET}.key)")),
            ("_pg_expandarray", _) => {
                (first.clone(), format!("json_object('x', {first} ->> {SET}.key, 'n', {SET}.key + 1)"))
            }
            _ => {
                let renamed = [
                    ("array_agg", "json_group_array"),
                    ("json_agg", "json_group_array"),
                    ("bool_and", "min"),
                    ("bool_or", "max"),
                    ("json_build_object", "json_object"),
                ];
                call.name = vec![Ident::new(
                    renamed.iter().find(|(own, _)| *own == name).map_or(name.as_str(), |(_, other)| other),
                )]
                .into();
                return expanded(&name, &given);
            }
        };
        self.sets.last_mut()?.get_or_insert(array);
        Some(item)
    }

    fn text(&mut self, expr: &mut Expr) -> Option<String> {
        Some(match expr {
            Expr::Value(value) => match &value.value {
                Value::SingleQuotedString(text) | Value::EscapedStringLiteral(text) => quoted(text),
                _ => return None,
            },
            Expr::Identifier(name)
                if name.quote_style.is_none()
                    && ["current_schema", "current_role"].contains(&folded(name).as_str()) =>
            {
                expanded(&folded(name), &[])?
            }
            Expr::Function(call) => self.call(call)?,
            Expr::Cast { expr, data_type, .. } => cast(expr, &type_name(data_type)),
            Expr::Collate { expr, .. } => expr.to_string(),
            Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(names), right } => {
                matches(left, names.last()?, right).or_else(|| Some(format!("({left} {} {right})", names.last()?)))?
            }
            Expr::BinaryOp { left, op, right } => matches(left, &op.to_string(), right)?,
            Expr::Like { negated, expr, pattern, escape_char, .. } => {
                like(*negated, expr.to_string(), format!("({pattern})"), escape_char.as_ref().map(ToString::to_string))
            }
            Expr::ILike { negated, expr, pattern, escape_char, .. } => like(
                *negated,
                format!("lower({expr})"),
                format!("lower({pattern})"),
                escape_char.as_ref().map(ToString::to_string),
            ),
            Expr::AnyOp { left, compare_op, right, .. } => quantified(left, compare_op, right, true),
            Expr::AllOp { left, compare_op, right } => quantified(left, compare_op, right, false),
            Expr::Array(array) => {
                format!("json_array({})", Vec::from_iter(array.elem.iter().map(ToString::to_string)).join(", "))
            }
            Expr::CompoundFieldAccess { root, access_chain } => accessed(root, access_chain),
            Expr::Trim { expr, trim_where, trim_what, .. } => {
                let side = trim_where.map_or("", |side| {
                    if side == ast::TrimWhereField::Leading {
                        "l"
                    } else if side == ast::TrimWhereField::Trailing {
                        "r"
                    } else {
                        ""
                    }
                });
                format!("{side}trim({expr}, {})", trim_what.as_ref().map_or("' '".to_owned(), ToString::to_string))
            }
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let or = |given: &Option<Box<Expr>>, default: &str| {
                    given.as_ref().map_or(default.to_owned(), ToString::to_string)
                };
                format!("substr({expr}, {}, {})", or(substring_from, "1"), or(substring_for, "1000000"))
            }
            Expr::Position { expr, r#in } => format!("instr({in}, {expr})"),
            _ => return None,
        })
    }
}

impl VisitorMut for Translation<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        rename(&mut query.order_by, &first_select(&query.body).map(function_columns).unwrap_or_default());
        if let Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), .. }) = &mut query.order_by {
            keys.iter_mut().for_each(|key| _ = key.options.nulls_first.get_or_insert(key.options.asc == Some(false)));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        for item in &mut select.projection {
            let (expr, name) = match item {
                SelectItem::UnnamedExpr(expr) => (expr.clone(), column_name(expr)),
                SelectItem::ExprWithAlias { expr, alias } => {
                    (expr.clone(), column_name(&Expr::Identifier(alias.clone())))
                }
                _ => continue,
            };
            *item = SelectItem::ExprWithAlias {
                expr,
                alias: Ident::new(syntax::identifier(name.as_deref().unwrap_or("?column?"))),
            };
        }
        let renamed = function_columns(select);
        rename(select, &renamed);
        self.sets.push(None);
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        if select.projection.iter().all(|item| !matches!(item, SelectItem::Wildcard(_))) {
            select.from.iter_mut().for_each(keep_brackets);
        }
        let walked = self.sets.pop().flatten().map(|array| table(format!("json_each({array}) AS {SET}")));
        select.from.extend(walked.map(|relation| ast::TableWithJoins { relation, joins: Vec::new() }));
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        if let Some((name, given, alias)) = table_function(factor) {
            let given = Vec::from_iter(given.iter().map(ToString::to_string));
            let (first, alias) =
                (given.first().map_or("NULL", String::as_str), alias.map_or(name.clone(), |alias| folded(&alias.name)));
            let rows = match name.as_str() {
                "pg_get_keywords" => name,
                "generate_series" => format!("json_each(_series({}))", given.join(", ")),
                "generate_subscripts" => format!("json_each(_series(1, json_array_length({first})))"),
                "unnest" => format!("json_each(_array({first}))"),
                _ => {
                    format!("json_each(json_array({}))", expanded(&name, &given).unwrap_or_else(|| format!("{name}()")))
                }
            };
            *factor = table(format!("{rows} AS {}", syntax::identifier(&alias)));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        // `indisprimary = 't'` compares with a boolean.
        if let Expr::BinaryOp { left, op: BinaryOperator::Eq | BinaryOperator::NotEq, right } = expr
            && let Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(text), .. }) = &**right
            && self.kinds.of(left) == Kind::Truth
        {
            **right = raw(u8::from(text.starts_with('t')).to_string());
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        match self.text(expr) {
            Some(text) if text.len() > TRANSLATED_BYTES_MAX => return ControlFlow::Break(()),
            Some(text) => *expr = raw(text),
            None => {}
        }
        ControlFlow::Continue(())
    }
}

pub fn translate(sql: &str) -> Outcome<Translated> {
    let too_long = || Failure::new(LIMIT, format!("a query of the catalog may be {} KB long", SQL_BYTES_MAX >> 10));
    if sql.len() > SQL_BYTES_MAX {
        return Err(too_long());
    }
    let statements = Parser::parse_sql(&PostgreSqlDialect {}, sql)
        .map_err(|error| Failure::new(SYNTAX, syntax::described(error)))?;
    let Ok([Statement::Query(mut query)]) = <[_; 1]>::try_from(statements) else {
        return Err(Failure::new("25006", "queries are read-only"));
    };
    let mut kinds = Kinds::default();
    _ = Visit::visit(&query, &mut kinds);
    let columns =
        first_select(&query.body).and_then(|select| select.projection.iter().map(|item| kinds.of_item(item)).collect());
    match VisitMut::visit(&mut query, &mut Translation { kinds: &kinds, sets: Vec::new() }) {
        ControlFlow::Continue(()) => Ok(Translated { sql: query.to_string(), columns, kinds }),
        ControlFlow::Break(()) => Err(too_long()),
    }
}
