//! Keeps the application's closures from piling up on the progress thread's stack.
//!
//! A closure that waits for a shared request takes the thread's turns, and so starts later closures
//! on top of itself. Beyond a few of those, closures are set aside. Other commands then overtake
//! them, because the closures that wait may depend on those commands.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::queue::Id;

/// How many closures may be on the stack before another is set aside.
const MOST_NESTED: usize = 8;

pub(super) struct Closures<C> {
    /// Those on the stack, outermost first.
    running: RefCell<Vec<Id>>,
    /// Those that have not started. Ids rise in the order of the calls.
    aside: RefCell<BTreeMap<Id, C>>,
}

impl<C> Closures<C> {
    pub(super) fn new() -> Self {
        Self { running: RefCell::default(), aside: RefCell::default() }
    }

    fn has_room(&self) -> bool {
        self.running.borrow().len() < MOST_NESTED
    }

    /// Gives a new closure back if it may start now, and otherwise sets it aside.
    pub(super) fn admit(&self, id: Id, closure: C) -> Option<C> {
        if self.has_room() && self.count_aside() == 0 {
            return Some(closure);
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
        self.running.borrow_mut().push(id);
        call();
        self.running.borrow_mut().pop();
    }

    pub(super) fn is_running(&self, id: Id) -> bool {
        self.running.borrow().contains(&id)
    }
}
