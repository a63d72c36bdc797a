//! One connection, with any number of requests in flight.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mightyetl_core::{Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::ber::{self, INTEGER, Reader, SEQUENCE, Writer};
use super::{Reply, Request};

const MOST_REPLY_BYTES: usize = 256 << 20;
/// A server hangs up on a request that it finds too large, and does not say why.
const LARGE_REQUEST_BYTES: usize = 1 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Stream for S {}

type Call = (Request, oneshot::Sender<Reply>);

/// Clones are the same connection, which closes when the last is dropped.
#[derive(Clone)]
pub(in crate::ldap) struct Connection {
    calls: mpsc::UnboundedSender<Call>,
    failure: Arc<OnceLock<Error>>,
}

impl Connection {
    /// It fails if the server is silent for `timeout` while it owes an answer.
    pub(super) fn over(stream: Pin<Box<dyn Stream>>, timeout: Duration) -> Self {
        let (calls, mut queue) = mpsc::unbounded_channel();
        let connection = Self { calls, failure: Arc::default() };
        let failure = connection.failure.clone();
        tokio::spawn(async move {
            // The callers hear of the end only once its cause is there to read.
            let mut owed = Owed::new();
            if let Err(error) = converse(stream, &mut queue, &mut owed, timeout).await {
                _ = failure.set(match owed.values().map(|(_, _, size)| *size).max() {
                    Some(size @ LARGE_REQUEST_BYTES..) => error.context(format!(
                        "a request of {} MiB may be over the server's limit, in OpenLDAP sockbuf_max_incoming_auth",
                        size >> 20
                    )),
                    _ => error,
                });
            }
        });
        connection
    }

    /// Sends the request at once, without waiting to be polled.
    pub(in crate::ldap) fn call(&self, request: Request) -> impl Future<Output = Result<Reply>> + use<> {
        let ((answer, answered), failure) = (oneshot::channel(), self.failure.clone());
        _ = self.calls.send((request, answer));
        async move { answered.await.map_err(|_| failure.get().cloned().unwrap_or_else(|| lost("it was closed"))) }
    }
}

/// By id: the answer so far, who waits for it, and the size of the request.
type Owed = HashMap<u32, (Reply, oneshot::Sender<Reply>, usize)>;

/// Reads while it writes: a server that cannot be rid of its answers takes no more requests.
async fn converse(
    stream: Pin<Box<dyn Stream>>,
    calls: &mut mpsc::UnboundedReceiver<Call>,
    owed: &mut Owed,
    timeout: Duration,
) -> Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (mut input, mut output, mut written, mut is_flushed) = (Vec::new(), Writer::default(), 0, true);
    let (mut id, mut heard, mut taken) = (0, Instant::now(), Vec::new());
    loop {
        input.reserve(16 << 10);
        let unwritten = &output.0[written..];
        let write = async {
            if unwritten.is_empty() {
                writer.flush().await.map(|()| None)
            } else {
                writer.write(unwritten).await.map(Some)
            }
        };
        tokio::select! {
            biased;
            count = calls.recv_many(&mut taken, 1024) => {
                if count == 0 {
                    return Ok(());
                }
                for (request, answer) in taken.drain(..) {
                    id = id % i32::MAX as u32 + 1;
                    let start = output.0.len();
                    request.write(id, &mut output);
                    if owed.is_empty() {
                        heard = Instant::now();
                    }
                    owed.insert(id, (Reply::default(), answer, output.0.len() - start));
                }
                is_flushed = false;
            }
            count = write, if !is_flushed => match count.map_err(lost)? {
                Some(count) => (written, heard) = (written + count, Instant::now()),
                None => (output, written, is_flushed) = (Writer::default(), 0, true),
            },
            count = reader.read_buf(&mut input) => {
                if count.map_err(lost)? == 0 {
                    return Err(lost("the server closed it"));
                }
                heard = Instant::now();
                let used = deliver(&input, owed)?;
                input.drain(..used);
            }
            () = sleep(timeout.saturating_sub(heard.elapsed())), if !owed.is_empty() => {
                return Err(lost(format!("the server was silent for {timeout:?}")));
            }
        }
    }
}

/// Hands on the whole messages at the start of `input`, and returns their size.
fn deliver(input: &[u8], owed: &mut Owed) -> Result<usize> {
    let mut rest = Reader(input);
    while let Some(size) = message_size(rest.0)?
        && size <= rest.0.len()
    {
        let mut message = rest.nested(SEQUENCE)?;
        let id = message.number(INTEGER)?;
        let (reply, ..) = owed.get_mut(&id).ok_or_else(|| lost("the server has ended the session"))?;
        if reply.absorb(message)? {
            let (reply, answer, _) = owed.remove(&id).expect("it was just found");
            _ = answer.send(reply);
        } else if reply.size() > MOST_REPLY_BYTES {
            return Err(too_large());
        }
    }
    Ok(input.len() - rest.0.len())
}

fn message_size(input: &[u8]) -> Result<Option<usize>> {
    if input.first().is_some_and(|&tag| tag != SEQUENCE) {
        return Err(ber::malformed());
    }
    match ber::measure(input)? {
        Some((_, length)) if length > MOST_REPLY_BYTES => Err(too_large()),
        size => Ok(size.map(|(head, length)| head + length)),
    }
}

/// Asks for TLS. It reads no byte past the answer, so nothing that came in clear can pass for encrypted.
pub(super) async fn start_tls(stream: &mut (impl Stream + Unpin)) -> Result<Reply> {
    let (mut output, mut input, mut reply) = (Writer::default(), Vec::new(), Reply::default());
    Request::start_tls().write(1, &mut output);
    stream.write_all(&output.0).await.map_err(lost)?;
    while message_size(&input)? != Some(input.len()) {
        input.push(stream.read_u8().await.map_err(lost)?);
    }
    let mut message = Reader(&input).nested(SEQUENCE)?;
    message.number(INTEGER)?;
    if reply.absorb(message)? { Ok(reply) } else { Err(ber::malformed()) }
}

fn lost(why: impl std::fmt::Display) -> Error {
    Error::transient(format!("the connection to the LDAP server was lost: {why}"))
}

fn too_large() -> Error {
    Error::fatal(format!("the LDAP server's answer is larger than {} MiB", MOST_REPLY_BYTES >> 20))
        .with_remedy("lower the source's `page_size`, or list the `attributes` that you need")
}
