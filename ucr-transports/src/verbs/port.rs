//! A port that a worker has open, with the queues that all its peers on it share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::*;
use super::address::PortName;
use super::budget::{Budget, TIGHT};
use super::datagrams::Datagrams;
use super::device::Device;
use super::events::Mailbox;
use super::fault::{Cause, Fault};
use super::label::Label;
use super::objects::{Cq, Qp, QpShape, Srq};
use super::pool::Pool;
use super::profile::Profile;
use super::receives::{ReceiveBuffers, Received, SharedBuffers};
use super::sends::{Counters, SendQueue};
use super::{Settings, Transport};
use crate::reliable::{Share, spare_receives};

/// How long a halted queue pair gets to give back a shared receive that it was filling.
const FLUSH_TIME: Duration = Duration::from_micros(200);
/// A query can be a command to the device's firmware, so stalled links share one for this long.
const CHECK_AGE: Duration = Duration::from_millis(100);
/// The window of a link whose receives no other can share, and the send queue of a further rail.
const NARROW: u32 = 32;
/// The shortest send queue.
const LEAST_SENDS: u32 = 8;

/// The shared receive queue. Its links' credits stay within it, since a packet that found no receive
/// would hold up the RDMA behind it for as long as the receiver computes.
pub struct SharedReceives {
    srq: Arc<Srq>,
    pub receives: SharedBuffers,
}

/// Where the packets of an rc link arrive.
pub enum Landing {
    Shared(Share),
    /// Buffers of its own, and the credits that they are for.
    Own(ReceiveBuffers, u32),
}

/// The queues of one rc link.
pub struct Connected {
    pub queue: SendQueue,
    pub landing: Landing,
}

impl Connected {
    /// The most completions of its own that it can have waiting.
    fn completions(&self) -> u32 {
        let receives =
            if let Landing::Own(buffers, _) = &self.landing { buffers.count() } else { 0 };
        self.queue.depth() as u32 + receives
    }
}

pub struct Port {
    pub name: PortName,
    /// New each time that the port is opened.
    pub serial: u32,
    pub profile: Profile,
    budget: Budget,
    /// Why the port has to be closed.
    pub fault: Option<Fault>,
    /// The rc links that carry a peer's stream, or are on trial for that.
    pub rc_peers: usize,
    pub mailbox: Option<Arc<Mailbox>>,
    free_completions: u32,
    /// Completions that were taken from the queue while a link was being closed.
    set_aside: VecDeque<ibv_wc>,
    checked: Instant,
    /// One that has failed is replaced by its fault, for the links that used it to find.
    pub datagrams: Vec<Result<Datagrams, Fault>>,
    pub shared: Option<SharedReceives>,
    /// The buffers that streams are kept in and sent from.
    pub pool: Pool,
    pub cq: Arc<Cq>,
}

impl Port {
    pub fn open(
        device: &Arc<Device>,
        (name, serial): (PortName, u32),
        settings: &Settings,
        budget: Budget,
    ) -> Result<Self, Fault> {
        let profile = Profile::read(device, name.number, settings)?;
        let with_cq = |budget: Budget| {
            Cq::new(device, budget.completions(settings.rc_max_peers)).map(|cq| (cq, budget))
        };
        // Other workers, ports and libraries may have locked much of what the process can.
        let (cq, budget) = with_cq(budget).or_else(|_| with_cq(TIGHT))?;
        let receives = budget.shared_receives().min(Label::SLOTS).min(cq.capacity() / 2);
        let shared = Srq::new(device, receives).ok().map(|srq| {
            let label = Label::new(0, Label::PORT);
            let buffers = ReceiveBuffers::new(device, label, budget.packet, budget != TIGHT);
            SharedReceives { receives: SharedBuffers::new(buffers, srq.capacity), srq }
        });
        Ok(Self {
            name,
            serial,
            profile,
            budget,
            fault: None,
            rc_peers: 0,
            mailbox: None,
            free_completions: cq.capacity() - shared.as_ref().map_or(0, |it| it.srq.capacity),
            set_aside: VecDeque::new(),
            checked: Instant::now(),
            datagrams: Vec::new(),
            shared,
            pool: Pool::new(device, budget.packet, budget.pool_bytes / budget.packet),
            cq,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.cq.device
    }

    pub fn has_srq(&self) -> bool {
        self.shared.is_some()
    }

    /// Whether its completion queue or its shared receive queue lies at this address.
    pub fn has_queue(&self, address: usize) -> bool {
        self.cq.address() == address
            || self.shared.as_ref().is_some_and(|shared| shared.srq.address() == address)
    }

    /// Records the first failure of the port as a whole.
    pub fn note(&mut self, result: Result<(), Fault>) {
        if let (Err(fault), None) = (result, &self.fault) {
            self.fault = Some(fault.at(&self.name));
        }
    }

    /// Checks whether the port is still there and active. A device can vanish without an event.
    pub fn check(&mut self) {
        self.note(self.device().active_port(self.name.number).map(drop));
    }

    /// Like [`Self::check`], unless that has just been done.
    pub fn check_lately(&mut self, now: Instant) {
        if now >= self.checked + CHECK_AGE {
            self.checked = now;
            self.check();
        }
    }

    fn room_for_completions(&self, count: u32) -> Result<(), Fault> {
        if self.free_completions < count {
            return Err(Fault::new(Cause::TooManyPeers, "the completion queue is full"));
        }
        Ok(())
    }

    /// Makes the queues of an rc link, with a smaller window if memory is short. One that `carries`
    /// no stream needs hardly any.
    pub fn connect(&mut self, label: Label, carries: bool) -> Result<Connected, Fault> {
        let window =
            self.budget.window.min(if carries && self.has_srq() { u32::MAX } else { NARROW });
        // The last peers that the completion queue has room for get shorter send queues.
        let sends = window.min(self.free_completions / 64).max(LEAST_SENDS);
        let link = self
            .make_queues(label, sends, if carries { window } else { TIGHT.window })
            .or_else(|_| self.make_queues(label, LEAST_SENDS, TIGHT.window))?;
        self.free_completions -= link.completions();
        Ok(link)
    }

    fn make_queues(&mut self, label: Label, sends: u32, credits: u32) -> Result<Connected, Fault> {
        let receives = credits + spare_receives(credits);
        self.room_for_completions(sends + if self.has_srq() { 0 } else { receives })?;
        let srq = self.shared.as_ref().map(|shared| &shared.srq);
        let qp = Qp::new(&self.cq, &QpShape { transport: Transport::Rc, sends, receives, srq })?;
        let queue = SendQueue::new(qp, label, (self.budget.reserve, self.budget.packet))?;
        let Some(shared) = &mut self.shared else {
            let (size, has_spares) = (self.budget.packet, self.budget != TIGHT);
            let mut buffers = ReceiveBuffers::new(self.device(), label, size, has_spares);
            buffers.grow_to(receives)?;
            return Ok(Connected { queue, landing: Landing::Own(buffers, credits) });
        };
        let landing = Landing::Shared(shared.receives.join(credits)?);
        self.repost(&mut Counters::default());
        Ok(Connected { queue, landing })
    }

    /// Destroys the queues of an rc link. Only that makes sure that the device has let go of all
    /// memory, since a kept registration does not end with its transfer.
    pub fn release(&mut self, link: Connected) {
        self.free_completions += link.completions();
        link.queue.qp.halt();
        let Connected { queue, mut landing } = link;
        if let (Landing::Shared(share), Some(shared)) = (&mut landing, &mut self.shared) {
            shared.receives.shares.leave(std::mem::take(share));
            // Destroying the pair discards its completions, and would lose their shared receives.
            std::thread::sleep(FLUSH_TIME);
            let batch = &mut [ibv_wc::default(); 16];
            while let Ok(completions @ [_, ..]) = self.cq.poll(batch) {
                self.set_aside.extend(completions);
            }
        }
        // The pair ends before the buffers that it receives into.
        drop(queue);
    }

    /// Fills `batch` with the next completions, and tells how many there are.
    pub fn poll(&mut self, batch: &mut [ibv_wc]) -> usize {
        let old = self.set_aside.len().min(batch.len());
        batch.iter_mut().zip(self.set_aside.drain(..old)).for_each(|(place, it)| *place = it);
        if old == batch.len() {
            return old;
        }
        let new = self.cq.poll(&mut batch[old..]).map(<[_]>::len);
        old + new.map_err(|fault| self.note(Err(fault))).unwrap_or(0)
    }

    /// The index of the datagram queue pair for a partition, made at its first use.
    pub fn open_datagrams(&mut self, pkey_index: u16) -> Result<usize, Fault> {
        let serves = |open: &Datagrams| open.pkey_index == pkey_index;
        if let Some(index) = self.datagrams.iter().position(|open| open.as_ref().is_ok_and(serves))
        {
            return Ok(index);
        }
        self.room_for_completions(2 * LEAST_SENDS)?;
        let label = Label::new(self.datagrams.len() as u32 + 1, Label::PORT);
        let place = (self.name.number, pkey_index, self.profile.mtu);
        let make = |budget| Datagrams::new(&self.cq, place, label, budget, self.free_completions);
        let made = make(self.budget).or_else(|_| make(TIGHT))?;
        self.free_completions -= made.completions();
        self.datagrams.push(Ok(made));
        Ok(self.datagrams.len() - 1)
    }

    /// Ends a datagram queue pair. The port's other links are not affected.
    pub fn fail_datagrams(&mut self, index: usize, fault: Fault) {
        if let Ok(open) = &self.datagrams[index] {
            self.free_completions += open.completions();
            self.datagrams[index] = Err(fault);
        }
    }

    /// Handles a completion of one of the port's own queues, and gives the packet if it has one.
    pub fn complete(&mut self, completion: &ibv_wc) -> Option<Received> {
        let (label, _, slot) = Label::of(completion);
        let Some(index) = label.serial().checked_sub(1) else {
            // A failed receive belongs to a halted link, which has its own report.
            let len = if completion.status == IBV_WC_SUCCESS { completion.byte_len } else { 0 };
            return self.shared.as_mut()?.receives.buffers.take(slot, 0, len as usize);
        };
        let completed = self.datagrams.get_mut(index)?.as_mut().ok()?.complete(completion);
        completed.map_err(|fault| self.fail_datagrams(index, fault)).ok()?
    }

    /// Posts the receives that [`Self::complete`] has emptied.
    pub fn repost(&mut self, counters: &mut Counters) {
        let mut result =
            self.shared.as_mut().map_or(Ok(()), |s| s.receives.buffers.post(&*s.srq, counters));
        for datagrams in self.datagrams.iter_mut().flatten() {
            result = result.and(datagrams.repost(counters));
        }
        self.note(result);
    }
}
