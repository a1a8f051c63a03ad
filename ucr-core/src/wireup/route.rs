//! One way to try for a peer.

use std::fmt;
use std::net::SocketAddr;

use super::network::Way;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The abstract unix socket.
    Abstract,
    /// The unix socket in `UCR_SOCKET_DIR`.
    Directory,
    /// All the ways to the peer's IP addresses, which are worked out only if they are needed.
    Network,
    Tcp(Way),
    /// A listener, at which a client first has to ask to be let in.
    Listener(SocketAddr),
    /// The same listener, for a client that has its ticket but has had to give up its socket.
    Return(SocketAddr),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract => f.write_str("mm: local socket"),
            Self::Directory => f.write_str("mm: socket in UCR_SOCKET_DIR"),
            Self::Network => f.write_str("tcp"),
            Self::Tcp(way) => write!(f, "tcp: {way}"),
            Self::Listener(address) | Self::Return(address) => write!(f, "tcp: {address}"),
        }
    }
}

impl Route {
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Abstract | Self::Directory | Self::Network => None,
            Self::Tcp(way) => Some(way.to),
            Self::Listener(address) | Self::Return(address) => Some(address),
        }
    }

    pub fn is_local(self) -> bool {
        matches!(self, Self::Abstract | Self::Directory)
    }
}
