//! Posting by token, with one queue of completions, built on ucr's callbacks and requests.
//!
//! Whatever those cannot do in place goes through a `Vec`. Nothing here buffers a large send or
//! works for a worker whose thread computes.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Deref;
use std::rc::Rc;
use std::{fmt, slice};

use ucr::{Address, ErrorKind, Lanes};

use crate::status::Failure;

/// Odd, so that a datatype is cut inside its elements as a lane would cut it.
const PACK_BYTES: usize = 8191;

pub struct Error(ErrorKind, String);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl From<ucr::Error> for Error {
    fn from(error: ucr::Error) -> Self {
        Self(error.kind(), error.to_string())
    }
}

impl From<ucr::Error> for Failure {
    fn from(error: ucr::Error) -> Self {
        Error::from(error).into()
    }
}

macro_rules! deref {
    ($($wrapper:ident => $target:ty,)*) => {$(
        impl Deref for $wrapper {
            type Target = $target;

            fn deref(&self) -> &$target {
                &self.0
            }
        }
    )*};
}

deref! { Config => ucr::Config, Context => ucr::Context, Worker => ucr::Worker, }

#[derive(Clone)]
pub struct Config(ucr::Config);

impl Config {
    pub fn from_env() -> Result<Self> {
        Ok(Self(ucr::Config::from_env()?))
    }

    pub fn set(self, name: &str, value: &str) -> Result<Self> {
        Ok(if name == "SERVICE_THREAD" { self } else { Self(self.0.set(name, value)?) })
    }
}

pub struct Context(ucr::Context);

impl Context {
    pub fn with_config(config: Config) -> Result<Self> {
        Ok(Self(ucr::Context::with_config(config.0)?))
    }

    pub fn worker(&self) -> Result<Worker> {
        Ok(Worker(self.0.worker()?, Rc::default()))
    }
}

pub struct Portable<T>(T);

impl<T> Portable<T> {
    /// # Safety
    /// `handles` holds all handles of one worker, and threads take turns on it.
    pub unsafe fn new(handles: T) -> Self {
        Self(handles)
    }
}

impl<T> Deref for Portable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub trait Pack {
    fn pack(&mut self, offset: usize, out: &mut [u8]);
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

pub enum Data {
    Contiguous(*mut u8, usize),
    Scattered(Vec<(*mut u8, usize)>),
    Packed(usize, Box<dyn Pack>),
}

impl Data {
    pub fn contiguous(start: *mut u8, len: usize) -> Self {
        Self::Contiguous(start, len)
    }

    pub fn scattered(parts: impl Iterator<Item = (*mut u8, usize)>) -> Self {
        Self::Scattered(parts.collect())
    }

    pub fn packed(len: usize, pack: Box<dyn Pack>) -> Self {
        Self::Packed(len, pack)
    }

    /// # Safety
    /// The memory is readable.
    unsafe fn gather(self) -> Vec<u8> {
        // SAFETY: passed on to the caller.
        let part = |(start, len): (*mut u8, usize)| unsafe { slice::from_raw_parts(start, len) };
        match self {
            Self::Contiguous(start, len) => part((start, len)).to_vec(),
            Self::Scattered(parts) => parts.into_iter().flat_map(part).copied().collect(),
            Self::Packed(len, mut pack) => {
                let mut bytes = vec![0; len];
                for (index, piece) in bytes.chunks_mut(PACK_BYTES).enumerate() {
                    pack.pack(index * PACK_BYTES, piece);
                }
                bytes
            }
        }
    }

    /// # Safety
    /// The memory is writable.
    unsafe fn scatter(self, message: &[u8]) -> Result<()> {
        let mut rest = message;
        let mut take = |room: usize| rest.split_off(..room.min(rest.len())).unwrap_or_default();
        let store = |(start, len): (*mut u8, usize)| {
            let bytes = take(len);
            // SAFETY: the part is writable, and `bytes` is no longer than it.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        };
        match self {
            Self::Contiguous(start, len) => [(start, len)].into_iter().for_each(store),
            Self::Scattered(parts) => parts.into_iter().for_each(store),
            Self::Packed(len, mut pack) => pack.unpack(0, take(len)),
        }
        let truncated = || Error(ErrorKind::Truncated { len: message.len() }, "truncated".into());
        rest.is_empty().then_some(()).ok_or_else(truncated)
    }
}

#[derive(Clone, Copy)]
pub struct Match(u64, u64);

impl Match {
    pub fn masked(tag: u64, mask: u64) -> Self {
        Self(tag, mask)
    }

    fn get(self) -> ucr::Match {
        ucr::Match::masked(self.0, self.1)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Received {
    pub tag: u64,
    pub len: usize,
}

impl From<ucr::Received> for Received {
    fn from(received: ucr::Received) -> Self {
        Self { tag: received.tag, len: received.len }
    }
}

#[derive(Clone, Copy)]
pub enum SendMode {
    Standard,
    Buffered,
    Synchronous,
}

#[derive(Clone, Copy)]
pub enum RawRequest {
    Called(ucr::RawRequest),
    Polled(u64),
}

pub enum Posted {
    Done(Received),
    Pending(RawRequest),
}

pub struct Completion {
    pub token: u64,
    pub received: Received,
    pub result: Result<()>,
}

type Ending = (Received, Result<()>);

/// A request, which has no callback and so is looked at after each progress.
trait Polled {
    fn is_done(&self) -> bool;
    fn cancel(&self);
    fn end(self: Box<Self>) -> Ending;
}

impl<T, B, F: FnOnce(T, B) -> Ending> Polled for (ucr::Request<T, B>, F) {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn end(self: Box<Self>) -> Ending {
        match self.0.wait() {
            (Ok(value), buffer) => (self.1)(value, buffer),
            (Err(error), _) => (Received::default(), Err(error.into())),
        }
    }
}

#[derive(Default)]
struct Queues {
    /// Shared apart, since ucr keeps the callbacks that fill it and `polled` keeps ucr.
    done: Rc<RefCell<VecDeque<Completion>>>,
    polled: RefCell<Vec<(u64, Box<dyn Polled>)>>,
}

impl Queues {
    fn completer(&self, token: u64) -> impl FnOnce(Ending) + use<> {
        let done = self.done.clone();
        move |(received, result)| {
            done.borrow_mut().push_back(Completion { token, received, result })
        }
    }

    /// An operation that has succeeded within its call gives no completion.
    fn posted(&self, token: u64, raw: RawRequest) -> Posted {
        let mut done = self.done.borrow_mut();
        let last = done.pop_back_if(|last| last.token == token && last.result.is_ok());
        last.map_or(Posted::Pending(raw), |last| Posted::Done(last.received))
    }

    fn watch(&self, token: u64, request: Box<dyn Polled>) -> Posted {
        if request.is_done() {
            self.completer(token)(request.end());
        } else {
            self.polled.borrow_mut().push((token, request));
        }
        self.posted(token, RawRequest::Polled(token))
    }

    fn watch_send<B: 'static>(&self, token: u64, request: ucr::Request<(), B>) -> Posted {
        self.watch(token, Box::new((request, |(), _| (Received::default(), Ok(())))))
    }

    /// # Safety
    /// The memory stays writable until the completion.
    unsafe fn watch_recv(
        &self,
        token: u64,
        request: ucr::Request<ucr::Received, Vec<u8>>,
        data: Data,
    ) -> Posted {
        // SAFETY: passed on to the caller.
        let end =
            |received, bytes: Vec<u8>| (Received::from(received), unsafe { data.scatter(&bytes) });
        self.watch(token, Box::new((request, end)))
    }
}

#[derive(Clone)]
pub struct Worker(ucr::Worker, Rc<Queues>);

impl Worker {
    pub fn connect_lazily(&self, address: &Address) -> Result<Endpoint> {
        Ok(Endpoint { worker: self.clone(), address: address.clone(), dialled: OnceCell::new() })
    }

    pub fn progress(&self) -> Result<bool> {
        let worked = self.0.progress()?;
        let mut polled = self.1.polled.borrow_mut();
        for (token, request) in polled.extract_if(.., |(_, request)| request.is_done()) {
            self.1.completer(token)(request.end());
        }
        Ok(worked)
    }

    pub fn next_completion(&self) -> Option<Completion> {
        self.1.done.borrow_mut().pop_front()
    }

    /// # Safety
    /// The memory stays writable until the completion.
    pub unsafe fn post_recv(&self, filter: Match, data: Data, token: u64) -> Result<Posted> {
        // A truncated raw receive does not tell the tag, so the filter has to.
        let (Match(tag, u64::MAX), &Data::Contiguous(start, len)) = (filter, &data) else {
            // SAFETY: passed on to the caller.
            return Ok(unsafe { self.1.watch_recv(token, self.0.irecv_vec(filter.get()), data) });
        };
        let complete = self.1.completer(token);
        let callback = move |result: ucr::Result<ucr::Received>| {
            let len = match result.as_ref().map_err(ucr::Error::kind) {
                Ok(received) => received.len,
                Err(ErrorKind::Truncated { len }) => len,
                Err(_) => 0,
            };
            complete((Received { tag, len }, result.map(drop).map_err(Error::from)));
        };
        // SAFETY: passed on to the caller.
        let raw = unsafe { self.0.recv_raw(filter.get(), start, len, callback) };
        Ok(self.1.posted(token, RawRequest::Called(raw)))
    }

    pub fn peek(&self, filter: Match) -> Result<Option<Received>> {
        Ok(self.0.probe(filter.get())?.map(Received::from))
    }

    pub fn take(&self, filter: Match) -> Result<Option<Message>> {
        Ok(self.0.claim(filter.get())?.map(|message| Message(message, self.1.clone())))
    }

    /// Nothing here opens a window, so there is nothing to wait for.
    pub fn iflush_windows(&self) -> Flush {
        Flush(None, self.clone())
    }

    pub fn cancel_raw(&self, raw: RawRequest) {
        match raw {
            RawRequest::Called(raw) => self.0.cancel_raw(raw),
            RawRequest::Polled(token) => {
                let polled = self.1.polled.borrow();
                polled.iter().filter(|entry| entry.0 == token).for_each(|entry| entry.1.cancel());
            }
        }
    }
}

pub struct Message(ucr::Message, Rc<Queues>);

impl Message {
    pub fn info(&self) -> Received {
        self.0.info().into()
    }

    /// # Safety
    /// The memory stays writable until the completion.
    pub unsafe fn post_recv(self, data: Data, token: u64) -> Result<Posted> {
        let room = Vec::with_capacity(self.0.info().len);
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.1.watch_recv(token, self.0.irecv(room), data) })
    }
}

pub struct Endpoint {
    worker: Worker,
    address: Address,
    dialled: OnceCell<ucr::Endpoint>,
}

impl Endpoint {
    fn dial(&self) -> Result<&ucr::Endpoint> {
        if let Some(endpoint) = self.dialled.get() {
            return Ok(endpoint);
        }
        let endpoint = self.worker.0.connect(&self.address)?;
        Ok(self.dialled.get_or_init(|| endpoint))
    }

    pub fn lanes(&self) -> Lanes {
        self.dialled.get().map(ucr::Endpoint::lanes).unwrap_or_default()
    }

    /// # Safety
    /// The memory stays readable and unchanged until the completion.
    pub unsafe fn post_send(
        &self,
        tag: u64,
        data: Data,
        mode: SendMode,
        token: u64,
    ) -> Result<Posted> {
        let (endpoint, queues) = (self.dial()?, &self.worker.1);
        // SAFETY: passed on to the caller.
        Ok(unsafe {
            match (mode, data) {
                (SendMode::Synchronous, data) => {
                    queues.watch_send(token, endpoint.isend_sync(tag, data.gather()))
                }
                (_, Data::Contiguous(start, len)) => {
                    let complete = queues.completer(token);
                    let raw = endpoint.send_raw(tag, start, len, |result| {
                        complete((Received::default(), result.map_err(Error::from)));
                    });
                    queues.posted(token, RawRequest::Called(raw))
                }
                (_, data) => queues.watch_send(token, endpoint.isend(tag, data.gather())),
            }
        })
    }

    /// # Safety
    /// As for `post_send`. The header is copied.
    pub unsafe fn post_send_active(
        &self,
        id: u16,
        header: &[u8],
        data: Data,
        token: u64,
    ) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        let request = self.dial()?.isend_active(id, header, unsafe { data.gather() });
        Ok(self.worker.1.watch_send(token, request))
    }

    pub fn leave(self) -> Flush {
        Flush(self.dialled.get().map(ucr::Endpoint::iflush), self.worker)
    }
}

pub struct Flush(Option<ucr::Request<()>>, Worker);

impl Flush {
    pub fn post(self, token: u64) -> Result<Posted> {
        let Self(flush, worker) = self;
        Ok(flush
            .map_or(Posted::Done(Received::default()), |flush| worker.1.watch_send(token, flush)))
    }
}
