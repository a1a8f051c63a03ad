//! A lock that costs its owner no more than a `RefCell`, and that one guest thread can take now and then.
//!
//! The owner sets `inside` and reads `welcome`. The guest clears `welcome` and reads `inside`. That
//! needs a store-load barrier on both sides, and the guest supplies the owner's with `membarrier`, which
//! interrupts only the threads of this process. Where the kernel refuses that, `welcome` stays clear
//! and the owner runs a barrier of its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence};
#[cfg(not(loom))]
use std::sync::{
    Mutex,
    atomic::{AtomicBool, fence},
};

#[cfg(loom)]
use loom::sync::{
    Mutex,
    atomic::{AtomicBool, fence},
};

/// The flags of the lock. What it protects is the caller's concern.
#[derive(Default)]
pub struct BiasedLock {
    inside: AtomicBool,
    wanted: AtomicBool,
    /// Held by the guest, so that the owner can sleep until it leaves.
    visit: Mutex<()>,
}

impl BiasedLock {
    /// Whether the owner holds the lock. Only the owner may rely on the answer.
    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.inside.load(Relaxed)
    }

    /// The owner's first step. If it returns false, [`Self::wait_for_guest`] has to follow.
    #[inline(always)]
    pub fn enter(&self, welcome: &AtomicU8) -> bool {
        self.inside.store(true, Relaxed);
        // The guest's `membarrier` makes this a store-load barrier.
        compiler_fence(SeqCst);
        // Acquire: pairs with the store that ends a visit.
        welcome.load(Acquire) != 0
    }

    /// Takes the lock for the owner, who has entered and was not welcome.
    #[cold]
    pub fn wait_for_guest(&self) {
        // Pairs with the fence in `visit`.
        fence(SeqCst);
        // Acquire: pairs with the store that ends a visit.
        if self.wanted.load(Acquire) {
            // `inside` stays set, so a guest that comes straight back is turned away.
            drop(self.visit.lock());
        }
    }

    /// The owner gives the lock up.
    #[inline(always)]
    pub fn leave(&self) {
        // Release: pairs with the load in `visit`.
        self.inside.store(false, Release);
    }

    /// Runs `work` under the lock for the guest, unless the owner holds it.
    ///
    /// `fence_owner` runs a barrier on the owner's thread. If it fails, this visit does not take place
    /// and `welcome` stays clear, so that later ones need no such barrier.
    pub fn visit<R>(
        &self,
        welcome: &AtomicU8,
        fence_owner: impl FnOnce() -> bool,
        work: impl FnOnce() -> R,
    ) -> Option<R> {
        let _visit = self.visit.lock();
        self.wanted.store(true, Relaxed);
        // Release: an owner that finds itself unwelcome then finds `wanted`.
        let was_biased = welcome.swap(0, Release) != 0;
        // Pairs with the fence in `wait_for_guest`.
        fence(SeqCst);
        let is_biased = was_biased && fence_owner();
        // Acquire: pairs with the store in `leave`.
        let result = (is_biased == was_biased && !self.inside.load(Acquire)).then(work);
        self.wanted.store(false, Release);
        welcome.store(is_biased.into(), Release);
        result
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_guest_that_comes_straight_back_finds_the_waiting_owner_inside() {
        let (lock, welcome) = (&BiasedLock::default(), &AtomicU8::new(0));
        let ((visiting, visit), (entering, entry)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(move || {
                visit.recv().unwrap();
                assert!(!lock.enter(welcome));
                entering.send(()).unwrap();
                lock.wait_for_guest();
            });
            let work = || {
                visiting.send(()).unwrap();
                entry.recv().unwrap();
                // The pause lets the owner fall asleep.
                thread::sleep(Duration::from_millis(30));
            };
            assert!(lock.visit(welcome, || false, work).is_some());
            assert!(lock.visit(welcome, || false, || ()).is_none());
        });
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    /// loom has no `membarrier`, so this is the form in which the owner runs its own barrier.
    #[test]
    fn the_owner_and_the_guest_exclude_each_other() {
        loom::model(|| {
            let shared = Arc::new((BiasedLock::default(), UnsafeCell::new(0), AtomicU8::new(0)));
            // SAFETY: the lock is held, and loom checks that this is enough.
            let count = |cell: &UnsafeCell<u32>| cell.with_mut(|count| unsafe { *count += 1 });
            let theirs = shared.clone();
            let guest = loom::thread::spawn(move || {
                theirs.0.visit(&theirs.2, || false, || count(&theirs.1))
            });
            assert!(!shared.0.enter(&shared.2));
            shared.0.wait_for_guest();
            count(&shared.1);
            shared.0.leave();
            let visits = u32::from(guest.join().unwrap().is_some());
            // SAFETY: the guest has ended.
            assert_eq!(shared.1.with(|count| unsafe { *count }), 1 + visits);
        });
    }
}
