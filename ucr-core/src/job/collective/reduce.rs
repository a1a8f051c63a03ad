//! Reduce and allreduce.
//!
//! Every algorithm here groups the operands by the same [`Tree`], which is why all give the same
//! floating-point bits, and overflow for the same input.

use std::ops::Range;

use super::communicator::Execution;
use super::operation::Reduce;
use super::{Scratch, distances, fold};
use crate::{Plain, Result};

/// Up to this many bytes, fewer steps matter more than less data.
const DOUBLING_BYTES: usize = 4096;
/// Long vectors go in segments, so that what arrives is still in the cache when it is combined and
/// sent on, and so that the scratch memory is bounded.
const SEGMENT_BYTES: usize = 512 << 10;
/// Two ranks that share memory do better with halves that are sent eagerly and fit a core's own
/// cache. With more ranks or a network, the further steps would cost more.
const PAIR_SEGMENT_BYTES: usize = 128 << 10;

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
    #[inline]
    fn new(size: usize, root: usize) -> Self {
        let leaves = 1 << size.ilog2();
        Self { leaves, pairs: size - leaves, root }
    }

    #[inline]
    fn leaf_of(self, rank: usize) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    #[inline]
    fn speaker(self, leaf: usize) -> usize {
        match leaf {
            _ if leaf >= self.pairs => leaf + self.pairs,
            _ if leaf == self.root / 2 => self.root,
            _ => 2 * leaf,
        }
    }

    #[inline]
    fn mate(self, rank: usize) -> Option<usize> {
        (rank < 2 * self.pairs).then_some(rank ^ 1)
    }
}

/// The ranks that this one may exchange with in a reduction to `root`, which is 0 in allreduce.
pub fn partners(execution: &Execution<'_>, root: usize) -> impl Iterator<Item = usize> + use<> {
    let tree = Tree::new(execution.size, root);
    let leaf = tree.leaf_of(execution.rank);
    distances(tree.leaves).map(move |bit| tree.speaker(leaf ^ bit)).chain(tree.mate(execution.rank))
}

/// A rank's running result. It starts as the input and moves to `output` with the first operand,
/// which is received there if it can be: that saves a copy, and two ranks need no scratch memory.
struct Partial<'a, T, R> {
    execution: &'a Execution<'a>,
    operation: &'a R,
    input: Option<&'a [T]>,
    output: &'a mut [T],
}

impl<T: Plain, R: Reduce<T>> Partial<'_, T, R> {
    #[inline]
    fn value(&self) -> &[T] {
        self.input.unwrap_or(self.output)
    }

    /// Combines `keep` with `peer`'s same range, and meanwhile sends it `give`.
    #[inline(always)]
    fn absorb(
        &mut self,
        peer: usize,
        keep: Range<usize>,
        give: Option<Range<usize>>,
        spare: &mut [T],
    ) -> Result<()> {
        let (execution, operation) = (self.execution, self.operation);
        let trade = |outgoing: &[T], incoming: &mut [T]| match give {
            Some(give) => execution.exchange(peer, &outgoing[give], peer, incoming),
            None => execution.recv(peer, incoming),
        };
        let (is_lower, is_built_in) = (execution.rank < peer, fold::is_built_in::<T, R>());
        let overflowed = match self.input.take() {
            Some(input) if is_built_in || !is_lower => {
                let kept = &mut self.output[keep.clone()];
                trade(input, kept)?;
                if is_lower {
                    fold::into_higher(operation, &input[keep], kept)
                } else {
                    fold::into_lower(operation, kept, &input[keep])
                }
            }
            input => {
                let incoming = &mut spare[..keep.len()];
                trade(input.unwrap_or(self.output), incoming)?;
                let kept = &mut self.output[keep.clone()];
                if let Some(input) = input {
                    kept.copy_from_slice(&input[keep]);
                }
                if is_lower {
                    fold::into_lower(operation, kept, incoming)
                } else if is_built_in {
                    fold::into_higher(operation, incoming, kept)
                } else {
                    let overflowed = fold::into_lower(operation, incoming, kept);
                    kept.copy_from_slice(incoming);
                    overflowed
                }
            }
        };
        if overflowed {
            execution.mark_overflow();
        }
        Ok(())
    }

    /// Recursive doubling: partners swap everything, and both compute the same.
    #[inline(always)]
    fn double(&mut self, tree: Tree, leaf: usize, spare: &mut [T]) -> Result<()> {
        let (all, mut distance) = (0..self.output.len(), 1);
        while distance < tree.leaves {
            self.absorb(tree.speaker(leaf ^ distance), all.clone(), Some(all.clone()), spare)?;
            distance *= 2;
        }
        Ok(())
    }

    /// Rabenseifner's method: partners each reduce one half of `range`, recursively, and then swap
    /// the results. Each element of the result is computed by one rank alone.
    fn halve(
        &mut self,
        (tree, leaf): (Tree, usize),
        distance: usize,
        range: Range<usize>,
        spare: &mut [T],
    ) -> Result<()> {
        if distance == tree.leaves {
            return Ok(());
        }
        let (peer, keeps_low) = (tree.speaker(leaf ^ distance), leaf & distance == 0);
        let half = range.len().div_ceil(2).next_multiple_of(fold::block_len::<T, R>());
        let middle = range.start + half.min(range.len());
        let (low, high) = (range.start..middle, middle..range.end);
        let (keep, give) = if keeps_low { (low, high) } else { (high, low) };
        self.absorb(peer, keep.clone(), Some(give), spare)?;
        self.halve((tree, leaf), 2 * distance, keep, spare)?;
        let (low, high) = self.output[range.clone()].split_at_mut(middle - range.start);
        let (kept, given) = if keeps_low { (low, high) } else { (high, low) };
        self.execution.exchange(peer, kept, peer, given)
    }
}

#[inline(always)]
fn segment_len<T: Plain, R>(bytes: usize) -> usize {
    (bytes / size_of::<T>().max(1)).max(1).next_multiple_of(fold::block_len::<T, R>())
}

/// The segments of `len` elements. An empty vector has one, whose messages let ranks compare calls.
fn segments<T: Plain, R>(len: usize, bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let segment = segment_len::<T, R>(bytes);
    (0..len.max(1)).step_by(segment).map(move |start| start..start + segment.min(len - start))
}

#[inline(always)]
pub fn allreduce<T: Plain, R: Reduce<T>>(
    execution: &Execution<'_>,
    scratch: &mut Scratch,
    input: &[T],
    output: &mut [T],
    operation: &R,
) -> Result<()> {
    let doubles = size_of_val(input) <= DOUBLING_BYTES && fold::is_reproducible::<T, R>();
    if execution.size == 2 && doubles && fold::is_built_in::<T, R>() {
        // With a single step, working out the tree would be a good part of the time.
        let mut partial = Partial { execution, operation, input: Some(input), output };
        return partial.absorb(execution.rank ^ 1, 0..input.len(), Some(0..input.len()), &mut []);
    } else if execution.size == 1 {
        output.copy_from_slice(input);
        return Ok(());
    }
    let needs_spare = execution.size > 2 || !fold::is_built_in::<T, R>();
    let spare = if needs_spare {
        scratch.take(input.len().min(segment_len::<T, R>(SEGMENT_BYTES)))
    } else {
        &mut []
    };
    if doubles {
        return allreduce_segment::<T, R, true>(execution, input, output, spare, operation);
    }
    allreduce_by_halving(execution, input, output, spare, operation)
}

#[inline(never)]
fn allreduce_by_halving<T: Plain, R: Reduce<T>>(
    execution: &Execution<'_>,
    input: &[T],
    output: &mut [T],
    spare: &mut [T],
    operation: &R,
) -> Result<()> {
    let is_local_pair = execution.size == 2 && execution.shares_memory(execution.rank ^ 1)?;
    let bytes = if is_local_pair { PAIR_SEGMENT_BYTES } else { SEGMENT_BYTES };
    segments::<T, R>(input.len(), bytes).try_for_each(|segment| {
        let (input, output) = (&input[segment.clone()], &mut output[segment]);
        allreduce_segment::<T, R, false>(execution, input, output, spare, operation)
    })
}

#[inline(always)]
fn allreduce_segment<T: Plain, R: Reduce<T>, const DOUBLING: bool>(
    execution: &Execution<'_>,
    input: &[T],
    output: &mut [T],
    spare: &mut [T],
    operation: &R,
) -> Result<()> {
    let tree = Tree::new(execution.size, 0);
    let (leaf, mate) = (tree.leaf_of(execution.rank), tree.mate(execution.rank));
    if let Some(mate) = mate.filter(|&mate| mate == tree.speaker(leaf)) {
        execution.send(mate, input)?;
        return execution.recv(mate, output);
    }
    let mut partial = Partial { execution, operation, input: Some(input), output };
    if let Some(mate) = mate {
        partial.absorb(mate, 0..input.len(), None, spare)?;
    }
    if DOUBLING {
        partial.double(tree, leaf, spare)?;
    } else {
        partial.halve((tree, leaf), 1, 0..input.len(), spare)?;
    }
    mate.map_or(Ok(()), |mate| execution.send(mate, partial.value()))
}

/// A binomial tree. Segments follow each other up it, so its levels work at the same time.
pub fn reduce<T: Plain, R: Reduce<T>>(
    execution: &Execution<'_>,
    scratch: &mut Scratch,
    root: usize,
    input: &[T],
    output: &mut [T],
    operation: &R,
) -> Result<()> {
    if execution.size == 1 {
        output.copy_from_slice(input);
        return Ok(());
    }
    let tree = Tree::new(execution.size, root);
    let (leaf, root_leaf) = (tree.leaf_of(execution.rank), tree.leaf_of(root));
    // At each level, the partner whose bit agrees with the root's goes on.
    let mate = tree.mate(execution.rank).map(|mate| (mate, tree.speaker(leaf) == execution.rank));
    let level = |bit| (tree.speaker(leaf ^ bit), (leaf ^ root_leaf) & bit == 0);
    let longest = segment_len::<T, R>(SEGMENT_BYTES).min(input.len());
    let (spare, own) = scratch.take(2 * longest).split_at_mut(longest);
    for segment in segments::<T, R>(input.len(), SEGMENT_BYTES) {
        let input = &input[segment.clone()];
        let output =
            if execution.rank == root { &mut output[segment] } else { &mut own[..input.len()] };
        let mut partial = Partial { execution, operation, input: Some(input), output };
        for (peer, goes_on) in mate.into_iter().chain(distances(tree.leaves).map(level)) {
            if !goes_on {
                execution.send(peer, partial.value())?;
                break;
            }
            partial.absorb(peer, 0..input.len(), None, spare)?;
        }
    }
    Ok(())
}
