//! The warnings about what silently ruins speed, each of which is given once.
//!
//! In a job the ranks agree on the one that may give it. Other processes, such as the ranks of an
//! MPI, know nothing of each other, so the first on a host claims the name of a socket.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use ucr_transports::sys::cgroup::CpuQuota;
use ucr_transports::sys::socket::{self, Socket};

use super::placement::{Node, allowed_cpus};
use crate::log::log;
use crate::select::Route;

/// The right of this process to give one warning.
pub struct Warning(AtomicBool);

pub static TOO_FEW_CPUS: Warning = Warning(AtomicBool::new(true));
pub static QUOTA: Warning = Warning(AtomicBool::new(true));
pub static REMOTE_DEVICE: Warning = Warning(AtomicBool::new(true));

impl Warning {
    /// Gives the right up, and tells whether the process still had it.
    pub fn take(&self) -> bool {
        // Relaxed: it orders no other memory.
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// Warns of a quota. `finding` says what uses it up.
pub fn warn_of_quota(quota: &CpuQuota, finding: &str) {
    let (group, cpus) = (quota.group.display(), f64::from(quota.millicpus) / 1000.0);
    log!(
        warn,
        "the cgroup {group} has a CPU quota of {cpus}, {finding}. The kernel then stops all its \
         threads for the rest of each period. Raise the quota to one CPU for each rank, or replace it \
         with a cpuset (Docker: --cpuset-cpus for --cpus; Kubernetes: the static CPU manager policy)."
    );
}

/// Gives a context's warnings that come of what it meets while it runs.
#[derive(Default)]
pub struct Adviser {
    checked_devices: Mutex<HashSet<String>>,
    claims: Mutex<Vec<Socket>>,
}

impl Adviser {
    /// Whether no other process of this user on this host has warned about the `subject`.
    fn claim(&self, subject: &str) -> bool {
        let name = format!("ucr-warned-{}-{subject}", rustix::process::geteuid().as_raw());
        let claimed = socket::claim_name(&name).map(|claim| self.claims.lock().push(claim));
        !claimed.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    }

    /// A worker has been spinning while this quota ran out.
    pub fn note_throttling(&self, quota: &CpuQuota) {
        if QUOTA.take() && self.claim(&format!("quota-{}", quota.id)) {
            warn_of_quota(quota, "which has run out while ucr was spinning");
        }
    }

    /// These routes have begun to carry a peer's messages.
    pub fn note_routes(&self, routes: &[Route]) {
        for Route { device, .. } in routes {
            let is_new = self.checked_devices.lock().insert(device.clone());
            if let Some(node) = is_new.then(|| Node::of_device(device)).flatten()
                && node.is_remote_from(&allowed_cpus())
                && REMOTE_DEVICE.take()
                && self.claim(device)
            {
                let Node { number, cpu_list } = node;
                log!(
                    warn,
                    "{device} is on NUMA node {number}, and this process may run only on others, so \
                     its traffic crosses between nodes. Run it on CPUs {cpu_list}, as with `numactl \
                     --cpunodebind={number}`, or name a nearer device in UCR_NET_DEVICES."
                );
            }
        }
    }
}
