//! Measures as 64-bit cells, side by side for each group. All start as zero.
//!
//! A group's cells are its row count, then its integer sums, its float sums, and its extremes. A sum that might
//! overflow takes two cells, for the high and low halves of its values. An extreme is always the greatest
//! unsigned value, after its bits are flipped to make it so.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Decimal128Array, Float64Array, Int64Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, lit, when};
use tidemill_sources::Function;
use tidemill_storage::values::{from_ints, is_number};

use super::compile::Compiler;
use super::cursor::{Cursor, Values};
use super::kernels;
use super::number::{Bounded, Number};
use crate::error::external;
use crate::measures::Measure;
use crate::semantics::sum_out_of_range;
use crate::table::row_count;

/// The halves of this many values cannot overflow their cells.
const ROWS_MAX: usize = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    /// How many values are not NULL.
    Count,
    Sum,
    LowHalves,
    HighHalves,
    FloatSum,
    /// With the bits to flip.
    Extreme(i64),
}

const GREATEST: Use = Use::Extreme(i64::MIN);
const LEAST: Use = Use::Extreme(i64::MAX);

/// The cells after the row count: each an argument and what is done with it.
#[derive(Default)]
pub(super) struct Cells {
    arguments: Vec<(Expr, Bounded)>,
    cells: Vec<(Use, usize)>,
}

/// Where a measure's result lies.
pub(super) struct Outcome {
    /// Unless the argument is never NULL.
    count: Option<(Use, usize)>,
    value: Option<(Use, usize)>,
}

impl Cells {
    fn add_cell(&mut self, how: Use, argument: usize) -> (Use, usize) {
        if let Err(at) = self.cells.binary_search(&(how, argument)) {
            self.cells.insert(at, (how, argument));
        }
        (how, argument)
    }

    fn add_argument(&mut self, expr: &Expr, compiler: &mut Compiler<'_>) -> Result<usize> {
        // A cast of an integer to a wider type changes no bits.
        let expr = match expr {
            Expr::Cast(cast)
                if matches!(cast.field.data_type(), DataType::Decimal128(20.., 0) | DataType::Int64)
                    && cast.expr.get_type(compiler.schema())?.is_signed_integer() =>
            {
                return self.add_argument(&cast.expr, compiler);
            }
            other => other,
        };
        if !self.arguments.iter().any(|(known, _)| known == expr) {
            self.arguments.push((expr.clone(), compiler.number(expr)?));
        }
        Ok(self.arguments.iter().position(|(known, _)| known == expr).unwrap_or(0))
    }

    pub fn add(&mut self, measure: &Measure, compiler: &mut Compiler<'_>) -> Result<Outcome> {
        let (data_type, rows) = (measure.argument.get_type(compiler.schema())?, row_count(&compiler.segments));
        let is_small = is_number(&data_type);
        let counted = || when(measure.argument.clone().is_not_null(), lit(1_i64)).end();
        let argument = self.add_argument(&if is_small { measure.argument.clone() } else { counted()? }, compiler)?;
        let Bounded { min, max, is_nullable, .. } = self.arguments[argument].1;
        let value = match measure.function {
            Function::Count => None,
            Function::Min => Some(LEAST),
            Function::Max => Some(GREATEST),
            Function::Sum if data_type.is_floating() => Some(Use::FloatSum),
            Function::Sum
                if min
                    .unsigned_abs()
                    .max(max.unsigned_abs())
                    .checked_mul(rows as u64)
                    .is_some_and(|most| most <= i64::MAX as u64) =>
            {
                Some(Use::Sum)
            }
            Function::Sum if rows > ROWS_MAX => return exec_err!("too many rows for a sum of halves"),
            Function::Sum => {
                self.add_cell(Use::HighHalves, argument);
                Some(Use::LowHalves)
            }
        };
        Ok(Outcome {
            count: is_nullable.then(|| self.add_cell(Use::Count, argument)),
            value: value.map(|how| self.add_cell(how, argument)),
        })
    }

    /// The cells of one group.
    pub fn stride(&self) -> usize {
        self.cells.len() + 1
    }

    fn integer_cells(&self) -> usize {
        self.cells.partition_point(|(how, _)| *how < Use::FloatSum)
    }

    /// Fills `vectors` with what each chosen row adds to each cell. NULL adds zero, as do the rows that fail `mask`.
    fn evaluate(&self, cursor: &mut Cursor<'_>, is_masked: bool, vectors: &mut Vec<Values>) -> Result<()> {
        let len = cursor.len;
        vectors.resize_with(self.cells.len(), kernels::Lanes::new);
        for (argument, (_, Bounded { number, .. })) in self.arguments.iter().enumerate() {
            let mut uses = self.cells.iter().enumerate().filter(|(_, (_, own))| *own == argument).peekable();
            if uses.peek().is_none() && !matches!(number, Number::Decoded(_)) {
                continue;
            }
            let mut vector = number.evaluate(cursor)?;
            while let Some((cell, (how, _))) = uses.next() {
                let out = &mut vectors[cell];
                match (how, &vector.valid) {
                    (Use::Count, _) => out[..len].fill(1),
                    _ if uses.peek().is_none() => std::mem::swap(out, &mut vector.values),
                    _ => out[..len].copy_from_slice(&vector.values[..len]),
                }
                match how {
                    Use::Count | Use::Sum => {}
                    Use::LowHalves | Use::HighHalves => kernels::half(&mut out[..len], *how == Use::HighHalves),
                    Use::FloatSum => kernels::float_bits(&mut out[..len]),
                    Use::Extreme(flipped) => kernels::xor(&mut out[..len], *flipped),
                }
                for mask in vector.valid.iter().chain(cursor.mask.iter().filter(|_| is_masked)) {
                    kernels::replace_failing(&mut out[..len], &mask[..], 0);
                }
            }
            cursor.recycle_values(vector.values);
            cursor.recycle_mask(vector.valid);
        }
        Ok(())
    }

    /// Adds all passing rows to one group's cells.
    pub fn add_to_one(&self, cursor: &mut Cursor<'_>, vectors: &mut Vec<Values>, group: &mut [i64]) -> Result<()> {
        self.evaluate(cursor, true, vectors)?;
        group[0] += cursor.passing as i64;
        for ((cell, (how, _)), vector) in group[1..].iter_mut().zip(&self.cells).zip(vectors) {
            let values = &vector[..cursor.len];
            *cell = how.merge(
                *cell,
                match how {
                    Use::FloatSum => kernels::sum_floats(values).to_bits() as i64,
                    Use::Extreme(_) => kernels::greatest(values) as i64,
                    _ => kernels::sum(values),
                },
            );
        }
        Ok(())
    }

    /// Adds each chosen row to the cells that start at its place.
    pub fn add_to_each(
        &self,
        cursor: &mut Cursor<'_>,
        vectors: &mut Vec<Values>,
        places: &[u32],
        cells: &mut [i64],
    ) -> Result<()> {
        self.evaluate(cursor, false, vectors)?;
        let (integers, others) = vectors.split_at(self.integer_cells());
        let (counted, rest) = integers.split_at(integers.len().min(4));
        match counted {
            [] => add_rows::<0, 1>(cells, places, counted),
            [_] => add_rows::<1, 1>(cells, places, counted),
            [_, _] => add_rows::<2, 1>(cells, places, counted),
            [_, _, _] => add_rows::<3, 1>(cells, places, counted),
            _ => add_rows::<4, 1>(cells, places, counted),
        }
        let mut first = 1 + counted.len();
        for some in rest.chunks(2) {
            (if some.len() == 2 { add_rows::<2, 0> } else { add_rows::<1, 0> })(&mut cells[first..], places, some);
            first += some.len();
        }
        for (cell, vector) in (first..).zip(others) {
            let (rows, cells) = (places.iter().map(|place| *place as usize).zip(vector.iter()), &mut cells[cell..]);
            match self.cells[cell - 1].0 {
                Use::FloatSum => {
                    rows.for_each(|(place, value)| cells[place] = Use::FloatSum.merge(cells[place], *value))
                }
                // A new extreme is rare, so this branch is well predicted and seldom stores.
                _ => rows.for_each(|(place, value)| {
                    if *value as u64 > cells[place] as u64 {
                        cells[place] = *value;
                    }
                }),
            }
        }
        Ok(())
    }

    /// Adds the cells of some groups to those of as many.
    pub fn merge(&self, into: &mut [i64], from: &[i64]) {
        if self.integer_cells() == self.cells.len() {
            return kernels::arithmetic(into, Operator::Plus, from);
        }
        let uses = [Use::Count].into_iter().chain(self.cells.iter().map(|(how, _)| *how)).cycle();
        into.iter_mut().zip(from).zip(uses).for_each(|((into, from), how)| *into = how.merge(*into, *from));
    }

    /// A measure's result for the given groups.
    pub fn result(&self, outcome: &Outcome, cells: &[i64], groups: &[u32], data_type: &DataType) -> Result<ArrayRef> {
        let column = |cell: Option<(Use, usize)>| {
            let at = cell.and_then(|cell| self.cells.binary_search(&cell).ok()).map_or(0, |at| at + 1);
            groups.iter().map(move |group| cells[*group as usize * self.stride() + at])
        };
        let Some((how, argument)) = outcome.value else {
            return Ok(Arc::new(Int64Array::from_iter_values(column(outcome.count))));
        };
        let nulls = column(outcome.count)
            .any(|count| count == 0)
            .then(|| NullBuffer::from_iter(column(outcome.count).map(|count| count > 0)));
        let values = column(outcome.value);
        let ints = match how {
            Use::FloatSum => {
                return Ok(Arc::new(Float64Array::new(
                    values.map(|bits| f64::from_bits(bits as u64)).collect(),
                    nulls,
                )));
            }
            Use::LowHalves => {
                let sums = values
                    .zip(column(Some((Use::HighHalves, argument))))
                    .map(|(low, high)| (i128::from(high) << 32) + i128::from(low));
                if data_type.is_decimal() {
                    return Ok(Arc::new(Decimal128Array::new(sums.collect(), nulls).with_data_type(data_type.clone())));
                }
                sums.map(i64::try_from).collect::<Result<_, _>>().map_err(|_| sum_out_of_range(data_type))?
            }
            Use::Extreme(flipped) => values.map(|value| value ^ flipped).collect(),
            _ => values.collect(),
        };
        from_ints(ints, nulls, data_type).map_err(external)
    }
}

impl Use {
    #[inline]
    fn merge(self, a: i64, b: i64) -> i64 {
        match self {
            Self::FloatSum => (f64::from_bits(a as u64) + f64::from_bits(b as u64)).to_bits() as i64,
            Self::Extreme(_) => (a as u64).max(b as u64) as i64,
            _ => a.wrapping_add(b),
        }
    }
}

/// Adds one to the cell at each place if `COUNTS` is 1, and each vector's value to the cells that follow.
#[inline(never)]
fn add_rows<const N: usize, const COUNTS: usize>(cells: &mut [i64], places: &[u32], vectors: &[Values]) {
    let vectors: [&[i64]; N] = std::array::from_fn(|at| &vectors[at][..places.len()]);
    for (row, place) in places.iter().enumerate() {
        let group = &mut cells[*place as usize..*place as usize + N + COUNTS];
        if COUNTS == 1 {
            group[0] = group[0].wrapping_add(1);
        }
        for at in 0..N {
            group[COUNTS + at] = group[COUNTS + at].wrapping_add(vectors[at][row]);
        }
    }
}
