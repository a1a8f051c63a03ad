//! How a sender passes data of a middling length to a rank whose memory it shares.
//!
//! Sent eagerly, the data is copied twice. If it waits for its receive, one system call copies it.
//! Between cores that share a cache the first takes half as long, and between others nearly twice as
//! long. So each sender times both, which also has it stop waiting for a rank that tends to be late.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Longer data waits for its receive anyway.
pub const MIDDLING_BYTES: RangeInclusive<usize> = (32 << 10) + 1..=64 << 10;
/// Eager data that goes one way goes in such pieces, so that its two copies overlap.
pub const PIECE_BYTES: usize = 16 << 10;
/// A way is judged by the best of so many messages, since the first finds the caches as the other way
/// left them.
const TRIED_MESSAGES: u8 = 3;
/// The better way takes so many between trials.
const SETTLED_MESSAGES: u8 = 128;

/// What one kind of traffic with one rank has shown.
#[derive(Clone, Copy)]
struct Record {
    waits: bool,
    is_trial: bool,
    /// The messages until the way is judged.
    left: u8,
    /// Nanoseconds for each byte, eagerly and by waiting.
    costs: [f32; 2],
}

pub struct Chooser(Cell<Record>);

impl Default for Chooser {
    fn default() -> Self {
        let costs = [f32::INFINITY; 2];
        Self(Cell::new(Record { waits: false, is_trial: false, left: 2 * TRIED_MESSAGES, costs }))
    }
}

impl Chooser {
    /// Whether the next message waits for its receive.
    pub fn waits(&self) -> bool {
        let mut it = self.0.get();
        if it.left == 0 {
            it.is_trial = !it.is_trial;
            (it.waits, it.left) = match it.is_trial {
                true => (!it.waits, TRIED_MESSAGES),
                false => (it.costs[1] < it.costs[0], SETTLED_MESSAGES),
            };
        }
        if it.left == TRIED_MESSAGES {
            it.costs[usize::from(it.waits)] = f32::INFINITY;
        }
        it.left -= 1;
        self.0.set(it);
        it.waits
    }

    /// Learns how long the last message took to arrive.
    pub fn learn(&self, time: Duration, bytes: usize) {
        let mut it = self.0.get();
        let cost = &mut it.costs[usize::from(it.waits)];
        *cost = cost.min(time.as_nanos() as f32 / bytes as f32);
        self.0.set(it);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_when_the_cores_move() {
        let chooser = Chooser::default();
        let count_waiting = |micros: [u64; 2]| {
            let learn =
                |&waits: &bool| chooser.learn(Duration::from_micros(micros[usize::from(waits)]), 1);
            (0..2000).map(|_| chooser.waits()).inspect(learn).filter(|&waits| waits).count()
        };
        assert!(count_waiting([3, 5]) < 60);
        assert!(count_waiting([14, 7]) > 1800);
        assert!(count_waiting([14, 900]) < 200);
    }
}
