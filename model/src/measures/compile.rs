//! The joins of a SELECT that has measures and no FROM.
//!
//! Each table is aggregated by itself, joined only to the tables of which each of its rows has at most one. The results
//! are stacked, and merged by group. So no table ever multiplies the rows of another.

use std::collections::BTreeSet;

use sqlparser::ast::{BinaryOperator, Expr, Ident};

use super::formula::{Formulas, Outcome, Scope, Shift, change_each};
use crate::relationships::{End, Link, Paths};
use crate::syntax::folded;

const PERIODS: [&str; 7] = ["year", "yr", "quarter", "qtr", "month", "week", "period"];

/// An expression whose columns all name their tables.
#[derive(Clone)]
struct Placed {
    sql: String,
    /// Tables as the model spells them, and folded columns.
    columns: BTreeSet<(String, String)>,
}

pub(super) fn conjuncts<'a>(condition: &'a Expr, parts: &mut Vec<&'a Expr>) {
    match condition {
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            [left, right].into_iter().for_each(|side| conjuncts(side, parts))
        }
        Expr::Nested(inner) => conjuncts(inner, parts),
        _ => parts.push(condition),
    }
}

fn clause(word: &str, parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    let parts = Vec::from_iter(parts);
    if parts.is_empty() { String::new() } else { format!(" {word} {}", parts.join(separator)) }
}

fn conditions<'a>(filters: impl IntoIterator<Item = &'a Placed>) -> String {
    clause("WHERE", filters.into_iter().map(|filter| format!("({})", filter.sql)), " AND ")
}

impl Formulas<'_> {
    /// A column without a table is one of `table`.
    fn placed(&mut self, expr: &Expr, table: &str) -> Outcome<Placed> {
        let (mut expr, mut columns) = (expr.clone(), BTreeSet::new());
        change_each(&mut expr, |expr| {
            let (table, column) = match &*expr {
                Expr::Identifier(column) => (table, column),
                Expr::CompoundIdentifier(parts) => match &parts[..] {
                    [.., table, column] => {
                        (self.model.table_named(&self.texts.restored(&table.value))?.as_str(), column)
                    }
                    _ => return Ok(None),
                },
                _ => return Ok(None),
            };
            columns.insert((table.to_owned(), self.texts.restored(&folded(column))));
            Ok(Some(Expr::CompoundIdentifier(vec![Ident::new(self.texts.name(table)), column.clone()])))
        })?;
        Ok(Placed { sql: expr.to_string(), columns })
    }

    /// `expr` with the calculated columns of `fact` written out, and the date that joins it to a calendar as the calendar's.
    fn by_date(&mut self, expr: &Expr, fact: &str, calendar: Option<&Link>) -> Outcome<Expr> {
        let mut expr = expr.clone();
        change_each(&mut expr, |expr| {
            let is_column = matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
            let column = if is_column { self.placed(expr, fact)?.columns.pop_first() } else { None };
            let Some((_, column)) = column.filter(|(table, _)| table == fact) else { return Ok(None) };
            if let Some(link) = calendar.filter(|link| link.from.columns[0].eq_ignore_ascii_case(&column)) {
                return self.texts.expression(&String::from_iter(link.to.qualified())).map(Some);
            }
            let sql = self.model.tables[fact].calculated.iter().find(|(name, _)| name.eq_ignore_ascii_case(&column));
            let Some(inner) = sql.map(|(_, sql)| self.texts.expression(sql)).transpose()? else { return Ok(None) };
            self.count_use()?;
            Ok(Some(Expr::Nested(Box::new(self.by_date(&inner, fact, calendar)?))))
        })?;
        Ok(expr)
    }

    /// Takes the groups and filters of the calendar off the rows, and returns a join that gives each row its periods.
    fn periods(
        &mut self,
        shift: &Shift,
        fact: &str,
        groups: &mut [Placed],
        filters: &mut Vec<Placed>,
    ) -> Outcome<String> {
        let is_of_time = |own: &Placed| {
            let count = own
                .columns
                .iter()
                .filter(|(table, column)| *table == shift.table && (shift.table != fact || *column == shift.column))
                .count();
            if count > 0 && count < own.columns.len() {
                return Err(format!("`{}` mixes the date of a measure with other columns", own.sql));
            }
            Ok(count > 0)
        };
        for own in groups.iter().chain(&*filters) {
            let is_period = |name: &str| name.split('_').any(|word| PERIODS.contains(&word));
            if let Some((_, name)) = own
                .columns
                .iter()
                .find(|(table, name)| table == fact && is_period(name))
                .filter(|_| is_of_time(own) == Ok(false))
            {
                return Err(format!(
                    "`{name}` looks like a period, which a measure with `date` cannot move; compute it from `{}`",
                    shift.column
                ));
            }
            is_of_time(own)?;
        }
        let (table, column) = (self.texts.name(&shift.table), self.texts.name(&shift.column));
        let day = format!("CAST(date_trunc('day', {table}.{column}) AS date)");
        let moved = match shift.years_back {
            0 => day.clone(),
            years => format!("CAST({day} + INTERVAL '{years} years' AS date)"),
        };
        let calendar = if shift.table == fact {
            let end = format!("CAST(date_trunc('year', max({moved})) + INTERVAL '1 year' AS date) - 1");
            let span = format!("SELECT min({moved}) AS _first, {end} AS _last FROM public.{table}");
            format!(
                "(SELECT unnest(generate_series(_first, _last, INTERVAL '1 day')) AS {column} FROM ({span}) AS _span) AS {table}"
            )
        } else {
            format!("public.{table}")
        };
        let chosen = conditions(&Vec::from_iter(filters.extract_if(.., |own| is_of_time(own) == Ok(true))));
        let mut keys = Vec::new();
        for (at, group) in groups.iter_mut().enumerate().filter(|(_, group)| is_of_time(group) == Ok(true)) {
            keys.push((at, std::mem::replace(&mut group.sql, format!("_periods._g{at}"))));
        }
        let items = String::from_iter(keys.iter().map(|(at, sql)| format!("{sql} AS _g{at}, ")));
        Ok(if shift.is_to_date {
            let grouped = clause("GROUP BY", keys.into_iter().map(|(_, sql)| sql), ", ");
            format!(
                " JOIN (SELECT {items}max({day}) AS _day FROM {calendar}{chosen}{grouped}) AS _periods \
                 ON date_part('year', {moved}) = date_part('year', _periods._day) AND {moved} <= _periods._day"
            )
        } else {
            format!(
                " JOIN (SELECT DISTINCT {items}{day} AS _day FROM {calendar}{chosen}) AS _periods ON {moved} = _periods._day"
            )
        })
    }

    /// The groups, and the aggregates of `scope`, with NULL for all others.
    fn part(&mut self, scope: &Scope, groups: &[Expr], filter: Option<&Expr>, links: &[Link]) -> Outcome<String> {
        let (fact, mut parts, mut shift) = (scope.table.as_str(), Vec::new(), scope.shift.clone());
        let all = Paths::from(fact, &Vec::from_iter(links));
        let used =
            Vec::from_iter(links.iter().filter(|link| scope.using.contains(&link.name) && all.reach(&link.from.table)));
        let followed = Vec::from_iter(links.iter().filter(|link| {
            used.contains(link) || link.is_active && !used.iter().any(|other| other.to.table == link.to.table)
        }));
        let is_date = |end: &End| {
            shift.as_ref().is_some_and(|shift| {
                end.table == shift.table
                    && matches!(&end.columns[..], [only] if only.eq_ignore_ascii_case(&shift.column))
            })
        };
        let calendar = followed.iter().copied().find(|link| {
            link.from.table == fact && link.to.table != fact && (is_date(&link.from) || is_date(&link.to))
        });
        if let Some((shift, link)) = shift.as_mut().zip(calendar) {
            (shift.table, shift.column) = (link.to.table.clone(), link.to.columns[0].to_ascii_lowercase());
        }
        match filter {
            Some(filter) if shift.is_some() => conjuncts(filter, &mut parts),
            whole => parts.extend(whole),
        }
        let mut place = |expr: &Expr| {
            if shift.is_some() {
                self.by_date(expr, fact, calendar).and_then(|expr| self.placed(&expr, fact))
            } else {
                self.placed(expr, fact)
            }
        };
        let mut groups = groups.iter().map(&mut place).collect::<Outcome<Vec<_>>>()?;
        let mut filters = parts.into_iter().map(place).collect::<Outcome<Vec<_>>>()?;
        let aggregates = self
            .aggregates
            .clone()
            .into_iter()
            .map(|(own, expr)| (own == *scope).then(|| self.placed(&expr, fact)).transpose());
        let aggregates = aggregates.collect::<Outcome<Vec<_>>>()?;

        let (paths, mut joined) = (Paths::from(fact, &followed), Vec::<&Link>::new());
        let named = groups.iter().chain(&filters).chain(aggregates.iter().flatten()).flat_map(|own| &own.columns);
        for table in named.map(|(table, _)| table).chain(shift.as_ref().map(|shift| &shift.table)) {
            for link in paths.to(table)? {
                joined.extend(Some(link).filter(|link| !joined.contains(link)));
            }
        }
        // With its schema, so that no WITH can take its place.
        let mut from = format!("public.{}", self.texts.name(fact));
        for link in joined {
            from += &format!(
                " LEFT JOIN public.{} ON {}",
                self.texts.name(&link.to.table),
                self.texts.expression(&link.condition())?
            );
        }
        if let Some(shift) = &shift {
            from += &self.periods(shift, fact, &mut groups, &mut filters)?;
        }
        let keys = groups.iter().enumerate().map(|(at, group)| format!("{} AS _g{at}", group.sql));
        let values = aggregates
            .iter()
            .enumerate()
            .map(|(at, own)| format!("{} AS _m{at}", own.as_ref().map_or("NULL", |own| &own.sql)));
        let grouped = clause("GROUP BY", (1..=groups.len()).map(|at| at.to_string()), ", ");
        // The count, which nothing reads, makes it an error if a measure does not aggregate.
        let items = keys.chain(values).chain(["count(*) AS _rows".to_owned()]);
        Ok(format!("{} FROM {from}{}{grouped}", clause("SELECT", items, ", "), conditions(&filters)))
    }

    /// A query with a row for each group, of the columns `_g0, _g1, …` and `_m0, _m1, …`.
    pub fn rows(&mut self, groups: &[Expr], filter: Option<&Expr>) -> Outcome<String> {
        let (links, mut scopes) = (self.model.links().map_err(|fault| fault.message)?, Vec::new());
        for (scope, _) in &self.aggregates {
            scopes.extend(Some(scope.clone()).filter(|scope| !scopes.contains(scope)));
        }
        let mut parts =
            scopes.iter().map(|scope| self.part(scope, groups, filter, &links)).collect::<Outcome<Vec<_>>>()?;
        if parts.len() < 2 {
            return parts.pop().ok_or_else(|| "the measures aggregate no table".to_owned());
        }
        let keys = || (0..groups.len()).map(|at| format!("_g{at}"));
        let values = (0..self.aggregates.len()).map(|at| format!("max(_m{at}) AS _m{at}"));
        let items = clause("SELECT", keys().chain(values), ", ");
        Ok(format!("{items} FROM ({}) AS _parts{}", parts.join(" UNION ALL "), clause("GROUP BY", keys(), ", ")))
    }
}
