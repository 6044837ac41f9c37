//! Expressions as a source's predicates and terms, where the source is sure to give the same answer.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use tidemill_model::zone::{FIRST_DAY, FIRST_MICRO, LAST_DAY, LAST_MICRO, MICROS_PER_DAY};
use tidemill_model::{Column, ColumnType};
use tidemill_sources::{Comparison, Predicate, Term};
use tidemill_storage::values::{UTC, arrow_type, strict_cast, to_ints};

use crate::semantics::arithmetic;

pub(super) fn columns_of(expr: &Expr, schema: &DFSchema) -> Vec<usize> {
    expr.column_refs().into_iter().filter_map(|column| schema.index_of_column_by_name(None, &column.name)).collect()
}

/// The operand of a cast that changes no number.
fn before_widening<'a>(expr: &'a Expr, schema: &DFSchema) -> &'a Expr {
    let digits = |data_type: &DataType| match data_type {
        DataType::Decimal128(precision, scale) => Some((i16::from(*precision) - i16::from(*scale), *scale)),
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        _ => None,
    };
    let Expr::Cast(cast) = expr else { return expr };
    match cast.expr.get_type(schema).ok().as_ref().and_then(digits).zip(digits(cast.field.data_type())) {
        Some((from, to)) if from.0 <= to.0 && from.1 <= to.1 => before_widening(&cast.expr, schema),
        _ => expr,
    }
}

/// The column, if the source compares it as tidemill does. Dates and integers are always tested exactly.
fn column(expr: &Expr, schema: &DFSchema, columns: &[Column]) -> Option<usize> {
    let Expr::Column(named) = before_widening(expr, schema) else { return None };
    let at = schema.index_of_column_by_name(None, &named.name)?;
    (columns[at].comparable || columns[at].kind.is_integer() || columns[at].kind == ColumnType::Date).then_some(at)
}

fn comparison(
    left: &Expr,
    operator: Operator,
    right: &Expr,
    schema: &DFSchema,
    columns: &[Column],
) -> Option<Predicate> {
    let (at, value) = match (left, right) {
        (Expr::Literal(..), other) if !matches!(other, Expr::Literal(..)) => {
            return comparison(right, operator.swap()?, left, schema, columns);
        }
        (_, Expr::Literal(value, _)) if !value.is_null() => (column(left, schema, columns)?, value),
        _ => return None,
    };
    let (kind, mut array) = (&columns[at].kind, value.to_array().ok()?);
    let inside = |first: i64, last: i64| to_ints(&array).is_some_and(|ints| first < ints[0] && ints[0] < last);
    let is_alike = match kind {
        // The ends of the calendar may stand for infinities.
        ColumnType::Date => inside(FIRST_DAY, LAST_DAY),
        ColumnType::Timestamp | ColumnType::TimestampTz => inside(FIRST_MICRO, LAST_MICRO),
        ColumnType::Time => inside(-1, MICROS_PER_DAY - 1),
        ColumnType::Text => !value.try_as_str()??.contains('\0'),
        ColumnType::Decimal { .. } | ColumnType::Boolean => true,
        _ => kind.is_integer(),
    };
    if *kind == ColumnType::TimestampTz {
        array = strict_cast(&array, &arrow_type(kind, UTC)).ok()?;
    }
    let how = match operator {
        Operator::Eq | Operator::NotEq => Comparison::Equal,
        Operator::Lt => Comparison::Less,
        Operator::LtEq => Comparison::AtMost,
        Operator::Gt => Comparison::Greater,
        Operator::GtEq => Comparison::AtLeast,
        _ => return None,
    };
    is_alike.then(|| negated_if(operator == Operator::NotEq, Predicate::Compare(at, how, array)))
}

fn negated_if(negated: bool, predicate: Predicate) -> Predicate {
    if negated { Predicate::Not(Box::new(predicate)) } else { predicate }
}

pub(super) fn predicate(expr: &Expr, schema: &DFSchema, columns: &[Column]) -> Option<Predicate> {
    let nested = |expr: &Expr| predicate(expr, schema, columns);
    let compare = |left: &Expr, operator, right: &Expr| comparison(left, operator, right, schema, columns);
    Some(match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            Predicate::And(vec![nested(left)?, nested(right)?])
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            Predicate::Or(vec![nested(left)?, nested(right)?])
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => compare(left, *op, right)?,
        Expr::Not(inner) => negated_if(true, nested(inner)?),
        Expr::IsNull(inner) | Expr::IsNotNull(inner) => {
            negated_if(matches!(expr, Expr::IsNotNull(_)), Predicate::IsNull(column(inner, schema, columns)?))
        }
        Expr::InList(list) => {
            let equalities = list.list.iter().map(|value| compare(&list.expr, Operator::Eq, value));
            negated_if(list.negated, Predicate::Or(equalities.collect::<Option<_>>()?))
        }
        Expr::Column(_) => compare(expr, Operator::Eq, &Expr::Literal(ScalarValue::Boolean(Some(true)), None))?,
        _ => return None,
    })
}

pub(super) fn term(expr: &Expr, schema: &DFSchema, columns: &[Column]) -> Option<Term> {
    let nested = |expr: &Expr| term(expr, schema, columns).map(Box::new);
    let is_exact = |expr: &Expr| {
        expr.get_type(schema).is_ok_and(|data_type| matches!(data_type, DataType::Int64 | DataType::Decimal128(..)))
    };
    let bare = before_widening(expr, schema);
    Some(match (bare, arithmetic(bare)) {
        (Expr::Column(_), _) => Term::Column(column(bare, schema, columns).filter(|at| columns[*at].comparable)?),
        (Expr::Literal(value, _), _) if value.is_null() => Term::Null,
        (Expr::Literal(value, _), _) if is_exact(expr) => {
            Term::Number(datafusion::arrow::util::display::array_value_to_string(&value.to_array().ok()?, 0).ok()?)
        }
        // Narrower integers would overflow here, and not at the source.
        (_, Some((left, operator, right)))
            if is_exact(bare)
                && [left, right].iter().all(|operand| operand.get_type(schema).is_ok_and(|of| of.is_numeric())) =>
        {
            Term::Arithmetic(nested(left)?, operator.to_string().chars().next()?, nested(right)?)
        }
        (Expr::Case(case), _) if case.expr.is_none() && is_exact(bare) => {
            let last =
                case.else_expr.as_ref().map_or(Some(Term::Null), |otherwise| term(otherwise, schema, columns))?;
            let is_typed = case
                .when_then_expr
                .iter()
                .any(|(_, then)| !matches!(then.as_ref(), Expr::Literal(value, _) if value.is_null()));
            let mut branches = case.when_then_expr.iter().rev();
            branches
                .try_fold(last, |otherwise, (test, then)| {
                    Some(Term::If(predicate(test, schema, columns)?, nested(then)?, Box::new(otherwise)))
                })
                .filter(|_| is_typed)?
        }
        _ => return None,
    })
}
