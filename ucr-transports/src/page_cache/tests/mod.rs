//! Each test has a process of its own, without capabilities, since the watcher is the process's.

mod bounds;
mod losses;
mod process;
mod stress;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, c_void};
use ucr_testkit::{Ranks, eventually};

use super::PageCache;

const KEY: u64 = 7;
/// A multiple of every page size.
const UNIT: usize = 64 << 10;
const ANONYMOUS: i32 = MAP_PRIVATE | MAP_ANONYMOUS;

/// Its count shows whether the cache still has a clone.
type Pin = Arc<()>;
type Cache = PageCache<Pin>;

fn alone(test: impl FnOnce(Cache)) {
    Ranks::new(1).run(|_| {
        let (cache, memory) = (Cache::start(1 << 30).unwrap(), map(1));
        // The cache's thread maps memory as it starts, which must not land in a test's hole.
        let pin = insert(&cache, &memory);
        map_again(&memory);
        eventually("the cache's thread is at work", || !is_held(&pin));
        test(cache);
    });
}

fn pointer(address: usize) -> *mut c_void {
    address as *mut c_void
}

/// Maps writable memory, at `address` unless that is 0.
fn map_as(address: usize, len: usize, flags: i32, file: i32) -> Range<usize> {
    let flags = if address == 0 { flags } else { flags | MAP_FIXED };
    // SAFETY: the tests name only addresses that they have mapped, and hold no reference there.
    let start =
        unsafe { libc::mmap(pointer(address), len, PROT_READ | PROT_WRITE, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.addr()..start.addr() + len
}

/// A mapping that merges with no other, since inaccessible memory lies on both sides.
fn map(units: usize) -> Range<usize> {
    let all = map_as(0, (units + 2) * UNIT, ANONYMOUS, -1);
    protect(&all, libc::PROT_NONE);
    map_as(all.start + UNIT, units * UNIT, ANONYMOUS, -1)
}

fn map_again(pages: &Range<usize>) {
    map_as(pages.start, pages.len(), ANONYMOUS, -1);
}

fn unmap(pages: &Range<usize>) {
    // SAFETY: as in `map_as`.
    assert_eq!(unsafe { libc::munmap(pointer(pages.start), pages.len()) }, 0);
}

fn protect(pages: &Range<usize>, rights: i32) {
    // SAFETY: as in `map_as`.
    assert_eq!(unsafe { libc::mprotect(pointer(pages.start), pages.len(), rights) }, 0);
}

fn advise(pages: &Range<usize>, advice: i32) -> bool {
    // SAFETY: as in `map_as`.
    unsafe { libc::madvise(pointer(pages.start), pages.len(), advice) == 0 }
}

/// Gives the new range. `to` counts only with `MREMAP_FIXED`.
fn remap(pages: &Range<usize>, len: usize, flags: i32, to: usize) -> Range<usize> {
    // SAFETY: as in `map_as`.
    let start = unsafe { libc::mremap(pointer(pages.start), pages.len(), len, flags, pointer(to)) };
    assert_ne!(start, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    start.addr()..start.addr() + len
}

fn fill(bytes: &Range<usize>, byte: u8) {
    // SAFETY: as in `map_as`.
    unsafe { pointer(bytes.start).write_bytes(byte, bytes.len()) };
}

fn peek(address: usize) -> u8 {
    // SAFETY: as in `map_as`.
    unsafe { pointer(address).cast::<u8>().read_volatile() }
}

fn units(memory: &Range<usize>, which: Range<usize>) -> Range<usize> {
    memory.start + which.start * UNIT..memory.start + which.end * UNIT
}

fn try_insert(cache: &Cache, key: u64, bytes: &Range<usize>) -> Option<Pin> {
    let made = cache.insert_with(key, bytes.clone(), |given| {
        assert_eq!(&given, bytes);
        Ok::<_, Infallible>(Pin::default())
    });
    made.map(Result::unwrap)
}

/// Caches the bytes, and sees that they are then found.
#[track_caller]
fn insert(cache: &Cache, bytes: &Range<usize>) -> Pin {
    let pin = try_insert(cache, KEY, bytes).expect("not cacheable");
    assert!(Arc::ptr_eq(&pin, &cache.get(KEY, bytes.clone(), |_| true).expect("no hit")));
    pin
}

fn hits(cache: &Cache, bytes: &Range<usize>) -> bool {
    cache.get(KEY, bytes.clone(), |_| true).is_some()
}

fn is_held(pin: &Pin) -> bool {
    Arc::strong_count(pin) > 1
}
