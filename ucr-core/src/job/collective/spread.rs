//! The collectives that only pass data on: barrier, broadcast and allgather.

use std::ops::Range;

use super::communicator::Execution;
use super::distances;
use crate::{Plain, Result};

/// From this many bytes per rank, a ring's many steps cost less than moving data more than once.
const RING_BYTES: usize = 16 << 10;

/// Dissemination: after each step, a rank has heard of twice as many others.
pub fn barrier(execution: &Execution<'_>) -> Result<()> {
    distances(execution.size).try_for_each(|distance| {
        execution.exchange::<u8>(execution.above(distance), &[], execution.below(distance), &mut [])
    })
}

/// A binomial tree. For long data it only scatters one block to each rank, and a ring does the
/// rest, so that the root does not send everything to each of its children.
pub fn broadcast<T: Plain>(execution: &Execution<'_>, root: usize, data: &mut [T]) -> Result<()> {
    let (len, size) = (data.len(), execution.size);
    let scatters = size > 3 && size_of_val(data) >= RING_BYTES * size;
    let block = len.div_ceil(size);
    // Places count from the root. A place's subtree is the `span` places that start with it.
    let subtree = |place: usize, span: usize| {
        if scatters { len.min(place * block)..len.min((place + span) * block) } else { 0..len }
    };
    let place = execution.below(root);
    let span = if place == 0 { size } else { 1 << place.trailing_zeros() };
    if place != 0 {
        execution.recv(execution.below(span), &mut data[subtree(place, span)])?;
    }
    for distance in distances(span).rev().filter(|distance| place + distance < size) {
        execution.send(execution.above(distance), &data[subtree(place + distance, distance)])?;
    }
    if scatters { ring(execution, place, data, |place| subtree(place, 1)) } else { Ok(()) }
}

/// A ring for long blocks. Short ones go by Bruck's method, in which each step doubles what a rank
/// holds, starting from its own block.
pub fn allgather<T: Plain>(execution: &Execution<'_>, input: &[T], output: &mut [T]) -> Result<()> {
    let block = input.len();
    if execution.size <= 2 || size_of_val(input) >= RING_BYTES {
        let of = |rank| rank * block..(rank + 1) * block;
        output[of(execution.rank)].copy_from_slice(input);
        return ring(execution, execution.rank, output, of);
    }
    output[..block].copy_from_slice(input);
    for distance in distances(execution.size) {
        let len = block * distance.min(execution.size - distance);
        let (held, rest) = output.split_at_mut(block * distance);
        execution.exchange(
            execution.below(distance),
            &held[..len],
            execution.above(distance),
            &mut rest[..len],
        )?;
    }
    output.rotate_right(block * execution.rank);
    Ok(())
}

/// Passes every block once around. This rank starts with block `first`, and blocks do not overlap.
fn ring<T: Plain>(
    execution: &Execution<'_>,
    first: usize,
    data: &mut [T],
    block: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let held = |step| block((first + execution.size - step) % execution.size);
    (1..execution.size).try_for_each(|step| {
        let (outgoing, incoming) = (held(step - 1), held(step));
        let (outgoing, incoming) = if outgoing.end <= incoming.start {
            let (low, high) = data.split_at_mut(incoming.start);
            (&low[outgoing], &mut high[..incoming.len()])
        } else {
            let (low, high) = data.split_at_mut(outgoing.start);
            (&high[..outgoing.len()], &mut low[incoming])
        };
        execution.exchange(execution.above(1), outgoing, execution.below(1), incoming)
    })
}
