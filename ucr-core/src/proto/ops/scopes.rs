//! Which operations a scope has to wait for.

use std::mem;

use super::Ops;
use crate::proto::id::OpId;
use crate::proto::trim::{Trim, UNTIL_SWEEP};

impl Ops {
    /// Makes the scope at `depth` wait for the operation, or with 0 none.
    pub fn lend(&mut self, id: OpId, depth: u32) {
        if let Some(op) = self.pending(id) {
            let former = mem::replace(&mut op.scope, depth);
            self.unfinished[former as usize % 16] -= 1;
            self.unfinished[depth as usize % 16] += 1;
        }
    }

    /// True only if the scope at `depth` has no unfinished operation.
    #[inline(always)]
    pub fn is_idle(&self, depth: u32) -> bool {
        self.unfinished[depth as usize % 16] == 0
    }

    /// The unfinished operations of the scope at `depth`.
    pub fn lent(&mut self, depth: u32) -> Vec<OpId> {
        self.prune_orphans();
        let mut lent = self.orphans.clone();
        lent.retain(|id| self.table[id.index()].scope == depth);
        match lent.len() == self.unfinished[depth as usize % 16] {
            true => lent,
            false => self.all_pending(|op| op.scope == depth),
        }
    }

    /// Notes that an operation's request is gone, which spares its scope's end a search for it.
    pub fn note_orphan(&mut self, id: OpId) {
        if self.pending(id).is_some_and(|op| op.scope != 0) {
            if self.orphans.len() == self.orphans.capacity() {
                self.prune_orphans();
                self.orphans.reserve(self.orphans.len());
            }
            self.orphans.push(id);
        }
    }

    fn prune_orphans(&mut self) {
        let table = &self.table;
        self.orphans
            .retain(|&id| table.get(id.index()).is_some_and(|op| op.id == id && !op.is_done));
        self.orphans.trim(UNTIL_SWEEP);
    }
}
