//! From batches in any order to sorted segments, each of one span, in bounded memory.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{concat, interleave};
use tidemill_model::{Error, Result};
use tidemill_storage::manifest::Segment;
use tidemill_storage::row_id::row_ids;
use tidemill_storage::values::{batch_of, detached, optional_ints};
use tidemill_storage::{SEGMENT_ROWS_MAX, Writer};

use crate::ranges::Router;

/// What one writer holds before it encodes.
pub(crate) const BUFFER_BYTES_MAX: usize = 72 << 20;
/// While more rows are coming, a span with fewer waits for them.
const EARLY_SEGMENT_ROWS_MIN: usize = 32 << 10;

pub(crate) struct SegmentWriter<'a> {
    writer: &'a Writer,
    key: &'a [usize],
    router: &'a Router,
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
    written: Vec<(usize, Segment)>,
}

/// Some rows of the buffered batches.
enum Rows {
    /// A run, counted across the batches.
    Run(std::ops::Range<usize>),
    /// Pairs of batch and row.
    Scattered(Vec<(usize, usize)>),
}

impl<'a> SegmentWriter<'a> {
    pub fn new(writer: &'a Writer, key: &'a [usize], router: &'a Router) -> Self {
        Self { writer, key, router, batches: Vec::new(), rows: 0, bytes: 0, written: Vec::new() }
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if self.rows + batch.num_rows() > SEGMENT_ROWS_MAX || self.bytes > BUFFER_BYTES_MAX {
            self.flush(EARLY_SEGMENT_ROWS_MIN)?;
        }
        self.buffer(batch);
        Ok(())
    }

    fn buffer(&mut self, batch: RecordBatch) {
        self.rows += batch.num_rows();
        self.bytes += batch.get_array_memory_size();
        self.batches.push(batch);
    }

    /// The segments, each with the position of its span.
    pub fn finish(mut self) -> Result<Vec<(usize, Segment)>> {
        self.flush(0)?;
        Ok(self.written)
    }

    /// The buffered rows of each span, in order.
    fn split(&self) -> Result<Vec<(usize, usize, Rows)>> {
        let Some(column) = self.router.column else { return Ok(vec![(0, self.rows, Rows::Run(0..self.rows))]) };
        // NULL sorts last.
        let mut order: Vec<(bool, i64, u32, u32)> = Vec::with_capacity(self.rows);
        for (at, batch) in self.batches.iter().enumerate() {
            let values = optional_ints(batch.column(column))?.zip(0..);
            order.extend(values.map(|(value, row)| (value.is_none(), value.unwrap_or(0), at as u32, row)));
        }
        let is_sorted = order.is_sorted();
        if !is_sorted {
            order.sort_unstable();
        }
        let span = |(is_null, value, ..): &(bool, i64, u32, u32)| {
            (*is_null, self.router.nearest((!is_null).then_some(*value)))
        };
        let (mut parts, mut start) = (Vec::<(usize, std::ops::Range<usize>)>::new(), 0);
        while let Some(first) = order.get(start).map(span) {
            let end = start + order[start..].partition_point(|row| span(row) == first);
            match parts.last_mut().filter(|(last, _)| *last == first.1) {
                Some((_, rows)) => rows.end = end,
                None => parts.push((first.1, start..end)),
            }
            start = end;
        }
        let scattered = |run: std::ops::Range<usize>| {
            Rows::Scattered(order[run].iter().map(|(.., batch, row)| (*batch as usize, *row as usize)).collect())
        };
        Ok(parts
            .into_iter()
            .map(|(span, run)| (span, run.len(), if is_sorted { Rows::Run(run) } else { scattered(run) }))
            .collect())
    }

    fn gather(batches: &[RecordBatch], column: usize, rows: &Rows) -> Result<ArrayRef> {
        match rows {
            Rows::Scattered(rows) => {
                interleave(&batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>(), rows)
            }
            Rows::Run(run) => {
                let mut end = 0;
                let slices = batches.iter().filter_map(|batch| {
                    let start = end;
                    end += batch.num_rows();
                    let shared = run.start.max(start)..run.end.min(end);
                    (!shared.is_empty()).then(|| batch.column(column).slice(shared.start - start, shared.len()))
                });
                concat(&slices.collect::<Vec<_>>().iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())
            }
        }
        .map_err(Error::bug)
    }

    fn flush(&mut self, rows_min: usize) -> Result<()> {
        if self.rows == 0 {
            return Ok(());
        }
        let writer = self.writer;
        writer.writes.pass(|| self.encode(rows_min))
    }

    fn encode(&mut self, rows_min: usize) -> Result<()> {
        let parts = self.split()?;
        let mut may_wait = std::mem::take(&mut self.rows) / 4;
        let batches = std::mem::take(&mut self.batches);
        self.bytes = 0;
        for (span, count, rows) in parts {
            let column = |column: usize| Self::gather(&batches, column, &rows);
            let columns = (0..batches[0].num_columns()).map(column);
            if count < rows_min.min(may_wait) {
                may_wait -= count;
                self.buffer(batch_of(columns.map(|array| array.map(detached)).collect::<Result<_>>()?, count)?);
                continue;
            }
            let key_columns = self.key.iter().map(|key| column(*key)).collect::<Result<Vec<_>>>()?;
            let keys = (!self.key.is_empty()).then(|| row_ids(&key_columns)).transpose()?;
            self.written.push((span, Segment::encode(columns, keys.as_deref(), |bytes| self.writer.keep(bytes))?));
        }
        Ok(())
    }
}
