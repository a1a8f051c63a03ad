//! Asking the kernel how it would route a packet. Nothing is sent.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use socket2::{Domain, Socket, Type};

use super::descriptor::lift;
use super::interfaces::Interface;

/// The lengths of `nlmsghdr`, and of that with an `rtmsg`.
const HEADER: usize = 16;
const HEADERS: usize = HEADER + 12;
/// A gateway of another family than the destination's.
const RTA_VIA: u16 = 18;

/// How a packet would leave.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// Its source address.
    pub source: IpAddr,
    /// The number of its device.
    pub index: u32,
    /// No gateway is in between.
    pub is_direct: bool,
}

/// The exit towards `to`, for a socket that may be bound to an address and a device. Without
/// netlink it is guessed from the source address and the `interfaces`.
pub fn exit(
    to: IpAddr,
    (from, device): (Option<IpAddr>, Option<u32>),
    interfaces: &[Interface],
) -> io::Result<Exit> {
    ask_netlink(to, from, device).map_or_else(|| guess(to, from, device, interfaces), Ok)
}

fn guess(
    to: IpAddr,
    from: Option<IpAddr>,
    device: Option<u32>,
    interfaces: &[Interface],
) -> io::Result<Exit> {
    let target = SocketAddr::new(to, 1);
    let probe = lift(Socket::new(Domain::for_address(target), Type::DGRAM, None)?)?;
    super::socket::bind_source(&probe, from, device)?;
    probe.connect(&target.into())?;
    let source = probe.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
    let own = interfaces.iter().find(|it| it.ip == source);
    let index = device.or(own.map(|it| it.index)).unwrap_or(0);
    Ok(Exit { source, index, is_direct: own.is_some_and(|it| it.contains(to)) })
}

fn ask_netlink(to: IpAddr, from: Option<IpAddr>, device: Option<u32>) -> Option<Exit> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None);
    let socket = lift(socket.ok()?).ok()?;
    // The kernel has answered by the time that this returns.
    net::send(&socket, &request(to, from, device), SendFlags::empty()).ok()?;
    let mut answer = [0; 1024];
    let (len, _) = net::recv(&socket, &mut answer, RecvFlags::empty()).ok()?;
    let half = |bytes: &[u8], at: usize| Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut rest =
        answer.get(HEADERS..len).filter(|_| half(&answer, 4) == Some(libc::RTM_NEWROUTE))?;
    let (mut source, mut index, mut is_direct) = (from, None, true);
    while let Some((len, kind)) = half(rest, 0).zip(half(rest, 2)) {
        let value = rest.get(4..len.into())?;
        match kind {
            libc::RTA_OIF => index = value.try_into().ok().map(u32::from_ne_bytes),
            libc::RTA_PREFSRC => source = source.or(ip_in(value)),
            libc::RTA_GATEWAY | RTA_VIA => is_direct = false,
            _ => {}
        }
        rest = rest.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
    }
    Some(Exit { source: source?, index: index?, is_direct })
}

fn ip_in(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn request(to: IpAddr, from: Option<IpAddr>, device: Option<u32>) -> Vec<u8> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut bytes = vec![0; HEADERS];
    bytes[4..6].copy_from_slice(&libc::RTM_GETROUTE.to_ne_bytes());
    bytes[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    bytes[HEADER..][..3].copy_from_slice(&[family as u8, bits, from.map_or(0, |_| bits)]);
    for (kind, value) in [
        (libc::RTA_DST, Some(octets(to))),
        (libc::RTA_SRC, from.map(octets)),
        (libc::RTA_OIF, device.map(|index| index.to_ne_bytes().to_vec())),
    ] {
        let Some(value) = value else { continue };
        bytes.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).concat());
        bytes.extend(value);
    }
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_ne_bytes());
    bytes
}
