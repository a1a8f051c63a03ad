//! The collectives in which every rank has something for every other.

use super::{Parts, Plan, Position, Span, Step, Transfer, WINDOW, distances, spread};

/// Blocks up to this many bytes are worth forwarding, to save messages and connections.
const BRUCK_BYTES: usize = 256;
/// Below this many ranks, forwarding saves too few messages.
const BRUCK_RANKS: usize = 8;
/// Longer parts go in segments, so that a call in place needs little scratch memory.
const SEGMENT_BYTES: usize = 1 << 20;

pub fn alltoall(plan: &mut Plan<'_>, outgoing: Parts<'_>, incoming: Parts<'_>) {
    let block = incoming.of(0);
    if block.len == 0 {
        // No data moves, but the ranks still have to compare their calls.
        spread::barrier(plan);
    } else if plan.at.size >= BRUCK_RANKS && !plan.at.is_flat() && plan.bytes(block) <= BRUCK_BYTES
    {
        bruck(plan, outgoing, incoming);
    } else {
        alltoallv(plan, outgoing, incoming);
    }
}

pub fn alltoallv(plan: &mut Plan<'_>, outgoing: Parts<'_>, incoming: Parts<'_>) {
    pairwise(plan, |rank| outgoing.of(rank), |rank| incoming.of(rank));
}

/// The other ranks in batches. Two ranks have each other in the same batch, and at the same place in
/// it, so that no rank has all others sending at once.
pub fn batches(at: Position) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    (0..at.size).step_by(WINDOW).map(move |first| {
        let partner = move |sum| Position { rank: sum, ..at }.below(at.rank);
        (first..at.size.min(first + WINDOW)).map(partner).filter(move |&rank| rank != at.rank)
    })
}

/// Sends each rank its part directly. Empty parts are sent too, so that a rank whose counts differ
/// is told and nobody waits for it.
pub fn pairwise(
    plan: &mut Plan<'_>,
    outgoing: impl Fn(usize) -> Span,
    incoming: impl Fn(usize) -> Span,
) {
    let (at, len) = (plan.at, plan.segment_len(SEGMENT_BYTES));
    let mut own = Some((outgoing(at.rank), incoming(at.rank)));
    for batch in batches(at) {
        let longest = batch.clone().map(|rank| outgoing(rank).len.max(incoming(rank).len)).max();
        let longest = Span { len: longest.unwrap_or(0), ..Span::EMPTY };
        for index in longest.segments(len) {
            let transfer = |rank, part: Span| {
                let data = part.segment(index, len);
                (index == 0 || data.len > 0).then_some(Transfer { rank, data, whole: part.len })
            };
            for (slot, rank) in batch.clone().enumerate() {
                let Some(mut send) = transfer(rank, outgoing(rank)) else { continue };
                if outgoing(rank) == incoming(rank) && send.data.len > 0 {
                    let copy = plan.scratch(slot, len.min(longest.len)).part(0..send.data.len);
                    plan.copy(std::mem::replace(&mut send.data, copy), copy);
                }
                plan.steps.push(Step::Send(send));
            }
            // The messages are on their way meanwhile.
            own.take().into_iter().for_each(|(from, to)| plan.copy(from, to));
            let receives = batch.clone().filter_map(|rank| transfer(rank, incoming(rank)));
            plan.steps.extend(receives.map(Step::Receive));
            plan.wait();
        }
    }
}

/// Bruck's method: a block that must go `d` ranks up makes one hop for each bit of `d`.
fn bruck(plan: &mut Plan<'_>, mut outgoing: Parts<'_>, incoming: Parts<'_>) {
    let (at, block) = (plan.at, incoming.block);
    let scratch = Parts::equal(plan.scratch(0, incoming.whole.len), at.size);
    if outgoing.whole == incoming.whole {
        plan.copy(std::mem::replace(&mut outgoing, scratch).whole, scratch.whole);
    }
    // The block with distance `d` to go waits where it finally belongs at its destination.
    let place = |d| incoming.of(at.below(d));
    (0..at.size).for_each(|d| plan.copy(outgoing.of(at.above(d)), place(d)));
    for hop in distances(at.size) {
        let moving = || (hop..at.size).filter(|d| d & hop != 0).map(place).enumerate();
        let count = moving().count();
        let (sent, received) = (scratch.range(0..count), scratch.range(count..2 * count));
        moving().for_each(|(index, place)| plan.copy(place, sent.segment(index, block)));
        plan.exchange(at.above(hop), sent, at.below(hop), received);
        moving().for_each(|(index, place)| plan.copy(received.segment(index, block), place));
    }
}
