//! Regions, which belong to a context.

use std::thread;

use ucr::{Access, Address, Atomic, Context, ErrorKind, Key, Lane, Region};
use ucr_testkit::{check, pattern};

use super::{hear_key, pass_key};
use crate::lanes::{message_lane, ranks};
use crate::support::{LARGE, Member, Pair, SMALL, carried, kind};

on_every_lane!(
    a_region_is_reached_until_it_is_dropped,
    registered_memory_is_reached_until_it_is_dropped,
    a_region_at_an_address_lies_there_or_is_refused,
);
between_processes!(a_region_opens_through_every_worker_and_a_window_through_its_own);

fn contents(region: &Region) -> Vec<u8> {
    // SAFETY: the region has these bytes, and the tests read them only while no peer writes.
    unsafe { std::slice::from_raw_parts(region.as_ptr(), region.len()) }.to_vec()
}

/// Puts to the receiver's region and gets from it, then drops it on another thread.
fn use_and_revoke(pair: &Pair, region: Option<Region>, is_mapped: bool) {
    let key = pass_key(pair, region.as_ref().map(Region::key));
    let remote = key.as_ref().map(|key| pair.peer.open(key).unwrap());
    if let Some(remote) = &remote {
        let mut bytes = vec![0; LARGE];
        remote.put(0, &pattern(1, LARGE)).unwrap();
        remote.get(0, &mut bytes).unwrap();
        check(1, &bytes);
        assert_eq!(remote.as_ptr().is_some(), is_mapped);
        match remote.as_ptr() {
            // SAFETY: the mapping has `LARGE` writable bytes, which nobody else uses now.
            Some(start) => unsafe { start.copy_from(pattern(2, LARGE).as_ptr(), LARGE) },
            None => remote.put(0, &pattern(2, LARGE)).unwrap(),
        }
    }
    pair.sync();
    if let Some(region) = region {
        thread::spawn(move || check(2, &contents(&region))).join().unwrap();
    }
    pair.sync();
    if let Some((remote, key)) = remote.zip(key) {
        assert_eq!(kind(pair.peer.open(&key)), ErrorKind::Access);
        assert_eq!(kind(remote.put(0, &pattern(3, SMALL))), ErrorKind::Access);
        assert_eq!(kind(remote.get(0, &mut [0_u8; 8])), ErrorKind::Access);
    }
    pair.sync();
}

fn maps(lane: Lane) -> bool {
    matches!(lane, Lane::Mm | Lane::Cma)
}

fn a_region_is_reached_until_it_is_dropped(pair: &Pair, lane: Lane) {
    let context = pair.worker.context().clone();
    let make = move || thread::spawn(move || context.region(LARGE, Access::all())).join().unwrap();
    let region = pair.receives().then(|| make().unwrap());
    region.iter().for_each(|region| assert!(contents(region) == vec![0; LARGE]));
    use_and_revoke(pair, region, maps(lane));
}

fn registered_memory_is_reached_until_it_is_dropped(pair: &Pair, _: Lane) {
    let mut bytes = vec![0_u8; LARGE + 1];
    let start = bytes.as_mut_ptr().wrapping_add(1);
    // SAFETY: `bytes` is left alone until the region has been dropped.
    let register = || unsafe { pair.worker.context().register(start, LARGE, Access::all()) };
    use_and_revoke(pair, pair.receives().then(|| register().unwrap()), false);
    if pair.receives() {
        check(2, &bytes[1..]);
    }
}

/// The middle of a gap so wide that later mappings stay clear of it. No fixed address is free under
/// every kernel and sanitizer.
fn free_address() -> usize {
    const GAP: usize = 16 << 30;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel picks the place, and nothing uses it.
    unsafe {
        let gap = libc::mmap(std::ptr::null_mut(), GAP, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::munmap(gap, GAP), 0);
        gap.addr() + GAP / 2
    }
}

fn a_region_at_an_address_lies_there_or_is_refused(pair: &Pair, lane: Lane) {
    let free = free_address();
    let at = |address| pair.worker.context().region_at(address, LARGE, Access::all());
    let region = pair.receives().then(|| at(free).unwrap());
    if let Some(region) = &region {
        assert_eq!(region.as_ptr().addr(), free);
        assert_eq!(kind(at(free)), ErrorKind::Resource);
        assert_eq!(kind(at(free - (64 << 10))), ErrorKind::Resource);
        assert!(at(free + (16 << 20) + 1).is_err());
    }
    use_and_revoke(pair, region, maps(lane));
    drop(at(free).unwrap());
}

fn a_region_opens_through_every_worker_and_a_window_through_its_own(lane: Lane) {
    ranks(lane, 2).run(|rank| {
        let context = Context::new().unwrap();
        let member = Member::with(rank, context.clone());
        if rank.index() == 0 {
            let (region, window) = (hear_key(&member, 1), hear_key(&member, 1));
            let second = member.worker.connect(&Address::from_bytes(&rank.hear(1)).unwrap());
            let peers = [member.connect(1), second.unwrap()];
            for (index, peer) in peers.iter().enumerate() {
                let remote = peer.open(&region).unwrap();
                assert_eq!(remote.atomic(0, Atomic::Add(1_u64)).unwrap(), index as u64);
                remote.put(8 + index * SMALL, &pattern(index as u64, SMALL)).unwrap();
                assert!(carried(peer, message_lane(lane)) >= SMALL, "{}", peer.lanes());
            }
            peers[0].open(&window).unwrap();
            assert_eq!(kind(peers[1].open(&window)), ErrorKind::Access);
            peers[1].send(1, &[0_u8]).unwrap();
            return member.sync();
        }
        let region = context.region(8 + 2 * SMALL, Access::all()).unwrap();
        let window = member.worker.window(8, Access::all()).unwrap();
        [region.key(), window.key()].iter().for_each(|key: &Key| rank.tell(0, &key.to_bytes()));
        let (tell, address) = std::sync::mpsc::channel();
        let second = thread::spawn(move || {
            let worker = context.worker().unwrap();
            tell.send(worker.address().to_bytes()).unwrap();
            worker.recv(ucr::Match::tag(1), &mut [0_u8]).unwrap();
        });
        rank.tell(0, &address.recv().unwrap());
        member.sync();
        second.join().unwrap();
        let bytes = contents(&region);
        check(0, &bytes[8..][..SMALL]);
        check(1, &bytes[8 + SMALL..]);
    });
}
