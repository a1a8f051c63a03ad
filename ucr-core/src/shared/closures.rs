//! Keeps the application's closures from piling up on the progress thread's stack.
//!
//! A closure that waits for a shared request takes the thread's turns, and so starts later closures
//! on top of itself. Beyond a part of the stack, closures are set aside. Other commands then overtake
//! them, because the closures that wait may depend on those commands.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use super::queue::Id;
use crate::log::log;

/// The stack that waiting closures may take before another is set aside: a quarter of the thread's.
const MOST_STACK_BYTES: usize = 512 << 10;

/// An address in the caller's frame.
#[inline(always)]
fn stack_position() -> usize {
    let marker = 0_u8;
    std::hint::black_box(&raw const marker).addr()
}

pub(super) struct Closures<C> {
    /// Those on the stack, outermost first.
    running: RefCell<Vec<Id>>,
    /// Where the stack was when the outermost began, and when the innermost did.
    span: Cell<(usize, usize)>,
    has_warned: Cell<bool>,
    /// Those that have not started. Ids rise in the order of the calls.
    aside: RefCell<BTreeMap<Id, C>>,
}

impl<C> Closures<C> {
    pub(super) fn new() -> Self {
        let (running, span, has_warned, aside) = Default::default();
        Self { running, span, has_warned, aside }
    }

    fn has_room(&self) -> bool {
        let (outermost, innermost) = self.span.get();
        outermost.abs_diff(innermost) < MOST_STACK_BYTES
    }

    /// Gives a new closure back if it may start now, and otherwise sets it aside.
    pub(super) fn admit(&self, id: Id, closure: C) -> Option<C> {
        if self.has_room() && self.count_aside() == 0 {
            return Some(closure);
        }
        if !self.has_warned.replace(true) {
            let count = self.running.borrow().len();
            log!(
                warn,
                "{count} closures are waiting on the progress thread, so later ones wait for them while other operations go ahead; wait for requests outside closures"
            );
        }
        self.aside.borrow_mut().insert(id, closure);
        None
    }

    pub(super) fn count_aside(&self) -> usize {
        self.aside.borrow().len()
    }

    /// Whether one that was set aside may start now.
    pub(super) fn is_one_due(&self) -> bool {
        self.count_aside() > 0 && self.has_room()
    }

    pub(super) fn take_oldest(&self) -> Option<(Id, C)> {
        self.aside.borrow_mut().pop_first()
    }

    pub(super) fn take(&self, id: Id) -> Option<C> {
        self.aside.borrow_mut().remove(&id)
    }

    /// Counts a closure as being on the stack during `call`, which must not unwind.
    pub(super) fn run(&self, id: Id, call: impl FnOnce()) {
        let (outer, here) = (self.span.get(), stack_position());
        self.span.set((if self.running.borrow().is_empty() { here } else { outer.0 }, here));
        self.running.borrow_mut().push(id);
        call();
        self.span.set(outer);
        self.running.borrow_mut().pop();
    }

    pub(super) fn is_running(&self, id: Id) -> bool {
        self.running.borrow().contains(&id)
    }
}
