//! The collectives in which every rank has something for every other.

use super::{Parts, Plan, Position, Span, Step, Transfer, WINDOW, spread};

/// Blocks up to this many bytes are worth forwarding, to save messages and connections.
const BRUCK_BYTES: usize = 256;
/// Below this many ranks, forwarding saves too few messages.
const BRUCK_RANKS: usize = 8;
/// The same two for a [star](Position::is_star), whose blocks make only two hops.
const STAR_BRUCK_BYTES: usize = 1 << 10;
const STAR_BRUCK_RANKS: usize = 48;
/// Longer parts go in segments, so that a call in place needs little scratch memory.
const SEGMENT_BYTES: usize = 1 << 20;

pub fn alltoall(plan: &mut Plan<'_>, outgoing: Parts<'_>, incoming: Parts<'_>) {
    let (at, bytes) = (plan.at, plan.bytes(incoming.of(0)));
    if incoming.block == 0 {
        // No data moves, but the ranks still have to compare their calls.
        spread::barrier(plan);
    } else if at.is_star() && at.size >= STAR_BRUCK_RANKS && bytes <= STAR_BRUCK_BYTES {
        bruck(plan, (at.size - 1).isqrt() + 1, outgoing, incoming);
    } else if !at.is_star() && !at.is_flat() && at.size >= BRUCK_RANKS && bytes <= BRUCK_BYTES {
        bruck(plan, 2, outgoing, incoming);
    } else {
        alltoallv(plan, outgoing, incoming);
    }
}

pub fn alltoallv(plan: &mut Plan<'_>, outgoing: Parts<'_>, incoming: Parts<'_>) {
    pairwise(plan, |rank| outgoing.of(rank), |rank| incoming.of(rank));
}

/// The other ranks in batches. Two ranks have each other in the same batch, and at the same place in
/// it, so that no rank has all others sending at once.
pub fn batches(
    at: Position,
    window: usize,
) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    (0..at.size).step_by(window).map(move |first| {
        let partner = move |sum| Position { rank: sum, ..at }.below(at.rank);
        (first..at.size.min(first + window)).map(partner).filter(move |&rank| rank != at.rank)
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
    // Ranks that take turns wait for a turn of all after each batch. So a rank makes a single batch
    // if all its parts fit one segment, and their copies in place fit the usual scratch memory. It
    // then sends everything before it waits, so the other ranks need not decide alike.
    let is_brief = |rank| {
        let most = if outgoing(rank) == incoming(rank) { len * WINDOW / at.size } else { len };
        outgoing(rank).len.max(incoming(rank).len) <= most.min(len)
    };
    let window = if at.is_star() && (0..at.size).all(is_brief) { at.size } else { WINDOW };
    for batch in batches(at, window) {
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

/// Bruck's method: a block that must go `d` ranks up makes one hop for each digit of `d` in this radix.
fn bruck(plan: &mut Plan<'_>, radix: usize, mut outgoing: Parts<'_>, incoming: Parts<'_>) {
    let at = plan.at;
    let [sent, received] =
        [0, 1].map(|it| Parts::equal(plan.scratch(it, incoming.whole.len), at.size));
    if outgoing.whole == incoming.whole {
        plan.copy(std::mem::replace(&mut outgoing, received).whole, received.whole);
    }
    // The block with distance `d` to go waits where it finally belongs at its destination.
    let place = |d| incoming.of(at.below(d));
    (0..at.size).for_each(|d| plan.copy(outgoing.of(at.above(d)), place(d)));
    let units = std::iter::successors(Some(1), |unit| Some(unit * radix));
    for unit in units.take_while(|&unit| unit < at.size) {
        // The distances of the blocks that move in this round, in the order of their hops.
        let hop = |d: &usize| d / unit % radix * unit;
        let mut moving = Vec::from_iter((0..at.size).filter(|d| hop(d) > 0));
        moving.sort_by_key(hop);
        let messages = moving.chunk_by(|a, b| hop(a) == hop(b)).scan(0, |end, blocks| {
            *end += blocks.len();
            Some((hop(&blocks[0]), *end - blocks.len()..*end))
        });
        moving.iter().enumerate().for_each(|(index, &d)| plan.copy(place(d), sent.of(index)));
        messages.clone().for_each(|(hop, blocks)| plan.send(at.above(hop), sent.range(blocks)));
        messages.for_each(|(hop, blocks)| plan.receive(at.below(hop), received.range(blocks)));
        plan.wait();
        moving.iter().enumerate().for_each(|(index, &d)| plan.copy(received.of(index), place(d)));
    }
}
