//! What is done to each block of one table: how its codes are made, and which rows pass.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use tidemill_storage::SegmentReader;
use tidemill_storage::row_id::RowIdMap;

use super::ROWS_PER_THREAD_MIN;
use super::compile::Environment;
use super::cursor::Cursor;
use super::gather::Projection;
use super::number::Number;
use super::test::Test;

/// The blocks that a thread takes at a time.
pub(super) const MORSEL_BLOCKS: usize = 64;

pub(super) type IntMap<V> = hashbrown::HashMap<i64, V, foldhash::fast::RandomState>;

/// Codes by code, in as few bytes as they need, so that the table stays in cache.
pub(super) enum Table {
    Bytes(Vec<u8>),
    Shorts(Vec<u16>),
    Words(Vec<u32>),
}

/// Runs `$body` with `$entries` as the table's slice.
macro_rules! with_entries {
    ($table:expr, |$entries:ident| $body:expr) => {
        match $table {
            $crate::encoded::program::Table::Bytes($entries) => $body,
            $crate::encoded::program::Table::Shorts($entries) => $body,
            $crate::encoded::program::Table::Words($entries) => $body,
        }
    };
}
pub(super) use with_entries;

impl Table {
    /// Every code is below `codes`.
    pub fn new(entries: impl Iterator<Item = u32>, codes: usize) -> Self {
        match codes {
            ..=0x100 => Self::Bytes(entries.map(|code| code as u8).collect()),
            0x101..=0x1_0000 => Self::Shorts(entries.map(|code| code as u16).collect()),
            _ => Self::Words(entries.collect()),
        }
    }

    /// The entry of all indexes from `first` to `last`, if they have the same.
    #[inline]
    pub fn shared_entry(&self, first: u32, last: u32) -> Option<u32> {
        fn shared<T: Copy + PartialEq + Into<u32>>(entries: &[T]) -> Option<u32> {
            let first = *entries.first()?;
            (entries[entries.len() - 1] == first && entries.iter().all(|entry| *entry == first)).then(|| first.into())
        }
        with_entries!(self, |entries| shared(entries.get(first as usize..=last as usize)?))
    }
}

/// Gives each row a code. Code 0 stands for NULL, or for no match.
pub(super) enum Coder {
    /// `(value - min) / unit + 1`, up to `last`.
    Offset {
        value: Number,
        min: i64,
        unit: i64,
        last: u32,
    },
    /// A dictionary's code, plus the start of its segment's entries.
    Dictionary {
        column: usize,
        starts: Vec<u32>,
    },
    /// An earlier coder's code, looked up.
    Map {
        from: usize,
        table: Table,
    },
    Sparse {
        key: Number,
        codes: IntMap<u32>,
    },
    Hashed {
        key: Projection,
        codes: RowIdMap<u32>,
    },
}

pub(super) struct Step {
    pub test: Test,
    /// Before the test, failed rows are removed if at most this share of the block, in 256ths, still passes.
    pub thin_below: usize,
}

pub(super) struct Program {
    pub segments: Vec<Arc<SegmentReader>>,
    pub coders: Vec<Coder>,
    /// Which coders' codes are worth keeping when rows are removed.
    pub is_kept: Vec<bool>,
    pub steps: Vec<Step>,
    /// Holds the memory of the tables above.
    pub environment: Arc<Environment>,
    /// For each segment, the number of morsels of 8 and of [`MORSEL_BLOCKS`] blocks up to its end.
    pub morsel_ends: [Vec<usize>; 2],
}

/// Consumes the rows that pass, on one thread.
pub(super) trait Sink: Send + 'static {
    fn block(&mut self, cursor: &mut Cursor<'_>) -> Result<()>;

    fn end_morsel(&mut self, _reader: &SegmentReader) -> Result<()> {
        Ok(())
    }
}

impl Program {
    /// The next segment and blocks that no thread has taken. `blocks` is 8 or [`MORSEL_BLOCKS`].
    pub fn morsel(&self, next: &AtomicUsize, blocks: usize) -> Option<(usize, Range<usize>)> {
        let (number, ends) =
            (next.fetch_add(1, Ordering::Relaxed), &self.morsel_ends[usize::from(blocks == MORSEL_BLOCKS)]);
        let segment = ends.partition_point(|end| *end <= number);
        let first = (number - segment.checked_sub(1).map_or(0, |before| ends[before])) * blocks;
        Some((segment, first..self.segments.get(segment)?.blocks().min(first + blocks)))
    }

    pub fn threads(&self) -> usize {
        (crate::table::row_count(&self.segments) / ROWS_PER_THREAD_MIN)
            .clamp(1, self.environment.context.session_config().target_partitions())
    }

    async fn feed<S: Sink>(self: Arc<Self>, next: Arc<AtomicUsize>, mut sink: S) -> Result<S> {
        let mut cursor = Cursor::new(&self);
        while let Some((segment, blocks)) = self.morsel(&next, MORSEL_BLOCKS) {
            for block in blocks {
                if cursor.enter(segment, block)? {
                    sink.block(&mut cursor)?;
                }
            }
            sink.end_morsel(&self.segments[segment])?;
            // Lets other queries run, and this one be cancelled.
            tokio::task::coop::consume_budget().await;
        }
        Ok(sink)
    }

    /// Feeds every block to one of `sinks`, each on a thread of its own.
    pub async fn run<S: Sink>(self: &Arc<Self>, sinks: Vec<S>) -> Result<Vec<S>> {
        let next = Arc::new(AtomicUsize::new(0));
        let is_alone = sinks.len() == 1;
        let feeds = sinks.into_iter().map(|sink| {
            let feed = Arc::clone(self).feed(Arc::clone(&next), sink);
            async move {
                if is_alone {
                    feed.await
                } else {
                    SpawnedTask::spawn(feed)
                        .join_unwind()
                        .await
                        .map_err(Box::new)
                        .map_err(datafusion::error::DataFusionError::ExecutionJoin)?
                }
            }
        });
        futures::future::try_join_all(feeds).await
    }
}
