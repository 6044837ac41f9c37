//! Holding a query to its deadline.

use futures::{Stream, StreamExt, TryStreamExt};
use tidemill::{Error, ErrorKind, Result};
use tokio::time::{Instant, timeout_at};

pub async fn before<T>(deadline: Instant, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout_at(deadline, work)
        .await
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Cancelled, "the query ran past its timeout")))
}

/// `items`, read by a task of its own. That lets go of the model at the deadline, even if the client has stopped reading.
pub fn relayed<T: Send + 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    deadline: Instant,
) -> impl Stream<Item = Result<T>> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    let task = tokio::spawn(before(deadline, async move {
        let mut items = std::pin::pin!(items);
        loop {
            tokio::select! {
                item = items.try_next() => match item? {
                    Some(item) => drop(sender.send(item).await),
                    None => return Ok(()),
                },
                () = sender.closed() => return Ok(()),
            }
        }
    }));
    let end =
        futures::stream::once(task).filter_map(|ended| async { ended.map_err(Error::bug).flatten().err().map(Err) });
    futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(end)
}
