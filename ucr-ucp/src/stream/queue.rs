//! The receiving end of a stream: the bytes that have come, and the reads that wait for them.
//!
//! A large part stays at the sender until a task pulls it: straight into a read if one has room, and
//! otherwise into the library's memory, since a stream's sends do not wait for reads.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::rc::Rc;

use ucr::{ActiveMessage, RecvBuffer, SendBuffer};

use crate::abi::*;
use crate::active::Bytes;
use crate::datatype::Buffer;
use crate::endpoint::Endpoint;
use crate::request::Request;
use crate::status::{Failure, Outcome};
use crate::tasks::next_turn;

/// Beyond this many unread bytes, large parts stay at the sender.
const MOST_HELD: usize = 64 << 20;

enum Body {
    Message(ActiveMessage),
    Gathered(Bytes),
}

/// The bytes of one send.
struct Part {
    _body: Body,
    unread: *const [u8],
}

impl Part {
    #[inline(always)]
    fn unread(&self) -> &[u8] {
        // SAFETY: they lie on the heap, where the body keeps them in place and unchanged.
        unsafe { &*self.unread }
    }
}

pub struct Read {
    pub buffer: Buffer,
    pub filled: usize,
    /// It can end at any multiple of this.
    pub unit: usize,
}

impl Read {
    pub fn may_end(&self) -> bool {
        self.filled == self.buffer.len() || self.filled > 0 && self.filled.is_multiple_of(self.unit)
    }

    /// Its next `len` bytes, if they are adjacent.
    fn room_for(&self, len: usize) -> Option<Room> {
        let Buffer::Contiguous(run) = self.buffer else { return None };
        let start = run.cast::<u8>().wrapping_add(self.filled);
        (len <= run.len() - self.filled)
            .then(|| Room(std::ptr::slice_from_raw_parts_mut(start, len)))
    }
}

/// A part of a read's buffer.
struct Room(*mut [u8]);

// SAFETY: it has no bytes to send.
unsafe impl SendBuffer for Room {
    fn as_bytes(&self) -> &[u8] {
        &[]
    }
}

// SAFETY: by the contract, the buffer is lent until the read ends, which waits for this receive.
unsafe impl RecvBuffer for Room {
    fn room(&mut self) -> *mut [u8] {
        self.0
    }
}

#[derive(Default)]
struct State {
    parts: VecDeque<Part>,
    /// Their unread bytes.
    held: usize,
    /// The later sends, from the first whose payload is at the sender.
    behind: VecDeque<ActiveMessage>,
    is_pulling: bool,
    reads: VecDeque<(Request, Read)>,
    /// The first read is with the task that pulls.
    is_read_out: bool,
    /// The parts that the client has been given, by their address.
    lent: BTreeMap<*mut c_void, Box<Part>>,
    /// What reads fail with once nothing is left.
    end: Option<ucs_status_t>,
    is_discarded: bool,
}

impl State {
    #[inline(always)]
    fn push(&mut self, body: Body) {
        let unread: *const [u8] = match &body {
            Body::Message(message) => message.payload().unwrap_or_default(),
            Body::Gathered(bytes) => bytes.as_bytes(),
        };
        if !self.is_discarded {
            self.held += unread.len();
            self.parts.push_back(Part { _body: body, unread });
        }
    }

    /// Moves bytes to a read. Its datatype's callbacks run here, and do not call the library.
    #[inline(always)]
    fn fill(parts: &mut VecDeque<Part>, held: &mut usize, read: &mut Read) {
        while let Some(part) = parts.front_mut().filter(|_| read.filled < read.buffer.len()) {
            // SAFETY: the read has not ended.
            let len = unsafe { read.buffer.store(read.filled, part.unread()) };
            (read.filled, *held) = (read.filled + len, *held - len);
            match &part.unread()[len..] {
                [] => drop(parts.pop_front()),
                rest => part.unread = rest,
            }
        }
    }

    #[inline]
    fn failure(&self) -> Option<ucs_status_t> {
        self.end.filter(|_| self.parts.is_empty() && self.behind.is_empty() && !self.is_pulling)
    }

    /// Lets the small parts follow a large one that has been pulled.
    fn catch_up(&mut self, endpoint: &Rc<Endpoint>) {
        while let Some(message) = self.behind.pop_front_if(|it| it.payload().is_some()) {
            self.push(Body::Message(message));
        }
        self.advance(endpoint);
    }

    /// Ends the reads that can end, and has the next large part pulled.
    #[inline]
    fn advance(&mut self, endpoint: &Rc<Endpoint>) {
        while let Some((_, read)) = self.reads.front_mut().filter(|_| !self.is_read_out) {
            Self::fill(&mut self.parts, &mut self.held, read);
            let (may_end, filled) = (read.may_end(), read.filled);
            let Some(status) = may_end.then_some(UCS_OK).or(self.failure()) else { break };
            self.reads
                .pop_front()
                .inspect(|&(request, _)| endpoint.worker.end(request, status, filled));
        }
        if !self.behind.is_empty() && !self.is_pulling && self.held < MOST_HELD {
            self.is_pulling = true;
            endpoint.worker.spawn(pull(endpoint.clone()));
        }
    }
}

#[derive(Default)]
pub struct Stream(RefCell<State>);

impl Stream {
    #[inline]
    pub fn push(&self, endpoint: &Rc<Endpoint>, message: ActiveMessage) {
        let mut state = self.0.borrow_mut();
        if state.is_discarded {
            return;
        } else if message.payload().is_some() && state.behind.is_empty() && !state.is_pulling {
            state.push(Body::Message(message));
        } else {
            state.behind.push_back(message);
        }
        state.advance(endpoint);
        drop(state);
        self.advertise(endpoint);
    }

    /// Lists the endpoint for `ucp_stream_worker_poll` if it has bytes to read.
    #[inline]
    pub fn advertise(&self, endpoint: &Rc<Endpoint>) {
        if endpoint.is_known.get() && self.is_readable() {
            let readable = &mut *endpoint.worker.endpoints.readable.borrow_mut();
            readable.entry(endpoint.link.serial).or_insert_with(|| endpoint.clone());
        }
    }

    pub fn is_readable(&self) -> bool {
        !self.0.borrow().parts.is_empty()
    }

    /// Fills a new read with what is here, unless others come first. True if it can end with that.
    #[inline(always)]
    pub fn read_now(&self, endpoint: &Endpoint, read: &mut Read) -> Outcome<bool> {
        let state = &mut *self.0.borrow_mut();
        if state.is_read_out || !state.reads.is_empty() {
            return Ok(false);
        }
        State::fill(&mut state.parts, &mut state.held, read);
        if !state.behind.is_empty() {
            state.advance(&endpoint.share());
        }
        match state.failure() {
            Some(status) if !read.may_end() => Err(Failure(status)),
            _ => Ok(read.may_end()),
        }
    }

    pub fn enqueue(&self, request: Request, read: Read) {
        self.0.borrow_mut().reads.push_back((request, read));
    }

    /// Gives the client the next part, until it [releases](Self::release) that.
    #[inline]
    pub fn lend(&self, endpoint: &Endpoint) -> Outcome<Option<(*mut c_void, usize)>> {
        let state = &mut *self.0.borrow_mut();
        let Some(part) = state.parts.pop_front().map(Box::new) else {
            return state.failure().map_or(Ok(None), |status| Err(Failure(status)));
        };
        let (address, len) = (part.unread().as_ptr().cast_mut().cast(), part.unread().len());
        state.lent.insert(address, part);
        state.held -= len;
        if !state.behind.is_empty() {
            state.advance(&endpoint.share());
        }
        Ok(Some((address, len)))
    }

    /// False if the client has no such part.
    #[inline]
    pub fn release(&self, address: *mut c_void) -> bool {
        self.0.borrow_mut().lent.remove(&address).is_some()
    }

    /// Has reads fail once they have had all that has come.
    pub fn finish(&self, endpoint: &Rc<Endpoint>, status: ucs_status_t) {
        let state = &mut *self.0.borrow_mut();
        state.end.get_or_insert(status);
        state.advance(endpoint);
    }

    /// Cancels the reads and drops the bytes.
    pub fn discard(&self, endpoint: &Rc<Endpoint>) {
        let state = &mut *self.0.borrow_mut();
        (state.parts, state.behind, state.lent, state.held) = Default::default();
        (state.end, state.is_discarded) = (Some(UCS_ERR_CANCELED), true);
        state.advance(endpoint);
    }
}

/// Brings in the sends that are behind, as far as there is room.
async fn pull(endpoint: Rc<Endpoint>) {
    let state = &endpoint.stream.0;
    loop {
        if state.borrow().reads.is_empty() {
            // A client that reads one part after another gets to post its next read first.
            next_turn().await;
        }
        let next = |state: &mut State| {
            let message = state.behind.pop_front_if(|_| state.held < MOST_HELD)?;
            let first = state.reads.front().filter(|_| state.parts.is_empty());
            let room = first.and_then(|(_, read)| read.room_for(message.len()));
            state.is_read_out = room.is_some();
            Some((message, room.and_then(|room| Some((room, state.reads.pop_front()?)))))
        };
        let Some((message, target)) = next(&mut state.borrow_mut()) else { break };
        let pulled = match target {
            Some((room, (request, mut read))) => {
                let received = message.irecv(room).await.0;
                read.filled += received.as_ref().map_or(0, |received| received.len);
                let state = &mut *state.borrow_mut();
                state.is_read_out = false;
                state.reads.push_front((request, read));
                received.map(drop).map_err(|error| endpoint.link.failure(error))
            }
            None => {
                let bytes = Bytes::gather(message, 1).await;
                bytes.map(|bytes| state.borrow_mut().push(Body::Gathered(bytes)))
            }
        };
        if let Err(Failure(status)) = pulled {
            // What follows a gap is of no use.
            let state = &mut *state.borrow_mut();
            (state.behind, state.is_discarded) = (VecDeque::new(), true);
            state.end.get_or_insert(status);
        }
        state.borrow_mut().catch_up(&endpoint);
        endpoint.stream.advertise(&endpoint);
        if state.borrow().behind.is_empty() {
            break;
        }
    }
    let state = &mut *state.borrow_mut();
    state.is_pulling = false;
    state.advance(&endpoint);
}
