//! Alltoall.

use super::communicator::Execution;
use super::{Scratch, distances, spread};
use crate::{Plain, Result};

/// Blocks up to this many bytes are worth forwarding, to save messages and connections.
const BRUCK_BYTES: usize = 256;
/// Below this many ranks, forwarding saves too few messages.
const BRUCK_RANKS: usize = 8;

pub fn alltoall<T: Plain>(
    execution: &Execution<'_>,
    scratch: &mut Scratch,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    let block = input.len() / execution.size;
    if block == 0 {
        // No data moves, but the ranks still have to compare their calls.
        return spread::barrier(execution);
    }
    if execution.size >= BRUCK_RANKS && block * size_of::<T>() <= BRUCK_BYTES {
        return bruck(execution, scratch, block, input, output);
    }
    // Each step pairs everyone off differently, so that no rank has all others sending at once.
    let of = |rank| rank * block..(rank + 1) * block;
    output[of(execution.rank)].copy_from_slice(&input[of(execution.rank)]);
    (1..execution.size).try_for_each(|distance| {
        let (to, from) = (execution.above(distance), execution.below(distance));
        execution.exchange(to, &input[of(to)], from, &mut output[of(from)])
    })
}

/// Bruck's method: a block that must go `d` ranks up makes one hop for each bit of `d`.
fn bruck<T: Plain>(
    execution: &Execution<'_>,
    scratch: &mut Scratch,
    block: usize,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    // The block with distance `d` to go waits where it finally belongs at its destination.
    let place = |d| execution.below(d) * block..(execution.below(d) + 1) * block;
    for d in 0..execution.size {
        output[place(d)].copy_from_slice(&input[execution.above(d) * block..][..block]);
    }
    let half = execution.size / 2 * block;
    let (outgoing, incoming) = scratch.take(2 * half).split_at_mut(half);
    for hop in distances(execution.size) {
        let moving = || (hop..execution.size).filter(|d| d & hop != 0).map(place);
        let len = moving().count() * block;
        for (packed, place) in outgoing.chunks_mut(block).zip(moving()) {
            packed.copy_from_slice(&output[place]);
        }
        execution.exchange(
            execution.above(hop),
            &outgoing[..len],
            execution.below(hop),
            &mut incoming[..len],
        )?;
        for (packed, place) in incoming.chunks(block).zip(moving()) {
            output[place].copy_from_slice(packed);
        }
    }
    Ok(())
}
