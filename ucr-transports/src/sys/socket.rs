//! Nonblocking unix and TCP sockets.

use std::io;
use std::mem::{MaybeUninit, size_of};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, geteuid, test_kill_process};
pub use socket2::Socket;
use socket2::{Domain, SockAddr, TcpKeepalive, Type};

/// The length of a listener's queue. The kernel lowers it to `somaxconn`.
const BACKLOG: i32 = 65535;
/// Since Linux 6.5; the same number on x86-64 and AArch64.
const SO_PEERPIDFD: i32 = 77;
/// Since Linux 6.15.
const TCP_RTO_MAX_MS: i32 = 44;
/// The default of `TCP_RTO_MAX_MS`, which is also its greatest value.
const LONGEST_RETRANSMISSION_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_OVERFLOW_UID: u32 = 65534;

fn stream(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// Runs `call` with the address of `name` in `directory`, or in the abstract namespace.
fn at_unix<T>(
    directory: Option<&Path>,
    name: &str,
    call: impl FnOnce(&SockAddr) -> io::Result<T>,
) -> io::Result<T> {
    call(&SockAddr::unix(
        directory.map_or_else(|| format!("\0{name}").into(), |path| path.join(name)),
    )?)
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

/// Connects at once, or fails: with `WouldBlock` if the listener's queue is full.
pub fn dial_unix(directory: Option<&Path>, name: &str) -> io::Result<Socket> {
    let socket = stream(Domain::UNIX)?;
    at_unix(directory, name, |address| socket.connect(address))?;
    Ok(socket)
}

/// Listens on `address`. The IPv6 wildcard takes IPv4 clients too.
pub fn listen_tcp(address: SocketAddr) -> io::Result<Socket> {
    let socket = stream(Domain::for_address(address))?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Starts to connect. Writes wait until that is done, and a failure shows on the next read.
pub fn dial_tcp(address: SocketAddr) -> io::Result<Socket> {
    let socket = stream(Domain::for_address(address))?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// The next waiting connection, if any, and its IP address.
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

/// Turns off Nagle's delay, and has the kernel end an idle connection that is silent for `timeout`.
///
/// TCP_USER_TIMEOUT is not used: it also ends connections to live peers that do not read.
pub fn tune_tcp(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let ip = |address: io::Result<SockAddr>| Some(address.ok()?.as_socket()?.ip());
    if ip(socket.peer_addr()).is_some_and(|peer| Some(peer) == ip(socket.local_addr())) {
        // Loopback has no congestion, so the cheapest algorithm is the best. Any other works too.
        _ = socket.set_tcp_congestion(b"reno");
    }
    if timeout == Duration::MAX {
        return Ok(());
    }
    let seconds =
        |part: u32| (timeout / part).clamp(Duration::from_secs(1), Duration::from_secs(32767));
    let probes =
        TcpKeepalive::new().with_time(seconds(2)).with_interval(seconds(6)).with_retries(3);
    socket.set_tcp_keepalive(&probes)?;
    // Keeps probes of a closed window frequent. Older kernels back off to two minutes.
    limit_backoff(socket, seconds(4));
    Ok(())
}

/// Call before closing a TCP socket. The kernel gives up the unsent bytes of a closed socket once
/// its probes have backed off to the limit, which [`tune_tcp`] has lowered to seconds.
pub fn prepare_to_close(socket: &Socket) {
    limit_backoff(socket, LONGEST_RETRANSMISSION_TIMEOUT);
}

fn limit_backoff(socket: &Socket, longest: Duration) {
    let longest = longest.min(LONGEST_RETRANSMISSION_TIMEOUT).as_millis() as i32;
    // SAFETY: the option's value is an int, and the length says so.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const longest).cast(),
            4,
        )
    };
}

/// # Safety
/// All zeros, overwritten by any prefix of the option's value, must be a valid `T`.
unsafe fn option<T>(socket: &Socket, level: i32, name: i32) -> Option<T> {
    let (mut value, mut len) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes; the caller vouches for the result.
    unsafe {
        let status =
            libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len);
        (status == 0).then(|| value.assume_init())
    }
}

/// Whether the peer's kernel has left data or probes unanswered for `timeout`.
///
/// The kernel of a stopped or busy process still answers.
pub fn is_silent(socket: &Socket, timeout: Duration) -> bool {
    // SAFETY: `tcp_info` holds only integers.
    let info = unsafe { option::<libc::tcp_info>(socket, libc::IPPROTO_TCP, libc::TCP_INFO) };
    info.is_some_and(|info| {
        // A retransmission counts once it has had time to be answered.
        let unanswered = (100..info.tcpi_last_ack_recv).contains(&info.tcpi_last_data_sent);
        // Without a route no retransmission leaves, so one that is overdue counts too.
        let overdue = info.tcpi_last_ack_recv > info.tcpi_rto / 1000 + 1000;
        let resent = info.tcpi_retransmits > 0 && (unanswered || overdue);
        Duration::from_millis(info.tcpi_last_ack_recv.into()) >= timeout
            && (resent || info.tcpi_probes >= 2)
    })
}

/// Whether the peer's kernel is known to have acknowledged every byte written to a TCP socket.
/// Under gVisor that is never known.
pub fn is_acknowledged(socket: &Socket) -> bool {
    let mut queued = 0_i32;
    // SAFETY: SIOCOUTQ, which equals TIOCOUTQ, writes one int.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
    status == 0 && queued == 0
}

/// Whether the peer still has its end of a unix socket open and, given its pidfd, still lives.
pub fn is_peer_there(socket: &Socket, pidfd: Option<&OwnedFd>) -> bool {
    let mut watched = vec![PollFd::new(socket, PollFlags::RDHUP)];
    watched.extend(pidfd.map(|pidfd| PollFd::new(pidfd, PollFlags::IN)));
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
    unsafe { option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }
}

/// A descriptor that becomes readable when the process at the other end of a unix socket ends.
///
/// The socket itself does not show that end while a forked child of that process holds it open.
pub fn peer_pidfd(socket: &Socket) -> Option<OwnedFd> {
    // SAFETY: the value is an int.
    if let Some(descriptor) = unsafe { option::<i32>(socket, libc::SOL_SOCKET, SO_PEERPIDFD) } {
        // SAFETY: the kernel just opened it for this caller.
        return Some(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }
    super::pidfd::open(Pid::from_raw(peer_pid(socket)?)?)
}
