//! The side of the meeting that listens: one thread serves all clients, and trusts none of them.

mod connection;
mod sockets;

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;
use ucr_transports::sys::socket::{listen_tcp, listen_unix};

use self::connection::{Keys, Route};
use self::sockets::Sockets;
use super::cipher::Salt;
use super::registry::Registry;
use super::{MAGIC, Participant, VERSION, local_name};
use crate::error::{Result, no_randomness};
use crate::job::card::job_error;

pub fn serve(me: &Participant<'_>, listener: Socket) -> Result<Vec<u8>> {
    let failed = |cause: io::Error| {
        job_error(format!("cannot host at {}: {cause}", me.place)).caused_by(cause)
    };
    let mut salt = Salt::default();
    getrandom::fill(&mut salt).map_err(|cause| failed(no_randomness(cause)))?;
    let mut keys = Keys::new(me, salt);
    let address = listener.local_addr().map_err(failed)?.as_socket();
    let address = address.ok_or_else(|| failed(io::ErrorKind::AddrNotAvailable.into()))?;
    if !address.ip().is_loopback() {
        // The secret is read now, because clients may later hold every descriptor.
        keys.prepare(Route::Network);
    }
    let mut listeners = vec![(Route::Network, listener)];
    if me.token.is_none() {
        // If this socket cannot be made, clients on this machine prove the secret as the others do.
        listeners.extend(listen_unix(None, &local_name(&salt)).map(|it| (Route::Local, it)));
    }
    let mut ports = address.port().to_string();
    let mut borrows_port = false;
    if let Some(port) = me.place.borrowed_port
        && let Ok(listener) = listen_tcp(SocketAddr::new(address.ip(), port))
    {
        listeners.push((Route::Network, listener));
        (ports, borrows_port) = (format!("{ports} and {port}"), true);
    }
    let greeting = [&MAGIC[..], &[VERSION], &me.place.name.to_le_bytes(), &salt].concat();
    let mut sockets = Sockets::new(listeners, greeting);
    let mut registry = Registry::new(me);
    let given = me.place.host.parse::<IpAddr>();
    if given.is_ok_and(|ip| ip != address.ip() && !ip.is_loopback()) {
        registry.note_obstacle(&format!("{} is not an address of this host", me.place.host));
    }
    loop {
        sockets.turn(&mut registry, &mut keys).map_err(failed)?;
        if let Some(outcome) = registry.conclude() {
            return outcome.map(|()| registry.into_table());
        }
        // The first rank to get its answer may go on to use the application's port, so that closes
        // beforehand, unless a client has to come back.
        if borrows_port
            && registry.answer().is_some()
            && sockets.clients() + 1 == me.membership.size
        {
            sockets.close_last_listener();
            borrows_port = false;
        }
        me.notice.give_if_due(|| format!("it listens on port {ports}, and {}", registry.awaited()));
    }
}
