//! Telling whoever watches an operation of its end.

use std::mem;

use super::{Op, Ops, Stage, Watcher};
use crate::proto::id::OpId;
use crate::proto::trim::UNTIL_SWEEP;

impl Ops {
    /// Says who is to learn of the operation's end, which may be past.
    #[inline(always)]
    pub fn watch(&mut self, id: OpId, watcher: Watcher) {
        let op = self.at(id);
        op.watcher = watcher;
        if op.is_done {
            self.notify(id);
        }
    }

    #[inline(always)]
    pub fn is_watched(&self, id: OpId) -> bool {
        self.table[id.index()].watcher != Watcher::Request
    }

    #[inline(always)]
    pub(super) fn notify(&mut self, id: OpId) {
        match self.at(id).watcher {
            Watcher::Handle => self.due.push_back(id),
            Watcher::Queue(_) => self.completions.push(id),
            watcher => self.end_unseen(id, watcher),
        }
    }

    #[cold]
    fn end_unseen(&mut self, id: OpId, watcher: Watcher) {
        let error = (watcher != Watcher::Request).then(|| self.release(id).0.error).flatten();
        let Watcher::Whole(whole) = watcher else { return };
        if let Some(Op { stage: Stage::Joining { parts }, error: first, .. }) = self.pending(whole)
        {
            (*parts, *first) = (*parts - 1, first.take().or(error));
            if *parts == 0 {
                self.complete(whole, None);
            }
        }
    }

    /// How many operations are waiting for [`Self::next_due`], at most.
    #[inline(always)]
    pub fn due(&self) -> usize {
        self.due.len()
    }

    /// The next operation that is done and watched by the handle. It is no longer watched then.
    #[inline(always)]
    pub fn next_due(&mut self) -> Option<OpId> {
        loop {
            let id = self.due.pop_front()?;
            if let Some(op) = self.table.get_mut(id.index()).filter(|op| op.id == id)
                && mem::replace(&mut op.watcher, Watcher::Request) == Watcher::Handle
            {
                return Some(id);
            }
        }
    }

    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        self.next_completed < self.completions.len()
    }

    #[cold]
    pub(super) fn forget_completed(&mut self) {
        self.completions.drain(..mem::take(&mut self.next_completed));
    }

    /// The next operation that is done and has a token. It is no longer watched then.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<(OpId, u64)> {
        let id = *self.completions.get(self.next_completed)?;
        self.next_completed += 1;
        if self.next_completed * 2 >= self.completions.len().max(UNTIL_SWEEP) {
            self.forget_completed();
        }
        match mem::replace(&mut self.at(id).watcher, Watcher::Request) {
            Watcher::Queue(token) => Some((id, token)),
            _ => None,
        }
    }
}
