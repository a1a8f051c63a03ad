//! Gather and scatter. Only the root has the `parts`.

use super::{Parts, Plan, Span, WINDOW, distances};

/// Equal parts up to this many bytes are worth forwarding, to save the root messages and connections.
const TREE_BYTES: usize = 1 << 10;

pub fn gather(plan: &mut Plan<'_>, root: usize, own: Span, parts: Option<Parts>, are_equal: bool) {
    if let Some(tree) = Subtree::of(plan, root, own).filter(|_| are_equal) {
        let held = plan.scratch(0, tree.len * own.len);
        plan.copy(own, tree.part(held, 0));
        tree.children().for_each(|it| plan.receive(plan.at.above(it), tree.part(held, it)));
        plan.wait();
        return match parts {
            Some(parts) => rotated(parts, root, held).for_each(|(to, from)| plan.copy(from, to)),
            None => plan.send(tree.parent, held),
        };
    }
    let Some(parts) = parts else { return plan.send(root, own) };
    plan.copy(own, parts.of(root));
    each_other_rank(plan, |plan, rank| plan.receive(rank, parts.of(rank)));
}

pub fn scatter(plan: &mut Plan<'_>, root: usize, own: Span, parts: Option<Parts>, are_equal: bool) {
    if let Some(tree) = Subtree::of(plan, root, own).filter(|_| are_equal) {
        let held = plan.scratch(0, tree.len * own.len);
        match parts {
            Some(parts) => rotated(parts, root, held).for_each(|(from, to)| plan.copy(from, to)),
            None => plan.receive(tree.parent, held),
        }
        plan.wait();
        tree.children().rev().for_each(|it| plan.send(plan.at.above(it), tree.part(held, it)));
        return plan.copy(tree.part(held, 0), own);
    }
    let Some(parts) = parts else { return plan.receive(root, own) };
    each_other_rank(plan, |plan, rank| plan.send(rank, parts.of(rank)));
    plan.copy(parts.of(root), own);
}

/// A whole round in which rank 0 gets every rank's `own` part.
pub fn at_first_rank(plan: &mut Plan<'_>, own: Span, part: impl Fn(usize) -> Span) {
    if plan.at.rank == 0 {
        plan.copy(own, part(0));
        each_other_rank(plan, |plan, rank| plan.receive(rank, part(rank)));
    } else {
        plan.send(0, own);
    }
    plan.wait();
}

fn each_other_rank(plan: &mut Plan<'_>, transfer: impl Fn(&mut Plan<'_>, usize)) {
    for distance in 1..plan.at.size {
        if distance % WINDOW == 0 {
            plan.wait();
        }
        transfer(plan, plan.at.above(distance));
    }
}

/// The two runs of the root's parts, each with its place in `held`, which starts with the root's own.
fn rotated(parts: Parts, root: usize, held: Span) -> impl Iterator<Item = (Span, Span)> {
    let (whole, below) = (parts.whole, parts.range(0..root));
    let above = whole.part(below.len..whole.len);
    [(above, held.part(0..above.len)), (below, held.part(above.len..held.len))].into_iter()
}

/// This rank and those that it serves in a binomial tree, which are the ones just above it.
#[derive(Clone, Copy)]
struct Subtree {
    len: usize,
    parent: usize,
    block: usize,
}

impl Subtree {
    /// `None` if a tree is not worth it.
    fn of(plan: &Plan<'_>, root: usize, own: Span) -> Option<Self> {
        let (at, place) = (plan.at, plan.at.below(root));
        let span = if place == 0 { at.size } else { 1 << place.trailing_zeros() };
        let tree = Self { len: span.min(at.size - place), parent: at.below(span), block: own.len };
        (at.size > WINDOW && own.len.max(plan.bytes(own)) <= TREE_BYTES).then_some(tree)
    }

    /// How far above this rank they are.
    fn children(self) -> impl DoubleEndedIterator<Item = usize> {
        distances(self.len)
    }

    /// The parts of a child's subtree, or at distance 0 this rank's own.
    fn part(self, held: Span, distance: usize) -> Span {
        held.part(distance * self.block..self.len.min((2 * distance).max(1)) * self.block)
    }
}
