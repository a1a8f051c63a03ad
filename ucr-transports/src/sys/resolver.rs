//! Looking up host names without waiting for the resolver, which may take minutes or never answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use super::foreign::StandardNumbers;
use super::thread;

/// One lookup of a host. Dropping it abandons the lookup, whose thread ends when the resolver returns.
#[derive(Debug)]
pub struct Lookup(Receiver<io::Result<Vec<SocketAddr>>>);

impl Lookup {
    /// Starts to look up `host`. An address or `localhost` needs neither the resolver nor a thread.
    /// Only a process that cannot start a thread waits for the resolver here.
    pub fn start(host: &str, port: u16) -> Self {
        let (answer, outcome) = channel();
        // The receiver is gone only if the lookup was abandoned.
        if let Some(known) = known_addresses(host) {
            _ = answer.send(Ok(known.into_iter().map(|ip| SocketAddr::new(ip, port)).collect()));
        } else {
            let host = host.to_owned();
            let look_up = move || _ = answer.send(ask_resolver(&host, port));
            if thread::spawn("ucr-resolver", look_up.clone()).is_err() {
                look_up();
            }
        }
        Self(outcome)
    }

    /// The host's addresses, of which there is at least one, or `None` if the resolver has not
    /// answered within `limit`. With a limit of zero this does not block. The outcome is given once.
    pub fn wait(&self, limit: Duration) -> Option<io::Result<Vec<SocketAddr>>> {
        match self.0.recv_timeout(limit) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(io::Error::other("the lookup is over")))
            }
        }
    }
}

/// The addresses of a host that means the same on every machine: an address, or `localhost`.
pub fn known_addresses(host: &str) -> Option<Vec<IpAddr>> {
    if let Ok(ip) = host.parse() {
        return Some(vec![ip]);
    }
    let name = host.trim_end_matches('.').to_ascii_lowercase();
    matches!(&*name, "localhost" | "localhost.localdomain")
        .then(|| vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
}

fn ask_resolver(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    #[cfg(target_env = "gnu")]
    avoid_modules_if_static();
    // The resolver opens files and sockets.
    let _held = StandardNumbers::hold();
    let mut addresses = Vec::new();
    for address in (host, port).to_socket_addrs()? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
    }
    Ok(addresses)
}

/// Keeps a static program to `/etc/hosts` and DNS, which glibc has built in since 2.34. For any
/// other source in `nsswitch.conf` it would load a module with a second C library, and may crash.
#[cfg(target_env = "gnu")]
fn avoid_modules_if_static() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    if super::foreign::is_program_static() {
        ONCE.call_once(|| {
            // SAFETY: the signature is that of nss.h, and both strings are static. A failure leaves
            // the system's sources in place.
            unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_address_and_localhost_are_answered_at_once() {
        for (host, first) in [
            ("192.0.2.1", "192.0.2.1:7"),
            ("2001:db8::1", "[2001:db8::1]:7"),
            ("LocalHost.", "127.0.0.1:7"),
        ] {
            let addresses = Lookup::start(host, 7).wait(Duration::ZERO).unwrap().unwrap();
            assert_eq!(addresses[0].to_string(), first);
        }
    }
}
