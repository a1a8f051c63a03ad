//! How long a wait leaves a ring alone before it looks for an answer.
//!
//! A look that falls between the peer's reading of a request and its writing of the answer takes the
//! cache line away from it, and so delays the answer by more than the look can gain. The best moment
//! for the first look depends on the cores and on the peer's work, so it follows the earlier waits.

/// The delay is counted in these parts of a pause, so that one wait does not change it much.
const PARTS: u32 = 32;
/// A whole pause is a third of a short message's way, so the parts that are left over are waited too.
const CYCLES_PER_PART: u32 = 2;
/// An answer that takes more pauses than this has been computed, and is not worth timing.
const MOST_PAUSES: u32 = 24;
/// What a look that was too early adds at least, where one in time takes one part away. It adds more
/// between cores that are far apart, where it costs more.
const EARLY_PARTS: u32 = 2;

#[derive(Default)]
pub struct FirstLook(u32);

impl FirstLook {
    #[inline(always)]
    pub fn pauses(&self) -> u32 {
        self.0 / PARTS
    }

    /// Pauses until the answer is likely to be there.
    #[inline(always)]
    pub fn wait(&self) {
        (0..self.pauses()).for_each(|_| std::hint::spin_loop());
        (0..self.0 % PARTS * CYCLES_PER_PART).for_each(|_| std::hint::black_box(()));
    }

    /// Learns that the answer has taken this many looks after the first, each behind one pause.
    #[inline(always)]
    pub fn learn(&mut self, further_looks: u32) {
        let was_early = further_looks > 0 && self.0 / PARTS + further_looks < MOST_PAUSES;
        self.0 = if was_early {
            self.0 + EARLY_PARTS + self.0 / PARTS / 2
        } else {
            self.0.saturating_sub(1)
        };
    }
}
