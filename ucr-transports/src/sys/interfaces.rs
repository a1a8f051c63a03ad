//! The host's network interfaces.

use std::io;
use std::net::IpAddr;

/// One address of an interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
}

/// Addresses that a peer could dial, those most likely to work first.
pub fn list() -> io::Result<Vec<Interface>> {
    let dialable = |found: &if_addrs::Interface| {
        let needs_scope = matches!(found.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
        !needs_scope && (found.is_oper_up() || found.is_loopback())
    };
    let found = if_addrs::get_if_addrs()?.into_iter().filter(dialable);
    let mut all: Vec<_> =
        found.map(|found| Interface { ip: found.ip(), name: found.name }).collect();
    all.sort_by_key(|found| {
        (!found.ip.is_loopback(), is_host_bridge(&found.name), found.ip.is_ipv6())
    });
    Ok(all)
}

/// Whether this is a container runtime's bridge, which has the same address on every host.
fn is_host_bridge(name: &str) -> bool {
    ["docker", "br-", "virbr", "cni", "podman", "veth", "lxc"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}
