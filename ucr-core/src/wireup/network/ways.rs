//! The ways from this host's interfaces to a peer's IP addresses, in the order in which to try them.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, io};

use ucr_transports::sys::interfaces::{Interface, needs_scope};
use ucr_transports::sys::link::Links;
use ucr_transports::sys::routing::Exit;
use ucr_transports::sys::socket::{self, Socket};

use super::View;
use crate::error::explain;

/// How many ways are tried for one peer.
pub const MOST_WAYS: usize = 64;
/// From how many of this host's devices one address is tried.
const MOST_DEVICES: usize = 8;

/// In which network namespace a peer is, as far as its address tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    Here,
    Elsewhere,
    Unknown,
}

/// What a way promises before it is tried, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outlook {
    /// It stays on this host, where the peer may be.
    Home,
    Direct,
    Routed,
    ToGuests,
    LinkLocal,
    /// It has no route, or leads home although the peer seems not to be here.
    Unlikely,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Way {
    pub to: SocketAddr,
    /// The source address and the device that the socket is bound to.
    pub(super) binding: (Option<IpAddr>, Option<u32>),
    /// The number of the device that it leaves through, or 0.
    pub(super) index: u32,
    pub(super) outlook: Outlook,
}

impl Way {
    pub(super) fn unbound(to: SocketAddr, outlook: Outlook) -> Self {
        Self { to, binding: (None, None), index: 0, outlook }
    }

    pub fn dial(&self) -> io::Result<Socket> {
        socket::dial_tcp_from(self.to, self.binding.0, self.binding.1)
    }

    /// Whether no other way to the same peer could be faster.
    pub fn stays_home(&self) -> bool {
        self.outlook == Outlook::Home
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.binding {
            // There is such a way for each pair of interfaces, and they mostly fail alike.
            _ if needs_scope(self.to.ip()) => write!(f, "link-local port {}", self.to.port()),
            (None, _) => write!(f, "{}", self.to),
            (Some(from), None) => write!(f, "{} from {from}", self.to),
            (Some(from), Some(_)) => write!(
                f,
                "{} from {from} (whose interface the routes do not choose; if it shares a switch \
                 with another, set the sysctl net.ipv4.conf.all.arp_ignore=1 on both hosts)",
                self.to
            ),
        }
    }
}

impl View {
    /// The ways to a peer's `targets`, and why some of those have none.
    pub fn ways(
        &self,
        targets: &[SocketAddr],
        whereabouts: Whereabouts,
    ) -> (Vec<Way>, Vec<String>) {
        let (mut ways, mut failures) = (Vec::new(), Vec::new());
        for &to in targets {
            match self.ways_to(to, whereabouts) {
                Ok(found) => ways.extend(found),
                Err(why) => {
                    failures.push(format!("tcp: {}: {why}", Way::unbound(to, Outlook::Unlikely)))
                }
            }
        }
        ways.sort_by_key(|way| way.outlook);
        ways.truncate(MOST_WAYS);
        (ways, failures)
    }

    /// Where a peer is whose address does not tell, as happens without `/proc`.
    pub fn guess_whereabouts(&self, targets: &[SocketAddr]) -> Whereabouts {
        let is_own = |to: &SocketAddr| self.all.iter().any(|it| it.ip == to.ip());
        if targets.iter().all(is_own) { Whereabouts::Unknown } else { Whereabouts::Elsewhere }
    }

    /// The way to a listener. The application has chosen that, so it is dialled through any
    /// interface if no allowed one leads there.
    pub fn way_to_listener(&self, to: SocketAddr) -> Way {
        let is_open = self.is_restricted() && !to.ip().is_loopback() && !needs_scope(to.ip());
        let allowed = is_open.then(|| self.ways_away(to).ok()?.first().copied()).flatten();
        allowed.unwrap_or(Way::unbound(to, Outlook::Routed))
    }

    fn ways_to(&self, to: SocketAddr, whereabouts: Whereabouts) -> Result<Vec<Way>, String> {
        let (ip, is_away) = (to.ip(), whereabouts == Whereabouts::Elsewhere);
        if needs_scope(ip) {
            return self.link_local_ways(to, is_away);
        }
        let is_own = |it: &Interface| it.ip == ip || it.ip.is_loopback() && ip.is_loopback();
        if !ip.is_loopback() && !self.all.iter().any(is_own) {
            self.ways_away(to)
        } else if self.is_restricted() && !self.usable().any(is_own) {
            Err(LEFT_OUT.into())
        } else {
            // An address that both hosts have leads to this one, unless a port is forwarded.
            Ok(vec![Way::unbound(to, if is_away { Outlook::Unlikely } else { Outlook::Home })])
        }
    }

    /// Nothing tells on which link such an address is, so each is tried.
    fn link_local_ways(&self, to: SocketAddr, is_away: bool) -> Result<Vec<Way>, String> {
        let through = |own: &Interface| {
            let mut way = Way { index: own.index, ..Way::unbound(to, Outlook::LinkLocal) };
            if let SocketAddr::V6(to) = &mut way.to {
                to.set_scope_id(own.index);
            }
            if own.ip == to.ip() {
                way.outlook = if is_away { Outlook::Unlikely } else { Outlook::Home };
            } else if own.is_for_guests() {
                way.outlook = Outlook::Unlikely;
            }
            way
        };
        let is_home = !is_away && self.all.iter().any(|it| it.ip == to.ip());
        let own = self.usable().filter(|it| needs_scope(it.ip) && (!is_home || it.ip == to.ip()));
        let ways = Vec::from_iter(own.take(MOST_DEVICES).map(through));
        if ways.is_empty() {
            Err("this side may use no link-local address that leads there".into())
        } else {
            Ok(ways)
        }
    }

    /// The kernel's own choice, and a way from each other device that leads there too.
    fn ways_away(&self, to: SocketAddr) -> Result<Vec<Way>, String> {
        let usual = self.exit(to.ip(), (None, None));
        let allowed = usual.as_ref().ok().filter(|exit| self.allows_exit(exit));
        let mut ways = Vec::from_iter(allowed.map(|exit| self.way(to, (None, None), exit)));
        let is_source = |it: &&Interface| {
            it.ip.is_ipv4() == to.is_ipv4() && !it.ip.is_loopback() && !needs_scope(it.ip)
        };
        let (near, far): (Vec<_>, Vec<_>) =
            self.usable().filter(is_source).partition(|it| it.contains(to.ip()));
        for own in near.into_iter().chain(far).take(MOST_DEVICES) {
            if ways.iter().all(|way| way.index != own.index) {
                ways.extend(self.way_from(own, to, ways.is_empty()));
            }
        }
        match usual {
            _ if !ways.is_empty() => Ok(ways),
            // The dial may pass a rule that the question did not, or else says what is wrong.
            _ if !self.is_restricted() => Ok(vec![Way::unbound(to, Outlook::Unlikely)]),
            Ok(_) => Err(LEFT_OUT.into()),
            Err(error) => Err(explain(&error)),
        }
    }

    fn allows_exit(&self, exit: &Exit) -> bool {
        let holder = || self.usable().find(|it| it.ip == exit.source);
        !self.is_restricted()
            || holder().is_some_and(|own| {
                own.index == exit.index
                    || self.allows(&self.name_of(exit.index))
                    || only_holds_addresses(own)
            })
    }

    /// The way from one of this host's addresses, if it leaves through that address's device.
    fn way_from(&self, own: &Interface, to: SocketAddr, is_only_hope: bool) -> Option<Way> {
        let (by_source, by_device) = ((Some(own.ip), None), (Some(own.ip), Some(own.index)));
        if let Ok(exit) = self.exit(to.ip(), by_source)
            && (exit.index == own.index || is_only_hope && self.allows_exit(&exit))
        {
            return Some(self.way(to, by_source, &exit));
        }
        // For a bound socket without a route, the kernel takes any IPv4 address to be on the link.
        let is_near = own.contains(to.ip());
        let exit = (is_near || is_only_hope).then(|| self.exit(to.ip(), by_device).ok())??;
        (is_near || !exit.is_direct).then(|| self.way(to, by_device, &exit))
    }

    fn way(&self, to: SocketAddr, binding: (Option<IpAddr>, Option<u32>), exit: &Exit) -> Way {
        let outlook = if self.all.iter().any(|it| it.index == exit.index && it.is_for_guests()) {
            Outlook::ToGuests
        } else if exit.is_direct {
            Outlook::Direct
        } else {
            Outlook::Routed
        };
        Way { to, binding, index: exit.index, outlook }
    }
}

const LEFT_OUT: &str = "no interface in UCR_NET_DEVICES leads there";

fn only_holds_addresses(interface: &Interface) -> bool {
    Links::open().is_ok_and(|links| links.only_holds_addresses(interface.device()))
}
