//! How much more memory and address space this process can take.
//!
//! The kernel grants a mapping whatever its size, and kills the process that then touches more than
//! there is. So memory is measured before it is touched.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::cgroup::{self, field};
use super::clock;
use super::shortage::Limit;

/// Kept back for the rest of the program, and for the lag of the kernel's counters.
const SPARE_BYTES: u64 = 4 << 20;
/// Page tables and the like take up to this part of the memory that they describe.
const OVERHEAD_PART: u64 = 128;
/// Between two measurements this part of the headroom may be taken, since others take some too.
const UNMEASURED_PART: u64 = 16;
/// For this many milliseconds after a measurement. Later only [`FEW_BYTES`] may be.
const FRESH_MILLISECONDS: u64 = 100;
const FEW_BYTES: u64 = 1 << 20;

// Relaxed everywhere: these order no other memory, and a race only shifts a measurement.
static TAKEN: AtomicU64 = AtomicU64::new(0);
static ALLOWED: AtomicU64 = AtomicU64::new(FEW_BYTES);
static FRESH_UNTIL: AtomicU64 = AtomicU64::new(0);

/// What a limit leaves.
#[derive(Clone, Debug)]
pub struct Room {
    /// In bytes.
    pub left: u64,
    /// The limit.
    pub limit: Limit,
}

/// The host's available memory and free swap.
fn host() -> (u64, u64) {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    if let (Some(memory), Some(swap)) = (field(&text, "MemAvailable:"), field(&text, "SwapFree:")) {
        return ((memory << 10) + zfs_cache(), swap << 10);
    }
    // This call does not tell which memory can be reclaimed, so all of it may be.
    let system = rustix::system::sysinfo();
    let bytes = |units: u128| (units * u128::from(system.mem_unit)) as u64;
    (bytes(system.totalram.into()), bytes(system.freeswap.into()))
}

/// ZFS gives its cache back under pressure, but the kernel does not count that as available.
fn zfs_cache() -> u64 {
    let text = fs::read_to_string("/proc/spl/kstat/zfs/arcstats").unwrap_or_default();
    let value = |name: &str| {
        let line = text.lines().find(|line| line.split(' ').next() == Some(name));
        line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or(0_u64)
    };
    value("size").saturating_sub(value("c_min"))
}

/// The memory that the host and the cgroups leave.
pub fn memory() -> Room {
    let (available, swap) = host();
    let (left, limit) = match cgroup::tightest_memory(swap) {
        Some(group) if group.left < available + swap => (group.left, Limit::CgroupMemory(group)),
        _ => (available + swap, Limit::HostMemory),
    };
    Room { left: left.saturating_sub(left / OVERHEAD_PART + SPARE_BYTES), limit }
}

/// What a limit on the pages that this column of `statm` counts leaves, if there is one.
fn within(resource: Resource, column: usize, name: fn(u64) -> Limit) -> Option<Room> {
    let limit = getrlimit(resource).current?;
    let text = fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = text.split(' ').nth(column).and_then(|it| it.parse().ok()).unwrap_or(0_u64);
    Some(Room { left: limit.saturating_sub(pages * page_size() as u64), limit: name(limit) })
}

/// The address space that `RLIMIT_AS` and `RLIMIT_DATA` leave, if either is set.
pub fn address_space() -> Option<Room> {
    let all = within(Resource::As, 0, Limit::AddressSpace);
    all.into_iter().chain(within(Resource::Data, 5, Limit::Data)).min_by_key(|room| room.left)
}

/// Refuses `len` more bytes of memory if touching them would wake the out-of-memory killer.
///
/// It measures only when the sizes that it has been asked for add up.
#[inline]
pub fn check_fits_in_memory(len: usize) -> io::Result<()> {
    let (len, now) = (len as u64, || clock::coarse().as_millis() as u64);
    let taken = TAKEN.fetch_add(len, Relaxed).saturating_add(len);
    if taken <= ALLOWED.load(Relaxed) && (taken <= FEW_BYTES || now() < FRESH_UNTIL.load(Relaxed)) {
        return Ok(());
    }
    let room = memory();
    let rest = room.left.checked_sub(len);
    ALLOWED.store(rest.unwrap_or(0) / UNMEASURED_PART, Relaxed);
    TAKEN.store(0, Relaxed);
    FRESH_UNTIL.store(now() + FRESH_MILLISECONDS, Relaxed);
    rest.map(drop).ok_or_else(|| io::Error::new(io::ErrorKind::OutOfMemory, room))
}

impl std::fmt::Display for Room {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "only {} bytes are left; {}", self.left, self.limit)
    }
}

impl std::error::Error for Room {}
