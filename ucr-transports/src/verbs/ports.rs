//! A worker's open ports, and the one descriptor that wakes it for any of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::Transport;
use super::adapters::Adapters;
use super::address::PortName;
use super::control::{End, Offer};
use super::datagrams::Datagrams;
use super::events::{Bell, DeviceEvent};
use super::fault::{Cause, Fault};
use super::label::Label;
use super::link::{Link, Plan};
use super::locality::Locality;
use super::port::Port;
use super::profile::Profile;
use super::survey::lack;
use crate::sys::descriptor::lift;

/// Connecting a link has blocked if it took this long, as it does while an address does not resolve.
const BLOCKED: Duration = Duration::from_millis(200);
/// Optional trials then wait this many times as long, so that they leave most of the time to work.
const REST: u32 = 4;

/// The descriptors by which a worker is woken.
struct Alarm {
    epoll: OwnedFd,
    bell: Arc<Bell>,
}

impl Alarm {
    fn new() -> io::Result<Self> {
        let epoll = lift(epoll::create(CreateFlags::CLOEXEC)?)?;
        let alarm = Self { epoll, bell: Arc::new(Bell::new()?) };
        alarm.add(alarm.bell.descriptor())?;
        Ok(alarm)
    }

    /// Two ports of one device have one descriptor for their events.
    fn add(&self, source: BorrowedFd) -> Result<(), Errno> {
        match epoll::add(&self.epoll, source, EventData::new_u64(0), EventFlags::IN) {
            Err(Errno::EXIST) => Ok(()),
            result => result,
        }
    }
}

/// What a device's event means for the links on the port with some serial number.
pub enum Harm {
    /// The one with this queue pair has failed.
    QueuePair(u32, Fault),
    /// Any may have lost its GID.
    Gids,
}

pub struct Ports {
    pub open: Vec<Port>,
    pub adapters: Arc<Adapters>,
    /// Numbers ports and links, so that a late completion of a closed one never matches a new one.
    serial: u32,
    /// Made at the first survey that finds a usable port.
    alarm: Option<Alarm>,
    /// Found at the first survey that leaves a choice of ports.
    locality: Option<Locality>,
    rests_until: Option<Instant>,
}

impl Ports {
    pub fn new(adapters: Arc<Adapters>) -> Self {
        Self {
            open: Vec::new(),
            adapters,
            serial: 0,
            alarm: None,
            locality: None,
            rests_until: None,
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.alarm.as_ref().map(|alarm| alarm.epoll.as_fd())
    }

    /// What to tell a new peer.
    pub fn offer(&mut self, now: Instant) -> Offer {
        let (reports, settings) = (self.adapters.survey(now), &self.adapters.settings);
        let mut ports: Vec<_> = reports.iter().filter_map(|report| report.offer.clone()).collect();
        let mut lacks = Transport::ALL.map(|transport| lack(&reports, settings, transport));
        if !ports.is_empty() && self.alarm.is_none() {
            match Alarm::new().map_err(|error| Fault::of("epoll_create", error)) {
                Ok(alarm) => self.alarm = Some(alarm),
                Err(fault) => (ports, lacks) = (Vec::new(), [Some(fault.clone()), Some(fault)]),
            }
        }
        if ports.len() > 1 {
            self.locality.get_or_insert_with(Locality::find).rate(&mut ports);
        }
        let ports = ports.into_iter().map(|(port, _)| port).collect();
        Offer { ports, lacks, max_rails: settings.max_rails }
    }

    pub fn find(&mut self, serial: u32) -> Option<&mut Port> {
        self.open.iter_mut().find(|port| port.serial == serial)
    }

    /// Checks whether each port is still there and active.
    pub fn check(&mut self) {
        self.open.iter_mut().for_each(Port::check);
    }

    fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1).max(1);
        self.serial
    }

    /// The port's index.
    fn find_or_open(&mut self, name: &PortName) -> Result<usize, Fault> {
        let usable = |port: &Port| port.name == *name && port.fault.is_none();
        if let Some(index) = self.open.iter().position(usable) {
            return Ok(index);
        }
        let (device, name) =
            (self.adapters.device(&name.device)?, (name.clone(), self.next_serial()));
        // It subscribes first, so that no change after the reading of the port is missed.
        let mailbox = self.alarm.as_ref().map(|alarm| device.subscribe(&alarm.bell));
        let mut port = Port::open(&device, name, &self.adapters.settings, self.adapters.budget)?;
        port.mailbox = mailbox;
        for source in port.cq.channel().into_iter().chain([device.events()]) {
            let added = self.alarm.as_ref().map_or(Ok(()), |alarm| alarm.add(source));
            added.map_err(|error| Fault::of("epoll_ctl", error))?;
        }
        self.open.push(port);
        Ok(self.open.len() - 1)
    }

    /// Closes the port at `index`, whose links are closed already.
    pub fn close(&mut self, index: usize) {
        let port = self.open.remove(index);
        let device = port.device();
        if port.fault.as_ref().is_some_and(|fault| fault.cause == Cause::NoDevice) {
            device.note_gone();
        }
        // Other workers and registrations can keep the device open for long.
        let is_last = self.open.iter().all(|other| other.device().serial != device.serial);
        for source in port.cq.channel().into_iter().chain(is_last.then(|| device.events())) {
            _ = self.alarm.as_ref().map(|alarm| epoll::delete(&alarm.epoll, source));
        }
    }

    /// Takes the devices' notices and events. What concerns links comes back, with their port's serial.
    pub fn take_events(&mut self) -> Vec<(u32, Harm)> {
        for port in &self.open {
            port.cq.take_notices();
            port.device().distribute_events();
        }
        self.alarm.iter().for_each(|alarm| alarm.bell.silence());
        let mut harms = Vec::new();
        for port in &mut self.open {
            for event in port.mailbox.as_ref().map(|it| it.take()).unwrap_or_default() {
                harms.extend(on_event(port, event, &self.adapters).map(|harm| (port.serial, harm)));
            }
        }
        harms
    }

    /// Connects a link to the other end.
    pub fn connect(&mut self, link: &mut Link, remote: End, leads: bool) {
        let Some(port) = self.open.iter().find(|port| port.serial == link.port) else { return };
        let start = Instant::now();
        let result = link.connect(port, remote, leads, &self.adapters.settings);
        let took = start.elapsed();
        if result.is_err() && took >= BLOCKED {
            self.rests_until = Some(start + took * (1 + REST));
        }
        link.note(result);
    }

    /// Makes this end of a link to the peer at `index`.
    pub fn link(&mut self, plan: Plan, index: usize) -> Result<Link, Fault> {
        if plan.is_optional && self.rests_until.is_some_and(|end| Instant::now() < end) {
            return Err(Fault::new(Cause::Postponed, "its trial is put off"));
        }
        let settings = &self.adapters.settings;
        let (rc_peers, most) = (self.open.iter().map(|port| port.rc_peers), settings.rc_max_peers);
        let has_ud = settings.transports[Transport::Ud as usize];
        if plan.is_rc_peer() && has_ud && rc_peers.sum::<usize>() >= most {
            let reason = format!("the worker has its {most} rc peers already");
            return Err(Fault::new(Cause::TooManyPeers, reason));
        }
        let (label, name) = (Label::new(self.next_serial(), index), plan.path.local.port.clone());
        let index = self.find_or_open(&name).map_err(|fault| fault.at(&name))?;
        let port = &mut self.open[index];
        port.check();
        if let Some(fault) = &port.fault {
            return Err(fault.clone());
        }
        Link::new(port, plan, label, &self.adapters.settings).map_err(|fault| fault.at(&name))
    }
}

fn on_event(port: &mut Port, event: DeviceEvent, adapters: &Adapters) -> Option<Harm> {
    match event {
        DeviceEvent::QueuePair(number, fault) => {
            let has_it = |it: &Datagrams| it.queue.qp.number() == number;
            match port.datagrams.iter().position(|it| it.as_ref().is_ok_and(has_it)) {
                Some(index) => port.fail_datagrams(index, fault),
                None => return Some(Harm::QueuePair(number, fault)),
            }
        }
        DeviceEvent::Queue(address, fault) if port.has_queue(address) => port.note(Err(fault)),
        DeviceEvent::Queue(..) => {}
        DeviceEvent::Fatal(fault) => port.note(Err(fault)),
        DeviceEvent::Port => {
            adapters.forget_survey();
            match Profile::read(port.device(), port.name.number, &adapters.settings) {
                // On a shared device, the GIDs change whenever another container starts or ends.
                Ok(new) if port.profile.differs_only_in_gids(&new) => {
                    port.profile = new;
                    return Some(Harm::Gids);
                }
                Ok(_) => {
                    port.note(Err(Fault::new(Cause::PortDown, "the port's addresses changed")))
                }
                Err(fault) => port.note(Err(fault)),
            }
        }
    }
    None
}
