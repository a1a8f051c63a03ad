//! Taking a window away from a local peer that has mapped it, without that peer's help.
//!
//! No mapping can be revoked in another process. So the owner copies the window to new pages at the
//! same address, and gives those to the other peers, whose accesses pause meanwhile.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use ucr_transports::copy::copy;
use ucr_transports::mm::{MmLane, STAMP_BYTES};
use ucr_transports::sys::{barrier, mapping};

use super::Engine;
use crate::error::{Error, ErrorKind};
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::rma::access;
use crate::proto::rma::windows::{Exposed, Sharing};

/// How long another peer may take to finish an access. After that its outcome is unknown.
const ACCESS_TIME: Duration = Duration::from_secs(1);
/// Stands in for a barrier that the kernel has begun to refuse. No store is buffered that long.
pub const STORE_TIME: Duration = Duration::from_millis(10);
/// Descriptors in a socket count against this user's limit, so a peer that is further behind than
/// this has to ask for the window's file when it catches up.
const MOST_UNREAD_FILES: u64 = 8;

impl Engine {
    fn mm_lane(&mut self, id: PeerId) -> Option<&mut MmLane> {
        self.node.peer(id)?.wire().lane().downcast()
    }

    /// Makes sure that a peer whose connection ends can write no window any more.
    pub(super) fn evict(&mut self, id: PeerId) {
        let Some(peer) = self.node.peer(id) else { return };
        let (has_stopped, (has_opened, maps_fixed)) =
            (peer.has_stopped_writing(), peer.holds_windows());
        if !has_opened {
            return;
        }
        // To the peer this is a move that never ends, so it begins no further access.
        self.mm_lane(id).inspect(|lane| _ = lane.step_move());
        let is_writing = maps_fixed && !has_stopped && self.pause(&[id], Duration::ZERO);
        let text = "the peer is in the middle of a write to a region";
        let mut failure = is_writing.then(|| Error::new(ErrorKind::TimedOut, text));
        self.mm_lane(id).inspect(|lane| _ = lane.step_move());
        let (windows, worker) = self.node.windows();
        windows.for_each_of(worker, |key, window| {
            let sharing = &mut *window.sharing();
            if sharing.holders.remove(&id) == Some(true)
                && !has_stopped
                && let Err(error) = self.relocate(key, window, sharing)
            {
                sharing.holders.insert(id, true);
                let act = format!(
                    "move a window of {} bytes out of a peer's reach",
                    window.bytes().len()
                );
                failure = Some(Error::system(act, error));
            }
        });
        if let Some(peer) = self.node.peer(id) {
            failure
                .iter()
                .filter(|_| !is_writing)
                .for_each(|error| log!(warn, "{}: {error}", peer.wire().name()));
            peer.note_kept_window(failure);
        }
    }

    fn take_step(&mut self, holders: &[PeerId]) {
        let lanes = holders.iter().filter(|&&id| self.mm_lane(id).is_some_and(|it| it.step_move()));
        if lanes.count() > 0 && !barrier::on_host() {
            std::thread::sleep(STORE_TIME);
        }
    }

    /// Has these peers begin no access, and tells whether one is still writing after `patience`.
    fn pause(&mut self, holders: &[PeerId], patience: Duration) -> bool {
        self.take_step(holders);
        let deadline = Instant::now() + patience;
        loop {
            let is_written =
                holders.iter().any(|&id| self.mm_lane(id).is_some_and(|it| it.is_peer_writing()));
            if !is_written || Instant::now() >= deadline {
                return is_written;
            }
            std::thread::yield_now();
        }
    }

    fn relocate(&mut self, key: u128, window: &Exposed, sharing: &mut Sharing) -> io::Result<()> {
        let start = window.bytes().cast::<u8>();
        let size = window.stamp().as_ptr().addr() - start.addr() + STAMP_BYTES;
        let (file, pages) = mapping::sealed_memory("ucr-window", size, true)?;
        pages.reserve(0, size)?;
        let holders: Vec<_> = sharing.holders.keys().copied().collect();
        self.pause(&holders, ACCESS_TIME);
        self.take_step(&holders);
        // A registration holds the old pages.
        sharing.exposures.clear();
        // From here on, whatever the evicted peer goes on doing fails instead of going astray.
        window.stamp().store(0, Ordering::SeqCst);
        // SAFETY: a window with a file is one mapping of `size` bytes. Its owner only ever copies in
        // and out, and holds this engine's lock for that.
        let replaced = unsafe {
            copy(start, pages.start(), window.bytes().len());
            pages.replace(start)
        };
        window.stamp().store(access::stamp(key), Ordering::SeqCst);
        if replaced.is_ok()
            && let Some(old) = sharing.file.replace(file)
        {
            // Peers that have the old file would keep its pages allocated, which is all a failure does.
            _ = fallocate(
                old,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                size as u64,
            );
        }
        for (&id, may_write) in &mut sharing.holders {
            let (steps, unheard) = self.mm_lane(id).map_or((0, u64::MAX), |lane| lane.moves());
            let file = sharing.file.as_ref().filter(|_| unheard <= 2 * MOST_UNREAD_FILES);
            *may_write |= self.node.tell_relocated(id, key, steps, file.map(AsFd::as_fd));
        }
        replaced
    }
}
