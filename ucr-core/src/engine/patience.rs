//! Whether a call that must not block should wait a moment for an answer.
//!
//! A wait that the answer ends saves its caller a round of its own loop, which may yield the CPU.
//! One that runs out is time lost, so each of those doubles the number that are then left out.

/// A peer that computes before it answers costs one wait in this many receives.
const MOST_SKIPS: u32 = 1023;

#[derive(Default)]
pub struct Patience {
    /// The waits that are still to be left out, and how many the next miss adds.
    skips: u32,
    penalty: u32,
}

impl Patience {
    #[inline(always)]
    pub fn waits(&mut self) -> bool {
        self.skips.checked_sub(1).map(|left| self.skips = left).is_none()
    }

    #[inline(always)]
    pub fn note_answer(&mut self) {
        self.penalty = self.penalty.saturating_sub(1);
    }

    pub fn note_miss(&mut self) {
        (self.skips, self.penalty) = (self.penalty, MOST_SKIPS.min(2 * self.penalty + 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_make_waits_rare_and_an_answer_brings_them_back() {
        let mut patience = Patience::default();
        let mut miss = |_: &u32| patience.waits().then(|| patience.note_miss()).is_some();
        assert_eq!((0..32).filter(&mut miss).collect::<Vec<_>>(), [0, 1, 3, 7, 15, 31]);
        assert!((0..10_000).filter(miss).count() < 16);
        while !patience.waits() {}
        patience.note_answer();
        assert!(patience.waits());
    }
}
