//! The cache among the rest of a process: filters, other caches and forks.

use std::io::{Read, pipe};
use std::os::fd::AsRawFd;
use std::sync::{OnceLock, mpsc};
use std::{fs, thread};

use rustix::process::{Pid, WaitOptions, waitpid};
use ucr_testkit::{Verdict, deny};

use super::*;

fn own_threads() -> usize {
    let names = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = names.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.starts_with("ucr-")).count()
}

/// Runs `work` in a forked child, and gives a wait for its success.
fn in_child(work: impl FnOnce()) -> Box<dyn FnOnce()> {
    // SAFETY: the child takes no lock but the allocator's, which the C library resets.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
        // SAFETY: nothing of the parent's is left to run.
        unsafe { libc::_exit(failed.into()) };
    }
    Box::new(move || {
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    })
}

#[test]
fn a_refusal_names_its_cause_and_remedy() {
    for verdict in [Verdict::Errno(libc::EPERM), Verdict::Errno(libc::ENOSYS), Verdict::Kill] {
        Ranks::new(1).run(|_| {
            deny(&[libc::SYS_userfaultfd], verdict);
            // Root may own /dev/userfaultfd, whose request is the only one that the cache gets to.
            deny(&[libc::SYS_ioctl], Verdict::Errno(libc::EACCES));
            let refusal = Cache::start(UNIT).unwrap_err();
            assert!(refusal.contains("seccomp filter") && refusal.contains("allow"), "{refusal}");
            assert_eq!(own_threads(), 0);
        });
    }
    Ranks::new(1).confine(0, "no-proc").run(|_| {
        assert!(Cache::start(UNIT).unwrap_err().contains("mount /proc"));
    });
}

#[test]
#[ignore = "needs access to /dev/userfaultfd"]
fn the_device_serves_where_the_call_is_refused() {
    Ranks::new(1).run(|_| {
        deny(&[libc::SYS_userfaultfd], Verdict::Errno(libc::EPERM));
        insert(&Cache::start(UNIT).unwrap(), &map(1));
    });
}

#[test]
fn it_works_in_a_container_with_another_filter() {
    Ranks::new(1).confine(0, "userns,pidns,seccomp-kill").run(|_| {
        insert(&Cache::start(UNIT).unwrap(), &map(1));
    });
}

#[test]
fn two_caches_share_a_buffer_and_leave_no_thread() {
    alone(|first| {
        let (second, memory) = (Cache::start(UNIT).unwrap(), map(1));
        let pins = [insert(&first, &memory), insert(&second, &memory)];
        assert!(advise(&memory, libc::MADV_DONTNEED));
        assert!(!hits(&first, &memory) && !hits(&second, &memory));
        eventually("both have dropped it", || !pins.iter().any(is_held));
        let pin = insert(&first, &memory);
        insert(&second, &memory);
        drop(first);
        assert!(!is_held(&pin) && hits(&second, &memory));
        drop(second);
        eventually("the threads have ended", || own_threads() == 0);
    });
}

#[test]
fn a_forked_child_neither_uses_nor_disturbs_the_cache() {
    alone(|cache| {
        let memory = map(1);
        let pin = insert(&cache, &memory);
        let mut inherited = Some(cache);
        in_child(|| {
            let cache = inherited.take().unwrap();
            assert!(!hits(&cache, &memory) && !cache.retain(|_, _| false));
            assert!(try_insert(&cache, KEY + 1, &memory).is_none());
            let own = Cache::start(UNIT).unwrap();
            insert(&own, &memory);
            map_again(&memory);
            assert!(!hits(&own, &memory));
            drop(cache);
            assert!(is_held(&pin));
        })();
        assert!(hits(&inherited.unwrap(), &memory));
    });
}

#[test]
fn a_child_that_outlives_the_cache_blocks_no_unmap() {
    alone(|cache| {
        let (kept, moved, grown) = (map(1), map(1), map(3));
        unmap(&units(&grown, 1..3));
        for memory in [&kept, &moved, &units(&grown, 0..1)] {
            insert(&cache, memory);
        }
        remap(&units(&grown, 0..1), 3 * UNIT, 0, 0);
        unmap(&units(&grown, 0..2));
        let moved = remap(&moved, UNIT, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, map(1).start);
        protect(&kept, libc::PROT_NONE);
        let (mut reader, writer) = pipe().unwrap();
        let wait = in_child(|| {
            // SAFETY: the child never returns to the owner of this descriptor.
            unsafe { libc::close(writer.as_raw_fd()) };
            _ = reader.read(&mut [0]);
        });
        drop(cache);
        eventually("the threads have ended", || own_threads() == 0);
        [kept, moved, grown].iter().for_each(unmap);
        drop(writer);
        wait();
    });
}

#[test]
fn a_value_may_unmap_and_even_own_its_cache() {
    struct Owner(Range<usize>, OnceLock<Arc<PageCache<Arc<Owner>>>>, mpsc::Sender<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            unmap(&self.0);
            drop(self.1.take());
            self.2.send(()).unwrap();
        }
    }
    Ranks::new(1).run(|_| {
        let (cache, memory) = (Arc::new(PageCache::start(UNIT).unwrap()), map(2));
        let (sender, dropped) = mpsc::channel();
        let owner = Arc::new(Owner(units(&memory, 1..2), Arc::clone(&cache).into(), sender));
        drop(cache.insert_with(KEY, units(&memory, 0..1), |_| Ok::<_, Infallible>(owner)));
        drop(cache);
        unmap(&units(&memory, 0..1));
        dropped.recv().unwrap();
        eventually("the threads have ended", || own_threads() == 0);
    });
}

#[test]
fn the_process_exits_while_threads_unmap() {
    alone(|cache| {
        let memory = map(1);
        insert(&cache, &memory);
        let events = Arc::clone(&cache.shared.watcher.events);
        thread::spawn(move || while advise(&memory, libc::MADV_DONTNEED) {});
        eventually("the thread is at work", || events.log.end() > 10);
        std::mem::forget(cache);
    });
}
