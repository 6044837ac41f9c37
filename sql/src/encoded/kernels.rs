//! The inner loops. Each works on at most one block, and is compiled for several instruction sets.
//! A mask has one byte for each row, which is 1 or 0.

use std::ops::{BitAnd, BitXor, Deref, DerefMut};

use datafusion::logical_expr::Operator;
use tidemill_storage::encoding::BLOCK_ROWS;
use tidemill_storage::vectorized;

/// A value for each row of a block, on cache lines of their own.
#[repr(align(64))]
pub(super) struct Lanes<T>([T; BLOCK_ROWS]);

impl<T: Copy + Default> Lanes<T> {
    pub fn new() -> Box<Self> {
        Box::new(Self([T::default(); BLOCK_ROWS]))
    }
}

impl<T> Deref for Lanes<T> {
    type Target = [T; BLOCK_ROWS];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Lanes<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Choosing by bits, since a branch would become a masked store, which is slow on some processors.
pub(super) trait Bits: Copy + BitAnd<Output = Self> + BitXor<Output = Self> {
    fn all_if(passes: u8) -> Self;
}

macro_rules! bits {
    ($($integer:ty),*) => {$(
        impl Bits for $integer {
            #[inline(always)]
            fn all_if(passes: u8) -> Self {
                Self::from(passes).wrapping_neg()
            }
        }
    )*};
}
bits!(u8, u32, i64);

/// For each byte, the positions of its set bits.
static SET_BITS: [[u16; 8]; 256] = {
    let (mut table, mut byte) = ([[0; 8]; 256], 0);
    while byte < 256 {
        let (mut bit, mut found) = (0, 0);
        while bit < 8 {
            table[byte][found % 8] = if byte >> bit & 1 == 1 { bit } else { table[byte][found % 8] };
            found += byte >> bit & 1;
            bit += 1;
        }
        byte += 1;
    }
    table
};

/// `out[i] = table[indexes[i]]`, where an index past the end reads the last entry.
#[inline]
pub(super) fn look_up<T: Copy, U>(table: &[T], indexes: &[u32], out: &mut [U], convert: impl Fn(T) -> U) {
    let Some(last) = table.len().checked_sub(1) else { return };
    out.iter_mut().zip(indexes).for_each(|(out, index)| *out = convert(table[last.min(*index as usize)]));
}

/// Moves the values at `positions`, which ascend, to the front.
#[inline]
pub(super) fn keep<T: Copy>(values: &mut [T; BLOCK_ROWS], positions: &[u16]) {
    for (at, position) in positions.iter().enumerate() {
        values[at % BLOCK_ROWS] = values[usize::from(*position) % BLOCK_ROWS];
    }
}

vectorized! {
    /// Writes the positions of the rows that pass, and returns how many they are. Bytes past `len` are cleared.
    pub(super) fn positions(mask: &mut [u8; BLOCK_ROWS], len: usize, out: &mut [u16; BLOCK_ROWS + 8]) -> usize {
        mask[len..len.next_multiple_of(8)].fill(0);
        let mut count = 0;
        for (index, eight) in mask.as_chunks::<8>().0.iter().take(len.div_ceil(8)).enumerate() {
            let byte = (u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as usize;
            out[count % BLOCK_ROWS..][..8].copy_from_slice(&SET_BITS[byte].map(|bit| bit + index as u16 * 8));
            count += byte.count_ones() as usize;
        }
        count
    }

    pub(super) fn count(mask: &[u8]) -> usize {
        mask.iter().map(|passes| u16::from(*passes)).fold(0_u16, u16::wrapping_add).into()
    }

    pub(super) fn between(values: &[u32], first: u32, last: u32, out: &mut [u8]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = u8::from(value.wrapping_sub(first) <= last - first));
    }

    pub(super) fn non_zero(values: &[u32], wanted: bool, out: &mut [u8]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = u8::from((*value != 0) == wanted));
    }

    pub(super) fn within(values: &[i64], min: i64, max: i64, out: &mut [u8]) {
        let width = max.wrapping_sub(min) as u64;
        out.iter_mut().zip(values).for_each(|(out, value)| *out = u8::from(value.wrapping_sub(min) as u64 <= width));
    }

    pub(super) fn compare(left: &[i64], operator: Operator, right: &[i64], out: &mut [u8]) {
        let rows = out.iter_mut().zip(left.iter().zip(right));
        match operator {
            Operator::Eq => rows.for_each(|(out, (left, right))| *out = u8::from(left == right)),
            Operator::NotEq => rows.for_each(|(out, (left, right))| *out = u8::from(left != right)),
            Operator::Lt => rows.for_each(|(out, (left, right))| *out = u8::from(left < right)),
            Operator::LtEq => rows.for_each(|(out, (left, right))| *out = u8::from(left <= right)),
            Operator::Gt => rows.for_each(|(out, (left, right))| *out = u8::from(left > right)),
            _ => rows.for_each(|(out, (left, right))| *out = u8::from(left >= right)),
        }
    }

    pub(super) fn and(mask: &mut [u8], other: &[u8]) {
        mask.iter_mut().zip(other).for_each(|(mask, other)| *mask &= other);
    }

    pub(super) fn or(mask: &mut [u8], other: &[u8]) {
        mask.iter_mut().zip(other).for_each(|(mask, other)| *mask |= other);
    }

    /// The bounds of the operands have shown that no row that counts can overflow.
    pub(super) fn arithmetic(left: &mut [i64], operator: Operator, right: &[i64]) {
        let rows = left.iter_mut().zip(right);
        match operator {
            Operator::Plus => rows.for_each(|(left, right)| *left = left.wrapping_add(*right)),
            Operator::Minus => rows.for_each(|(left, right)| *left = left.wrapping_sub(*right)),
            _ => rows.for_each(|(left, right)| *left = left.wrapping_mul(*right)),
        }
    }

    pub(super) fn scale(values: &mut [i64], factor: i64, addend: i64) {
        values.iter_mut().for_each(|value| *value = value.wrapping_mul(factor).wrapping_add(addend));
    }

    /// Takes `then` where the mask passes.
    pub(super) fn choose<T: Bits>(mask: &[u8], then: &[T], otherwise: &mut [T]) {
        for (out, (passes, then)) in otherwise.iter_mut().zip(mask.iter().zip(then)) {
            *out = *out ^ ((*out ^ *then) & T::all_if(*passes));
        }
    }

    /// Puts `filler` where the mask fails.
    pub(super) fn replace_failing<T: Bits>(values: &mut [T], mask: &[u8], filler: T) {
        values.iter_mut().zip(mask).for_each(|(value, passes)| *value = filler ^ ((*value ^ filler) & T::all_if(*passes)));
    }

    /// Codes past `last` become 0.
    pub(super) fn limit_codes(codes: &mut [u32], last: u32) {
        codes.iter_mut().for_each(|code| *code = if *code <= last { *code } else { 0 });
    }

    /// `(value - min) / unit + 1` where that lies in `1..=last`, else 0.
    pub(super) fn offset_codes(values: &[i64], min: i64, unit: i64, last: u32, out: &mut [u32]) {
        let rows = out.iter_mut().zip(values.iter().map(|value| (*value >= min, value.wrapping_sub(min) as u64)));
        let limit = u64::from(last) * unit as u64;
        if unit == 1 {
            rows.for_each(|(out, (is_above, offset))| *out = if is_above && offset < limit { offset as u32 + 1 } else { 0 });
        } else {
            // Exact, since offsets stay below 2^52. Adding 2^52 leaves the whole number in the low bits.
            let whole = |offset: u64| ((offset as i64 as f64 / unit as f64).floor() + 4_503_599_627_370_496.0).to_bits() as u32;
            rows.for_each(|(out, (is_above, offset))| *out = if is_above && offset < limit { whole(offset).wrapping_add(1) } else { 0 });
        }
    }

    /// `start`, and `lane_step` more for each of four lanes in turn.
    pub(super) fn start_places(out: &mut [u32], start: u32, lane_step: u32) {
        out.iter_mut().enumerate().for_each(|(row, out)| *out = start.wrapping_add((row as u32 % 4).wrapping_mul(lane_step)));
    }

    pub(super) fn add_codes(out: &mut [u32], codes: &[u32], factor: u32) {
        out.iter_mut().zip(codes).for_each(|(out, code)| *out = out.wrapping_add(code.wrapping_mul(factor)));
    }

    pub(super) fn add_wide_codes(out: &mut [i64], codes: &[u32], factor: i64) {
        out.iter_mut().zip(codes).for_each(|(out, code)| *out = out.wrapping_add(i64::from(*code).wrapping_mul(factor)));
    }

    pub(super) fn sum(values: &[i64]) -> i64 {
        values.iter().fold(0, |sum, value| sum.wrapping_add(*value))
    }

    /// The floats are given by their bits.
    pub(super) fn sum_floats(values: &[i64]) -> f64 {
        let (wide, rest) = values.as_chunks::<16>();
        let lanes = wide.iter().fold([0.0; 16], |sums, values| std::array::from_fn(|lane| sums[lane] + f64::from_bits(values[lane] as u64)));
        lanes.into_iter().chain(rest.iter().map(|bits| f64::from_bits(*bits as u64))).sum()
    }

    pub(super) fn greatest(values: &[i64]) -> u64 {
        values.iter().fold(0, |greatest, value| greatest.max(*value as u64))
    }

    pub(super) fn xor(values: &mut [i64], bits: i64) {
        values.iter_mut().for_each(|value| *value ^= bits);
    }

    pub(super) fn float_bits(values: &mut [i64]) {
        values.iter_mut().for_each(|value| *value = tidemill_storage::values::float_order(*value));
    }

    /// Keeps the high or the low 32 bits of each value.
    pub(super) fn half(values: &mut [i64], is_high: bool) {
        values.iter_mut().for_each(|value| *value = if is_high { *value >> 32 } else { *value & 0xffff_ffff });
    }

    pub(super) fn code_range(codes: &[u32]) -> (u32, u32) {
        codes.iter().fold((u32::MAX, 0), |(least, greatest), code| (least.min(*code), greatest.max(*code)))
    }

    pub(super) fn count_bits(words: &[u64]) -> usize {
        words.iter().map(|word| word.count_ones() as usize).sum()
    }
}
