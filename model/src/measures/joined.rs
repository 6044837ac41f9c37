//! Measures in a SELECT that has joins of its own, which must not repeat or add to the rows of a measure's table.

use sqlparser::ast::{self, BinaryOperator, Expr, Ident, JoinConstraint, JoinOperator, TableFactor};

use super::compile::conjuncts;
use super::formula::{Formulas, Outcome, Scope, change_each};
use crate::relationships::Link;
use crate::syntax::{folded, parts};

const WAY_OUT: &str = "leave out FROM, and the relationships supply the joins";

struct Joined {
    /// As the model spells it.
    table: String,
    alias: Ident,
    /// Whether an outer join may give rows that it does not have.
    is_padded: bool,
}

/// The FROM of a SELECT.
pub(super) struct Joins {
    tables: Vec<Joined>,
    /// The columns that are held equal to another, each with its table's alias if that is written.
    pinned: Vec<(Option<String>, String)>,
    links: Vec<Link>,
}

fn column_of(expr: &Expr) -> Option<(Option<String>, String)> {
    match expr {
        Expr::Identifier(name) => Some((None, folded(name))),
        Expr::CompoundIdentifier(names) => names.last_chunk().map(|[table, name]| (Some(folded(table)), folded(name))),
        _ => None,
    }
}

impl Joins {
    pub fn of(select: &ast::Select, formulas: &Formulas<'_>) -> Outcome<Self> {
        let table = |factor: &TableFactor, is_padded| {
            let TableFactor::Table { name, alias, args: None, .. } = factor else { return None };
            let table = formulas.model.table_named(&formulas.texts.restored(&parts(name).pop()?)).ok()?.clone();
            Some(Joined {
                table,
                alias: alias.as_ref().map(|alias| &alias.name).or(name.0.last()?.as_ident())?.clone(),
                is_padded,
            })
        };
        let (mut tables, mut pinned, mut conditions) = (Vec::new(), Vec::new(), Vec::new());
        select.selection.iter().for_each(|condition| conjuncts(condition, &mut conditions));
        for from in &select.from {
            tables.push(table(&from.relation, false));
            for join in &from.joins {
                let (constraint, is_padded) = match &join.join_operator {
                    JoinOperator::Join(own) | JoinOperator::Inner(own) | JoinOperator::CrossJoin(own) => (own, false),
                    JoinOperator::Left(own) | JoinOperator::LeftOuter(own) => (own, true),
                    _ => return Err(format!("beside a measure, a join must be an inner or a left one; {WAY_OUT}")),
                };
                match constraint {
                    JoinConstraint::On(condition) => conjuncts(condition, &mut conditions),
                    JoinConstraint::Using(names) => {
                        pinned.extend(names.iter().flat_map(parts).map(|name| (None, name)))
                    }
                    _ => {}
                }
                tables.push(table(&join.relation, is_padded));
            }
        }
        for condition in conditions {
            let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = condition else { continue };
            pinned.extend(
                column_of(left)
                    .zip(column_of(right))
                    .filter(|(a, b)| a.0.is_none() || a.0 != b.0)
                    .into_iter()
                    .flat_map(<[_; 2]>::from),
            );
        }
        let tables = tables
            .into_iter()
            .collect::<Option<_>>()
            .ok_or(format!("beside a measure, FROM may name only tables; {WAY_OUT}"))?;
        Ok(Self { tables, pinned, links: formulas.model.links().map_err(|fault| fault.message)? })
    }

    fn only(&self, table: &str) -> Outcome<&Joined> {
        let mut found = self.tables.iter().filter(|own| own.table.eq_ignore_ascii_case(table));
        found
            .next()
            .filter(|_| found.next().is_none())
            .ok_or(format!("a measure needs `{table}` in FROM just once; {WAY_OUT}"))
    }

    /// Whether it is joined on all columns of the "one" side of a relationship.
    fn gives_one_row(&self, joined: &Joined) -> bool {
        let is_pinned = |column: &String| {
            self.pinned.iter().any(|(alias, own)| {
                own.eq_ignore_ascii_case(column) && alias.as_ref().is_none_or(|alias| *alias == folded(&joined.alias))
            })
        };
        self.links.iter().any(|link| link.to.table == joined.table && link.to.columns.iter().all(is_pinned))
    }

    /// `aggregate` with the aliases of this FROM.
    pub fn placed(&self, scope: &Scope, mut aggregate: Expr, formulas: &Formulas<'_>) -> Outcome<Expr> {
        let own = self.only(&scope.table)?;
        if let Some(other) =
            self.tables.iter().find(|other| other.table != own.table && (own.is_padded || !self.gives_one_row(other)))
        {
            return Err(format!(
                "this join with `{}` may repeat the rows of `{}`, or add some; {WAY_OUT}",
                other.table, own.table
            ));
        }
        if scope.shift.is_some() || !scope.using.is_empty() {
            return Err(format!("a measure with `date` or `using` makes joins of its own; {WAY_OUT}"));
        }
        change_each(&mut aggregate, |expr| {
            let (joined, column) = match &*expr {
                Expr::Identifier(column) => (own, column),
                Expr::CompoundIdentifier(names) if names.len() == 2 => {
                    (self.only(&formulas.texts.restored(&names[0].value))?, &names[1])
                }
                _ => return Ok(None),
            };
            Ok(Some(Expr::CompoundIdentifier(vec![joined.alias.clone(), column.clone()])))
        })?;
        Ok(Expr::Nested(Box::new(aggregate)))
    }
}
