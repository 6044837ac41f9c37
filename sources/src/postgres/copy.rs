//! The binary COPY format: a header, rows of length-prefixed big-endian fields, and a trailer.
//! The server sends each row as one message.

use arrow::datatypes::{IntervalMonthDayNano, i256};
use tidemill_model::zone::{FIRST_DAY, FIRST_MICRO, LAST_DAY, LAST_MICRO, MICROS_PER_DAY};
use tidemill_model::{Column, ColumnType, Error, ErrorKind, Result};

use super::{EPOCH_DAYS, EPOCH_MICROS};
use crate::builder::{BatchBuilder, ColumnBuilder, Misfit, Pushed};

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
const MALFORMED: Misfit = Misfit::Other("is malformed");
/// Dates further from 2000 than this cannot be printed, and count as infinite.
const DAYS_MAX: i64 = 200_000 * 365;

pub(super) struct Decoder {
    pub batch: BatchBuilder,
    /// For each column, the values that had no equal and were replaced.
    pub replaced: Vec<u64>,
    columns: Vec<Column>,
    is_uuid: Vec<bool>,
    has_started: bool,
    has_ended: bool,
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Misfit> {
    let (first, rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
    *bytes = rest;
    Ok(*first)
}

#[inline(always)]
fn whole<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Misfit> {
    bytes.try_into().map_err(|_| MALFORMED)
}

impl Decoder {
    /// Each column comes with whether the server sends it as a UUID.
    pub fn new(columns: Vec<(Column, bool)>) -> Self {
        let (columns, is_uuid): (Vec<Column>, _) = columns.into_iter().unzip();
        let batch = BatchBuilder::new(columns.iter().map(|column| &column.kind));
        Self { batch, replaced: vec![0; columns.len()], columns, is_uuid, has_started: false, has_ended: false }
    }

    /// Takes one message, and says whether the batch is full.
    pub fn decode(&mut self, mut message: &[u8]) -> Result<bool> {
        let malformed = |_| Error::at_source("the server sent a malformed COPY row");
        if !std::mem::replace(&mut self.has_started, true) {
            message = message.strip_prefix(SIGNATURE).ok_or(MALFORMED).map_err(malformed)?;
            let [_flags @ .., a, b, c, d] = take::<8>(&mut message).map_err(malformed)?;
            message = message.get(u32::from_be_bytes([a, b, c, d]) as usize..).ok_or(MALFORMED).map_err(malformed)?;
        }
        let (bytes, mut is_full) = (message.len(), false);
        while !message.is_empty() {
            match i16::from_be_bytes(take(&mut message).map_err(malformed)?) {
                -1 => self.has_ended = true,
                fields if fields as usize == self.columns.len() => {
                    let columns = self.batch.columns.iter_mut().zip(&self.is_uuid).zip(&mut self.replaced);
                    for (at, ((column, is_uuid), replaced)) in columns.enumerate() {
                        if let Err(misfit) = field(&mut message, column, *is_uuid, replaced) {
                            return Err(misfit.error(&self.columns[at], "a value"));
                        }
                    }
                    is_full = self.batch.end_row(bytes);
                }
                _ => return Err(malformed(MALFORMED)),
            }
        }
        Ok(is_full)
    }

    pub fn check_end(&self) -> Result<()> {
        if self.has_ended {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Unavailable, "the rows ended before the end of the COPY"))
        }
    }
}

#[inline(always)]
fn field(message: &mut &[u8], column: &mut ColumnBuilder, is_uuid: bool, replaced: &mut u64) -> Pushed {
    let Ok(length) = usize::try_from(i32::from_be_bytes(take(message)?)) else {
        column.push_null();
        return Ok(());
    };
    let bytes = message.split_off(..length).ok_or(MALFORMED)?;
    let mut finite = |value: i64, limit: i64, epoch: i64, [first, last]: [i64; 2]| {
        if (-limit..limit).contains(&value) {
            return value + epoch;
        }
        *replaced += 1;
        if value < 0 { first } else { last }
    };
    match column.kind {
        ColumnType::Boolean => column.push_int((whole(bytes)? != [0]).into()),
        ColumnType::SmallInt => column.push_int(i16::from_be_bytes(whole(bytes)?).into()),
        ColumnType::Integer => column.push_int(i32::from_be_bytes(whole(bytes)?).into()),
        ColumnType::BigInt => column.push_int(i64::from_be_bytes(whole(bytes)?)),
        ColumnType::Real => column.push_float(f32::from_be_bytes(whole(bytes)?).into()),
        ColumnType::Double => column.push_float(f64::from_be_bytes(whole(bytes)?)),
        ColumnType::Date => column.push_int(finite(
            i32::from_be_bytes(whole(bytes)?).into(),
            DAYS_MAX,
            EPOCH_DAYS,
            [FIRST_DAY, LAST_DAY],
        )),
        ColumnType::Timestamp | ColumnType::TimestampTz => column.push_int(finite(
            i64::from_be_bytes(whole(bytes)?),
            DAYS_MAX * MICROS_PER_DAY,
            EPOCH_MICROS,
            [FIRST_MICRO, LAST_MICRO],
        )),
        ColumnType::Time => {
            column.push_int(finite(i64::from_be_bytes(whole(bytes)?), MICROS_PER_DAY, 0, [0, MICROS_PER_DAY - 1]))
        }
        ColumnType::Decimal { .. } => numeric(bytes, column, replaced),
        ColumnType::Text if is_uuid => {
            column.push_bytes(uuid::Uuid::from_bytes(whole(bytes)?).hyphenated().encode_lower(&mut [0; 36]).as_bytes())
        }
        ColumnType::Text | ColumnType::Binary => column.push_bytes(bytes),
        ColumnType::Interval => interval(bytes, column),
        ColumnType::List(_) => array(bytes, column, is_uuid, replaced),
    }
}

/// A count of base-10,000 digits, the weight of the first, a sign, a display scale, and the digits.
#[inline(always)]
fn numeric(mut bytes: &[u8], column: &mut ColumnBuilder, replaced: &mut u64) -> Pushed {
    let [_, _, weight_high, weight_low, sign, ..] = take::<8>(&mut bytes)?;
    let digits = bytes.as_chunks().0.iter().map(|digit| i64::from(u16::from_be_bytes(*digit).min(9999)));
    let exponent = 4 * (i32::from(i16::from_be_bytes([weight_high, weight_low])) + 1 - digits.len() as i32);
    let sign = match sign {
        0x00 => 1,
        0x40 => -1,
        _ => {
            *replaced += 1;
            column.push_null();
            return Ok(());
        }
    };
    if digits.len() <= 4 {
        return column.push_small_number(sign * digits.fold(0, |value, digit| value * 10_000 + digit), exponent);
    }
    // The last digit's padding could overflow a number that fits.
    let (count, mut value, mut padding) = (digits.len(), i256::ZERO, 0);
    for (at, digit) in digits.enumerate() {
        padding =
            if at + 1 == count { (1..4).take_while(|zeros| digit % 10_i64.pow(*zeros) == 0).count() as u32 } else { 0 };
        let shifted = value.checked_mul(10_i64.pow(4 - padding).into());
        value = shifted
            .and_then(|value| value.checked_add((sign * digit / 10_i64.pow(padding)).into()))
            .ok_or(Misfit::TooManyDigits)?;
    }
    column.push_number(value, exponent + padding as i32)
}

fn interval(mut bytes: &[u8], column: &mut ColumnBuilder) -> Pushed {
    let nanoseconds = i64::from_be_bytes(take(&mut bytes)?)
        .checked_mul(1000)
        .ok_or(Misfit::Other("is longer than 2.5 million hours"))?;
    let (days, months) = (i32::from_be_bytes(take(&mut bytes)?), i32::from_be_bytes(take(&mut bytes)?));
    column.push_interval(IntervalMonthDayNano { months, days, nanoseconds })
}

/// The number of dimensions, flags, the item type, each dimension's length and lower bound, and the items.
#[inline(never)]
fn array(mut bytes: &[u8], column: &mut ColumnBuilder, is_uuid: bool, replaced: &mut u64) -> Pushed {
    let dimensions = u32::from_be_bytes(take(&mut bytes)?);
    take::<8>(&mut bytes)?;
    let length = match dimensions {
        0 => 0,
        1 => u64::from_be_bytes(take(&mut bytes)?) >> 32,
        _ => return Err(Misfit::Other("has more than one dimension")),
    };
    let items = column.push_list(length as usize)?;
    (0..length).try_for_each(|_| field(&mut bytes, items, is_uuid, replaced))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_makes_the_decoder_panic() {
        let mut draws = (0_u64..).map(|count| xxhash_rust::xxh3::xxh3_64(&count.to_le_bytes()) as usize);
        let mut draw = |limit: usize| draws.next().unwrap() % limit;
        let names = "boolean smallint integer bigint real double decimal(12,2) decimal(60,30) text bytea date time timestamp timestamptz interval integer[] text[]";
        for kind in names.split(' ').map(|name| ColumnType::try_from(name.to_owned()).unwrap()) {
            let mut refused = 0;
            for _ in 0..5000 {
                let length = [1, 2, 4, 8, 10, 16, 28, draw(40)][draw(8)];
                let value =
                    Vec::from_iter((0..length).map(|_| [0, 0, 0, 1, 0x40, 0x7f, 0x80, 0xff, draw(256) as u8][draw(9)]));
                let row =
                    [SIGNATURE, &[0; 8], &[0, 1], &(length as u32 + u32::from(draw(20) == 0)).to_be_bytes(), &value]
                        .concat();
                let mut decoder =
                    Decoder::new(vec![(Column::new("a", kind.clone()), kind == ColumnType::Text && draw(2) == 0)]);
                let counted = &mut |batch: arrow::array::RecordBatch| {
                    batch.column(0).to_data().validate_full().map_err(|error| panic!("{error}"))
                };
                refused += usize::from(decoder.decode(&row).and_then(|_| decoder.batch.flush(counted)).is_err());
            }
            assert!(refused > 0, "{kind}");
        }
    }
}
