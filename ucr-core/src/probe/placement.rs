//! Where a thread may run: its CPUs, its quota of their time, and how near its devices are.

use std::fs;
use std::ops::RangeInclusive;

use rustix::thread::{CpuSet, sched_getaffinity};
use siphasher::sip::SipHasher24;
use ucr_transports::sys::cgroup;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The directories of sysfs that list RDMA devices and network interfaces.
const DEVICE_CLASSES: [&str; 2] = ["/sys/class/infiniband", "/sys/class/net"];

/// A set of CPUs in few bytes. All zeros stands for unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cpus {
    first: U16,
    last: U16,
    count: U16,
    digest: U16,
}

impl Cpus {
    /// `numbers` must rise.
    pub fn of(numbers: &[u16]) -> Self {
        let (Some(&first), Some(&last)) = (numbers.first(), numbers.last()) else {
            return Self::default();
        };
        let digest = SipHasher24::new().hash(numbers.as_bytes()) as u16;
        let [first, last, count, digest] =
            [first, last, numbers.len() as u16, digest].map(U16::new);
        Self { first, last, count, digest }
    }

    pub fn count(self) -> usize {
        self.count.get().into()
    }

    pub fn span(self) -> RangeInclusive<u16> {
        self.first.get()..=self.last.get()
    }

    /// Whether `other` is known to have no CPU that this lacks.
    pub fn covers(self, other: Self) -> bool {
        let is_within = self.first <= other.first && other.last <= self.last;
        self == other || is_within && self.span().len() == self.count()
    }
}

/// What the other ranks of a job learn of where one runs. All zeros stands for unknown.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Placement {
    pub cpus: Cpus,
    /// The cgroup with the tightest CPU quota, and that quota in thousandths of a CPU.
    pub quota_group: U32,
    pub quota: U32,
    /// 1 if some of the host's devices are on another NUMA node, and 2 if all are.
    pub remoteness: u8,
}

impl Placement {
    /// That of the calling thread.
    pub fn find() -> Self {
        let (cpus, quota) = (allowed_cpus(), tightest_quota());
        Self {
            cpus: Cpus::of(&cpus),
            quota_group: quota.as_ref().map_or(0, |quota| quota.id as u32).into(),
            quota: quota.map_or(0, |quota| quota.millicpus).into(),
            remoteness: remoteness(&cpus),
        }
    }
}

/// Of equal quotas the outermost is the one that more ranks share.
pub fn tightest_quota() -> Option<cgroup::CpuQuota> {
    cgroup::cpu_quotas().into_iter().rev().min_by_key(|quota| quota.millicpus)
}

/// The CPUs that the calling thread may run on, or none if that cannot be found out.
pub fn allowed_cpus() -> Vec<u16> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u16).collect()
}

fn remoteness(cpus: &[u16]) -> u8 {
    if fs::read_to_string("/sys/devices/system/node/online").is_ok_and(|nodes| nodes.trim() == "0")
    {
        return 0;
    }
    let devices = DEVICE_CLASSES.iter().flat_map(fs::read_dir).flatten().flatten();
    let nodes = Vec::from_iter(devices.filter_map(|it| Node::of_device(it.file_name().to_str()?)));
    let remote = nodes.iter().filter(|node| node.is_remote_from(cpus)).count();
    u8::from(remote > 0) + u8::from(remote > 0 && remote == nodes.len())
}

/// A NUMA node that has CPUs.
pub struct Node {
    pub number: u32,
    /// As sysfs lists them, such as `0-7,16-23`.
    pub cpu_list: String,
}

impl Node {
    /// The node of an interface or an RDMA port, if the firmware tells it.
    pub fn of_device(name: &str) -> Option<Self> {
        let device = name.split(':').next()?;
        let read = |class| fs::read_to_string(format!("{class}/{device}/device/numa_node")).ok();
        // A device without a node shows -1.
        let number = DEVICE_CLASSES.into_iter().find_map(read)?.trim().parse().ok()?;
        let list = fs::read_to_string(format!("/sys/devices/system/node/node{number}/cpulist"));
        Some(Self { number, cpu_list: list.ok()?.trim().into() })
            .filter(|it| !it.cpu_list.is_empty())
    }

    /// Whether it is known to have none of these CPUs.
    pub fn is_remote_from(&self, cpus: &[u16]) -> bool {
        let lacks_all = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<u16>().ok().zip(last.parse().ok());
            range.is_some_and(|(first, last)| !cpus.iter().any(|cpu| (first..=last).contains(cpu)))
        };
        !cpus.is_empty() && self.cpu_list.split(',').all(lacks_all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_remote_only_if_it_has_none_of_the_cpus() {
        let node = |list: &str| Node { number: 1, cpu_list: list.into() };
        assert!(node("8-15,24").is_remote_from(&[0, 7, 16, 25]));
        for cpus in [&[0, 8][..], &[15], &[24], &[]] {
            assert!(!node("8-15,24").is_remote_from(cpus), "{cpus:?}");
        }
        assert!(!node("eight").is_remote_from(&[0]));
    }
}
