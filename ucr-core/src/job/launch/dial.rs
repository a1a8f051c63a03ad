//! TCP connections for joining, which may stand idle for minutes.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use ucr_transports::sys::descriptor::lift;

use crate::job::deadline::Deadline;

/// How long an address may take to accept a connection. The kernel resends its request meanwhile.
pub const CONNECT_TIME: Duration = Duration::from_secs(3);
/// The gap between keepalive probes, which is shorter than any firewall's memory.
const PROBE_GAP: Duration = Duration::from_secs(1);
/// A connection ends after this many unanswered probes. That is harmless, since a client dials again.
const PROBES: u32 = 6;

/// Starts to connect. The socket turns writable when it is time to call [`finish`].
pub fn start(address: SocketAddr) -> io::Result<Socket> {
    let socket =
        lift(Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?)?;
    // While nobody listens, the kernel may pick the server's port as this end's, and connect the
    // socket to itself. That must not keep the server from binding it.
    socket.set_reuse_address(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Whether connecting has succeeded.
pub fn finish(socket: &Socket) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(())
}

/// Returns a connected socket that blocks.
pub fn connect(address: SocketAddr) -> io::Result<Socket> {
    let (socket, deadline) = (start(address)?, Deadline::after(CONNECT_TIME));
    while !deadline.has_passed() {
        let wait = Timespec::try_from(deadline.next_wait()).map_err(io::Error::other)?;
        if poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&wait)) == Ok(1) {
            finish(&socket)?;
            socket.set_nonblocking(false)?;
            return Ok(socket);
        }
    }
    Err(unanswered())
}

pub fn unanswered() -> io::Error {
    io::Error::other("connection timed out")
}

/// Keeps firewalls from forgetting an idle connection, and ends one that they have forgotten.
pub fn keep_alive(socket: &Socket) {
    let probes = TcpKeepalive::new().with_time(PROBE_GAP).with_interval(PROBE_GAP);
    // Without the option, joining still works on every network that forgets nothing.
    _ = socket.set_tcp_keepalive(&probes.with_retries(PROBES));
}

/// The same for a client. The kernel sends no probes while data is unacknowledged, and would
/// resend a lost hello for a quarter of an hour.
pub fn keep_client_alive(socket: &Socket) {
    keep_alive(socket);
    _ = socket.set_tcp_user_timeout(Some(PROBE_GAP * (PROBES + 1)));
}
