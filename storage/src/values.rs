//! Column types as Arrow types, and Arrow arrays as the 64-bit integers that most columns are stored as.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    ArrowNativeType, DataType, Field, IntervalUnit, Schema, SchemaRef, TimeUnit, TimestampMicrosecondType, i256,
};
use arrow::error::ArrowError;
use chrono_tz::Tz;
use tidemill_model::{Column, ColumnType, Error, Result, zone};

/// The zone that instants are labelled with while they are loaded.
pub const UTC: &str = "UTC";

pub fn arrow_type(kind: &ColumnType, zone: &str) -> DataType {
    match *kind {
        ColumnType::Boolean => DataType::Boolean,
        ColumnType::SmallInt => DataType::Int16,
        ColumnType::Integer => DataType::Int32,
        ColumnType::BigInt => DataType::Int64,
        ColumnType::Real => DataType::Float32,
        ColumnType::Double => DataType::Float64,
        ColumnType::Decimal { precision: precision @ ..=38, scale } => DataType::Decimal128(precision, scale as i8),
        ColumnType::Decimal { precision, scale } => DataType::Decimal256(precision, scale as i8),
        ColumnType::Text => DataType::Utf8View,
        ColumnType::Binary => DataType::BinaryView,
        ColumnType::Date => DataType::Date32,
        ColumnType::Time => DataType::Time64(TimeUnit::Microsecond),
        ColumnType::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
        ColumnType::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())),
        ColumnType::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
        ColumnType::List(ref item) => DataType::new_list(arrow_type(item, zone), true),
    }
}

/// The column type that holds an Arrow type's values, if there is one.
pub fn column_type(data_type: &DataType) -> Option<ColumnType> {
    use DataType as D;
    Some(match data_type {
        D::Boolean => ColumnType::Boolean,
        D::Int8 | D::Int16 | D::UInt8 => ColumnType::SmallInt,
        D::Int32 | D::UInt16 => ColumnType::Integer,
        D::Int64 | D::UInt32 => ColumnType::BigInt,
        D::UInt64 => ColumnType::Decimal { precision: 20, scale: 0 },
        D::Float16 | D::Float32 => ColumnType::Real,
        D::Float64 => ColumnType::Double,
        D::Decimal32(p, s) | D::Decimal64(p, s) | D::Decimal128(p, s) | D::Decimal256(p, s) => {
            ColumnType::Decimal { precision: *p, scale: u8::try_from(*s).ok()? }
        }
        D::Null | D::Utf8 | D::LargeUtf8 | D::Utf8View => ColumnType::Text,
        D::Binary | D::LargeBinary | D::BinaryView | D::FixedSizeBinary(_) => ColumnType::Binary,
        D::Date32 | D::Date64 => ColumnType::Date,
        D::Time32(_) | D::Time64(_) => ColumnType::Time,
        D::Timestamp(_, None) => ColumnType::Timestamp,
        D::Timestamp(_, Some(_)) => ColumnType::TimestampTz,
        D::Interval(_) | D::Duration(_) => ColumnType::Interval,
        D::Dictionary(_, values) => column_type(values)?,
        D::List(item) | D::LargeList(item) | D::FixedSizeList(item, _) => {
            ColumnType::List(Box::new(column_type(item.data_type())?))
        }
        _ => return None,
    })
}

pub fn schema<'a>(columns: impl IntoIterator<Item = &'a Column>, zone: &str) -> SchemaRef {
    let fields = columns.into_iter().map(|column| Field::new(&column.name, arrow_type(&column.kind, zone), true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// A batch that has its number of rows even without columns.
pub fn batch_with(schema: &SchemaRef, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(Arc::clone(schema), arrays, &RecordBatchOptions::new().with_row_count(Some(rows)))
}

/// A batch whose columns are known by position alone.
pub fn batch_of(arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<_> = arrays.iter().map(|array| Field::new("", array.data_type().clone(), true)).collect();
    batch_with(&Arc::new(Schema::new(fields)), arrays, rows).map_err(Error::bug)
}

/// A cast that fails where the default one would give NULL.
pub fn strict_cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
}

/// As [`strict_cast`], where dates and zoneless timestamps are on the clock of `zone`. Units must be microseconds.
pub fn cast_in_zone(array: &dyn Array, to: &DataType, zone: Tz) -> Result<ArrayRef, ArrowError> {
    let is_instant = |data_type: &DataType| matches!(data_type, DataType::Timestamp(_, Some(_)));
    let is_wall = |data_type: &DataType| matches!(data_type, DataType::Date32 | DataType::Timestamp(_, None));
    let shift = match (array.data_type(), to) {
        (from, to) if is_wall(from) && is_instant(to) => zone::to_instant,
        (from, to) if is_instant(from) && is_wall(to) => zone::to_wall,
        _ => return strict_cast(array, to),
    };
    let micros = strict_cast(
        array,
        &DataType::Timestamp(TimeUnit::Microsecond, is_instant(array.data_type()).then(|| UTC.into())),
    )?;
    let shifted = micros
        .as_primitive::<TimestampMicrosecondType>()
        .unary::<_, TimestampMicrosecondType>(|micros| shift(&zone, micros));
    strict_cast(&shifted.with_timezone_opt(is_instant(to).then_some(UTC)), to)
}

/// Floats as integers of the same order, and back: the mapping is its own inverse.
#[inline(always)]
pub fn float_order(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// As [`float_order`], for 32 bits.
#[inline]
pub fn real_order(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

/// Whether [`to_ints`] gives the values themselves, and not floats in disguise.
pub fn is_exact(data_type: &DataType) -> bool {
    use DataType as D;
    data_type.is_signed_integer()
        || matches!(data_type, D::Boolean | D::Date32 | D::Time64(_) | D::Timestamp(..) | D::Decimal128(..))
}

/// Whether queries hold values of the type as 64-bit numbers.
pub fn is_number(data_type: &DataType) -> bool {
    is_exact(data_type) || data_type.is_floating()
}

fn native<T: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// The values as integers that sort as they do, if they all fit. NULL's place holds anything.
pub fn to_ints(array: &dyn Array) -> Option<ScalarBuffer<i64>> {
    use DataType as D;
    fn narrowed(array: &dyn Array, values: impl Iterator<Item = Option<i64>>) -> Option<ScalarBuffer<i64>> {
        let mut fits = true;
        let ints = values.enumerate().map(|(row, value)| {
            value.unwrap_or_else(|| {
                fits &= array.is_null(row);
                0
            })
        });
        let ints: Vec<i64> = ints.collect();
        fits.then(|| ints.into())
    }
    Some(match array.data_type() {
        D::Boolean => array.as_boolean().values().iter().map(i64::from).collect(),
        D::Int8 => native::<i8>(array).iter().map(|value| i64::from(*value)).collect(),
        D::Int16 => native::<i16>(array).iter().map(|value| i64::from(*value)).collect(),
        D::Int32 | D::Date32 => native::<i32>(array).iter().map(|value| i64::from(*value)).collect(),
        D::Int64 | D::Time64(_) | D::Timestamp(..) => native(array),
        D::Float32 => native::<i32>(array).iter().map(|bits| i64::from(real_order(*bits))).collect(),
        D::Float64 => native::<i64>(array).iter().map(|bits| float_order(*bits)).collect(),
        D::Decimal128(..) => narrowed(array, native::<i128>(array).iter().map(|value| i64::try_from(*value).ok()))?,
        D::Decimal256(..) => narrowed(array, native::<i256>(array).iter().map(|value| value.to_i64()))?,
        _ => return None,
    })
}

/// The inverse of [`to_ints`].
pub fn from_ints(ints: Vec<i64>, nulls: Option<NullBuffer>, data_type: &DataType) -> Result<ArrayRef> {
    use DataType as D;
    fn mapped<T: ArrowNativeType>(ints: &[i64], convert: impl Fn(i64) -> T) -> Buffer {
        Buffer::from_vec(ints.iter().map(|value| convert(*value)).collect())
    }
    let rows = ints.len();
    let values = match data_type {
        D::Boolean => {
            return Ok(Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(rows, |row| ints[row] != 0), nulls)));
        }
        D::Int8 => mapped(&ints, |value| value as i8),
        D::Int16 => mapped(&ints, |value| value as i16),
        D::Int32 | D::Date32 => mapped(&ints, |value| value as i32),
        D::Int64 | D::Time64(_) | D::Timestamp(..) => Buffer::from_vec(ints),
        D::Float32 => mapped(&ints, |value| real_order(value as i32)),
        D::Float64 => mapped(&ints, float_order),
        D::Decimal128(..) => mapped(&ints, i128::from),
        D::Decimal256(..) => mapped(&ints, i256::from),
        other => return Err(Error::bug(format!("{other} is not stored as integers"))),
    };
    let data = ArrayData::builder(data_type.clone()).len(rows).add_buffer(values).nulls(nulls).build();
    data.map(make_array).map_err(Error::bug)
}

/// Each row's value in a column of dates, times or whole numbers.
pub fn optional_ints(array: &dyn Array) -> Result<impl Iterator<Item = Option<i64>> + use<>> {
    let ints =
        to_ints(array).ok_or_else(|| Error::at_source(format!("a {} value is out of range", array.data_type())))?;
    let nulls = array.nulls().cloned();
    Ok((0..ints.len()).map(move |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| ints[row])))
}

/// A copy that does not keep the text of other rows alive.
pub fn detached(array: ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        _ => array,
    }
}
