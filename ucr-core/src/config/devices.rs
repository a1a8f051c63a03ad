//! The settings that speak of this host's devices and addresses, held against what it has.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use ucr_transports::sys::interfaces;

use super::{Config, device_filter};

/// Each RDMA port's device and number. Sysfs has them without libibverbs being loaded.
pub(crate) fn rdma_ports() -> Vec<(String, u8)> {
    let names = |directory: &Path| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
    };
    let (root, mut ports) = (Path::new("/sys/class/infiniband"), Vec::new());
    for device in names(root) {
        let numbers = names(&root.join(&device).join("ports"));
        ports.extend(numbers.iter().filter_map(|it| Some((device.clone(), it.parse().ok()?))));
    }
    ports.sort();
    ports
}

impl Config {
    /// Says which names in `UCR_NET_DEVICES` match nothing on this host, and which names it has.
    ///
    /// A context logs this when it is created, unless the caller has taken it to report it itself.
    pub fn take_device_warning(&mut self) -> Option<String> {
        let mut unmatched = std::mem::take(&mut self.net_devices.unchecked);
        if unmatched.is_empty() {
            return None;
        }
        let ports = rdma_ports().into_iter().map(|(device, port)| format!("{device}:{port}"));
        let present = Vec::from_iter(interfaces::names().into_iter().chain(ports));
        for name in &present {
            let spellings = [name, interfaces::device_of(name)];
            unmatched
                .retain(|listed| !spellings.iter().any(|it| device_filter::matches(listed, it)));
        }
        let present =
            if present.is_empty() { "none that can be listed".into() } else { present.join(", ") };
        (!unmatched.is_empty())
            .then(|| format!("this host has no {}; it has {present}", unmatched.join(", ")))
    }

    /// What `UCR_TCP_ADVERTISE` adds to the address of a worker that listens on `port`.
    pub(crate) fn advertised(&self, port: u16) -> Vec<SocketAddr> {
        let offset = port.saturating_sub(*self.tcp_port_range.start());
        let outside = |given: &SocketAddr| {
            let port = if given.port() == 0 { port } else { given.port().checked_add(offset)? };
            Some(SocketAddr::new(given.ip(), port))
        };
        self.tcp_advertise.iter().filter_map(outside).collect()
    }

    /// Why the settings do not go together, if so.
    pub(crate) fn conflict(&self) -> Option<String> {
        let ports = &self.tcp_port_range;
        let forwarded = self.tcp_advertise.iter().find(|it| it.port() != 0)?;
        let why = if ports.contains(&0) {
            "set UCR_TCP_PORT_RANGE to the port that it is forwarded to"
        } else if forwarded.port().checked_add(ports.end() - ports.start()).is_none() {
            "a range as long as UCR_TCP_PORT_RANGE does not fit from there on"
        } else {
            return None;
        };
        Some(format!("UCR_TCP_ADVERTISE has the port of {forwarded}: {why}"))
    }
}
