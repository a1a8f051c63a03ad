//! The two ways to a PMI server: a descriptor that the launcher left open, or its TCP port.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;
use std::{io, thread};

use rustix::io::{FdFlags, fcntl_setfd};
use socket2::Socket;

use crate::error::restated;
use crate::job::deadline::Deadline;
use crate::job::launch::dial;
use crate::job::launch::names::{Name, is_host, split_port};
use crate::job::launch::notice::Notice;

const LOOKUP_TICK: Duration = Duration::from_millis(10);

/// Returns what `greet` makes of a copy of the descriptor `fd`.
pub fn inherited<T>(fd: RawFd, greet: impl FnOnce(Socket) -> io::Result<T>) -> io::Result<T> {
    // A descriptor that closes on exec was not inherited: something else took the number.
    // SAFETY: F_GETFD only reads the flags, and accepts any number.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } != 0 {
        return Err(io::Error::other("this process did not inherit that descriptor"));
    }
    // SAFETY: it is open, as just seen, and the launcher gave it to this process for good.
    let inherited = unsafe { BorrowedFd::borrow_raw(fd) };
    let greeted = greet(inherited.try_clone_to_owned()?.into())?;
    // The channel stays open, and a program that this one starts must not speak on it.
    fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
    Ok(greeted)
}

/// Connects to `host:port`. The server listens before it starts a rank, so a refusal is final.
pub fn dialled(address: &str, deadline: Deadline, notice: &Notice<'_>) -> io::Result<Socket> {
    let (host, port) = split_port(address);
    let port = port.and_then(|port| port.parse().ok()).filter(|_| is_host(host));
    let port: u16 = port.ok_or_else(|| io::Error::other("that is not host:port"))?;
    // Hydra gives the name of the rank's own host, which need not resolve.
    let is_own = rustix::system::uname().nodename().to_bytes() == host.as_bytes();
    let own = is_own.then(|| dial::connect((Ipv4Addr::LOCALHOST, port).into()).ok()).flatten();
    let socket =
        own.map_or_else(|| connect_any(resolve(host, deadline, notice)?, port, deadline), Ok)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

fn resolve(host: &str, deadline: Deadline, notice: &Notice<'_>) -> io::Result<Vec<SocketAddr>> {
    let mut name = Name::new(host);
    loop {
        if let Some(addresses) = name.poll() {
            return Ok(addresses);
        }
        if deadline.has_passed() {
            return Err(io::Error::other(name.trouble()));
        }
        notice.give_if_due(|| format!("{}, so PMI_PORT cannot be reached", name.trouble()));
        thread::sleep(LOOKUP_TICK);
    }
}

fn connect_any(addresses: Vec<SocketAddr>, port: u16, deadline: Deadline) -> io::Result<Socket> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for mut address in addresses {
        address.set_port(port);
        outcome = outcome.or_else(|_| dial::connect(address));
        if deadline.has_passed() {
            break;
        }
    }
    outcome.map_err(|cause| {
        let text = format!("{cause}. A rank in a container needs its host's network to reach it");
        restated(cause, text)
    })
}
