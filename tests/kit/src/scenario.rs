//! The hostile environments, by name.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

/// Each scenario's name, its default value if it takes one (`tiny-shm=64`), and its meaning.
pub const SCENARIOS: &[(&str, Option<u32>, &str)] = &[
    ("none", None, "baseline: only capabilities are dropped"),
    ("userns", None, "own user namespace, same uid (rootless Apptainer)"),
    ("pidns", None, "own pid namespace and /proc; every peer is pid 2"),
    ("ipcns", None, "own System V IPC namespace"),
    ("netns", None, "own network namespace, with only lo"),
    ("no-net", None, "own network namespace, with lo down"),
    ("private-shm", None, "own empty /dev/shm"),
    ("tiny-shm", Some(1024), "own /dev/shm of VALUE KiB"),
    ("no-shm", None, "empty read-only /dev/shm"),
    ("private-tmp", None, "own empty /tmp"),
    ("no-proc", None, "empty /proc"),
    ("no-sys", None, "empty /sys"),
    ("uts", None, "own host name, which only this peer can resolve"),
    ("nodump", None, "not dumpable until its next exec; the command must be ELF"),
    ("other-uid", Some(0), "run as uid and gid VALUE, 0 for a unique one; needs root"),
    ("seccomp-eperm", None, "process_vm_readv/writev fail with EPERM"),
    ("seccomp-enosys", None, "process_vm_readv/writev fail with ENOSYS"),
    ("seccomp-kill", None, "process_vm_readv/writev kill the caller (SIGSYS)"),
    ("no-memfd", None, "memfd_create fails with ENOSYS"),
    ("low-nofile", Some(16), "RLIMIT_NOFILE of VALUE"),
    ("low-memlock", Some(64), "RLIMIT_MEMLOCK of VALUE KiB"),
    ("one-cpu", Some(0), "pinned to the allowed CPU with index VALUE"),
    ("container", None, "userns,pidns,ipcns,private-shm,private-tmp; shared network"),
];

/// The harshest combination that needs neither root nor a directory to meet in.
pub const ALL_AT_ONCE: &str = "container,no-shm,no-proc,no-sys,uts,nodump,seccomp-kill,no-memfd,low-nofile,low-memlock,one-cpu";

/// A combination of [`SCENARIOS`], parsed from a comma list. Capabilities are always dropped.
/// Without root, scenarios that need a namespace imply `userns`.
#[derive(Clone, Debug, Default)]
pub struct Confinement {
    chosen: BTreeMap<&'static str, u32>,
    /// A network namespace to join.
    pub(crate) network: Option<Arc<File>>,
    /// A directory that stays visible under `private-tmp`.
    pub(crate) shared: Option<PathBuf>,
    /// Whether the process must die with the thread that started it.
    pub(crate) tied: bool,
}

impl Confinement {
    pub(crate) fn value(&self, name: &str) -> Option<u32> {
        self.chosen.get(name).copied()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.chosen.contains_key(name)
    }
}

impl FromStr for Confinement {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut chosen = BTreeMap::new();
        for item in text.split(',') {
            let (name, value) = item.split_once('=').map_or((item, None), |(n, v)| (n, Some(v)));
            let known = SCENARIOS.iter().find(|scenario| scenario.0 == name);
            let &(name, default, _) = known.ok_or(format!("unknown scenario {name:?}"))?;
            let value = match value {
                None => Some(default.unwrap_or(0)),
                Some(value) => default.and(value.parse().ok()),
            };
            // To tmpfs a size of 0 means unlimited.
            let value = value.filter(|&value| (name, value) != ("tiny-shm", 0));
            chosen.insert(name, value.ok_or(format!("bad value in {item:?}"))?);
        }
        if chosen.contains_key("container") {
            let parts = ["userns", "pidns", "ipcns", "private-shm", "private-tmp"];
            chosen.extend(parts.map(|part| (part, 0)));
        }
        Ok(Self { chosen, ..Self::default() })
    }
}
