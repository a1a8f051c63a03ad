//! A `Pack` that checks how it is called.

use std::cell::RefCell;
use std::rc::Rc;
use std::thread::{self, ThreadId};

use ucr::Pack;

/// Packs from a vector and unpacks onto it. It panics on any thread but the one that made it.
#[derive(Clone)]
pub struct Packed {
    bytes: Rc<RefCell<Vec<u8>>>,
    thread: ThreadId,
    /// Runs first in each call, with the offset at which the part ends.
    hook: Rc<dyn Fn(usize)>,
}

impl Packed {
    pub fn of(bytes: Vec<u8>) -> Self {
        Self { bytes: Rc::new(bytes.into()), thread: thread::current().id(), hook: Rc::new(drop) }
    }

    pub fn with_hook(self, hook: impl Fn(usize) + 'static) -> Self {
        Self { hook: Rc::new(hook), ..self }
    }

    /// The bytes. The worker must have dropped its clone.
    #[track_caller]
    pub fn into_bytes(self) -> Vec<u8> {
        Rc::into_inner(self.bytes).expect("the worker still has the Pack").into_inner()
    }
}

impl Pack for Packed {
    fn pack(&mut self, offset: usize, bytes: &mut [u8]) {
        assert_eq!(thread::current().id(), self.thread);
        (self.hook)(offset + bytes.len());
        bytes.copy_from_slice(&self.bytes.borrow()[offset..][..bytes.len()]);
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        assert_eq!(thread::current().id(), self.thread);
        (self.hook)(offset + bytes.len());
        assert_eq!(offset, self.bytes.borrow().len(), "a part is out of order");
        self.bytes.borrow_mut().extend_from_slice(bytes);
    }
}
