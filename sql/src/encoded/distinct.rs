//! `count(DISTINCT x)`: a bit for each group and code where those are few enough, else a set.

use datafusion::common::Result;
use datafusion::logical_expr::Expr;
use tidemill_storage::row_id::row_ids;

use super::compile::{Compiler, Environment};
use super::cursor::Cursor;
use super::gather::Projection;
use super::keys::Key;
use crate::error::external;

const BITS_MAX: u64 = 1 << 30;
/// A bitmap may be this much sparser than the rows that fill it.
const BITS_PER_ROW_MAX: f64 = 128.0;

type Set<T> = hashbrown::HashSet<T, foldhash::fast::RandomState>;

pub(super) enum Counted {
    /// With the 64-bit words of one group, if bits are used.
    Coded(Key, Option<usize>),
    Decoded(Projection),
}

/// The pairs of group and value that one thread has seen.
#[derive(Default)]
pub(super) struct Seen {
    bits: Vec<u64>,
    codes: Set<(u32, u32)>,
    /// A group, and 96 bits of a value's identity.
    values: Set<u128>,
    reserved_bytes: usize,
}

impl Compiler<'_> {
    /// `groups` is their number, if it is fixed.
    pub fn counted(&mut self, expr: &Expr, groups: Option<u64>) -> Result<Counted> {
        let exprs = std::slice::from_ref(expr);
        let Some(key) = self.key(&[0], exprs) else { return self.projection(exprs).map(Counted::Decoded) };
        let (words, bits_max) =
            (key.codes.div_ceil(64), BITS_MAX.min((self.estimated_rows() * BITS_PER_ROW_MAX) as u64 + (1 << 20)));
        let fits = groups.is_some_and(|groups| groups.saturating_mul(words * 64) <= bits_max);
        Ok(Counted::Coded(key, fits.then_some(words as usize)))
    }
}

impl Counted {
    pub fn start(&self, groups: usize, environment: &Environment) -> Result<Seen> {
        let words = if let Self::Coded(_, Some(words)) = self { words * groups } else { 0 };
        environment.memory.try_grow(words * 8)?;
        Ok(Seen { bits: vec![0; words], ..Seen::default() })
    }

    /// Adds the chosen rows, all of which pass. `groups` has each row's group, or just one for all.
    pub fn add(&self, seen: &mut Seen, cursor: &mut Cursor<'_>, groups: &[u32]) -> Result<()> {
        let each = groups.iter().copied().cycle();
        match self {
            Self::Coded(key, words) => {
                let same = cursor.code(key.coder)?.map(|code| vec![code; cursor.len]);
                let codes = same.as_deref().unwrap_or(cursor.codes(key.coder));
                match (words, groups) {
                    (Some(words), [group]) => {
                        let bits = &mut seen.bits[*group as usize * words..];
                        codes.iter().for_each(|code| bits[*code as usize / 64] |= 1 << (code % 64));
                    }
                    (Some(words), _) => groups.iter().zip(codes).for_each(|(group, code)| {
                        seen.bits[*group as usize * words + *code as usize / 64] |= 1 << (code % 64)
                    }),
                    (None, _) => each.zip(codes).for_each(|(group, code)| _ = seen.codes.insert((group, *code))),
                }
            }
            Self::Decoded(value) => {
                let arrays = value.evaluate(cursor)?;
                let nulls = arrays[0].logical_nulls();
                let pairs = each
                    .zip(row_ids(&arrays).map_err(external)?)
                    .enumerate()
                    .filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
                pairs.for_each(|(_, (group, id))| _ = seen.values.insert(id << 32 | u128::from(group)));
            }
        }
        // Twice the sets' size, for when they grow and merge.
        let bytes = 2 * (seen.codes.allocation_size() + seen.values.allocation_size());
        if bytes > seen.reserved_bytes {
            cursor.program.environment.memory.try_grow(bytes - std::mem::replace(&mut seen.reserved_bytes, bytes))?;
        }
        Ok(())
    }

    /// Each of `groups` groups' number of values other than NULL.
    pub fn counts(&self, seen: &Seen, groups: usize) -> Vec<i64> {
        let mut counts = vec![0; groups];
        seen.values.iter().for_each(|pair| counts[*pair as u32 as usize] += 1);
        let Self::Coded(key, words) = self else { return counts };
        let nulls = key.null_codes();
        seen.codes.iter().filter(|(_, code)| !nulls.contains(code)).for_each(|(group, _)| counts[*group as usize] += 1);
        for (count, bits) in counts.iter_mut().zip(seen.bits.chunks(words.unwrap_or(1))) {
            let nulls = nulls.iter().filter(|code| bits[**code as usize / 64] & 1 << (*code % 64) != 0).count();
            *count = super::kernels::count_bits(bits) as i64 - nulls as i64;
        }
        counts
    }
}

impl Seen {
    /// Takes in what another thread saw. `renumber` gives this thread's number for one of the other's groups.
    pub fn merge(&mut self, other: Self, renumber: impl Fn(u32) -> u32) {
        self.bits.iter_mut().zip(other.bits).for_each(|(bits, more)| *bits |= more);
        self.codes.extend(other.codes.into_iter().map(|(group, code)| (renumber(group), code)));
        self.values.extend(other.values.into_iter().map(|pair| pair >> 32 << 32 | u128::from(renumber(pair as u32))));
    }
}
