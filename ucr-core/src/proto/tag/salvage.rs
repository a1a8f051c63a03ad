//! Keeping a message that a receive had matched and has given back.
//!
//! The message returns to its place among the held ones at once, even while its transfer goes on. An
//! operation of the library's own, the *keeper*, ends with its bytes or its error, and passes them on
//! to the next receive, the *heir*.

use std::any::Any;

use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{Op, Ops, Product, Stage};
use crate::{Plain, allocation};

/// A vector that a message is received into. It need not count the message's bytes in its length.
pub struct Items<T: Plain>(pub Vec<T>);

// SAFETY: a `Plain` value is nothing but its bytes.
unsafe impl<T: Plain> Send for Items<T> {}

/// The bytes of a message, or as many as its first receive had room for.
pub struct Kept {
    /// The [`Items`] that hold them.
    owner: Product,
    memory: Memory,
    /// A receive that has been given this many of them already.
    passed: Option<(OpId, usize)>,
}

impl<T: Plain> From<Vec<T>> for Kept {
    fn from(mut items: Vec<T>) -> Self {
        // SAFETY: the vector stays beside the memory, and is not used in any other way meanwhile.
        let memory = unsafe { Memory::new(items.as_mut_ptr().cast(), size_of_val(&items[..])) };
        Self { owner: Box::new(Items(items)), memory, passed: None }
    }
}

impl Kept {
    /// Room for `len` bytes, of which `fill` appends the first. `None` if there is no memory for it.
    pub fn with_room(len: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Option<Self> {
        let mut items = room_for(len).ok()?;
        fill(&mut items);
        // SAFETY: as in `from`. A receive reads no byte that it has not written.
        let memory = unsafe { Memory::new(items.as_mut_ptr(), len.min(items.capacity())) };
        Some(Self { owner: Box::new(Items(items)), memory, passed: None })
    }

    /// Whether a receive can have the vector itself instead of a copy.
    fn suits(&self, op: &mut Op) -> bool {
        let same_type = |vector: &(dyn Any + Send)| vector.type_id() == (*self.owner).type_id();
        self.memory.len() == op.info().len && op.product().as_deref().is_some_and(same_type)
    }

    /// Copies up to `most` further bytes to a receive, and tells whether there are more.
    fn pass_to(&mut self, op: &mut Op, most: usize) -> bool {
        let start = self.passed.filter(|&(id, _)| id == op.id()).map_or(0, |(_, len)| len);
        let (len, bytes) = (op.memory().len(), self.memory.as_slice().unwrap_or_default());
        let end = len.min(bytes.len()).min(start.saturating_add(most));
        op.memory().store_bytes_at(start, &bytes[start..end]);
        self.passed = Some((op.id(), end));
        end < len.min(bytes.len())
    }

    /// The same for the heir of a keeper that is about to be settled with this, if it needs a copy.
    pub(super) fn pass_ahead(&mut self, ops: &mut Ops, keeper: OpId, most: usize) -> bool {
        let Some(Stage::Keeping { heir: Some(heir) }) = ops.pending(keeper).map(|op| op.stage())
        else {
            return false;
        };
        // One with a deadline gets all at once, or else it might never get it.
        ops.pending(heir)
            .is_some_and(|op| !op.has_deadline() && !self.suits(op) && self.pass_to(op, most))
    }

    /// Makes it the memory of a receive.
    pub(in crate::proto) fn become_memory_of(self, op: &mut Op) {
        *op.product() = Some(self.owner);
        *op.memory() = self.memory;
    }
}

/// `memory` must hold no more than what a receive has filled.
pub fn copy_of(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = room_for(memory.len())?;
    memory.gather(0, memory.len(), &mut bytes);
    Ok(bytes)
}

pub(super) fn room_for(len: usize) -> Result<Vec<u8>> {
    let lost = |error: Error| error.reworded(format!("a message is lost: {error}"));
    allocation::for_message(len).map_err(lost)
}

/// What is left of the message of a receive that has failed. `None` if it has not.
pub fn remains(op: &mut Op) -> Option<Result<Vec<u8>>> {
    let error = op.error()?.clone();
    let whole = op.product().as_deref().and_then(|product| product.downcast_ref::<Kept>());
    Some(match (error.kind(), whole) {
        (ErrorKind::Truncated { .. }, Some(whole)) => copy_of(&whole.memory),
        (ErrorKind::Truncated { .. }, None) => copy_of(op.memory()),
        _ => Err(error),
    })
}

/// What a receive that ends with `error` has to pass on.
pub(super) fn keep(op: &mut Op, error: Option<Error>) -> Result<Kept> {
    if let Some(error) = error.filter(|it| !matches!(it.kind(), ErrorKind::Truncated { .. })) {
        return Err(error);
    }
    let len = op.info().len;
    op.memory().shorten(len);
    match op.product().take().map(<Box<dyn Any + Send>>::downcast::<Kept>) {
        Some(Ok(whole)) => Ok(*whole),
        Some(Err(owner)) => {
            Ok(Kept { owner, memory: std::mem::replace(op.memory(), Memory::EMPTY), passed: None })
        }
        None => copy_of(op.memory()).map(Kept::from),
    }
}

pub(super) fn create_keeper(ops: &mut Ops) -> OpId {
    let keeper = ops.create_in(0, PeerId::ANY, 0, Memory::EMPTY);
    keeper.set_stage(Stage::Keeping { heir: None });
    keeper.id()
}

/// Ends a keeper with its message, and passes that on if a receive has matched it.
pub(super) fn settle(ops: &mut Ops, keeper: OpId, message: Result<Kept>) {
    let Some(Stage::Keeping { heir }) = ops.pending(keeper).map(|op| op.stage()) else { return };
    match message {
        Ok(kept) => ops.complete_with(keeper, Box::new(kept)),
        Err(error) => ops.complete(keeper, Some(error)),
    }
    if let Some(heir) = heir.filter(|&heir| ops.pending(heir).is_some()) {
        inherit(ops, heir, keeper);
    }
}

/// Gives a keeper's message to a receive, now or when its transfer ends.
pub(super) fn inherit(ops: &mut Ops, id: OpId, keeper: OpId) {
    if let Some(waiting) = ops.pending(keeper) {
        waiting.set_stage(Stage::Keeping { heir: Some(id) });
        return ops.at(id).set_stage(Stage::Inheriting { keeper });
    }
    let (outcome, _) = ops.release(keeper);
    let op = ops.at(id);
    let Some(Ok(mut kept)) = outcome.product.map(<Box<dyn Any + Send>>::downcast::<Kept>) else {
        // Whatever the error's kind, no byte may count as filled.
        op.memory().shorten(0);
        return ops.complete(id, outcome.error);
    };
    let (len, room, have) = (op.info().len, op.memory().len(), kept.memory.len());
    if kept.suits(op) {
        // Otherwise a receive under a timeout that is shorter than the copy would never succeed.
        kept.become_memory_of(op);
        return ops.complete_receive(id);
    }
    kept.pass_to(op, usize::MAX);
    op.memory().shorten(have);
    if room < have {
        *op.product() = Some(kept);
    } else if have < len {
        let text =
            format!("a message of {len} bytes was cut to {have} by a receive that was given up");
        return ops.complete(id, Some(Error::new(ErrorKind::Truncated { len }, text)));
    }
    ops.complete_receive(id);
}
