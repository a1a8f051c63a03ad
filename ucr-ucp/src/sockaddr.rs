//! Socket addresses on their way from C and back.

use std::net::SocketAddr;

use socket2::SockAddr;

use crate::abi::*;
use crate::boundary::not_null;
use crate::status::{Failure, Outcome};

/// # Safety
/// The pointer is null or covers its length.
pub unsafe fn import(ucs_sock_addr_t { addr, addrlen }: ucs_sock_addr_t) -> Outcome<SocketAddr> {
    not_null(addr, "sockaddr")?;
    // SAFETY: the copy fits both sides, and the storage is zeroed beyond it.
    let copy = unsafe {
        SockAddr::try_init(|storage, room| {
            storage.cast::<u8>().copy_from(addr.cast(), addrlen.min(*room) as usize);
            Ok(())
        })
    };
    let address = copy.ok().and_then(|((), address)| address.as_socket());
    address.ok_or_else(|| Failure::invalid("the socket address is neither IPv4 nor IPv6"))
}

pub fn export(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: that is the type of the storage.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}
