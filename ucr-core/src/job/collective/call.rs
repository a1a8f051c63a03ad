//! What all ranks must agree on in one collective. It is compared in full, never as a hash.

use std::fmt;

use super::operation::Operation;
use crate::Plain;
use crate::api::plain::Scalar;
use crate::job::card::MAX_RANKS;

#[derive(Clone, Copy)]
pub enum Collective {
    Barrier = 1,
    Broadcast,
    Reduce,
    Allreduce,
    Allgather,
    Alltoall,
}

/// By [`Collective`]. Zero stands for a call that was refused.
const NAMES: [&str; 7] =
    ["a refused call", "barrier", "broadcast", "reduce", "allreduce", "allgather", "alltoall"];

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

    /// A value that is too large saturates. Only an element of 4 GiB or more is.
    #[inline(always)]
    fn encode(self, value: usize) -> u64 {
        (value as u64).min(self.max()) << self.shift
    }

    #[inline(always)]
    fn decode(self, shape: u64) -> usize {
        (shape >> self.shift & self.max()) as usize
    }
}

const COLLECTIVE: Field = Field { shift: 0, bits: 3 };
const OPERATION: Field = COLLECTIVE.then(3);
const ROOT: Field = OPERATION.then(20);
/// Unsigned, signed, float or opaque.
const SCALAR_CLASS: Field = ROOT.then(2);
/// The logarithm of a number's size, or of an opaque type's alignment.
const SCALAR_WIDTH: Field = SCALAR_CLASS.then(4);
const ELEMENT_BYTES: Field = SCALAR_WIDTH.then(32);

const _: () = assert!(MAX_RANKS <= 1 << ROOT.bits && ELEMENT_BYTES.then(0).shift == u64::BITS);

/// One rank's call of a collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    shape: u64,
    /// Elements, in one rank's block if the collective has blocks.
    count: u64,
}

impl Call {
    /// The length of a call on the wire.
    pub const BYTES: usize = 16;
    /// All calls with bad arguments are equal: they move no data, so they leave the ranks in step.
    pub const REFUSED: Self = Self { shape: 0, count: 0 };
    pub const BARRIER: Self = Self { shape: Collective::Barrier as u64, count: 0 };

    #[inline(always)]
    pub fn new<T: Plain>(collective: Collective, count: usize) -> Self {
        let (class, width) = match T::UCR_SCALAR {
            Scalar::Unsigned { size } => (0, size),
            Scalar::Signed { size } => (1, size),
            Scalar::Float { size } => (2, size),
            Scalar::Opaque { align } => (3, align),
        };
        let shape = COLLECTIVE.encode(collective as usize)
            | SCALAR_CLASS.encode(class)
            | SCALAR_WIDTH.encode(width.ilog2() as usize)
            | ELEMENT_BYTES.encode(size_of::<T>());
        Self { shape, count: count as u64 }
    }

    #[inline(always)]
    pub fn with_root(self, root: usize) -> Self {
        Self { shape: self.shape | ROOT.encode(root), ..self }
    }

    #[inline(always)]
    pub fn with_operation(self, operation: Operation) -> Self {
        Self { shape: self.shape | OPERATION.encode(operation as usize), ..self }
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

    pub fn name(self) -> &'static str {
        NAMES.get(COLLECTIVE.decode(self.shape)).unwrap_or(&"an unknown collective")
    }

    #[inline(always)]
    fn is(self, collective: Collective) -> bool {
        COLLECTIVE.decode(self.shape) == collective as usize
    }

    /// Whether a rank may finish it without having heard, even indirectly, from all the others.
    #[inline(always)]
    pub fn has_root(self) -> bool {
        self.is(Collective::Broadcast) || self.is(Collective::Reduce)
    }

    pub fn root(self) -> usize {
        ROOT.decode(self.shape)
    }

    fn element(self) -> String {
        let (width, bytes) =
            (1 << SCALAR_WIDTH.decode(self.shape), ELEMENT_BYTES.decode(self.shape));
        match ["u", "i", "f"].get(SCALAR_CLASS.decode(self.shape)) {
            Some(letter) if bytes == width => format!("{letter}{}", 8 * width),
            Some(letter) => format!("[{letter}{}; {}]", 8 * width, bytes / width),
            None => format!("a custom type (size {bytes}, alignment {width})"),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if *self == Self::REFUSED || *self == Self::BARRIER {
            return Ok(());
        }
        write!(f, " of {} x {}", self.count, self.element())?;
        if self.is(Collective::Allgather) || self.is(Collective::Alltoall) {
            f.write_str(" per rank")?;
        }
        if self.is(Collective::Reduce) || self.is(Collective::Allreduce) {
            write!(f, " with {}", Operation::describe(OPERATION.decode(self.shape)))?;
        }
        if self.has_root() {
            let way = if self.is(Collective::Reduce) { "to" } else { "from" };
            write!(f, " {way} root {}", self.root())?;
        }
        Ok(())
    }
}
