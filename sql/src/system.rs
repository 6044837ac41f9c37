//! The tables `system.partitions` and `system.history`, made when a query names them.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, NaiveDate, Utc};
use chrono_tz::Tz;
use datafusion::arrow::array::{
    ArrayRef, Date32Array, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use datafusion::catalog::{MemTable, SchemaProvider, TableProvider};
use datafusion::common::Result;
use tidemill_model::window::Span;
use tidemill_storage::history::{Run, TableReport};
use tidemill_storage::manifest::Partition;
use tidemill_storage::{Store, Version};

use crate::error::external;

pub(crate) const SCHEMA: &str = "system";
const NAMES: [&str; 2] = ["partitions", "history"];

#[derive(Debug)]
pub(crate) struct System {
    pub store: Store,
    pub version: Option<Arc<Version>>,
    pub zone: Tz,
}

/// Makes the columns of a table from its rows.
struct Columns<'a, T> {
    rows: &'a [T],
    zone: Tz,
}

impl<T> Columns<'_, T> {
    fn text(&self, value: impl Fn(&T) -> Option<String>) -> ArrayRef {
        Arc::new(self.rows.iter().map(value).collect::<StringArray>())
    }

    fn count(&self, value: impl Fn(&T) -> Option<u64>) -> ArrayRef {
        Arc::new(self.rows.iter().map(|row| Some(value(row)? as i64)).collect::<Int64Array>())
    }

    fn day(&self, value: impl Fn(&T) -> Option<NaiveDate>) -> ArrayRef {
        Arc::new(self.rows.iter().map(|row| Some(value(row)?.to_epoch_days())).collect::<Date32Array>())
    }

    fn instant(&self, value: impl Fn(&T) -> Option<DateTime<Utc>>) -> ArrayRef {
        let micros = self.rows.iter().map(|row| Some(value(row)?.timestamp_micros()));
        Arc::new(micros.collect::<TimestampMicrosecondArray>().with_timezone(self.zone.name()))
    }
}

struct Listed<'a> {
    table: &'a str,
    mode: &'static str,
    span: Span,
    /// `None` for live rows.
    stored: Option<&'a Partition>,
}

impl System {
    fn partitions(&self) -> Result<Vec<(&'static str, ArrayRef)>> {
        let mut rows = Vec::new();
        for (name, table) in self.version.iter().flat_map(|version| &version.manifest.tables) {
            for partition in table.partitions.iter().filter(|partition| partition.is_listed()) {
                let mode = if table.is_archive(&partition.span) { "archive" } else { "import" };
                rows.push(Listed { table: name, mode, span: partition.span, stored: Some(partition) });
            }
            let live = table.window.map_or(Span::All, |window| Span::Future(window.import_end));
            rows.extend(table.definition.has_live_rows().then_some(Listed {
                table: name,
                mode: "live",
                span: live,
                stored: None,
            }));
        }
        let columns = Columns { rows: &rows, zone: self.zone };
        Ok(vec![
            ("table_name", columns.text(|row| Some(row.table.to_owned()))),
            ("name", columns.text(|row| Some(row.stored.map_or_else(|| "live".to_owned(), |_| row.span.to_string())))),
            ("mode", columns.text(|row| Some(row.mode.to_owned()))),
            ("range_start", columns.day(|row| Some(row.span.dates()?.start))),
            ("range_end", columns.day(|row| Some(row.span.dates()?.end).filter(|end| *end < NaiveDate::MAX))),
            ("row_count", columns.count(|row| row.stored.map(Partition::rows))),
            ("bytes", columns.count(|row| row.stored.map(Partition::bytes))),
            ("refreshed_at", columns.instant(|row| Some(row.stored?.refreshed_at))),
        ])
    }

    fn history(&self) -> Result<Vec<(&'static str, ArrayRef)>> {
        let runs = self.store.history().map_err(external)?;
        let columns = Columns { rows: &runs, zone: self.zone };
        let joined = |parts: Vec<String>| Some(parts.join(" | ")).filter(|text| !text.is_empty());
        let summary = |table: &TableReport| format!("{}: {} ({})", table.table_name, table.action, table.reason);
        Ok(vec![
            ("run_id", columns.count(|run| Some(run.id))),
            ("kind", columns.text(|run| Some(run.kind.clone()))),
            ("status", columns.text(|run| Some(run.status.clone()))),
            ("started_at", columns.instant(|run| Some(run.started_at))),
            (
                "seconds",
                Arc::new(
                    runs.iter().map(|run: &Run| (run.seconds * 1000.0).round() / 1000.0).collect::<Float64Array>(),
                ),
            ),
            ("version", columns.count(|run| run.version)),
            ("rows_read", columns.count(|run| Some(run.tables.iter().map(|table| table.rows_read).sum()))),
            (
                "partitions_changed",
                columns.count(|run| Some(run.tables.iter().map(|table| table.partitions_changed).sum())),
            ),
            ("tables", columns.text(|run| joined(run.tables.iter().map(summary).collect()))),
            ("warnings", columns.text(|run| joined(run.warnings.clone()))),
            ("error", columns.text(|run| run.error.clone())),
        ])
    }
}

#[async_trait]
impl SchemaProvider for System {
    fn table_names(&self) -> Vec<String> {
        NAMES.map(str::to_owned).into()
    }

    fn table_exist(&self, name: &str) -> bool {
        NAMES.contains(&name)
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let columns = match name {
            "partitions" => self.partitions()?,
            "history" => self.history()?,
            _ => return Ok(None),
        };
        let batch =
            RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, array)| (name, array, true)))?;
        Ok(Some(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?)))
    }
}
