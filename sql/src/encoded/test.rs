//! Conditions on a block's rows. A row passes only where the condition is true, not where it is NULL.

use datafusion::arrow::array::{Array, AsArray};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use tidemill_storage::encoding::Chunk;
use tidemill_storage::values::{is_exact, to_ints};

use super::compile::Compiler;
use super::cursor::{Cursor, Mask};
use super::gather::Projection;
use super::kernels;
use super::number::Number;
use super::program::{Coder, Table};
use super::tree::underlying;

/// A longer list is looked up, not compared value by value.
const COMPARED_VALUES_MAX: usize = 6;
/// A value that is rarer than this is missing from most blocks.
const LOOKUP_SHARE_MAX: f64 = 1e-4;
const GUESSED_SHARE: f64 = 0.5;

pub(super) enum Test {
    Constant(bool),
    /// Both bounds included.
    Range {
        column: usize,
        min: i64,
        max: i64,
        /// Whether it seeks one of many values, which most blocks lack.
        is_lookup: bool,
    },
    /// Whether the coder's code lies within these, both included.
    CodeRange {
        coder: usize,
        first: u32,
        last: u32,
    },
    /// Whether the coder's code is other than 0 is as `wanted`.
    Coded {
        coder: usize,
        wanted: bool,
    },
    Compare(Box<Number>, Operator, Box<Number>),
    IsNull {
        value: Box<Number>,
        wanted: bool,
    },
    And(Vec<Test>),
    Or(Vec<Test>),
    /// Left to DataFusion, on decoded rows.
    Decoded(Projection),
}

pub(super) enum Truth {
    All,
    None,
    Some(Mask),
}

impl Truth {
    fn of(holds: bool) -> Self {
        if holds { Self::All } else { Self::None }
    }
}

/// `mask`, less the rows that are not `valid`.
fn only_valid(mut mask: Mask, valid: impl IntoIterator<Item = Mask>, cursor: &mut Cursor<'_>) -> Truth {
    for valid in valid {
        kernels::and(&mut mask[..cursor.len], &valid[..]);
        cursor.recycle_mask(valid);
    }
    Truth::Some(mask)
}

impl Test {
    /// The answer for the whole block, if its headers give one.
    pub fn by_bounds(&self, cursor: &Cursor<'_>) -> Result<Option<bool>> {
        Ok(match self {
            Self::Constant(holds) => Some(*holds),
            Self::Range { column, min, max, is_lookup } => {
                let (chunk, ints) = cursor.chunk(*column)?;
                let (least, greatest) = ints.bounds(cursor.block);
                let is_inside = *min <= least && greatest <= *max && chunk.nulls.is_none();
                let is_absent =
                    || *is_lookup && chunk.block_filter().is_some_and(|filter| !filter.may_hold(cursor.block, *min));
                (greatest < *min || *max < least || is_inside || is_absent()).then_some(is_inside)
            }
            Self::CodeRange { coder, first, last } => cursor.code_bounds(*coder)?.and_then(|(least, greatest)| {
                let is_inside = *first <= least && greatest <= *last;
                (greatest < *first || *last < least || is_inside).then_some(is_inside)
            }),
            Self::Coded { coder, wanted } => cursor
                .code_bounds(*coder)?
                .filter(|(first, last)| *first > 0 || *last == 0)
                .map(|(first, _)| (first > 0) == *wanted),
            _ => None,
        })
    }

    pub fn evaluate(&self, cursor: &mut Cursor<'_>) -> Result<Truth> {
        if let Some(holds) = self.by_bounds(cursor)? {
            return Ok(Truth::of(holds));
        }
        let len = cursor.len;
        Ok(match self {
            Self::Constant(holds) => Truth::of(*holds),
            Self::Range { column, min, max, .. } => {
                let ((chunk, ints), mut mask) = (cursor.chunk(*column)?, cursor.new_mask());
                let block = ints.block(cursor.block);
                if block.is_narrow() {
                    let ((min, max), (rows, [offsets, _])) =
                        ((block.min.max(*min), block.max.min(*max)), cursor.rows_and_scratch());
                    block.offsets(rows, block.min.wrapping_sub(min) as u32, offsets);
                    kernels::between(&offsets[..len], 0, (max - min) as u32, &mut mask[..]);
                } else {
                    let mut values = cursor.new_values();
                    let (rows, scratch) = cursor.rows_and_scratch();
                    block.values(rows, scratch, &mut values[..len]);
                    kernels::within(&values[..len], *min, *max, &mut mask[..]);
                    cursor.recycle_values(values);
                }
                only_valid(mask, cursor.validity(chunk), cursor)
            }
            Self::Coded { coder, wanted } => match cursor.code(*coder)? {
                Some(code) => Truth::of((code != 0) == *wanted),
                None => {
                    let mut mask = cursor.new_mask();
                    kernels::non_zero(cursor.codes(*coder), *wanted, &mut mask[..]);
                    Truth::Some(mask)
                }
            },
            Self::CodeRange { coder, first, last } => match cursor.code(*coder)? {
                Some(code) => Truth::of((*first..=*last).contains(&code)),
                None => {
                    let mut mask = cursor.new_mask();
                    kernels::between(cursor.codes(*coder), *first, *last, &mut mask[..]);
                    Truth::Some(mask)
                }
            },
            Self::Compare(left, operator, right) => {
                let (left, right, mut mask) = (left.evaluate(cursor)?, right.evaluate(cursor)?, cursor.new_mask());
                kernels::compare(&left.values[..len], *operator, &right.values[..], &mut mask[..]);
                cursor.recycle_values(left.values);
                cursor.recycle_values(right.values);
                only_valid(mask, left.valid.into_iter().chain(right.valid), cursor)
            }
            Self::IsNull { value, wanted } => {
                let vector = value.evaluate(cursor)?;
                cursor.recycle_values(vector.values);
                vector.valid.map_or(Truth::of(!wanted), |mut valid| {
                    valid.iter_mut().for_each(|is_valid| *is_valid ^= u8::from(*wanted));
                    Truth::Some(valid)
                })
            }
            Self::And(parts) | Self::Or(parts) => Self::combine(parts, matches!(self, Self::And(_)), cursor)?,
            Self::Decoded(condition) => {
                let (arrays, mut mask) = (condition.evaluate(cursor)?, cursor.new_mask());
                mask.iter_mut()
                    .zip(arrays[0].as_boolean())
                    .for_each(|(passes, holds)| *passes = u8::from(holds == Some(true)));
                Truth::Some(mask)
            }
        })
    }

    fn combine(parts: &[Self], is_and: bool, cursor: &mut Cursor<'_>) -> Result<Truth> {
        let mut so_far: Option<Mask> = None;
        for part in parts {
            match (part.evaluate(cursor)?, &mut so_far) {
                (Truth::Some(mask), None) => so_far = Some(mask),
                (Truth::Some(mask), Some(so_far)) => {
                    (if is_and { kernels::and } else { kernels::or })(&mut so_far[..cursor.len], &mask[..]);
                    cursor.recycle_mask(mask);
                }
                (decided, _) if matches!(decided, Truth::None) == is_and => {
                    cursor.recycle_mask(so_far);
                    return Ok(decided);
                }
                _ => {}
            }
        }
        Ok(so_far.map_or(Truth::of(is_and), Truth::Some))
    }
}

/// The values, as integers, that pass `value operator limit`.
pub(super) fn range_of(operator: Operator, limit: &ScalarValue) -> Option<(i64, i64)> {
    // Zero has two sets of bits, and NaN many.
    let is_plain =
        is_exact(&limit.data_type()) || matches!(limit, ScalarValue::Float64(Some(limit)) if limit.is_normal());
    let limit = to_ints(&limit.to_array().ok()?).filter(|_| is_plain && !limit.is_null())?[0];
    Some(match operator {
        Operator::Eq => (limit, limit),
        Operator::Lt => (i64::MIN, limit.checked_sub(1)?),
        Operator::LtEq => (i64::MIN, limit),
        Operator::Gt => (limit.checked_add(1)?, i64::MAX),
        Operator::GtEq => (limit, i64::MAX),
        _ => return None,
    })
}

impl Compiler<'_> {
    /// The bounds that `condition` puts on one of the table's own columns, if that is all it does.
    pub fn range(&self, condition: &Expr) -> Option<(usize, i64, i64)> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let (value, operator, limit) = match (left.as_ref(), right.as_ref()) {
            (value, Expr::Literal(limit, _)) => (value, *op, limit),
            (Expr::Literal(limit, _), value) => (value, op.swap()?, limit),
            _ => return None,
        };
        let column =
            self.own_column(underlying(value, self.schema())?).filter(|column| self.bounds(*column).is_some())?;
        range_of(operator, limit).map(|(min, max)| (column, min, max))
    }

    /// A test of `min..=max`, and the share of the column's range that it lets through.
    pub fn range_test(&self, column: usize, min: i64, max: i64) -> (Test, f64) {
        let (least, greatest) = self.bounds(column).unwrap_or((i64::MIN, i64::MAX));
        let shared = (greatest.min(max) as f64 - least.max(min) as f64 + 1.0) / (greatest as f64 - least as f64 + 1.0);
        match () {
            () if greatest.min(max) < least.max(min) => (Test::Constant(false), 0.0),
            () if min <= least && greatest <= max && !self.has_nulls(column) => (Test::Constant(true), 1.0),
            () => {
                let is_lookup = min == max && shared < LOOKUP_SHARE_MAX;
                // A block filter is of use only where the blocks' bounds leave the value possible.
                let spread = self
                    .segments
                    .iter()
                    .filter(|_| is_lookup)
                    .filter_map(|reader| reader.chunk(column).ok().zip(Some(reader.blocks())));
                let is_spread = |(chunk, blocks): &(&Chunk, usize)| {
                    chunk.ints().is_some_and(|ints| {
                        [0, blocks / 2, blocks - 1]
                            .iter()
                            .filter(|block| (ints.bounds(**block).0..=ints.bounds(**block).1).contains(&min))
                            .count()
                            > 1
                    })
                };
                spread.filter(is_spread).for_each(|(chunk, _)| chunk.note_lookup());
                (Test::Range { column, min, max, is_lookup }, shared.clamp(0.0, 1.0))
            }
        }
    }

    fn looked_up(&mut self, condition: &Expr) -> Option<(Test, f64)> {
        let (from, answers) = self.on_domain(std::slice::from_ref(condition))?;
        let answers = answers[0].as_boolean_opt()?;
        let passing =
            answers.nulls().map_or_else(|| answers.values().clone(), |nulls| nulls.inner() & answers.values());
        // Dictionaries are sorted, so the codes that pass are often one run, which needs no lookup.
        let test = match passing.set_slices().take(2).collect::<Vec<_>>()[..] {
            [] => Test::Constant(false),
            [(start, end)] => Test::CodeRange { coder: from, first: start as u32, last: end as u32 - 1 },
            _ => Test::Coded {
                coder: self.add_coder(Coder::Map { from, table: Table::new(passing.iter().map(u32::from), 2) }),
                wanted: true,
            },
        };
        Some((test, passing.count_set_bits() as f64 / passing.len() as f64))
    }

    /// A test that decodes nothing, and the share of rows that it is expected to let through.
    pub fn encoded_test(&mut self, condition: &Expr) -> Option<(Test, f64)> {
        if let Some((column, min, max)) = self.range(condition) {
            return Some(self.range_test(column, min, max));
        }
        if let Expr::Literal(value, _) = condition {
            let holds = *value == ScalarValue::Boolean(Some(true));
            return Some((Test::Constant(holds), f64::from(holds)));
        }
        let is_junction = |operator: &Operator| matches!(operator, Operator::And | Operator::Or);
        self.looked_up(condition).or_else(|| match condition {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_junction(op) => {
                let ((left, a), (right, b)) = (self.encoded_test(left)?, self.encoded_test(right)?);
                Some(if *op == Operator::And { (Test::And(vec![left, right]), a * b) } else { (Test::Or(vec![left, right]), a + b - a * b) })
            }
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Eq | Operator::NotEq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq), right }) => {
                let data_type = left.get_type(self.schema()).ok().filter(is_exact)?;
                right.get_type(self.schema()).ok().filter(|other| *other == data_type)?;
                Some((Test::Compare(self.encoded_number(left)?.number.into(), *op, self.encoded_number(right)?.number.into()), GUESSED_SHARE))
            }
            Expr::IsNull(value) | Expr::IsNotNull(value) => {
                Some((Test::IsNull { value: self.encoded_number(value)?.number.into(), wanted: matches!(condition, Expr::IsNull(_)) }, GUESSED_SHARE))
            }
            Expr::InList(list) if !list.negated && list.list.len() <= COMPARED_VALUES_MAX => {
                let parts = list.list.iter().map(|value| self.encoded_test(&list.expr.as_ref().clone().eq(value.clone())));
                let (parts, shares): (Vec<Test>, Vec<f64>) = parts.collect::<Option<_>>()?;
                Some((Test::Or(parts), shares.iter().sum::<f64>().min(1.0)))
            }
            _ => None,
        })
    }

    pub fn test(&mut self, condition: &Expr) -> Result<(Test, f64)> {
        match self.encoded_test(condition) {
            Some(found) => Ok(found),
            None => Ok((Test::Decoded(self.projection(std::slice::from_ref(condition))?), GUESSED_SHARE)),
        }
    }
}
