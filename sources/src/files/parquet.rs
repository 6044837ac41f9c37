//! Parquet files. Row groups whose statistics rule a range out are not read.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use tidemill_model::{Error, Result};
use tidemill_storage::values::{UTC, arrow_type, batch_of, optional_ints};

use super::{Bounds, Content, FileColumn, Wanted};
use crate::arrow_values::{convert, own_type, to_type};
use crate::{Predicate, Sink};

/// The library can panic on a damaged file.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::at_source("the Parquet data is damaged")))
}

fn open(path: &Path) -> Result<(std::fs::File, ArrowReaderMetadata)> {
    let file = std::fs::File::open(path).map_err(Error::at_source)?;
    let plain = guarded(|| ArrowReaderMetadata::load(&file, ArrowReaderOptions::new()).map_err(Error::at_source))?;
    // Asking for the final types spares a cast, and keeps INT96 dates past 2262 from wrapping.
    let leaves = plain.parquet_schema().columns();
    let is_int96 = |name: &str| {
        leaves.iter().any(|leaf| leaf.name() == name && leaf.physical_type() == parquet::basic::Type::INT96)
    };
    let fields = plain.schema().fields().iter().map(|field| {
        let data_type = match field.data_type() {
            DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
            DataType::Timestamp(_, zone) if is_int96(field.name()) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            other => other.clone(),
        };
        Field::clone(field).with_data_type(data_type)
    });
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields.collect::<Vec<_>>())));
    Ok((file, ArrowReaderMetadata::try_new(Arc::clone(plain.metadata()), options).unwrap_or(plain)))
}

/// Each row group's bounds for a column of dates, timestamps or integers.
fn group_bounds(metadata: &ArrowReaderMetadata, place: usize) -> Option<Vec<Option<Bounds>>> {
    let (field, groups) = (metadata.schema().field(place), metadata.metadata().row_groups());
    let kind = Some(own_type(field)).filter(|kind| kind.is_moment() || kind.is_integer())?;
    let statistics = StatisticsConverter::try_new(field.name(), metadata.schema(), metadata.parquet_schema()).ok()?;
    let statistics = statistics.with_missing_null_counts_as_zero(false);
    let ints = |array: ArrayRef| optional_ints(&to_type(&array, &arrow_type(&kind, UTC)).ok()?).ok();
    let (least, greatest) =
        (ints(statistics.row_group_mins(groups).ok()?)?, ints(statistics.row_group_maxes(groups).ok()?)?);
    let nulls = statistics.row_group_null_counts(groups).ok()?;
    Some(least.zip(greatest).zip(&nulls).map(|((min, max), nulls)| Some((min?, max?, nulls != Some(0)))).collect())
}

/// The number of row groups, and the columns.
pub(super) fn examine(path: &Path) -> Result<(u64, Vec<FileColumn>)> {
    let (_, metadata) = open(path)?;
    let columns = metadata.schema().fields().iter().enumerate().map(|(place, field)| {
        let groups = group_bounds(&metadata, place).and_then(|groups| groups.into_iter().collect::<Option<Vec<_>>>());
        let bounds = groups.map(|groups| {
            groups.into_iter().fold((i64::MAX, i64::MIN, false), |a, b| (a.0.min(b.0), a.1.max(b.1), a.2 || b.2))
        });
        let kind = (*field.data_type() != DataType::Null).then(|| own_type(field));
        FileColumn { name: field.name().clone(), content: Content::Typed { kind, bounds } }
    });
    Ok((metadata.metadata().num_row_groups() as u64, columns.collect()))
}

pub(super) fn scan(
    path: &Path,
    groups: Range<u64>,
    filter: &Predicate,
    wanted: &[Wanted<'_>],
    sink: Sink<'_>,
) -> Result<()> {
    let (file, metadata) = open(path)?;
    let fields = metadata.schema().fields();
    if wanted.iter().any(|wanted| wanted.place >= fields.len())
        || groups.end > metadata.metadata().num_row_groups() as u64
    {
        return Err(Error::at_source("the file has changed"));
    }
    let tested = filter.columns();
    let known = wanted
        .iter()
        .filter(|wanted| tested.contains(&wanted.at) && own_type(&fields[wanted.place]) == wanted.column.kind);
    let bounds: Vec<_> = known.filter_map(|wanted| Some((wanted.at, group_bounds(&metadata, wanted.place)?))).collect();
    let needed = |group: &usize| filter.may_pass(&|column| bounds.iter().find(|(at, _)| *at == column)?.1[*group]);
    let groups = (groups.start as usize..groups.end as usize).filter(needed).collect();
    let mut places: Vec<usize> = wanted.iter().map(|wanted| wanted.place).collect();
    places.sort_unstable();
    let mask = ProjectionMask::roots(metadata.parquet_schema(), places.iter().copied());
    let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
    let builder = builder.with_row_groups(groups).with_projection(mask).with_batch_size(crate::BATCH_ROWS);
    let mut batches = guarded(|| builder.build().map_err(Error::at_source))?;
    while let Some(batch) = guarded(|| batches.next().transpose().map_err(Error::at_source))? {
        let arrays = wanted.iter().map(|wanted| {
            convert(
                batch.column(places.partition_point(|place| *place < wanted.place)),
                wanted.column,
                &wanted.spelling,
            )
        });
        sink(batch_of(arrays.collect::<Result<_>>()?, batch.num_rows())?)?;
    }
    Ok(())
}
