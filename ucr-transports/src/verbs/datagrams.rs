//! A port's datagram queue pairs, one for each partition, which all its ud peers share.

use std::sync::Arc;

use super::Transport;
use super::abi::*;
use super::budget::{Budget, TIGHT};
use super::fault::Fault;
use super::label::Label;
use super::objects::{Cq, Qp, QpShape};
use super::receives::{ReceiveBuffers, Received, SharedBuffers};
use super::sends::{Counters, SendQueue};
use crate::reliable::Share;

/// Bytes that the device puts before each datagram.
const ROUTING_HEADER: usize = 40;

/// The datagram queue pair of one partition.
pub struct Datagrams {
    pub queue: SendQueue,
    pub receives: SharedBuffers,
    pub pkey_index: u16,
}

impl Datagrams {
    /// It takes no more than `completions` entries of the completion queue.
    pub fn new(
        cq: &Arc<Cq>,
        (port, pkey_index, mtu): (u8, u16, u32),
        label: Label,
        budget: Budget,
        completions: u32,
    ) -> Result<Self, Fault> {
        let (device, size) = (&cq.device, budget.datagram.min(mtu as usize));
        let sends = budget.window.min(completions / 2);
        let most = budget.datagram_receives(ROUTING_HEADER + size).min(device.limits.max_qp_wr);
        let capacity = most.min(completions / 2);
        let buffers = ReceiveBuffers::new(device, label, ROUTING_HEADER + size, budget != TIGHT);
        let shape = QpShape { transport: Transport::Ud, sends, receives: capacity, srq: None };
        let queue = SendQueue::new(Qp::new(cq, &shape)?, label, (budget.reserve, size))?;
        queue.qp.start_datagrams(port, pkey_index)?;
        Ok(Self { queue, receives: SharedBuffers::new(buffers, capacity), pkey_index })
    }

    /// The most completions that it can have waiting.
    pub fn completions(&self) -> u32 {
        self.queue.depth() as u32 + self.receives.capacity
    }

    /// Adds a peer, and posts receives for it.
    pub fn join(&mut self) -> Result<Share, Fault> {
        let share = self.receives.join(self.queue.depth() as u32)?;
        self.repost(&mut Counters::default()).map(|()| share)
    }

    /// Handles one of its completions, and gives the packet if it has one.
    pub fn complete(&mut self, completion: &ibv_wc) -> Result<Option<Received>, Fault> {
        let (_, is_receive, slot) = Label::of(completion);
        match (completion.status, is_receive) {
            (IBV_WC_SUCCESS, true) => {
                return Ok(self.receives.buffers.take(
                    slot,
                    ROUTING_HEADER,
                    completion.byte_len as usize,
                ));
            }
            (IBV_WC_SUCCESS, false) => self.queue.retire(slot, drop),
            // Anybody on the fabric can send a datagram that is too long for a slot.
            (IBV_WC_LOC_LEN_ERR, true) => self.receives.buffers.recycle(slot),
            _ => return Err(self.queue.qp.device().failure(completion)),
        }
        Ok(None)
    }

    /// Posts the receives that [`Self::complete`] has emptied.
    pub fn repost(&mut self, counters: &mut Counters) -> Result<(), Fault> {
        self.receives.buffers.post(&self.queue.qp, counters)
    }
}
