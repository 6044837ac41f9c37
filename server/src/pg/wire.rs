//! The two halves of a connection, each with its buffer. A read or a write that is dropped loses nothing.

use bytes::BytesMut;
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::failure::{Failure, LIMIT, LOST, Outcome};
use crate::door::Stream;
use crate::limits::REQUEST_BYTES_MAX;

const READ_BYTES: usize = 8 << 10;
const BEFORE_LOGIN_BYTES_MAX: usize = 16 << 10;
/// An idle connection gives back a buffer that has grown past this.
const KEPT_BYTES_MAX: usize = 64 << 10;

pub struct Input {
    reader: ReadHalf<Stream>,
    buffer: BytesMut,
    pub context: DecodeContext,
}

pub struct Output {
    writer: WriteHalf<Stream>,
    pub buffer: BytesMut,
    sent: usize,
}

/// `read` is what has been taken from the stream already.
pub fn halves(stream: Stream, read: &[u8]) -> (Input, Output) {
    let ((reader, writer), mut context) = (tokio::io::split(stream), DecodeContext::default());
    (context.awaiting_frontend_ssl, context.authentication_in_progress) = (false, true);
    (Input { reader, buffer: read.into(), context }, Output { writer, buffer: BytesMut::new(), sent: 0 })
}

impl Input {
    async fn fill(&mut self) -> Outcome {
        self.buffer.reserve(READ_BYTES);
        if self.reader.read_buf(&mut self.buffer).await? == 0 {
            Err(Failure::new(LOST, "the client has gone"))
        } else {
            Ok(())
        }
    }

    pub async fn next(&mut self) -> Outcome<PgWireFrontendMessage> {
        let limit = if self.context.authentication_in_progress { BEFORE_LOGIN_BYTES_MAX } else { REQUEST_BYTES_MAX };
        loop {
            let length =
                self.buffer.get(usize::from(!self.context.awaiting_frontend_startup)..).and_then(<[u8]>::first_chunk);
            if length.is_some_and(|length| u32::from_be_bytes(*length) as usize > limit) {
                return Err(Failure::new(LIMIT, format!("a message may be {} KB long", limit >> 10)));
            }
            if let Some(message) = PgWireFrontendMessage::decode(&mut self.buffer, &self.context)? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }

    /// Reads ahead while a query runs, and ends only if the client goes.
    pub async fn lost(&mut self) -> Failure {
        while self.buffer.len() < REQUEST_BYTES_MAX {
            if let Err(failure) = self.fill().await {
                return failure;
            }
        }
        std::future::pending().await
    }
}

impl Output {
    pub fn send(&mut self, message: impl Message) -> Outcome {
        Ok(message.encode(&mut self.buffer)?)
    }

    pub async fn flush(&mut self) -> Outcome {
        while self.sent < self.buffer.len() {
            match self.writer.write(&self.buffer[self.sent..]).await? {
                0 => return Err(Failure::new(LOST, "the client has gone")),
                count => self.sent += count,
            }
        }
        self.sent = 0;
        self.buffer.clear();
        Ok(self.writer.flush().await?)
    }

    pub fn shrink(&mut self) {
        if self.buffer.is_empty() && self.buffer.capacity() > KEPT_BYTES_MAX {
            self.buffer = BytesMut::new();
        }
    }

    /// Tells the client why the connection ends, if it still listens.
    pub async fn close(mut self, failure: &Failure) {
        if failure.code != LOST && self.send(failure.response("FATAL")).is_ok() {
            drop(tokio::time::timeout(std::time::Duration::from_secs(1), self.flush()).await);
        }
    }
}
