//! Senders that a full budget has left without credit.

use super::Node;
use crate::proto::id::PeerId;

/// A recall visits every peer, so there is at most one for each time that the time is told.
pub(super) enum Recall {
    Free,
    Done,
    /// This peer has been refused since the last one.
    Owed(PeerId),
}

impl Node {
    /// Asks the other peers for their unused credit, at once unless that has just been done.
    #[cold]
    pub(super) fn note_starved(&mut self, needy: PeerId) {
        if self.starved.last() != Some(&needy) {
            self.starved.push(needy);
        }
        match self.recall {
            Recall::Free => self.recall_for(needy),
            _ => self.recall = Recall::Owed(needy),
        }
    }

    fn recall_for(&mut self, needy: PeerId) {
        for peer in self.peers.iter().filter(|peer| peer.id() != needy) {
            peer.conn.credit.recall(&mut peer.conn.wire, self.common.inbox.budget());
            self.agenda.note(peer);
        }
        self.recall = Recall::Done;
    }

    /// Gives them what has become free, or what a receive that has been posted since entitles them to.
    pub fn feed_starved(&mut self) {
        let inbox = &mut self.common.inbox;
        self.starved.sort_unstable();
        self.starved.dedup();
        self.starved.retain(|&id| {
            let Some(peer) = self.peers.get(id) else { return false };
            let need = inbox.need_for(id);
            peer.conn.credit.reconsider(&mut peer.conn.wire, inbox.budget(), need);
            self.agenda.note(peer);
            peer.conn.credit.is_starved()
        });
        inbox.note_probe(None);
        match std::mem::replace(&mut self.recall, Recall::Free) {
            Recall::Owed(needy) if !self.starved.is_empty() => self.recall_for(needy),
            _ => {}
        }
    }
}
