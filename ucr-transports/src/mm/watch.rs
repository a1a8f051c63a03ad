//! Looking at a quiet ring without touching its lane.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::sync::AtomicU64;
use crate::sys::mapping::Mapping;

/// The two words of which a new frame changes one, and their low bits until then.
///
/// It goes stale when its lane sends or receives, and may then be raised for nothing.
#[derive(Debug)]
pub struct Watch {
    pub(super) words: [*const AtomicU64; 2],
    pub(super) quiet: [u16; 2],
    pub(super) _mapping: Arc<Mapping>,
}

// SAFETY: the words are atomics in a mapping that the watch keeps alive.
unsafe impl Send for Watch {}

impl Watch {
    /// Whether the lane may have a frame.
    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        // SAFETY: both words lie in the mapping. Relaxed: reading the frame loads them again.
        let [slot, reply] = self.words.map(|word| unsafe { &*word }.load(Relaxed) as u16);
        (slot ^ self.quiet[0]) | (reply ^ self.quiet[1]) != 0
    }
}
