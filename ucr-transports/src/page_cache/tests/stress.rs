//! Threads that take over each other's addresses.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use super::*;

const THREADS: u64 = 4;
const ROUNDS: usize = 2000;

/// The address of a stamp that was written when the entry was made. New pages hold zeros there.
type Stamped = PageCache<usize>;
const STAMP_BYTES: usize = 1024;

/// Uses `bytes` as a transfer would, and says whether the cache had them.
fn transfer(cache: &Stamped, bytes: &Range<usize>) -> bool {
    if let Some(stamp) = cache.get(KEY, bytes.clone(), |_| true) {
        // A stamp outside these bytes is in memory that another thread may have now.
        let stamp = stamp..stamp + STAMP_BYTES;
        if bytes.start <= stamp.start && stamp.end <= bytes.end {
            assert!(stamp.into_iter().any(|at| peek(at) != 0), "a stale entry was served");
        }
        return true;
    }
    cache.insert_with(KEY, bytes.clone(), |bytes| {
        let stamp = bytes.start + UNIT / 2;
        fill(&(stamp..stamp + STAMP_BYTES), 1);
        Ok::<_, Infallible>(stamp)
    });
    false
}

/// Gets, uses and loses one buffer, and says whether its second use was a hit.
fn round(cache: &Stamped, random: &mut fastrand::Rng) -> bool {
    let len = UNIT * random.usize(1..6);
    let allocated = random.bool();
    let bytes = if allocated {
        // SAFETY: any size may be asked for.
        let start = unsafe { libc::malloc(len) }.addr();
        start..start + len
    } else {
        map_as(0, len, ANONYMOUS, -1)
    };
    transfer(cache, &bytes);
    let hit = transfer(cache, &bytes);
    if allocated {
        // SAFETY: the block is from `malloc`.
        unsafe { libc::free(pointer(bytes.start)) };
        return hit;
    }
    match random.u8(..4) {
        0 => assert!(advise(&bytes, libc::MADV_DONTNEED)),
        1 => map_again(&bytes),
        _ => {}
    }
    transfer(cache, &bytes);
    unmap(&bytes);
    hit
}

#[test]
fn no_thread_is_served_pages_that_another_has_freed() {
    // With these, the allocator maps the larger blocks, and gives back its heap at every chance.
    let ranks = Ranks::new(1).env("MALLOC_MMAP_THRESHOLD_", "200000");
    ranks.env("MALLOC_TRIM_THRESHOLD_", "0").env("MALLOC_ARENA_MAX", "1").run(|_| {
        let seed = std::env::var("UCR_TEST_SEED").map_or(1, |it| it.parse().unwrap());
        let cache = &Stamped::start(16 * UNIT).unwrap();
        let hits: usize = thread::scope(|scope| {
            let work = |thread| {
                let mut random = fastrand::Rng::with_seed(seed * THREADS + thread);
                scope.spawn(move || (0..ROUNDS).filter(|_| round(cache, &mut random)).count())
            };
            let threads: Vec<_> = (0..THREADS).map(work).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert!(hits > 0);
    });
}

#[test]
fn a_cache_can_be_dropped_while_other_threads_unmap() {
    Ranks::new(1).run(|_| {
        // Relaxed everywhere: they order no other memory.
        let (over, calls) = (AtomicBool::new(false), AtomicU64::new(0));
        let memory = map(4096);
        thread::scope(|scope| {
            for advice in [Some(libc::MADV_DONTNEED), None] {
                let (over, calls) = (&over, &calls);
                let mut starts = memory.clone().step_by(UNIT).skip(1).cycle();
                scope.spawn(move || {
                    while let Some(start) = starts.next().filter(|_| !over.load(Ordering::Relaxed))
                    {
                        match advice {
                            Some(advice) => assert!(advise(&(start..start + UNIT), advice)),
                            None => map_again(&(start..start + UNIT)),
                        }
                        calls.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
            for _ in 0..10 {
                let cache = Cache::start(1 << 30).unwrap();
                let events = Arc::clone(&cache.shared.watcher.events);
                eventually("events come", || {
                    try_insert(&cache, KEY, &memory);
                    events.log.end() > 10
                });
                // The descriptor stays open, as it would in a forked child.
                drop(cache);
                let before = calls.load(Ordering::Relaxed);
                eventually("the calls go on", || calls.load(Ordering::Relaxed) > before + 100);
                assert!(!events.is_running());
            }
            over.store(true, Ordering::Relaxed);
        });
    });
}
