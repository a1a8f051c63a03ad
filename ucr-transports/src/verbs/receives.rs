//! The buffers of a receive queue, which go on to the reader with their packets.

use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::device::Device;
use super::fault::Fault;
use super::label::Label;
use super::objects::Receiver;
use super::pool::{self, Pool};
use super::sends::Counters;
use crate::reliable::{Arrived, Buffer, Packet, Share, Shares};

/// With fewer receives than this, a queue is of no use.
const LEAST_RECEIVES: u32 = 7;

/// A packet's header, and its bytes of the stream if it has any.
pub type Received = (Packet, Option<Arrived>);

/// The buffers of a receive queue. Its owner drops the queue first.
pub struct ReceiveBuffers {
    label: Label,
    pool: Pool,
    /// Without spare buffers, each packet is copied out of its slot.
    has_spares: bool,
    /// By slot.
    posted: Vec<Buffer>,
    batch: Vec<(ibv_recv_wr, ibv_sge)>,
}

// SAFETY: the only raw pointers are those in `batch`, which lead into `batch` and are used only
// within `post`.
unsafe impl Send for ReceiveBuffers {}

impl ReceiveBuffers {
    pub fn new(device: &Arc<Device>, label: Label, size: usize, has_spares: bool) -> Self {
        let pool = Pool::new(device, size, 0);
        Self { label, pool, has_spares, posted: Vec::new(), batch: Vec::new() }
    }

    pub fn count(&self) -> u32 {
        self.posted.len() as u32
    }

    /// Adds slots until there are `count`. They are posted with the next batch.
    pub fn grow_to(&mut self, count: u32) -> Result<(), Fault> {
        let (old, count) = (self.posted.len(), count as usize);
        if count > old {
            self.pool.grow(count - old)?;
            self.posted.extend(std::iter::from_fn(|| self.pool.take()).take(count - old));
            (old..self.posted.len()).for_each(|slot| self.recycle(slot));
            self.pool.most = if self.has_spares { 2 * count } else { 0 };
        }
        Ok(())
    }

    /// Has a slot that the device has used join the next batch.
    pub fn recycle(&mut self, slot: usize) {
        let wr_id = self.label.request_id(true, slot);
        let request = ibv_recv_wr { wr_id, num_sge: 1, ..Default::default() };
        self.batch.push((request, pool::entry(&self.posted[slot], 0..self.pool.buffer_size())));
    }

    /// Takes the packet in `slot`, which begins at byte `start` and ends at `end`, and recycles the slot.
    pub fn take(&mut self, slot: usize, start: usize, end: usize) -> Option<Received> {
        let end = end.min(self.pool.buffer_size());
        let bytes = self.posted[slot].read(start.min(end)..end);
        let packet = Packet::decode(bytes).map(|(packet, body)| (packet, end - body.len()..end));
        let received = packet.map(|(packet, body)| {
            let has_bytes = !body.is_empty() && !packet.has(Packet::PADDED);
            let buffer = &mut self.posted[slot];
            let arrived = has_bytes.then(|| match self.pool.take() {
                Some(spare) => Arrived::new(std::mem::replace(buffer, spare), body),
                None => Arrived::copy_of(buffer.read(body)),
            });
            (packet, arrived)
        });
        self.recycle(slot);
        received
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
        // SAFETY: the chain lies in `batch`, and the queue is dropped before its buffers.
        let result = unsafe { queue.post_receives(first) };
        self.batch.clear();
        result
    }
}

/// The buffers of a receive queue that several peers send to, and each peer's share of them.
pub struct SharedBuffers {
    pub buffers: ReceiveBuffers,
    pub shares: Shares,
    /// The most receives that the queue holds.
    pub capacity: u32,
}

impl SharedBuffers {
    pub fn new(buffers: ReceiveBuffers, capacity: u32) -> Self {
        Self { shares: Shares::new(capacity, buffers.has_spares), buffers, capacity }
    }

    /// Adds a peer with up to `most` credits, and receives for it, which still have to be posted.
    /// Where memory is short, there are fewer of both.
    pub fn join(&mut self, most: u32) -> Result<Share, Fault> {
        self.shares.limit(self.capacity);
        loop {
            let share = self.shares.join(most);
            let wanted = self.shares.receives();
            let Err(fault) = self.buffers.grow_to(wanted) else { return Ok(share) };
            self.shares.leave(share);
            if wanted <= LEAST_RECEIVES {
                return Err(fault);
            }
            self.shares.limit((wanted / 2).max(self.buffers.count()).max(LEAST_RECEIVES));
        }
    }
}
