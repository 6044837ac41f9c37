//! Which blocks of an integer chunk may hold a value, where minimum and maximum say nothing.
//!
//! It is a Bloom filter for each block, stored sideways: a bit position has one bit for every block, so a lookup
//! reads three cache lines for a whole segment. It lives in memory only, at a byte a row.

use super::{BLOCK_ROWS, Ints};

const POSITION_BITS: u32 = 13;
const HASHES: u32 = 3;

pub struct BlockFilter {
    /// For each position, a bit for each block.
    bits: Vec<u64>,
    words: usize,
}

fn positions(value: i64) -> impl Iterator<Item = usize> {
    let product = u128::from(value as u64 ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    let hash = (product >> 64) as u64 ^ product as u64;
    (0..HASHES).map(move |at| (hash >> (at * POSITION_BITS)) as usize % (1 << POSITION_BITS))
}

impl BlockFilter {
    pub(super) fn new(ints: &Ints, blocks: usize) -> Self {
        let words = blocks.div_ceil(64);
        let (mut bits, mut scratch, mut values) =
            (vec![0; words << POSITION_BITS], [[0; BLOCK_ROWS]; 2], [0; BLOCK_ROWS]);
        for index in 0..blocks {
            let block = ints.block(index);
            block.values(None, &mut scratch, &mut values[..block.rows]);
            values[..block.rows]
                .iter()
                .flat_map(|value| positions(*value))
                .for_each(|position| bits[position * words + index / 64] |= 1 << (index % 64));
        }
        Self { bits, words }
    }

    #[inline]
    pub fn may_hold(&self, block: usize, value: i64) -> bool {
        positions(value).all(|position| self.bits[position * self.words + block / 64] & 1 << (block % 64) != 0)
    }
}
