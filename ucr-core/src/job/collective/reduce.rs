//! Reduce and allreduce.
//!
//! Every algorithm here groups the operands by the same [`Tree`], which is why all give the same
//! floating-point bits.

use std::ops::Range;

use super::link::Link;
use super::operation::{Reduce, fold};
use super::{Scratch, distances};
use crate::{Plain, Result};

/// Up to this many bytes, fewer steps matter more than less data.
const DOUBLING_BYTES: usize = 4096;
/// Long vectors go in segments, so that what arrives is still in the cache when it is combined and
/// sent on, and so that the scratch memory is bounded.
const SEGMENT_BYTES: usize = 512 << 10;

/// The lowest ranks pair up, so that a power of two of leaves remains. Neighbouring leaves combine
/// first, then neighbouring results, and so on.
#[derive(Clone, Copy)]
struct Tree {
    leaves: usize,
    pairs: usize,
    /// Speaks for its pair, if it is in one; any other pair has its lower rank do so.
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

/// A rank's running result. It starts as the input and moves to `output` with the first operand,
/// which is received there: that saves a copy, and two ranks need no scratch memory.
struct Partial<'a, T, R> {
    link: &'a Link<'a>,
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
    #[inline]
    fn absorb(
        &mut self,
        peer: usize,
        keep: Range<usize>,
        give: Option<Range<usize>>,
        spare: &mut [T],
    ) -> Result<()> {
        let link = self.link;
        let trade = |outgoing: &[T], incoming: &mut [T]| match give {
            Some(give) => link.exchange(peer, &outgoing[give], peer, incoming),
            None => link.recv(peer, incoming),
        };
        if let Some(input) = self.input.take() {
            let kept = &mut self.output[keep.clone()];
            trade(input, kept)?;
            fold(self.operation, kept, &input[keep], peer < link.rank);
        } else {
            let incoming = &mut spare[..keep.len()];
            trade(self.output, incoming)?;
            fold(self.operation, &mut self.output[keep], incoming, link.rank < peer);
        }
        Ok(())
    }

    /// Recursive doubling: partners swap everything.
    #[inline]
    fn double(&mut self, tree: Tree, leaf: usize, spare: &mut [T]) -> Result<()> {
        let all = 0..self.output.len();
        distances(tree.leaves).try_for_each(|distance| {
            self.absorb(tree.speaker(leaf ^ distance), all.clone(), Some(all.clone()), spare)
        })
    }

    /// Rabenseifner's method: partners each reduce one half of `range`, recursively, and then swap
    /// the results.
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
        let middle = range.start + range.len() / 2;
        let (low, high) = (range.start..middle, middle..range.end);
        let (keep, give) = if keeps_low { (low, high) } else { (high, low) };
        self.absorb(peer, keep.clone(), Some(give), spare)?;
        self.halve((tree, leaf), 2 * distance, keep, spare)?;
        let (low, high) = self.output[range.clone()].split_at_mut(middle - range.start);
        let (kept, given) = if keeps_low { (low, high) } else { (high, low) };
        self.link.exchange(peer, kept, peer, given)
    }
}

#[inline]
fn segment_len<T>() -> usize {
    (SEGMENT_BYTES / size_of::<T>().max(1)).max(1)
}

#[inline]
pub fn allreduce<T: Plain>(
    link: &Link<'_>,
    scratch: &mut Scratch,
    input: &[T],
    output: &mut [T],
    operation: &impl Reduce<T>,
) -> Result<()> {
    if link.size == 1 {
        output.copy_from_slice(input);
        return Ok(());
    }
    let tree = Tree::new(link.size, 0);
    let (leaf, mate) = (tree.leaf_of(link.rank), tree.mate(link.rank));
    let segment = segment_len::<T>();
    let spare = if link.size > 2 { scratch.take(input.len().min(segment)) } else { &mut [] };
    for (input, output) in input.chunks(segment).zip(output.chunks_mut(segment)) {
        if let Some(mate) = mate.filter(|&mate| mate == tree.speaker(leaf)) {
            link.send(mate, input)?;
            link.recv(mate, output)?;
            continue;
        }
        let mut partial = Partial { link, operation, input: Some(input), output };
        if let Some(mate) = mate {
            partial.absorb(mate, 0..input.len(), None, spare)?;
        }
        if size_of_val(input) <= DOUBLING_BYTES {
            partial.double(tree, leaf, spare)?;
        } else {
            partial.halve((tree, leaf), 1, 0..input.len(), spare)?;
        }
        if let Some(mate) = mate {
            link.send(mate, partial.value())?;
        }
    }
    Ok(())
}

/// A binomial tree. Segments follow each other up it, so its levels work at the same time.
pub fn reduce<T: Plain>(
    link: &Link<'_>,
    scratch: &mut Scratch,
    root: usize,
    input: &[T],
    output: &mut [T],
    operation: &impl Reduce<T>,
) -> Result<()> {
    if link.size == 1 {
        output.copy_from_slice(input);
        return Ok(());
    }
    let tree = Tree::new(link.size, root);
    let (leaf, root_leaf) = (tree.leaf_of(link.rank), tree.leaf_of(root));
    // At each level, the partner whose bit agrees with the root's goes on.
    let mate = tree.mate(link.rank).map(|mate| (mate, tree.speaker(leaf) == link.rank));
    let level = |bit| (tree.speaker(leaf ^ bit), (leaf ^ root_leaf) & bit == 0);
    let segment = segment_len::<T>().min(input.len().max(1));
    let (spare, own) = scratch.take(2 * segment).split_at_mut(segment);
    for (index, input) in input.chunks(segment).enumerate() {
        let output = if link.rank == root { &mut output[index * segment..] } else { &mut *own };
        let output = &mut output[..input.len()];
        let mut partial = Partial { link, operation, input: Some(input), output };
        for (peer, goes_on) in mate.into_iter().chain(distances(tree.leaves).map(level)) {
            if !goes_on {
                link.send(peer, partial.value())?;
                break;
            }
            partial.absorb(peer, 0..input.len(), None, spare)?;
        }
    }
    Ok(())
}
