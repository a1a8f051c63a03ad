//! What happens to the bytes around a transfer: nothing, `--touch`, or the pattern of `-c`.

use std::cell::OnceCell;
use std::hint::black_box;

use super::options::Options;

/// Identifies one message's contents.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub sender: usize,
    /// Counts the iterations of the whole run, warm-up included.
    pub round: u64,
    /// The place in a window, or the receiver of a block.
    pub index: usize,
}

impl Stamp {
    pub fn new(sender: usize, round: u64) -> Self {
        Self { sender, round, index: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Untouched,
    Touch,
    Check,
}

pub struct Payload {
    mode: Mode,
    seed: u64,
    /// The first wrong data that this rank saw.
    mismatch: OnceCell<String>,
}

impl Payload {
    pub fn new(options: &Options) -> Self {
        let mode = match (options.validation, options.touch) {
            (true, _) => Mode::Check,
            (_, true) => Mode::Touch,
            _ => Mode::Untouched,
        };
        Self { mode, seed: options.seed, mismatch: OnceCell::new() }
    }

    /// One that checks every byte.
    pub fn checked(seed: u64) -> Self {
        Self { mode: Mode::Check, seed, mismatch: OnceCell::new() }
    }

    pub fn is_checked(&self) -> bool {
        self.mode == Mode::Check
    }

    pub fn mismatch(&self) -> Option<&String> {
        self.mismatch.get()
    }

    /// The first word of a message's pattern. The factors are odd, so a step in any one field
    /// changes even a one-byte message.
    pub fn first_word(&self, stamp: Stamp) -> u64 {
        let terms = [
            (self.seed.wrapping_add(1), 0xd6e8_feb8_6659_fd93),
            (stamp.sender as u64, 0xbf58_476d_1ce4_e5b9),
            (stamp.round, 0x94d0_49bb_1331_11eb),
            (stamp.index as u64, 0xff51_afd7_ed55_8ccd),
        ];
        terms.iter().fold(0, |sum, (field, factor)| sum.wrapping_add(field.wrapping_mul(*factor)))
    }

    /// Prepares buffers for sending; the stamp's index counts up along them.
    #[inline]
    pub fn produce<'a>(&self, buffers: impl IntoIterator<Item = &'a mut [u8]>, first: Stamp) {
        if self.mode == Mode::Untouched {
            return;
        }
        for (buffer, index) in buffers.into_iter().zip(first.index..) {
            match self.mode {
                Mode::Check => fill(buffer, self.first_word(Stamp { index, ..first })),
                _ => buffer.fill(first.round as u8),
            }
        }
    }

    /// Reads buffers that were received; the stamp's index counts up along them.
    #[inline]
    pub fn consume<B: AsRef<[u8]>>(&self, buffers: impl IntoIterator<Item = B>, first: Stamp) {
        if self.mode == Mode::Untouched {
            return;
        }
        for (buffer, index) in buffers.into_iter().zip(first.index..) {
            let (buffer, stamp) = (buffer.as_ref(), Stamp { index, ..first });
            if self.mode == Mode::Touch {
                black_box(sum(buffer));
            } else if let Some(offset) = first_difference(buffer, self.first_word(stamp)) {
                self.fail(|| {
                    let (Stamp { sender, round, .. }, len) = (stamp, buffer.len());
                    format!(
                        "byte {offset} of {len} is wrong in message {index} of round {round} \
                         from rank {sender}"
                    )
                });
            }
        }
    }

    /// Records a message of the wrong length.
    #[inline]
    pub fn expect_len(&self, len: usize, expected: usize) {
        if len != expected {
            self.fail(|| format!("a message of {expected} bytes arrived with {len}"));
        }
    }

    #[cold]
    pub fn fail(&self, describe: impl FnOnce() -> String) {
        self.mismatch.get_or_init(describe);
    }
}

/// From one word of a pattern to the next. Odd, so no word repeats within a message.
const WORD_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn fill(buffer: &mut [u8], mut word: u64) {
    let (words, tail) = buffer.as_chunks_mut();
    for place in words {
        *place = word.to_le_bytes();
        word = word.wrapping_add(WORD_STEP);
    }
    tail.copy_from_slice(&word.to_le_bytes()[..tail.len()]);
}

fn first_difference(buffer: &[u8], first: u64) -> Option<usize> {
    // No branch per word, so that the loop is vectorized. Only a failure looks for the place.
    let (words, tail) = buffer.as_chunks();
    let (mut word, mut difference) = (first, 0);
    for found in words {
        difference |= u64::from_le_bytes(*found) ^ word;
        word = word.wrapping_add(WORD_STEP);
    }
    if difference == 0 && word.to_le_bytes().starts_with(tail) {
        return None;
    }
    let expected = (0..).flat_map(|n| first.wrapping_add(WORD_STEP.wrapping_mul(n)).to_le_bytes());
    buffer.iter().zip(expected).position(|(found, expected)| *found != expected)
}

/// Reads every word.
#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    let (blocks, rest) = bytes.as_chunks().0.as_chunks();
    rest.iter().fold(if blocks.is_empty() { 0 } else { sum_blocks(blocks) }, add)
}

fn add(sum: u64, word: &[u8; 8]) -> u64 {
    sum.wrapping_add(u64::from_ne_bytes(*word))
}

/// A loop over fewer words at a time is a tenth slower wherever the linker lays it across two cache lines.
#[inline(never)]
fn sum_blocks(blocks: &[[[u8; 8]; 16]]) -> u64 {
    let mut sums = [0; 16];
    for block in blocks {
        sums = std::array::from_fn(|lane| add(sums[lane], &block[lane]));
    }
    sums.into_iter().fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_is_found_at_its_place() {
        for len in 0..40 {
            let mut buffer = vec![0; len];
            fill(&mut buffer, 77);
            assert_eq!(first_difference(&buffer, 77), None);
            for bit in 0..len * 8 {
                buffer[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(first_difference(&buffer, 77), Some(bit / 8));
                buffer[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn a_stale_reordered_or_misdirected_byte_is_a_mismatch() {
        let sent = Stamp { sender: 1, round: 5, index: 3 };
        let others =
            [Stamp { sender: 0, ..sent }, Stamp { round: 6, ..sent }, Stamp { index: 4, ..sent }];
        for expected in others {
            let payload = Payload::checked(0);
            let mut byte = [0];
            payload.produce([&mut byte[..]], sent);
            payload.consume([byte], sent);
            assert_eq!(payload.mismatch(), None);
            payload.consume([byte], expected);
            assert!(payload.mismatch().is_some(), "{expected:?}");
        }
    }
}
