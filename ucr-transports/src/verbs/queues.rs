//! Send and receive queues with their buffers: batched posting and selective signalling.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::device::Device;
use super::fault::Fault;
use super::memory::Slots;
use super::objects::{Destination, Qp, Receiver};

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

/// Names the owner of a queue in work requests and events: a serial number and a peer's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    const PEER_BITS: u32 = 24;
    pub const PEER_MASK: u64 = (1 << Self::PEER_BITS) - 1;
    /// Stands in the place of the peer for queues that a port owns.
    pub const PORT: usize = Self::PEER_MASK as usize;
    /// The flag of a receive in a request's id. The slot's index is below it, the label above.
    const RECEIVE: u64 = 1 << 15;
    /// The most slots in one queue.
    pub const SLOTS: u32 = Self::RECEIVE as u32;

    pub fn new(serial: u32, peer: usize) -> Self {
        Self((u64::from(serial) << Self::PEER_BITS | peer as u64) & u64::MAX >> 16)
    }

    pub fn peer(self) -> usize {
        (self.0 & Self::PEER_MASK) as usize
    }

    pub fn serial(self) -> usize {
        (self.0 >> Self::PEER_BITS) as usize
    }

    fn request_id(self, receive: bool, slot: usize) -> u64 {
        self.0 << 16 | (u64::from(receive) * Self::RECEIVE) | slot as u64
    }

    /// The label of a completed request, whether it was a receive, and its slot.
    pub fn of(completion: &ibv_wc) -> (Self, bool, usize) {
        let id = completion.wr_id;
        (Self(id >> 16), id & Self::RECEIVE != 0, (id & (Self::RECEIVE - 1)) as usize)
    }
}

/// What has to happen once a request is complete.
#[derive(Default)]
pub struct OnCompletion {
    /// The position up to which the stream is then in the peer's memory.
    pub position: u64,
    /// For a read through a bounce buffer: where to copy the slot's bytes.
    pub copy_to: Option<*mut [u8]>,
    /// Set if the request is part of an RDMA transfer: `true` for its last part.
    pub piece: Option<bool>,
    /// The address handle of a datagram, which must live until the device is done with it.
    pub destination: Option<Arc<Destination>>,
}

/// One request for a send queue.
pub struct Work {
    pub opcode: u32,
    pub local: Local,
    pub remote: rdma_t,
    /// Asks for a completion even if the queue needs none yet.
    pub signal: bool,
    pub on_completion: OnCompletion,
}

/// The local side of a request.
pub enum Local {
    /// This many bytes of the request's own slot.
    Slot(usize),
    Registered(ibv_sge),
}

/// The send side of a queue pair, with one slot for each request.
pub struct SendQueue {
    pub qp: Qp,
    slots: Slots,
    pub label: Label,
    /// Requests not known to be complete. The first one has slot `oldest`.
    pending: VecDeque<OnCompletion>,
    oldest: usize,
    unsignalled: usize,
    batch: Vec<(ibv_send_wr, ibv_sge)>,
}

// SAFETY: the pointers in `batch` lead to what the queue owns or keeps alive. Those in `pending` lead
// to the memory of transfers, which is lent to the fabric and not to a thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub fn new(qp: Qp, slots: Slots, label: Label) -> Self {
        let (pending, batch) = (VecDeque::with_capacity(slots.count()), Vec::new());
        Self { qp, slots, label, pending, oldest: 0, unsignalled: 0, batch }
    }

    pub fn depth(&self) -> usize {
        self.slots.count()
    }

    pub fn slot_size(&self) -> usize {
        self.slots.size()
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() == self.depth()
    }

    fn next_index(&self) -> usize {
        assert!(!self.is_full());
        (self.oldest + self.pending.len()) % self.depth()
    }

    /// The first `len` bytes of the next request's slot. The queue must not be full.
    pub fn next_slot(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: no pending request has this slot, so the device does not touch it.
        unsafe { &mut *self.slots.bytes(self.next_index(), len) }
    }

    /// Adds a request to the batch for [`Self::post`]. The queue must not be full.
    ///
    /// # Safety
    /// Registered memory and `copy_to` stay valid until the request is retired or the pair halted.
    pub unsafe fn push(&mut self, work: Work, counters: &mut Counters) {
        let slot = self.next_index();
        let entry = match work.local {
            Local::Slot(len) => self.slots.entry(slot, len),
            Local::Registered(entry) => entry,
        };
        let inline =
            work.opcode != IBV_WR_RDMA_READ && entry.length as usize <= self.qp.inline_size;
        // One completion for each half of the queue, so that a full queue always has one coming.
        let signal = work.signal || 2 * (self.unsignalled + 1) >= self.depth();
        self.unsignalled = if signal { 0 } else { self.unsignalled + 1 };
        counters.work_requests += 1;
        counters.signalled += u64::from(signal);
        let request = ibv_send_wr {
            wr_id: self.label.request_id(false, slot),
            num_sge: 1,
            opcode: work.opcode,
            send_flags: (u32::from(signal) * IBV_SEND_SIGNALED)
                | (u32::from(inline) * IBV_SEND_INLINE),
            wr: match &work.on_completion.destination {
                Some(destination) => wr_t { ud: destination.for_request() },
                None => wr_t { rdma: work.remote },
            },
            ..Default::default()
        };
        self.batch.push((request, entry));
        self.pending.push_back(work.on_completion);
    }

    /// Whether the last request will give a completion.
    pub fn is_signalled(&self) -> bool {
        self.unsignalled == 0
    }

    /// Posts the batch with one call.
    pub fn post(&mut self, counters: &mut Counters) -> Result<(), Fault> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let mut first = ptr::null_mut();
        for (request, entry) in self.batch.iter_mut().rev() {
            (request.sg_list, request.next) = (entry, first);
            first = request;
        }
        counters.doorbells += 1;
        // SAFETY: the chain lies in `batch`. Slots and destinations are kept until their requests
        // are retired, and `push` was promised the same of other memory.
        let result = unsafe { self.qp.post_sends(first) };
        self.batch.clear();
        result
    }

    /// Retires the request in `slot`, which has completed, and all before it.
    pub fn retire(&mut self, slot: usize, mut each: impl FnMut(OnCompletion)) {
        while let Some(on_completion) = self.pending.pop_front() {
            let retired = self.oldest;
            self.oldest = (retired + 1) % self.depth();
            if let Some(target) = on_completion.copy_to {
                let source = self.slots.bytes(retired, target.len());
                // SAFETY: the device has filled the slot, and `push` was promised the target.
                unsafe {
                    ptr::copy_nonoverlapping(source.cast::<u8>(), target.cast(), target.len())
                };
            }
            each(on_completion);
            if retired == slot {
                break;
            }
        }
    }
}

/// The buffers of a receive queue. Its owner drops the queue first.
pub struct ReceiveBuffers {
    label: Label,
    slot_size: usize,
    chunks: Vec<Slots>,
    /// For each slot, its chunk and its index there.
    places: Vec<(u16, u16)>,
    batch: Vec<(ibv_recv_wr, ibv_sge)>,
}

// SAFETY: the only raw pointers are those in `batch`, which lead into `batch` and are used only
// within `post`.
unsafe impl Send for ReceiveBuffers {}

impl ReceiveBuffers {
    pub fn new(label: Label, slot_size: usize) -> Self {
        Self { label, slot_size, chunks: Vec::new(), places: Vec::new(), batch: Vec::new() }
    }

    pub fn count(&self) -> u32 {
        self.places.len() as u32
    }

    /// Adds `count` slots, to be posted with the next batch.
    pub fn grow(&mut self, device: &Arc<Device>, count: u32) -> Result<(), Fault> {
        let chunk = self.chunks.len() as u16;
        self.chunks.push(Slots::new(device, count as usize, self.slot_size)?);
        for index in 0..count as u16 {
            self.places.push((chunk, index));
            self.recycle(self.places.len() - 1);
        }
        Ok(())
    }

    fn place(&self, slot: usize) -> (&Slots, usize) {
        let (chunk, index) = self.places[slot];
        (&self.chunks[usize::from(chunk)], index.into())
    }

    fn recycle(&mut self, slot: usize) {
        let (chunk, index) = self.place(slot);
        let wr_id = self.label.request_id(true, slot);
        let request = ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
        self.batch.push((request, chunk.entry(index, self.slot_size)));
    }

    /// Reads the `len` bytes that a completion announced in `slot`, which joins the next batch.
    pub fn take(&mut self, slot: usize, len: usize) -> &[u8] {
        self.recycle(slot);
        let (chunk, index) = self.place(slot);
        // SAFETY: the device is done with the slot until `post`, which needs this borrow to end.
        unsafe { &*chunk.bytes(index, len.min(self.slot_size)) }
    }

    /// Posts the batch with one call.
    pub fn post(&mut self, queue: &impl Receiver, counters: &mut Counters) -> Result<(), Fault> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let first = self.batch.iter_mut().rfold(ptr::null_mut(), |next, (request, entry)| {
            (request.sg_list, request.next) = (entry, next);
            request
        });
        counters.receive_doorbells += 1;
        // SAFETY: the chain lies in `batch`, and dropping the slots ends their registration first.
        let result = unsafe { queue.post_receives(first) };
        self.batch.clear();
        result
    }
}
