//! The send side of a queue pair: batched posting and selective signalling.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::fault::Fault;
use super::label::Label;
use super::memory::Slots;
use super::objects::{Destination, Qp};
use super::pool::{self, Pool};
use crate::reliable::{Buffer, Packet};

/// One request in this many asks for a completion.
const SIGNAL_EVERY: usize = 16;
/// And one after this many bytes of buffers, which only a completion gives back.
const SIGNAL_BYTES: usize = 32 << 10;

/// What a worker has asked of its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Requests put on send queues: packets, RDMA reads and RDMA writes.
    pub work_requests: u64,
    /// Calls of `ibv_post_send`.
    pub doorbells: u64,
    /// Requests that asked for a completion.
    pub signalled: u64,
    /// Calls that posted receives again.
    pub receive_doorbells: u64,
}

/// What has to happen once a request is complete.
#[derive(Default)]
pub struct OnCompletion {
    /// The position up to which the stream is then in the peer's memory.
    pub position: u64,
    /// For a read through a bounce buffer: where to copy that buffer's bytes.
    pub copy_to: Option<*mut [u8]>,
    /// Set if the request is part of an RDMA transfer: `true` for its last part.
    pub piece: Option<bool>,
    /// The address handle of a datagram, which must live until the device is done with it.
    pub destination: Option<Arc<Destination>>,
}

/// One request for a send queue.
pub struct Work {
    pub operation: Operation,
    pub local: Local,
    /// Asks for a completion even if the queue needs none yet.
    pub signal: bool,
    pub on_completion: OnCompletion,
}

pub enum Operation {
    /// Sends this header, and then the local bytes.
    Send(Packet),
    Read(rdma_t),
    Write(rdma_t),
}

/// The local bytes of a request.
pub enum Local {
    Nothing,
    /// A range of a buffer from a pool of the queue's device.
    Pooled(Arc<Buffer>, Range<usize>),
    /// The device may know these by another address than the CPU, so they never go inline.
    Registered(ibv_sge),
}

/// A request that has not been posted.
struct Request {
    raw: ibv_send_wr,
    /// The first `count` name its registered bytes, and the last is for its inline ones.
    entries: [ibv_sge; 3],
    count: i32,
    /// Where its bytes lie in `inline_bytes`. They are put together there, since irdma's provider
    /// before rdma-core 44 sends only the first entry of an inline request, without an error.
    inline: Option<Range<usize>>,
}

/// A request that is not known to be complete.
struct Pending {
    on_completion: OnCompletion,
    buffer: Option<Arc<Buffer>>,
    is_signalled: bool,
    is_done: bool,
}

/// The send side of a queue pair, with one slot for each request's header.
pub struct SendQueue {
    pub qp: Qp,
    headers: Slots,
    /// Buffers that no other queue can use up, so that a stalled peer stalls no other.
    reserve: Pool,
    /// The next buffer for bytes that are not in registered memory.
    scratch: Option<Buffer>,
    pub label: Label,
    /// The first one has slot `oldest`.
    pending: VecDeque<Pending>,
    oldest: usize,
    /// The requests since the last that was signalled, and the bytes of their buffers.
    unsignalled: (usize, usize),
    /// The device refuses requests that are not signalled, as EFA does.
    signals_all: bool,
    batch: Vec<Request>,
    inline_bytes: Vec<u8>,
}

// SAFETY: the pointers in `batch` lead to what the queue owns or keeps alive. Those in `pending` lead
// to the memory of transfers, which is lent to the fabric and not to a thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// `count` buffers of `size` bytes are the queue's own.
    pub fn new(qp: Qp, label: Label, (count, size): (usize, usize)) -> Result<Self, Fault> {
        let headers = Slots::new(qp.device(), qp.sends as usize, Packet::LEN)?;
        let mut reserve = Pool::new(qp.device(), size, count);
        reserve.grow(count)?;
        Ok(Self {
            qp,
            headers,
            reserve,
            scratch: None,
            label,
            pending: VecDeque::new(),
            oldest: 0,
            unsignalled: (0, 0),
            signals_all: false,
            batch: Vec::new(),
            inline_bytes: Vec::new(),
        })
    }

    pub fn depth(&self) -> usize {
        self.qp.sends as usize
    }

    /// The most bytes in a packet, and the least in a scratch buffer.
    pub fn packet_size(&self) -> usize {
        self.reserve.buffer_size()
    }

    /// Whether any one request can be added. If not, a completion is coming.
    pub fn has_room(&mut self, shared: &mut Pool) -> bool {
        if self.scratch.is_none() {
            self.scratch = self.reserve.take().or_else(|| shared.take());
        }
        self.scratch.is_some() && self.pending.len() < self.depth()
    }

    /// The first `len` bytes of a buffer for the next request, which `fill` is given. The queue must
    /// have room.
    pub fn bounce(&mut self, len: usize, shared: &mut Pool, fill: impl FnOnce(&mut [u8])) -> Local {
        let mut buffer = self.scratch.take().expect("the queue has room");
        fill(&mut buffer.write()[..len]);
        self.has_room(shared);
        Local::Pooled(Arc::new(buffer), 0..len)
    }

    /// Adds a request to the batch for [`Self::post`]. The queue must have room.
    ///
    /// # Safety
    /// Registered memory and `copy_to` stay valid until the request is retired or the pair halted.
    pub unsafe fn push(&mut self, work: Work, counters: &mut Counters) {
        assert!(self.pending.len() < self.depth());
        let slot = (self.oldest + self.pending.len()) % self.depth();
        let (opcode, remote, header) = match work.operation {
            Operation::Send(packet) => (IBV_WR_SEND, rdma_t::default(), Some(packet.encode())),
            Operation::Read(remote) => (IBV_WR_RDMA_READ, remote, None),
            Operation::Write(remote) => (IBV_WR_RDMA_WRITE, remote, None),
        };
        let (body, readable) = match &work.local {
            Local::Nothing => (None, Some(&[][..])),
            Local::Pooled(buffer, range) => {
                let readable = (opcode != IBV_WR_RDMA_READ).then(|| buffer.read(range.clone()));
                (Some(pool::entry(buffer, range.clone())), readable)
            }
            Local::Registered(entry) => (Some(*entry), None),
        };
        let stored = header.map(|header| self.store(slot, header));
        let entries = [stored.or(body), stored.and(body), None];
        let len: usize = entries.iter().flatten().map(|entry| entry.length as usize).sum();
        let inline = readable.filter(|_| len <= self.qp.inline_size).map(|body| {
            self.inline_bytes.extend(header.iter().flatten());
            self.inline_bytes.extend_from_slice(body);
            self.inline_bytes.len() - len..self.inline_bytes.len()
        });
        let buffer = if let Local::Pooled(buffer, _) = work.local { Some(buffer) } else { None };

        let (count, bytes) = self.unsignalled;
        let (count, bytes) = (count + 1, bytes + if buffer.is_some() { len } else { 0 });
        let is_due = count >= SIGNAL_EVERY.min(self.depth() / 2) || bytes >= SIGNAL_BYTES;
        let is_signalled = work.signal || is_due || self.signals_all || self.scratch.is_none();
        self.unsignalled = if is_signalled { (0, 0) } else { (count, bytes) };
        counters.work_requests += 1;
        counters.signalled += u64::from(is_signalled);
        let on_completion = work.on_completion;
        let raw = ibv_send_wr {
            wr_id: self.label.request_id(false, slot),
            opcode,
            send_flags: u32::from(is_signalled) * IBV_SEND_SIGNALED,
            wr: match &on_completion.destination {
                Some(destination) => wr_t { ud: destination.for_request() },
                None => wr_t { rdma: remote },
            },
            ..Default::default()
        };
        let count = entries.iter().flatten().count() as i32;
        self.batch.push(Request {
            raw,
            entries: entries.map(Option::unwrap_or_default),
            count,
            inline,
        });
        self.pending.push_back(Pending { on_completion, buffer, is_signalled, is_done: false });
    }

    fn store(&mut self, slot: usize, header: [u8; Packet::LEN]) -> ibv_sge {
        let bytes = self.headers.bytes(slot);
        // SAFETY: no pending request has this slot, so the device does not touch it.
        unsafe { &mut *bytes }.copy_from_slice(&header);
        ibv_sge { addr: bytes.addr() as u64, length: Packet::LEN as u32, lkey: self.headers.key() }
    }

    /// Whether the last request will give a completion.
    pub fn is_signalled(&self) -> bool {
        self.unsignalled.0 == 0
    }

    /// Posts the batch with one call, unless the device turns out to have stricter rules.
    pub fn post(&mut self, counters: &mut Counters) -> Result<(), Fault> {
        let mut start = 0;
        let result = loop {
            match self.post_from(start, counters) {
                Err((refused, _)) if self.comply(refused, counters) => start = refused,
                result => break result.map_err(|(_, fault)| fault),
            }
        };
        self.batch.clear();
        self.inline_bytes.clear();
        result
    }

    /// Gives up for good what the device may have refused a request for. False if nothing is left.
    #[cold]
    fn comply(&mut self, refused: usize, counters: &mut Counters) -> bool {
        let rest = &mut self.batch[refused..];
        if let Some(inline) = &rest[0].inline {
            // Some providers grant more than the 32 bytes that they then take.
            self.qp.inline_size = if inline.len() > 32 { 32 } else { 0 };
            rest.iter_mut().for_each(|request| request.inline = None);
            return true;
        }
        for (request, pending) in rest.iter_mut().rev().zip(self.pending.iter_mut().rev()) {
            counters.signalled += u64::from(!std::mem::replace(&mut pending.is_signalled, true));
            request.raw.send_flags |= IBV_SEND_SIGNALED;
        }
        self.unsignalled = (0, 0);
        !std::mem::replace(&mut self.signals_all, true)
    }

    /// An error comes with the index of the first request that the device has not taken.
    fn post_from(&mut self, start: usize, counters: &mut Counters) -> Result<(), (usize, Fault)> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let mut first = ptr::null_mut();
        for Request { raw, entries, count, inline } in self.batch[start..].iter_mut().rev() {
            raw.send_flags &= !IBV_SEND_INLINE;
            (raw.sg_list, raw.num_sge, raw.next) = (entries.as_mut_ptr(), *count, first);
            if let Some(bytes) = inline.clone().map(|range| &self.inline_bytes[range]) {
                let (addr, length) =
                    (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32);
                entries[2] = ibv_sge { addr, length, lkey: 0 };
                (raw.sg_list, raw.num_sge) = (&mut entries[2], 1);
                raw.send_flags |= IBV_SEND_INLINE;
            }
            first = raw;
        }
        counters.doorbells += 1;
        // SAFETY: the chain lies in `batch`, and the call copies inline bytes. Buffers and
        // destinations are kept until their requests are retired, and `push` was promised the same of
        // other memory.
        unsafe { self.qp.post_sends(first) }.map_err(|(refused, fault)| {
            let index = self.batch.iter().position(|request| ptr::eq(&request.raw, refused));
            (index.unwrap_or(start), fault)
        })
    }

    /// The request in `slot` has completed. That speaks for the unsignalled ones just before it, but
    /// for no other, since some devices complete datagrams in any order.
    pub fn retire(&mut self, slot: usize, mut each: impl FnMut(OnCompletion)) {
        let index = (slot + self.depth() - self.oldest) % self.depth();
        let Some(completed) = self.pending.get_mut(index) else { return };
        completed.is_done = true;
        let earlier = self.pending.range_mut(..index).rev();
        earlier.take_while(|it| !it.is_signalled).for_each(|it| it.is_done = true);
        while let Some(done) = self.pending.pop_front_if(|it| it.is_done) {
            self.oldest = (self.oldest + 1) % self.depth();
            if let (Some(target), Some(buffer)) = (done.on_completion.copy_to, &done.buffer) {
                let source = buffer.read(0..target.len());
                // SAFETY: the device has filled the buffer, and `push` was promised the target.
                unsafe { ptr::copy_nonoverlapping(source.as_ptr(), target.cast(), source.len()) };
            }
            each(done.on_completion);
        }
    }
}
