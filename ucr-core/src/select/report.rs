//! The choice of lanes, as applications read it.

use std::fmt;
use std::ops::RangeInclusive;

use ucr_transports::obstacle::Obstacle;

use crate::lane::{Cause, Lane, Refusal};

/// The lanes to one peer: which were chosen, which were refused and why, and what each has carried.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let lanes = worker.connect(worker.address())?.lanes();
/// assert_eq!(lanes.message, Some(ucr::Lane::Loopback));
/// println!("{lanes}");
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lanes {
    /// The lane that orders all messages and carries the small ones. `None` until connected.
    pub message: Option<Lane>,
    /// The lanes for large payloads, best first. The last is the message lane.
    pub bulk: Vec<Lane>,
    /// What happens at each message size.
    pub ranges: Vec<SizeRange>,
    /// The network interface or the RDMA ports in use. The first route carries the messages, and
    /// any others share the large ones with it. Empty within a host's memory.
    pub routes: Vec<Route>,
    /// The lanes that could not be used, and why one in use has had to copy where it need not.
    pub refusals: Vec<Refusal>,
    /// The route of the peer's socket, while frames take another.
    pub(crate) standby: Option<Route>,
    pub(crate) traffic: [Traffic; Lane::ALL.len()],
}

/// The two ends of a way through a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The lane that uses it.
    pub lane: Lane,
    /// This side's interface or RDMA port, such as `eth0` or `mlx5_0:1`.
    pub device: String,
    /// The peer's IP address on `tcp`, and its RDMA port on `rc` and `ud`.
    pub peer: String,
}

/// How messages of some sizes travel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizeRange {
    /// In bytes.
    pub sizes: RangeInclusive<usize>,
    /// Whether the payload waits for the receiver.
    pub protocol: Protocol,
    /// The lanes that may carry the payload, best first.
    pub lanes: Vec<Lane>,
}

/// When a payload leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// At once.
    Eager,
    /// When a receive has matched it.
    Rendezvous,
}

/// Payload bytes that one lane has carried to and from one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// To the peer.
    pub sent: u64,
    /// From the peer.
    pub received: u64,
    /// Of both, the bytes that went by the shared heap, a mapped window or RDMA.
    pub zero_copy: u64,
    /// Transfers that failed on this lane and finished on another. On `mm` also each message from a
    /// `Buf`, and each opened window, whose memory could not be mapped.
    pub fallbacks: u64,
    /// How often memory was registered with an RDMA device.
    pub registrations: u64,
    /// How often memory was found to be registered already.
    pub registration_hits: u64,
    /// The bytes that this side's CPU has copied into, within and out of the queues of `rc` and
    /// `ud`, with ucr's headers. A byte that is copied twice counts twice. The copy that puts
    /// a small packet inline is not counted.
    pub copied: u64,
}

/// Memory that a local peer would map if nothing stood in the way.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unmapped {
    Buf,
    OwnWindow,
    PeersWindow,
}

impl Traffic {
    pub(crate) fn add(&mut self, more: Self) {
        self.sent += more.sent;
        self.received += more.received;
        self.zero_copy += more.zero_copy;
        self.fallbacks += more.fallbacks;
        self.registrations += more.registrations;
        self.registration_hits += more.registration_hits;
        self.copied += more.copied;
    }
}

impl Lanes {
    /// What `lane` has carried so far.
    pub fn traffic(&self, lane: Lane) -> Traffic {
        self.traffic[lane as usize]
    }

    /// The lanes that have any traffic.
    pub(crate) fn used(&self) -> impl Iterator<Item = (Lane, Traffic)> {
        let all = Lane::ALL.into_iter().map(|lane| (lane, self.traffic(lane)));
        all.filter(|(_, traffic)| *traffic != Traffic::default())
    }

    pub(crate) fn traffic_mut(&mut self, lane: Lane) -> &mut Traffic {
        &mut self.traffic[lane as usize]
    }

    pub(crate) fn add_traffic(&mut self, more: &Self) {
        self.traffic.iter_mut().zip(more.traffic).for_each(|(traffic, more)| traffic.add(more));
    }

    /// A number that changes whenever any lane carries anything.
    pub(crate) fn carried(&self) -> u64 {
        self.traffic.iter().fold(0, |sum, it| sum.wrapping_add(it.sent).wrapping_add(it.received))
    }

    /// Records why such memory is not mapped, unless a cause is known, and returns the new record.
    pub(crate) fn explain(
        &mut self,
        what: Unmapped,
        obstacle: Obstacle,
        is_peers: bool,
    ) -> Option<&Refusal> {
        let subject = match what {
            Unmapped::Buf => "a message from a Buf takes a slower way, since ",
            Unmapped::OwnWindow => "the peer cannot map a window of this process, since ",
            Unmapped::PeersWindow => "a window of the peer is not mapped here, since ",
        };
        if self.refusals.iter().any(|it| it.reason.starts_with(subject)) {
            return None;
        }
        let (reason, remedy) = obstacle.reason_and_remedy();
        let reason =
            format!("{subject}{} {reason}", if is_peers { "the peer" } else { "this process" });
        self.refusals.push(Refusal::new(Lane::Mm, Cause::NoSharedMemory, reason, remedy));
        self.refusals.last()
    }

    /// Fills in the size ranges.
    pub(crate) fn split_at(&mut self, eager_below: usize) {
        let eager = eager_below.checked_sub(1).map(|last| SizeRange {
            sizes: 0..=last,
            protocol: Protocol::Eager,
            lanes: self.message.into_iter().collect(),
        });
        let rest = SizeRange {
            sizes: eager_below..=usize::MAX,
            protocol: Protocol::Rendezvous,
            lanes: self.bulk.clone(),
        };
        self.ranges = eager.into_iter().chain([rest]).collect();
    }

    pub(crate) fn drop_bulk(&mut self, lane: Lane) {
        for lanes in self.ranges.iter_mut().map(|range| &mut range.lanes).chain([&mut self.bulk]) {
            lanes.retain(|&kept| kept != lane);
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Rendezvous => "rendezvous",
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} through {} to {}", self.lane, self.device, self.peer)
    }
}

impl fmt::Display for SizeRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lanes: Vec<_> = self.lanes.iter().map(|lane| lane.name()).collect();
        match *self.sizes.end() {
            usize::MAX => write!(f, "{}..inf", self.sizes.start())?,
            end => write!(f, "{}..{end}", self.sizes.start())?,
        }
        write!(f, " bytes: {} on {}", self.protocol, lanes.join(", "))
    }
}

impl fmt::Display for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "message lane: {}", self.message.map_or("none", Lane::name))?;
        self.routes.iter().try_for_each(|route| write!(f, "\n{route}"))?;
        self.ranges.iter().try_for_each(|range| write!(f, "\n{range}"))?;
        for (lane, traffic) in
            Lane::ALL.iter().zip(self.traffic).filter(|(_, traffic)| *traffic != Traffic::default())
        {
            let Traffic { sent, received, fallbacks, .. } = traffic;
            write!(f, "\n{lane}: {sent} bytes sent, {received} received, {fallbacks} fallbacks")?;
            if matches!(lane, Lane::Rc | Lane::Ud) {
                let Traffic { registrations, registration_hits: hits, copied, .. } = traffic;
                write!(f, ", {registrations} registrations, {hits} hits, {copied} bytes copied")?;
            }
        }
        self.refusals.iter().try_for_each(|refusal| write!(f, "\nrefused {refusal}"))
    }
}
