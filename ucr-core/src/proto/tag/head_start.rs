//! How much more than half of a message its receiver copies, so that both sides finish together.
//!
//! The sender starts later, its writes cost more than reads, and its report has to travel. What
//! that adds up to depends on the kernel and on the cores, so it follows the earlier messages.

/// Each message moves the split by this part of its length.
const STEP_PARTS: usize = 256;
/// The head start is at most this part.
const MOST_PARTS: usize = 4;

#[derive(Default)]
pub struct HeadStart(usize);

impl HeadStart {
    /// For a message of `len` bytes.
    pub fn bytes(&self, len: usize) -> usize {
        self.0.min(len / MOST_PARTS)
    }

    /// Learns whether the sender's report was there when the receiver had copied its part.
    pub fn learn(&mut self, len: usize, was_sender_first: bool) {
        let (bytes, step) = (self.bytes(len), len / STEP_PARTS);
        self.0 = if was_sender_first { bytes.saturating_sub(step) } else { bytes + step };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_settles_where_both_finish_together_and_stays_within_its_bounds() {
        let (mut head_start, len) = (HeadStart::default(), 128 << 10);
        for (balance, expected) in [(9000, 9000), (2000, 2000), (len, len / 4), (0, 0)] {
            (0..100).for_each(|_| head_start.learn(len, head_start.bytes(len) >= balance));
            assert!(head_start.bytes(len).abs_diff(expected) <= 512, "{balance}");
        }
    }
}
