//! Serves any range of a message from a packer that stops, and resumes, only between elements.
//!
//! The engine cuts a message at any byte. An MPI's `pack` may return less than it was asked for, and
//! gives wrong bytes at an offset other than one where it has stopped.

/// More than most elements.
const SPILL_BYTES: usize = 4096;

pub struct Recut {
    len: usize,
    /// Where the packer has stopped.
    end: usize,
    /// The bytes just before `end`, if they were packed ahead of need.
    spill: Vec<u8>,
}

impl Recut {
    pub fn new(len: usize) -> Self {
        Self { len, end: 0, spill: Vec::new() }
    }

    /// Fills `out` with the bytes from `offset` on. False if `pack` runs dry.
    pub fn fill(
        &mut self,
        mut offset: usize,
        mut out: &mut [u8],
        mut pack: impl FnMut(usize, &mut [u8]) -> usize,
    ) -> bool {
        if offset < self.end - self.spill.len() {
            *self = Self::new(self.len);
        }
        while !out.is_empty() {
            let mut filled = 0;
            if offset < self.end {
                let ready = &self.spill[self.spill.len() - (self.end - offset)..];
                filled = ready.len().min(out.len());
                out[..filled].copy_from_slice(&ready[..filled]);
            } else if offset == self.end && out.len() >= SPILL_BYTES {
                self.spill.clear();
                filled = pack(offset, out).min(out.len());
                self.end += filled;
            }
            if filled == 0 && !self.spill_next(&mut pack) {
                return false;
            }
            (offset, out) = (offset + filled, &mut out[filled..]);
        }
        true
    }

    /// Packs the next elements ahead of need, in as much room as they take.
    fn spill_next(&mut self, pack: &mut impl FnMut(usize, &mut [u8]) -> usize) -> bool {
        let (left, mut room) = (self.len - self.end, SPILL_BYTES);
        self.spill.clear();
        while self.spill.try_reserve(room.min(left)).is_ok() {
            self.spill.resize(room.min(left), 0);
            let packed = pack(self.end, &mut self.spill);
            self.spill.truncate(packed);
            if packed > 0 || room >= left {
                break;
            }
            room = room.saturating_mul(2);
        }
        self.end += self.spill.len();
        !self.spill.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole_elements(message: &[u8], element: usize) -> impl FnMut(usize, &mut [u8]) -> usize {
        move |offset, out| {
            assert_eq!(offset % element, 0);
            let len = out.len().min(message.len() - offset) / element * element;
            out[..len].copy_from_slice(&message[offset..][..len]);
            len
        }
    }

    #[test]
    fn any_cut_in_any_order_gives_the_message() {
        let message: Vec<u8> = (0..24_000).map(|index| (index % 251) as u8).collect();
        let cuts = [1, 7, 12, SPILL_BYTES - 1, SPILL_BYTES, 9001, message.len()];
        for (cut, element) in cuts.into_iter().flat_map(|cut| [(cut, 12), (cut, 12_000)]) {
            let mut recut = Recut::new(message.len());
            let pieces = message.chunks(cut).enumerate();
            for (index, piece) in pieces.clone().chain(pieces.rev().step_by(2)) {
                let mut out = vec![0; piece.len()];
                assert!(recut.fill(index * cut, &mut out, whole_elements(&message, element)));
                assert_eq!(out, piece, "piece {index} of {cut} bytes");
            }
        }
    }

    #[test]
    fn a_packer_that_runs_dry_is_a_failure() {
        assert!(!Recut::new(100).fill(0, &mut [0; 100], whole_elements(&[1; 96], 12)));
    }
}
