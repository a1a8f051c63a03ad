//! The memory, the mappings and the descriptors that a `Buf` takes.

use std::fs::{self, File};

use rustix::process::Resource;
use ucr::{Buf, Context, ErrorKind, Headroom, Lane, Match};
use ucr_testkit::{Ranks, check, fill, usage, vm};
use ucr_transports::sys::mapping::Mapping;

use crate::common::{Warnings, mappings, using};
use crate::costs::{assert_names, assert_unmapped, limit, mapping_count, shared_bytes};
use crate::support::{LARGE, Pair};

const MIB: usize = 1 << 20;

fn allocate(context: &Context, count: usize, len: usize) -> Vec<Buf> {
    (0..count).map(|_| context.alloc(len).unwrap()).collect()
}

fn address_space() -> usize {
    usage::status("VmSize").trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[test]
fn a_small_buf_takes_no_descriptor_page_or_mapping() {
    Ranks::new(1).run(|_| {
        let context = Context::new().unwrap();
        allocate(&context, 1000, 100).iter_mut().for_each(|buf| buf.fill(7));
        let before = (usage::descriptors(), usage::resident(), mapping_count());
        let bufs = allocate(&context, 50_000, 100);
        assert!(bufs.iter().all(|buf| buf.as_ptr().addr() % 64 == 0 && buf[..] == [0; 100]));
        assert_eq!(usage::descriptors(), before.0);
        assert!(usage::resident() < before.1 + 20 * MIB && mapping_count() < before.2 + 10);
    });
}

#[test]
fn freed_pages_go_back_between_those_that_are_kept_and_while_a_peer_maps_them() {
    using("mm", 2).run(|rank| {
        let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
        if pair.receives() {
            (0..16).for_each(|tag| pair.expect(tag, MIB));
            rank.hear(0);
            assert!(!mappings("ucr-heap").is_empty());
            return assert_eq!(shared_bytes("ucr-heap"), 0);
        }
        let before = usage::descriptors();
        let mut bufs = allocate(pair.worker.context(), 256, MIB);
        assert!(usage::descriptors() <= before + 5);
        for (tag, buf) in (0..).zip(bufs.iter_mut().step_by(16)) {
            fill(tag, buf);
            pair.peer.send(tag, buf).unwrap();
        }
        assert_eq!(pair.peer.lanes().traffic(Lane::Mm).zero_copy, 16 * MIB as u64);
        let kept: Vec<_> = bufs.into_iter().step_by(16).collect();
        assert!((16 * MIB..=48 * MIB).contains(&shared_bytes("ucr-heap")));
        (0..).zip(&kept).for_each(|(tag, buf)| check(tag, buf));
        drop(kept);
        assert_eq!((usage::descriptors(), mappings("ucr-heap").len()), (before, 0));
        warnings.assert_none();
        rank.tell(1, &[]);
    });
}

#[test]
fn a_heap_that_has_to_be_sealed_says_that_it_keeps_freed_pages() {
    Ranks::new(1).confine_all("no-proc").run(|_| {
        let (warnings, context) = (Warnings::collect(), Context::new().unwrap());
        (0..2).for_each(|_| drop(context.alloc(LARGE).unwrap()));
        assert!(matches!(&warnings.so_far()[..], [only] if only.contains("without /proc")));
    });
}

#[test]
fn bufs_use_a_limited_address_space_to_its_end_and_then_name_it() {
    Ranks::new(1).run(|_| {
        let (context, mut bufs) = (Context::new().unwrap(), Vec::with_capacity(100));
        limit(Resource::As, address_space() + 48 * MIB);
        assert!((40 * MIB..=48 * MIB).contains(&Headroom::measure().bytes()));
        assert_names(context.alloc(64 * MIB), "RLIMIT_AS");
        bufs.extend((0..40).map(|_| context.alloc(MIB).unwrap()));
        assert_names(context.alloc(16 * MIB), "RLIMIT_AS");
        // Pages that are kept for reuse do not stand in the way.
        bufs.truncate(1);
        context.alloc(32 * MIB).unwrap();
    });
}

#[test]
#[ignore = "needs a vm.max_map_count of at most 1048576"]
fn a_lack_of_mappings_is_named() {
    let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let (pages, page) = (most.trim().parse::<usize>().unwrap(), rustix::param::page_size());
    assert!(pages <= 1 << 20, "{pages} mappings are too many to use up");
    Ranks::new(1).run(|_| {
        let context = Context::new().unwrap();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: all of these calls concern fresh mappings, which nothing uses.
        let failure = unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), pages * page, libc::PROT_NONE, flags, -1, 0);
            for index in (0..pages).step_by(2) {
                libc::mprotect(start.add(index * page), page, libc::PROT_READ);
            }
            let shared = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
            while libc::mmap(std::ptr::null_mut(), 1, 0, shared, -1, 0) != libc::MAP_FAILED {}
            let failure = context.alloc(MIB);
            libc::munmap(start, pages * page);
            failure
        };
        assert_names(failure, "vm.max_map_count");
    });
}

#[test]
#[ignore = "needs root, to run as a user with no other process"]
fn a_thread_that_cannot_start_names_the_limit_on_processes() {
    Ranks::new(1).confine_all("other-uid").run(|_| {
        limit(Resource::Nproc, 1);
        assert_names(with_service_thread(), "RLIMIT_NPROC");
    });
}

fn with_service_thread() -> ucr::Result<Context> {
    Context::with_config(ucr::Config::from_env()?.set("SERVICE_THREAD", "y")?)
}

#[test]
fn a_buf_that_cannot_be_mapped_for_lack_of_descriptors_is_counted_where_they_lack() {
    for short in 0..2 {
        using("mm", 2).run(|rank| {
            let (warnings, pair) = (Warnings::collect(), Pair::join(rank));
            let mut hoard = Vec::new();
            if rank.index() == short {
                limit(Resource::Nofile, 64);
                hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
            }
            pair.sync();
            let mut buf = pair.worker.context().alloc(LARGE).unwrap();
            fill(1, &mut buf);
            for _ in 0..3 {
                if pair.sends() { pair.peer.send(1, &buf).unwrap() } else { pair.expect(1, LARGE) }
            }
            pair.sync();
            if rank.index() == short {
                assert_unmapped(&pair.peer, 3, "descriptor");
            }
            assert_eq!(warnings.so_far().len(), usize::from(rank.index() == short));
        });
    }
}

#[test]
#[ignore = "needs a cgroup, which .ci/hostile makes in a virtual machine"]
fn in_a_cgroup_running_short_is_an_error_that_names_it() {
    // The limits are on the parent of the group that this process joins.
    vm::shell(&format!(
        "mkdir /tmp/groups; mount -t cgroup2 none /tmp/groups; cd /tmp/groups
         echo +memory +pids >cgroup.subtree_control; mkdir -p job/task
         echo 64M >job/memory.max; echo {} >job/task/cgroup.procs",
        std::process::id()
    ));
    let context = Context::new().unwrap();
    let (worker, group) = (context.worker().unwrap(), "/tmp/groups/job limits memory to 67108864");
    assert!((32 * MIB..64 * MIB).contains(&Headroom::measure().bytes()));
    assert_names(context.alloc(100 * MIB), group);
    assert_names(worker.window(100 * MIB, ucr::Access::all()), group);
    let untouched = Box::leak(Box::new(Mapping::private(0, 100 * MIB).unwrap()));
    // SAFETY: the mapping is zeroed, and is never written or unmapped.
    let untouched = unsafe { std::slice::from_raw_parts(untouched.start(), 100 * MIB) };
    let _send = worker.connect(worker.address()).unwrap().isend(1, untouched);
    assert_names(worker.recv_vec::<u8>(Match::any()).map(drop), group);
    for len in [MIB, 16 << 10] {
        let mut bufs = Vec::new();
        let failure = std::iter::repeat_with(|| context.alloc(len).map(|buf| bufs.push(buf)))
            .find_map(Result::err);
        assert_eq!(failure.unwrap().kind(), ErrorKind::Resource);
        assert!(bufs.len() * len > 40 * MIB);
    }
    fs::write("/tmp/groups/job/pids.max", "1").unwrap();
    assert_names(with_service_thread(), "pids.max");
}
