//! A result that is being sent, perhaps a few rows at a time.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use chrono_tz::Tz;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use pgwire::messages::data::{FieldDescription, RowDescription};
use tidemill_model::ColumnType;

use super::encode::{Encoder, data_row};
use super::failure::{Failure, Outcome, UNSUPPORTED};
use super::types::{Described, described, sent_as};
use super::wire::Output;

/// In the metadata of a text column that the ODBC driver must know as an `int2vector`.
pub const VECTOR_MARK: &str = "int2vector";
const VECTOR_OID: u32 = 22;
const FLUSHED_BYTES: usize = 128 << 10;

/// A result's columns.
#[derive(Clone)]
pub struct Heading {
    names: Vec<String>,
    kinds: Vec<ColumnType>,
    is_vector: Vec<bool>,
}

/// For each column or parameter, or one for all, or none for text throughout.
#[derive(Clone, Default)]
pub struct Formats(pub Vec<i16>);

impl Formats {
    pub fn is_binary(&self, at: usize) -> bool {
        self.0.get(if self.0.len() == 1 { 0 } else { at }) == Some(&1)
    }
}

impl Heading {
    pub fn of(schema: &Schema) -> Self {
        let (names, kinds) =
            schema.fields().iter().map(|field| (field.name().replace('\0', ""), sent_as(field.data_type()))).unzip();
        Self {
            names,
            kinds,
            is_vector: schema.fields().iter().map(|field| field.metadata().contains_key(VECTOR_MARK)).collect(),
        }
    }

    pub fn description(&self, formats: &Formats) -> RowDescription {
        let field = |(at, (name, kind)): (usize, (&String, _))| {
            let Described { oid, size, modifier } = described(kind);
            let oid = if self.is_vector[at] && !formats.is_binary(at) { VECTOR_OID } else { oid };
            FieldDescription::new(name.clone(), 0, 0, oid, size, modifier, formats.is_binary(at).into())
        };
        RowDescription::new(self.names.iter().zip(&self.kinds).enumerate().map(field).collect())
    }
}

pub struct Cursor {
    pub heading: Heading,
    batches: std::sync::Mutex<BoxStream<'static, tidemill::Result<RecordBatch>>>,
    /// The rows of the last batch that have not been sent.
    rest: Option<RecordBatch>,
    zone: Tz,
    /// Sending failed or was stopped midway.
    pub is_broken: bool,
}

impl Cursor {
    pub fn new(
        schema: &Schema,
        batches: impl futures::Stream<Item = tidemill::Result<RecordBatch>> + Send + 'static,
        zone: Tz,
    ) -> Self {
        Self {
            heading: Heading::of(schema),
            batches: batches.fuse().boxed().into(),
            rest: None,
            zone,
            is_broken: false,
        }
    }

    pub fn of(batch: RecordBatch, zone: Tz) -> Self {
        Self::new(&batch.schema(), futures::stream::iter([Ok(batch)]), zone)
    }

    /// Sends the rows as the client was told that they would be. A new version of the model may have other columns.
    pub fn conform(&mut self, told: &Heading) -> Outcome {
        let fits = |(own, told): (&ColumnType, &ColumnType)| {
            let is_widened =
                own.is_integer() && (*told == ColumnType::BigInt || matches!(told, ColumnType::Decimal { .. }));
            described(own).oid == described(told).oid || is_widened || *told == ColumnType::Text
        };
        if self.heading.kinds.len() != told.kinds.len() || !self.heading.kinds.iter().zip(&told.kinds).all(fits) {
            return Err(Failure::new(UNSUPPORTED, "cached plan must not change result type"));
        }
        self.heading = told.clone();
        Ok(())
    }

    /// Sends up to `limit` rows. Returns how many, and whether those were the last.
    pub async fn send(&mut self, output: &mut Output, formats: &Formats, limit: usize) -> Outcome<(usize, bool)> {
        self.is_broken = true;
        self.send_rows(output, formats, limit).await.inspect(|_| self.is_broken = false)
    }

    async fn send_rows(&mut self, output: &mut Output, formats: &Formats, limit: usize) -> Outcome<(usize, bool)> {
        let (mut sent, batches) = (0, self.batches.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner));
        while sent < limit {
            let Some(batch) = (if let Some(rest) = self.rest.take() { Some(rest) } else { batches.try_next().await? })
            else {
                return Ok((sent, true));
            };
            let count = batch.num_rows().min(limit - sent);
            self.rest = (count < batch.num_rows()).then(|| batch.slice(count, batch.num_rows() - count));
            let columns =
                Encoder::all(&batch.slice(0, count), &self.heading.kinds, |at| formats.is_binary(at), self.zone)?;
            for row in 0..count {
                data_row(&columns, row, &mut output.buffer);
                if output.buffer.len() >= FLUSHED_BYTES {
                    output.flush().await?;
                }
            }
            sent += count;
        }
        Ok((sent, false))
    }
}
