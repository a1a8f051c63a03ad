//! What was lately found out about mappings, since before Linux 6.11 a look-up reads them all.

use std::collections::VecDeque;
use std::ops::Range;

use super::overlap;

const MOST_REMEMBERED: usize = 32;
/// No event tells when a refused mapping has gone, so it is looked up again after this many uses.
pub const REFUSALS_PER_LOOK: u32 = 64;

/// The mappings that were looked up last. They are hints: the kernel confirms each watch.
#[derive(Debug, Default)]
pub struct Recent {
    watched: VecDeque<Range<usize>>,
    /// Each with the refusals that it has left.
    refused: VecDeque<(Range<usize>, u32)>,
}

impl Recent {
    pub fn note_watched(&mut self, mapping: Range<usize>) {
        self.forget(&mapping);
        self.watched.truncate(MOST_REMEMBERED - 1);
        self.watched.push_front(mapping);
    }

    pub fn note_refused(&mut self, mapping: Range<usize>) {
        self.refused.truncate(MOST_REMEMBERED - 1);
        self.refused.push_front((mapping, REFUSALS_PER_LOOK));
    }

    pub fn forget(&mut self, lost: &Range<usize>) {
        self.watched.retain(|mapping| !overlap(mapping, lost));
        self.refused.retain(|(mapping, _)| !overlap(mapping, lost));
    }

    pub fn is_watched(&self, pages: &Range<usize>) -> bool {
        self.watched.iter().any(|mapping| mapping.start <= pages.start && pages.end <= mapping.end)
    }

    pub fn refuses(&mut self, pages: &Range<usize>) -> bool {
        self.refused.retain(|&(_, left)| left > 0);
        let found = self.refused.iter_mut().find(|(mapping, _)| overlap(mapping, pages));
        found.map(|(_, left)| *left -= 1).is_some()
    }
}
