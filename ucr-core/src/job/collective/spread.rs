//! The collectives that only pass data on: barrier, broadcast and allgather.

use std::ops::Range;

use super::distances;
use super::link::Link;
use crate::{Plain, Result};

/// From this many bytes per rank, a ring's many steps cost less than moving data more than once.
const RING_BYTES: usize = 16 << 10;

/// Dissemination: after each step, a rank has heard of twice as many others.
pub fn barrier(link: &Link<'_>) -> Result<()> {
    distances(link.size).try_for_each(|distance| {
        link.exchange::<u8>(link.above(distance), &[], link.below(distance), &mut [])
    })
}

/// A binomial tree. For long data it only scatters one block to each rank, and a ring does the
/// rest, so that the root does not send everything to each of its children.
pub fn broadcast<T: Plain>(link: &Link<'_>, root: usize, data: &mut [T]) -> Result<()> {
    let (len, size) = (data.len(), link.size);
    let scatters = size > 3 && size_of_val(data) >= RING_BYTES * size;
    let block = len.div_ceil(size);
    // Places count from the root. A place's subtree is the `span` places that start with it.
    let subtree = |place: usize, span: usize| {
        if scatters { len.min(place * block)..len.min((place + span) * block) } else { 0..len }
    };
    let place = link.below(root);
    let span = if place == 0 { size } else { 1 << place.trailing_zeros() };
    if place != 0 {
        link.recv(link.below(span), &mut data[subtree(place, span)])?;
    }
    for distance in distances(span).rev().filter(|distance| place + distance < size) {
        link.send(link.above(distance), &data[subtree(place + distance, distance)])?;
    }
    if scatters { ring(link, place, data, |place| subtree(place, 1)) } else { Ok(()) }
}

/// A ring for long blocks. Short ones go by Bruck's method, in which each step doubles what a rank
/// holds, starting from its own block.
pub fn allgather<T: Plain>(link: &Link<'_>, input: &[T], output: &mut [T]) -> Result<()> {
    let block = input.len();
    if link.size <= 2 || size_of_val(input) >= RING_BYTES {
        let of = |rank| rank * block..(rank + 1) * block;
        output[of(link.rank)].copy_from_slice(input);
        return ring(link, link.rank, output, of);
    }
    output[..block].copy_from_slice(input);
    for distance in distances(link.size) {
        let len = block * distance.min(link.size - distance);
        let (held, rest) = output.split_at_mut(block * distance);
        link.exchange(link.below(distance), &held[..len], link.above(distance), &mut rest[..len])?;
    }
    output.rotate_right(block * link.rank);
    Ok(())
}

/// Passes every block once around. This rank starts with block `first`, and blocks do not overlap.
fn ring<T: Plain>(
    link: &Link<'_>,
    first: usize,
    data: &mut [T],
    block: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let held = |step| block((first + link.size - step) % link.size);
    (1..link.size).try_for_each(|step| {
        let (outgoing, incoming) = (held(step - 1), held(step));
        let (outgoing, incoming) = if outgoing.end <= incoming.start {
            let (low, high) = data.split_at_mut(incoming.start);
            (&low[outgoing], &mut high[..incoming.len()])
        } else {
            let (low, high) = data.split_at_mut(outgoing.start);
            (&high[..outgoing.len()], &mut low[incoming])
        };
        link.exchange(link.above(1), outgoing, link.below(1), incoming)
    })
}
