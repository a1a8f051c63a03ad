//! The memory, the mappings and the descriptors that a window takes.

use std::fs::File;

use rustix::process::Resource;
use ucr::{Access, Context, Endpoint, ErrorKind, Key, Lane, RemoteWindow, Request, Window, Worker};
use ucr_testkit::{check, pattern, usage};
use ucr_transports::frame::Header;

use crate::common::{Warnings, mappings, using};
use crate::costs::{assert_unmapped, limit, mapping_count, shared_bytes};
use crate::support::{LARGE, MOMENT, Pair, SMALL, kind};

/// A worker of this thread whose windows others of this thread open.
struct Owner(Worker);

impl Owner {
    fn new() -> Self {
        Self(Context::new().unwrap().worker().unwrap())
    }

    fn windows(&self, count: usize, len: usize) -> Vec<Window> {
        (0..count).map(|_| self.0.window(len, Access::all()).unwrap()).collect()
    }

    /// A new worker's endpoint to this one.
    fn client(&self) -> Endpoint {
        let peer = self.0.context().worker().unwrap().connect(self.0.address()).unwrap();
        self.finish(&peer, peer.connected()).unwrap();
        peer
    }

    fn finish<T, B>(&self, peer: &Endpoint, request: Request<T, B>) -> ucr::Result<T> {
        while !request.is_done() {
            self.0.progress().and(peer.worker().progress()).unwrap();
        }
        request.wait().0
    }

    /// Opens all the windows at once.
    fn open(&self, peer: &Endpoint, windows: &[Window]) -> Vec<RemoteWindow> {
        let opens: Vec<_> = windows.iter().map(|window| peer.iopen(&window.key())).collect();
        opens.into_iter().map(|open| self.finish(peer, open).unwrap()).collect()
    }

    /// Puts other bytes to each window, and checks that each has its own.
    fn assert_reached(&self, remotes: &[RemoteWindow], windows: &[Window]) {
        for (seed, remote) in (0..).zip(remotes) {
            self.finish(remote.endpoint(), remote.iput(0, pattern(seed, SMALL))).unwrap();
        }
        (0..).zip(windows).for_each(|(seed, window)| check(seed, &front(window)));
    }

    fn abort(&self, peer: &Endpoint) {
        self.0.connect(peer.worker().address()).unwrap().abort().unwrap();
    }
}

fn front(window: &Window) -> [u8; SMALL] {
    let mut bytes = [0; SMALL];
    window.read(0, &mut bytes).unwrap();
    bytes
}

fn mapped(remotes: &[RemoteWindow]) -> usize {
    remotes.iter().filter(|remote| remote.as_ptr().is_some()).count()
}

#[test]
fn small_windows_take_no_descriptor_page_or_mapping() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let before = (usage::descriptors(), usage::resident(), mapping_count());
        let expose = |_| owner.0.expose(vec![0_u8; 64], Access::all()).unwrap();
        let exposed: Vec<_> = (0..20_000).map(expose).collect();
        let allocated = owner.windows(20_000, 64);
        assert!(usage::resident() < before.1 + (30 << 20));
        let _kept = exposed.into_iter().zip(allocated).step_by(2).collect::<Vec<_>>();
        assert!(usage::descriptors() == before.0 && mapping_count() < before.2 + 10);
    });
}

#[test]
fn a_small_window_has_a_file_only_while_a_peer_has_it_open() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let (windows, peers) = (owner.windows(1, SMALL), [owner.client(), owner.client()]);
        windows[0].write(0, &pattern(7, SMALL)).unwrap();
        let remotes = peers.each_ref().map(|peer| owner.open(peer, &windows).remove(0));
        let mut bytes = [0; SMALL];
        remotes[0].get(0, &mut bytes).unwrap();
        check(7, &bytes);
        for (seed, remote) in (0..).zip(&remotes) {
            remote.put(0, &pattern(seed, SMALL)).unwrap();
            let start = remote.as_ptr().unwrap();
            owner.abort(remote.endpoint());
            // SAFETY: the address is valid while the handle lives.
            unsafe { start.write_bytes(0xEE, SMALL) };
            check(seed, &front(&windows[0]));
            assert!(remote.put(0, &[1_u8]).is_err());
        }
        assert_eq!(mappings("ucr-window"), []);
        let remotes = owner.open(&owner.client(), &windows);
        owner.assert_reached(&remotes, &windows);
        assert_eq!(mapped(&remotes), 1);
        owner.abort(remotes[0].endpoint());
    });
}

#[test]
fn windows_opened_at_once_are_all_mapped_or_counted() {
    for (descriptors, len, expected) in [(1024, 4096, 256), (400, 4096, 100), (400, 70_000, 100)] {
        using("sm", 1).run(|_| {
            limit(Resource::Nofile, descriptors);
            let (warnings, owner) = (Warnings::collect(), Owner::new());
            let (peer, windows) = (owner.client(), owner.windows(500, len));
            let remotes = owner.open(&peer, &windows);
            owner.assert_reached(&remotes, &windows);
            assert_eq!(mapped(&remotes), expected);
            assert_unmapped(&peer, 500 - expected, "the peer has no descriptor to spare");
            assert!(usage::descriptors() < expected + 30);
            // One is the owner's, and one the origin's.
            assert_eq!(warnings.so_far().len(), 2);
            // A move needs no more than the window's own part of the allowance.
            let other = owner.client();
            let _remote = owner.open(&other, &windows[..1]);
            owner.abort(&other);
            drop((remotes, windows));
            assert_eq!(mapped(&owner.open(&peer, &owner.windows(50, len))), 50);
            owner.abort(&peer);
        });
    }
}

#[test]
fn an_open_waits_for_room_in_the_socket_while_its_owner_sleeps() {
    using("sm", 2).run(|rank| {
        let pair = Pair::join(rank);
        if pair.sends() {
            let keys: Vec<_> = (0..200).map(|_| Key::from_bytes(&rank.hear(1)).unwrap()).collect();
            let opens: Vec<_> = keys.iter().map(|key| pair.peer.iopen(key)).collect();
            std::thread::sleep(MOMENT);
            let remotes: Vec<_> = opens.into_iter().map(|open| open.wait().0.unwrap()).collect();
            assert_eq!((mapped(&remotes), pair.peer.lanes().traffic(Lane::Mm).fallbacks), (200, 0));
            return pair.peer.send(1, &pattern(1, SMALL)).unwrap();
        }
        crate::common::own_sockets()
            .iter()
            .for_each(|it| it.set_send_buffer_size(16 << 10).unwrap());
        let windows: Vec<_> =
            (0..200).map(|_| pair.worker.window(8, Access::all()).unwrap()).collect();
        windows.iter().for_each(|window| rank.tell(0, &window.key().to_bytes()));
        pair.expect(1, SMALL);
    });
}

#[test]
fn an_origin_without_a_descriptor_counts_the_window_and_still_reaches_it() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let (peer, windows) = (owner.client(), owner.windows(1, LARGE));
        limit(Resource::Nofile, 64);
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        owner.assert_reached(&owner.open(&peer, &windows), &windows);
        assert_unmapped(&peer, 1, "this process has no descriptor to spare");
        drop(hoard);
        owner.abort(&peer);
    });
}

#[test]
fn a_revoked_window_gives_its_memory_back_whoever_has_a_handle() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let peer = owner.client();
        let windows = [Access::all(), Access::READ].map(|it| owner.0.window(LARGE, it).unwrap());
        let stale = owner.open(&peer, &windows);
        let start = stale[0].as_ptr().unwrap();
        drop(windows);
        // The owner frees the first by itself. The second is sealed against that.
        assert!(shared_bytes("ucr-window") < LARGE + LARGE / 2);
        assert_eq!(kind(stale[0].put(0, &pattern(1, LARGE))), ErrorKind::Access);
        assert!(shared_bytes("ucr-window") < LARGE + LARGE / 2);
        peer.worker().progress_until(None, || mappings("ucr-window").is_empty()).unwrap();
        assert_eq!(kind(stale[1].get(0, &mut [0_u8])), ErrorKind::Access);
        // SAFETY: the address is valid while the handle lives.
        assert_eq!(unsafe { start.add(LARGE - 1).replace(1) }, 0);
        owner.abort(&peer);
    });
}

#[test]
fn the_end_of_a_connection_unmaps_all_but_a_region_that_is_used_by_address() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let (peer, window) = (owner.client(), owner.0.window(LARGE, Access::READ).unwrap());
        let region = owner.0.context().region(SMALL, Access::all()).unwrap();
        let remotes = [window.key(), region.key()].map(|key| owner.finish(&peer, peer.iopen(&key)));
        let start = remotes[1].as_ref().unwrap().as_ptr().unwrap();
        owner.finish(&peer, peer.iclose()).unwrap();
        drop(window);
        assert_eq!(mappings("ucr-window").len(), 2);
        // SAFETY: both addresses are valid while their handles live.
        unsafe {
            start.write(7);
            assert_eq!(region.as_ptr().read(), 7);
        }
    });
}

#[test]
fn a_peer_that_reads_nothing_through_many_moves_finds_its_windows_afterwards() {
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let (busy, windows) = (owner.client(), owner.windows(40, SMALL));
        let remotes = owner.open(&busy, &windows);
        // These are more notices than its socket holds.
        for _ in 0..20 {
            let evicted = owner.client();
            let _remotes = owner.open(&evicted, &windows);
            owner.abort(&evicted);
        }
        owner.assert_reached(&remotes, &windows);
        // It has mapped them all again, and needs the owner no more.
        remotes.iter().for_each(|remote| remote.put(0, &pattern(9, SMALL)).unwrap());
        windows.iter().for_each(|window| check(9, &front(window)));
        owner.abort(&busy);
    });
}

#[test]
fn a_peer_that_keeps_opening_and_never_reads_is_cut_off_but_cancelling_is_harmless() {
    const OPEN: u8 = 19;
    using("sm", 1).run(|_| {
        let owner = Owner::new();
        let (peer, windows) = (owner.client(), owner.windows(1, SMALL));
        for _ in 0..2000 {
            peer.iopen(&windows[0].key()).cancel();
            owner.0.progress().unwrap();
        }
        assert_eq!(mapped(&owner.open(&peer, &windows)), 1);
        let theirs = owner.0.connect(peer.worker().address()).unwrap();
        for op in 0..2000 {
            ucr_core::internal::send_frame(&peer, Header::new(OPEN, op), &[0; 16]);
            owner.0.progress().unwrap();
        }
        assert_eq!(kind(theirs.status()), ErrorKind::Protocol);
    });
}
