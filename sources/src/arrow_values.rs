//! Arrow columns from Parquet files and drivers, as tidemill's types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewBuilder};
use arrow::datatypes::{DataType, Field, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType};
use arrow::json::writer::{EncoderOptions, make_encoder};
use tidemill_model::{Column, ColumnType, Error, Result};
use tidemill_storage::values::{UTC, arrow_type, cast_in_zone, column_type, strict_cast};

use crate::builder::ColumnBuilder;
use crate::text_values::Spelling;

/// Structs and maps are kept as JSON.
pub(crate) fn own_type(field: &Field) -> ColumnType {
    match field.extension_type_name() {
        Some("arrow.uuid") => ColumnType::Text,
        _ => column_type(field.data_type()).unwrap_or(ColumnType::Text),
    }
}

pub(crate) fn to_type(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, arrow::error::ArrowError> {
    match (array.data_type(), to) {
        (from, _) if from == to => Ok(Arc::clone(array)),
        // Arrow rounds towards 1970, which would move an earlier moment into the next day.
        (DataType::Timestamp(TimeUnit::Nanosecond, zone), _) => {
            let micros = array
                .as_primitive::<TimestampNanosecondType>()
                .unary::<_, TimestampMicrosecondType>(|nanos| nanos.div_euclid(1000));
            strict_cast(&micros.with_timezone_opt(zone.clone()), to)
        }
        (DataType::FixedSizeBinary(16), DataType::Utf8View) => {
            let values =
                array.as_fixed_size_binary().iter().map(|bytes| Some(uuid::Uuid::from_slice(bytes?).ok()?.to_string()));
            Ok(Arc::new(values.collect::<arrow::array::StringViewArray>()))
        }
        (from, DataType::Utf8View) if from.is_nested() => {
            let (field, options) =
                (Arc::new(Field::new("", from.clone(), true)), EncoderOptions::default().with_explicit_nulls(true));
            let (mut encoder, mut texts, mut json) =
                (make_encoder(&field, array, &options)?, StringViewBuilder::new(), Vec::new());
            for row in 0..array.len() {
                json.clear();
                texts.append_option(array.is_valid(row).then(|| {
                    encoder.encode(row, &mut json);
                    String::from_utf8_lossy(&json)
                }));
            }
            Ok(Arc::new(texts.finish()))
        }
        _ => strict_cast(array, to),
    }
}

pub(crate) fn convert(array: &ArrayRef, column: &Column, spelling: &Spelling) -> Result<ArrayRef> {
    let failed = |error| Error::at_source(format!("column `{}`: {error}", column.name));
    let target = arrow_type(&column.kind, UTC);
    match (column_type(array.data_type()), &column.kind) {
        (Some(ColumnType::Text), kind) if *kind != ColumnType::Text => {
            let mut builder = ColumnBuilder::new(kind);
            for text in to_type(array, &DataType::Utf8View).map_err(failed)?.as_string_view() {
                let text = text.unwrap_or_default();
                spelling.push(text, &mut builder).map_err(|misfit| misfit.error(column, format_args!("`{text}`")))?;
            }
            builder.finish()
        }
        (Some(own), kind) if own != *kind && own.is_moment() && kind.is_moment() => {
            to_type(array, &arrow_type(&own, UTC))
                .and_then(|own| cast_in_zone(&own, &target, spelling.zone))
                .map_err(failed)
        }
        _ => to_type(array, &target).map_err(failed),
    }
}
