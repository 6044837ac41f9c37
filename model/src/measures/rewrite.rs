//! From SQL that uses `measure(name)` to SQL that does not.

use std::borrow::Cow;
use std::ops::ControlFlow;

use sqlparser::ast::{self, Expr, Ident, SelectItem, SetExpr, TableFactor, VisitMut, VisitorMut};
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::formula::{Formulas, Outcome, Scope, called, change_each, fill, uses_measure};
use crate::Model;
use crate::relationships::Paths;
use crate::syntax::{self, Names, described, folded, identifier, parts};

const MARK: char = '\u{1}';

/// The parser prints some texts with quotes in them wrongly, so those are kept aside while the tree is worked on.
#[derive(Default)]
pub(super) struct Texts(Vec<(String, char)>);

impl Texts {
    fn set_aside(&mut self, text: &mut String, quote: char) {
        if text.contains(['\'', '"', '`', '\\', MARK]) {
            let own = (std::mem::take(text), quote);
            let at = self.0.iter().position(|known| *known == own).unwrap_or(self.0.len());
            self.0.extend(Some(own).filter(|_| at == self.0.len()));
            *text = format!("{MARK}{at}{MARK}");
        }
    }

    fn tokens(&mut self, sql: &str) -> Outcome<Vec<TokenWithSpan>> {
        let mut tokens = syntax::tokens(sql)?;
        for token in &mut tokens {
            match &mut token.token {
                Token::Word(word) if word.quote_style.is_some() => {
                    word.quote_style = Some('"');
                    self.set_aside(&mut word.value, '"');
                }
                Token::SingleQuotedString(text) | Token::NationalStringLiteral(text) => self.set_aside(text, '\''),
                Token::Whitespace(_) => {}
                other if other.to_string().contains(MARK) => return Err("the SQL holds a control character".to_owned()),
                _ => {}
            }
        }
        Ok(tokens)
    }

    pub fn expression(&mut self, sql: &str) -> Outcome<Expr> {
        syntax::expression(self.tokens(sql)?)
    }

    /// A name of the model file, quoted.
    pub fn name(&mut self, name: &str) -> String {
        let mut name = name.to_ascii_lowercase();
        self.set_aside(&mut name, '"');
        identifier(&name)
    }

    fn put_back(&self, text: &str, written: impl Fn(&str, char) -> String) -> String {
        let piece = |(at, piece): (usize, &str)| match piece.parse().ok().and_then(|number: usize| self.0.get(number)) {
            Some((text, quote)) if at % 2 == 1 => written(text, *quote),
            _ => piece.to_owned(),
        };
        text.split(MARK).enumerate().map(piece).collect()
    }

    pub fn restored(&self, text: &str) -> String {
        self.put_back(text, |text, _| text.to_owned())
    }
}

fn expr_of(item: &mut SelectItem) -> Outcome<&mut Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Ok(expr),
        _ => Err("`*` cannot stand beside a measure".to_owned()),
    }
}

struct Rewriter<'a> {
    model: &'a Model,
    texts: Texts,
}

impl Rewriter<'_> {
    /// An item is named as its measure or column, or else as its text.
    fn name_items(&mut self, items: &mut [SelectItem]) -> Outcome<()> {
        for item in items {
            let SelectItem::UnnamedExpr(expr) = item else { continue };
            let alias = match (called(expr)?, &*expr) {
                (Some(name), _) => Ident::new(self.texts.name(&self.texts.restored(name))),
                (_, Expr::Identifier(name)) => name.clone(),
                (_, Expr::CompoundIdentifier(names)) => names.last().cloned().unwrap_or(Ident::new("_")),
                _ => {
                    let mut text = self.texts.restored(&expr.to_string());
                    self.texts.set_aside(&mut text, '"');
                    Ident::with_quote('"', text)
                }
            };
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
        Ok(())
    }

    /// The relationships supply the joins.
    fn without_from(&mut self, select: &mut ast::Select, mut keys: Vec<&mut Expr>) -> Outcome<()> {
        let aliases = select.projection.iter().filter_map(|item| {
            if let SelectItem::ExprWithAlias { alias, .. } = item { Some(folded(alias)) } else { None }
        });
        let aliases: Vec<String> = aliases.collect();
        let is_item = |key: &Expr| {
            matches!(key, Expr::Value(_)) || matches!(key, Expr::Identifier(name) if aliases.contains(&folded(name)))
        };
        let items = select.projection.iter_mut().map(expr_of).collect::<Outcome<Vec<_>>>()?;
        let (mut groups, grouping) = (
            Vec::new(),
            std::mem::replace(&mut select.group_by, ast::GroupByExpr::Expressions(Vec::new(), Vec::new())),
        );
        let written = match &grouping {
            ast::GroupByExpr::Expressions(keys, _) => &keys[..],
            ast::GroupByExpr::All(_) => &[],
        };
        for expr in items.iter().map(|item| &**item).chain(written.iter().filter(|key| !is_item(key))) {
            if matches!(expr, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_)) {
                return Err("ROLLUP, CUBE and GROUPING SETS need a FROM".to_owned());
            }
            let is_group = !uses_measure(expr) && !Names::of(expr).columns.is_empty() && !groups.contains(expr);
            groups.extend(is_group.then(|| expr.clone()));
        }
        let (mut formulas, filter, column) =
            (Formulas::new(self.model, &mut self.texts), select.selection.take(), |name: String| {
                Expr::Identifier(Ident::new(name))
            });
        if filter.as_ref().is_some_and(uses_measure) {
            return Err("WHERE cannot use a measure; write HAVING".to_owned());
        }
        keys.retain(|key| !is_item(key));
        for expr in items.into_iter().chain(&mut select.having).chain(&mut select.qualify).chain(keys) {
            change_each(expr, |expr| match groups.iter().position(|group| group == expr) {
                Some(at) => Ok(Some(column(format!("_g{at}")))),
                None => formulas.of_call(expr, &Scope::default()),
            })?;
            fill(expr, |at| Ok(column(format!("_m{at}"))))?;
        }
        let rows = format!("({}) AS _measures", formulas.rows(&groups, filter.as_ref())?);
        select.from = vec![syntax::parser(syntax::tokens(&rows)?).parse_table_and_joins().map_err(described)?];
        select.selection = select.having.take();
        Ok(())
    }

    /// The query has joins of its own, which must not repeat the rows of the measures' table.
    fn with_from(&mut self, select: &mut ast::Select, keys: Vec<&mut Expr>) -> Outcome<()> {
        const WAY_OUT: &str = "leave out FROM, and the relationships supply the joins";
        let factors = select
            .from
            .iter()
            .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
        let table = |factor: &TableFactor| {
            let TableFactor::Table { name, alias, args: None, .. } = factor else { return None };
            let own = self.model.table_named(&self.texts.restored(&parts(name).pop()?)).ok()?;
            Some((own, alias.as_ref().map(|alias| &alias.name).or(name.0.last()?.as_ident())?.clone()))
        };
        let tables: Vec<_> = factors
            .map(table)
            .collect::<Option<_>>()
            .ok_or(format!("beside a measure, FROM may name only tables; {WAY_OUT}"))?;
        let links = self.model.links().map_err(|fault| fault.message)?;
        let mut formulas = Formulas::new(self.model, &mut self.texts);
        let items = select.projection.iter_mut().map(expr_of).collect::<Outcome<Vec<_>>>()?;
        for expr in items.into_iter().chain(&mut select.having).chain(&mut select.qualify).chain(keys) {
            change_each(expr, |expr| formulas.of_call(expr, &Scope::default()))?;
            fill(expr, |at| {
                let (scope, mut aggregate) =
                    formulas.aggregates.get(at).cloned().ok_or("there is no such parameter")?;
                let alias = |table: &str| {
                    let mut found = tables
                        .iter()
                        .filter(|(own, _)| own.eq_ignore_ascii_case(table))
                        .map(|(_, alias)| alias.clone());
                    found
                        .next()
                        .filter(|_| found.next().is_none())
                        .ok_or(format!("a measure needs `{table}` in FROM just once; {WAY_OUT}"))
                };
                let paths = Paths::from(&scope.table, &Vec::from_iter(&links));
                if let Some((other, _)) = tables.iter().find(|(table, _)| !paths.reach(table)) {
                    return Err(format!("a join with `{other}` may repeat the rows of `{}`; {WAY_OUT}", scope.table));
                }
                if scope.shift.is_some() || !scope.using.is_empty() {
                    return Err(format!("a measure with `date` or `using` makes joins of its own; {WAY_OUT}"));
                }
                let own = alias(&scope.table)?;
                change_each(&mut aggregate, |expr| {
                    Ok(match &*expr {
                        Expr::Identifier(column) => Some(Expr::CompoundIdentifier(vec![own.clone(), column.clone()])),
                        Expr::CompoundIdentifier(names) if names.len() == 2 => Some(Expr::CompoundIdentifier(vec![
                            alias(&formulas.texts.restored(&names[0].value))?,
                            names[1].clone(),
                        ])),
                        _ => None,
                    })
                })?;
                Ok(Expr::Nested(Box::new(aggregate)))
            })?;
        }
        Ok(())
    }

    fn body(&mut self, body: &mut SetExpr, keys: Vec<&mut Expr>) -> Outcome<()> {
        match body {
            SetExpr::SetOperation { left, right, .. } => {
                [left, right].into_iter().try_for_each(|side| self.body(side, Vec::new()))
            }
            SetExpr::Select(select) => {
                let items = Vec::from_iter(
                    select.projection.iter_mut().filter_map(|item| expr_of(item).ok()).map(|expr| &*expr),
                );
                if !items
                    .into_iter()
                    .chain(&select.having)
                    .chain(&select.selection)
                    .chain(keys.iter().map(|key| &**key))
                    .any(uses_measure)
                {
                    return Ok(());
                }
                self.name_items(&mut select.projection)?;
                if select.from.is_empty() { self.without_from(select, keys) } else { self.with_from(select, keys) }
            }
            _ => Ok(()),
        }
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = String;

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<String> {
        let keys = match &mut query.order_by {
            Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), .. }) => {
                keys.iter_mut().map(|key| &mut key.expr).collect()
            }
            _ => Vec::new(),
        };
        self.body(&mut query.body, keys).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

/// `sql` with its measures written out.
pub fn expand<'a>(model: &Model, sql: &'a str) -> Outcome<Cow<'a, str>> {
    if model.measures.is_empty() || !sql.as_bytes().windows(7).any(|word| word.eq_ignore_ascii_case(b"measure")) {
        return Ok(sql.into());
    }
    let mut rewriter = Rewriter { model, texts: Texts::default() };
    let mut statements = syntax::parser(rewriter.texts.tokens(sql)?).parse_statements().map_err(described)?;
    if !Names::of(&statements).functions.contains("measure") {
        return Ok(sql.into());
    }
    if let ControlFlow::Break(message) = statements.visit(&mut rewriter) {
        return Err(rewriter.texts.restored(&message));
    }
    let printed = Vec::from_iter(statements.iter().map(ToString::to_string)).join("; ");
    Ok(rewriter.texts.put_back(&printed, |text, quote| text.replace(quote, &format!("{quote}{quote}"))).into())
}
