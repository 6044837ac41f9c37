//! Scan, filter, many-to-one joins and aggregate as one operator on encoded data, a block at a time.
//!
//! For `SELECT region, sum(revenue) FROM sales JOIN stores USING (store_id) WHERE size > 5 GROUP BY 1`:
//! 1. `stores` is scanned into a table from `store_id` to the code of its region, or to 0 if it is filtered out.
//! 2. For each block of `sales`, `store_id` is unpacked and looked up, and the rows that give 0 are dropped.
//! 3. `revenue` is unpacked and added to an array, at the region's code. Only the few sums are ever decoded.
//!
//! The idea throughout is the *domain*: a small set of values for which each row has a code. A dictionary, a
//! narrow range of integers and a joined table are all domains. Whatever depends on one domain alone is computed
//! once for each of its values, by DataFusion, and then looked up.

mod accumulate;
mod aggregate;
mod compile;
mod cursor;
mod distinct;
mod domain;
mod gather;
mod join;
mod kernels;
mod keys;
mod number;
mod program;
mod test;
mod tree;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::{DFSchema, DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::execute_stream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use self::compile::{Compiler, Environment};
use self::cursor::Cursor;
use self::gather::Gather;
use self::program::Program;
pub(crate) use self::tree::Tree;
use crate::error::own;
use crate::measures::Partial;
use crate::operator::{BatchStream, Operator, Run, Setting, physical};
use crate::rewrite::{Rewriter, Scope};

/// Fewer rows are not worth another thread.
const ROWS_PER_THREAD_MIN: usize = 48 << 10;
const BATCH_ROWS: usize = 8192;

#[derive(Debug)]
pub(crate) enum Output {
    Rows(Vec<Expr>),
    /// `fallback` gives the same groups, for when they outgrow memory or a number outgrows 64 bits.
    Groups {
        partial: Partial,
        fallback: Box<LogicalPlan>,
    },
}

impl Output {
    pub fn exprs(&self) -> Vec<&Expr> {
        match self {
            Self::Rows(exprs) => exprs.iter().collect(),
            Self::Groups { partial, .. } => {
                partial.groups.iter().chain(partial.measures.iter().map(|measure| &measure.argument)).collect()
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Encoded {
    tree: Tree,
    output: Output,
    /// The columns of all tables in the tree.
    schema: Arc<DFSchema>,
}

fn listed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Encoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.output {
            Output::Rows(exprs) => write!(f, "{}, columns=[{}]", self.tree, listed(exprs)),
            Output::Groups { partial, .. } => {
                let measures = listed(partial.measures.iter().map(|measure| measure.expr()));
                write!(f, "{}, groups=[{}], aggregates=[{measures}]", self.tree, listed(&partial.groups))
            }
        }
    }
}

/// What the partitions of one scan share.
struct Scan {
    program: Program,
    columns: gather::Projection,
    next: AtomicUsize,
}

impl Scan {
    /// The batches of the next part of the table, or `None` at its end.
    fn next_batches(&self, setting: &Setting) -> Result<Option<Vec<Result<RecordBatch>>>> {
        // Unfiltered parts are kept small, so that a LIMIT decodes little more than it needs.
        let blocks = if self.program.steps.is_empty() { 8 } else { program::MORSEL_BLOCKS };
        let Some((segment, blocks)) = self.program.morsel(&self.next, blocks) else { return Ok(None) };
        let (mut cursor, mut gather, mut batches) =
            (Cursor::new(&self.program), Gather::new(&self.columns), Vec::new());
        for block in blocks.clone() {
            if cursor.enter(segment, block)? {
                gather.push(&mut cursor)?;
            }
            if gather.len() >= BATCH_ROWS || (block + 1 == blocks.end && gather.len() > 0) {
                let options = RecordBatchOptions::new().with_row_count(Some(gather.len()));
                let arrays = gather.finish(&self.program.segments[segment])?;
                batches.push(
                    RecordBatch::try_new_with_options(Arc::clone(&setting.schema), arrays, &options)
                        .map_err(Into::into),
                );
            }
        }
        Ok(Some(batches))
    }
}

impl Encoded {
    pub fn new(tree: Tree, output: Output, schema: DFSchema) -> Self {
        Self { tree, output, schema: Arc::new(schema) }
    }

    fn environment(&self, setting: &Setting, context: &Arc<TaskContext>) -> Arc<Environment> {
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        Arc::new(Environment {
            schema: Arc::clone(&self.schema),
            setting: setting.clone(),
            context: Arc::clone(context),
            memory,
        })
    }

    async fn prepare_scan(&self, exprs: &[Expr], setting: &Setting, context: &Arc<TaskContext>) -> Result<Scan> {
        let mut compiler = Compiler::start(&self.tree, self.environment(setting, context)).await?;
        let columns = compiler.projection(exprs)?;
        Ok(Scan { program: compiler.finish(), columns, next: AtomicUsize::new(0) })
    }

    async fn groups(
        &self,
        partial: &Partial,
        fallback: &LogicalPlan,
        setting: &Setting,
        context: Arc<TaskContext>,
    ) -> Result<BatchStream> {
        let attempt = async {
            let compiler = Compiler::start(&self.tree, self.environment(setting, &context)).await?;
            aggregate::run(compiler, partial, Arc::clone(&setting.schema)).await
        };
        match attempt.await {
            // DataFusion can spill, and has the last word on which expressions fail.
            Err(error) if own(&error).is_none() => {
                let plan = Rewriter::new(Scope::Scans).rewrite(fallback.clone())?;
                Ok(execute_stream(physical(&plan, &setting.state).await?, context)?.boxed())
            }
            outcome => outcome,
        }
    }
}

impl Operator for Encoded {
    fn name(&self) -> &'static str {
        match self.output {
            Output::Rows(_) => "EncodedScan",
            Output::Groups { .. } => "EncodedAggregate",
        }
    }

    fn estimated_rows(&self) -> usize {
        match &self.output {
            Output::Rows(_) => self.tree.estimated_rows(),
            Output::Groups { partial, .. } => self.tree.estimated_groups(&partial.groups),
        }
    }

    fn partitions(&self, threads: usize) -> usize {
        if matches!(self.output, Output::Rows(_)) {
            (self.tree.table_rows() / ROWS_PER_THREAD_MIN).clamp(1, threads)
        } else {
            1
        }
    }

    fn start(self: Arc<Self>, setting: Setting) -> Run {
        let shared = Arc::new(OnceCell::<Result<Arc<Scan>, Arc<DataFusionError>>>::new());
        Box::new(move |context| {
            let (this, setting, shared) = (Arc::clone(&self), setting.clone(), Arc::clone(&shared));
            let opened = async move {
                let exprs = match &this.output {
                    Output::Groups { partial, fallback } => {
                        return this.groups(partial, fallback, &setting, context).await;
                    }
                    Output::Rows(exprs) => exprs,
                };
                let prepare =
                    || async { this.prepare_scan(exprs, &setting, &context).await.map(Arc::new).map_err(Arc::new) };
                let scan = shared.get_or_init(prepare).await.clone().map_err(DataFusionError::Shared)?;
                let parts = stream::try_unfold((scan, setting), |(scan, setting)| async move {
                    tokio::task::coop::consume_budget().await;
                    Ok::<_, DataFusionError>(
                        scan.next_batches(&setting)?.map(|batches| (stream::iter(batches), (scan, setting))),
                    )
                });
                Ok(parts.try_flatten().boxed())
            };
            stream::once(opened).try_flatten().boxed()
        })
    }
}
