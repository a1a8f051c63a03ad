//! One path to one peer: its queues, its window and its watchdog.
//!
//! A new link passes its trial once a test packet of full size has gone each way. A small packet goes
//! first, so that a path with too small an MTU can be told from a dead one.

use std::sync::Arc;
use std::time::Instant;

use super::address::{self, Gid, GidKind, Marks};
use super::control::End;
use super::device::Device;
use super::fault::{Cause, Fault, unguessable};
use super::label::Label;
use super::objects::{Connection, Destination};
use super::paths::Path;
use super::port::{Connected, Landing, Port};
use super::rdma::{Ending, Limits, Transfers};
use super::receives::Received;
use super::sends::{Counters, Local, OnCompletion, Operation, Work};
use super::watchdog::{self, Tick, Watchdog};
use super::{Settings, Transport};
use crate::lane::Effort;
use crate::reliable::{Outbound, Packet, Share, Shares, Terms, Violation, Window};

/// RDMA reads in flight on one link.
const MAX_READS: u32 = 16;

enum Queues {
    Own(Box<Connected>),
    /// The index of the port's datagram queue pair, the peer's part of it, and the peer's own.
    Shared(usize, Share, Option<Arc<Destination>>),
}

/// What a link is to be.
pub struct Plan {
    pub path: Path,
    pub attempt: u32,
    /// Rail 0 carries the stream. The others only help with large messages.
    pub rail: u8,
    /// Whether the peer may reach this process's registered memory.
    pub rdma: bool,
    /// See [`Marks::flow`].
    pub flow: u16,
    /// The peer has a lane already, so this link can wait.
    pub is_optional: bool,
}

impl Plan {
    /// Whether it counts towards the limit on rc peers.
    pub fn is_rc_peer(&self) -> bool {
        self.path.transport == Transport::Rc && self.rail == 0
    }
}

/// What a link needs of its session to send.
pub struct Turn<'a> {
    pub stream: &'a mut Outbound,
    pub now: Instant,
    pub counters: &'a mut Counters,
    pub effort: &'a mut Effort,
}

pub struct Link {
    pub plan: Plan,
    /// The serial number of its port.
    pub port: u32,
    pub label: Label,
    pub local: End,
    /// Why the link has to be closed.
    pub fault: Option<Fault>,
    source: Gid,
    /// Declared before `transfers`, so that the queue pair ends before their memory is given up.
    queues: Queues,
    pub transfers: Transfers,
    pub device: Arc<Device>,
    /// This and `window` are set by [`Self::connect`].
    pub remote: Option<End>,
    window: Option<Window>,
    watchdog: Watchdog,
    /// See [`watchdog::patience`].
    patience: u32,
    /// It has passed its trial, and is in use.
    pub is_chosen: bool,
    /// Whether anything has come from the peer, and whether its test packet has.
    pub has_heard: bool,
    pub received_test: bool,
    /// Whether the peer has sent bytes of its stream, and so has chosen this link.
    pub received_stream: bool,
    /// How far the stream was posted, and how far the device says that it arrived.
    posted: u64,
    pub delivered: u64,
}

impl Link {
    /// Makes this end.
    pub fn new(
        port: &mut Port,
        plan: Plan,
        label: Label,
        settings: &Settings,
    ) -> Result<Self, Fault> {
        let (path, addresses) = (&plan.path, &port.profile.addresses);
        // If the port's address has changed since the offer, its successor serves.
        let sources = addresses.gids.iter().filter(|gid| gid.kind == path.kind);
        let source = sources.min_by_key(|gid| gid.value != path.local.gid);
        let pkey = addresses.pkeys.iter().find(|pkey| pkey.partition() == path.partition);
        let (Some(&source), Some(&pkey)) = (source, pkey) else {
            return Err(Fault::new(Cause::NoPath, "the port has lost its GID or P_Key"));
        };
        let token = unguessable()? & !Label::PEER_MASK | label.peer() as u64;
        let (mtu, rdma) =
            (port.profile.mtu.min(path.mtu), plan.rdma && path.transport == Transport::Rc);
        let (mut prepared, lends) = (Ok(()), path.transport == Transport::Ud || port.has_srq());
        let (queue_pair, packet, credits, queues) = match path.transport {
            Transport::Rc => {
                let own = port.connect(label, plan.rail == 0)?;
                prepared = own.queue.qp.prepare(port.name.number, pkey.index, rdma);
                let packet = own.queue.packet_size() as u32;
                let credits = match &own.landing {
                    Landing::Shared(share) => share.credits(),
                    Landing::Own(_, credits) => *credits,
                };
                (own.queue.qp.number(), packet, credits, Queues::Own(Box::new(own)))
            }
            Transport::Ud => {
                let index = port.open_datagrams(pkey.index)?;
                let datagrams = port.datagrams[index].as_mut().map_err(|fault| fault.clone())?;
                let (share, queue) = (datagrams.join()?, &datagrams.queue);
                let packet = mtu.min(queue.packet_size() as u32);
                (queue.qp.number(), packet, share.credits(), Queues::Shared(index, share, None))
            }
        };
        port.rc_peers += usize::from(plan.is_rc_peer());
        let local = End {
            terms: Terms { token, credits, lends },
            gid: source.value,
            lid: port.profile.addresses.lid,
            queue_pair,
            mtu,
            packet,
            reads: if rdma { port.device().limits.max_qp_rd_atom.min(MAX_READS) as u8 } else { 0 },
            domain: 0,
            needs_header: port.profile.needs_header,
        };
        let mut link = Self {
            patience: watchdog::patience(path.transport, settings.timeout_exponent),
            plan,
            port: port.serial,
            label,
            local,
            fault: None,
            source,
            queues,
            transfers: Transfers::default(),
            device: port.device().clone(),
            remote: None,
            window: None,
            watchdog: Watchdog::default(),
            is_chosen: false,
            has_heard: false,
            received_test: false,
            received_stream: false,
            posted: 0,
            delivered: 0,
        };
        link.note(prepared);
        Ok(link)
    }

    pub fn transport(&self) -> Transport {
        self.plan.path.transport
    }

    /// The MTU that the two ends have agreed on. It is no larger than a packet, so that the test
    /// packet shows whether it works.
    pub fn mtu(&self) -> u32 {
        let ends = [self.local].into_iter().chain(self.remote);
        ends.map(|end| end.mtu.min(end.packet)).min().unwrap_or(0)
    }

    /// How many bytes of the stream fit in a packet.
    pub fn room(&self) -> usize {
        let packet = self.remote.map_or(self.local.packet, |end| end.packet.min(self.local.packet));
        packet as usize - Packet::LEN
    }

    /// Records the first failure.
    pub fn note(&mut self, result: Result<(), Fault>) {
        if let (Err(fault), None) = (result, &self.fault) {
            self.fault = Some(fault.at(&self.plan.path.local.port));
        }
    }

    /// Fails the link if its GID has left the port's table.
    pub fn check_gid(&mut self) {
        if self.device.gid(self.plan.path.local.port.number, self.source.index)
            != Some(self.source.value)
        {
            self.note(Err(Fault::new(Cause::PortDown, "the port's addresses changed")));
        }
    }

    /// Connects the link to the other end. The side that `leads` sends first, because the other side
    /// is ready by then.
    pub fn connect(
        &mut self,
        port: &Port,
        remote: End,
        leads: bool,
        settings: &Settings,
    ) -> Result<(), Fault> {
        self.remote = Some(remote);
        let (local, mtu) = (self.local, self.mtu());
        let marks = Marks {
            traffic_class: port.profile.traffic_class(self.source.kind, settings),
            service_level: settings.service_level,
            flow: self.plan.flow,
            needs_header: local.needs_header || remote.needs_header,
        };
        let route = address::route(port.name.number, self.source, (remote.gid, remote.lid), marks);
        match &mut self.queues {
            Queues::Own(own) => own.queue.qp.connect(&Connection {
                route,
                mtu,
                remote_number: remote.queue_pair,
                first_sent: (remote.terms.token >> 32) as u32,
                first_received: (local.terms.token >> 32) as u32,
                reads_out: self.device.limits.max_qp_init_rd_atom.min(remote.reads.into()) as u8,
                reads_in: local.reads,
                timeout_exponent: settings.timeout_exponent,
            })?,
            Queues::Shared(_, _, destination) => {
                let made = Destination::new(&self.device, route, remote.queue_pair)?;
                *destination = Some(Arc::new(made));
            }
        }
        let mut window = Window::new(self.transport() == Transport::Ud, local.terms, remote.terms);
        if leads {
            window.ping(Packet::ASKS);
            window.test();
        }
        self.window = Some(window);
        Ok(())
    }

    /// Whether there may be work that only lacks room in a queue that other peers share.
    pub fn is_crowded_out(&self, port: &mut Port) -> bool {
        let Queues::Shared(index, ..) = self.queues else { return false };
        port.datagrams[index].as_mut().is_ok_and(|it| !it.queue.has_room(&mut port.pool))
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
        self.has_heard = true;
        if window.receive(packet, stream, now)? {
            self.watchdog = Watchdog::default();
        }
        // The follower answers the leader's test, so the leader has proof of both ways with one.
        if packet.has(Packet::PADDED) && !std::mem::replace(&mut self.received_test, true) && !leads
        {
            window.test();
        }
        Ok(())
    }

    /// Takes the `len` bytes in a slot of the link's own receive buffers.
    pub fn take_received(&mut self, slot: usize, len: usize) -> Option<Received> {
        let Queues::Own(own) = &mut self.queues else { return None };
        let Landing::Own(buffers, _) = &mut own.landing else { return None };
        buffers.take(slot, 0, len)
    }

    /// Retires requests up to the one in `slot`, and reports each transfer that this ends.
    pub fn complete(&mut self, slot: usize, mut transferred: impl FnMut(usize)) {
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
        if let (true, Some(window)) = (self.watchdog.on_reply(), &mut self.window) {
            window.hurry(now);
        }
        let limit = if self.is_chosen { self.patience } else { watchdog::TRIAL_PROBES };
        if self.watchdog.answered_probes >= limit {
            let reason = "the peer answers on its socket, but packets do not get through";
            let hint = match self.source.kind {
                GidKind::Other => {
                    "; on EFA both hosts need one subnet, and a security group that allows all \
                     traffic to and from itself"
                }
                _ => "",
            };
            self.note(Err(Fault::new(Cause::Failed, format!("{reason}{hint}"))));
        }
    }

    /// Runs the watchdog.
    pub fn watch(&mut self, port: &mut Port, leads: bool, now: Instant) -> Option<Tick> {
        let (window, awaits_test) = (self.window.as_mut()?, leads && !self.received_test);
        if !window.is_waiting() && self.transfers.is_empty() && !awaits_test {
            self.watchdog = Watchdog::default();
            return None;
        }
        self.watchdog.tick(now).inspect(|tick| match tick {
            Tick::Ask => window.ask(),
            Tick::Probe | Tick::Wait => port.check_lately(now),
        })
    }

    /// The peer's share of receives that it has in common with others, and their accounts.
    fn share<'a>(&'a mut self, port: &'a mut Port) -> Option<(&'a mut Share, &'a mut Shares)> {
        let (share, receives) = match &mut self.queues {
            Queues::Own(own) => match &mut own.landing {
                Landing::Shared(share) => (share, &mut port.shared.as_mut()?.receives),
                Landing::Own(..) => return None,
            },
            Queues::Shared(index, share, _) => {
                (share, &mut port.datagrams[*index].as_mut().ok()?.receives)
            }
        };
        Some((share, &mut receives.shares))
    }

    /// Takes back credits that the peer has borrowed and no longer needs.
    pub fn sweep(&mut self, port: &mut Port) {
        self.share(port).into_iter().for_each(|(share, shares)| shares.sweep(share));
    }

    /// Brings the credits that the next packets grant up to date.
    fn adjust_credits(&mut self, port: &mut Port) -> Option<()> {
        let wants_more = self.window.as_mut()?.take_demand();
        let (share, shares) = self.share(port)?;
        shares.adjust(share, wants_more);
        let credits = share.credits();
        self.window.as_mut().map(|window| window.grant(credits))
    }

    /// Posts all that the window and the queue have room for, with one call.
    pub fn pump(&mut self, port: &mut Port, turn: &mut Turn) -> Result<(), Fault> {
        self.adjust_credits(port);
        let (full, carries) = (self.room(), self.is_chosen && self.plan.rail == 0);
        let (Some(window), pool) = (&mut self.window, &mut port.pool) else { return Ok(()) };
        let (queue, destination) = match &mut self.queues {
            Queues::Own(own) => {
                // Receives are posted again before any packet tells the peer that it has these
                // credits again.
                if let Landing::Own(buffers, _) = &mut own.landing {
                    buffers.post(&own.queue.qp, turn.counters)?;
                }
                (&mut own.queue, None)
            }
            Queues::Shared(index, _, destination) => {
                let datagrams = port.datagrams[*index].as_mut().map_err(|fault| fault.clone())?;
                (&mut datagrams.queue, destination.as_ref())
            }
        };
        while queue.has_room(pool) {
            let room = if carries { full } else { 0 };
            let Some((packet, range)) = window.next(turn.stream, room, turn.now) else { break };
            let local = match turn.stream.locate(&range) {
                None if packet.has(Packet::PADDED) => queue.bounce(full, pool, |it| it.fill(0)),
                None => Local::Nothing,
                // The stream gives up all registered buffers when its link changes.
                Some((buffer, bytes)) if buffer.key().is_some() => {
                    Local::Pooled(buffer.clone(), bytes)
                }
                Some((buffer, bytes)) => {
                    turn.effort.copied += bytes.len() as u64;
                    queue.bounce(bytes.len(), pool, |it| it.copy_from_slice(buffer.read(bytes)))
                }
            };
            let position = if range.is_empty() { 0 } else { range.end };
            self.posted = self.posted.max(position);
            // The packet that takes the last credit asks for a completion too, because no later one
            // could ask for the completion that `confirm` needs.
            let confirms =
                packet.has(Packet::NUMBERED) && (range.is_empty() || !window.has_credit());
            let signal = confirms && destination.is_none();
            let on_completion =
                OnCompletion { position, destination: destination.cloned(), ..Default::default() };
            let work = Work { operation: Operation::Send(packet), local, signal, on_completion };
            // SAFETY: the request uses only buffers that the queue keeps.
            unsafe { queue.push(work, turn.counters) };
        }
        let limits = Limits {
            max_message: port.profile.max_message as usize,
            soft_roce: self.device.is_soft_roce(),
        };
        self.transfers.pump(queue, pool, limits, turn);
        let result = queue.post(turn.counters);
        if let (Err(fault), Queues::Shared(index, ..)) = (&result, &self.queues) {
            port.fail_datagrams(*index, fault.clone());
        }
        result
    }

    /// Ends the link, and gives the transfers that it leaves undone. No device touches
    /// their memory afterwards.
    pub fn close(self, port: Option<&mut Port>) -> Vec<(usize, Ending)> {
        if let Some(port) = port {
            port.rc_peers -= usize::from(self.plan.is_rc_peer());
            match self.queues {
                Queues::Own(own) => port.release(*own),
                Queues::Shared(index, share, _) => {
                    if let Ok(datagrams) = &mut port.datagrams[index] {
                        datagrams.receives.shares.leave(share);
                    }
                }
            }
        }
        self.transfers.abandon()
    }
}
