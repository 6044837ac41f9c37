//! One thread's place in a table: the current block, its rows that still pass, and their codes.
//!
//! Vectors hold a value for each *chosen* row. A failed row is first only marked in a mask, which is free for
//! vector instructions to ignore, and is removed from the chosen ones once enough have failed to pay for that.

use datafusion::common::Result;
use tidemill_storage::SegmentReader;
use tidemill_storage::encoding::{BLOCK_ROWS, Chunk, Ints};
use tidemill_storage::row_id::row_ids;

use super::kernels::{self, Lanes};
use super::number::Number;
use super::program::{Coder, Program, with_entries};
use super::test::{Test, Truth};
use crate::error::external;

pub(super) type Mask = Box<Lanes<u8>>;
pub(super) type Values = Box<Lanes<i64>>;

/// [`Cursor::thin`] with this removes every failed row.
pub(super) const ALWAYS: usize = 256;
/// A longer run of a table is not searched for one shared entry.
const SHARED_RUN_MAX: u32 = 2048;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unknown,
    Same(u32),
    Varied,
}

pub(super) struct Cursor<'a> {
    pub program: &'a Program,
    pub segment: usize,
    pub block: usize,
    /// The number of chosen rows.
    pub len: usize,
    /// The chosen rows, unless all are.
    rows: Box<Lanes<u16>>,
    is_whole: bool,
    /// Which chosen rows still pass, unless all do.
    pub mask: Option<Mask>,
    pub passing: usize,
    states: Vec<State>,
    /// Taken out while it is being written.
    codes: Vec<Option<Box<Lanes<u32>>>>,
    positions: Box<[u16; BLOCK_ROWS + 8]>,
    pub scratch: Box<Scratch>,
    spare_masks: Vec<Mask>,
    spare_values: Vec<Values>,
}

#[repr(align(64))]
pub(super) struct Scratch(pub [[u32; BLOCK_ROWS]; 2]);

impl<'a> Cursor<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self {
            program,
            segment: 0,
            block: 0,
            len: 0,
            rows: Lanes::new(),
            is_whole: true,
            mask: None,
            passing: 0,
            states: vec![State::Unknown; program.coders.len()],
            codes: program.coders.iter().map(|_| None).collect(),
            positions: Box::new([0; BLOCK_ROWS + 8]),
            scratch: Box::new(Scratch([[0; BLOCK_ROWS]; 2])),
            spare_masks: Vec::new(),
            spare_values: Vec::new(),
        }
    }

    pub fn new_mask(&mut self) -> Mask {
        self.spare_masks.pop().unwrap_or_else(Lanes::new)
    }

    pub fn new_values(&mut self) -> Values {
        self.spare_values.pop().unwrap_or_else(Lanes::new)
    }

    pub fn recycle_mask(&mut self, mask: impl Into<Option<Mask>>) {
        self.spare_masks.extend(mask.into());
    }

    pub fn recycle_values(&mut self, values: Values) {
        self.spare_values.push(values);
    }

    pub fn reader(&self) -> &'a SegmentReader {
        &self.program.segments[self.segment]
    }

    #[inline]
    pub fn chunk(&self, column: usize) -> Result<(&'a Chunk, &'a Ints)> {
        let chunk = self.reader().chunk(column).map_err(external)?;
        chunk
            .ints()
            .map(|ints| (chunk, ints))
            .ok_or_else(|| datafusion::common::internal_datafusion_err!("a column is not stored as integers"))
    }

    pub fn rows(&self) -> Option<&[u16]> {
        (!self.is_whole).then(|| &self.rows[..self.len])
    }

    /// The chosen rows and the scratch space, which are borrowed apart.
    pub fn rows_and_scratch(&mut self) -> (Option<&[u16]>, &mut [[u32; BLOCK_ROWS]; 2]) {
        ((!self.is_whole).then(|| &self.rows[..self.len]), &mut self.scratch.0)
    }

    /// The chosen rows' bits of a segment's bitmap, or `None` if all of the block's are set.
    fn expand(&mut self, bits: &datafusion::arrow::buffer::BooleanBuffer) -> Option<Mask> {
        let bytes = &bits.values()[self.block * BLOCK_ROWS / 8..];
        let bytes = &bytes[..bytes.len().min(BLOCK_ROWS / 8)];
        if bytes.iter().fold(0xff, |all, byte| all & byte) == 0xff {
            return None;
        }
        let mut mask = self.new_mask();
        for (eight, byte) in mask.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
            let spread = (u64::from(*byte) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
            *eight = (((spread + 0x7f7f_7f7f_7f7f_7f7f) >> 7) & 0x0101_0101_0101_0101).to_le_bytes();
        }
        kernels::keep(&mut mask, self.rows().unwrap_or_default());
        Some(mask)
    }

    /// Which chosen rows are not NULL, or `None` if all are not.
    pub fn validity(&mut self, chunk: &Chunk) -> Option<Mask> {
        self.expand(chunk.nulls.as_ref()?.inner())
    }

    /// Moves to a block and tests its rows, by `first` and then by the program. Returns whether any passes.
    pub fn enter(&mut self, segment: usize, block: usize, first: Option<&Test>) -> Result<bool> {
        (self.segment, self.block, self.is_whole) = (segment, block, true);
        self.len = BLOCK_ROWS.min(self.reader().rows() - block * BLOCK_ROWS);
        self.passing = self.len;
        self.states.fill(State::Unknown);
        self.spare_masks.extend(self.mask.take());
        let steps = &self.program.steps;
        // What a block's bounds can rule out costs nothing, whichever step it is.
        for step in steps.iter().skip(1) {
            if step.test.by_bounds(self)? == Some(false) {
                return Ok(false);
            }
        }
        if let Some(live) = self.reader().live().map_err(external)?.and_then(|live| self.expand(live)) {
            self.restrict(live);
        }
        for (test, thin_below) in
            first.map(|test| (test, 0)).into_iter().chain(steps.iter().map(|step| (&step.test, step.thin_below)))
        {
            self.thin(thin_below);
            match test.evaluate(self)? {
                Truth::All => {}
                Truth::None => return Ok(false),
                Truth::Some(mask) => self.restrict(mask),
            }
            if self.passing == 0 {
                break;
            }
        }
        Ok(self.passing > 0)
    }

    fn restrict(&mut self, mut mask: Mask) {
        if let Some(earlier) = self.mask.take() {
            kernels::and(&mut mask[..self.len], &earlier[..]);
            self.recycle_mask(earlier);
        }
        self.passing = kernels::count(&mask[..self.len]);
        if self.passing == self.len { self.recycle_mask(mask) } else { self.mask = Some(mask) }
    }

    /// Removes the failed rows, if at most `below` 256ths of the chosen ones pass.
    pub fn thin(&mut self, below: usize) {
        let Some(mut mask) = self.mask.take_if(|_| self.passing * 256 <= self.len * below) else { return };
        self.len = kernels::positions(&mut mask, self.len, &mut self.positions);
        self.recycle_mask(mask);
        let positions = &self.positions[..self.len];
        if std::mem::take(&mut self.is_whole) {
            self.rows[..self.len].copy_from_slice(positions)
        } else {
            kernels::keep(&mut self.rows, positions)
        }
        for ((state, codes), is_kept) in self.states.iter_mut().zip(&mut self.codes).zip(&self.program.is_kept) {
            match codes {
                Some(codes) if *state == State::Varied && *is_kept => kernels::keep(codes, positions),
                _ if *state == State::Varied => *state = State::Unknown,
                _ => {}
            }
        }
    }

    /// The least and greatest code that the block can have, as far as its header tells.
    pub fn code_bounds(&self, coder: usize) -> Result<Option<(u32, u32)>> {
        let bounds = |column: usize| {
            self.chunk(column).map(|(chunk, ints)| chunk.nulls.is_none().then(|| ints.bounds(self.block)))
        };
        Ok(match &self.program.coders[coder] {
            Coder::Offset { value: Number::Column(column), min, unit, last } => {
                bounds(*column)?.and_then(|(least, greatest)| {
                    let code = |value: i64| {
                        if *unit == 1 { value.abs_diff(*min) } else { value.abs_diff(*min) / *unit as u64 }
                    };
                    (least >= *min && code(greatest) < u64::from(*last))
                        .then(|| (code(least) as u32 + 1, code(greatest) as u32 + 1))
                })
            }
            Coder::Dictionary { column, starts } => bounds(*column)?.map(|(least, greatest)| {
                (starts[self.segment].wrapping_add(least as u32), starts[self.segment].wrapping_add(greatest as u32))
            }),
            Coder::Map { from, table } => {
                let run = self.code_bounds(*from)?.filter(|(first, last)| last.wrapping_sub(*first) < SHARED_RUN_MAX);
                run.and_then(|(first, last)| table.shared_entry(first, last)).map(|code| (code, code))
            }
            _ => None,
        })
    }

    /// The chosen rows' codes. [`Self::code`] must have found them to vary.
    #[inline]
    pub fn codes(&self, coder: usize) -> &[u32] {
        self.codes[coder].as_ref().map_or(&[], |codes| &codes[..self.len])
    }

    /// Makes the chosen rows' codes. Returns the code if all have the same, and then [`Self::codes`] has none.
    pub fn code(&mut self, coder: usize) -> Result<Option<u32>> {
        if self.states[coder] == State::Unknown {
            self.states[coder] = match self.code_bounds(coder)? {
                Some((first, last)) if first == last => State::Same(first),
                bounds => {
                    let mut codes = self.codes[coder].take().unwrap_or_else(Lanes::new);
                    let same = self.make_codes(coder, bounds.is_some(), &mut codes);
                    self.codes[coder] = Some(codes);
                    same?.map_or(State::Varied, State::Same)
                }
            };
        }
        Ok(if let State::Same(code) = self.states[coder] { Some(code) } else { None })
    }

    fn zero_where_null(&mut self, codes: &mut [u32], valid: Option<Mask>) {
        valid.iter().for_each(|valid| kernels::replace_failing(codes, &valid[..], 0));
        self.recycle_mask(valid);
    }

    /// Codes straight from a column's packed offsets, if `min` is near enough. Returns whether it was.
    fn unpack_codes(&mut self, column: usize, min: i64, out: &mut Lanes<u32>) -> Result<bool> {
        const NEAR: u64 = 1 << 30;
        let (chunk, ints) = self.chunk(column)?;
        let block = ints.block(self.block);
        if !block.is_narrow() || block.min.abs_diff(min) >= NEAR || block.max.abs_diff(min) >= NEAR {
            return Ok(false);
        }
        block.offsets(self.rows(), (block.min.wrapping_sub(min) as u32).wrapping_add(1), out);
        let valid = self.validity(chunk);
        self.zero_where_null(&mut out[..self.len], valid);
        Ok(true)
    }

    fn make_codes(&mut self, coder: usize, is_in_bounds: bool, out: &mut Lanes<u32>) -> Result<Option<u32>> {
        let len = self.len;
        match &self.program.coders[coder] {
            Coder::Dictionary { column, starts } => {
                _ = self.unpack_codes(*column, 1 - i64::from(starts[self.segment]), out)?
            }
            Coder::Offset { value: Number::Column(column), min, unit: 1, last }
                if self.unpack_codes(*column, *min, out)? =>
            {
                if !is_in_bounds {
                    kernels::limit_codes(&mut out[..len], *last);
                }
            }
            Coder::Offset { value, min, unit, last } => {
                let vector = value.evaluate(self)?;
                kernels::offset_codes(&vector.values[..len], *min, *unit, *last, &mut out[..]);
                self.zero_where_null(&mut out[..len], vector.valid);
                self.recycle_values(vector.values);
            }
            Coder::Map { from, table } => match self.code(*from)? {
                Some(code) => return Ok(Some(table.shared_entry(code, code).unwrap_or(0))),
                None => with_entries!(table, |entries| kernels::look_up(
                    entries,
                    self.codes(*from),
                    &mut out[..],
                    Into::into
                )),
            },
            Coder::Sparse { key, codes } => {
                let vector = key.evaluate(self)?;
                out.iter_mut()
                    .zip(&vector.values[..len])
                    .for_each(|(out, key)| *out = codes.get(key).copied().unwrap_or(0));
                self.zero_where_null(&mut out[..len], vector.valid);
                self.recycle_values(vector.values);
            }
            Coder::Hashed { key, codes } => {
                let ids = row_ids(&key.evaluate(self)?).map_err(external)?;
                out.iter_mut().zip(ids).for_each(|(out, id)| *out = codes.get(&id).copied().unwrap_or(0));
            }
        }
        Ok(None)
    }
}
