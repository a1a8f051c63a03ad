//! Listing the receives and the messages that wait, without disturbing them.

use super::Inbox;
use crate::inspect::List;
use crate::proto::id::{OpId, Space};
use crate::proto::ops::Received;
use crate::proto::tag::arrival::Payload;

impl Inbox {
    /// The oldest receives, beginning with the application's.
    pub fn oldest_posted(&self, most: usize) -> List<OpId> {
        let oldest = self.posted.iter().flat_map(|posted| posted.oldest(most));
        let total = self.posted.iter().map(|posted| posted.len()).sum();
        List { total, items: oldest.take(most).collect() }
    }

    /// The mask of a receive that waits here.
    pub fn mask_of(&self, space: Space, serial: u64, id: OpId) -> Option<u64> {
        self.posted[space.index()].filter_of(serial, id).map(|filter| filter.mask)
    }

    /// The oldest messages, each with whether its payload has left the sender.
    pub fn oldest_held(&mut self, most: usize) -> List<(Space, Received, bool)> {
        let all = Vec::from_iter(self.held.iter().chain([&*self.active.all()]));
        let mut oldest = Vec::from_iter(all.iter().flat_map(|held| held.some_oldest(most)));
        oldest.sort_by_key(|arrival| arrival.age);
        let items = oldest.into_iter().take(most).map(|arrival| {
            (arrival.space, arrival.info, !matches!(arrival.payload, Payload::Announced { .. }))
        });
        List { total: all.iter().map(|held| held.len()).sum(), items: items.collect() }
    }
}
