//! What the calling process uses.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A field of `/proc/self/status`.
pub fn status(field: &str) -> String {
    let text = fs::read_to_string("/proc/self/status").unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {field} in /proc/self/status")).trim().to_owned()
}

/// The number of threads, without the one that answers `ucr-info -p`.
pub fn threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
    names.filter(|name| !name.starts_with("ucr-info-")).count()
}

/// Resident bytes, private and shared, without mapped program files.
pub fn resident() -> usize {
    let kib = |field| status(field).trim_end_matches(" kB").parse::<usize>().unwrap();
    (kib("RssAnon") + kib("RssShmem")) * 1024
}

/// Runs `work`, and counts the bytes of the pages that it is the first to touch. Unlike the growth of
/// [`resident`], that includes pages which it frees again, and none that a peer writes meanwhile. Huge
/// pages stay off.
pub fn first_touched<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let faults = || {
        // SAFETY: the structure consists of integers, and the call only fills it.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
            usage.ru_minflt as usize
        }
    };
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let before = faults();
    (work(), (faults() - before) * rustix::param::page_size())
}

/// The number of open descriptors.
pub fn descriptors() -> usize {
    // One of them reads the directory.
    fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// CPU time used by all threads.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The bytes that the allocator has given out and not got back.
pub fn heap() -> usize {
    // SAFETY: it only reads the allocator's counters.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

/// How often this thread allocates in `work`. [`Counting`] has to be the global allocator.
pub fn allocations(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    assert!(before > 0, "allocations are not counted");
    work();
    ALLOCATIONS.get() - before
}

/// The system's allocator, counted for [`allocations`].
pub struct Counting;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    // The default would touch every page.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
