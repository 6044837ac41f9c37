//! Group keys as codes that combine into one number, and the way back from that number to values.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, Expr, ExprSchemable};
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use tidemill_storage::values::{from_ints, is_exact};

use super::compile::Compiler;
use super::cursor::Cursor;
use super::kernels;
use super::program::{Coder, Table};
use crate::error::external;

/// Integers of a wider range have no code.
const OFFSETS_MAX: u64 = 1 << 30;

enum KeyValues {
    /// Code 1 is `min`.
    Offsets {
        min: i64,
        data_type: DataType,
    },
    ByCode(ArrayRef),
}

/// One or more group expressions. Rows that pass have the same code just if they agree in all of them.
pub(super) struct Key {
    pub coder: usize,
    pub codes: u64,
    /// Each expression's position among the groups, and its values.
    outputs: Vec<(usize, KeyValues)>,
}

impl Key {
    /// For a key of one expression, the codes that stand for NULL.
    pub fn null_codes(&self) -> Vec<u32> {
        match self.outputs.first() {
            Some((_, KeyValues::ByCode(values))) => {
                values.logical_nulls().map_or(Vec::new(), |nulls| (!nulls.inner()).set_indices_u32().collect())
            }
            _ => vec![0],
        }
    }
}

/// Numbers distinct rows as DataFusion's own aggregate does.
pub(super) fn interner(types: impl IntoIterator<Item = DataType>) -> Result<Box<dyn GroupValues>> {
    let fields: Vec<Field> =
        types.into_iter().enumerate().map(|(at, data_type)| Field::new(at.to_string(), data_type, true)).collect();
    new_group_values(Arc::new(Schema::new(fields)), &GroupOrdering::None)
}

#[derive(Default)]
pub(super) struct Keys {
    keys: Vec<Key>,
    /// The number of combined codes.
    pub combinations: u64,
    /// The positions of the expressions that have no code.
    pub uncoded: Vec<usize>,
}

impl Compiler<'_> {
    fn offset_key(&mut self, position: usize, expr: &Expr) -> Option<Key> {
        let data_type = expr.get_type(self.schema()).ok().filter(is_exact)?;
        let number = self.encoded_number(expr).filter(|number| number.max.abs_diff(number.min) < OFFSETS_MAX)?;
        let (min, last) = (number.min, number.max.abs_diff(number.min) as u32 + 1);
        let coder = self.add_coder(Coder::Offset { value: number.number, min, unit: 1, last });
        Some(Key {
            coder,
            codes: u64::from(last) + 1,
            outputs: vec![(position, KeyValues::Offsets { min, data_type })],
        })
    }

    fn domain_key(&mut self, positions: &[usize], exprs: &[Expr]) -> Option<Key> {
        let (mut coder, mut values) = self.on_domain(exprs)?;
        let (skipped, len) = (usize::from(self.lacks_zero(coder)), values[0].len());
        if !self.tell_codes_apart(coder, exprs) {
            let (mut distinct, mut codes) =
                (interner(values.iter().map(|array| array.data_type().clone())).ok()?, Vec::new());
            distinct
                .intern(&values.iter().map(|array| array.slice(skipped, len - skipped)).collect::<Vec<_>>(), &mut codes)
                .ok()?;
            if distinct.len() < len - skipped {
                let table = Table::new(
                    std::iter::repeat_n(0, skipped).chain(codes.into_iter().map(|code| code as u32)),
                    distinct.len(),
                );
                coder = self.add_coder(Coder::Map { from: coder, table });
                values = distinct.emit(EmitTo::All).ok()?;
            }
        }
        Some(Key {
            coder,
            codes: values[0].len() as u64,
            outputs: positions.iter().copied().zip(values.into_iter().map(KeyValues::ByCode)).collect(),
        })
    }

    /// The key for `exprs`, which have one source, or are one expression.
    pub fn key(&mut self, positions: &[usize], exprs: &[Expr]) -> Option<Key> {
        match exprs {
            [only @ Expr::Column(_)] if !self.is_joined(only) => {
                self.offset_key(positions[0], only).or_else(|| self.domain_key(positions, exprs))
            }
            [only] => self.domain_key(positions, exprs).or_else(|| self.offset_key(positions[0], only)),
            _ => self.domain_key(positions, exprs),
        }
    }

    /// Codes as many of `exprs` as leave at most `combinations_max` combinations.
    pub fn keys(&mut self, exprs: &[Expr], combinations_max: u64) -> Keys {
        let mut bundles: Vec<(_, Vec<usize>)> = Vec::new();
        for (at, expr) in exprs.iter().enumerate() {
            let source = self.sole_source(std::slice::from_ref(expr));
            match bundles.iter_mut().find(|(other, _)| source.is_some() && *other == source) {
                Some((_, positions)) => positions.push(at),
                None => bundles.push((source, vec![at])),
            }
        }
        let mut keys = Keys { combinations: 1, ..Keys::default() };
        let mut waiting: Vec<Vec<usize>> = bundles.into_iter().map(|(_, positions)| positions).collect();
        while let Some(positions) = waiting.pop() {
            let key = self.key(&positions, &positions.iter().map(|at| exprs[*at].clone()).collect::<Vec<_>>());
            match key.filter(|key| keys.combinations.saturating_mul(key.codes) <= combinations_max) {
                Some(key) => {
                    keys.combinations *= key.codes;
                    keys.keys.push(key);
                }
                None if positions.len() > 1 => waiting.extend(positions.into_iter().map(|at| vec![at])),
                None => keys.uncoded.extend(positions),
            }
        }
        keys
    }
}

impl Keys {
    fn weighted(&self) -> impl Iterator<Item = (&Key, u64)> {
        self.keys
            .iter()
            .scan(1_u64, |weight, key| Some((key, std::mem::replace(weight, weight.wrapping_mul(key.codes)))))
    }

    /// The part of the combined code that all chosen rows share, and whether that is all of it.
    pub fn shared_code(&self, cursor: &mut Cursor<'_>) -> Result<(u64, bool)> {
        self.weighted().try_fold((0, true), |(shared, is_all), (key, weight)| {
            Ok(cursor.code(key.coder)?.map_or((shared, false), |code| (shared + u64::from(code) * weight, is_all)))
        })
    }

    /// Whether the block's headers show that all its rows have one combined code.
    pub fn are_same_by_bounds(&self, cursor: &Cursor<'_>) -> Result<bool> {
        self.keys.iter().try_fold(true, |so_far, key| {
            Ok(so_far && cursor.code_bounds(key.coder)?.is_some_and(|(first, last)| first == last))
        })
    }

    /// Adds `factor` times the part that [`Self::shared_code`] leaves out.
    pub fn add_varied(&self, cursor: &mut Cursor<'_>, factor: u32, out: &mut [u32]) -> Result<()> {
        for (key, weight) in self.weighted() {
            if cursor.code(key.coder)?.is_none() {
                kernels::add_codes(out, cursor.codes(key.coder), weight as u32 * factor);
            }
        }
        Ok(())
    }

    /// Writes the chosen rows' combined codes.
    pub fn combine_wide(&self, cursor: &mut Cursor<'_>, out: &mut [i64]) -> Result<()> {
        out.fill(self.shared_code(cursor)?.0 as i64);
        for (key, weight) in self.weighted() {
            if cursor.code(key.coder)?.is_none() {
                kernels::add_wide_codes(out, cursor.codes(key.coder), weight as i64);
            }
        }
        Ok(())
    }

    /// The coded expressions' values for combined codes, each with its position.
    pub fn decode(&self, combined: &[u64]) -> Result<Vec<(usize, ArrayRef)>> {
        let mut arrays = Vec::new();
        for (key, weight) in self.weighted() {
            let own = |code: &u64| if *code < key.codes && weight == 1 { *code } else { code / weight % key.codes };
            let codes = UInt32Array::from_iter_values(combined.iter().map(|code| own(code) as u32));
            for (position, values) in &key.outputs {
                arrays.push((
                    *position,
                    match values {
                        KeyValues::ByCode(values) => take(values, &codes, None)?,
                        KeyValues::Offsets { min, data_type } => {
                            let nulls = codes
                                .values()
                                .contains(&0)
                                .then(|| NullBuffer::from_iter(codes.values().iter().map(|code| *code > 0)));
                            let ints =
                                codes.values().iter().map(|code| min + i64::from(code.saturating_sub(1))).collect();
                            from_ints(ints, nulls, data_type).map_err(external)?
                        }
                    },
                ));
            }
        }
        Ok(arrays)
    }
}
