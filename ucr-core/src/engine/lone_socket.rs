//! Taking a worker's only busy socket out of the poller, while every turn reads it outright anyway.
//!
//! The kernel tells the poller of each segment before the reader can have it, which costs a short message
//! a twentieth of its time. The socket goes back before the worker sleeps or turns to anything else.

use super::Engine;
use crate::proto::id::PeerId;

/// The socket leaves after this many reads that have brought frames. Leaving and coming back cost
/// about as much as twenty of them save.
const READS_BEFORE_LEAVING: u32 = 64;

#[derive(Default)]
pub struct LoneSocket {
    reads: u32,
    /// The peer whose socket the poller may not report.
    unpolled: Option<PeerId>,
}

impl Engine {
    /// Reads the only socket that has frames, without asking the poller first.
    #[inline(always)]
    pub(super) fn read_lone_socket(&mut self, id: PeerId) -> bool {
        let any = self.node.fetch(id);
        if any && self.lone_socket.unpolled != Some(id) {
            self.count_lone_read(id);
        }
        any
    }

    fn count_lone_read(&mut self, id: PeerId) {
        self.lone_socket.reads += 1;
        if self.lone_socket.reads == READS_BEFORE_LEAVING {
            self.poll_every_socket();
            self.lone_socket.unpolled = Some(id);
            self.node.peer(id).into_iter().for_each(|peer| peer.wire().lane().set_polled(false));
        }
    }

    /// The peer that a poll has to read although it is not reported.
    pub(super) fn unpolled_peer(&self) -> Option<PeerId> {
        self.lone_socket.unpolled
    }

    /// Puts the socket back, if it has left.
    pub(super) fn poll_every_socket(&mut self) {
        if let Some(id) = std::mem::take(&mut self.lone_socket).unpolled
            && let Some(wire) = self.node.peer(id).map(|peer| peer.wire())
        {
            wire.lane().set_polled(true);
            // The lane reports a failure of that as an event.
            wire.note_work();
            self.node.attend(id);
        }
    }
}
