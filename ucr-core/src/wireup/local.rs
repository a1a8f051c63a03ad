//! This worker's side of every handshake: who it is and what it can do.

use std::sync::{Arc, OnceLock};

use rustix::process::{DumpableBehavior, dumpable_behavior};
use siphasher::sip::SipHasher13;
use ucr_transports::cma::{self, Beacon, Process};
use ucr_transports::heap::Heap;
use ucr_transports::mm::Segment;
use ucr_transports::sys::cgroup::{self, CpuQuota};
use ucr_transports::sys::socket::{self, Socket};
use ucr_transports::sys::{barrier, seccomp};
use ucr_transports::verbs::Adapters;

use super::address::Address;
use super::message::{Profile, Trial};
use super::network::contest::Results;
use super::network::{Publisher, Scope, Whereabouts};
use super::random;
use crate::config::Config;
use crate::error::Result;
use crate::lane::{Lane, LaneSet};
use crate::log::log;
use crate::probe::Facts;
use crate::probe::warning::Adviser;
use crate::proto::credit::Cost;
use crate::proto::id::WorkerId;
use crate::select::{self, Attach};

/// Set in the id of a worker that can make segments. The greater id leads, and so makes them.
const CAN_MAKE_SEGMENTS: u64 = 1 << 63;

/// What all the workers of a context have in common.
#[derive(Default)]
pub struct Host {
    pub config: Config,
    pub facts: Facts,
    pub heap: Arc<Heap>,
    pub races: Results,
    /// The CPU quotas that bound the process when the context was made.
    pub quotas: Vec<CpuQuota>,
    pub adviser: Adviser,
    /// Made at the first peer that shared memory does not reach, since it loads libibverbs.
    adapters: OnceLock<Arc<Adapters>>,
    /// Both are asked at the first local peer, since under seccomp each costs a child process.
    has_membarrier: OnceLock<bool>,
    survives_cma: OnceLock<bool>,
}

impl Host {
    pub fn new(config: Config, facts: Facts) -> Arc<Self> {
        Arc::new(Self { config, facts, quotas: cgroup::cpu_quotas(), ..Self::default() })
    }

    pub fn adapters(&self) -> Arc<Adapters> {
        let make = || Adapters::new(select::verbs::settings(&self.config), self.heap.owned.clone());
        self.adapters.get_or_init(make).clone()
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
    /// Without its IP addresses, which the publisher adds.
    pub address: Address,
    pub host: Arc<Host>,
    pub lanes: LaneSet,
    pub publisher: Arc<Publisher>,
    pub beacon: Option<Beacon>,
}

impl Local {
    pub fn new(host: Arc<Host>) -> Result<Self> {
        let Host { config, facts, .. } = &*host;
        let scope = Scope::of(config);
        let usable =
            |&lane: &Lane| config.tls.contains(lane) && (lane != Lane::Tcp || scope.has_tcp_lane());
        let lanes: LaneSet = Lane::ALL.into_iter().filter(usable).collect();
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
        let (secret, targets) = (random()?, Vec::new());
        let address = Address { id, secret, lanes: lanes.0 as u8, network, port: 0, targets };
        Ok(Self {
            publisher: Arc::new(Publisher::new(host.clone(), scope, address.clone())),
            address,
            beacon: lanes.contains(Lane::Cma).then(|| Beacon::new(words).ok()).flatten(),
            host,
            lanes,
        })
    }

    pub fn whereabouts_of(&self, peer: &Address) -> Whereabouts {
        match (self.address.network, peer.network) {
            (0, _) | (_, 0) => self.publisher.view().guess_whereabouts(&peer.targets),
            (here, there) if here == there => Whereabouts::Here,
            _ => Whereabouts::Elsewhere,
        }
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
            has_called_in_vain: false,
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
