//! The host's network interfaces and their addresses.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io};

use super::link::Links;

/// How the devices begin that lead to a host's own containers and virtual machines. Their addresses
/// are often the same on every host.
const FOR_GUESTS: [&str; 10] =
    ["docker", "br-", "virbr", "cni", "podman", "veth", "lxc", "cali", "kube-", "vnet"];

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`, or the alias `eth0:1`.
    pub name: String,
    /// The kernel's number for the device.
    pub index: u32,
    /// The address.
    pub ip: IpAddr,
    /// How many of its bits name the subnet.
    pub prefix: u8,
}

impl Interface {
    /// The name without an alias's suffix.
    pub fn device(&self) -> &str {
        device_of(&self.name)
    }

    /// Whether `ip` is in this address's subnet.
    pub fn contains(&self, ip: IpAddr) -> bool {
        subnet(ip, self.prefix) == subnet(self.ip, self.prefix)
    }

    /// Whether it seems to lead only to this host's containers or virtual machines.
    pub fn is_for_guests(&self) -> bool {
        FOR_GUESTS.iter().any(|prefix| self.name.starts_with(prefix))
    }
}

/// The device that an alias such as `eth0:1` belongs to, or the name itself.
pub fn device_of(name: &str) -> &str {
    name.split_once(':').map_or(name, |(device, _)| device)
}

/// `ip` with only its first `prefix` bits.
pub fn subnet(ip: IpAddr, prefix: u8) -> IpAddr {
    let mask = !u128::MAX.unbounded_shr(prefix.into());
    match ip {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() & (mask >> 96) as u32).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & mask).into(),
    }
}

/// Whether an address means something only together with an interface.
pub fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Loopback first, and then the addresses that are most worth a peer's try. Each device has its
/// turn before any has a second, so that a list which is cut short keeps every network.
pub fn list() -> io::Result<Vec<Interface>> {
    // Sandboxes forbid the netlink socket that `getifaddrs` needs.
    let all = by_netlink().or_else(|error| without_netlink().map_err(|_| error))?;
    let is_outward = |it: &Interface| !it.ip.is_loopback() && !it.is_for_guests();
    let outward = BTreeSet::from_iter(all.iter().filter(|it| is_outward(it)).map(|it| it.index));
    let links = (outward.len() > 1).then(Links::open).and_then(Result::ok);
    let (mut turns, mut speeds) = (HashMap::new(), HashMap::new());
    let mut ranked = Vec::from_iter(all.into_iter().map(|it| {
        let (ip, links) = (it.ip, links.as_ref().filter(|_| is_outward(&it)));
        let kind = (!ip.is_loopback(), needs_scope(ip), it.is_for_guests());
        let turn = turns.entry((it.index, ip.is_ipv6(), kind)).or_insert(0_usize);
        *turn += 1;
        let mbps = *speeds.entry(it.index).or_insert_with(|| links?.mbps(it.device()));
        ((kind, *turn, Reverse(mbps), ip.is_ipv6()), it)
    }));
    ranked.sort_by_key(|&(rank, _)| rank);
    Ok(ranked.into_iter().map(|(_, interface)| interface).collect())
}

/// The names of all interfaces and aliases, also of those that are down or have no address.
pub fn names() -> BTreeSet<String> {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
    let devices = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned()));
    let addressed = by_netlink().or_else(|_| without_netlink()).unwrap_or_default();
    devices.chain(addressed.into_iter().map(|it| it.name)).collect()
}

fn by_netlink() -> io::Result<Vec<Interface>> {
    let found = if_addrs::get_if_addrs()?.into_iter();
    let convert = |found: if_addrs::Interface| {
        let (ip, prefix) = match found.addr {
            if_addrs::IfAddr::V4(it) => (it.ip.into(), it.prefixlen),
            if_addrs::IfAddr::V6(it) => (it.ip.into(), it.prefixlen),
        };
        Interface { name: found.name, index: found.index.unwrap_or(0), ip, prefix }
    };
    Ok(found.filter(|it| it.is_oper_up() || it.is_loopback()).map(convert).collect())
}

fn without_netlink() -> io::Result<Vec<Interface>> {
    let links = Links::open()?;
    let table = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    let ipv6 = table.lines().filter_map(|line| {
        let [ip, _, prefix, _, _, name] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let ip = Ipv6Addr::from_bits(u128::from_str_radix(ip, 16).ok()?);
        Some((name.to_owned(), ip.into(), u8::from_str_radix(prefix, 16).ok()?))
    });
    let complete = |(name, ip, prefix): (String, IpAddr, u8)| {
        let index = links.index(&name).filter(|_| ip.is_loopback() || links.is_running(&name))?;
        Some(Interface { name, index, ip, prefix })
    };
    Ok(links.ipv4_addresses()?.into_iter().chain(ipv6).filter_map(complete).collect())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_has_only_addresses_of_its_family_and_prefix() {
        let contains = |own: &str, prefix, other: &str| {
            let (name, ip) = (String::new(), own.parse().unwrap());
            Interface { name, index: 1, ip, prefix }.contains(other.parse().unwrap())
        };
        assert!(
            contains("192.0.2.1", 25, "192.0.2.127") && !contains("192.0.2.1", 25, "192.0.2.128")
        );
        assert!(contains("192.0.2.1", 32, "192.0.2.1") && !contains("192.0.2.1", 32, "192.0.2.0"));
        assert!(contains("192.0.2.1", 0, "10.0.0.1") && !contains("192.0.2.1", 0, "::1"));
        assert!(contains("fd00::1", 64, "fd00::2") && !contains("fd00::1", 128, "fd00::2"));
    }
}
