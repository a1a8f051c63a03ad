//! Senders that a full budget has left without credit.

use super::Node;
use crate::proto::id::PeerId;

impl Node {
    /// Asks the other peers for their unused credit, unless that has just been done.
    #[cold]
    pub(super) fn note_starved(&mut self, needy: PeerId) {
        if self.starved.last() != Some(&needy) {
            self.starved.push(needy);
        }
        if !std::mem::replace(&mut self.has_recalled, true) {
            for peer in self.peers.iter().filter(|peer| peer.id() != needy) {
                peer.conn.credit.recall(&mut peer.conn.wire, self.common.inbox.budget());
                self.agenda.note(peer);
            }
        }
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
        self.has_recalled = false;
    }
}
