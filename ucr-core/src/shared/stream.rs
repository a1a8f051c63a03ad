//! A byte stream for tokio, made of messages in a tag space of its own.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll, ready};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::executor::Executor;
use super::transfer::Lent;
use super::{SharedEndpoint, SharedRequest, SharedTransfer};
use crate::proto::id::Space;
use crate::{Endpoint, Error, ErrorKind, Match, Received, Request, Result};

/// The most bytes in one message. An empty message is the end of the stream, and tags count them.
const CHUNK: usize = 128 << 10;
/// Messages under way in each direction: enough to hide the hop to the progress thread.
const DEPTH: usize = 4;

/// An endpoint as a stream of bytes, with [`AsyncRead`] and [`AsyncWrite`], like a TCP stream.
///
/// Both sides make one stream of their endpoint. A connection carries no second one: that fails
/// every read and write, and leaves the first alone. For more, use [`listen`] and [`dial`], which make
/// a new connection each time. A stream's bytes never match the application's receives.
///
/// Writes wait when the peer does not read. `shutdown` ends this direction, and the peer then reads
/// the end of the stream; a peer that dies gives an error instead. Dropping the stream closes the
/// endpoint, and a peer that does not read the rest within `UCR_CLOSE_TIMEOUT` gets an error too.
///
/// ```
/// # use ucr_core as ucr;
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # tokio::runtime::Runtime::new()?.block_on(async {
/// let context = ucr::Context::new()?;
/// let (left, right) = (ucr::SharedWorker::spawn(&context)?, ucr::SharedWorker::spawn(&context)?);
/// let mut writer = ucr::ByteStream::new(left.connect(right.address()).await?);
/// let mut reader = ucr::ByteStream::new(right.connect(left.address()).await?);
///
/// writer.write_all(b"hello").await?;
/// writer.shutdown().await?;
/// let mut text = String::new();
/// reader.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// [`listen`]: crate::SharedWorker::listen
/// [`dial`]: crate::SharedWorker::dial
pub struct ByteStream {
    reader: Reader,
    writer: Writer,
}

impl ByteStream {
    /// Takes over the endpoint.
    pub fn new(endpoint: SharedEndpoint) -> Self {
        let claim = Claim { endpoint, granted: Arc::default() };
        let claiming = Some(claim.with(|_, _| ()));
        let mut reader = Reader {
            claim: claim.clone(),
            posted: VecDeque::new(),
            next_tag: 0,
            chunk: Vec::new(),
            taken: 0,
            end: None,
        };
        for _ in 0..DEPTH {
            reader.post(Vec::with_capacity(CHUNK));
        }
        let writer = Writer {
            claim,
            claiming,
            sending: VecDeque::new(),
            next_tag: 0,
            flush: None,
            ended: false,
            failure: None,
        };
        Self { reader, writer }
    }

    /// The endpoint, which still carries messages and one-sided operations.
    pub fn endpoint(&self) -> &SharedEndpoint {
        &self.writer.claim.endpoint
    }
}

/// An endpoint, and whether this stream is the one that it carries. The first command finds out.
#[derive(Clone)]
struct Claim {
    endpoint: SharedEndpoint,
    granted: Arc<OnceLock<Result<()>>>,
}

impl Claim {
    fn checker(&self) -> impl FnOnce(&Endpoint) -> Result<()> + use<> {
        let granted = self.granted.clone();
        move |endpoint| granted.get_or_init(|| endpoint.claim_stream()).clone()
    }

    fn with(&self, call: fn(&Executor, &Endpoint)) -> SharedRequest<()> {
        let check = self.checker();
        self.endpoint
            .endpoint
            .call(move |executor, endpoint| check(endpoint).map(|()| call(executor, endpoint)))
    }

    /// Starts an operation on the endpoint, in the streams' tag space.
    fn transfer<T: Send + 'static>(
        &self,
        chunk: Vec<u8>,
        start: impl FnOnce(&Endpoint, Lent<Vec<u8>>) -> Request<T, Lent<Vec<u8>>> + Send + 'static,
    ) -> SharedTransfer<T, Vec<u8>> {
        let check = self.checker();
        self.endpoint.endpoint.transfer(chunk, |endpoint, lent| match check(endpoint) {
            Ok(()) => start(&endpoint.in_space(Space::Stream), lent),
            Err(error) => Request::failed(error, lent),
        })
    }
}

struct Reader {
    claim: Claim,
    posted: VecDeque<SharedTransfer<Received, Vec<u8>>>,
    next_tag: u64,
    chunk: Vec<u8>,
    taken: usize,
    end: Option<Result<()>>,
}

impl Reader {
    fn post(&mut self, buffer: Vec<u8>) {
        let tag = self.next_tag;
        self.next_tag += 1;
        self.posted.push_back(self.claim.transfer(buffer, move |endpoint, lent| {
            endpoint.worker().irecv(Match::tag(tag).from(endpoint), lent)
        }));
    }

    fn poll_read(&mut self, cx: &mut task::Context<'_>, out: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        if self.chunk.is_empty() && self.end.is_none() && out.remaining() > 0 {
            let (result, chunk) = ready!(Pin::new(&mut self.posted[0]).poll(cx));
            self.posted.pop_front();
            match result {
                Ok(received) if received.len > 0 => (self.chunk, self.taken) = (chunk, 0),
                end => self.end = Some(end.map(drop)),
            }
        }
        if self.chunk.is_empty() {
            return Poll::Ready(self.end.clone().unwrap_or(Ok(())));
        }
        let len = out.remaining().min(self.chunk.len() - self.taken);
        out.put_slice(&self.chunk[self.taken..][..len]);
        self.taken += len;
        if self.taken == self.chunk.len() {
            let spent = std::mem::take(&mut self.chunk);
            self.post(spent);
        }
        Poll::Ready(Ok(()))
    }
}

struct Writer {
    claim: Claim,
    /// The request that makes this the endpoint's one stream. No write is accepted until it has ended.
    claiming: Option<SharedRequest<()>>,
    sending: VecDeque<SharedTransfer<(), Vec<u8>>>,
    next_tag: u64,
    flush: Option<SharedRequest<()>>,
    ended: bool,
    /// Kept, because bytes written after a lost chunk would leave a hole in the stream.
    failure: Option<Error>,
}

impl Writer {
    fn send(&mut self, chunk: Vec<u8>) {
        self.flush = None;
        let tag = self.next_tag;
        self.next_tag += 1;
        self.sending
            .push_back(self.claim.transfer(chunk, move |endpoint, lent| endpoint.isend(tag, lent)));
    }

    fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) && self.failure.is_none() {
            self.send(Vec::new());
        }
    }

    /// Ready when at most `limit` chunks are still under way.
    fn poll_drain(&mut self, cx: &mut task::Context<'_>, limit: usize) -> Poll<Result<()>> {
        if let Some(claiming) = &mut self.claiming {
            self.failure = ready!(Pin::new(claiming).poll(cx)).err();
            self.claiming = None;
        }
        while self.failure.is_none() && self.sending.len() > limit {
            self.failure = ready!(Pin::new(&mut self.sending[0]).poll(cx)).0.err();
            self.sending.pop_front();
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), Err))
    }

    fn poll_write(&mut self, cx: &mut task::Context<'_>, data: &[u8]) -> Poll<Result<usize>> {
        if self.ended {
            return Poll::Ready(Err(Error::new(ErrorKind::Closed, "the stream was shut down")));
        }
        ready!(self.poll_drain(cx, DEPTH - 1))?;
        let len = data.len().min(CHUNK);
        if len > 0 {
            self.send(data[..len].to_vec());
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_drain(cx, 0))?;
        let flush = self.flush.get_or_insert_with(|| self.claim.endpoint.flush());
        let result = ready!(Pin::new(flush).poll(cx));
        self.flush = None;
        Poll::Ready(result)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end();
        drop(self.claim.with(close));
    }
}

/// Closes the endpoint of a dropped stream, and then discards the chunks that were not read. No
/// receive can match those any more, so the worker would keep them and their peer for good.
fn close(executor: &Executor, endpoint: &Endpoint) {
    drop(endpoint.iclose());
    let stream = endpoint.in_space(Space::Stream);
    executor.watch(executor.queue.new_id(), endpoint.closed(), move |_, _, (), _| {
        while let Ok(Some(_unread)) = stream.worker().take(Match::any().from(&stream)) {}
    });
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.reader.poll_read(cx, out).map_err(io::Error::from)
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer.poll_write(cx, data).map_err(io::Error::from)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_flush(cx).map_err(io::Error::from)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.writer.end();
        self.poll_flush(cx)
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(self.endpoint()).finish()
    }
}
