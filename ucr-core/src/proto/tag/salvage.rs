//! Keeping a message that a receive had matched and has given back.
//!
//! The message returns to its place among the held ones at once, even while its transfer goes on. An
//! operation of the library's own, the *keeper*, ends with its bytes or its error, and passes them on
//! to the next receive, the *heir*.

use std::any::Any;

use crate::Plain;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::{OpId, PeerId};
use crate::proto::memory::Memory;
use crate::proto::ops::{Op, Ops, Product, Stage};

/// A vector that a message is received into. It need not count the message's bytes in its length.
pub struct Items<T: Plain>(pub Vec<T>);

// SAFETY: a `Plain` value is nothing but its bytes.
unsafe impl<T: Plain> Send for Items<T> {}

/// The bytes of a message, or as many as its first receive had room for.
pub struct Kept {
    /// The [`Items`] that hold them.
    owner: Product,
    memory: Memory,
}

impl<T: Plain> From<Vec<T>> for Kept {
    fn from(mut items: Vec<T>) -> Self {
        // SAFETY: the vector stays beside the memory, and is not used in any other way meanwhile.
        let memory = unsafe { Memory::new(items.as_mut_ptr().cast(), size_of_val(&items[..])) };
        Self { owner: Box::new(Items(items)), memory }
    }
}

impl Kept {
    /// Room for `len` bytes, of which `fill` appends the first. `None` if there is no memory for it.
    pub fn with_room(len: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Option<Self> {
        let mut items = Vec::new();
        items.try_reserve_exact(len).ok()?;
        fill(&mut items);
        // SAFETY: as in `from`. A receive reads no byte that it has not written.
        let memory = unsafe { Memory::new(items.as_mut_ptr(), len.min(items.capacity())) };
        Some(Self { owner: Box::new(Items(items)), memory })
    }

    /// Makes it the memory of a receive.
    pub(in crate::proto) fn become_memory_of(self, op: &mut Op) {
        *op.product() = Some(self.owner);
        *op.memory() = self.memory;
    }
}

/// `memory` must hold no more than what a receive has filled.
pub fn copy_of(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(memory.len()).map_err(|_| {
        let text = format!("a message is lost: there is no memory to keep {} bytes", memory.len());
        Error::new(ErrorKind::Resource, text)
    })?;
    memory.gather(0, memory.len(), &mut bytes);
    Ok(bytes)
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
            Ok(Kept { owner, memory: std::mem::replace(op.memory(), Memory::EMPTY) })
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
    let Some(Ok(kept)) = outcome.product.map(<Box<dyn Any + Send>>::downcast::<Kept>) else {
        // Whatever the error's kind, no byte may count as filled.
        op.memory().shorten(0);
        return ops.complete(id, outcome.error);
    };
    let (len, room, have) = (op.info().len, op.memory().len(), kept.memory.len());
    let same_type = |vector: &(dyn Any + Send)| vector.type_id() == (*kept.owner).type_id();
    if have == len && op.product().as_deref().is_some_and(same_type) {
        // Otherwise a receive under a timeout that is shorter than the copy would never succeed.
        kept.become_memory_of(op);
        return ops.complete_receive(id);
    }
    op.memory().store_bytes(kept.memory.as_slice().unwrap_or_default());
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
