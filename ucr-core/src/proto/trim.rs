//! Giving back the room that a burst has left in a table.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use slab::Slab;

/// A table keeps room for this many entries until the next sweep. Any more goes back at once.
pub const UNTIL_SWEEP: usize = 1 << 15;
/// A sweep leaves a table that is in use this much, so that steady traffic allocates nothing.
pub const IN_USE: usize = 256;

pub trait Trim {
    /// Frees spare room if there is room for more than `kept` entries, and most of it is spare.
    fn trim(&mut self, kept: usize);
}

macro_rules! trim_by_shrinking {
    ($([$($parameter:tt)*] $table:ty,)*) => {$(
        impl<$($parameter)*> Trim for $table {
            #[inline]
            fn trim(&mut self, kept: usize) {
                if self.capacity() > kept && self.len() <= self.capacity() / 4 {
                    self.shrink_to(2 * self.len());
                }
            }
        }
    )*};
}

trim_by_shrinking! {
    [T] Vec<T>,
    [T] VecDeque<T>,
    [K: Eq + Hash, V, S: BuildHasher] HashMap<K, V, S>,
}

/// Its entries cannot move, so it has to be empty.
impl<T> Trim for Slab<T> {
    #[inline]
    fn trim(&mut self, kept: usize) {
        if self.capacity() > kept && self.is_empty() {
            *self = Self::new();
        }
    }
}
