//! Keeping track of where a peer's frames come from, as its lane reports changes.

use super::Engine;
use crate::proto::id::PeerId;
use crate::wireup::changes;

impl Engine {
    /// Acts on what the peer's lane has reported, and tells whether there was anything.
    pub(super) fn take_notices(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.node.peer(id) else { return false };
        let notices = peer.take_notices();
        let any = !notices.is_empty();
        for notice in notices {
            changes::apply(&self.connector.local, &mut self.node, id, notice);
        }
        if let Some(wire) =
            self.node.peer(id).map(|peer| peer.wire()).filter(|it| !it.limits().is_memory)
        {
            _ = if wire.lane().is_on_socket() {
                self.on_sockets.insert(id)
            } else {
                self.on_sockets.remove(&id)
            };
        }
        any
    }
}
