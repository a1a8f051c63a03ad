//! The host's interfaces at one moment, as far as `UCR_NET_DEVICES` leaves them to a worker.

use std::io;
use std::net::IpAddr;

use ucr_transports::sys::interfaces::{self, Interface};
use ucr_transports::sys::link::Links;
use ucr_transports::sys::routing::{self, Exit};
use ucr_transports::sys::socket::{self, Socket};

use crate::config::{Config, DeviceFilter, rdma_ports};
use crate::error::explain;
use crate::lane::Lane;
use crate::select::Route;

/// What `UCR_NET_DEVICES` means for a worker's TCP sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everywhere,
    /// It names only RDMA ports, whose wire-up may then use any interface.
    WireUpOnly,
    Listed,
    /// It matches neither an interface nor an RDMA port.
    Nowhere,
}

impl Scope {
    pub fn of(config: &Config) -> Self {
        let filter = &config.net_devices;
        if filter.is_all() {
            Self::Everywhere
        } else if interfaces::names().iter().any(|name| filter.allows(name)) {
            Self::Listed
        } else if rdma_ports().iter().any(|(device, port)| filter.asks_for_port(device, *port)) {
            Self::WireUpOnly
        } else {
            Self::Nowhere
        }
    }

    pub fn has_tcp_lane(self) -> bool {
        matches!(self, Self::Everywhere | Self::Listed)
    }

    pub fn is_restricted(self) -> bool {
        matches!(self, Self::Listed | Self::Nowhere)
    }
}

pub struct View {
    /// Best first.
    pub(super) all: Vec<Interface>,
    /// `None` if every interface may be used.
    filter: Option<DeviceFilter>,
    /// Why there is no list.
    pub(super) error: Option<io::Error>,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct End {
    /// The number of its device on its host.
    pub index: u32,
    pub mbps: Option<u32>,
    pub mtu: u32,
}

impl View {
    pub(super) fn read(config: &Config, scope: Scope) -> Self {
        let filter = scope.is_restricted().then(|| config.net_devices.clone());
        match interfaces::list() {
            Ok(all) => Self { all, filter, error: None },
            Err(error) => Self { all: Vec::new(), filter, error: Some(error) },
        }
    }

    pub(super) fn is_restricted(&self) -> bool {
        self.filter.is_some()
    }

    pub(super) fn allows(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.allows(name))
    }

    pub(super) fn usable(&self) -> impl Iterator<Item = &Interface> {
        self.all.iter().filter(|it| self.allows(&it.name))
    }

    pub(super) fn exit(
        &self,
        to: IpAddr,
        binding: (Option<IpAddr>, Option<u32>),
    ) -> io::Result<Exit> {
        routing::exit(to, binding, &self.all)
    }

    /// Why this side has no address of its own, if so.
    pub fn lack(&self) -> Option<String> {
        self.usable().next().is_none().then(|| match &self.error {
            Some(error) => format!("its interfaces cannot be listed: {}", explain(error)),
            None if self.is_restricted() => {
                let names = Vec::from_iter(interfaces::names()).join(", ");
                format!(
                    "UCR_NET_DEVICES allows no interface that is up with an address; it has {names}"
                )
            }
            None => "no interface is up with an address".into(),
        })
    }

    /// The number of the device through which a connected socket's packets leave, and their target.
    fn device_of(&self, socket: &Socket) -> Option<(u32, IpAddr)> {
        let (own, peer) =
            (socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?);
        let (from, to) = (own.ip().to_canonical(), peer.ip().to_canonical());
        let holder = |ip| self.all.iter().find(|it| it.ip == ip).map(|it| it.index);
        let routed = || {
            let exit = (!to.is_loopback()).then(|| self.exit(to, (Some(from), None)).ok())?;
            exit.map(|exit| exit.index)
        };
        let index = socket::bound_device(socket).or_else(routed).or_else(|| holder(from));
        Some((index.unwrap_or(0), to))
    }

    /// This side's end of a connected socket.
    pub fn end_of(&self, socket: &Socket) -> End {
        let index = self.device_of(socket).map_or(0, |(index, _)| index);
        let describe = |links: Links| {
            let name = links.name(index)?;
            Some(End { index, mbps: links.mbps(&name), mtu: links.mtu(&name)? })
        };
        Links::open().ok().and_then(describe).unwrap_or(End { index, ..End::default() })
    }

    pub fn name_of(&self, index: u32) -> String {
        let listed = self.all.iter().find(|it| it.index == index).map(|it| it.device().into());
        listed.or_else(|| Links::open().ok()?.name(index)).unwrap_or_else(|| "unknown".into())
    }

    /// The route of a connected TCP socket, as applications read it.
    pub fn route_of(&self, socket: &Socket) -> Option<Route> {
        let (index, to) = self.device_of(socket)?;
        Some(Route { lane: Lane::Tcp, device: self.name_of(index), peer: to.to_string() })
    }
}
