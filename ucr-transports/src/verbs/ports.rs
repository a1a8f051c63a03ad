//! A worker's open ports, and the one descriptor that wakes it for any of them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::control::Offer;
use super::device::DeviceList;
use super::fault::{Cause, Fault};
use super::library::Library;
use super::link::Link;
use super::paths::{Path, PortName};
use super::port::Port;
use super::queues::Label;
use super::survey::{PortReport, lack, survey_with};
use super::{Settings, Transport};
use crate::sys::descriptor::lift;

/// A survey that found a port down or absent is repeated after this long.
const SURVEY_AGE: Duration = Duration::from_secs(2);

pub struct Ports {
    pub open: Vec<Port>,
    pub settings: Settings,
    library: Result<&'static Library, Fault>,
    surveyed: Option<(Instant, Vec<PortReport>)>,
    /// Numbers ports and links, so that a late completion or key of a closed one never matches a
    /// new one.
    serial: u32,
    /// Made at the first survey that finds a usable port.
    epoll: Option<OwnedFd>,
}

impl Ports {
    pub fn new(library: Result<&'static Library, Fault>, settings: Settings) -> Self {
        Self { open: Vec::new(), settings, library, surveyed: None, serial: 0, epoll: None }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    /// What to tell a new peer.
    pub fn offer(&mut self, now: Instant) -> Offer {
        let may_return = |report: &PortReport| {
            matches!(
                &report.transports[0],
                Err(Fault { cause: Cause::PortDown | Cause::NoDevice, .. })
            )
        };
        self.surveyed.take_if(|(when, all)| now > *when + SURVEY_AGE && all.iter().any(may_return));
        let (_, reports) = self.surveyed.get_or_insert_with(|| {
            let wanted = self.settings.transports.contains(&true);
            (now, if wanted { survey_with(self.library.clone(), &self.settings) } else { vec![] })
        });
        let ports: Vec<_> = reports.iter().filter_map(|report| report.offer.clone()).collect();
        if !ports.is_empty() && self.epoll.is_none() {
            let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(Into::into).and_then(lift);
            match epoll.map_err(|e| Fault::of("epoll_create", e)) {
                Ok(epoll) => self.epoll = Some(epoll),
                Err(fault) => {
                    return Offer { ports: vec![], lacks: [Some(fault.clone()), Some(fault)] };
                }
            }
        }
        Offer {
            ports,
            lacks: Transport::ALL.map(|transport| lack(reports, &self.settings, transport)),
        }
    }

    pub fn find(&mut self, domain: u32) -> Option<&mut Port> {
        self.open.iter_mut().find(|port| port.domain == domain)
    }

    /// Checks whether each port is still there and active.
    pub fn check(&mut self) {
        self.open.iter_mut().for_each(Port::check);
    }

    fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1).max(1);
        self.serial
    }

    fn find_or_open(&mut self, name: &PortName) -> Result<&mut Port, Fault> {
        let usable = |port: &Port| port.name == *name && port.fault.is_none();
        if let Some(index) = self.open.iter().position(usable) {
            return Ok(&mut self.open[index]);
        }
        let device = DeviceList::new(self.library.clone()?)?.open(&name.device)?;
        let port = Port::open(&device, name.clone(), self.next_serial(), &self.settings)?;
        for source in [port.cq.channel(), device.events()] {
            let add = |epoll| epoll::add(epoll, source, EventData::new_u64(0), EventFlags::IN);
            self.epoll.as_ref().map_or(Ok(()), add).map_err(|e| Fault::of("epoll_ctl", e))?;
        }
        let index = self.open.len();
        self.open.push(port);
        Ok(&mut self.open[index])
    }

    /// Closes the port at `index`, whose links are closed already.
    pub fn close(&mut self, index: usize) {
        let port = self.open.remove(index);
        // A registration can keep the device open for long, and its events would go unread.
        for source in [port.cq.channel(), port.device().events()] {
            let _ = self.epoll.as_ref().map(|epoll| epoll::delete(epoll, source));
        }
    }

    /// Makes this end of a link to the peer at `index`.
    pub fn link(
        &mut self,
        path: Path,
        attempt: u32,
        index: usize,
        rdma: bool,
    ) -> Result<Link, Fault> {
        let (rc_links, most) =
            (self.open.iter().map(|port| port.rc_links), self.settings.rc_max_peers);
        let has_ud = self.settings.transports[Transport::Ud as usize];
        if path.transport == Transport::Rc && has_ud && rc_links.sum::<usize>() >= most {
            let reason = format!("the worker has its {most} rc peers already");
            return Err(Fault::new(Cause::TooManyPeers, reason));
        }
        let (label, name) = (Label::new(self.next_serial(), index), path.local.clone());
        let port = self.find_or_open(&name).map_err(|fault| fault.at(&name))?;
        port.check();
        if let Some(fault) = &port.fault {
            return Err(fault.clone());
        }
        Link::new(port, path, attempt, label, rdma).map_err(|fault| fault.at(&name))
    }
}
