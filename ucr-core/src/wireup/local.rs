//! This worker's side of every handshake: who it is and what it can do.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, OnceLock};

use rustix::process::{DumpableBehavior, dumpable_behavior};
use siphasher::sip::SipHasher13;
use ucr_transports::cma::{self, Beacon, Process};
use ucr_transports::heap::Heap;
use ucr_transports::mm::Segment;
use ucr_transports::sys::socket::{self, Socket};
use ucr_transports::sys::{barrier, interfaces, seccomp};

use super::address::{Address, MOST_IPS};
use super::message::{Profile, Trial};
use super::random;
use crate::config::Config;
use crate::error::Result;
use crate::lane::{Lane, LaneSet};
use crate::log::log;
use crate::probe::Facts;
use crate::proto::credit::Cost;
use crate::proto::id::WorkerId;
use crate::select::Attach;

/// Set in the id of a worker that can make segments. The greater id leads, and so makes them.
const CAN_MAKE_SEGMENTS: u64 = 1 << 63;

/// What all the workers of a context have in common.
#[derive(Default)]
pub struct Host {
    pub config: Config,
    pub facts: Facts,
    pub heap: Arc<Heap>,
    /// Both are asked at the first local peer, since under seccomp each costs a child process.
    has_membarrier: OnceLock<bool>,
    survives_cma: OnceLock<bool>,
}

impl Host {
    pub fn new(config: Config, facts: Facts) -> Arc<Self> {
        Arc::new(Self { config, facts, ..Self::default() })
    }

    pub fn has_membarrier(&self) -> bool {
        // A failure is kept too, because both steps of a handshake must get the same answer.
        *self.has_membarrier.get_or_init(|| {
            barrier::register_for_host().unwrap_or_else(|error| {
                let why = ucr_transports::sys::thread::why_not_started(&error);
                log!(
                    info,
                    "window accesses run a barrier, since no child can try membarrier: {why}"
                );
                false
            })
        })
    }

    /// Why this thread must not try CMA, if so. A trial that could not run is repeated next time.
    fn cma_hazard(&self) -> Option<Attach> {
        let survives = match self.survives_cma.get() {
            _ if !seccomp::filtered() => true,
            Some(&survives) => survives,
            None => match cma::is_survivable() {
                Ok(survives) => *self.survives_cma.get_or_init(|| survives),
                Err(error) => return Some(Attach::unprobed(&error)),
            },
        };
        (!survives).then_some(Attach::Fatal)
    }
}

pub struct Local {
    pub address: Address,
    pub host: Arc<Host>,
    pub lanes: LaneSet,
    /// The only addresses that may be dialled from, if `UCR_NET_DEVICES` says so.
    sources: Option<Vec<IpAddr>>,
    pub beacon: Option<Beacon>,
}

impl Local {
    /// The address has no port yet.
    pub fn new(host: Arc<Host>) -> Result<Self> {
        let Host { config, facts, .. } = &*host;
        let found = interfaces::list().unwrap_or_default();
        let allowed = found.iter().filter(|interface| config.net_devices.allows(&interface.name));
        let allowed: Vec<_> = allowed.map(|interface| interface.ip).collect();
        let usable = |lane: &Lane| {
            config.tls.contains(*lane)
                && (*lane != Lane::Tcp || !allowed.is_empty() || config.net_devices.is_all())
        };
        let lanes: LaneSet = Lane::ALL.into_iter().filter(usable).collect();
        // A list of RDMA devices alone leaves every interface to their wire-up.
        let sources =
            Some(allowed).filter(|allowed| !allowed.is_empty() && !config.net_devices.is_all());
        let mut ips =
            sources.clone().unwrap_or_else(|| found.iter().map(|interface| interface.ip).collect());
        if ips.len() > MOST_IPS {
            log!(
                info,
                "advertising {MOST_IPS} of {} IP addresses; choose them with UCR_NET_DEVICES",
                ips.len()
            );
            ips.truncate(MOST_IPS);
        }
        let can_make =
            lanes.contains(Lane::Mm) && Segment::create(config.socket_dir.as_deref()).is_ok();
        let id = WorkerId(
            random()? as u64 & !CAN_MAKE_SEGMENTS | if can_make { CAN_MAKE_SEGMENTS } else { 0 },
        );
        let hash = |(boot, namespace): (u128, u64)| {
            SipHasher13::new_with_keys(namespace, 0).hash(&boot.to_le_bytes())
        };
        let network = facts.boot_id.zip(facts.network_namespace).map_or(0, hash);
        let words = [random()? as u64, random()? as u64 | 1, random()? as u64];
        Ok(Self {
            address: Address { id, secret: random()?, lanes: lanes.0 as u8, network, port: 0, ips },
            beacon: lanes.contains(Lane::Cma).then(|| Beacon::new(words).ok()).flatten(),
            host,
            lanes,
            sources,
        })
    }

    /// The one address to listen on, if the settings keep this worker on loopback.
    pub fn loopback_only(&self) -> Option<IpAddr> {
        self.sources
            .as_ref()
            .filter(|sources| sources.iter().all(IpAddr::is_loopback))?
            .first()
            .copied()
    }

    /// Whether the route to `target` leaves through an allowed interface. Asking sends nothing.
    pub fn may_dial(&self, target: SocketAddr) -> bool {
        let Some(sources) = &self.sources else { return true };
        let any = if target.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
        let source = UdpSocket::bind((any, 0))
            .and_then(|probe| probe.connect(target).and_then(|()| probe.local_addr()));
        // Without a route, or a descriptor, the dial itself fails and says why.
        source.map_or(self.loopback_only().is_none() || target.ip().is_loopback(), |source| {
            sources.contains(&source.ip())
        })
    }

    /// The facts, with those that a process can change read anew.
    pub fn facts(&self) -> Facts {
        let dumpable =
            dumpable_behavior().ok().map(|behavior| behavior == DumpableBehavior::Dumpable);
        let seccomp_mode = if seccomp::filtered() { Some(2) } else { self.host.facts.seccomp_mode };
        Facts { dumpable, seccomp_mode, ..self.host.facts.clone() }
    }

    pub fn profile(
        &self,
        session: u64,
        credit: Cost,
        on_unix_socket: bool,
        segment_errno: i32,
    ) -> Profile {
        let beacon = self.beacon.as_ref().filter(|_| on_unix_socket);
        Profile {
            session,
            lanes: self.lanes,
            credit,
            beacon: beacon.map_or((0, 0), |beacon| (beacon.address(), beacon.cookie)),
            barrier: on_unix_socket && self.host.has_membarrier(),
            segment_errno,
            facts: self.facts(),
        }
    }

    /// Tries CMA on the process at the other end of a socket.
    pub fn try_attach(&self, socket: &Socket, peer: &Profile) -> (Trial, Option<Process>) {
        let failed = |attach| (Trial { segment_errno: 0, attach, proof: 0 }, None);
        if self.beacon.is_none() || peer.beacon.0 == 0 {
            return failed(Attach::Untried);
        }
        let Some(pid) = socket::peer_pid(socket) else { return failed(Attach::Invisible) };
        if let Some(hazard) = self.host.cma_hazard() {
            return failed(hazard);
        }
        // Root may reach another user's process, which could `exec` something that it may not touch itself.
        if !socket::is_same_user(socket) {
            return failed(Attach::Failed(libc::EPERM));
        }
        let process = Process { pid, beacon: peer.beacon.0, cookie: peer.beacon.1 };
        match process.read_proof() {
            Ok(proof) => {
                let proof = process.try_write().map_or(0, |()| proof);
                (Trial { segment_errno: 0, attach: Attach::Works, proof }, Some(process))
            }
            Err(error) => failed(Attach::Failed(error.raw_os_error())),
        }
    }
}
