//! A worker's TCP port and its address, both of which follow the host's interfaces.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ucr_transports::sys::clock;
use ucr_transports::sys::interfaces::{Interface, needs_scope};
use ucr_transports::sys::socket::{self, Socket};

use super::{Scope, View};
use crate::config::Config;
use crate::log::log;
use crate::wireup::address::{Address, MOST_BYTES, MOST_TARGETS};
use crate::wireup::listeners::Sockets;
use crate::wireup::local::Host;

/// How old the list of interfaces may be for an address, and for a dial.
const FRESH_FOR_ADDRESS: Duration = Duration::from_millis(5);
const FRESH_FOR_DIAL: Duration = Duration::from_secs(1);
/// On how many single addresses a worker listens, at a descriptor each.
const MOST_SOCKETS: usize = 16;
/// How often the kernel may pick a port that turns out to be taken on another address.
const PORT_TRIES: usize = 16;

/// Any thread may use it, since a `SharedWorker` gives its address without its progress thread.
pub struct Publisher {
    host: Arc<Host>,
    scope: Scope,
    /// The address without any way to the worker.
    bare: Address,
    state: Mutex<State>,
}

struct State {
    view: Arc<View>,
    read_at: Duration,
    /// The worker's TCP listener, while that is open.
    sockets: Weak<Mutex<Sockets>>,
    port: u16,
    /// Every address that has been handed out, with the present one last.
    versions: Vec<Arc<Address>>,
}

impl Publisher {
    pub fn new(host: Arc<Host>, scope: Scope, bare: Address) -> Self {
        let view = Arc::new(View::read(&host.config, scope));
        let (sockets, versions) = (Weak::new(), vec![Arc::new(bare.clone())]);
        let state = State { view, read_at: clock::precise(), sockets, port: 0, versions };
        Self { host, scope, bare, state: state.into() }
    }

    /// Fills the worker's TCP listener, now and as the interfaces change.
    pub fn listen(&self, sockets: &Arc<Mutex<Sockets>>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.sockets = Arc::downgrade(sockets);
        self.publish(&mut state)
    }

    /// The address as it is now.
    pub fn address(&self) -> &Address {
        let state = self.refreshed(FRESH_FOR_ADDRESS);
        // SAFETY: no version is changed or dropped while `self` lives, and none moves in memory.
        state.versions.last().map_or(&self.bare, |last| unsafe { &*Arc::as_ptr(last) })
    }

    pub fn view(&self) -> Arc<View> {
        self.refreshed(FRESH_FOR_DIAL).view.clone()
    }

    /// Whether a peer on another host has anything to dial.
    pub fn can_be_called(&self) -> bool {
        let state = self.state.lock();
        state.versions.last().is_some_and(|it| it.targets.iter().any(|to| !to.ip().is_loopback()))
    }

    fn refreshed(&self, fresh_for: Duration) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if clock::precise() >= state.read_at + fresh_for {
            // A process that is short of descriptors keeps what it knew.
            let view = View::read(&self.host.config, self.scope);
            if view.error.is_none() {
                state.view = Arc::new(view);
                if let Err(error) = self.publish(&mut state) {
                    log!(debug, "not listening on a new address: {error}");
                }
            }
            state.read_at = clock::precise();
        }
        state
    }

    /// Listens where the view allows, and makes the address that leads there.
    fn publish(&self, state: &mut State) -> io::Result<()> {
        let Some(sockets) = state.sockets.upgrade() else { return Ok(()) };
        let (mut sockets, config, view) = (sockets.lock(), &self.host.config, &*state.view);
        let listened = if view.is_restricted() {
            listen_on_each(&mut sockets, &mut state.port, view, config)
        } else if state.port == 0 {
            listen_on_all(config).and_then(|socket| {
                state.port = port_of(&socket)?;
                sockets.add(socket)
            })
        } else {
            Ok(())
        };
        let bound = sockets.ips();
        let is_bound = |&ip: &IpAddr| {
            bound
                .iter()
                .any(|&it| it == ip || it.is_unspecified() && (it.is_ipv6() || ip.is_ipv4()))
        };
        let own = view.usable().map(|it| it.ip).filter(is_bound);
        let mut all = if bound.is_empty() { Vec::new() } else { config.advertised(state.port) };
        for target in own.map(|ip| SocketAddr::new(ip, state.port)) {
            all.extend((!all.contains(&target) && all.len() < MOST_TARGETS).then_some(target));
        }
        let address = Address { port: state.port, targets: all, ..self.bare.clone() };
        let address = address.shortened(MOST_BYTES);
        let known = state.versions.iter().position(|it| **it == address);
        let version = known.map_or_else(|| Arc::new(address), |at| state.versions.remove(at));
        let (has, count) = (version.targets.len(), view.usable().count());
        if known.is_none() && has < count && has >= MOST_SOCKETS {
            log!(info, "advertising {has} of {count} IP addresses; choose with UCR_NET_DEVICES");
        }
        state.versions.push(version);
        listened
    }
}

fn port_of(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().map_or(0, |bound| bound.port()))
}

fn is_taken<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

/// Calls `listen` with each port that the settings allow, until one is not taken.
fn with_free_port<T>(config: &Config, listen: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
    let any =
        std::iter::repeat_n(0, if config.tcp_port_range.contains(&0) { PORT_TRIES } else { 0 });
    let mut results = config.tcp_port_range.clone().chain(any).map(listen);
    results.find(|result| !is_taken(result)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
}

fn listen_on_all(config: &Config) -> io::Result<Socket> {
    with_free_port(config, |port| match socket::listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()) {
        result if result.is_ok() || is_taken(&result) => result,
        _ => socket::listen_tcp((Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

/// Listens on the usable addresses that have no socket yet, all at one port.
fn listen_on_each(
    sockets: &mut Sockets,
    port: &mut u16,
    view: &View,
    config: &Config,
) -> io::Result<()> {
    let mut wanted = Vec::<&Interface>::new();
    for own in view.usable() {
        let is_same =
            |it: &&Interface| it.ip == own.ip || it.ip.is_loopback() && own.ip.is_loopback();
        wanted.extend((wanted.len() < MOST_SOCKETS && !wanted.iter().any(is_same)).then_some(own));
    }
    // An address that has gone may come back with its link, and peers may know it. So its socket
    // stays while there is room, unless the address has moved to an interface that is left out.
    let has_room = sockets.ips().len() < 2 * MOST_SOCKETS;
    sockets.retain(|ip| {
        wanted.iter().any(|it| it.ip == ip) || has_room && view.all.iter().all(|it| it.ip != ip)
    });
    let bound = sockets.ips();
    wanted.retain(|it| !bound.contains(&it.ip));
    let results = match *port {
        0 => with_free_port(config, |mut port| {
            let results = Vec::from_iter(wanted.iter().map(|own| listen_at(own, &mut port, view)));
            if results.iter().any(is_taken) {
                Err(io::ErrorKind::AddrInUse.into())
            } else {
                Ok(results)
            }
        })?,
        _ => wanted.iter().map(|own| listen_at(own, port, view)).collect(),
    };
    let mut failure = None;
    for result in results {
        let add = |socket: Socket| {
            let bound = port_of(&socket)?;
            sockets.add(socket).map(|()| *port = bound)
        };
        failure = result.and_then(|all| all.into_iter().try_for_each(add)).err().or(failure);
    }
    // One address that cannot be bound costs only itself.
    failure.filter(|it| *port == 0 || socket::is_out_of_descriptors(it)).map_or(Ok(()), Err)
}

/// A `port` of 0 becomes the one that the kernel has picked.
fn listen_at(own: &Interface, port: &mut u16, view: &View) -> io::Result<Vec<Socket>> {
    let address = match own.ip {
        IpAddr::V6(ip) if needs_scope(own.ip) => SocketAddrV6::new(ip, *port, 0, own.index).into(),
        ip => SocketAddr::new(ip, *port),
    };
    let socket = socket::listen_at_device(address, own.index)?;
    *port = port_of(&socket)?;
    // The first socket stays, since ARP may send callers of this address to the other device. It is
    // all that there is on an old kernel, which lets only root bind to a device.
    let beside =
        is_answered_elsewhere(own, view).then(|| socket::listen_beside(&socket, own.index));
    Ok([socket].into_iter().chain(beside.and_then(Result::ok)).collect())
}

/// Whether the kernel would answer this address's neighbours through another device of the subnet.
fn is_answered_elsewhere(own: &Interface, view: &View) -> bool {
    let is_twin = |it: &Interface| it.index != own.index && it.contains(own.ip);
    let neighbours = (1..=u8::MAX).map(|bits| match own.ip {
        IpAddr::V4(ip) => IpAddr::from(Ipv4Addr::from_bits(ip.to_bits() ^ u32::from(bits))),
        IpAddr::V6(ip) => IpAddr::from(Ipv6Addr::from_bits(ip.to_bits() ^ u128::from(bits))),
    });
    let mut others = neighbours.filter(|&ip| view.all.iter().all(|it| it.ip != ip));
    !needs_scope(own.ip)
        && view.all.iter().any(is_twin)
        && others.next().filter(|&ip| own.contains(ip)).is_some_and(|neighbour| {
            view.exit(neighbour, (Some(own.ip), None)).is_ok_and(|exit| exit.index != own.index)
        })
}
