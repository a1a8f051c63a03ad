//! The devices behind each lane, as `ucr-info -d` lists them.

use ucr_transports::cma;
use ucr_transports::mm::Segment;
use ucr_transports::sys::interfaces;
use ucr_transports::sys::link::Links;
use ucr_transports::verbs::{Transport, survey};

use crate::config::Config;
use crate::error::explain;
use crate::lane::{Cause, Lane, Refusal};
use crate::select::verbs;

/// One device of one lane.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The lane that it serves.
    pub lane: Lane,
    /// Such as `memory`, `eth0` or `mlx5_0:1`.
    pub name: String,
    /// Names and values for people to read.
    pub properties: Vec<(String, String)>,
    /// Why it cannot be used with any peer. `None` does not promise that it reaches every peer.
    pub refusal: Option<Refusal>,
}

impl Device {
    pub(crate) fn new(
        lane: Lane,
        name: &str,
        properties: &[(&str, &str)],
        refusal: Option<Refusal>,
    ) -> Self {
        let properties =
            properties.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self { lane, name: name.into(), properties, refusal }
    }
}

pub fn list(config: &Config) -> Vec<Device> {
    let segment = Segment::create(config.socket_dir.as_deref()).err().map(|error| {
        let reason = format!("this process cannot make a segment: {}", explain(&error));
        Refusal::new(
            Lane::Mm,
            Cause::NoSharedMemory,
            reason,
            "Allow memfd_create or give /dev/shm room; a peer that can make one is enough.",
        )
    });
    let mut devices = vec![
        Device::new(Lane::Loopback, "memory", &[("reaches", "the same worker")], None),
        Device::new(Lane::Mm, "memory", &[("reaches", "workers on this host")], segment),
        Device::new(
            Lane::Cma,
            "memory",
            &[("reaches", "workers on this host that a trial read succeeds with")],
            cma_refusal(),
        ),
    ];
    devices.extend(rdma(config));
    devices.extend(network(config));
    for device in devices
        .iter_mut()
        .filter(|device| device.lane != Lane::Loopback && !config.tls.contains(device.lane))
    {
        device.refusal = Some(Refusal::new(
            device.lane,
            Cause::Disabled,
            "UCR_TLS leaves it out",
            "Allow it in UCR_TLS.",
        ));
    }
    devices
}

/// Reading oneself proves nothing about peers, but its failure rules them all out.
fn cma_refusal() -> Option<Refusal> {
    let read_self = |beacon: cma::Beacon| {
        cma::Process {
            pid: std::process::id() as i32,
            beacon: beacon.address(),
            cookie: beacon.cookie,
        }
        .read_proof()
    };
    let reason = match cma::is_survivable() {
        Err(error) => return crate::select::Attach::unprobed(&error).unprobed_refusal(),
        Ok(true) => format!(
            "process_vm_readv fails: {}",
            read_self(cma::Beacon::new([1, 1, 0]).ok()?).err()?
        ),
        Ok(false) => "a seccomp filter kills callers of process_vm_readv".into(),
    };
    let cause = if ucr_transports::sys::seccomp::filtered() {
        Cause::Seccomp
    } else {
        Cause::NoKernelSupport
    };
    Some(Refusal::new(
        Lane::Cma,
        cause,
        reason,
        "Allow process_vm_readv and process_vm_writev; until then, shared-memory copy is used.",
    ))
}

fn rdma(config: &Config) -> Vec<Device> {
    let ports = survey(verbs::settings(config));
    let devices = Transport::ALL.into_iter().flat_map(|transport| {
        ports.iter().map(move |port| Device {
            lane: verbs::lane(transport),
            name: port.name.clone(),
            properties: port.properties.clone(),
            refusal: port.transports[transport as usize]
                .as_ref()
                .err()
                .map(|fault| verbs::refusal(transport, fault)),
        })
    });
    devices.collect()
}

fn network(config: &Config) -> Vec<Device> {
    let mut devices = Vec::<Device>::new();
    let (listed, links) = (interfaces::list(), Links::open());
    for interface in listed.iter().flatten() {
        if devices.iter().any(|device| device.name == interface.name) {
            continue;
        }
        let own = listed.iter().flatten().filter(|it| it.name == interface.name);
        let address = Vec::from_iter(own.map(|it| it.ip.to_string())).join(", ");
        let left_out = || {
            Refusal::new(
                Lane::Tcp,
                Cause::Disabled,
                "UCR_NET_DEVICES leaves it out",
                "Allow it in UCR_NET_DEVICES.",
            )
        };
        let refusal = (!config.net_devices.allows(&interface.name)).then(left_out);
        let mut device = Device::new(Lane::Tcp, &interface.name, &[], refusal);
        if let Ok(links) = &links {
            let speed =
                links.mbps(interface.device()).map(|mbps| ("speed", format!("{mbps} Mb/s")));
            let mtu = links.mtu(interface.device()).map(|mtu| ("mtu", mtu.to_string()));
            device
                .properties
                .extend(speed.into_iter().chain(mtu).map(|(name, it)| (name.into(), it)));
        }
        device.properties.push(("address".into(), address));
        devices.push(device);
    }
    if devices.is_empty() {
        let (reason, remedy) = match &listed {
            Ok(_) => ("no network interface is up".into(), "Bring one up to reach other hosts."),
            Err(error) => (
                format!("the interfaces cannot be listed: {}", explain(error)),
                "Allow netlink sockets, or give this host's address in UCR_TCP_ADVERTISE.",
            ),
        };
        let refusal = Refusal::new(Lane::Tcp, Cause::NoDevice, reason, remedy);
        devices.push(Device::new(Lane::Tcp, "none", &[], Some(refusal)));
    }
    devices
}
