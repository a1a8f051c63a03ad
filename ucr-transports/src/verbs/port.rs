//! An open port, with the queues that all peers on it share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::abi::*;
use super::device::Device;
use super::fault::{Cause, Fault};
use super::memory::Slots;
use super::objects::{Cq, Qp, QpShape, Srq};
use super::paths::{self, Addresses, Gid, GidKind, PortName};
use super::queues::{Counters, Label, ReceiveBuffers, SendQueue};
use super::{Settings, Transport};
use crate::reliable::{MAX_CREDITS, SPARE_RECEIVES};

/// Bytes that the device puts before each datagram.
pub const ROUTING_HEADER: usize = 40;
/// A process that cannot lock this many bytes gets the [`TIGHT`] buffers.
const ROOMY_MEMLOCK: usize = 4 << 20;
/// This many rc links on a port get the full window, and later ones a quarter of it.
const WIDE_LINKS: usize = 8;
/// How long a halted queue pair is kept. Destroying it sooner could discard completions, and with
/// them slots of the shared receive queue.
const DESTROY_DELAY: Duration = Duration::from_millis(50);

/// The sizes of a port's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    /// Bytes in an rc packet.
    pub packet: usize,
    pub credits: u32,
    /// The most bytes in a datagram.
    datagram: usize,
    datagram_sends: u32,
    datagram_receives: u32,
}

const ROOMY: Budget = Budget {
    packet: 8192,
    credits: MAX_CREDITS,
    datagram: 4096,
    datagram_sends: 64,
    datagram_receives: 448,
};
/// Leaves most of a 64 KiB limit to the provider's own queues.
pub const TIGHT: Budget =
    Budget { packet: 2048, credits: 4, datagram: 1024, datagram_sends: 4, datagram_receives: 11 };

/// What an active port reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub link_layer: u8,
    pub mtu: u32,
    pub max_message: u32,
    pub needs_header: bool,
    pub addresses: Addresses,
}

impl Profile {
    pub fn read(device: &Device, port: u8, settings: &Settings) -> Result<Self, Fault> {
        let attributes = device.active_port(port)?;
        let entry = |index: u8| {
            let value = device.gid(port, index)?;
            let kind = match attributes.link_layer {
                IBV_LINK_LAYER_INFINIBAND => GidKind::InfiniBand,
                IBV_LINK_LAYER_ETHERNET => {
                    let version =
                        device.attribute(&format!("ports/{port}/gid_attrs/types/{index}"));
                    GidKind::of_roce(value, version.is_none_or(|text| text.contains("v2")))
                }
                _ => GidKind::Other,
            };
            Some(Gid { kind, index, value })
        };
        let wanted = |index: &u8| settings.gid_index.is_none_or(|only| only == u32::from(*index));
        let indices = (0..=u8::MAX).take(attributes.gid_tbl_len as usize).filter(wanted);
        let gids = paths::best_gids(indices.filter_map(entry).collect());
        let table = (0..attributes.pkey_tbl_len).map(|index| device.pkey(port, index));
        let pkeys = paths::usable_pkeys(table, settings.pkey);
        let lacks = |cause, what: String| Err(Fault::new(cause, format!("the port has no {what}")));
        match (gids.is_empty(), settings.gid_index, pkeys.is_empty(), settings.pkey) {
            (true, Some(index), ..) => lacks(Cause::NoPath, format!("GID at index {index}")),
            (true, None, ..) => lacks(Cause::PortDown, "GID".into()),
            (_, _, true, Some(pkey)) => lacks(Cause::NoPath, format!("P_Key {pkey:#06x}")),
            (_, _, true, None) => lacks(Cause::PortDown, "P_Key".into()),
            _ => Ok(Self {
                link_layer: attributes.link_layer,
                mtu: 256 << attributes.active_mtu.saturating_sub(IBV_MTU_256).min(4),
                max_message: attributes.max_msg_sz,
                needs_header: attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
                addresses: Addresses { lid: attributes.lid, gids, pkeys },
            }),
        }
    }
}

/// The shared receive queue. Each link reserves receives in it for the credits that it grants.
struct SharedReceives {
    srq: Arc<Srq>,
    buffers: ReceiveBuffers,
    reserved: u32,
}

/// The datagram queue pair of one partition.
struct Datagrams {
    queue: SendQueue,
    buffers: ReceiveBuffers,
    pkey_index: u16,
}

/// The queues of one rc link.
pub struct Connected {
    pub queue: SendQueue,
    /// Its own receives, where there is no shared queue.
    pub buffers: Option<ReceiveBuffers>,
    pub credits: u32,
}

/// Completions that a link with `credits` can have waiting.
fn completions(credits: u32) -> u32 {
    2 * credits + SPARE_RECEIVES
}

pub struct Port {
    pub name: PortName,
    /// Identifies the port's protection domain, which is new each time that the port is opened. A
    /// memory key is valid in one domain only.
    pub domain: u32,
    pub profile: Profile,
    pub budget: Budget,
    /// Why the port has to be closed.
    pub fault: Option<Fault>,
    pub rc_links: usize,
    free_completions: u32,
    retired: Vec<(Instant, Qp)>,
    /// The datagram queue pairs. One that has failed is replaced by its fault, for the links that
    /// used it to find.
    datagrams: Vec<Result<Datagrams, Fault>>,
    shared: Option<SharedReceives>,
    pub cq: Arc<Cq>,
}

impl Port {
    pub fn open(
        device: &Arc<Device>,
        name: PortName,
        domain: u32,
        settings: &Settings,
    ) -> Result<Self, Fault> {
        let profile = Profile::read(device, name.number, settings)?;
        // A capability can lift a low limit, which only an attempt shows.
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let roomy = limit >= ROOMY_MEMLOCK as u64 || Slots::new(device, 1, ROOMY_MEMLOCK).is_ok();
        let budget = if roomy { ROOMY } else { TIGHT };
        let links = if roomy { settings.rc_max_peers.clamp(64, 2048) as u32 } else { 8 };
        let entries = 2 * links * completions(budget.credits / 4);
        let cq = Cq::new(device, entries + 2 * budget.datagram_receives + 64)?;
        let shared = Srq::new(device, entries.min(Label::SLOTS)).ok().map(|srq| {
            let buffers = ReceiveBuffers::new(Label::new(0, Label::PORT), budget.packet);
            SharedReceives { srq, buffers, reserved: 0 }
        });
        Ok(Self {
            name,
            domain,
            profile,
            budget,
            fault: None,
            rc_links: 0,
            free_completions: cq.capacity(),
            retired: Vec::new(),
            datagrams: Vec::new(),
            shared,
            cq,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.cq.device
    }

    pub fn has_srq(&self) -> bool {
        self.shared.is_some()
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

    fn room_for_completions(&self, count: u32) -> Result<(), Fault> {
        if self.free_completions < count {
            return Err(Fault::new(Cause::TooManyPeers, "the completion queue is full"));
        }
        Ok(())
    }

    /// Makes the queues of an rc link, with a smaller window if memory is short.
    pub fn connect(
        &mut self,
        label: Label,
        pkey_index: u16,
        rdma: bool,
    ) -> Result<Connected, Fault> {
        let wide = self.budget.credits / if self.rc_links < WIDE_LINKS { 1 } else { 4 };
        let mut link = self
            .make_queues(label, wide.max(TIGHT.credits))
            .or_else(|_| self.make_queues(label, TIGHT.credits))?;
        link.queue.qp.prepare(self.name.number, pkey_index, rdma)?;
        let counters = &mut Counters::default();
        if let Some(buffers) = &mut link.buffers {
            buffers.post(&link.queue.qp, counters)?;
        } else if let Some(shared) = &mut self.shared {
            shared.buffers.post(&*shared.srq, counters)?;
            shared.reserved += link.credits + SPARE_RECEIVES;
        }
        self.rc_links += 1;
        self.free_completions -= completions(link.credits);
        Ok(link)
    }

    fn make_queues(&mut self, label: Label, credits: u32) -> Result<Connected, Fault> {
        self.room_for_completions(completions(credits))?;
        let (device, receives) = (&self.cq.device, credits + SPARE_RECEIVES);
        let slots = Slots::new(device, credits as usize, self.budget.packet)?;
        let shared = self.shared.as_mut().filter(|s| s.reserved + receives <= s.srq.capacity);
        let (srq, buffers) = match shared {
            Some(shared) => {
                let lacking = (shared.reserved + receives).saturating_sub(shared.buffers.count());
                if lacking > 0 {
                    shared.buffers.grow(device, lacking)?;
                }
                (Some(&shared.srq), None)
            }
            None => {
                let mut buffers = ReceiveBuffers::new(label, self.budget.packet);
                buffers.grow(device, receives)?;
                (None, Some(buffers))
            }
        };
        let shape =
            QpShape { transport: Transport::Rc, sends: credits, receives, srq, label: label.0 };
        let queue = SendQueue::new(Qp::new(&self.cq, &shape)?, slots, label);
        Ok(Connected { queue, buffers, credits })
    }

    /// Takes back what an rc link had reserved. Its queue pair is halted already.
    pub fn release(&mut self, link: Connected, now: Instant) {
        self.rc_links -= 1;
        self.free_completions += completions(link.credits);
        if let (Some(shared), true) = (&mut self.shared, link.queue.qp.srq.is_some()) {
            shared.reserved -= link.credits + SPARE_RECEIVES;
            self.retired.push((now, link.queue.qp));
        }
    }

    /// The index of the datagram queue pair for a partition, made at its first use.
    pub fn open_datagrams(&mut self, pkey_index: u16) -> Result<usize, Fault> {
        let serves = |open: &Datagrams| open.pkey_index == pkey_index;
        if let Some(index) = self.datagrams.iter().position(|open| open.as_ref().is_ok_and(serves))
        {
            return Ok(index);
        }
        let made = self.make_datagrams(pkey_index, self.budget);
        let made = made.or_else(|_| self.make_datagrams(pkey_index, TIGHT))?;
        self.free_completions -= made.queue.depth() as u32 + made.buffers.count();
        self.datagrams.push(Ok(made));
        Ok(self.datagrams.len() - 1)
    }

    fn make_datagrams(&self, pkey_index: u16, budget: Budget) -> Result<Datagrams, Fault> {
        let (sends, receives) = (budget.datagram_sends, budget.datagram_receives);
        self.room_for_completions(sends + receives)?;
        let label = Label::new(self.datagrams.len() as u32 + 1, Label::PORT);
        let size = budget.datagram.min(self.profile.mtu as usize);
        let slots = Slots::new(self.device(), sends as usize, size)?;
        let mut buffers = ReceiveBuffers::new(label, ROUTING_HEADER + size);
        buffers.grow(self.device(), receives)?;
        let shape =
            QpShape { transport: Transport::Ud, sends, receives, srq: None, label: label.0 };
        let qp = Qp::new(&self.cq, &shape)?;
        qp.start_datagrams(self.name.number, pkey_index)?;
        buffers.post(&qp, &mut Counters::default())?;
        Ok(Datagrams { queue: SendQueue::new(qp, slots, label), buffers, pkey_index })
    }

    /// The send side of a datagram queue pair, and the credits that each peer gets on it.
    pub fn datagram_queue(&mut self, index: usize) -> Result<(&mut SendQueue, u32), Fault> {
        let open = self.datagrams[index].as_mut().map_err(|fault| fault.clone())?;
        Ok((&mut open.queue, (open.buffers.count() / 2).min(MAX_CREDITS)))
    }

    /// Ends the datagram queue pair with this label. The port's other links are not affected.
    pub fn fail_datagrams(&mut self, label: Label, fault: Fault) {
        let entry = label.serial().checked_sub(1).and_then(|index| self.datagrams.get_mut(index));
        if let Some(entry) = entry
            && let Ok(open) = entry
        {
            self.free_completions += open.queue.depth() as u32 + open.buffers.count();
            *entry = Err(fault);
        }
    }

    /// Destroys the halted queue pairs whose time is up. Call it just after emptying the completion
    /// queue.
    pub fn destroy_retired(&mut self, now: Instant) {
        self.retired.retain(|(since, _)| now < *since + DESTROY_DELAY);
    }

    /// Handles a completion of one of the port's own queues, and gives the packet if it has one.
    pub fn complete(&mut self, completion: &ibv_wc) -> Option<&[u8]> {
        let (label, is_receive, slot) = Label::of(completion);
        let (succeeded, len) = (completion.status == IBV_WC_SUCCESS, completion.byte_len as usize);
        let Some(index) = label.serial().checked_sub(1) else {
            // A failed receive belongs to a halted link, which has its own report.
            return Some(self.shared.as_mut()?.buffers.take(slot, len)).filter(|_| succeeded);
        };
        // Anybody on the fabric can send a datagram that is too long for a slot.
        let too_long = is_receive && completion.status == IBV_WC_LOC_LEN_ERR;
        if !succeeded && !too_long {
            self.fail_datagrams(label, self.device().failure(completion));
            return None;
        }
        let datagrams = self.datagrams.get_mut(index)?.as_mut().ok()?;
        if is_receive {
            return datagrams.buffers.take(slot, len).get(ROUTING_HEADER..).filter(|_| succeeded);
        }
        datagrams.queue.retire(slot, drop);
        None
    }

    /// Posts the receives that [`Self::complete`] has emptied.
    pub fn repost(&mut self, counters: &mut Counters) {
        let mut result = self.shared.as_mut().map_or(Ok(()), |s| s.buffers.post(&*s.srq, counters));
        for datagrams in self.datagrams.iter_mut().flatten() {
            result = result.and(datagrams.buffers.post(&datagrams.queue.qp, counters));
        }
        self.note(result);
    }
}
