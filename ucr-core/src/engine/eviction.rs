//! Taking a window away from peers that reach it directly, without their help: from one whose
//! connection ends, or from all that could write it while its owner holds a slice.
//!
//! No mapping can be revoked in another process. So the owner copies the window to new pages at the
//! same address, and gives those to the other peers, whose accesses pause meanwhile. A small window
//! that no other peer has goes back to private memory instead.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ucr_transports::mm::MmLane;
use ucr_transports::sys::barrier;

use super::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::log::log;
use crate::proto::id::PeerId;
use crate::proto::rma::access::Access;
use crate::proto::rma::windows::{Exposed, Hold, Sharing};

/// How long another peer may take to finish an access. After that its outcome is unknown.
const ACCESS_TIME: Duration = Duration::from_secs(1);
/// Stands in for a barrier that the kernel has begun to refuse. No store is buffered that long.
pub const STORE_TIME: Duration = Duration::from_millis(10);
/// Descriptors in a socket count against this user's limit, so a peer that is further behind than
/// this has to ask for the window's file when it catches up.
const MOST_UNREAD_FILES: u64 = 8;

fn not_moved(len: usize, error: io::Error) -> Error {
    Error::allocation(
        format_args!("move a window of {len} bytes out of a peer's reach"),
        len,
        error,
    )
}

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
            let may_write = sharing.holders().get(&id) == Some(&Hold::Writes) && !has_stopped;
            windows.release(sharing, (worker, id, key));
            let has_left_file = window.leave_file(sharing);
            if may_write
                && !has_left_file
                && let Err(error) = self.relocate(key, sharing, Hold::Writes)
            {
                windows.hold(sharing, (worker, id, key), Hold::Writes);
                failure = Some(not_moved(len, error));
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

    /// Makes sure that no peer can write these bytes of a window until [`Self::end_borrow`].
    pub fn begin_borrow(&mut self, key: u128, window: &Exposed, bytes: *mut [u8]) -> Result<()> {
        if !bytes.is_empty() && window.access().contains(Access::WRITE) {
            let sharing = &mut *window.sharing();
            if sharing.holders().values().any(|&hold| hold == Hold::Writes) {
                let moved = self.relocate(key, sharing, Hold::Waits);
                moved.map_err(|error| not_moved(window.bytes().len(), error))?;
            }
            window.set_borrowed(Some(bytes));
            self.end_registrations(key, sharing);
            for (key, part) in sharing.parts() {
                if part.access().contains(Access::WRITE) && part.is_borrowed(part.bytes()) {
                    self.end_registrations(key, &mut part.sharing());
                }
            }
        }
        window.set_borrowed(Some(bytes));
        Ok(())
    }

    /// Lets peers reach all of a window as they did before its owner borrowed from it.
    pub fn end_borrow(&mut self, key: u128, window: &Exposed) {
        window.set_borrowed(None);
        let (sharing, is_writable) =
            (&mut *window.sharing(), window.access().contains(Access::WRITE));
        self.readmit(key, sharing, if is_writable { Hold::Writes } else { Hold::Revocable });
        for (key, part) in sharing.parts().take_while(|_| is_writable) {
            self.readmit(key, &mut part.sharing(), Hold::Revocable);
        }
        window.leave_file(sharing);
    }

    /// Tells the peers that wait for a window that they can have it again. Those that get its file at
    /// once then have this `hold`, and the others ask anew.
    fn readmit(&mut self, key: u128, sharing: &mut Sharing, hold: Hold) {
        let waiting = sharing.holders().iter().filter(|(_, hold)| **hold == Hold::Waits);
        for id in Vec::from_iter(waiting.map(|(&id, _)| id)) {
            let (windows, worker) = self.node.windows();
            windows.release(sharing, (worker, id, key));
            if self.tell_moved(id, key, sharing.pages.as_ref().and_then(|pages| pages.file())) {
                windows.hold(sharing, (worker, id, key), hold);
            }
        }
    }

    /// Ends the access of devices to a window, and has the peers that used it ask anew.
    pub fn end_registrations(&mut self, key: u128, sharing: &mut Sharing) {
        if !std::mem::take(&mut sharing.exposures).is_empty() {
            for &id in sharing.holders().keys() {
                if self.mm_lane(id).is_none() {
                    self.tell_moved(id, key, None);
                }
            }
        }
    }

    /// Tells a peer that its way to a window has changed. True if it has been given the `file`.
    fn tell_moved(&mut self, id: PeerId, key: u128, file: Option<BorrowedFd>) -> bool {
        let (steps, unheard) = self.mm_lane(id).map_or((0, u64::MAX), |lane| lane.moves());
        self.node.tell_relocated(id, key, steps, file.filter(|_| unheard <= 2 * MOST_UNREAD_FILES))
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

    /// Moves a window that allows writing. Its holders `then` either write the new pages, or wait.
    fn relocate(&mut self, key: u128, sharing: &mut Sharing, then: Hold) -> io::Result<()> {
        let holders: Vec<_> = sharing.holders().keys().copied().collect();
        let Some(pages) = &sharing.pages else { return Ok(()) };
        let replacement = pages.replacement()?;
        self.pause(&holders, ACCESS_TIME);
        self.take_step(&holders);
        // A registration holds the old pages.
        sharing.exposures.clear();
        sharing.parts().for_each(|(key, part)| self.end_registrations(key, &mut part.sharing()));
        let Some(pages) = &mut sharing.pages else { return Ok(()) };
        // SAFETY: the owner copies in and out under this engine's lock. It holds no slice, since then
        // no peer would have a file to write, and there would be no reason to move.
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
            let waits = then == Hold::Waits && replaced.is_ok();
            let file = sharing.pages.as_ref().and_then(|pages| pages.file());
            if self.tell_moved(id, key, file.filter(|_| !waits)) || waits {
                windows.hold(
                    sharing,
                    (worker, id, key),
                    if waits { Hold::Waits } else { Hold::Writes },
                );
            }
        }
        replaced
    }
}
