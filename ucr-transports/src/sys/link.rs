//! What the kernel says about a network device.
//!
//! These are ioctls, since `/sys` may be missing or show another network namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;

use rustix::net::netdevice;
use socket2::{Domain, Socket, Type};

use super::descriptor::lift;

/// The command that reads a link's settings into an `ethtool_cmd`, which has eleven words.
const ETHTOOL_GSET: u32 = 1;

type Value = libc::__c_anonymous_ifr_ifru;

/// A socket through which to ask.
#[derive(Debug)]
pub struct Links(Socket);

fn empty_request() -> libc::ifreq {
    // SAFETY: an `ifreq` holds only integers and a pointer, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// The address in a value that the kernel has filled with a `sockaddr_in`.
fn ipv4_in(value: Value) -> Ipv4Addr {
    // SAFETY: every value here starts as zeros, and any bytes are a `sockaddr`.
    let [_, _, a, b, c, d, ..] = unsafe { value.ifru_addr }.sa_data;
    Ipv4Addr::from([a, b, c, d].map(|byte| byte.to_ne_bytes()[0]))
}

impl Links {
    /// Takes one descriptor.
    pub fn open() -> io::Result<Self> {
        let open = |domain| Socket::new(domain, Type::DGRAM, None);
        open(Domain::IPV4).or_else(|_| open(Domain::IPV6)).and_then(lift).map(Self)
    }

    /// # Safety
    /// If the `command` follows a pointer in `value`, that must be valid for it.
    unsafe fn ask(&self, name: &str, command: libc::c_ulong, value: Value) -> Option<Value> {
        let mut request = libc::ifreq { ifr_ifru: value, ..empty_request() };
        let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        room.zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
        // SAFETY: the command reads and writes one `ifreq`, and what the caller vouches for.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), command as _, &mut request) };
        (status == 0).then_some(request.ifr_ifru)
    }

    fn has_flag(&self, name: &str, flag: i32) -> bool {
        // SAFETY: the command follows no pointer, and writes the flags.
        let flags = unsafe {
            self.ask(name, libc::SIOCGIFFLAGS, empty_request().ifr_ifru).map(|it| it.ifru_flags)
        };
        flags.is_some_and(|flags| i32::from(flags) & flag != 0)
    }

    /// The number of the device with this name.
    pub fn index(&self, name: &str) -> Option<u32> {
        netdevice::name_to_index(&self.0, name).ok()
    }

    /// The name of the device with this number.
    pub fn name(&self, index: u32) -> Option<String> {
        netdevice::index_to_name(&self.0, index).ok()
    }

    /// Whether it is up and has a carrier.
    pub fn is_running(&self, name: &str) -> bool {
        self.has_flag(name, libc::IFF_RUNNING)
    }

    /// Whether it is like `lo` or a dummy device, whose addresses are reached through other devices.
    pub fn only_holds_addresses(&self, name: &str) -> bool {
        self.has_flag(name, libc::IFF_LOOPBACK | libc::IFF_NOARP)
            && !self.has_flag(name, libc::IFF_POINTOPOINT)
    }

    /// The longest packet in bytes.
    pub fn mtu(&self, name: &str) -> Option<u32> {
        // SAFETY: the command follows no pointer, and writes the MTU.
        let mtu = unsafe { self.ask(name, libc::SIOCGIFMTU, empty_request().ifr_ifru)?.ifru_mtu };
        mtu.try_into().ok()
    }

    /// The speed that the driver states, in Mb/s. Bonds, bridges and VLANs derive theirs from their
    /// ports. A tunnel's is made up, and so left out.
    pub fn mbps(&self, name: &str) -> Option<u32> {
        let mut settings = [0_u32; 11];
        settings[0] = ETHTOOL_GSET;
        let mut value = empty_request().ifr_ifru;
        value.ifru_data = settings.as_mut_ptr().cast();
        // SAFETY: the pointer leads to as many bytes as an `ethtool_cmd` has.
        unsafe { self.ask(name, libc::SIOCETHTOOL, value) }?;
        let first_half = |word: u32| {
            let [a, b, ..] = word.to_ne_bytes();
            u32::from(u16::from_ne_bytes([a, b]))
        };
        let mbps = first_half(settings[7]) << 16 | first_half(settings[3]);
        let is_unknown = [0, u16::MAX.into(), u32::MAX].contains(&mbps);
        (!is_unknown && !self.has_flag(name, libc::IFF_POINTOPOINT)).then_some(mbps)
    }

    /// Each IPv4 address, with its interface's name and the length of its prefix.
    pub(super) fn ipv4_addresses(&self) -> io::Result<Vec<(String, IpAddr, u8)>> {
        let list = |ifcu_req: *mut libc::ifreq, count: usize| {
            let ifc_ifcu = libc::__c_anonymous_ifc_ifcu { ifcu_req };
            let ifc_len = (count * size_of::<libc::ifreq>()) as i32;
            let mut request = libc::ifconf { ifc_len, ifc_ifcu };
            // SAFETY: the kernel writes at most `count` entries, and only counts if there is no room.
            match unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCGIFCONF as _, &mut request) } {
                0 => Ok(request.ifc_len as usize / size_of::<libc::ifreq>()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        let mut entries = vec![empty_request(); list(std::ptr::null_mut(), 0)?];
        let count = list(entries.as_mut_ptr(), entries.len())?;
        let describe = |entry: &libc::ifreq| {
            let name = entry.ifr_name.map(|byte| byte.to_ne_bytes()[0]);
            let name = std::ffi::CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?;
            // SAFETY: the command follows no pointer. The address picks one of the interface's masks.
            let mask = ipv4_in(unsafe { self.ask(name, libc::SIOCGIFNETMASK, entry.ifr_ifru) }?);
            Some((name.into(), ipv4_in(entry.ifr_ifru).into(), mask.to_bits().count_ones() as u8))
        };
        Ok(entries.iter().take(count).filter_map(describe).collect())
    }
}
