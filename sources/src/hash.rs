//! The row hash of fingerprints, as computed on this side.
//!
//! PostgreSQL computes it with its own seeded hash functions, which are Bob Jenkins's lookup3. The same is
//! done here, so that stored rows can be checked against a source without asking it again. Where the two
//! differ (another byte order, encoding or special value) a partition is reloaded: slower, never wrong.
//!
//! Each column is hashed with its position as the seed; the XOR of those is hashed once more.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type, IntervalMonthDayNanoType};
use tidemill_model::zone::{FIRST_DAY, FIRST_MICRO, LAST_DAY, LAST_MICRO, MICROS_PER_DAY};
use tidemill_storage::values::to_ints;

use crate::postgres::{EPOCH_DAYS, EPOCH_MICROS};
use crate::sql_text::value_texts;

pub(crate) fn seed(position: usize) -> u64 {
    position as u64 + 1
}

/// What NULL hashes to. It differs from the seed, which is the hash of a float's zero.
pub(crate) fn null_hash(position: usize) -> u64 {
    seed(position) * 1_000_003
}

#[derive(Clone, Copy)]
struct Lookup3([u32; 3]);

impl Lookup3 {
    #[inline(always)]
    fn new(len: usize, seed: u64) -> Self {
        let mut state = Self([0x9e37_79b9_u32.wrapping_add(len as u32).wrapping_add(3_923_095); 3]);
        if seed != 0 {
            state.add([(seed >> 32) as u32, seed as u32, 0]);
            state.mix();
        }
        state
    }

    #[inline(always)]
    fn add(&mut self, words: [u32; 3]) {
        self.0 = [0, 1, 2].map(|index| self.0[index].wrapping_add(words[index]));
    }

    #[inline(always)]
    fn mix(&mut self) {
        for (round, turn) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let (this, next, last) = (round % 3, (round + 1) % 3, (round + 2) % 3);
            self.0[this] = self.0[this].wrapping_sub(self.0[last]) ^ self.0[last].rotate_left(turn);
            self.0[last] = self.0[last].wrapping_add(self.0[next]);
        }
    }

    #[inline(always)]
    fn finish(mut self, words: [u32; 3]) -> u64 {
        self.add(words);
        for (round, turn) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
            let (this, before) = ((round + 2) % 3, (round + 1) % 3);
            self.0[this] = (self.0[this] ^ self.0[before]).wrapping_sub(self.0[before].rotate_left(turn));
        }
        u64::from(self.0[1]) << 32 | u64::from(self.0[2])
    }
}

#[inline(always)]
fn hash_int(value: i64, seed: u64) -> u64 {
    let high = (value >> 32) as u32;
    Lookup3::new(4, seed).finish([value as u32 ^ if value < 0 { !high } else { high }, 0, 0])
}

fn hash_bytes(bytes: &[u8], seed: u64) -> u64 {
    let words = |bytes: &[u8; 12]| [0, 1, 2].map(|index| u32::from_le_bytes(bytes.as_chunks().0[index]));
    let mut state = Lookup3::new(bytes.len(), seed);
    let (whole, rest) = bytes.as_chunks::<12>();
    for part in whole {
        state.add(words(part));
        state.mix();
    }
    let mut tail = [0; 12];
    tail[..rest.len()].copy_from_slice(rest);
    let [a, b, c] = words(&tail);
    state.finish([a, b, c << 8])
}

fn hash_float(value: f64, seed: u64) -> u64 {
    if value == 0.0 { seed } else { hash_bytes(&if value.is_nan() { f64::NAN } else { value }.to_le_bytes(), seed) }
}

/// Microseconds since 2000, with the ends of the calendar as the infinities that they stand for.
fn server_moment(value: i64, [first, last]: [i64; 2], epoch: i64, unit: i64) -> i64 {
    match value {
        _ if value == first => i64::MIN,
        // 9999-12-31 is far more often itself than a replaced infinity.
        _ if value == last && unit == 1 => i64::MAX,
        _ => value.wrapping_sub(epoch).wrapping_mul(unit),
    }
}

fn absorb(hashes: &mut [u64], array: &dyn Array, position: usize, hash: impl Fn(usize, u64) -> u64) {
    let nulls = array.nulls();
    for (row, so_far) in hashes.iter_mut().enumerate() {
        *so_far ^=
            if nulls.is_some_and(|nulls| nulls.is_null(row)) { null_hash(position) } else { hash(row, seed(position)) };
    }
}

/// One hash for each row. `is_uuid` tells of each column whether its text is a UUID at the source.
pub(crate) fn hash_rows(columns: &[ArrayRef], is_uuid: impl Fn(usize) -> bool) -> Vec<u64> {
    let mut hashes = vec![0; columns.first().map_or(0, |column| column.len())];
    for (position, array) in columns.iter().enumerate() {
        let hashes = &mut hashes;
        macro_rules! each {
            (|$row:ident, $seed:ident| $hash:expr) => {
                absorb(hashes, array, position, |$row, $seed| $hash)
            };
        }
        match (array.data_type(), to_ints(array)) {
            (DataType::Utf8View, _) if is_uuid(position) => {
                let text = array.as_string_view();
                each!(|row, seed| hash_bytes(
                    uuid::Uuid::try_parse(text.value(row)).unwrap_or_default().as_bytes(),
                    seed
                ));
            }
            (DataType::Utf8View, _) => {
                let text = array.as_string_view();
                each!(|row, seed| hash_bytes(text.value(row).as_bytes(), seed));
            }
            (DataType::Float32, _) => {
                each!(|row, seed| hash_float(array.as_primitive::<Float32Type>().value(row).into(), seed))
            }
            (DataType::Float64, _) => {
                each!(|row, seed| hash_float(array.as_primitive::<Float64Type>().value(row), seed))
            }
            (DataType::Date32, Some(days)) => {
                each!(|row, seed| hash_int(
                    server_moment(days[row], [FIRST_DAY, LAST_DAY], EPOCH_DAYS, MICROS_PER_DAY),
                    seed
                ));
            }
            (DataType::Timestamp(..), Some(micros)) => {
                each!(|row, seed| hash_int(
                    server_moment(micros[row], [FIRST_MICRO, LAST_MICRO], EPOCH_MICROS, 1),
                    seed
                ));
            }
            (DataType::Interval(_), _) => each!(|row, seed| {
                let value = array.as_primitive::<IntervalMonthDayNanoType>().value(row);
                let days = i64::from(value.months) * 30 + i64::from(value.days);
                hash_int(days.wrapping_mul(MICROS_PER_DAY).wrapping_add(value.nanoseconds / 1000), seed)
            }),
            (data_type, Some(ints)) if !data_type.is_decimal() => each!(|row, seed| hash_int(ints[row], seed)),
            (data_type, _) => {
                let texts = value_texts(array);
                each!(|row, seed| {
                    let text = texts[row].as_deref().unwrap_or_default();
                    let is_padded = data_type.is_decimal() && text.contains('.');
                    hash_bytes(
                        if is_padded { text.trim_end_matches('0').trim_end_matches('.') } else { text }.as_bytes(),
                        seed,
                    )
                });
            }
        }
    }
    hashes.iter_mut().for_each(|hash| *hash = hash_int(*hash as i64, 0));
    hashes
}
