//! What the system says about this process. Probing changes nothing and never fails.

mod namespace;
pub(crate) mod placement;
pub(crate) mod warning;

use std::fmt;

use rustix::process::{self, DumpableBehavior, Resource};
use rustix::thread;
use ucr_transports::verbs::{self, ForkStatus};

use self::namespace::Namespace;

/// Whether libibverbs protects registered memory across `fork`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ForkInit {
    /// The kernel needs `ibv_fork_init`, and nobody has called it.
    Disabled,
    /// `ibv_fork_init` was called.
    Enabled,
    /// The kernel copies pinned pages at `fork` by itself.
    Unneeded,
}

impl fmt::Display for ForkInit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Disabled => "disabled",
            Self::Enabled => "enabled",
            Self::Unneeded => "unneeded",
        })
    }
}

/// What a context found out about its process. `None` means unknown.
///
/// Facts explain why a lane was refused. Only a real attempt decides whether it is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Facts {
    /// The host's name, which a container may change.
    pub host_name: Option<String>,
    /// The kernel's random identity for this boot.
    pub boot_id: Option<u128>,
    /// The effective user, as this user namespace numbers it.
    pub uid: Option<u32>,
    /// Yama's `ptrace_scope`, 0 to 3; also `None` on a kernel without Yama.
    pub ptrace_scope: Option<u8>,
    /// The inode number of the user namespace.
    pub user_namespace: Option<u64>,
    /// The inode number of the pid namespace.
    pub pid_namespace: Option<u64>,
    /// The inode number of the IPC namespace.
    pub ipc_namespace: Option<u64>,
    /// The inode number of the mount namespace.
    pub mount_namespace: Option<u64>,
    /// The inode number of the network namespace.
    pub network_namespace: Option<u64>,
    /// 0 without seccomp, 2 under a filter.
    pub seccomp_mode: Option<u8>,
    /// Whether other processes of this user may read this one's memory.
    pub dumpable: Option<bool>,
    /// The effective capabilities, one bit each as in `capabilities(7)`.
    pub capabilities: Option<u64>,
    /// The soft limit on locked memory in bytes; `u64::MAX` is unlimited.
    pub memlock_limit: Option<u64>,
    /// The soft limit on open descriptors; `u64::MAX` is unlimited.
    pub descriptor_limit: Option<u64>,
    /// The state of libibverbs, if it is loaded and tells.
    pub fork_init: Option<ForkInit>,
}

impl Facts {
    /// Everything but `fork_init`, which only the verbs lanes can know.
    pub(crate) fn probe() -> Self {
        let dumpable = process::dumpable_behavior().ok();
        Self {
            host_name: Some(rustix::system::uname().nodename().to_string_lossy().into_owned()),
            boot_id: kernel_value("random/boot_id").and_then(|text| boot_id(&text)),
            uid: Some(process::geteuid().as_raw()),
            ptrace_scope: kernel_value("yama/ptrace_scope").and_then(|t| t.trim().parse().ok()),
            user_namespace: Namespace::USER.identity(),
            pid_namespace: Namespace::PID.identity(),
            ipc_namespace: Namespace::IPC.identity(),
            mount_namespace: Namespace::MOUNT.identity(),
            network_namespace: Namespace::NETWORK.identity(),
            seccomp_mode: thread::secure_computing_mode().ok().map(|mode| mode as u8),
            dumpable: dumpable.map(|behavior| behavior == DumpableBehavior::Dumpable),
            capabilities: thread::capabilities(None).ok().map(|sets| sets.effective.bits()),
            memlock_limit: Some(soft_limit(Resource::Memlock)),
            descriptor_limit: Some(soft_limit(Resource::Nofile)),
            fork_init: None,
        }
    }

    /// Adds what libibverbs says about `fork`.
    pub(crate) fn with_fork_init(&self) -> Self {
        let fork_init = verbs::fork_status().map(|status| match status {
            ForkStatus::Disabled => ForkInit::Disabled,
            ForkStatus::Enabled => ForkInit::Enabled,
            ForkStatus::Unneeded => ForkInit::Unneeded,
        });
        Self { fork_init, ..self.clone() }
    }
}

fn kernel_value(name: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()
}

fn boot_id(uuid: &str) -> Option<u128> {
    u128::from_str_radix(&uuid.trim().replace('-', ""), 16).ok()
}

fn soft_limit(resource: Resource) -> u64 {
    process::getrlimit(resource).current.unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The `index`th word after `label` in a file of /proc/thread-self.
    fn reported(file: &str, label: &str, index: usize) -> String {
        let text = std::fs::read_to_string(format!("/proc/thread-self/{file}")).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        line.split_whitespace().nth(index).unwrap().to_owned()
    }

    #[test]
    fn system_calls_agree_with_proc() {
        let facts = Facts::probe();
        assert_eq!(facts.uid, reported("status", "Uid:", 1).parse().ok());
        assert_eq!(facts.seccomp_mode, reported("status", "Seccomp:", 0).parse().ok());
        let capabilities = u64::from_str_radix(&reported("status", "CapEff:", 0), 16);
        assert_eq!(facts.capabilities, capabilities.ok());
        assert_eq!(facts.descriptor_limit, reported("limits", "Max open files", 0).parse().ok());
        assert_eq!(facts.host_name.unwrap(), kernel_value("hostname").unwrap().trim());
        let link = std::fs::read_link("/proc/thread-self/ns/net").unwrap();
        assert_eq!(link.to_str().unwrap(), format!("net:[{}]", facts.network_namespace.unwrap()));
    }

    #[test]
    fn a_boot_id_is_a_uuid_or_unknown() {
        let id = boot_id("00112233-4455-6677-8899-aabbccddeeff\n");
        assert_eq!(id, Some(0x0011_2233_4455_6677_8899_aabb_ccdd_eeff));
        assert_eq!([boot_id(""), boot_id("masked")], [None, None]);
    }
}
