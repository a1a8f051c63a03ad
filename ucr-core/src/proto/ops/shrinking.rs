//! Cutting the table back when a burst is over.

use super::{FREE, Ops};
use crate::proto::id::OpId;
use crate::proto::trim::{Trim, UNTIL_SWEEP};

impl Ops {
    #[inline(always)]
    pub(super) fn note_free(&mut self, id: OpId) {
        self.free.push(id.index() as u32);
        if self.free.len() > self.trim_at {
            self.cut_table(UNTIL_SWEEP);
        }
    }

    /// Drops the free entries at the table's end, if they are most of it and it has more than `kept`.
    #[cold]
    fn cut_table(&mut self, kept: usize) {
        let len = self.table.iter().rposition(|op| op.scope != FREE).map_or(0, |last| last + 1);
        if self.table.len() > kept && len <= self.table.len() / 4 {
            let uses = self.table.drain(len..).map(|op| op.id.0 >> 32);
            self.first_use = uses.fold(self.first_use, u64::max);
            self.free.retain(|&index| (index as usize) < len);
            self.table.trim(kept);
            self.free.trim(kept);
            self.due.trim(kept);
            self.forget_completed();
            self.completions.trim(kept);
        }
        // Each further look waits for half of the rest.
        self.trim_at =
            (self.free.len() + (self.table.len() - self.free.len()) / 2).max(UNTIL_SWEEP);
    }

    /// How many entries there are, in use or not. No id in use has a greater index.
    #[inline(always)]
    pub fn extent(&self) -> usize {
        self.table.len()
    }
}

impl Trim for Ops {
    fn trim(&mut self, kept: usize) {
        self.cut_table(kept);
        let spare = self.free.len();
        if spare > kept.max(self.table.len() / 4 * 3) {
            // A receive that is posted again and again would otherwise keep its place at the end.
            self.free
                .select_nth_unstable_by_key(spare - kept.max(1), |&index| std::cmp::Reverse(index));
        }
    }
}
