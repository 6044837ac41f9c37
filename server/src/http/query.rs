//! Queries over HTTP. A short result is sent whole, so that an error gets its status. A long one is streamed, and an
//! error then breaks the connection, so that no client takes part of it for all.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::header;
use axum::response::IntoResponse;
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tidemill::service::Asked;
use tidemill::{Error, ErrorKind, FileFormat, Parameter, Result, ResultWriter, Rows};
use tidemill_storage::values::column_type;
use tokio::time::Instant;

use super::{Answer, Api, Caller, json_of};
use crate::limits::REQUEST_BYTES_MAX;
use crate::relay::{before, relayed};

const WHOLE_BYTES_MAX: usize = 1 << 20;
const GRID_ROWS_MAX: usize = 10_000;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Csv,
    Arrow,
    Grid,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    sql: Option<String>,
    question: Option<tidemill::Question>,
    #[serde(default)]
    parameters: Vec<Box<RawValue>>,
    #[serde(default)]
    format: Format,
    #[serde(default)]
    no_cache: bool,
    timeout_seconds: Option<f64>,
}

pub fn described(field: &arrow::datatypes::Field) -> serde_json::Value {
    let kind = column_type(field.data_type()).map_or_else(|| field.data_type().to_string(), |kind| kind.to_string());
    json!({ "name": field.name(), "type": kind, "is_number": field.data_type().is_numeric() })
}

async fn grid(mut rows: Rows, started: Instant) -> Result<serde_json::Value> {
    let columns = Vec::from_iter(rows.schema().fields().iter().map(|field| described(field)));
    let mut texts: Vec<Vec<Option<String>>> = Vec::new();
    while texts.len() <= GRID_ROWS_MAX
        && let Some(batch) = rows.try_next().await?
    {
        let formatters = tidemill_sql::output::formatters(&batch).map_err(Error::bug)?;
        let nulls: Vec<_> = batch.columns().iter().map(|array| array.logical_nulls()).collect();
        for row in 0..batch.num_rows().min(GRID_ROWS_MAX + 1) {
            let values = formatters.iter().zip(&nulls).map(|(text, nulls)| {
                nulls
                    .as_ref()
                    .is_none_or(|nulls| nulls.is_valid(row))
                    .then(|| text.value(row).try_to_string())
                    .transpose()
            });
            texts.push(
                values.collect::<std::result::Result<_, _>>().map_err(|error| Error::new(ErrorKind::Query, error))?,
            );
        }
    }
    let truncated = texts.len() > GRID_ROWS_MAX;
    texts.truncate(GRID_ROWS_MAX);
    Ok(
        json!({ "columns": columns, "rows": texts, "truncated": truncated, "milliseconds": started.elapsed().as_secs_f64() * 1000.0 }),
    )
}

/// A result that is being written.
struct Writing {
    rows: Rows,
    writer: ResultWriter<Vec<u8>>,
}

impl Writing {
    /// The next bytes, and what is left to write after them.
    async fn next(mut self) -> Result<(Vec<u8>, Option<Self>)> {
        let unwritable = |error| Error::new(ErrorKind::Query, error);
        while self.writer.out().len() < WHOLE_BYTES_MAX {
            let Some(batch) = self.rows.try_next().await? else {
                return Ok((self.writer.finish().map_err(unwritable)?, None));
            };
            self.writer.write(&batch).map_err(unwritable)?;
        }
        Ok((std::mem::take(self.writer.out()), Some(self)))
    }
}

async fn respond(rows: Rows, format: Format, started: Instant, deadline: Instant) -> Answer {
    let (format, kind) = match format {
        Format::Grid => return Ok(Json(before(deadline, grid(rows, started)).await?).into_response()),
        Format::Json => (FileFormat::Json, "application/json"),
        Format::Csv => (FileFormat::Csv, "text/csv; charset=utf-8"),
        Format::Arrow => (FileFormat::ArrowStream, "application/vnd.apache.arrow.stream"),
    };
    let writer = ResultWriter::new(Vec::new(), format, &rows.schema()).map_err(Error::bug)?;
    let body = match before(deadline, Writing { rows, writer }.next()).await? {
        (whole, None) => Body::from(whole),
        (first, rest) => {
            let rest = futures::stream::try_unfold(rest, |rest| async {
                let Some(writing) = rest else { return Ok(None) };
                writing.next().await.map(Some)
            });
            Body::from_stream(futures::stream::iter([Ok(first)]).chain(relayed(rest, deadline)))
        }
    };
    Ok(([(header::CONTENT_TYPE, kind)], body).into_response())
}

pub async fn sql(State(api): State<Arc<Api>>, caller: Caller, Path(model): Path<String>, request: Request) -> Answer {
    let question: Question = json_of(request, REQUEST_BYTES_MAX).await?;
    let asked_for = question.timeout_seconds.map(|seconds| Duration::try_from_secs_f64(seconds.min(86_400.0)));
    let timeout = asked_for.transpose().map_err(|_| Error::model("`timeout_seconds` may not be negative"))?;
    let (started, mut asked) = (Instant::now(), Asked::new(&caller.identity, &model));
    let deadline = started + timeout.unwrap_or(api.door.options.query_timeout);
    asked.options.no_cache = question.no_cache;
    let parameters =
        question.parameters.iter().map(|json| Parameter::from_json(json.get())).collect::<Result<Vec<_>>>()?;
    let sql = match (&question.sql, &question.question) {
        (Some(sql), None) => tidemill::bind(sql, &parameters)?,
        (None, Some(measures)) => measures.sql()?,
        _ => return Err(Error::model("give either `sql` or `question`").into()),
    };
    let rows = before(deadline, caller.service.query(&asked, &sql)).await?;
    respond(rows, question.format, started, deadline).await
}
