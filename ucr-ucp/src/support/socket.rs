//! Socket addresses as text, and two system calls with their errors logged.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, socklen_t};
use socket2::SockAddr;

use super::text::{copy_terminated, lossy};
use crate::abi::{UCS_ERR_INVALID_ADDR, UCS_ERR_IO_ERROR, UCS_OK, ucs_status_t};
use crate::boundary::{given, guard, not_null};
use crate::config::log;
use crate::status::{Failure, Outcome};

/// `ucx_perftest` gets here before it reads any setting, and so before the log has started.
fn failure(status: ucs_status_t, cause: std::fmt::Arguments) -> Failure {
    log::start();
    Failure::new(status, cause)
}

/// # Safety
///
/// `address` is null or a socket address.
unsafe fn size_of_address(address: *const sockaddr) -> Option<usize> {
    // SAFETY: every address starts with its family.
    match c_int::from(unsafe { address.as_ref() }?.sa_family) {
        libc::AF_INET => Some(size_of::<sockaddr_in>()),
        libc::AF_INET6 => Some(size_of::<sockaddr_in6>()),
        _ => None,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_sizeof(
    address: *const sockaddr,
    size: Option<&mut MaybeUninit<usize>>,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: by the contract.
        let known = unsafe { size_of_address(address) };
        given(size, "size_p")?.write(known.ok_or_else(|| Failure::invalid("not an IP address"))?);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    buffer: *mut u8,
    size: usize,
) -> *const u8 {
    // SAFETY: by the contract, the address has the size of its family, which the storage exceeds,
    // and the buffer has `size` bytes.
    unsafe {
        let copy = size_of_address(address).and_then(|len| {
            let fill = |storage: *mut _, stored: *mut socklen_t| {
                address.cast::<u8>().copy_to_nonoverlapping(storage as *mut u8, len);
                stored.write(len as socklen_t);
                Ok(())
            };
            SockAddr::try_init(fill).ok()?.1.as_socket()
        });
        let text = copy.map_or("<not an IP address>".into(), |address| address.to_string());
        copy_terminated(text.as_bytes(), buffer, size);
    }
    buffer
}

fn parse_port(text: &str) -> Outcome<u16> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    u16::from_str_radix(digits, radix)
        .map_err(|_| failure(UCS_ERR_INVALID_ADDR, format_args!("{text:?} is not a port")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sock_port_from_string(
    text: *const c_char,
    port: Option<&mut MaybeUninit<u16>>,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: by the contract.
        given(port, "port")?.write(parse_port(&unsafe { lossy(text) })?);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sock_ipportstr_to_sockaddr(
    text: *const c_char,
    default_port: u16,
    storage: *mut libc::sockaddr_storage,
) -> ucs_status_t {
    guard(|| {
        not_null(storage, "sa_storage")?;
        // SAFETY: by the contract.
        let text = unsafe { lossy(text) };
        let bare = text.trim_matches(['[', ']']).parse::<IpAddr>();
        let parsed = bare.map(|ip| SocketAddr::new(ip, default_port)).or_else(|_| text.parse());
        let address = SockAddr::from(parsed.map_err(|_| {
            failure(UCS_ERR_INVALID_ADDR, format_args!("{text:?} is not an IP address and port"))
        })?);
        // SAFETY: the storage holds an address of any family.
        unsafe { storage.cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize) };
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_socket_setopt(
    socket: c_int,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: socklen_t,
) -> ucs_status_t {
    guard(|| {
        // SAFETY: the kernel checks the arguments.
        if unsafe { libc::setsockopt(socket, level, option, value, len) } == 0 {
            return Ok(UCS_OK);
        }
        let error = io::Error::last_os_error();
        Err(failure(UCS_ERR_IO_ERROR, format_args!("cannot set socket option {option}: {error}")))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_close_fd(descriptor: Option<&mut c_int>) {
    guard(|| {
        let descriptor = std::mem::replace(given(descriptor, "fd_p")?, -1);
        // SAFETY: by the contract, the caller owns the descriptor and gives it up.
        if descriptor == -1 || unsafe { libc::close(descriptor) } == 0 {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        Err(failure(UCS_ERR_IO_ERROR, format_args!("cannot close {descriptor}: {error}")))
    });
}
