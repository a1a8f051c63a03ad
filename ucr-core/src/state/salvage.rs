//! A message that a receive had matched and has given back.

use std::any::Any;
use std::cell::Cell;

use super::id::OpId;
use super::memory::Memory;
use crate::Plain;
use crate::error::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Salvage {
    /// Set once the transfer has ended, and taken by the next receive.
    pub result: Cell<Option<Result<Kept>>>,
    /// The receive that has matched it while the transfer goes on.
    pub heir: Cell<Option<OpId>>,
}

/// The bytes of a message, or as many as its first receive had room for.
pub struct Kept {
    /// The vector that holds them, which need not count them in its length.
    pub owner: Box<dyn Any>,
    pub memory: Memory,
}

/// `memory` must hold no more than what a receive has filled.
pub fn copy_of(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(memory.len()).map_err(|_| {
        let text = format!("a message is lost: there is no memory to keep {} bytes", memory.len());
        Error::new(ErrorKind::Resource, text)
    })?;
    memory.gather(&mut bytes);
    Ok(bytes)
}

impl<T: Plain> From<Vec<T>> for Kept {
    fn from(mut items: Vec<T>) -> Self {
        // SAFETY: the vector stays beside the memory, and is not used in any other way meanwhile.
        let memory = unsafe { Memory::new(items.as_mut_ptr().cast(), size_of_val(&items[..])) };
        Self { owner: Box::new(items), memory }
    }
}
