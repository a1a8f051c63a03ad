//! What all ranks must agree on in one collective. Only a list of counts is compared as a hash.

use std::fmt;

use super::operation::Operation;
use crate::Plain;
use crate::api::plain::{Class, Scalar};
use crate::job::card::MAX_RANKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Allgather,
    Alltoall,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgatherv,
    Alltoallv,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Split,
}

/// In the order of their discriminants.
pub const COLLECTIVES: [(Collective, &str); 16] = [
    (Collective::Barrier, "barrier"),
    (Collective::Broadcast, "broadcast"),
    (Collective::Reduce, "reduce"),
    (Collective::Allreduce, "allreduce"),
    (Collective::Allgather, "allgather"),
    (Collective::Alltoall, "alltoall"),
    (Collective::Gather, "gather"),
    (Collective::Gatherv, "gatherv"),
    (Collective::Scatter, "scatter"),
    (Collective::Scatterv, "scatterv"),
    (Collective::Allgatherv, "allgatherv"),
    (Collective::Alltoallv, "alltoallv"),
    (Collective::ReduceScatter, "reduce_scatter"),
    (Collective::Scan, "scan"),
    (Collective::ExclusiveScan, "exclusive_scan"),
    (Collective::Split, "split"),
];

impl Collective {
    pub fn name(self) -> &'static str {
        COLLECTIVES[self as usize].1
    }

    #[inline(always)]
    pub fn has_root(self) -> bool {
        use Collective::*;
        matches!(self, Broadcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    /// Whether a rank may finish it without having heard, even indirectly, from all the others.
    #[inline(always)]
    pub fn is_one_way(self) -> bool {
        self.has_root() || matches!(self, Self::Scan | Self::ExclusiveScan | Self::ReduceScatter)
    }

    /// Whether ranks send while they receive.
    pub fn is_mutual(self) -> bool {
        !self.is_one_way() || self == Self::ReduceScatter
    }

    /// Whether only the two ends of a part know its length.
    #[inline(always)]
    pub fn has_private_counts(self) -> bool {
        matches!(self, Self::Gatherv | Self::Scatterv | Self::Alltoallv)
    }

    /// Whether every rank knows the lengths of all parts, which may differ.
    #[inline(always)]
    pub fn has_common_counts(self) -> bool {
        matches!(self, Self::Allgatherv | Self::ReduceScatter)
    }

    fn reduces(self) -> bool {
        use Collective::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | Scan | ExclusiveScan)
    }
}

/// Some bits of [`Call::shape`].
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    const fn then(self, bits: u32) -> Self {
        Self { shift: self.shift + self.bits, bits }
    }

    const fn max(self) -> u64 {
        (1 << self.bits) - 1
    }

    /// A value that is too large saturates. Only an element of 256 MiB or more is.
    #[inline(always)]
    fn encode(self, value: usize) -> u64 {
        (value as u64).min(self.max()) << self.shift
    }

    #[inline(always)]
    fn decode(self, shape: u64) -> usize {
        (shape >> self.shift & self.max()) as usize
    }
}

const COLLECTIVE: Field = Field { shift: 0, bits: 4 };
const IS_VALID: Field = COLLECTIVE.then(1);
const OPERATION: Field = IS_VALID.then(3);
/// The root, or else a hash of the common counts.
const ROOT: Field = OPERATION.then(20);
const SCALAR_CLASS: Field = ROOT.then(3);
const IS_LOCATED: Field = SCALAR_CLASS.then(1);
/// The logarithm of a number's size, or of an opaque type's alignment.
const SCALAR_WIDTH: Field = IS_LOCATED.then(4);
const ELEMENT_BYTES: Field = SCALAR_WIDTH.then(28);

const _: () = assert!(MAX_RANKS <= 1 << ROOT.bits && ELEMENT_BYTES.then(0).shift == u64::BITS);

/// One rank's call of a collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    shape: u64,
    /// Elements, in one rank's block if the collective has blocks. Where counts are private it is
    /// zero, except at the start of a message, which so tells the length of its part.
    count: u64,
}

impl Call {
    /// The length of a call on the wire.
    pub const BYTES: usize = 16;
    /// All calls with bad arguments are equal: they move no data, so they leave the ranks in step.
    pub const REFUSED: Self = Self { shape: 0, count: 0 };

    #[inline(always)]
    pub fn new<T: Plain>(collective: Collective, operation: Operation) -> Self {
        let Scalar { class, width, is_located } = T::UCR_SCALAR;
        let shape = COLLECTIVE.encode(collective as usize)
            | IS_VALID.encode(1)
            | OPERATION.encode(operation as usize)
            | SCALAR_CLASS.encode(class as usize)
            | IS_LOCATED.encode(is_located.into())
            | SCALAR_WIDTH.encode(width.ilog2() as usize)
            | ELEMENT_BYTES.encode(size_of::<T>());
        Self { shape, count: 0 }
    }

    #[inline(always)]
    pub fn with_count(self, count: usize) -> Self {
        Self { count: count as u64, ..self }
    }

    #[inline(always)]
    pub fn with_root(self, root: usize) -> Self {
        Self { shape: self.shape | ROOT.encode(root), ..self }
    }

    #[inline]
    pub fn with_common_counts(self, counts: &[usize]) -> Self {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix =
            |hash: u64, &count| (hash.rotate_left(29) ^ count as u64).wrapping_mul(GOLDEN_RATIO);
        self.with_root((counts.iter().fold(1, mix) >> (u64::BITS - ROOT.bits)) as usize)
    }

    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.count) << u64::BITS | u128::from(self.shape)).to_le_bytes()
    }

    #[inline(always)]
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { shape: both as u64, count: (both >> u64::BITS) as u64 }
    }

    #[inline(always)]
    pub fn collective(self) -> Collective {
        COLLECTIVES[COLLECTIVE.decode(self.shape)].0
    }

    pub fn name(self) -> &'static str {
        if IS_VALID.decode(self.shape) == 0 { "a refused call" } else { self.collective().name() }
    }

    pub fn root(self) -> Option<usize> {
        self.collective().has_root().then(|| ROOT.decode(self.shape))
    }

    pub fn count(self) -> u64 {
        self.count
    }

    fn element(self) -> String {
        let (width, bytes) =
            (1 << SCALAR_WIDTH.decode(self.shape), ELEMENT_BYTES.decode(self.shape));
        let Some(letters) = Class::letters(SCALAR_CLASS.decode(self.shape)) else {
            return format!("a custom type (size {bytes}, alignment {width})");
        };
        let (number, size) = match (IS_LOCATED.decode(self.shape), 8 * width) {
            (0, bits) => (format!("{letters}{bits}"), width),
            (_, bits) => (format!("Located<{letters}{bits}>"), width + size_of::<u64>()),
        };
        if bytes == size { number } else { format!("[{number}; {}]", bytes / size) }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        f.write_str(self.name())?;
        let (collective, count, element) = (self.collective(), self.count, self.element());
        match collective {
            Barrier | Split => return Ok(()),
            Gatherv | Scatterv | Alltoallv => write!(f, " of {element}"),
            Allgatherv | ReduceScatter => write!(f, " of {count} x {element} in all"),
            Allgather | Alltoall | Gather | Scatter => {
                write!(f, " of {count} x {element} per rank")
            }
            _ => write!(f, " of {count} x {element}"),
        }?;
        if collective.reduces() {
            write!(f, " with {}", Operation::describe(OPERATION.decode(self.shape)))?;
        }
        let way = if matches!(collective, Reduce | Gather | Gatherv) { "to" } else { "from" };
        self.root().map_or(Ok(()), |root| write!(f, " {way} root {root}"))
    }
}
