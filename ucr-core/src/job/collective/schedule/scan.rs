//! The scans. How they group their operands depends on the number of ranks alone.

use super::{Plan, Span, distances};

/// Up to this many ranks, a chain's fewer messages outweigh its further steps.
const CHAIN_RANKS: usize = 8;
/// Segments follow each other along the chain, so that all ranks work at the same time.
const SEGMENT_BYTES: usize = 256 << 10;

pub fn scan(plan: &mut Plan<'_>, input: Span, output: Span, is_inclusive: bool) {
    let len =
        plan.segment_len(if plan.at.is_crowded() { 4 * SEGMENT_BYTES } else { SEGMENT_BYTES });
    let algorithm = if plan.at.size <= CHAIN_RANKS { chain } else { doubling };
    for index in input.segments(len) {
        algorithm(plan, input.segment(index, len), output.segment(index, len), is_inclusive);
    }
}

/// Each rank adds its operand to the result of the one below, and passes that on.
fn chain(plan: &mut Plan<'_>, input: Span, output: Span, is_inclusive: bool) {
    let (rank, is_last) = (plan.at.rank, plan.at.rank + 1 == plan.at.size);
    if rank == 0 {
        if !is_last {
            plan.send(1, input);
        }
        if is_inclusive {
            plan.copy(input, output);
        }
        return plan.wait();
    }
    let below = if input == output { plan.scratch(0, input.len) } else { output };
    plan.receive(rank - 1, below);
    plan.wait();
    let passed_on = if is_inclusive { output } else { plan.scratch(1, input.len) };
    if is_inclusive || !is_last {
        plan.fold_for(!is_inclusive, below, input, passed_on);
    }
    if !is_last {
        plan.send(rank + 1, passed_on);
    }
    if !is_inclusive {
        plan.copy(below, output);
        // A shorter segment's slots overlap this one's.
        plan.wait();
    }
}

/// After each step, a rank has the result of twice as many ranks up to itself.
fn doubling(plan: &mut Plan<'_>, input: Span, output: Span, is_inclusive: bool) {
    let at = plan.at;
    let shift = |plan: &mut Plan<'_>, distance, outgoing, incoming| {
        if at.rank + distance < at.size {
            plan.send(at.rank + distance, outgoing);
        }
        if at.rank >= distance {
            plan.receive(at.rank - distance, incoming);
        }
        plan.wait();
    };
    let below = plan.scratch(0, input.len);
    let running = if is_inclusive { output } else { plan.scratch(1, input.len) };
    plan.copy(input, running);
    for distance in distances(at.size) {
        shift(plan, distance, running, below);
        if at.rank >= distance {
            plan.fold_for(!is_inclusive, below, running, running);
        }
    }
    if !is_inclusive {
        shift(plan, 1, running, output);
    }
}
