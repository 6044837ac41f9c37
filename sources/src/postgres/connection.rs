//! One connection, driven by the thread that uses it, so that rows are decoded where they arrive.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tidemill_model::{Cancel, Error, ErrorKind, Result};
use tokio_postgres::{Client, SimpleQueryMessage, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::copy::Decoder;
use super::settings::Settings;
use crate::Sink;
use crate::driver::{Driver, causes};

/// In a long COPY, a reader that has caught up sleeps this long. Else the server would wake it for every 8 kB.
const NAP: Duration = Duration::from_micros(400);

pub(super) struct Connection {
    client: Client,
    driver: Driver,
    tls: MakeRustlsConnect,
    timeout: Duration,
    is_streaming: Arc<AtomicBool>,
}

fn classify(error: &tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        let io = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
        let passes = error.is_closed() || io.is_some_and(|io| io.kind() != std::io::ErrorKind::InvalidData);
        return Error::new(if passes { ErrorKind::Unavailable } else { ErrorKind::Source }, causes(error));
    };
    // Lost connections, conflicts, too many clients, locks and shutdowns.
    let passes = ["08", "40", "53300", "55P03", "57P0"].iter().any(|class| reported.code().code().starts_with(class));
    let hint = reported.hint().map_or(String::new(), |hint| format!(" ({hint})"));
    Error::new(
        if passes { ErrorKind::Unavailable } else { ErrorKind::Source },
        format!("PostgreSQL says: {}{hint}", reported.message()),
    )
}

async fn patiently<T>(
    work: impl Future<Output = Result<T, tokio_postgres::Error>>,
    timeout: Duration,
    cancel: &Cancel,
) -> Result<T> {
    crate::driver::patiently(work, timeout, cancel).await?.map_err(|error| classify(&error))
}

impl Connection {
    pub fn open(settings: &Settings, cancel: &Cancel) -> Result<Self> {
        let is_streaming = Arc::new(AtomicBool::new(false));
        let naps = Arc::clone(&is_streaming);
        let nap = move || {
            if naps.load(Relaxed) {
                std::thread::sleep(NAP);
            }
        };
        let driver = Driver::new(nap)?;
        let (tls, mut failures) = (settings.tls.connector.clone(), Vec::<Error>::new());
        for mode in settings.tls.attempts {
            let mut config = settings.config.clone();
            let connect = async {
                let (client, connection) = config.ssl_mode(*mode).connect(tls.clone()).await?;
                tokio::spawn(connection);
                Ok(client)
            };
            match driver.run(patiently(connect, settings.timeout, cancel)) {
                Ok(client) => return Ok(Self { client, driver, tls, timeout: settings.timeout, is_streaming }),
                Err(error) => {
                    let is_refusal = error.kind() == ErrorKind::Source;
                    failures.push(error);
                    if !is_refusal {
                        break;
                    }
                }
            }
        }
        let kind = failures.first().map_or(ErrorKind::Bug, Error::kind);
        let mut messages: Vec<String> = failures.iter().map(Error::to_string).collect();
        messages.dedup();
        Err(Error::new(kind, format!("cannot connect to {}: {}", settings.address, messages.join("; then "))))
    }

    /// Tells the server to stop a statement that nobody waits for any more.
    fn abandon_on_error<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Stalled)) {
            let token = self.client.cancel_token();
            drop(self.driver.run(async {
                tokio::time::timeout(Duration::from_secs(1), token.cancel_query(self.tls.clone())).await
            }));
        }
        outcome
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T, tokio_postgres::Error>>, cancel: &Cancel) -> Result<T> {
        self.abandon_on_error(self.driver.run(patiently(work, self.timeout, cancel)))
    }

    /// The rows of one or more statements, as text. NULL is empty.
    pub fn rows(&mut self, sql: &str, cancel: &Cancel) -> Result<Vec<Vec<String>>> {
        let messages = self.wait(self.client.simple_query(sql), cancel)?;
        let rows = messages
            .iter()
            .filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
        Ok(rows
            .map(|row| (0..row.len()).map(|at| row.try_get(at).ok().flatten().unwrap_or_default().to_owned()).collect())
            .collect())
    }

    /// Sends the end of the transaction. Its answer is passed over when the connection is next used.
    pub fn ended(self) -> Self {
        self.driver.run(async {
            drop(self.client.batch_execute("ROLLBACK").now_or_never());
            tokio::task::yield_now().await;
        });
        self
    }

    pub fn prepare(&mut self, sql: &str, cancel: &Cancel) -> Result<Statement> {
        self.wait(self.client.prepare(sql), cancel)
    }

    pub fn copy(&mut self, statement: &str, decoder: &mut Decoder, cancel: &Cancel, sink: Sink<'_>) -> Result<()> {
        let mut messages = pin!(self.wait(self.client.copy_out(statement), cancel)?);
        loop {
            let filled = self.driver.run(async {
                loop {
                    let message = match messages.next().now_or_never() {
                        Some(ready) => ready.transpose().map_err(|error| classify(&error))?,
                        None => patiently(messages.next().map(Option::transpose), self.timeout, cancel).await?,
                    };
                    match message {
                        Some(bytes) if decoder.decode(&bytes)? => return Ok(true),
                        Some(_) => {}
                        None => return decoder.check_end().map(|()| false),
                    }
                }
            });
            let has_more = self.abandon_on_error(filled)?;
            self.is_streaming.store(has_more, Relaxed);
            decoder.batch.flush(sink)?;
            if !has_more {
                return Ok(());
            }
        }
    }
}
