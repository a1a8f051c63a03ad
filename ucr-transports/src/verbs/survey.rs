//! Which ports there are, and what each can really do. It leaves nothing open and nothing changed.

use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use super::abi::*;
use super::device::{Device, DeviceList, kernel_devices};
use super::fault::{Cause, Fault};
use super::library::Library;
use super::paths::{PortName, PortOffer};
use super::port::{Port, TIGHT};
use super::queues::Label;
use super::{Settings, Transport};

/// The report on one port. Where no port could be examined, it is about a device, or says that
/// there is none.
#[derive(Clone, Debug)]
pub struct PortReport {
    /// `mlx5_0:1`, `mlx5_0` or `none`.
    pub name: String,
    /// What it offers, for people.
    pub properties: Vec<(String, String)>,
    /// For each [`Transport`], why it is unusable, if it is.
    pub transports: [Result<(), Fault>; 2],
    pub(super) offer: Option<PortOffer>,
}

impl PortReport {
    fn unusable(name: impl Into<String>, fault: Fault) -> Self {
        let transports = [Err(fault.clone()), Err(fault)];
        Self { name: name.into(), properties: Vec::new(), transports, offer: None }
    }
}

/// Looks at every port and makes real queues on it. There is always at least one report.
pub fn survey(settings: &Settings) -> Vec<PortReport> {
    survey_with(Library::get(), settings)
}

pub fn survey_with(
    library: Result<&'static Library, Fault>,
    settings: &Settings,
) -> Vec<PortReport> {
    let list = library.and_then(DeviceList::new);
    let mut names: Vec<_> =
        list.iter().flat_map(DeviceList::names).chain(kernel_devices()).collect();
    names.sort();
    names.dedup();
    let list = list.as_ref().map_err(Fault::clone);
    let mut reports = Vec::new();
    for name in names {
        let wanted = (1..=u8::MAX).any(|number| (settings.ports)(&name, number));
        let list = if wanted { list.clone() } else { Err(excluded()) };
        match list.and_then(|list| list.open(&name)) {
            Ok(device) => reports.extend((1..=device.limits.phys_port_cnt).map(|number| {
                let name = PortName { device: name.clone(), number };
                examine(&device, &name, settings)
                    .unwrap_or_else(|fault| PortReport::unusable(name.to_string(), fault))
            })),
            Err(fault) => reports.push(PortReport::unusable(name, fault)),
        }
    }
    if reports.is_empty() {
        let none = Fault::new(Cause::NoDevice, "there is no RDMA device");
        reports.push(PortReport::unusable("none", list.err().unwrap_or(none)));
    }
    reports
}

fn excluded() -> Fault {
    Fault::new(Cause::Disabled, "UCR_NET_DEVICES excludes it")
}

fn examine(
    device: &Arc<Device>,
    name: &PortName,
    settings: &Settings,
) -> Result<PortReport, Fault> {
    if !(settings.ports)(&name.device, name.number) {
        return Err(excluded());
    }
    let mut port = Port::open(device, name.clone(), 0, settings)?;
    let pkey_index = port.profile.addresses.pkeys[0].index;
    let connected = port.connect(Label(0), pkey_index, true).map(|link| link.queue.qp.inline_size);
    let datagrams = port.open_datagrams(pkey_index).map(drop);
    let transports = [connected.clone().map(drop), datagrams];

    let rate = device.attribute(&format!("ports/{}/rate", name.number));
    let gigabits = rate.as_ref().and_then(|rate| rate.split(' ').next()?.parse::<f32>().ok());
    let node = device.attribute("device/numa_node").and_then(|node| node.parse::<u32>().ok());
    let cpu = rustix::thread::sched_getcpu();
    let has_cpu =
        |node| Path::new(&format!("/sys/devices/system/node/node{node}/cpu{cpu}")).exists();
    let usable =
        |kind: Transport| settings.transports[kind as usize] && transports[kind as usize].is_ok();
    let offer = PortOffer {
        name: name.clone(),
        transports: Transport::ALL.map(usable),
        megabits: (gigabits.unwrap_or(0.0) * 1000.0) as u32,
        near: node.is_none_or(has_cpu),
        addresses: port.profile.addresses.clone(),
    };

    let unknown = || "unknown".to_owned();
    let mut properties = describe(&port);
    properties.insert(1, ("rate", rate.unwrap_or_else(unknown)));
    properties.push(("NUMA node", node.map_or_else(unknown, |node| node.to_string())));
    properties.extend(connected.map(|size| ("inline data", format!("{size} bytes"))));
    let properties = properties.into_iter().map(|(key, value)| (key.into(), value)).collect();
    let offer = Some(offer).filter(|offer| offer.transports.contains(&true));
    Ok(PortReport { name: name.to_string(), properties, transports, offer })
}

fn describe(port: &Port) -> Vec<(&'static str, String)> {
    let (profile, limits) = (&port.profile, &port.device().limits);
    let link_layer = match profile.link_layer {
        IBV_LINK_LAYER_INFINIBAND => format!("InfiniBand, LID {}", profile.addresses.lid),
        IBV_LINK_LAYER_ETHERNET => "Ethernet".into(),
        _ => "vendor-specific".into(),
    };
    let gids = profile.addresses.gids.iter().map(|gid| {
        format!("{} ({}, index {})", Ipv6Addr::from_bits(gid.value), gid.kind.name(), gid.index)
    });
    let pkeys = profile.addresses.pkeys.iter().map(|pkey| format!("{:#06x}", pkey.value));
    let atomics = match limits.atomic_cap {
        IBV_ATOMIC_HCA => "within the device",
        IBV_ATOMIC_GLOB => "global",
        _ => "none",
    };
    let buffers = match port.budget {
        TIGHT => "small, because the limit on locked memory is below 4 MiB (ulimit -l)",
        _ => "full size",
    };
    vec![
        ("link layer", link_layer),
        ("MTU", profile.mtu.to_string()),
        ("GIDs", gids.collect::<Vec<_>>().join(", ")),
        ("P_Keys", pkeys.collect::<Vec<_>>().join(", ")),
        ("largest message", format!("{} bytes", profile.max_message)),
        ("queue pairs", format!("{} of {} requests", limits.max_qp, limits.max_qp_wr)),
        ("shared receive queue", if port.has_srq() { "yes" } else { "no" }.into()),
        ("atomics", atomics.into()),
        ("buffers", buffers.into()),
    ]
}

/// Why no port offers `transport`, if none does: the most informative of the ports' faults.
pub fn lack(reports: &[PortReport], settings: &Settings, transport: Transport) -> Option<Fault> {
    if !settings.transports[transport as usize] {
        return Some(Fault::new(Cause::Disabled, "UCR_TLS excludes it"));
    }
    let mut faults = Vec::new();
    for report in reports {
        let fault = report.transports[transport as usize].as_ref().err()?;
        faults.push(if report.name == "none" { fault.clone() } else { fault.at(&report.name) });
    }
    faults.into_iter().min_by_key(|fault| fault.cause == Cause::Disabled)
}
