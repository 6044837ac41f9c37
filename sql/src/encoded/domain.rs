//! Finds the one small set of values that an expression depends on, and evaluates it there.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, new_null_array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable};
use tidemill_model::zone::{MICROS_PER_DAY, MICROS_PER_SECOND};
use tidemill_storage::encoding::{Encoding, Values};
use tidemill_storage::values::{from_ints, is_exact};

use super::compile::Compiler;
use super::gather::Formulas;
use super::number::Number;
use super::program::Coder;
use super::tree::Tree;
use crate::semantics::TIMEZONE;
use crate::table::{chunk_infos, row_count};

/// A domain of up to this many values is always worth evaluating; a larger one only for many more rows.
const SMALL_DOMAIN: usize = 4096;
const ROWS_PER_VALUE_MIN: usize = 8;
const DOMAIN_MAX: usize = 1 << 22;
/// A day, an hour, and a quarter of one, which every zone's offset is a multiple of.
const TIME_UNITS: [i64; 3] = [MICROS_PER_DAY, 3600 * MICROS_PER_SECOND, 900 * MICROS_PER_SECOND];

/// The values of some columns for each code of a coder.
pub(super) struct Domain<'a> {
    pub coder: usize,
    pub columns: Vec<(Column, ArrayRef)>,
    pub len: usize,
    /// Whether no row that passes has code 0.
    pub lacks_zero: bool,
    /// Whether making the codes decodes rows.
    pub decodes: bool,
    /// The table of which each code stands for one row, if any.
    pub rows_of: Option<&'a Tree>,
    /// For one of the table's own columns, how many of its values share a code.
    pub unit: Option<i64>,
}

/// Whether `expr` is the column, or the column on another zone's clock.
fn is_clock_of(expr: &Expr, column: &Column) -> bool {
    match expr {
        Expr::Cast(cast) => {
            matches!(cast.field.data_type(), DataType::Timestamp(TimeUnit::Microsecond, _))
                && is_clock_of(&cast.expr, column)
        }
        Expr::ScalarFunction(call) => {
            call.name() == TIMEZONE
                && matches!(&call.args[..], [Expr::Literal(..), value] if is_clock_of(value, column))
        }
        _ => expr.try_as_col() == Some(column),
    }
}

/// The calls through which `exprs` use a timestamp, if none of them can tell two moments of one hour apart.
fn coarse_calls(exprs: &[Expr], column: &Column) -> Option<Vec<Expr>> {
    const UNITS: [&str; 13] = [
        "hour",
        "day",
        "dow",
        "isodow",
        "doy",
        "week",
        "month",
        "quarter",
        "year",
        "isoyear",
        "decade",
        "century",
        "millennium",
    ];
    let is_coarse = |unit: &Expr| {
        unit.as_literal()
            .and_then(|unit| unit.try_as_str().flatten())
            .is_some_and(|unit| UNITS.contains(&unit.to_lowercase().as_str()))
    };
    let mut calls = Vec::new();
    for expr in exprs {
        let outcome = expr.apply(|node| {
            let is_call = match node {
                Expr::Column(_) => return Ok(TreeNodeRecursion::Stop),
                Expr::Cast(cast) => *cast.field.data_type() == DataType::Date32 && is_clock_of(&cast.expr, column),
                Expr::ScalarFunction(call) => {
                    ["date_trunc", "date_part"].contains(&call.name())
                        && matches!(&call.args[..], [unit, value] if is_coarse(unit) && is_clock_of(value, column))
                }
                _ => false,
            };
            calls.extend(is_call.then(|| node.clone()));
            Ok(if is_call { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        });
        outcome.ok().filter(|outcome| *outcome != TreeNodeRecursion::Stop)?;
    }
    Some(calls)
}

/// NULL, and then `count` values from `first` on.
pub(super) fn steps_from(first: i64, unit: i64, count: usize, data_type: &DataType) -> Option<ArrayRef> {
    let values = [first].into_iter().chain((0..count as i64).map(|step| first + step * unit)).collect();
    from_ints(values, Some(NullBuffer::from_iter((0..=count).map(|code| code > 0))), data_type).ok()
}

impl Compiler<'_> {
    fn is_worth_evaluating(&self, values: u64) -> bool {
        values <= SMALL_DOMAIN.max(row_count(&self.segments) / ROWS_PER_VALUE_MIN).min(DOMAIN_MAX) as u64
    }

    fn add_domain(&mut self, coder: Coder, column: &Column, values: ArrayRef, unit: i64, has_nulls: bool) -> usize {
        let coder = self.add_coder(coder);
        self.domains.push(Domain {
            coder,
            len: values.len(),
            columns: vec![(column.clone(), values)],
            lacks_zero: !has_nulls,
            decodes: false,
            rows_of: None,
            unit: Some(unit),
        });
        self.domains.len() - 1
    }

    fn dictionary_domain(&mut self, column: &Column, own: usize, data_type: &DataType) -> Option<usize> {
        let sizes = chunk_infos(&self.segments, own).map(|chunk| {
            if let Encoding::Dictionary(entries) = chunk.encoding { Some(entries as usize) } else { None }
        });
        sizes.sum::<Option<usize>>().filter(|entries| *entries <= DOMAIN_MAX)?;
        let (mut parts, mut starts, mut len) = (vec![new_null_array(data_type, 1)], Vec::<u32>::new(), 1);
        let mut known = HashMap::new();
        for reader in &self.segments {
            let Values::Dictionary(dictionary) = &reader.chunk(own).ok()?.values else { return None };
            // Segments often have the same few values, and then share their codes.
            starts.push(*known.entry(dictionary.identity).or_insert_with(|| {
                parts.push(Arc::clone(&dictionary.values));
                len += dictionary.values.len();
                (len - dictionary.values.len()) as u32
            }));
        }
        let values = concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>()).ok()?;
        Some(self.add_domain(Coder::Dictionary { column: own, starts }, column, values, 1, self.has_nulls(own)))
    }

    /// The domain of one of the table's own columns, as `exprs` use it.
    fn own_domain(&mut self, column: &Column, exprs: &[Expr]) -> Option<usize> {
        let own = self.own_column(column)?;
        let known = |this: &Self, unit: i64| {
            this.domains.iter().position(|domain| domain.unit == Some(unit) && domain.columns[0].0 == *column)
        };
        if let Some(known) = known(self, 1) {
            return Some(known);
        }
        let data_type = Expr::Column(column.clone()).get_type(self.schema()).ok()?;
        let Some((min, max)) = self
            .bounds(own)
            .filter(|_| is_exact(&data_type))
            .map(|(min, max)| if min <= max { (min, max) } else { (0, 0) })
        else {
            return self.dictionary_domain(column, own, &data_type);
        };
        let calls = coarse_calls(exprs, column).filter(|_| {
            matches!(data_type, DataType::Timestamp(TimeUnit::Microsecond, _)) && max.abs_diff(min) < 1 << 51
        });
        for unit in [1].into_iter().chain(TIME_UNITS.into_iter().filter(|_| calls.is_some())) {
            let first = min - min.rem_euclid(unit);
            let count = (max.abs_diff(first) / unit as u64).saturating_add(1);
            if !self.is_worth_evaluating(count) {
                continue;
            }
            let values = steps_from(first, unit, count as usize, &data_type)?;
            if let Some(calls) = calls.as_ref().filter(|_| unit > 1) {
                // Such a call is the same throughout a unit if it is the same at both its ends.
                let (formulas, ends) = (
                    Formulas::new(calls, &self.environment).ok()?,
                    steps_from(first + unit - 1, unit, count as usize, &data_type)?,
                );
                if formulas.evaluate(vec![Arc::clone(&values)], values.len()).ok()?
                    != formulas.evaluate(vec![ends], values.len()).ok()?
                {
                    continue;
                }
            }
            let coder = Coder::Offset { value: Number::Column(own), min: first, unit, last: count as u32 };
            return known(self, unit)
                .or_else(|| Some(self.add_domain(coder, column, values, unit, self.has_nulls(own))));
        }
        None
    }

    fn joined_domain(&self, column: &Column) -> Option<usize> {
        self.domains
            .iter()
            .position(|domain| domain.unit.is_none() && domain.columns.iter().any(|(known, _)| known == column))
    }

    /// The coder of a joined table's column, and the column's value for each code.
    pub fn joined_column(&mut self, column: &Column) -> Option<(usize, ArrayRef)> {
        let domain = &self.domains[self.joined_domain(column)?];
        self.is_kept[domain.coder] = true;
        Some((domain.coder, Arc::clone(&domain.columns.iter().find(|(known, _)| known == column)?.1)))
    }

    /// What `exprs` depend on, if that is one joined table, or one column of this table.
    pub fn sole_source<'e>(&self, exprs: &'e [Expr]) -> Option<Result<usize, &'e Column>> {
        let sources: BTreeSet<_> =
            exprs.iter().flat_map(Expr::column_refs).map(|column| self.joined_domain(column).ok_or(column)).collect();
        sources.first().copied().filter(|_| sources.len() == 1)
    }

    pub fn is_joined(&self, expr: &Expr) -> bool {
        matches!(self.sole_source(std::slice::from_ref(expr)), Some(Ok(_)))
    }

    /// Whether `exprs` are sure to differ for any two codes of `coder`, since they hold a table's key.
    pub fn tell_codes_apart(&self, coder: usize, exprs: &[Expr]) -> bool {
        let tree = self.domains.iter().find(|domain| domain.coder == coder).and_then(|domain| domain.rows_of);
        tree.is_some_and(|tree| tree.has_key_among(exprs))
    }

    pub fn lacks_zero(&self, coder: usize) -> bool {
        self.domains.iter().any(|domain| domain.coder == coder && domain.lacks_zero)
    }

    /// A coder, and the expressions' values for each of its codes. `None` also if one of them fails, since it may
    /// do so on a value that no row has.
    pub fn on_domain(&mut self, exprs: &[Expr]) -> Option<(usize, Vec<ArrayRef>)> {
        let at = self.sole_source(exprs)?.map_or_else(|column| self.own_domain(column, exprs), Some)?;
        let (domain, formulas) = (&self.domains[at], Formulas::new(exprs, &self.environment).ok()?);
        let arrays = formulas.columns.iter().map(|column| {
            domain.columns.iter().find(|(known, _)| known == column).map(|(_, values)| Arc::clone(values))
        });
        let values = formulas.evaluate(arrays.collect::<Option<_>>()?, domain.len).ok()?;
        self.is_kept[domain.coder] |= domain.unit.is_none();
        self.decodes |= domain.decodes;
        Some((domain.coder, values))
    }
}
