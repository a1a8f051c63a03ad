//! Finding the limit behind a failed system call, since several share one error number.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, getuid};

use super::cgroup::{self, MemoryLimit, field, number};
use super::{descriptor, headroom};

/// What a call of unknown size may have wanted: a thread's stack, which is more than a segment.
const USUAL_BYTES: u64 = 8 << 20;
/// The kernel refuses to move or split a mapping this close to the limit.
const SPARE_MAPPINGS: u64 = 8;

/// A limit of the system. Its text says how to raise it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limit {
    /// `RLIMIT_NOFILE`.
    Descriptors(u64),
    /// The same, which also bounds the descriptors that a user has in unix sockets.
    DescriptorsInFlight(u64),
    /// `fs.file-max`.
    HostFiles,
    /// `RLIMIT_FSIZE`.
    FileSize(u64),
    /// `RLIMIT_AS`.
    AddressSpace(u64),
    /// `RLIMIT_DATA`.
    Data(u64),
    /// `vm.max_map_count`.
    Mappings(u64),
    /// The host's memory and swap.
    HostMemory,
    /// The host's limit on memory that is promised, under `vm.overcommit_memory=2`.
    Commitment,
    /// A cgroup's memory.
    CgroupMemory(MemoryLimit),
    /// A cgroup's `pids.max`.
    CgroupTasks(PathBuf, u64),
    /// `RLIMIT_NPROC`.
    UserTasks(u64),
    /// `kernel.threads-max`.
    HostTasks(u64),
}

/// How many mappings a process may have.
pub fn most_mappings() -> u64 {
    number("/proc/sys/vm/max_map_count").unwrap_or(65_530)
}

/// Counts with a buffer on the stack, since a large allocation would need a mapping.
fn mappings() -> Option<u64> {
    let (mut file, mut buffer, mut lines) = (File::open("/proc/self/maps").ok()?, [0; 4096], 0);
    while let len @ 1.. = file.read(&mut buffer).ok()? {
        lines += buffer[..len].iter().filter(|&&byte| byte == b'\n').count() as u64;
    }
    Some(lines)
}

/// The limit that has refused a mapping of this size.
fn lack_of_mapping(wanted: u64) -> Option<Limit> {
    // The allocator takes a little more than it is asked for.
    let wanted = wanted.saturating_add(1 << 20);
    let short = |room: headroom::Room| (room.left < wanted).then_some(room.limit);
    let out_of_mappings = || {
        let most = most_mappings();
        (mappings()? + SPARE_MAPPINGS >= most).then_some(Limit::Mappings(most))
    };
    let overcommitted = || {
        (number("/proc/sys/vm/overcommit_memory")? == 2).then_some(())?;
        let text = fs::read_to_string("/proc/meminfo").ok()?;
        let left = field(&text, "CommitLimit:")?.saturating_sub(field(&text, "Committed_AS:")?);
        (left << 10 < wanted).then_some(Limit::Commitment)
    };
    (headroom::address_space().and_then(short)).or_else(out_of_mappings).or_else(overcommitted)
}

fn lack_of_tasks() -> Option<Limit> {
    if let Some((group, limit)) = cgroup::full_of_tasks() {
        return Some(Limit::CgroupTasks(group, limit));
    }
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let on_host = load.split(['/', ' ']).nth(4).and_then(|it| it.parse::<u64>().ok());
    let most = number("/proc/sys/kernel/threads-max");
    if let Some(most) = most.filter(|&most| on_host >= Some(most)) {
        return Some(Limit::HostTasks(most));
    }
    let limit = getrlimit(Resource::Nproc).current?;
    // Tasks that this process cannot see may be this user's, so only those of others are ruled out.
    let may_be_reached = |all: u64| all >= limit && all.saturating_sub(tasks_of_others()) >= limit;
    on_host.is_none_or(may_be_reached).then_some(Limit::UserTasks(limit))
}

fn tasks_of_others() -> u64 {
    let own = u64::from(getuid().as_raw());
    let threads = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        (field(&status, "Uid:")? != own).then(|| field(&status, "Threads:"))?
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(threads).sum()
}

impl Limit {
    /// The limit that has made a call fail, if one is seen to be reached. The call `wanted` this
    /// many bytes of memory, if that is known.
    pub fn behind(error: &io::Error, wanted: Option<usize>) -> Option<Self> {
        let wanted = wanted.map_or(USUAL_BYTES, |it| it as u64);
        match Errno::from_io_error(error)? {
            Errno::MFILE => Some(Self::Descriptors(descriptor::limit())),
            Errno::TOOMANYREFS => Some(Self::DescriptorsInFlight(descriptor::limit())),
            Errno::NFILE => Some(Self::HostFiles),
            Errno::FBIG => getrlimit(Resource::Fsize).current.map(Self::FileSize),
            Errno::NOMEM => lack_of_mapping(wanted).or_else(|| {
                Some(headroom::memory()).filter(|it| it.left < wanted).map(|it| it.limit)
            }),
            // A thread also fails so when its stack cannot be mapped, which is tried first.
            Errno::AGAIN => lack_of_mapping(wanted).or_else(lack_of_tasks),
            _ => None,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, value, unit, raiser) = match self {
            Self::Descriptors(it) => ("the descriptor limit RLIMIT_NOFILE", it, "", "`ulimit -n`"),
            Self::DescriptorsInFlight(it) => (
                "the limit on this user's descriptors in flight, RLIMIT_NOFILE,",
                it,
                "",
                "`ulimit -n`",
            ),
            Self::FileSize(it) => ("the file size limit RLIMIT_FSIZE", it, " bytes", "`ulimit -f`"),
            Self::AddressSpace(it) => {
                ("the address space limit RLIMIT_AS", it, " bytes", "`ulimit -v`")
            }
            Self::Data(it) => ("the data limit RLIMIT_DATA", it, " bytes", "`ulimit -d`"),
            Self::Mappings(it) => ("the limit on mappings vm.max_map_count", it, "", "`sysctl`"),
            Self::UserTasks(it) => (
                "the limit on this user's processes and threads RLIMIT_NPROC",
                it,
                "",
                "`ulimit -u`",
            ),
            Self::HostTasks(it) => ("the host's limit kernel.threads-max", it, "", "`sysctl`"),
            Self::HostFiles => {
                return f.write_str("the host has reached fs.file-max, which `sysctl` raises");
            }
            Self::HostMemory => {
                return f.write_str("the host has no more memory, so use less or free some");
            }
            Self::Commitment => {
                return f.write_str(
                    "the host promises no more memory under vm.overcommit_memory=2, so use less \
                     or raise vm.overcommit_ratio",
                );
            }
            Self::CgroupMemory(MemoryLimit { group, limit, .. }) => {
                let (group, remedy) = (group.display(), "give the job or the container more");
                return write!(f, "the cgroup {group} limits memory to {limit} bytes, so {remedy}");
            }
            Self::CgroupTasks(group, limit) => {
                let (group, remedy) = (group.display(), "raise it for the job or the container");
                return write!(f, "pids.max of the cgroup {group} is {limit}, so {remedy}");
            }
        };
        write!(f, "{name} is {value}{unit}, which {raiser} raises")
    }
}
