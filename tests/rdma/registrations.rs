//! Memory that stays registered between messages, and must never show the wrong bytes for that.

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use ucr_testkit::{Ranks, Verdict, deny, fill};

use super::*;

/// The least that goes by RDMA.
const LEN: usize = 64 << 10;
const CACHED: [(&str, &str); 2] = [("TLS", "rc"), ("REGISTRATION_CACHE", "4M")];

impl Pair {
    /// Sends `bytes` by RDMA, and gives what has arrived.
    fn carry(&self, bytes: &[u8]) -> Vec<u8> {
        let (before, receive) = (self.zero_copy(), self.workers[1].irecv_vec::<u8>(Match::any()));
        self.workers[0]
            .scope(|scope| self.finish(scope.isend(&self.endpoint, 0, bytes)).0.unwrap());
        assert_eq!(self.zero_copy() - before, bytes.len() as u64);
        self.finish(receive).1
    }

    fn deliver_small(&self) {
        let receive = self.workers[1].irecv_vec::<u8>(Match::tag(3));
        self.finish(self.endpoint.isend(3, vec![0_u8])).0.unwrap();
        self.finish(receive).0.unwrap();
    }

    /// The sender's registrations and hits.
    fn registrations(&self) -> (u64, u64) {
        let traffic = self.endpoint.lanes().traffic(Lane::Rc);
        (traffic.registrations, traffic.registration_hits)
    }
}

/// The regions that the kernel has on the sender's device.
fn regions() -> usize {
    shell("rdma resource show mr dev rxe0").lines().count()
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_buf_is_registered_once_on_each_side_until_it_is_dropped() {
    let pair = Pair::new(&[("TLS", "rc")]);
    pair.deliver(0, || ());
    let [mut source, mut target] =
        pair.workers.each_ref().map(|it| it.context().alloc(2 * LEN).unwrap());
    let (before, regions_before) = (pair.traffic(Lane::Rc), regions());
    for round in 0..1000 {
        // The device reads no more than the receive has room for, which keeps this quick.
        let (start, room) = (round * 64, if round % 50 == 0 { LEN } else { 8 });
        fill(round as u64, &mut source[start..][..room]);
        let receive = pair.workers[1].scope(|scope| {
            let receive = scope.irecv(Match::any(), &mut target[start..][..room]);
            let bytes = &source[start..][..LEN];
            _ = pair.workers[0].scope(|scope| pair.finish(scope.isend(&pair.endpoint, 0, bytes)).0);
            pair.finish(receive).0
        });
        assert_eq!(receive.is_ok(), room == LEN);
        check(round as u64, &target[start..][..room]);
    }
    for ((before, after), hits) in before.iter().zip(pair.traffic(Lane::Rc)).zip([999, 19]) {
        assert_eq!(after.registrations - before.registrations, 1);
        assert_eq!(after.registration_hits - before.registration_hits, hits);
    }
    assert_eq!(regions(), regions_before + 1);
    drop(source);
    assert_eq!(regions(), regions_before);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_region_is_registered_once_for_the_messages_that_are_sent_from_it() {
    let pair = Pair::new(&[("TLS", "rc")]);
    let region = pair.workers[0].context().region(LEN, Access::READ).unwrap();
    // SAFETY: the region has these bytes, and no peer can write them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(region.as_ptr(), LEN) };
    for seed in 0..3 {
        fill(seed, bytes);
        check(seed, &pair.carry(bytes));
    }
    assert_eq!(pair.registrations(), (1, 2));
}

/// Sends twice from each of three sets of pages at one address, and gives the registrations and hits.
fn send_from_changing_pages(pair: &Pair) -> (u64, u64) {
    let (both, fixed) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: the mapping is this test's, and each change comes after the sends of it have ended.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), LEN, both, MapFlags::PRIVATE).unwrap();
        for seed in 0..6 {
            match seed {
                2 => _ = mmap_anonymous(start, LEN, both, fixed).unwrap(),
                4 => madvise(start, LEN, Advice::LinuxDontNeed).unwrap(),
                _ => {}
            }
            let bytes = std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN);
            fill(seed, bytes);
            check(seed, &pair.carry(bytes));
        }
        munmap(start, LEN).unwrap();
    }
    pair.registrations()
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn other_memory_is_kept_only_with_the_cache_and_only_while_it_has_its_pages() {
    assert_eq!(send_from_changing_pages(&Pair::new(&[("TLS", "rc")])), (6, 0));
    assert_eq!(send_from_changing_pages(&Pair::new(&CACHED)), (3, 3));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn where_userfaultfd_is_refused_the_cache_is_off_and_the_report_says_why() {
    Ranks::new(1).run(|_| {
        let _device = Change::new("chmod 0 /dev/userfaultfd", "chmod 600 /dev/userfaultfd");
        deny(&[libc::SYS_userfaultfd], Verdict::Errno(libc::EPERM));
        let pair = Pair::new(&CACHED);
        assert_eq!(send_from_changing_pages(&pair), (6, 0));
        let report = pair.endpoint.lanes().to_string();
        assert!(
            report.contains("the registration cache is off: ") && report.contains("userfaultfd"),
            "{report}"
        );
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn a_withdrawn_send_from_a_buf_is_not_read_later_even_if_another_send_shares_its_registration() {
    for is_shared in [false, true] {
        let pair = Pair::new(&[("TLS", "rc")]);
        let mut buf = pair.workers[0].context().alloc(2 * LEN).unwrap();
        let (withdrawn, kept) = buf.split_at_mut(LEN);
        fill(2, kept);
        pair.workers[0].scope(|outer| {
            let other = is_shared.then(|| outer.isend(&pair.endpoint, 2, &*kept));
            let message = pair.workers[0].scope(|scope| {
                let _send = scope.isend(&pair.endpoint, 1, &*withdrawn);
                pair.until(|| pair.workers[1].probe(Match::tag(1)).unwrap().is_some());
                // The receiver has the message in hand, so the news of the withdrawal comes too late.
                let message = pair.workers[1].claim(Match::tag(1)).unwrap().unwrap();
                scope.cancel();
                message
            });
            withdrawn.fill(0xEE);
            // By then any link that the withdrawal has ended is back.
            pair.deliver_small();
            let (result, bytes) = pair.finish(message.irecv(vec![0_u8; LEN]));
            assert!(result.is_err() && !bytes.contains(&0xEE), "{result:?}");
            if let Some(other) = other {
                check(2, &pair.finish(pair.workers[1].irecv_vec::<u8>(Match::tag(2))).1);
                pair.finish(other).0.unwrap();
            }
        });
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/verbs"]
fn kept_registrations_make_way_where_little_memory_may_be_locked() {
    Ranks::new(1).run(|_| {
        let limit = rustix::process::Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
        let pair = Pair::new(&[("TLS", "rc")]);
        let bufs: Vec<_> =
            (0..8).map(|_| pair.workers[0].context().alloc(3 << 19).unwrap()).collect();
        bufs.iter().for_each(|buf| _ = pair.carry(&buf[..LEN]));
        // The first two are kept, and later ones do not evict them.
        pair.carry(&bufs[0][..LEN]);
        assert_eq!(pair.registrations(), (8, 1));
        // This fits only once those are no longer registered.
        let window = pair.workers[0].window(7 << 19, Access::all()).unwrap();
        let back = pair.workers[1].connect(pair.workers[0].address()).unwrap();
        pair.finish(back.iopen(&window.key())).0.unwrap();
        assert_eq!(pair.registrations(), (9, 1), "{}", pair.endpoint.lanes());
    });
}
