//! The collectives that give every rank the same: barrier, broadcast and allgather.

use super::{Parts, Plan, Span, WINDOW, distances, exchange, gather};

/// From this many bytes per rank, many steps cost less than moving data more than once.
const LONG_BYTES: usize = 16 << 10;

/// Dissemination: after each step, a rank has heard of twice as many others.
pub fn barrier(plan: &mut Plan<'_>) {
    let at = plan.at;
    if at.is_star() {
        return star(plan, Span::EMPTY, |_| Span::EMPTY, Span::EMPTY);
    } else if at.is_flat() {
        return exchange::pairwise(plan, |_| Span::EMPTY, |_| Span::EMPTY);
    }
    for distance in distances(at.size) {
        plan.exchange(at.above(distance), Span::EMPTY, at.below(distance), Span::EMPTY);
    }
}

/// A binomial tree. For long data it only scatters one block to each rank, and a ring does the
/// rest, so that the root does not send everything to each of its children.
pub fn broadcast(plan: &mut Plan<'_>, root: usize, data: Span) {
    let (at, len) = (plan.at, data.len);
    if at.is_flat() {
        return directly(plan, root, data);
    }
    let scatters = at.size > 3 && plan.bytes(data) >= LONG_BYTES * at.size;
    let block = len.div_ceil(at.size);
    // Places count from the root. A place's subtree is the `span` places that start with it.
    let subtree = |place: usize, span: usize| match scatters {
        true => data.part(len.min(place * block)..len.min((place + span) * block)),
        false => data,
    };
    let place = at.below(root);
    let span = if place == 0 { at.size } else { 1 << place.trailing_zeros() };
    if place != 0 {
        plan.receive(at.below(span), subtree(place, span));
        plan.wait();
    }
    for distance in distances(span).rev().filter(|distance| place + distance < at.size) {
        plan.send(at.above(distance), subtree(place + distance, distance));
    }
    if scatters {
        plan.wait();
        ring(plan, place, |place| subtree(place, 1));
    }
}

/// A broadcast in which the root sends to every rank itself.
pub fn directly(plan: &mut Plan<'_>, root: usize, data: Span) {
    let at = plan.at;
    match at.rank == root {
        true => (1..at.size).for_each(|distance| plan.send(at.above(distance), data)),
        false => plan.receive(root, data),
    }
}

/// Long parts go straight to each rank, or around a ring if the ranks are many. For short ones each
/// step doubles what a rank holds.
pub fn allgather(plan: &mut Plan<'_>, own: Span, parts: Parts<'_>) {
    let at = plan.at;
    let is_long = plan.bytes(parts.whole) >= LONG_BYTES * at.size;
    if plan.fits_star(parts.whole) {
        return star(plan, own, |rank| parts.of(rank), parts.whole);
    } else if at.size <= 2 || at.is_flat() || is_long && at.size <= WINDOW {
        return exchange::pairwise(plan, |_| own, |rank| parts.of(rank));
    }
    plan.copy(own, parts.of(at.rank));
    if is_long {
        return ring(plan, at.rank, |rank| parts.of(rank));
    }
    for distance in distances(at.size) {
        if at.size.is_power_of_two() {
            let held =
                |rank: usize| parts.range(rank & !(distance - 1)..(rank | (distance - 1)) + 1);
            let peer = at.rank ^ distance;
            plan.exchange(peer, held(at.rank), peer, held(peer));
            continue;
        }
        // Bruck's method: a rank holds the parts from its own upwards, which may wrap around.
        let count = distance.min(at.size - distance);
        let held = |first: usize| {
            let wrapped = (first + count).checked_sub(at.size).filter(|&it| it > 0);
            let head = parts.range(first..at.size.min(first + count));
            std::iter::once(head).chain(wrapped.map(|count| parts.range(0..count)))
        };
        held(at.rank).for_each(|span| plan.send(at.below(distance), span));
        held(at.above(distance)).for_each(|span| plan.receive(at.above(distance), span));
        plan.wait();
    }
}

/// Rank 0 gets every rank's `own` part, and then gives each the `whole`.
fn star(plan: &mut Plan<'_>, own: Span, part: impl Fn(usize) -> Span, whole: Span) {
    gather::at_first_rank(plan, own, part);
    directly(plan, 0, whole);
}

/// Passes every block once around. This rank starts with block `first`.
fn ring(plan: &mut Plan<'_>, first: usize, block: impl Fn(usize) -> Span) {
    let at = plan.at;
    let held = |step| block((first + at.size - step) % at.size);
    for step in 1..at.size {
        plan.exchange(at.above(1), held(step - 1), at.below(1), held(step));
    }
}
