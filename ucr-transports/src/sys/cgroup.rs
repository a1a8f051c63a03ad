//! The limits of this process's control groups, in both versions of their interface.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Version 1 shows the lack of a limit as the largest multiple of a page in an `i64`.
const NO_LIMIT_FROM: u64 = 1 << 62;

/// A group that limits memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The group's directory.
    pub group: PathBuf,
    /// The same for every process of the host that is in this group, in any namespace.
    pub id: u64,
    /// Its limit in bytes, without swap.
    pub limit: u64,
    /// The bytes that it can still take, after reclaiming caches and swapping.
    pub left: u64,
}

/// A group that limits CPU time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    /// The group's directory.
    pub group: PathBuf,
    /// The same for every process of the host that is in this group, in any namespace.
    pub id: u64,
    /// Its limit in thousandths of a CPU.
    pub millicpus: u32,
}

impl CpuQuota {
    /// In how many periods the group has run out of its own quota so far.
    pub fn throttled_periods(&self) -> Option<u64> {
        field(&fs::read_to_string(self.group.join("cpu.stat")).ok()?, "nr_throttled")
    }
}

/// This process's group for one controller.
struct Hierarchy {
    /// The group's directory, and then those of its ancestors as far as they are mounted.
    groups: Vec<PathBuf>,
    is_unified: bool,
}

/// The number that follows `name` at the start of a line.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// The number that a file holds. `None` also for "max".
pub(super) fn number(path: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok().filter(|&it| it < NO_LIMIT_FROM)
}

impl Hierarchy {
    fn of(controller: &str) -> Option<Self> {
        let read = |path| fs::read(path).ok().map(|it| String::from_utf8_lossy(&it).into_owned());
        Self::parse(controller, &read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
    }

    fn parse(controller: &str, memberships: &str, mounts: &str) -> Option<Self> {
        let lists = |list: &str| list.split(',').any(|it| it == controller);
        let mut entries =
            memberships.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
        // A controller that is attached to version 1 is missing from version 2.
        let own = entries.clone().find(|(controllers, _)| lists(controllers));
        let (_, path) = own.or_else(|| entries.find(|(controllers, _)| controllers.is_empty()))?;
        let is_unified = own.is_none();
        let groups = mounts.lines().filter_map(|line| {
            let (place, source) = line.split_once(" - ")?;
            let (kind, options) = (source.split(' ').next()?, source.rsplit(' ').next()?);
            let fits =
                if is_unified { kind == "cgroup2" } else { kind == "cgroup" && lists(options) };
            let mut paths = place.split(' ').skip(3).map(unescape);
            let (root, point) = fits.then(|| paths.next().zip(paths.next()))??;
            let below = Path::new(path).strip_prefix(root).ok()?;
            Some(below.ancestors().map(|it| Path::new(&point).join(it)).collect::<Vec<_>>())
        });
        Some(Self { groups: groups.max_by_key(Vec::len)?, is_unified })
    }

    fn cpu_quotas(&self) -> Vec<CpuQuota> {
        // The lack of a quota shows as "max" in version 2 and as -1 in version 1.
        let quota_and_period = |group: &Path| match self.is_unified {
            true => {
                let text = fs::read_to_string(group.join("cpu.max")).ok()?;
                let (quota, period) = text.trim().split_once(' ')?;
                quota.parse::<u64>().ok().zip(period.parse().ok())
            }
            false => Some((
                number(group.join("cpu.cfs_quota_us"))?,
                number(group.join("cpu.cfs_period_us"))?,
            )),
        };
        let quotas = self.groups.iter().filter_map(|group| {
            let (quota, period) = quota_and_period(group)?;
            let millicpus = quota.checked_mul(1000)?.checked_div(period)?.try_into().ok()?;
            let id = fs::metadata(group).ok()?.ino();
            Some(CpuQuota { group: group.components().collect(), id, millicpus })
        });
        quotas.collect()
    }

    fn tightest_memory(&self, free_swap: u64) -> Option<MemoryLimit> {
        let swap_left = |group: &PathBuf| {
            let limit = number(group.join("memory.swap.max"))?;
            Some(limit.saturating_sub(number(group.join("memory.swap.current"))?))
        };
        let swappers = self.groups.iter().filter(|_| self.is_unified && free_swap > 0);
        let swap = swappers.filter_map(swap_left).fold(free_swap, u64::min);
        let limits = self.groups.iter().filter_map(|group| {
            let (limit, left) = match self.is_unified {
                true => unified_memory(group, swap)?,
                false => legacy_memory(group, swap, Some(group) == self.groups.last())?,
            };
            let id = fs::metadata(group).ok()?.ino();
            Some(MemoryLimit { group: group.components().collect(), id, limit, left })
        });
        limits.min_by_key(|it| it.left)
    }
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\134", "\\")
}

fn sum(stat: &str, names: [&str; 3]) -> u64 {
    names.iter().filter_map(|name| field(stat, name)).sum()
}

/// A version 2 group's limit, and what is left of it.
fn unified_memory(group: &Path, swap: u64) -> Option<(u64, u64)> {
    let (limit, used) = (number(group.join("memory.max"))?, number(group.join("memory.current"))?);
    let stat = fs::read_to_string(group.join("memory.stat")).ok()?;
    let caches = sum(&stat, ["active_file", "inactive_file", "slab_reclaimable"]);
    Some((limit, limit.saturating_sub(used.saturating_sub(caches)) + swap))
}

/// The same in version 1, where the topmost group also tells of limits that are not mounted.
fn legacy_memory(group: &Path, swap: u64, is_topmost: bool) -> Option<(u64, u64)> {
    // The statistics take long to add up, so they are read only where there may be a limit.
    (is_topmost || number(group.join("memory.limit_in_bytes")).is_some()).then_some(())?;
    let stat = fs::read_to_string(group.join("memory.stat")).ok()?;
    let limit = field(&stat, "hierarchical_memory_limit").filter(|&it| it < NO_LIMIT_FROM)?;
    let used = sum(&stat, ["total_active_anon", "total_inactive_anon", "total_unevictable"]);
    let with_swap = field(&stat, "hierarchical_memsw_limit").unwrap_or(u64::MAX);
    let with_swap = with_swap.saturating_sub(used + field(&stat, "total_swap").unwrap_or(0));
    let swaps = number(group.join("memory.swappiness")) != Some(0);
    Some((limit, with_swap.min(limit.saturating_sub(used) + if swaps { swap } else { 0 })))
}

/// The group that leaves this process the least memory, on a host with this much free swap.
pub fn tightest_memory(free_swap: u64) -> Option<MemoryLimit> {
    Hierarchy::of("memory")?.tightest_memory(free_swap)
}

/// The quotas of CPU time that bind this process, from its own group's outwards.
pub fn cpu_quotas() -> Vec<CpuQuota> {
    Hierarchy::of("cpu").map(|hierarchy| hierarchy.cpu_quotas()).unwrap_or_default()
}

/// A group that allows no further process or thread, and its limit.
pub fn full_of_tasks() -> Option<(PathBuf, u64)> {
    Hierarchy::of("pids")?.groups.into_iter().find_map(|group| {
        let limit = number(group.join("pids.max"))?;
        (number(group.join("pids.current"))? >= limit).then_some((group, limit))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tightest group, its limit and what is left, in a made-up tree where this is `/job/task`.
    fn tightest(kind: &str, files: &[(&str, &str)], free_swap: u64) -> (PathBuf, u64, u64) {
        let top = std::env::temp_dir().join(format!("ucr {kind}-{}", std::process::id()));
        fs::create_dir_all(top.join("job/task")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(top.join(name), text).unwrap());
        let point = top.to_str().unwrap().replace(' ', "\\040");
        let mounts = format!(
            "1 0 0:1 / /elsewhere rw - cgroup cgroup rw,cpu\n\
             2 0 0:2 /host {point} rw shared:1 - {kind} none rw,memory"
        );
        let own =
            if kind == "cgroup" { "4:memory:/host/job/task\n0::/" } else { "0::/host/job/task" };
        let found = Hierarchy::parse("memory", own, &mounts).unwrap().tightest_memory(free_swap);
        fs::remove_dir_all(&top).unwrap();
        found.map(|it| (it.group.strip_prefix(top).unwrap().into(), it.limit, it.left)).unwrap()
    }

    #[test]
    fn both_versions_show_the_cpu_quota_of_an_ancestor() {
        let top = std::env::temp_dir().join(format!("ucr-quota-{}", std::process::id()));
        fs::create_dir_all(top.join("task")).unwrap();
        for (name, text) in [
            ("task/cpu.max", "max 100000\n"),
            ("task/cpu.cfs_quota_us", "-1\n"),
            ("task/cpu.cfs_period_us", "100000\n"),
            ("cpu.max", "150000 100000\n"),
            ("cpu.cfs_quota_us", "5000\n"),
            ("cpu.cfs_period_us", "20000\n"),
            ("cpu.stat", "nr_periods 9\nnr_throttled 4\n"),
        ] {
            fs::write(top.join(name), text).unwrap();
        }
        let found = [true, false].map(|is_unified| {
            let quotas =
                Hierarchy { groups: vec![top.join("task"), top.clone()], is_unified }.cpu_quotas();
            Vec::from_iter(quotas.iter().map(|it| (it.millicpus, it.throttled_periods())))
        });
        fs::remove_dir_all(&top).unwrap();
        assert_eq!(found, [[(1500, Some(4))], [(250, Some(4))]]);
    }

    #[test]
    fn an_ancestor_limits_memory_and_caches_and_swap_are_room() {
        let files = [
            ("job/task/memory.max", "max\n"),
            ("job/task/memory.swap.max", "50\n"),
            ("job/task/memory.swap.current", "20\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "990\n"),
            ("job/memory.stat", "file 700\nshmem 400\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(tightest("cgroup2", &files, 0), ("job".into(), 1000, 310));
        assert_eq!(tightest("cgroup2", &files, 500), ("job".into(), 1000, 340));
    }

    #[test]
    fn version_1_shows_a_limit_above_its_mount_and_one_that_includes_swap() {
        let stat = "hierarchical_memory_limit 1000\nhierarchical_memsw_limit 1100\ntotal_swap 10\n\
                    total_active_anon 600\ntotal_inactive_file 300\n";
        let files = [("job/memory.limit_in_bytes", "9223372036854771712\n"), ("memory.stat", stat)];
        assert_eq!(tightest("cgroup", &files, 0), ("".into(), 1000, 400));
        assert_eq!(tightest("cgroup", &files, 500), ("".into(), 1000, 490));
    }
}
