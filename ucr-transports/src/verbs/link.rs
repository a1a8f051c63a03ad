//! One path to one peer: its queues, its window and its watchdog. A new link passes its trial once
//! a test packet of full size has gone each way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Transport;
use super::abi::*;
use super::control::End;
use super::fault::{Cause, Fault, unguessable};
use super::objects::{Connection, Destination};
use super::paths::{self, Gid, Path};
use super::port::{Connected, Port};
use super::queues::{Counters, Label, Local, OnCompletion, ReceiveBuffers, Work};
use super::rdma::{Ending, Limits, Transfers};
use crate::reliable::{Outbound, Packet, Terms, Violation, Window};

/// How often the watchdog checks a link whose packets are not acknowledged.
const TICK: Duration = Duration::from_millis(250);
/// A link is dead once its peer has answered this many probes on the socket but nothing on the
/// link, for rc and for ud. The limit is higher on rc, where the device reports a dead path sooner,
/// and a long RDMA request may delay an answer.
const PROBE_LIMITS: [u32; 2] = [40, 12];
/// RDMA reads in flight on one link.
const MAX_READS: u32 = 16;

enum Queues {
    Own(Box<Connected>),
    /// The index of the port's datagram queue pair, and the peer's.
    Shared(usize, Option<Arc<Destination>>),
}

/// Tells a dead path from a peer that is stopped or busy.
#[derive(Default)]
struct Watchdog {
    due: Option<Instant>,
    ticks: u32,
    answered_probes: u32,
    probing: bool,
}

pub struct Link {
    pub attempt: u32,
    pub path: Path,
    pub label: Label,
    pub local: End,
    /// Why the link has to be closed.
    pub fault: Option<Fault>,
    source: Gid,
    /// Declared before `transfers`, so that the queue pair ends before their memory is given up.
    queues: Queues,
    pub transfers: Transfers,
    /// This and `window` are set by [`Self::connect`].
    pub remote: Option<End>,
    window: Option<Window>,
    watchdog: Watchdog,
    received_test: bool,
    /// Whether the peer has sent bytes of its stream, and so has chosen this link.
    pub received_stream: bool,
    test_acknowledged: bool,
    /// How far the stream was posted, and how far the device says that it arrived.
    posted: u64,
    pub delivered: u64,
}

impl Link {
    /// Makes this end. Without `rdma`, the peer can reach none of this process's memory.
    pub fn new(
        port: &mut Port,
        path: Path,
        attempt: u32,
        label: Label,
        rdma: bool,
    ) -> Result<Self, Fault> {
        let addresses = &port.profile.addresses;
        let source = addresses.gids.iter().find(|gid| gid.kind == path.kind);
        let pkey = addresses.pkeys.iter().find(|pkey| pkey.partition() == path.partition);
        let (Some(&source), Some(&pkey)) = (source, pkey) else {
            return Err(Fault::new(Cause::NoPath, "the port has lost its GID or P_Key"));
        };
        let (queue_pair, packet, credits, queues) = match path.transport {
            Transport::Rc => {
                let own = port.connect(label, pkey.index, rdma)?;
                (
                    own.queue.qp.number(),
                    own.queue.slot_size(),
                    own.credits,
                    Queues::Own(Box::new(own)),
                )
            }
            Transport::Ud => {
                let index = port.open_datagrams(pkey.index)?;
                let (queue, credits) = port.datagram_queue(index)?;
                (queue.qp.number(), queue.slot_size(), credits, Queues::Shared(index, None))
            }
        };
        let token = unguessable()? & !Label::PEER_MASK | label.peer() as u64;
        let rdma = rdma && path.transport == Transport::Rc;
        let local = End {
            terms: Terms { token, credits },
            gid: source.value,
            lid: port.profile.addresses.lid,
            queue_pair,
            mtu: port.profile.mtu,
            packet: packet as u32,
            reads: if rdma { port.device().limits.max_qp_rd_atom.min(MAX_READS) as u8 } else { 0 },
            domain: port.domain,
            needs_header: port.profile.needs_header,
        };
        Ok(Self {
            attempt,
            path,
            label,
            local,
            fault: None,
            source,
            queues,
            transfers: Transfers::default(),
            remote: None,
            window: None,
            watchdog: Watchdog::default(),
            received_test: false,
            received_stream: false,
            test_acknowledged: false,
            posted: 0,
            delivered: 0,
        })
    }

    /// Records the first failure.
    pub fn note(&mut self, result: Result<(), Fault>) {
        if let (Err(fault), None) = (result, &self.fault) {
            self.fault = Some(fault.at(&self.path.local));
        }
    }

    /// Connects the link to the other end. The side that `leads` sends its test packet first,
    /// because the other side is ready by then.
    pub fn connect(&mut self, port: &Port, remote: End, leads: bool) -> Result<(), Fault> {
        let (local, header) = (self.local, self.local.needs_header || remote.needs_header);
        let route = paths::route(port.name.number, self.source, remote.gid, remote.lid, header);
        match &mut self.queues {
            Queues::Own(own) => own.queue.qp.connect(&Connection {
                route,
                // The MTU is no larger than a packet, so that the test packet shows whether it works.
                mtu: local.mtu.min(remote.mtu).min(local.packet).min(remote.packet),
                remote_number: remote.queue_pair,
                first_sent: (remote.terms.token >> 32) as u32,
                first_received: (local.terms.token >> 32) as u32,
                reads_out: port.device().limits.max_qp_init_rd_atom.min(remote.reads.into()) as u8,
                reads_in: local.reads,
            })?,
            Queues::Shared(_, destination) => {
                let made = Destination::new(port.device(), route, remote.queue_pair)?;
                *destination = Some(Arc::new(made));
            }
        }
        let mut window =
            Window::new(self.path.transport == Transport::Ud, local.terms, remote.terms);
        if leads {
            window.ping(Packet::PADDED | Packet::ASKS);
        }
        (self.remote, self.window) = (Some(remote), Some(window));
        Ok(())
    }

    /// Whether a packet of full size has gone each way.
    pub fn has_passed_trial(&self) -> bool {
        self.received_test && self.test_acknowledged
    }

    /// Whether there is work that only lacks room in a queue that other peers share.
    pub fn is_crowded_out(&self, port: &mut Port) -> bool {
        matches!(self.queues, Queues::Shared(index, _) if port.datagram_queue(index).is_ok_and(|(queue, _)| queue.is_full()))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.window.as_ref()?.deadline().into_iter().chain(self.watchdog.due).min()
    }

    /// Takes the header of a packet that carried this link's token.
    pub fn receive(
        &mut self,
        packet: &Packet,
        stream: &mut Outbound,
        leads: bool,
        now: Instant,
    ) -> Result<(), Violation> {
        let Some(window) = &mut self.window else {
            return Err(Violation("it sent a packet before the link was ready"));
        };
        if window.receive(packet, stream, now)? {
            (self.test_acknowledged, self.watchdog) = (true, Watchdog::default());
        }
        if packet.has(Packet::PADDED) && !std::mem::replace(&mut self.received_test, true) && !leads
        {
            window.ping(Packet::PADDED | Packet::ASKS);
        }
        Ok(())
    }

    /// Lends the link's own receive buffers, if it has any, or takes them back.
    pub fn swap_buffers(&mut self, buffers: Option<ReceiveBuffers>) -> Option<ReceiveBuffers> {
        let Queues::Own(own) = &mut self.queues else { return None };
        std::mem::replace(&mut own.buffers, buffers)
    }

    /// Retires requests up to the one in `slot`, and reports each transfer that this ends.
    pub fn complete(&mut self, slot: usize, mut transferred: impl FnMut(u64)) {
        let Queues::Own(own) = &mut self.queues else { return };
        own.queue.retire(slot, |on_completion| {
            self.delivered = self.delivered.max(on_completion.position);
            if let Some(last) = on_completion.piece {
                self.watchdog = Watchdog::default();
                self.transfers.complete(last).into_iter().for_each(&mut transferred);
            }
        });
    }

    /// Asks for early confirmation that all posted packets have arrived. On rc the device gives it,
    /// without the peer's software.
    pub fn confirm(&mut self) {
        let Some(window) = &mut self.window else { return };
        match &self.queues {
            Queues::Own(own) if self.delivered >= self.posted || own.queue.is_signalled() => {}
            Queues::Own(_) => window.ping(0),
            Queues::Shared(..) => window.ask(),
        }
    }

    /// The peer has answered a probe.
    pub fn on_probe_reply(&mut self, now: Instant) {
        if let (true, Some(window)) = (std::mem::take(&mut self.watchdog.probing), &mut self.window)
        {
            self.watchdog.answered_probes += 1;
            window.hurry(now);
        }
        if self.watchdog.answered_probes >= PROBE_LIMITS[self.path.transport as usize] {
            let reason = "the peer answers on its socket, but packets do not get through";
            self.note(Err(Fault::new(Cause::Failed, reason)));
        }
    }

    /// Runs the watchdog. If it ticks, says whether the peer has to be probed on the socket.
    pub fn watch(&mut self, port: &mut Port, leads: bool, now: Instant) -> Option<bool> {
        let (window, watchdog) = (self.window.as_mut()?, &mut self.watchdog);
        let awaits_test = leads && !self.received_test;
        if !window.is_waiting() && self.transfers.is_empty() && !awaits_test {
            *watchdog = Watchdog::default();
            return None;
        }
        if now < *watchdog.due.get_or_insert(now + TICK) {
            return None;
        }
        watchdog.due = Some(now + TICK);
        watchdog.ticks = watchdog.ticks.saturating_add(1);
        // On rc the first tick is ordinary: the receiver acknowledges only every half window.
        if watchdog.ticks == 1 {
            window.ask();
            return Some(false);
        }
        port.check();
        Some(!std::mem::replace(&mut watchdog.probing, true))
    }

    /// Posts all that the window and the queue have room for, with one call. A link on trial
    /// does not carry the stream.
    pub fn pump(
        &mut self,
        port: &mut Port,
        stream: &mut Outbound,
        carries: bool,
        now: Instant,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let (Some(window), Some(remote)) = (&mut self.window, &self.remote) else { return Ok(()) };
        let limits = Limits {
            max_message: port.profile.max_message as usize,
            soft_roce: port.device().is_soft_roce(),
        };
        let (queue, destination) = match &mut self.queues {
            Queues::Own(own) => {
                // Receives are posted again before any packet tells the peer that it has these
                // credits again.
                own.buffers.as_mut().map_or(Ok(()), |b| b.post(&own.queue.qp, counters))?;
                (&mut own.queue, None)
            }
            Queues::Shared(index, destination) => {
                (port.datagram_queue(*index)?.0, destination.as_ref())
            }
        };
        let full = self.local.packet.min(remote.packet) as usize - Packet::LEN;
        while !queue.is_full() {
            let room = if carries { full } else { 0 };
            let Some((packet, range)) = window.next(stream, room, now) else { break };
            let len = (range.end - range.start) as usize;
            let size = Packet::LEN + if packet.has(Packet::PADDED) { full } else { len };
            let (header, body) = queue.next_slot(size).split_at_mut(Packet::LEN);
            header.copy_from_slice(&packet.encode());
            stream.copy(range.start, &mut body[..len]);
            body[len..].fill(0);
            let position = if len > 0 { range.end } else { 0 };
            self.posted = self.posted.max(position);
            // The packet that takes the last credit asks for a completion too, because no later one
            // could ask for the completion that `confirm` needs.
            let confirms = packet.has(Packet::NUMBERED) && (len == 0 || !window.has_credit());
            let work = Work {
                opcode: IBV_WR_SEND,
                local: Local::Slot(size),
                remote: rdma_t::default(),
                signal: confirms && destination.is_none(),
                on_completion: OnCompletion {
                    position,
                    destination: destination.cloned(),
                    ..Default::default()
                },
            };
            // SAFETY: the request uses only its slot.
            unsafe { queue.push(work, counters) };
        }
        self.transfers.pump(queue, limits, counters);
        let result = queue.post(counters);
        if let (Err(fault), Some(_)) = (&result, destination) {
            let label = queue.label;
            port.fail_datagrams(label, fault.clone());
        }
        result
    }

    /// Ends the link, and gives the transfers that it leaves undone. No device touches
    /// their memory afterwards.
    pub fn close(self, port: Option<&mut Port>, now: Instant) -> Vec<(u64, Ending)> {
        if let Queues::Own(own) = self.queues {
            own.queue.qp.halt();
            if let Some(port) = port {
                port.release(*own, now);
            }
        }
        self.transfers.abandon()
    }
}
