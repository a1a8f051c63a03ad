//! Alltoall.

use super::link::Link;
use super::{Scratch, distances, spread};
use crate::{Plain, Result};

/// Blocks up to this many bytes are worth forwarding, to save messages and connections.
const BRUCK_BYTES: usize = 256;
/// Below this many ranks, forwarding saves too few messages.
const BRUCK_RANKS: usize = 8;

pub fn alltoall<T: Plain>(
    link: &Link<'_>,
    scratch: &mut Scratch,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    let block = input.len() / link.size;
    if block == 0 {
        // No data moves, but the ranks still have to compare their calls.
        return spread::barrier(link);
    }
    if link.size >= BRUCK_RANKS && block * size_of::<T>() <= BRUCK_BYTES {
        return bruck(link, scratch, block, input, output);
    }
    // Each step pairs everyone off differently, so that no rank has all others sending at once.
    let of = |rank| rank * block..(rank + 1) * block;
    output[of(link.rank)].copy_from_slice(&input[of(link.rank)]);
    (1..link.size).try_for_each(|distance| {
        let (to, from) = (link.above(distance), link.below(distance));
        link.exchange(to, &input[of(to)], from, &mut output[of(from)])
    })
}

/// Bruck's method: a block that must go `d` ranks up makes one hop for each bit of `d`.
fn bruck<T: Plain>(
    link: &Link<'_>,
    scratch: &mut Scratch,
    block: usize,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    // The block with distance `d` to go waits where it finally belongs at its destination.
    let place = |d| link.below(d) * block..(link.below(d) + 1) * block;
    for d in 0..link.size {
        output[place(d)].copy_from_slice(&input[link.above(d) * block..][..block]);
    }
    let half = link.size / 2 * block;
    let (outgoing, incoming) = scratch.take(2 * half).split_at_mut(half);
    for hop in distances(link.size) {
        let moving = || (hop..link.size).filter(|d| d & hop != 0).map(place);
        let len = moving().count() * block;
        for (packed, place) in outgoing.chunks_mut(block).zip(moving()) {
            packed.copy_from_slice(&output[place]);
        }
        link.exchange(link.above(hop), &outgoing[..len], link.below(hop), &mut incoming[..len])?;
        for (packed, place) in incoming.chunks(block).zip(moving()) {
            output[place].copy_from_slice(packed);
        }
    }
    Ok(())
}
