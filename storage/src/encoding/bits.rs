//! Bit packing in 32 lanes: value `i` lies in lane `i % 32`, so one shift and one mask unpack 32 values.
//!
//! With a width of 12, word 0 of a lane holds its values 0 and 1 and the low 8 bits of value 2.

use super::BLOCK_ROWS;

const LANES: usize = 32;
pub type Word = [u32; LANES];

/// How many words hold `rows` values of `width` bits.
#[inline(always)]
pub fn words_for(rows: usize, width: u32) -> usize {
    (rows.div_ceil(LANES) * width as usize).div_ceil(32)
}

#[inline(always)]
fn extract(low: u32, high: u32, shift: u32, width: u32) -> u32 {
    ((low >> shift) | ((high << 1) << (31 - shift))) & (u32::MAX >> (32 - width))
}

/// Asks for the word that lies some blocks further on. The hardware's own prefetching stops at each page's end, and
/// does not keep up with several columns that are read in turn.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch_past(word: &Word) {
    const AHEAD_BYTES: usize = 6 << 10;
    let ahead = word.as_ptr().cast::<i8>().wrapping_add(AHEAD_BYTES);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, whatever the address; every x86-64 has the instruction.
    [ahead, ahead.wrapping_add(64)]
        .into_iter()
        .for_each(|line| unsafe { std::arch::x86_64::_mm_prefetch(line, std::arch::x86_64::_MM_HINT_T1) });
    #[cfg(not(target_arch = "x86_64"))]
    let _ = ahead;
}

crate::vectorized! {
    /// Fills `out`, which is zeroed and [`words_for`] long. Values past `rows` are zero.
    pub fn pack(values: &[u32; BLOCK_ROWS], rows: usize, width: u32, out: &mut [Word]) {
        if width == 0 {
            return;
        }
        for (index, values) in values.as_chunks::<LANES>().0.iter().take(rows.div_ceil(LANES)).enumerate() {
            let bit = index * width as usize;
            let shift = (bit % 32) as u32;
            out[bit / 32].iter_mut().zip(values).for_each(|(word, value)| *word |= value << shift);
            if shift + width > 32 {
                out[bit / 32 + 1].iter_mut().zip(values).for_each(|(word, value)| *word |= value >> (32 - shift));
            }
        }
    }

    /// Unpacks at least `rows` values, adding `base` to each.
    pub fn unpack(words: &[Word], rows: usize, width: u32, base: u32, out: &mut [u32; BLOCK_ROWS]) {
        let Some(last) = words.len().checked_sub(1) else { return out.fill(base) };
        for (index, out) in out.as_chunks_mut::<LANES>().0.iter_mut().take(rows.div_ceil(LANES)).enumerate() {
            let bit = index * width as usize;
            let (low, high) = (words[last.min(bit / 32)], words[last.min(bit / 32 + 1)]);
            prefetch_past(&words[last.min(index)]);
            let mut values = [0; LANES];
            for lane in 0..LANES {
                values[lane] = extract(low[lane], high[lane], (bit % 32) as u32, width).wrapping_add(base);
            }
            *out = values;
        }
    }
}

#[inline(always)]
pub fn get(words: &[Word], width: u32, row: usize) -> u32 {
    let Some(last) = words.len().checked_sub(1) else { return 0 };
    let (bit, lane) = (row / LANES * width as usize, row % LANES);
    extract(words[last.min(bit / 32)][lane], words[last.min(bit / 32 + 1)][lane], (bit % 32) as u32, width)
}
