//! The wake-up protocol.
//!
//! A side that stops polling arms its bell, runs a store-load barrier and looks at the ring once
//! more. The other side changes the ring, runs a barrier and looks at the bell. So either the
//! sleeper sees the change, or the other side sees the bell and kicks it through the socket.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::sync::{Padded, fence};

/// Wake me for a new frame.
pub const FRAME: u64 = 1;
/// Wake me when you have made room.
pub const ROOM: u64 = 2;

/// One side's request to be kicked. The barriers give all the order, so accesses are relaxed.
#[derive(Default)]
#[repr(transparent)]
pub struct Bell(Padded);

impl Bell {
    /// Asks to be kicked for `reasons`, or for nothing.
    #[inline]
    pub fn arm(&self, reasons: u64) {
        self.0.0.store(reasons, Relaxed);
        if reasons != 0 {
            // Pairs with the barrier in `wants_kick`.
            fence(SeqCst);
        }
    }

    /// Call after changing the ring. True at most once each time the bell is armed.
    ///
    /// With `sleeper_pays`, the sleeper's `membarrier` supplies this side's barrier.
    #[inline(always)]
    pub fn wants_kick(&self, reason: u64, sleeper_pays: bool) -> bool {
        if sleeper_pays {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        self.0.0.load(Relaxed) & reason != 0 && self.0.0.swap(0, Relaxed) != 0
    }
}
