//! Which ports are near a worker, and which of several equal ones is its turn.

use std::fs;
use std::os::unix::fs::MetadataExt;

use socket2::{Domain, SockAddr, Socket, Type};

use super::paths::PortOffer;
use crate::sys::descriptor::lift;

/// The firmware's distance from a NUMA node to itself.
const SAME_NODE: u8 = 10;
/// More workers than this on one NUMA node take their turns by chance.
const MOST_TURNS: u64 = 256;

/// Where a worker runs.
pub struct Locality {
    /// The distance to each NUMA node, with that node's number.
    distances: Vec<(u32, u8)>,
    turn: u64,
    /// Holds the name of the turn, so that no other worker takes it.
    _claim: Option<Socket>,
}

/// The numbers of the entries in `directory` that are named as NUMA nodes are, in rising order.
fn nodes_in(directory: &str) -> Vec<u32> {
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut nodes: Vec<u32> =
        fs::read_dir(directory).into_iter().flatten().flatten().filter_map(number).collect();
    nodes.sort_unstable();
    nodes
}

/// Takes the first turn that no worker on this NUMA node has. That needs no launcher to tell a rank
/// its place on the host, and it spreads separate jobs too.
fn claim_turn(node: u32) -> Option<(u64, Socket)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).and_then(lift).ok()?;
    let bind = |turn: &u64| socket.bind(&SockAddr::unix(format!("\0ucr-ports-{node}-{turn}"))?);
    Some(((0..MOST_TURNS).find(|turn| bind(turn).is_ok())?, socket))
}

impl Locality {
    /// That of the calling thread.
    pub fn find() -> Self {
        let cpu = rustix::thread::sched_getcpu();
        let node = nodes_in(&format!("/sys/devices/system/cpu/cpu{cpu}")).pop().unwrap_or(0);
        let row = fs::read_to_string(format!("/sys/devices/system/node/node{node}/distance"));
        let row = row.unwrap_or_default();
        let row = row.split_whitespace().map(|distance| distance.parse().unwrap_or(SAME_NODE));
        let distances = nodes_in("/sys/devices/system/node").into_iter().zip(row).collect();
        let (turn, _claim) = claim_turn(node).unzip();
        // Each network namespace has names of its own, so containers start at different ports.
        let start = fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino() % 251);
        Self { distances, turn: start + turn.unwrap_or(std::process::id().into()), _claim }
    }

    /// Fills in the distance and the place of ports, each of which comes with its NUMA node.
    pub fn rate(&self, ports: &mut [(PortOffer, Option<u32>)]) {
        for (port, node) in ports.iter_mut() {
            let found = self.distances.iter().find(|(other, _)| Some(*other) == *node);
            port.distance = found.map_or(SAME_NODE, |(_, distance)| *distance);
        }
        let classes: Vec<_> =
            ports.iter().map(|(port, _)| (port.megabits, port.distance)).collect();
        for (index, (port, _)) in ports.iter_mut().enumerate() {
            let equals =
                |among: &[_]| among.iter().filter(|it| **it == classes[index]).count() as u64;
            let (before, all) = (equals(&classes[..index]), equals(&classes));
            port.place = ((before + all - self.turn % all) % all) as u8;
        }
    }

    #[cfg(test)]
    pub fn made_up(distances: &[(u32, u8)], turn: u64) -> Self {
        Self { distances: distances.into(), turn, _claim: None }
    }
}
