//! What each rank has, and which ranks share a host.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use ucr::{Config, Context, Device, Lane, Origin};

use crate::info::local;

/// The facts that decide which lanes a rank gets, and that are the same on hosts which are alike.
const FACTS: [&str; 4] = ["ptrace_scope", "seccomp_mode", "dumpable", "memlock_limit"];
/// With less locked memory, trials that overlap could take it from each other.
const AMPLE_MEMLOCK_BYTES: u64 = 256 << 20;

/// One rank's account of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub host_name: String,
    pub network_namespace: Option<u64>,
    /// The version, the kernel and the [`FACTS`].
    pub system: Map<String, Value>,
    /// Those that were set.
    pub settings: Map<String, Value>,
    /// As `ucr-info -d --json` has them.
    pub devices: Value,
    pub usable: Vec<Usable>,
    /// The interfaces that the socket beside `rc` or `ud` may use.
    pub interfaces: Vec<String>,
    /// Whether it has the ports and the locked memory for several trials at once.
    pub roomy: bool,
}

/// A device that is not refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usable {
    pub lane: String,
    pub name: String,
    /// An interface's, without those that are link-local if it has others.
    pub addresses: Vec<IpAddr>,
}

impl Inventory {
    pub fn take(config: &Config) -> ucr::Result<Self> {
        let context = Context::with_config(config.clone())?;
        let (facts, devices) = (context.facts(), context.devices());
        let uname = rustix::system::uname();
        let kernel = [uname.release(), uname.machine()].map(|it| it.to_string_lossy()).join(" ");
        let mut system = Map::new();
        system.insert("version".into(), env!("CARGO_PKG_VERSION").into());
        system.insert("kernel".into(), kernel.into());
        let mut all_facts = local::system(facts);
        system.extend(FACTS.map(|name| (name.into(), all_facts[name].take())));

        let given = config.settings().into_iter().filter(|it| it.origin != Origin::Default);
        let shown = given.filter(|it| !["UCR_TOKEN", "UCR_RANK"].contains(&it.name));
        let settings: Map<_, _> = shown.map(|it| (it.name.into(), it.value.into())).collect();

        let has_verbs = working(&devices).any(|it| matches!(it.lane, Lane::Rc | Lane::Ud));
        let mut interfaces = interfaces_of(&devices);
        if has_verbs && interfaces.is_empty() {
            // Without tcp in UCR_TLS, the list does not tell which interfaces are allowed.
            let with_tcp = Context::with_config(config.clone().set("TLS", "tcp")?)?;
            interfaces = interfaces_of(&with_tcp.devices());
        }
        let can_lock = !has_verbs || facts.memlock_limit >= Some(AMPLE_MEMLOCK_BYTES);
        Ok(Self {
            host_name: uname.nodename().to_string_lossy().into_owned(),
            network_namespace: facts.network_namespace,
            roomy: can_lock && settings.get("UCR_TCP_PORT_RANGE").is_none_or(|range| range == "0"),
            usable: worth_trying(&devices),
            devices: local::devices(devices),
            system,
            settings,
            interfaces,
        })
    }

    pub fn usable(&self, lane: Lane) -> impl Iterator<Item = &Usable> {
        self.usable.iter().filter(move |device| device.lane == lane.name())
    }
}

fn working(devices: &[Device]) -> impl Iterator<Item = &Device> {
    devices.iter().filter(|device| device.refusal.is_none())
}

fn is_link_local(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V6(it) if it.is_unicast_link_local())
}

/// Every interface that is up has a link-local address, also a container's veth or an unused port. So
/// one that has no other counts only on a host that has nothing better.
fn worth_trying(devices: &[Device]) -> Vec<Usable> {
    let mut usable: Vec<_> = working(devices).map(Usable::from).collect();
    let is_configured = |address: &IpAddr| !address.is_loopback() && !is_link_local(address);
    if usable.iter().any(|device| device.addresses.iter().any(is_configured)) {
        usable.retain(|device| !device.addresses.iter().any(is_link_local));
    }
    usable
}

fn interfaces_of(devices: &[Device]) -> Vec<String> {
    working(devices).filter(|it| it.lane == Lane::Tcp).map(|it| it.name.clone()).collect()
}

impl From<&Device> for Usable {
    fn from(device: &Device) -> Self {
        let listed = device.properties.iter().filter(|(key, _)| key == "address");
        let addresses =
            listed.flat_map(|(_, list)| list.split(", ")).filter_map(|it| it.parse().ok());
        let (link_local, others): (Vec<_>, Vec<_>) = addresses.partition(is_link_local);
        let addresses = if others.is_empty() { link_local } else { others };
        Self { lane: device.lane.to_string(), name: device.name.clone(), addresses }
    }
}

/// All ranks, as rank 0 knows them.
#[derive(Debug, Default)]
pub struct Roster {
    pub inventories: BTreeMap<usize, Inventory>,
    /// The ranks that died or fell silent, and how that showed.
    pub lost: BTreeMap<usize, String>,
    /// The ranks of each host.
    pub hosts: Vec<Vec<usize>>,
}

impl Roster {
    /// Sorts the ranks into hosts. Containers with networks of their own count as hosts.
    pub fn find_hosts(&mut self, nodes: &[usize]) {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for (&rank, inventory) in &self.inventories {
            hosts.entry((nodes[rank], inventory.network_namespace)).or_default().push(rank);
        }
        self.hosts = hosts.into_values().collect();
        self.hosts.sort();
    }

    pub fn name(&self, rank: usize) -> String {
        match self.inventories.get(&rank) {
            Some(inventory) => format!("rank {rank} on {}", inventory.host_name),
            None => format!("rank {rank}"),
        }
    }
}
