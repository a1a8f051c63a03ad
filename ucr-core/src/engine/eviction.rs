//! Taking a window away from a local peer that has mapped it, without that peer's help.
//!
//! No mapping can be revoked in another process. So the owner copies the window to new pages at the
//! same address, and gives those to the other peers, whose accesses pause meanwhile. A small window
//! that no other peer has goes back to private memory instead.

use std::io;
use std::time::{Duration, Instant};

use ucr_transports::mm::MmLane;
use ucr_transports::sys::barrier;

use super::Engine;
use crate::error::{Error, ErrorKind};
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::rma::windows::Sharing;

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
        for key in windows.held_by(worker, id) {
            let Some(window) = windows.get(key, worker) else { continue };
            let (sharing, len) = (&mut *window.sharing(), window.bytes().len());
            let may_write = sharing.holders().get(&id) == Some(&true) && !has_stopped;
            windows.release(sharing, (worker, id, key));
            let has_left_file = sharing.holders().is_empty() && window.leave_file(sharing);
            if may_write
                && !has_left_file
                && let Err(error) = self.relocate(key, sharing)
            {
                windows.hold(sharing, (worker, id, key), true);
                let act = format!("move a window of {len} bytes out of a peer's reach");
                failure = Some(Error::allocation(act, len, error));
            }
        }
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

    fn relocate(&mut self, key: u128, sharing: &mut Sharing) -> io::Result<()> {
        let holders: Vec<_> = sharing.holders().keys().copied().collect();
        let Some(pages) = &mut sharing.pages else { return Ok(()) };
        let replacement = pages.replacement()?;
        self.pause(&holders, ACCESS_TIME);
        self.take_step(&holders);
        // A registration holds the old pages.
        sharing.exposures.clear();
        // SAFETY: the window's owner only ever copies in and out, and holds this engine's lock for that.
        let replaced = unsafe { pages.relocate(replacement) };
        let (windows, worker) = self.node.windows();
        for id in holders {
            if self.node.peer(id).is_none_or(|peer| peer.wire().is_retired()) {
                // An earlier move that should have shut it out has failed.
                if replaced.is_ok() {
                    windows.release(sharing, (worker, id, key));
                }
                continue;
            }
            let (steps, unheard) = self.mm_lane(id).map_or((0, u64::MAX), |lane| lane.moves());
            let file = sharing.pages.as_ref().and_then(|pages| pages.file());
            let file = file.filter(|_| unheard <= 2 * MOST_UNREAD_FILES);
            if self.node.tell_relocated(id, key, steps, file) {
                windows.hold(sharing, (worker, id, key), true);
            }
        }
        replaced
    }
}
