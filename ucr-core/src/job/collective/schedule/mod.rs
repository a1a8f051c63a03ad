//! The algorithms. Each writes down what one rank does in one call, as a list of steps.
//!
//! A schedule names ranks and parts of buffers, and nothing else. So one executor serves all
//! collectives, blocking or not, and a test can play any number of ranks against each other.

mod exchange;
mod gather;
mod reduce;
mod scan;
mod spread;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::arguments::Arguments;
use super::call::Collective;

pub use self::reduce::partners;

/// How many ranks a rank exchanges with at once, which bounds the requests and the scratch memory. In a
/// [star](Position::is_star) it may exchange with all.
const WINDOW: usize = 16;
const FLAT_RANKS: usize = 8;
/// What a rank of a [star](Position::is_star) gets at most if the group is flat, and if it is larger.
const FLAT_STAR_BYTES: usize = 512;
const STAR_BYTES: usize = 4096;
/// On more CPUs than this, a star's centre would keep the others waiting longer than further rounds do.
const STAR_CPUS: usize = 16;
/// The centre has a connection to each rank.
const STAR_RANKS: usize = 256;

/// A whole word, since a span with padding is copied in odd pieces, and reading those back stalls the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Area {
    /// Only ever read. A call that works in place has none.
    Input,
    Output,
    Scratch,
}

/// Adjacent elements of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { area: Area::Scratch, start: 0, len: 0 };

    /// Every span is made by this from a whole area, so none reaches beyond its buffer.
    #[inline]
    fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// The segment with this index, which is empty beyond the last.
    #[inline]
    fn segment(self, index: usize, len: usize) -> Self {
        let bound = |index: usize| (index * len).min(self.len);
        self.part(bound(index)..bound(index + 1))
    }

    /// An empty span has one segment, whose message lets the ranks compare their calls.
    #[inline]
    fn segments(self, len: usize) -> Range<usize> {
        0..self.len.div_ceil(len).max(1)
    }
}

/// One message to or from a rank.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub rank: usize,
    pub data: Span,
    /// The length of the whole part, if `data` is a segment of one.
    pub whole: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Starts a send. In each round the sends come before the receives, since a receive may block.
    Send(Transfer),
    Receive(Transfer),
    /// Ends a round, by waiting for its transfers. The last round needs none.
    Wait,
    /// The spans have one length, and do not overlap.
    Copy {
        from: Span,
        to: Span,
    },
    /// The spans have one length, and any two are the same or do not overlap.
    Fold {
        lower: Span,
        higher: Span,
        into: Span,
        is_for_others: bool,
    },
}

/// What the algorithms know of a group. All but the rank is the same for all of its members.
#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub size: usize,
    pub is_one_node: bool,
    /// How many ranks take turns on each CPU of that node. It is 1 if there are several nodes.
    pub ranks_per_cpu: usize,
}

impl Position {
    /// Whether the ranks are on one node, and take turns on its CPUs.
    #[inline]
    pub fn is_crowded(self) -> bool {
        self.ranks_per_cpu > 1
    }

    /// Whether every rank talks to every other directly. Among a few ranks of one node a message costs
    /// less than a further round does, and far less if they have to take turns on the CPUs.
    #[inline]
    pub fn is_flat(self) -> bool {
        self.is_one_node && self.size <= FLAT_RANKS
    }

    /// Whether short data passes through rank 0. That takes two rounds and the fewest messages, and
    /// ranks that take turns pay for each other's messages, and with a turn of all for each round.
    #[inline]
    pub fn is_star(self) -> bool {
        let most = (STAR_CPUS * self.ranks_per_cpu).min(STAR_RANKS);
        self.is_crowded() && (3..=most).contains(&self.size)
    }

    /// The rank `distance` above this one, around the ring. `distance` is at most the size.
    #[inline]
    pub fn above(self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank < self.size { rank } else { rank - self.size }
    }

    #[inline]
    pub fn below(self, distance: usize) -> usize {
        self.above(self.size - distance)
    }
}

/// The powers of two below `size`, rising.
pub fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}

/// A buffer that has one part for each rank, end to end.
#[derive(Clone, Copy)]
struct Parts<'a> {
    whole: Span,
    /// Where each part starts and the last ends, unless all have the length `block`.
    bounds: &'a [usize],
    block: usize,
}

impl<'a> Parts<'a> {
    #[inline]
    fn equal(whole: Span, size: usize) -> Self {
        Self { whole, bounds: &[], block: whole.len / size }
    }

    /// Without counts the parts are equal.
    #[inline]
    fn new(whole: Span, size: usize, counts: &[usize], bounds: &'a mut Vec<usize>) -> Self {
        if counts.is_empty() {
            return Self::equal(whole, size);
        }
        let mut end = 0;
        bounds.clear();
        bounds.push(0);
        bounds.extend(counts.iter().map(|count| {
            end += count;
            end
        }));
        Self { whole, bounds, block: 0 }
    }

    #[inline]
    fn range(self, ranks: Range<usize>) -> Span {
        let bound = |rank| self.bounds.get(rank).copied().unwrap_or(rank * self.block);
        self.whole.part(bound(ranks.start)..bound(ranks.end))
    }

    #[inline]
    fn of(self, rank: usize) -> Span {
        self.range(rank..rank + 1)
    }
}

/// Its memory serves call after call.
#[derive(Default)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// In elements.
    pub scratch_len: usize,
    bounds: [Vec<usize>; 2],
}

impl Schedule {
    /// The arguments must have passed their check.
    pub fn build(&mut self, at: Position, arguments: &Arguments<'_>) {
        let Arguments { mut signature, mut sent, mut counts } = *arguments;
        if signature.element_bytes == 0 {
            // There is nothing to move, and the lengths may be too large to calculate with.
            (signature.input_len, signature.output_len, sent, counts) = (None, 0, &[], &[]);
        }
        let Self { steps, scratch_len, bounds: [in_bounds, out_bounds] } = self;
        *scratch_len = 0;
        steps.clear();
        let plan = &mut Plan {
            at,
            steps,
            scratch_len,
            reserved: 0,
            element_bytes: signature.element_bytes,
            cut: signature.block_len(),
            is_reproducible: signature.is_reproducible(),
        };
        let (root, is_root) = (signature.root, signature.root == at.rank);
        let output = Span { area: Area::Output, start: 0, len: signature.output_len };
        let apart = signature.input_len.map(|len| Span { area: Area::Input, start: 0, len });
        let input = apart.unwrap_or(output);
        // In place, a rank's own part is where it belongs in the whole.
        let own = |parts: Parts, buffer| if apart.is_some() { buffer } else { parts.of(at.rank) };
        let outgoing = |bounds| Parts::new(input, at.size, sent, bounds);
        let incoming = |bounds| Parts::new(output, at.size, counts, bounds);
        match signature.collective() {
            Collective::Barrier => spread::barrier(plan),
            Collective::Broadcast => spread::broadcast(plan, root, output),
            Collective::Reduce => reduce::reduce(plan, root, input, output),
            Collective::Allreduce => reduce::allreduce(plan, input, output),
            Collective::ReduceScatter => {
                let parts = outgoing(in_bounds);
                reduce::reduce_scatter(plan, parts, own(parts, output));
            }
            Collective::Scan => scan::scan(plan, input, output, true),
            Collective::ExclusiveScan => scan::scan(plan, input, output, false),
            Collective::Allgather | Collective::Allgatherv | Collective::Split => {
                let parts = incoming(out_bounds);
                spread::allgather(plan, own(parts, input), parts);
            }
            Collective::Alltoall => {
                exchange::alltoall(plan, outgoing(in_bounds), incoming(out_bounds))
            }
            Collective::Alltoallv => {
                exchange::alltoallv(plan, outgoing(in_bounds), incoming(out_bounds))
            }
            kind @ (Collective::Gather | Collective::Gatherv) => {
                let parts = is_root.then(|| incoming(out_bounds));
                let own = parts.map_or(input, |parts| own(parts, input));
                gather::gather(plan, root, own, parts, kind == Collective::Gather);
            }
            kind @ (Collective::Scatter | Collective::Scatterv) => {
                let parts = is_root.then(|| outgoing(in_bounds));
                let own = parts.map_or(output, |parts| own(parts, output));
                gather::scatter(plan, root, own, parts, kind == Collective::Scatter);
            }
        }
    }
}

/// A schedule that is being written.
struct Plan<'a> {
    at: Position,
    steps: &'a mut Vec<Step>,
    scratch_len: &'a mut usize,
    /// The elements at the start of the scratch memory that an enclosing algorithm uses.
    reserved: usize,
    element_bytes: usize,
    /// A vector that is reduced may be cut only at multiples of this many elements.
    cut: usize,
    /// Whether two ranks get the same bits from the same operands.
    is_reproducible: bool,
}

impl Plan<'_> {
    #[inline]
    fn bytes(&self, span: Span) -> usize {
        span.len * self.element_bytes
    }

    /// Whether this much data is to pass through rank 0.
    #[inline]
    fn fits_star(&self, span: Span) -> bool {
        let most = if self.at.is_flat() { FLAT_STAR_BYTES } else { STAR_BYTES };
        self.at.is_star() && self.bytes(span) <= most
    }

    /// The length of a segment of about this many bytes.
    #[inline]
    fn segment_len(&self, bytes: usize) -> usize {
        (bytes / self.element_bytes.max(1)).max(1).next_multiple_of(self.cut)
    }

    /// The slot with this index, of slots of `len` elements.
    #[inline]
    fn scratch(&mut self, index: usize, len: usize) -> Span {
        let start = self.reserved + index * len;
        *self.scratch_len = (start + len).max(*self.scratch_len);
        Span { area: Area::Scratch, start, len }
    }

    #[inline]
    fn send(&mut self, rank: usize, data: Span) {
        self.steps.push(Step::Send(Transfer { rank, data, whole: data.len }));
    }

    #[inline]
    fn receive(&mut self, rank: usize, data: Span) {
        self.steps.push(Step::Receive(Transfer { rank, data, whole: data.len }));
    }

    #[inline]
    fn wait(&mut self) {
        self.steps.push(Step::Wait);
    }

    /// A whole round of one send and one receive.
    #[inline]
    fn exchange(&mut self, to: usize, outgoing: Span, from: usize, incoming: Span) {
        self.send(to, outgoing);
        self.receive(from, incoming);
        self.wait();
    }

    #[inline]
    fn copy(&mut self, from: Span, to: Span) {
        assert!(from.len == to.len);
        if from != to && from.len > 0 {
            self.steps.push(Step::Copy { from, to });
        }
    }

    #[inline]
    fn fold(&mut self, lower: Span, higher: Span, into: Span) {
        self.fold_for(false, lower, higher, into);
    }

    /// If the result is only for other ranks, its overflow does not fail this one.
    #[inline]
    fn fold_for(&mut self, is_for_others: bool, lower: Span, higher: Span, into: Span) {
        assert!(lower.len == into.len && higher.len == into.len);
        self.steps.push(Step::Fold { lower, higher, into, is_for_others });
    }
}
