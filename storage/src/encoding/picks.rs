use std::ops::Range;

use super::BLOCK_ROWS;

/// Chosen rows of a segment, block by block and in order.
#[derive(Debug, Default, Clone)]
pub struct Picks {
    /// A block, and its part of `offsets` unless all of it is chosen.
    blocks: Vec<(usize, Option<Range<usize>>)>,
    offsets: Vec<u16>,
    len: usize,
}

impl Picks {
    /// Whole blocks of a segment of `rows` rows.
    pub fn of_blocks(blocks: Range<usize>, rows: usize) -> Self {
        let mut picks = Self::default();
        blocks.for_each(|block| picks.push_whole(block, BLOCK_ROWS.min(rows - block * BLOCK_ROWS)));
        picks
    }

    /// The given rows, which are in order.
    pub fn of_rows(rows: &[u32]) -> Self {
        let mut picks = Self::default();
        for run in rows.chunk_by(|a, b| *a as usize / BLOCK_ROWS == *b as usize / BLOCK_ROWS) {
            picks.push_some(run[0] as usize / BLOCK_ROWS, run.iter().map(|row| (*row as usize % BLOCK_ROWS) as u16));
        }
        picks
    }

    pub fn push_whole(&mut self, block: usize, rows: usize) {
        self.blocks.push((block, None));
        self.len += rows;
    }

    pub fn push_some(&mut self, block: usize, offsets: impl IntoIterator<Item = u16>) {
        let start = self.offsets.len();
        self.offsets.extend(offsets);
        self.len += self.offsets.len() - start;
        self.blocks.push((block, Some(start..self.offsets.len())));
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.offsets.clear();
        self.len = 0;
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Each block with its chosen offsets, or `None` for all of them.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, Option<&[u16]>)> {
        self.blocks.iter().map(|(block, part)| (*block, part.clone().map(|part| &self.offsets[part])))
    }

    /// The row numbers.
    pub fn rows(&self) -> Vec<u32> {
        let mut rows = Vec::with_capacity(self.len);
        for (block, offsets) in self.blocks() {
            let start = (block * BLOCK_ROWS) as u32;
            match offsets {
                // Only a segment's last block is short, and it is the last to be picked.
                None => rows.extend(start..start + BLOCK_ROWS.min(self.len - rows.len()) as u32),
                Some(offsets) => rows.extend(offsets.iter().map(|offset| start + u32::from(*offset))),
            }
        }
        rows
    }
}
