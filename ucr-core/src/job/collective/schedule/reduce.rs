//! Reduce, allreduce and reduce_scatter.
//!
//! Every algorithm here groups the operands by the same [`Tree`], which is why all give the same
//! floating-point bits, and overflow for the same input.

use std::ops::Range;

use super::{Area, Parts, Plan, Position, Span, WINDOW, distances, exchange, spread};

/// Up to this many bytes, fewer steps matter more than less data.
const DOUBLING_BYTES: usize = 4096;
/// Long vectors go in segments, so that what arrives is still in the cache when it is combined and
/// sent on, and so that the scratch memory is bounded.
const SEGMENT_BYTES: usize = 512 << 10;
/// Two ranks on one node do better with halves that are sent eagerly and fit a core's own cache.
/// With more ranks or a network, the further steps would cost more.
const PAIR_SEGMENT_BYTES: usize = 128 << 10;
/// Parts up to this many bytes are not worth a message from every rank.
const SHORT_PART_BYTES: usize = 1 << 10;
/// What a rank gathers of all ranks' operands before it combines them.
const OPERANDS_BYTES: usize = 1 << 20;

/// Ranks that take turns gain nothing from working on different segments at once.
fn segment_bytes(at: Position) -> usize {
    if at.is_crowded() { 2 * SEGMENT_BYTES } else { SEGMENT_BYTES }
}

/// The lowest ranks pair up, so that a power of two of leaves remains. Neighbouring leaves combine
/// first, then neighbouring results, and so on.
#[derive(Clone, Copy)]
struct Tree {
    leaves: usize,
    pairs: usize,
    /// The root represents its pair in the tree, if it is in one. Every other pair is represented
    /// by its lower rank.
    root: usize,
}

impl Tree {
    fn new(size: usize, root: usize) -> Self {
        let leaves = 1 << size.ilog2();
        Self { leaves, pairs: size - leaves, root }
    }

    fn leaf_of(self, rank: usize) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    fn speaker(self, leaf: usize) -> usize {
        match leaf {
            _ if leaf >= self.pairs => leaf + self.pairs,
            _ if leaf == self.root / 2 => self.root,
            _ => 2 * leaf,
        }
    }

    fn mate(self, rank: usize) -> Option<usize> {
        (rank < 2 * self.pairs).then_some(rank ^ 1)
    }

    /// Combines operands that this rank has, one for each rank of these leaves, and tells where the
    /// result is. It is in `output` if one of them was, and never in the input.
    fn fold(
        self,
        plan: &mut Plan<'_>,
        leaves: Range<usize>,
        operand: &impl Fn(usize) -> Span,
        output: Span,
    ) -> Span {
        let (first, middle) = (leaves.start, leaves.start + leaves.len() / 2);
        let (lower, higher) = match leaves.len() {
            1 if first >= self.pairs => return operand(first + self.pairs),
            1 => (operand(2 * first), operand(2 * first + 1)),
            _ => (
                self.fold(plan, first..middle, operand, output),
                self.fold(plan, middle..leaves.end, operand, output),
            ),
        };
        let is_free = |span: Span| span == output || span.area == Area::Scratch;
        let into = if higher == output || !is_free(lower) { higher } else { lower };
        plan.fold(lower, higher, into);
        into
    }
}

/// The ranks that this one may exchange with in a reduction to `root`, which is 0 in allreduce.
pub fn partners(at: Position, root: usize) -> impl Iterator<Item = usize> {
    let tree = Tree::new(at.size, root);
    let leaf = tree.leaf_of(at.rank);
    distances(tree.leaves).map(move |bit| tree.speaker(leaf ^ bit)).chain(tree.mate(at.rank))
}

/// A rank's running result. It starts as the input and moves to `output` with the first operand,
/// which is received there: that saves a copy, and two ranks need no scratch memory.
struct Partial {
    value: Span,
    output: Span,
}

impl Partial {
    /// Combines `keep` with `peer`'s same range, and meanwhile sends it `give`.
    fn absorb(
        &mut self,
        plan: &mut Plan<'_>,
        peer: usize,
        keep: Range<usize>,
        give: Option<Range<usize>>,
    ) {
        let (own, kept) = (self.value.part(keep.clone()), self.output.part(keep));
        let incoming = if self.value == self.output { plan.scratch(0, kept.len) } else { kept };
        give.into_iter().for_each(|give| plan.send(peer, self.value.part(give)));
        plan.receive(peer, incoming);
        plan.wait();
        let (lower, higher) = if plan.at.rank < peer { (own, incoming) } else { (incoming, own) };
        plan.fold(lower, higher, kept);
        self.value = self.output;
    }

    /// Rabenseifner's method: partners each reduce one half of `range`, recursively, and then swap
    /// the results. Each element of the result is computed by one rank alone.
    fn halve(&mut self, plan: &mut Plan<'_>, tree: Tree, distance: usize, range: Range<usize>) {
        if distance == tree.leaves {
            return;
        }
        let leaf = tree.leaf_of(plan.at.rank);
        let (peer, keeps_low) = (tree.speaker(leaf ^ distance), leaf & distance == 0);
        let half = range.len().div_ceil(2).next_multiple_of(plan.cut);
        let middle = range.start + half.min(range.len());
        let (low, high) = (range.start..middle, middle..range.end);
        let (keep, give) = if keeps_low { (low, high) } else { (high, low) };
        self.absorb(plan, peer, keep.clone(), Some(give.clone()));
        self.halve(plan, tree, 2 * distance, keep.clone());
        plan.exchange(peer, self.output.part(keep), peer, self.output.part(give));
    }
}

pub fn allreduce(plan: &mut Plan<'_>, input: Span, output: Span) {
    let (at, tree) = (plan.at, Tree::new(plan.at.size, 0));
    if at.size == 1 {
        return plan.copy(input, output);
    }
    let doubles = plan.bytes(input) <= DOUBLING_BYTES && plan.is_reproducible;
    if plan.fits_star(input) {
        direct(plan, |rank| (rank == 0).then_some(input), input, (at.rank == 0).then_some(output));
        return spread::directly(plan, 0, output);
    } else if at.is_flat() && at.size > 2 && doubles && plan.bytes(input) <= SHORT_PART_BYTES {
        return direct(plan, |_| Some(input), input, Some(output));
    }
    let is_local_pair = at.size == 2 && at.is_one_node;
    let len = plan.segment_len(if is_local_pair { PAIR_SEGMENT_BYTES } else { segment_bytes(at) });
    let (leaf, mate) = (tree.leaf_of(at.rank), tree.mate(at.rank));
    for index in input.segments(len) {
        let (value, output) = (input.segment(index, len), output.segment(index, len));
        if let Some(mate) = mate.filter(|&mate| mate == tree.speaker(leaf)) {
            plan.send(mate, value);
            plan.wait();
            plan.receive(mate, output);
            continue;
        }
        let (mut partial, all) = (Partial { value, output }, 0..value.len);
        mate.into_iter().for_each(|mate| partial.absorb(plan, mate, all.clone(), None));
        if doubles {
            // Partners swap everything, and both compute the same.
            for bit in distances(tree.leaves) {
                partial.absorb(plan, tree.speaker(leaf ^ bit), all.clone(), Some(all.clone()));
            }
        } else {
            partial.halve(plan, tree, 1, all);
        }
        if let Some(mate) = mate {
            plan.send(mate, output);
            plan.wait();
        }
    }
}

/// A binomial tree. Segments follow each other up it, so its levels work at the same time.
pub fn reduce(plan: &mut Plan<'_>, root: usize, input: Span, output: Span) {
    let (at, tree) = (plan.at, Tree::new(plan.at.size, root));
    if at.size == 1 {
        return plan.copy(input, output);
    }
    if at.is_flat() && at.size > 2 && plan.bytes(input) <= SHORT_PART_BYTES {
        let output = (at.rank == root).then_some(output);
        return direct(plan, |rank| (rank == root).then_some(input), input, output);
    }
    let (leaf, root_leaf) = (tree.leaf_of(at.rank), tree.leaf_of(root));
    // At each level, the partner whose bit agrees with the root's goes on.
    let mate = tree.mate(at.rank).map(|mate| (mate, tree.speaker(leaf) == at.rank));
    let level = |bit| (tree.speaker(leaf ^ bit), (leaf ^ root_leaf) & bit == 0);
    let len = plan.segment_len(segment_bytes(at));
    for index in input.segments(len) {
        let value = input.segment(index, len);
        let output =
            if at.rank == root { output.segment(index, len) } else { plan.scratch(1, value.len) };
        let mut partial = Partial { value, output };
        for (peer, goes_on) in mate.into_iter().chain(distances(tree.leaves).map(level)) {
            if !goes_on {
                plan.send(peer, partial.value);
                plan.wait();
                break;
            }
            partial.absorb(plan, peer, 0..value.len, None);
        }
    }
}

/// Every rank sends each other rank its part directly, and combines what it gets. Among many ranks,
/// short parts are cut from the result of an allreduce instead.
pub fn reduce_scatter(plan: &mut Plan<'_>, parts: Parts<'_>, output: Span) {
    let (at, own) = (plan.at, parts.of(plan.at.rank));
    if at.size == 1 {
        return plan.copy(own, output);
    } else if at.size > 2 && !at.is_flat() && plan.bytes(parts.whole) <= SHORT_PART_BYTES * at.size
    {
        let all = plan.scratch(0, parts.whole.len);
        plan.reserved = all.len;
        allreduce(plan, parts.whole, all);
        plan.wait();
        return plan.copy(Parts { whole: all, ..parts }.of(at.rank), output);
    }
    let len = plan.segment_len((OPERANDS_BYTES / at.size).max(SHORT_PART_BYTES));
    let longest = (0..at.size).map(|rank| parts.of(rank)).max_by_key(|part| part.len);
    for index in longest.unwrap_or(own).segments(len) {
        // Some rank has to hear from all, to compare their calls.
        let is_due = |rank, data: Span| data.len > 0 || index == 0 && (rank == 0 || !at.is_flat());
        let part = |rank| Some(parts.of(rank).segment(index, len)).filter(|&it| is_due(rank, it));
        let output = part(at.rank).map(|_| output.segment(index, len));
        direct(plan, part, own.segment(index, len), output);
    }
}

/// Sends each rank its operand, if there is one for it. If this rank has an `output`, it gets every
/// other's operand for that, and combines them with its `own`.
fn direct(
    plan: &mut Plan<'_>,
    outgoing: impl Fn(usize) -> Option<Span>,
    own: Span,
    output: Option<Span>,
) {
    let at = plan.at;
    // The output takes one of the operands, which in place is this rank's own.
    let in_output = if output == Some(own) { at.rank } else { at.above(1) };
    let slots = plan.scratch(0, output.map_or(0, |_| (at.size - 1) * own.len));
    let operand = |rank| match output {
        Some(output) if rank == in_output => output,
        _ if rank == at.rank => own,
        _ => slots.segment(Position { rank, ..at }.below(in_output) - 1, own.len),
    };
    for batch in exchange::batches(at, WINDOW) {
        batch
            .clone()
            .for_each(|rank| outgoing(rank).into_iter().for_each(|it| plan.send(rank, it)));
        batch.filter(|_| output.is_some()).for_each(|rank| plan.receive(rank, operand(rank)));
        plan.wait();
    }
    if let Some(output) = output.filter(|output| output.len > 0) {
        let tree = Tree::new(at.size, 0);
        tree.fold(plan, 0..tree.leaves, &operand, output);
    }
}
