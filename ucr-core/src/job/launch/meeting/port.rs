//! Takes the port on which the server listens, unless another process hosts the job already.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use socket2::Socket;
use ucr_transports::sys::socket::{is_out_of_descriptors, listen_tcp};

use super::Participant;
use super::client::{self, Client};
use crate::error::Result;
use crate::job::card::job_error;
use crate::job::deadline::Deadline;

/// How long whatever holds a port gets to say who it is, or to let go of it.
const OCCUPANT_TIME: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub enum Claim {
    Listener(Socket),
    /// Another rank hosts the job, and has given this one the cards.
    Cards(Vec<u8>),
}

/// First connects, as a client, to whatever holds each taken port. If that is a server of the same
/// name, both learn of the duplicate. Listening on another port instead would split the clients of
/// two jobs between the servers by chance.
pub fn claim(me: &Participant<'_>) -> Result<Claim> {
    let place = me.place;
    let addresses = place.listening_addresses();
    let give_up_at = Deadline::after(OCCUPANT_TIME);
    loop {
        let mut free = None;
        let (mut cause, mut errno) = (String::new(), None);
        let mut client = Client::new(me);
        for &port in &place.ports {
            match bind(&addresses, port) {
                Ok(listener) => drop(free.get_or_insert(listener)),
                Err((error, Some(occupant))) => match client.try_join(occupant, OCCUPANT_TIME) {
                    Ok(Ok(cards)) => return Ok(Claim::Cards(cards)),
                    Ok(Err(error)) => {
                        let text = format!("another process already listens on {place}: {error}");
                        return Err(job_error(text).caused_by(error));
                    }
                    // A crowded server of this job has sent the rank away, and expects it back.
                    Err(_) if client.is_registered() => {
                        drop(free);
                        return client::join(me).map(Claim::Cards);
                    }
                    Err(answer) => {
                        (cause, errno) = (format!("{error}, and {answer}"), error.raw_os_error())
                    }
                },
                Err((error, None)) if is_out_of_descriptors(&error) && free.is_none() => {
                    let text = format!("cannot listen: {error}; raise `ulimit -n`");
                    return Err(job_error(text).caused_by(error));
                }
                Err((error, None)) => (cause, errno) = (error.to_string(), error.raw_os_error()),
            }
        }
        let late = give_up_at.has_passed();
        match free {
            // A server of this name that disconnected is about to finish, or is short of room.
            Some(listener) if late || !client.has_reached_server() => {
                return Ok(Claim::Listener(listener));
            }
            None if late => {
                return Err(job_error(format!(
                    "rank {} cannot listen on {place}: {cause}. Set UCR_ROOT=host:port to an \
                     address of rank 0's host and a free port",
                    me.membership.rank
                ))
                .with_errno(errno));
            }
            _ => drop(free),
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// If the port is taken, the error comes with the address at which to reach its holder.
fn bind(addresses: &[IpAddr], port: u16) -> Result<Socket, (io::Error, Option<SocketAddr>)> {
    let mut cause = io::ErrorKind::AddrNotAvailable.into();
    for &ip in addresses {
        let mut address = SocketAddr::new(ip, port);
        match listen_tcp(address) {
            Ok(listener) => return Ok(listener),
            // The next address is not tried: on it, this server and the port's holder would not
            // notice each other.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                if address.ip().is_unspecified() {
                    address.set_ip(Ipv4Addr::LOCALHOST.into());
                }
                return Err((error, Some(address)));
            }
            Err(error) => cause = error,
        }
    }
    Err((cause, None))
}
