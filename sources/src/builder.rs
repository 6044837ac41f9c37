//! Collects one column's values, whichever connector decoded them.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryViewArray, BinaryViewBuilder, Decimal128Array, Decimal256Array, IntervalMonthDayNanoArray,
    ListArray, NullBufferBuilder, RecordBatch, StringViewArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Field, IntervalMonthDayNano, i256};
use tidemill_model::{Column, ColumnType, Error, ErrorKind, Result};
use tidemill_storage::values::{UTC, arrow_type, batch_of, float_order, from_ints, real_order};

/// Why a value does not fit its column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Misfit {
    TooManyDigits,
    Other(&'static str),
}

pub(crate) type Pushed = Result<(), Misfit>;
pub(crate) const WRONG_TYPE: Misfit = Misfit::Other("is of another type");

impl Misfit {
    /// `value` says which value it was.
    pub fn error(self, column: &Column, value: impl std::fmt::Display) -> Error {
        let (kind, cause) = match self {
            Self::TooManyDigits => {
                (if column.learned { ErrorKind::Outgrown } else { ErrorKind::Source }, "has too many digits")
            }
            Self::Other(cause) => (ErrorKind::Source, cause),
        };
        let Column { name, kind: expected, .. } = column;
        Error::new(
            kind,
            format!(
                "column `{name}` ({expected}): {value} {cause}; correct it, or set types = {{ {name} = \"text\" }} or a type that holds it"
            ),
        )
    }
}

enum Values {
    Ints(Vec<i64>),
    Decimals { values: Vec<i128>, limit: u128 },
    WideDecimals { values: Vec<i256>, limit: i256 },
    Bytes(BinaryViewBuilder),
    Intervals(Vec<IntervalMonthDayNano>),
    List { lengths: Vec<usize>, items: Box<ColumnBuilder> },
}

pub(crate) struct ColumnBuilder {
    pub kind: ColumnType,
    values: Values,
    nulls: NullBufferBuilder,
}

/// Takes the values, and leaves room for as many.
fn drain<T>(values: &mut Vec<T>) -> Vec<T> {
    let room = Vec::with_capacity(values.len());
    std::mem::replace(values, room)
}

/// Text that is all ASCII, as most is, is checked in bulk and not value by value.
#[allow(unsafe_code)]
fn as_text(bytes: BinaryViewArray) -> Result<StringViewArray> {
    const INLINE_BYTES_MAX: u32 = 12;
    let inline =
        bytes.views().iter().fold(0, |all, view| all | if *view as u32 <= INLINE_BYTES_MAX { *view } else { 0 });
    if inline.to_le_bytes().is_ascii() && bytes.data_buffers().iter().all(|buffer| buffer.is_ascii()) {
        // SAFETY: every value lies in a view or in a data buffer, and any run of ASCII is UTF-8.
        return Ok(unsafe { bytes.to_string_view_unchecked() });
    }
    bytes
        .to_string_view()
        .map_err(|_| Error::at_source("some text is not UTF-8; read its column as bytea with `types`"))
}

impl ColumnBuilder {
    pub fn new(kind: &ColumnType) -> Self {
        let values = match kind {
            ColumnType::Decimal { precision: precision @ ..=38, .. } => {
                Values::Decimals { values: Vec::new(), limit: 10_u128.pow((*precision).into()) }
            }
            ColumnType::Decimal { precision, .. } => {
                Values::WideDecimals { values: Vec::new(), limit: i256::from(10).wrapping_pow((*precision).into()) }
            }
            ColumnType::Text | ColumnType::Binary => {
                Values::Bytes(BinaryViewBuilder::new().with_fixed_block_size(64 << 10))
            }
            ColumnType::Interval => Values::Intervals(Vec::new()),
            ColumnType::List(item) => Values::List { lengths: Vec::new(), items: Box::new(Self::new(item)) },
            _ => Values::Ints(Vec::new()),
        };
        Self { kind: kind.clone(), values, nulls: NullBufferBuilder::new(crate::BATCH_ROWS) }
    }

    pub fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            Values::Ints(values) => values.push(0),
            Values::Decimals { values, .. } => values.push(0),
            Values::WideDecimals { values, .. } => values.push(i256::ZERO),
            Values::Bytes(values) => values.append_null(),
            Values::Intervals(values) => values.push(IntervalMonthDayNano::ZERO),
            Values::List { lengths, .. } => lengths.push(0),
        }
    }

    /// A value that is known to fit: a boolean, an integer, or a date or time in its own unit.
    #[inline(always)]
    pub fn push_int(&mut self, value: i64) -> Pushed {
        let Values::Ints(values) = &mut self.values else { return Err(WRONG_TYPE) };
        values.push(value);
        self.nulls.append_non_null();
        Ok(())
    }

    #[inline]
    pub fn push_float(&mut self, value: f64) -> Pushed {
        match self.kind {
            ColumnType::Double => self.push_int(float_order(value.to_bits() as i64)),
            ColumnType::Real => self.push_int(real_order((value as f32).to_bits() as i32).into()),
            _ => Err(WRONG_TYPE),
        }
    }

    /// `digits` times ten to the power of `exponent`, exactly or not at all.
    #[inline(always)]
    pub fn push_small_number(&mut self, digits: i64, exponent: i32) -> Pushed {
        if let (Values::Decimals { values, limit }, ColumnType::Decimal { scale, .. }) = (&mut self.values, &self.kind)
        {
            let value = match exponent + i32::from(*scale) {
                0 => Some(digits.into()),
                -1 => (digits % 10 == 0).then_some((digits / 10).into()),
                -2 => (digits % 100 == 0).then_some((digits / 100).into()),
                -3 => (digits % 1000 == 0).then_some((digits / 1000).into()),
                shift @ 1..=18 => Some(i128::from(digits) * i128::from(10_i64.pow(shift as u32))),
                _ => None,
            };
            if let Some(value) = value.filter(|value: &i128| value.unsigned_abs() < *limit) {
                values.push(value);
                self.nulls.append_non_null();
                return Ok(());
            }
        }
        self.push_number(digits.into(), exponent)
    }

    /// As [`Self::push_small_number`], for any number of digits and any exact type.
    pub fn push_number(&mut self, digits: i256, exponent: i32) -> Pushed {
        let shift = exponent + if let ColumnType::Decimal { scale, .. } = self.kind { scale.into() } else { 0 };
        let factor = i256::from(10).checked_pow(shift.unsigned_abs());
        let value = match factor {
            _ if digits == i256::ZERO => Some(digits),
            Some(factor) if shift < 0 => (digits % factor == i256::ZERO).then(|| digits / factor),
            factor => factor.and_then(|factor| digits.checked_mul(factor)),
        };
        let value = value.ok_or(Misfit::TooManyDigits)?;
        let narrow = value.to_i128();
        match (&mut self.values, &self.kind) {
            (Values::Decimals { values, limit }, _) => {
                values.push(narrow.filter(|value| value.unsigned_abs() < *limit).ok_or(Misfit::TooManyDigits)?);
            }
            (Values::WideDecimals { values, limit }, _) if value.wrapping_abs() < *limit => values.push(value),
            (Values::WideDecimals { .. }, _) => return Err(Misfit::TooManyDigits),
            (Values::Ints(values), kind) if kind.is_integer() => {
                let limit: i128 = 1
                    << [(ColumnType::SmallInt, 15), (ColumnType::Integer, 31)]
                        .iter()
                        .find(|(of, _)| of == kind)
                        .map_or(63, |(_, bits)| *bits);
                values
                    .push(narrow.filter(|value| (-limit..limit).contains(value)).ok_or(Misfit::TooManyDigits)? as i64);
            }
            _ => return Err(WRONG_TYPE),
        }
        self.nulls.append_non_null();
        Ok(())
    }

    #[inline(always)]
    pub fn push_bytes(&mut self, bytes: &[u8]) -> Pushed {
        match &mut self.values {
            Values::Bytes(values) => values.try_append_value(bytes).map_err(|_| Misfit::Other("is longer than 2 GB")),
            _ => Err(WRONG_TYPE),
        }
    }

    pub fn push_interval(&mut self, value: IntervalMonthDayNano) -> Pushed {
        let Values::Intervals(values) = &mut self.values else { return Err(WRONG_TYPE) };
        values.push(value);
        self.nulls.append_non_null();
        Ok(())
    }

    /// Starts a list; the caller pushes `length` items to the builder that it gets.
    pub fn push_list(&mut self, length: usize) -> Result<&mut Self, Misfit> {
        let Values::List { lengths, items } = &mut self.values else { return Err(WRONG_TYPE) };
        lengths.push(length);
        self.nulls.append_non_null();
        Ok(items)
    }

    pub fn finish(&mut self) -> Result<ArrayRef> {
        let (nulls, data_type) = (self.nulls.finish(), arrow_type(&self.kind, UTC));
        Ok(match &mut self.values {
            Values::Ints(values) => from_ints(drain(values), nulls, &data_type)?,
            Values::Decimals { values, .. } => {
                Arc::new(Decimal128Array::new(drain(values).into(), nulls).with_data_type(data_type))
            }
            Values::WideDecimals { values, .. } => {
                Arc::new(Decimal256Array::new(drain(values).into(), nulls).with_data_type(data_type))
            }
            Values::Bytes(values) if self.kind == ColumnType::Text => Arc::new(as_text(values.finish())?),
            Values::Bytes(values) => Arc::new(values.finish()),
            Values::Intervals(values) => Arc::new(IntervalMonthDayNanoArray::new(drain(values).into(), nulls)),
            Values::List { lengths, items } => {
                let field = Arc::new(Field::new_list_field(arrow_type(&items.kind, UTC), true));
                Arc::new(
                    ListArray::try_new(field, OffsetBuffer::from_lengths(drain(lengths)), items.finish()?, nulls)
                        .map_err(Error::bug)?,
                )
            }
        })
    }
}

/// Builders for the columns of a read.
pub(crate) struct BatchBuilder {
    pub columns: Vec<ColumnBuilder>,
    rows: usize,
    bytes: usize,
}

impl BatchBuilder {
    pub fn new<'a>(kinds: impl IntoIterator<Item = &'a ColumnType>) -> Self {
        Self { columns: kinds.into_iter().map(ColumnBuilder::new).collect(), rows: 0, bytes: 0 }
    }

    /// Counts a row whose values took about `bytes`, and says whether the batch is full.
    #[inline]
    pub fn end_row(&mut self, bytes: usize) -> bool {
        self.rows += 1;
        self.bytes += bytes;
        self.rows >= crate::BATCH_ROWS || self.bytes >= crate::BATCH_BYTES_MAX
    }

    pub fn finish(&mut self) -> Result<Option<RecordBatch>> {
        self.bytes = 0;
        let arrays = self.columns.iter_mut().map(ColumnBuilder::finish).collect::<Result<_>>()?;
        let rows = std::mem::take(&mut self.rows);
        (rows > 0).then(|| batch_of(arrays, rows)).transpose()
    }

    pub fn flush(&mut self, sink: crate::Sink<'_>) -> Result<()> {
        self.finish()?.map_or(Ok(()), sink)
    }
}
