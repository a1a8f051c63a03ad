//! Which ports there are, and what each can really do. It leaves nothing open and nothing changed.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::*;
use super::adapters::Adapters;
use super::address::{self, Marks, PortName};
use super::budget::TIGHT;
use super::device::{Device, DeviceList, kernel_devices};
use super::fault::{Cause, Fault};
use super::label::Label;
use super::library::Library;
use super::objects::Destination;
use super::paths::PortOffer;
use super::port::Port;
use super::profile;
use super::sends::{Counters, Local, OnCompletion, Operation, Work};
use super::{Settings, Transport};
use crate::reliable::Packet;

/// How long a port gets to complete the datagram that it sends itself.
const DATAGRAM_TIME: Duration = Duration::from_millis(100);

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
    /// With the port's NUMA node.
    pub(super) offer: Option<(PortOffer, Option<u32>)>,
}

impl PortReport {
    fn unusable(name: impl Into<String>, fault: Fault) -> Self {
        let transports = [Err(fault.clone()), Err(fault)];
        Self { name: name.into(), properties: Vec::new(), transports, offer: None }
    }
}

/// Looks at every port and makes real queues on it. There is always at least one report.
pub fn survey(settings: Settings) -> Vec<PortReport> {
    let adapters = Adapters::with_library(Library::get(), settings, Arc::default());
    let mut reports = examine_all(&adapters);
    for report in reports.iter_mut().filter(|report| report.transports[0].is_ok()) {
        report.properties.push(("registration cache".into(), adapters.registry.describe_cache()));
    }
    reports
}

pub fn examine_all(adapters: &Adapters) -> Vec<PortReport> {
    let list = adapters.list();
    let mut names: Vec<_> =
        list.iter().flat_map(DeviceList::names).chain(kernel_devices()).collect();
    names.sort();
    names.dedup();
    let mut reports = Vec::new();
    for name in names {
        let wanted = (1..=u8::MAX).any(|number| (adapters.settings.ports)(&name, number));
        match if wanted { adapters.device(&name) } else { Err(excluded()) } {
            Ok(device) => reports.extend((1..=device.limits.phys_port_cnt).map(|number| {
                let name = PortName { device: name.clone(), number };
                examine(&device, &name, adapters)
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
    adapters: &Adapters,
) -> Result<PortReport, Fault> {
    let settings = &adapters.settings;
    if !(settings.ports)(&name.device, name.number) {
        return Err(excluded());
    }
    // The smallest queues show as well as any what the port can do.
    let mut port = Port::open(device, (name.clone(), 0), settings, TIGHT)?;
    let pkey_index = port.profile.addresses.pkeys[0].index;
    let connected = port.connect(Label(0), true).and_then(|link| {
        link.queue.qp.prepare(name.number, pkey_index, true).map(|()| link.queue.qp.inline_size)
    });
    let transports = [connected.clone().map(drop), send_to_itself(&mut port, pkey_index)];

    let rate = device.attribute(&format!("ports/{}/rate", name.number)).ok();
    let gigabits = rate.as_ref().and_then(|rate| rate.split(' ').next()?.parse::<f32>().ok());
    let node = device.attribute("device/numa_node").ok().and_then(|node| node.parse::<u32>().ok());
    let usable =
        |kind: Transport| settings.transports[kind as usize] && transports[kind as usize].is_ok();
    let offer = PortOffer {
        name: name.clone(),
        transports: Transport::ALL.map(usable),
        megabits: (gigabits.unwrap_or(0.0) * 1000.0) as u32,
        cables: profile::cables(device, name.number),
        distance: 0,
        place: 0,
        addresses: port.profile.addresses.clone(),
    };

    let unknown = || "unknown".to_owned();
    let mut properties = describe(&port, adapters);
    properties.insert(1, ("rate", rate.unwrap_or_else(unknown)));
    properties.extend((offer.cables > 1).then(|| ("bond", format!("{} cables", offer.cables))));
    properties.push(("NUMA node", node.map_or_else(unknown, |node| node.to_string())));
    properties.extend(connected.map(|size| ("inline data", format!("{size} bytes"))));
    let properties = properties.into_iter().map(|(key, value)| (key.into(), value)).collect();
    let offer = offer.transports.contains(&true).then_some((offer, node));
    Ok(PortReport { name: name.to_string(), properties, transports, offer })
}

/// Finds out whether the port takes datagrams as ucr sends them. Only a refusal counts against it,
/// since a port need not reach itself.
fn send_to_itself(port: &mut Port, pkey_index: u16) -> Result<(), Fault> {
    let index = port.open_datagrams(pkey_index)?;
    let (profile, cq) = (&port.profile, &port.cq);
    let (gid, lid) = (profile.addresses.gids[0], profile.addresses.lid);
    let marks = Marks { needs_header: profile.needs_header, ..Marks::default() };
    let route = address::route(port.name.number, gid, (gid.value, lid), marks);
    let datagrams = port.datagrams[index].as_mut().map_err(|fault| fault.clone())?;
    datagrams.join()?;
    let Ok(destination) = Destination::new(&cq.device, route, datagrams.queue.qp.number()) else {
        return Ok(());
    };
    let (destination, counters) = (Some(Arc::new(destination)), &mut Counters::default());
    for signal in [false, true] {
        let on_completion = OnCompletion { destination: destination.clone(), ..Default::default() };
        let operation = Operation::Send(Packet::default());
        datagrams.queue.has_room(&mut port.pool);
        // SAFETY: the request uses only its slot.
        unsafe {
            datagrams
                .queue
                .push(Work { operation, local: Local::Nothing, signal, on_completion }, counters)
        };
    }
    datagrams.queue.post(counters)?;
    let deadline = Instant::now() + DATAGRAM_TIME;
    while Instant::now() < deadline {
        match cq.poll(&mut [ibv_wc::default()])? {
            [completion] => return datagrams.complete(completion).map(drop),
            _ => std::thread::yield_now(),
        }
    }
    Ok(())
}

fn describe(port: &Port, adapters: &Adapters) -> Vec<(&'static str, String)> {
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
    let buffers = match adapters.budget {
        TIGHT => "small, because the limit on locked memory is below 4 MiB (ulimit -l)",
        _ => "full size",
    };
    let class = profile.traffic_class(profile.addresses.gids[0].kind, &adapters.settings);
    let waking = port.cq.channel().map_or("none, so a sleeping worker polls", |_| "yes");
    vec![
        ("link layer", link_layer),
        ("MTU", profile.mtu.to_string()),
        ("GIDs", gids.collect::<Vec<_>>().join(", ")),
        ("P_Keys", pkeys.collect::<Vec<_>>().join(", ")),
        ("traffic class", class.to_string()),
        ("service level", adapters.settings.service_level.to_string()),
        ("completion notices", waking.into()),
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
