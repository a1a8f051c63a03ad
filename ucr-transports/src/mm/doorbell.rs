//! The wake-up protocol, which involves nobody but the pair.
//!
//! A side that stops polling arms its doorbell, runs a store-load barrier and looks at the ring once
//! more. The other side changes the ring, runs a barrier and looks at the doorbell. So either the
//! sleeper sees the change, or the other side sees the doorbell and wakes it through the socket.
//!
//! A barrier for each frame would halve the message rate. So a side that is busy says that it leaves
//! its barriers out. It still looks at the doorbell, but can miss an arming that coincides with its
//! store, and a sleeper that is told so looks once more after a short sleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::sync::{AtomicU64, fence};
use crate::lane::Armed;

/// Wake me for a new frame.
pub const FRAME: u64 = 1;
/// Wake me when you have made room.
pub const ROOM: u64 = 2;

/// A side counts as busy after this many changes to the rings without a sleep of its own.
const FENCED_CHANGES: u32 = if cfg!(loom) { 2 } else { 64 };

/// One side's request to be woken.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Doorbell {
    /// The barriers give all the order, so accesses are relaxed.
    reasons: AtomicU64,
    /// The side that rings leaves its barriers out.
    unfenced: AtomicU64,
}

impl Doorbell {
    /// Asks to be woken for `reasons`. If they are asked for already, the earlier answer holds.
    pub fn arm(&self, reasons: u64) -> Armed {
        if self.reasons.load(Relaxed) == reasons {
            return Armed::Surely;
        }
        self.reasons.store(reasons, Relaxed);
        // Pairs with the barrier in `Ringer::fence`.
        fence(SeqCst);
        // Acquire: pairs with the store in `Ringer::calm_down`.
        if self.unfenced.load(Acquire) == 0 { Armed::Surely } else { Armed::Almost }
    }

    /// Takes the request back.
    pub fn disarm(&self) {
        // A store would take the cache line from a peer that reads it with every frame.
        if self.reasons.load(Relaxed) != 0 {
            self.reasons.store(0, Relaxed);
        }
    }
}

/// The private part of the side that rings.
#[derive(Debug)]
pub struct Ringer {
    fences_left: u32,
}

impl Default for Ringer {
    fn default() -> Self {
        Self { fences_left: FENCED_CHANGES }
    }
}

impl Ringer {
    /// Call after changing a ring. True at most once each time the doorbell is armed.
    #[inline(always)]
    pub fn must_wake(&mut self, doorbell: &Doorbell, reason: u64) -> bool {
        if self.fences_left != 0 {
            self.fence(doorbell);
        }
        compiler_fence(SeqCst);
        doorbell.reasons.load(Relaxed) & reason != 0 && doorbell.reasons.swap(0, Relaxed) != 0
    }

    #[cold]
    fn fence(&mut self, doorbell: &Doorbell) {
        self.fences_left -= 1;
        if self.fences_left == 0 {
            doorbell.unfenced.store(1, Relaxed);
        }
        // Pairs with the barrier in `Doorbell::arm`.
        fence(SeqCst);
    }

    /// Goes back to barriers, now that this side is no longer busy.
    pub fn calm_down(&mut self, doorbell: &Doorbell) {
        if std::mem::take(self).fences_left == 0 {
            // Release: pairs with the load in `Doorbell::arm`, which so sees every earlier change.
            doorbell.unfenced.store(0, Release);
        }
    }
}
