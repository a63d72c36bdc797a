//! A link with its two buffers. All progress is kept in them, so any wait here can be cancelled.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use bytes::{BufMut, BytesMut};
use futures_util::FutureExt;
use mightyetl_core::{Error, Result};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::inbox::Inbox;
use crate::error::{PUBLICATION_REMEDY, ServerMessage, closed, from_io, from_server};
use crate::link::Link;

/// The most that one `fill` reads: little enough to be still in the processor's cache when it is parsed.
const CHUNK: usize = 256 << 10;

pub(super) struct Wire {
    pub(super) link: Link,
    pub(super) inbox: Inbox,
    outbox: BytesMut,
}

impl Wire {
    /// Messages are kept small until the server has proved to be Postgres.
    pub(super) fn new(link: Link) -> Self {
        Self { link, inbox: Inbox::new(CHUNK), outbox: BytesMut::new() }
    }

    /// Waits for bytes, then takes what else has already arrived, up to `most`.
    pub(super) async fn fill(&mut self, most: usize) -> Result<usize> {
        let buffer = self.inbox.room(CHUNK)?;
        let room = most.min(CHUNK).min(buffer.capacity() - buffer.len());
        let mut buffer = buffer.limit(room);
        if self.link.read_buf(&mut buffer).await.map_err(|error| from_io(&error))? == 0 {
            return Err(closed());
        }
        // A failure here shows again in the next call, after the server's last words have been read.
        while buffer.has_remaining_mut() && matches!(self.link.read_buf(&mut buffer).now_or_never(), Some(Ok(1..))) {}
        Ok(room - buffer.remaining_mut())
    }

    /// The next message that is not a notice or a parameter report.
    pub(super) async fn receive(&mut self) -> Result<(u8, &[u8])> {
        let (tag, body) = self.next().await?;
        Ok((tag, self.inbox.body(body)))
    }

    /// The same, with its body as a place in the inbox.
    #[inline]
    pub(super) async fn next(&mut self) -> Result<(u8, Range<usize>)> {
        loop {
            match self.inbox.take()? {
                Some((b'N', body)) => Complaint::parse(self.inbox.body(body)).as_notice()?,
                Some((b'S', _)) => {}
                Some(message) => return Ok(message),
                None => drop(self.fill(CHUNK).await?),
            }
        }
    }

    pub(super) async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let length = self.outbox.len();
        if let Err(error) = write(&mut self.outbox) {
            self.outbox.truncate(length);
            return Err(Error::config(format!("cannot send this text to Postgres: {error}")));
        }
        self.link.write_all_buf(&mut self.outbox).await.map_err(|error| from_io(&error))?;
        self.link.flush().await.map_err(|error| from_io(&error))
    }

    pub(super) async fn terminate(&mut self) -> Result<()> {
        self.send(|out| {
            frontend::terminate(out);
            Ok(())
        })
        .await
    }

    pub(super) async fn discard_until_closed(&mut self) {
        let _ = tokio::io::copy(&mut self.link, &mut tokio::io::sink()).await;
    }
}

/// The body of an ErrorResponse or a NoticeResponse. Before login it comes in the server's own encoding.
pub(super) struct Complaint<'a>(Vec<(u8, Cow<'a, str>)>);

impl<'a> Complaint<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Self {
        let fields = body.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
        Self(fields.map(|(&tag, text)| (tag, String::from_utf8_lossy(text))).collect())
    }

    pub(super) fn fields(&self) -> ServerMessage<'_> {
        let field = |wanted| self.0.iter().find(|(tag, _)| *tag == wanted).map(|(_, text)| &**text);
        ServerMessage {
            code: field(b'C').unwrap_or_default(),
            message: field(b'M').unwrap_or_default(),
            detail: field(b'D'),
            hint: field(b'H'),
            routine: field(b'R'),
        }
    }

    pub(super) fn as_error(&self) -> Error {
        from_server(&self.fields())
    }

    /// Logs it, unless it says that changes are being passed over for want of a publication (Postgres 18+).
    pub(super) fn as_notice(&self) -> Result<()> {
        let fields = self.fields();
        if fields.code == "55000" && fields.routine == Some("LoadPublications") {
            let cause = format!("the publication does not exist at this point of the WAL: {}", fields.message);
            return Err(Error::fatal(cause).with_remedy(PUBLICATION_REMEDY));
        }
        tracing::warn!(code = fields.code, "Postgres says: {}", fields.message);
        Ok(())
    }
}
