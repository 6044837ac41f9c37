use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::channel::{mpsc, oneshot};
use futures::future::RemoteHandle;
use futures::{FutureExt, SinkExt, Stream, StreamExt};
use tidemill_model::{Error, Result};
use tidemill_sql::Batches;

use crate::threads::Threads;

/// Batches that a query may run ahead of its reader.
const BUFFERED_BATCHES: usize = 4;

/// A query's result, as a stream of Arrow batches. Dropping it stops the query.
#[derive(Debug)]
pub struct Rows {
    schema: SchemaRef,
    batches: mpsc::Receiver<RecordBatch>,
    /// `None` once its outcome has been given.
    task: Option<RemoteHandle<Result<()>>>,
}

impl Rows {
    pub(crate) async fn start(
        threads: &Threads,
        query: impl Future<Output = Result<Batches>> + Send + 'static,
    ) -> Result<Self> {
        let ((mut sender, batches), (planned, schema)) = (mpsc::channel(BUFFERED_BATCHES), oneshot::channel());
        let task = threads.spawn(async move {
            let Batches { schema, mut stream } = query.await?;
            // Waking the reader once, for the first batch, is quicker than waking it for the schema too.
            let mut next = stream.next().await.transpose()?;
            drop(planned.send(schema));
            while let Some(batch) = next {
                next = if sender.send(batch).await.is_ok() { stream.next().await.transpose()? } else { None };
            }
            Ok(())
        })?;
        match schema.await {
            Ok(schema) => Ok(Self { schema, batches, task: Some(task) }),
            Err(_) => Err(task.await.err().unwrap_or_else(|| Error::bug("a query ended before it began"))),
        }
    }

    /// The result's columns, which are known even if it has no rows.
    pub fn schema(&self) -> SchemaRef {
        SchemaRef::clone(&self.schema)
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(batch) = ready!(self.batches.poll_next_unpin(context)) {
            return Poll::Ready(Some(Ok(batch)));
        }
        // The rows count as whole only if the task ended well.
        let Some(task) = &mut self.task else { return Poll::Ready(None) };
        let outcome = ready!(task.poll_unpin(context));
        self.task = None;
        Poll::Ready(outcome.err().map(Err))
    }
}
