//! Every way of losing pages, and the memory whose losses cannot be seen.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;

use libc::{MAP_SHARED, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::super::kernel::Userfaultfd;
use super::super::maps::Maps;
use super::super::recent::REFUSALS_PER_LOOK;
use super::*;

const MOVE: i32 = MREMAP_MAYMOVE | MREMAP_FIXED;

/// `lose` takes the last unit of an entry, and leaves memory there. The entry then misses, even when
/// that memory is watched again, and its neighbour stays.
fn is_noticed(lose: impl Fn(&Range<usize>)) {
    alone(|cache| {
        for watched_again in [false, true] {
            let memory = map(4);
            let (neighbour, entry) = (units(&memory, 0..1), units(&memory, 1..4));
            let last = units(&memory, 3..4);
            fill(&memory, 1);
            let pins = [insert(&cache, &neighbour), insert(&cache, &entry)];
            lose(&last);
            if watched_again {
                try_insert(&cache, KEY + 1, &last).unwrap();
            }
            assert!(!hits(&cache, &entry));
            assert!(hits(&cache, &neighbour));
            eventually("the entry is dropped", || !is_held(&pins[1]));
            insert(&cache, &entry);
        }
    });
}

#[test]
fn munmap() {
    is_noticed(|pages| {
        unmap(pages);
        map_again(pages);
    });
}

#[test]
fn mmap_over_it() {
    is_noticed(map_again);
}

#[test]
fn mremap_away() {
    is_noticed(|pages| {
        remap(pages, UNIT, MOVE, map(1).start);
        map_again(pages);
    });
}

#[test]
fn mremap_that_leaves_the_mapping() {
    is_noticed(|pages| _ = remap(pages, UNIT, MOVE | MREMAP_DONTUNMAP, map(1).start));
}

#[test]
fn mremap_onto_it() {
    is_noticed(|pages| _ = remap(&map(1), UNIT, MOVE, pages.start));
}

#[test]
fn mremap_that_shrinks_and_grows_back() {
    is_noticed(|pages| {
        let shrunk = remap(&(pages.start - UNIT..pages.end), UNIT, 0, 0);
        remap(&shrunk, 2 * UNIT, 0, 0);
    });
}

#[test]
fn madvise_dontneed() {
    is_noticed(|pages| assert!(advise(pages, libc::MADV_DONTNEED)));
}

#[test]
fn madvise_dontneed_locked() {
    is_noticed(|pages| {
        // SAFETY: locking changes no byte.
        assert_eq!(unsafe { libc::mlock(pointer(pages.start), 1) }, 0);
        assert!(advise(&(pages.start..pages.start + 1), libc::MADV_DONTNEED_LOCKED));
        // SAFETY: as above.
        assert_eq!(unsafe { libc::munlock(pointer(pages.start), 1) }, 0);
    });
}

#[test]
fn madvise_free() {
    is_noticed(|pages| assert!(advise(pages, libc::MADV_FREE)));
}

#[test]
#[ignore = "needs Linux 6.13"]
fn process_madvise() {
    is_noticed(|pages| {
        let own = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
        let run = libc::iovec { iov_base: pointer(pages.start), iov_len: pages.len() };
        let (call, advice) = (libc::SYS_process_madvise, libc::MADV_DONTNEED);
        // SAFETY: the run is the test's own memory, to which it holds no reference.
        assert_eq!(unsafe { libc::syscall(call, own.as_raw_fd(), &run, 1, advice, 0) }, UNIT as _);
    });
}

/// Attaches a new System V segment, which ends when it is detached.
fn attach(address: usize, len: usize) -> Range<usize> {
    // SAFETY: as in `map_as`.
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
        let start =
            libc::shmat(id, pointer(address), if address == 0 { 0 } else { libc::SHM_REMAP });
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        assert_ne!(start as isize, -1);
        start.addr()..start.addr() + len
    }
}

#[test]
fn shmat_over_it_and_shmdt_which_send_no_event() {
    alone(|cache| {
        let memory = map(1);
        insert(&cache, &memory);
        attach(memory.start, UNIT);
        // SAFETY: as in `map_as`.
        assert_eq!(unsafe { libc::shmdt(pointer(memory.start)) }, 0);
        map_again(&memory);
        // The kernel now says of the new pages what it said of the old.
        try_insert(&cache, KEY + 1, &memory).unwrap();
        assert!(!hits(&cache, &memory));
    });
}

#[test]
fn shmat_over_it() {
    alone(|cache| {
        let memory = map(3);
        let pin = insert(&cache, &memory);
        attach(memory.start + UNIT, UNIT);
        assert!(!hits(&cache, &memory) && !is_held(&pin));
        assert!(try_insert(&cache, KEY, &units(&memory, 1..2)).is_none());
    });
}

#[test]
fn brk() {
    alone(|cache| {
        // SAFETY: only the main thread's allocator moves the break, and that thread is waiting.
        let move_break = |by: isize| unsafe { libc::sbrk(by) }.addr();
        let start = move_break(3 * UNIT as isize).next_multiple_of(UNIT);
        let memory = start..start + UNIT;
        insert(&cache, &memory);
        move_break(-3 * UNIT as isize);
        move_break(3 * UNIT as isize);
        try_insert(&cache, KEY + 1, &memory).unwrap();
        assert!(!hits(&cache, &memory));
    });
}

#[test]
fn a_loss_while_the_value_is_made_keeps_it_out() {
    alone(|cache| {
        let (memory, pin) = (map(1), Pin::default());
        let made = cache.insert_with(KEY, memory.clone(), |_| {
            assert!(advise(&memory, libc::MADV_DONTNEED));
            // The event is then behind the cache's own cursor.
            insert(&cache, &map(1));
            Ok::<_, Infallible>(pin.clone())
        });
        assert!(made.is_some() && !hits(&cache, &memory));
    });
}

#[test]
fn a_cache_that_falls_behind_takes_everything_for_lost() {
    alone(|cache| {
        let (first, other) = (map(1), map(1));
        insert(&cache, &first);
        insert(&cache, &other);
        let state = cache.shared.state.lock();
        assert!(advise(&first, libc::MADV_DONTNEED));
        (0..super::super::log::SLOTS).for_each(|_| assert!(advise(&other, libc::MADV_DONTNEED)));
        drop(state);
        assert!(!hits(&cache, &first));
    });
}

#[test]
fn entries_are_dropped_without_a_further_call() {
    alone(|cache| {
        let memory = map(2);
        let pins = [0, 5, u64::MAX].map(|key| try_insert(&cache, key, &memory).unwrap());
        assert!(pins.iter().all(is_held));
        unmap(&units(&memory, 1..2));
        eventually("the pages are given back", || !pins.iter().any(is_held));
    });
}

#[test]
fn memory_that_can_change_unseen_is_not_cached() {
    alone(|cache| {
        let memfd = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&memfd, UNIT as u64).unwrap();
        let program = File::open("/proc/self/exe").unwrap();
        let (read_only, holed, mixed, taken) = (map(1), map(3), map(2), map(1));
        protect(&read_only, PROT_READ);
        map_as(mixed.start + UNIT, UNIT, MAP_SHARED, memfd.as_raw_fd());
        let (other, _) = Userfaultfd::open().unwrap();
        other.register(&taken).unwrap();
        let kinds = [
            ("shared", map_as(0, UNIT, MAP_SHARED | MAP_ANONYMOUS, -1)),
            ("a shared memfd", map_as(0, UNIT, MAP_SHARED, memfd.as_raw_fd())),
            ("a private memfd", map_as(0, UNIT, MAP_PRIVATE, memfd.as_raw_fd())),
            ("a private file", map_as(0, UNIT, MAP_PRIVATE, program.as_raw_fd())),
            ("System V", attach(0, UNIT)),
            ("read-only", read_only),
            ("partly shared", mixed),
            ("another userfaultfd's", taken),
            ("partly unmapped", holed.clone()),
            ("empty", holed.start..holed.start),
            ("beyond the address space", usize::MAX - 9..usize::MAX),
        ];
        unmap(&units(&holed, 1..2));
        let mut maps = Maps::open().unwrap();
        for (kind, memory) in kinds {
            assert!(try_insert(&cache, KEY, &memory).is_none(), "{kind}");
            if !memory.is_empty() {
                assert_eq!(maps.covering(&memory), maps.covering_by_text(&memory), "{kind}");
            }
        }
    });
}

#[test]
fn rights_count_as_they_are_now() {
    alone(|cache| {
        let memory = map(2);
        insert(&cache, &units(&memory, 0..1));
        protect(&memory, PROT_READ);
        assert!(try_insert(&cache, KEY, &units(&memory, 1..2)).is_none());
        protect(&memory, PROT_READ | PROT_WRITE);
        assert!((0..=REFUSALS_PER_LOOK).any(|_| try_insert(&cache, KEY, &memory).is_some()));
    });
}

#[test]
fn an_entry_may_span_mappings() {
    alone(|cache| {
        let memory = map(3);
        assert!(advise(&units(&memory, 1..2), libc::MADV_DONTDUMP));
        insert(&cache, &memory);
        attach(memory.start + 2 * UNIT, UNIT);
        assert!(!hits(&cache, &memory));
    });
}

#[test]
fn watched_memory_works_as_before() {
    alone(|cache| {
        let memory = map(4);
        let entry = units(&memory, 1..2);
        insert(&cache, &entry);
        // SAFETY: the test has mapped these bytes, which the kernel now touches first.
        let bytes = unsafe { std::slice::from_raw_parts_mut(entry.start as *mut u8, UNIT) };
        File::open("/proc/self/exe").unwrap().read_exact(bytes).unwrap();
        assert!(hits(&cache, &entry));
        // A split mapping could not grow.
        let grown = remap(&memory, 64 * UNIT, MREMAP_MAYMOVE, 0);
        assert_eq!(peek(grown.start + UNIT + 1), b'E');
    });
}
