//! Payloads in which a wrong, stale or misplaced word shows.

fn word(seed: u64, index: usize) -> [u8; 8] {
    let start = (seed ^ seed >> 32).wrapping_add(1).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    start.wrapping_add((index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)).to_le_bytes()
}

/// `len` bytes that depend on `seed` and on their position. A shorter pattern is a prefix.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

/// Overwrites `bytes` with the [`pattern`] of `seed`.
pub fn fill(seed: u64, bytes: &mut [u8]) {
    let (words, tail) = bytes.as_chunks_mut();
    for (index, slot) in words.iter_mut().enumerate() {
        *slot = word(seed, index);
    }
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

/// Panics, naming the offset, unless `bytes` are the [`pattern`] of `seed`.
#[track_caller]
pub fn check(seed: u64, bytes: &[u8]) {
    let (words, tail) = bytes.as_chunks();
    let wrong = (0..words.len()).find(|&index| words[index] != word(seed, index));
    let wrong = wrong.or((!word(seed, words.len()).starts_with(tail)).then_some(words.len()));
    if let Some(index) = wrong {
        panic!("pattern {seed} of {} bytes is wrong in the word at {}", bytes.len(), index * 8);
    }
}
