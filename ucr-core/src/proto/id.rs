//! Names for workers, peers, operations and tag spaces.

/// Names a worker among all processes. Random, and no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

/// Names an [`Endpoint`](crate::Endpoint) within its worker. A later connection gets another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(crate) u64);

impl PeerId {
    /// Stands for every peer in a filter, and for none in an operation.
    pub(crate) const ANY: Self = Self(u64::MAX);
    /// The low bits index the table of peers; a serial number fills the rest of [`Self::BITS`].
    pub(crate) const INDEX_BITS: u32 = 24;
    pub(crate) const BITS: u32 = 60;

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        (self.0 & ((1 << Self::INDEX_BITS) - 1)) as usize
    }
}

/// An index into the table of operations, under a count of that entry's uses. Peers echo it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(pub u64);

impl OpId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Keeps the library's own messages apart from the application's, which has all 64 bits of a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Space {
    User,
    Collective,
    Stream,
    /// Active messages, which go to a handler instead of a receive.
    Active,
}

impl Space {
    pub const COUNT: usize = 4;

    /// Its queues. Nothing is ever posted in the space of active messages.
    #[inline(always)]
    pub fn index(self) -> usize {
        self as usize
    }

    #[inline(always)]
    pub fn from_bits(bits: u8) -> Self {
        match bits & 3 {
            0 => Self::User,
            1 => Self::Collective,
            2 => Self::Stream,
            _ => Self::Active,
        }
    }
}
