//! Nonblocking unix and TCP sockets.

use std::io;
use std::mem::{MaybeUninit, size_of};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, geteuid, test_kill_process};
pub use socket2::Socket;
use socket2::{Domain, SockAddr, Type};

use super::descriptor::lift;
use super::{poller, silence};

/// The length of a listener's queue. The kernel lowers it to `somaxconn`.
const BACKLOG: i32 = 65535;
/// Since Linux 6.5; the same number on x86-64 and AArch64.
const SO_PEERPIDFD: i32 = 77;
const DEFAULT_OVERFLOW_UID: u32 = 65534;

fn stream(domain: Domain) -> io::Result<Socket> {
    lift(Socket::new(domain, Type::STREAM.nonblocking(), None)?)
}

/// Runs `call` with the address of `name` in `directory`, or in the abstract namespace.
fn at_unix<T>(
    directory: Option<&Path>,
    name: &str,
    call: impl FnOnce(&SockAddr) -> io::Result<T>,
) -> io::Result<T> {
    let Some(directory) = directory else { return call(&SockAddr::unix(format!("\0{name}"))?) };
    if let Ok(address) = SockAddr::unix(directory.join(name)) {
        return call(&address);
    }
    // The path is too long for an address, but a descriptor of the directory has a short one.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = lift(rustix::fs::open(directory, flags, Mode::empty())?)?;
    let short = format!("/proc/thread-self/fd/{}", opened.as_raw_fd());
    if !Path::new(&short).exists() {
        let why = "a socket's path of more than 107 bytes needs /proc; choose a shorter directory";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    }
    call(&SockAddr::unix(format!("{short}/{name}"))?)
}

/// Listens on `name` in `directory`, or in the abstract namespace.
pub fn listen_unix(directory: Option<&Path>, name: &str) -> io::Result<Socket> {
    let socket = stream(Domain::UNIX)?;
    at_unix(directory, name, |address| socket.bind(address))?;
    if let Some(directory) = directory {
        // The handshake decides who gets in, so peers may run as other users.
        std::fs::set_permissions(directory.join(name), PermissionsExt::from_mode(0o666))?;
    }
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Holds `name` in the abstract namespace, without taking calls. `AddrInUse` if another socket has it.
pub fn claim_name(name: &str) -> io::Result<Socket> {
    let socket = stream(Domain::UNIX)?;
    at_unix(None, name, |address| socket.bind(address)).map(|()| socket)
}

/// Connects at once, or fails: with `WouldBlock` if the listener's queue is full.
pub fn dial_unix(directory: Option<&Path>, name: &str) -> io::Result<Socket> {
    let socket = stream(Domain::UNIX)?;
    at_unix(directory, name, |address| socket.connect(address))?;
    Ok(socket)
}

/// Listens on `address`. The IPv6 wildcard takes IPv4 clients too.
pub fn listen_tcp(address: SocketAddr) -> io::Result<Socket> {
    listen_with(address, |_| Ok(()))
}

/// Listens on an address of the device `index`.
pub fn listen_at_device(address: SocketAddr, index: u32) -> io::Result<Socket> {
    let tie = |socket: &Socket| bind_source(socket, None, Some(index));
    let is_not_there = |result: &io::Result<Socket>| {
        result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
    };
    let mut result = listen_tcp(address);
    // An address in a VRF exists only for the sockets of its device.
    if is_not_there(&result) {
        result = listen_with(address, tie);
    }
    // A new IPv6 address cannot be bound until the kernel has looked for a duplicate.
    if is_not_there(&result) && address.is_ipv6() {
        result = listen_with(address, |socket| socket.set_freebind_v4(true));
    }
    result
}

/// Takes over from a `listener` the callers that come through the device `index`. Their answers then
/// leave through it too, whatever the routes say.
pub fn listen_beside(listener: &Socket, index: u32) -> io::Result<Socket> {
    let address = listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
    // The listener was bound without this option, so no other worker has its port or can get it.
    listener.set_reuse_port(true)?;
    listen_with(address, |socket| {
        socket.set_reuse_port(true)?;
        socket.set_freebind_v4(true)?;
        bind_source(socket, None, Some(index))
    })
}

fn listen_with(
    address: SocketAddr,
    prepare: impl FnOnce(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let socket = stream(Domain::for_address(address))?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    prepare(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Makes a socket's packets come `from` an address, and pass through a `device`.
pub(super) fn bind_source(
    socket: &Socket,
    from: Option<IpAddr>,
    device: Option<u32>,
) -> io::Result<()> {
    if let Some(index) = device {
        socket.bind_device_by_index_v4(NonZero::new(index)).map_err(|error| {
            let why = "binding to an interface needs Linux 5.7 or CAP_NET_RAW";
            io::Error::new(
                error.kind(),
                format!("{error}; {why}, or else a rule that routes by source"),
            )
        })?;
    }
    let Some(from) = from else { return Ok(()) };
    // This leaves the port to `connect`, which can share it between different targets.
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
    socket.bind(&SocketAddr::new(from, 0).into())
}

/// Starts to connect. Writes wait until that is done, and a failure shows on the next read.
pub fn dial_tcp(address: SocketAddr) -> io::Result<Socket> {
    dial_tcp_from(address, None, None)
}

/// [`dial_tcp`] from a given address, and through a given device.
pub fn dial_tcp_from(
    address: SocketAddr,
    from: Option<IpAddr>,
    device: Option<u32>,
) -> io::Result<Socket> {
    let socket = stream(Domain::for_address(address))?;
    bind_source(&socket, from, device)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// The number of the device that a socket is bound to, if any.
pub fn bound_device(socket: &Socket) -> Option<u32> {
    socket.device_index_v4().ok().flatten().map(NonZero::get)
}

/// Whether a connection waits at a listener.
pub fn has_caller(listener: &Socket) -> bool {
    poller::is_ready(listener.as_fd(), PollFlags::IN)
}

/// The next waiting connection, if any, and its IP address. A caller that keeps the socket has to
/// [lift](super::descriptor::lift_in_place) it, and can still answer if that fails.
pub fn accept(listener: &Socket) -> io::Result<Option<(Socket, Option<SocketAddr>)>> {
    match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
        Ok((socket, from)) => Ok(Some((socket, from.as_socket()))),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether an error means that the process or the system has no descriptor left.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether a [dial](dial_tcp) has failed because no local port is free.
pub fn is_out_of_ports(error: &io::Error, target: SocketAddr) -> bool {
    // A host that has no address to reach the target from gives the same error, but for UDP too,
    // whose `connect` sends nothing.
    let probe = || Socket::new(Domain::for_address(target), Type::DGRAM, None);
    error.kind() == io::ErrorKind::AddrNotAvailable
        && probe().and_then(lift).and_then(|probe| probe.connect(&target.into())).is_ok()
}

/// Turns off Nagle's delay, and has the kernel probe a link so that a cut shows after `timeout`.
pub fn tune_tcp(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let ip = |address: io::Result<SockAddr>| Some(address.ok()?.as_socket()?.ip());
    if ip(socket.peer_addr()).is_some_and(|peer| Some(peer) == ip(socket.local_addr())) {
        // Loopback has no congestion, so the cheapest algorithm is the best. Any other works too.
        _ = socket.set_tcp_congestion(b"reno");
    }
    silence::keep_asking(socket, timeout)
}

/// Sets an integer option that not every kernel has.
pub(super) fn set_tcp_option(socket: &Socket, name: i32, value: u32) {
    set_option(socket, libc::IPPROTO_TCP, name, value);
}

/// Has a read of a stream socket go on waiting until it has `bytes`.
pub fn set_low_water(socket: &impl AsRawFd, bytes: u32) {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes);
}

fn set_option(socket: &impl AsRawFd, level: i32, name: i32, value: u32) {
    let value = (&raw const value).cast();
    // SAFETY: the value has the four bytes that the length says.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, 4) };
}

/// # Safety
/// All zeros, overwritten by any prefix of the option's value, must be a valid `T`.
unsafe fn option<T>(socket: &Socket, level: i32, name: i32) -> io::Result<T> {
    let (mut value, mut len) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes; the caller vouches for the result.
    unsafe {
        let status =
            libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len);
        if status == 0 { Ok(value.assume_init()) } else { Err(io::Error::last_os_error()) }
    }
}

pub(super) fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: `tcp_info` holds only integers.
    unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.ok()
}

/// Whether the peer's kernel is known to have acknowledged every byte written to a TCP socket.
/// Under gVisor that is never known.
pub fn is_acknowledged(socket: &Socket) -> bool {
    let mut queued = 0_i32;
    // SAFETY: SIOCOUTQ, which equals TIOCOUTQ, writes one int.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
    status == 0 && queued == 0
}

/// Whether the peer still has its end of a socket open and, given its pidfd, still lives.
pub fn is_peer_there(socket: &Socket, pidfd: Option<BorrowedFd>) -> bool {
    let mut watched = vec![PollFd::new(socket, PollFlags::RDHUP)];
    watched.extend(pidfd.map(|pidfd| PollFd::from_borrowed_fd(pidfd, PollFlags::IN)));
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(0)
}

/// The pid at the other end of a unix socket, if it is visible in this pid namespace.
pub fn peer_pid(socket: &Socket) -> Option<i32> {
    credentials(socket).map(|peer| peer.pid).filter(|&pid| pid > 0)
}

/// Whether the other end of a unix socket runs as this process's user.
pub fn is_same_user(socket: &Socket) -> bool {
    credentials(socket).is_some_and(|peer| {
        // The kernel reports every user that this namespace does not map under one id. Whether a
        // signal would be allowed tells those users apart, since that compares the true ids.
        let may_signal =
            || Pid::from_raw(peer.pid).is_some_and(|pid| test_kill_process(pid).is_ok());
        peer.uid == geteuid().as_raw() && (peer.uid != unmapped_uid() || may_signal())
    })
}

fn unmapped_uid() -> u32 {
    let configured = std::fs::read_to_string("/proc/sys/kernel/overflowuid");
    configured.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_OVERFLOW_UID)
}

fn credentials(socket: &Socket) -> Option<libc::ucred> {
    // SAFETY: `ucred` holds only integers.
    unsafe { option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }.ok()
}

pub(super) fn peer_pidfd(socket: &Socket) -> io::Result<OwnedFd> {
    // SAFETY: the value is an int: a descriptor that the kernel has just opened for this caller.
    lift(unsafe { OwnedFd::from_raw_fd(option(socket, libc::SOL_SOCKET, SO_PEERPIDFD)?) })
}
