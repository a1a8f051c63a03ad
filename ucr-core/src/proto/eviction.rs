//! Taking a window away from a local peer that has mapped it, without that peer's help.
//!
//! No mapping can be revoked in another process. So the owner copies the window to new pages at the
//! same address, and gives those to the other peers, whose accesses pause meanwhile.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use ucr_transports::copy::copy;
use ucr_transports::frame::Header;
use ucr_transports::sys::{barrier, mapping};

use super::origin;
use crate::error::Error;
use crate::log::log;
use crate::state::hub::Hub;
use crate::state::id::PeerId;
use crate::state::kind;
use crate::state::outbox::Words;
use crate::state::peer::{Peer, Peers, Phase};
use crate::state::region::{self, Region};
use crate::state::wire::Wire;

/// How long another peer may take to finish an access. After that its outcome is unknown.
const ACCESS_TIME: Duration = Duration::from_secs(1);
/// Stands in for a barrier that the kernel has begun to refuse. No store is buffered that long.
const STORE_TIME: Duration = Duration::from_millis(10);

/// Descriptors in a socket count against this user's limit, so a peer that is further behind than
/// this has to ask for the window's file when it catches up.
const MOST_UNREAD_FILES: u64 = 8;

/// Makes sure that a peer whose connection ends can write no window any more.
pub fn evict(peers: &mut Peers, hub: &mut Hub, id: PeerId) {
    // A process of this user is taken at its word, since it could as well attach to this one.
    let has_stopped = peers.get(id).is_some_and(|peer| {
        peer.same_user
            && (peer.gone || matches!(peer.phase, Phase::Closing { heard_bye: true, .. }))
    });
    if let Some(link) = peers.get(id).and_then(|peer| peer.wire.link()) {
        // To the peer this is a move that never ends, so it begins no further get either.
        (0..2).for_each(|_| _ = link.own_status().step_move());
    }
    let (mut failure, mut told) = (None, Vec::new());
    for (&token, window) in &mut hub.windows {
        if window.holders.get_mut().remove(&id) == Some(true) && !has_stopped {
            told.extend(window.holders.get_mut().keys());
            if let Err(error) = relocate(peers, token, window) {
                window.holders.get_mut().insert(id, true);
                let act =
                    format_args!("move a window of {} bytes out of a peer's reach", window.len);
                failure = Some(Error::system(act, error));
            }
        }
    }
    for_each_of(peers, &told, |peer| {
        if peer.fault.is_none() {
            peer.busy = true;
            hub.attend(peer);
        }
    });
    if let Some(peer) = peers.get(id) {
        peer.keeps_window = failure.inspect(|error| log!(warn, "{}: {error}", peer.name));
    }
}

fn for_each_of(peers: &mut Peers, ids: &[PeerId], mut act: impl FnMut(&mut Peer)) {
    for &id in ids {
        peers.get(id).into_iter().for_each(&mut act);
    }
}

fn relocate(peers: &mut Peers, token: u128, window: &mut Region) -> io::Result<()> {
    let seal_offset = window.seal.addr() - window.start.addr();
    let size = seal_offset + region::SEAL_BYTES;
    let (file, pages) = mapping::sealed_memory("ucr-window", size, true)?;
    pages.reserve(0, size)?;
    let holders: Vec<_> = window.holders.get_mut().keys().copied().collect();
    take_step(peers, &holders);
    let deadline = Instant::now() + ACCESS_TIME;
    for_each_of(peers, &holders, |peer| {
        while peer.wire.link().is_some_and(|link| link.peer_status().is_accessing())
            && Instant::now() < deadline
        {
            std::thread::yield_now();
        }
    });
    take_step(peers, &holders);
    // A registration holds the old pages.
    window.exposures.get_mut().clear();
    // SAFETY: a window with a file is one mapping of `size` bytes, with its seal at that offset.
    // Its owner only ever copies in and out, on this thread.
    let replaced = unsafe {
        let store_seal = |start: *mut u8, value| {
            AtomicU64::from_ptr(start.add(seal_offset).cast()).store(value, Ordering::SeqCst);
        };
        // From here on, whatever the evicted peer goes on doing fails instead of going astray.
        store_seal(window.start, 0);
        copy(window.start, pages.start(), window.len);
        let replaced = pages.replace(window.start);
        store_seal(window.start, region::seal(token));
        replaced
    };
    if replaced.is_ok()
        && let Some(old) = window.file.replace(file)
    {
        // Peers that have the old file would keep its pages allocated, which is all a failure does.
        _ = fallocate(old, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, size as u64);
    }
    for_each_of(peers, &holders, |peer| tell(peer, token, window));
    replaced
}

fn take_step(peers: &mut Peers, holders: &[PeerId]) {
    let mut needs_barrier = false;
    for_each_of(peers, holders, |peer| {
        if let Some(link) = peer.wire.link() {
            link.own_status().step_move();
            needs_barrier |= link.sleeper_pays && peer.lane == crate::Lane::Mm;
        }
    });
    if needs_barrier && !barrier::heavy() {
        std::thread::sleep(STORE_TIME);
    }
}

fn tell(peer: &mut Peer, token: u128, window: &Region) {
    let Wire::Mm { link, channel, .. } = &mut peer.wire else {
        return peer.control(kind::MOVED, 0, 0, origin::halves(token));
    };
    let (moves, key) = (link.own_status().moves(), Words::new(origin::halves(token)));
    let keeps_up = moves.wrapping_sub(link.peer_status().heard()) <= 2 * MOST_UNREAD_FILES;
    let header = Header { kind: kind::MOVED, flags: kind::WITH_FILE, word: moves };
    let file = window.file.as_ref().filter(|_| keeps_up);
    if !file.is_some_and(|file| channel.send_file(header, key.bytes(), file.as_fd())) {
        channel.send(Header::new(kind::MOVED, moves), &[], key.bytes());
    } else if let Some(may_write) = window.holders.borrow_mut().get_mut(&peer.id) {
        *may_write = true;
    }
}
