//! Getting a worker's report from another thread.
//!
//! If the worker's own thread is outside the engine, the asker enters it. Otherwise that thread is
//! asked to write the report, which it does at its next tick or before it sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucr_transports::sys::poller::Poller;

use super::{Engine, EngineLock};
use crate::inspect;
use crate::token::Token;

/// Where a worker's thread finds the question, and leaves the answer.
#[derive(Default)]
pub struct Inquiry {
    /// Relaxed everywhere: the mutex orders the answer.
    is_asked: AtomicBool,
    answer: Mutex<Option<inspect::Worker>>,
}

impl Engine {
    pub(super) fn answer_inquiry(&mut self) {
        let is_asked = &self.inquiry.is_asked;
        if is_asked.load(Ordering::Relaxed) && is_asked.swap(false, Ordering::Relaxed) {
            let report = self.report(false);
            *self.inquiry.answer.lock() = Some(report);
        }
    }

    /// The means to ask this engine, which lies under `lock`.
    pub fn witness(&self, lock: &Arc<EngineLock>) -> Witness {
        let thread = rustix::thread::name().unwrap_or_default();
        Witness {
            inquiry: Arc::downgrade(&self.inquiry),
            lock: Arc::downgrade(lock),
            poller: Arc::downgrade(&self.poller),
            name: self.node.own_name(),
            thread: thread.to_string_lossy().into(),
        }
    }
}

/// A worker that can be asked. This keeps nothing of it alive.
#[derive(Clone)]
pub struct Witness {
    inquiry: Weak<Inquiry>,
    lock: Weak<EngineLock>,
    poller: Weak<Poller>,
    name: String,
    thread: String,
}

impl Witness {
    pub fn is_alive(&self) -> bool {
        self.inquiry.strong_count() > 0
    }

    /// `bell` is a readable descriptor. Adding it to the worker's poller ends a sleep, and so no
    /// worker needs a descriptor of its own for this.
    pub fn question<'a>(&'a self, bell: &'a impl AsFd) -> Question<'a> {
        Question { witness: self, bell: bell.as_fd(), is_posted: false, answer: None }
    }
}

/// One attempt to get a report. Dropping it withdraws the question.
pub struct Question<'a> {
    witness: &'a Witness,
    bell: BorrowedFd<'a>,
    is_posted: bool,
    answer: Option<inspect::Worker>,
}

impl Question<'_> {
    /// Tries once more, and tells whether there is an answer or the worker is gone.
    pub fn press(&mut self, has_barrier: bool) -> bool {
        let Witness { inquiry, lock, poller, .. } = self.witness;
        let Some(inquiry) = inquiry.upgrade().filter(|_| self.answer.is_none()) else {
            return true;
        };
        // An answer that is there before the question was meant for an earlier one.
        let left = inquiry.answer.lock().take().filter(|_| self.is_posted);
        self.answer = left.or_else(|| lock.upgrade()?.visit(has_barrier, |it| it.report(true)));
        if self.answer.is_none() && !std::mem::replace(&mut self.is_posted, true) {
            inquiry.is_asked.store(true, Ordering::Relaxed);
            // If this fails, the worker answers when it next wakes.
            _ = poller.upgrade().map(|poller| poller.add_edges(self.bell, Token::Timer.encode()));
        }
        self.answer.is_some()
    }

    /// `None` if the worker is gone.
    pub fn into_answer(mut self) -> Option<inspect::Worker> {
        let Witness { name, thread, .. } = self.witness;
        let silent = || inspect::Worker { name: name.clone(), ..Default::default() };
        let answer = self.answer.take().or_else(|| self.witness.is_alive().then(silent))?;
        Some(inspect::Worker { thread: thread.clone(), ..answer })
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        if self.is_posted {
            let Witness { inquiry, poller, .. } = self.witness;
            inquiry.upgrade().inspect(|it| it.is_asked.store(false, Ordering::Relaxed));
            poller.upgrade().inspect(|poller| poller.remove(self.bell));
        }
    }
}
