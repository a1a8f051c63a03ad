//! Giving back what a receive or an accept has matched, when the program will not look at it.

use super::buffer::RecvBuffer;
use super::plain::Plain;
use super::worker::Worker;
use crate::engine::Engine;
use crate::error::Result;
use crate::proto::id::{OpId, Space};
use crate::proto::memory::Memory;
use crate::proto::ops::{Received, Stage};
use crate::proto::tag::salvage::{self, Kept, copy_of};
use crate::wireup::listeners::Client;

/// What it takes, besides the buffer, to give a message back once its receive has been released.
pub(crate) struct Ticket {
    info: Received,
    age: u64,
    /// What is left of a message whose receive has failed. Otherwise all of it is in the buffer.
    remains: Option<Result<Vec<u8>>>,
}

impl Ticket {
    /// For a message that has fitted its buffer.
    pub(super) fn whole(info: Received, age: u64) -> Option<Self> {
        (age != 0).then_some(Self { info, age, remains: None })
    }
}

impl Worker {
    /// Like [`Self::is_done`], for an answer that the program gets.
    #[inline(always)]
    pub(super) fn is_seen_done(&self, id: OpId) -> bool {
        let Ok(mut engine) = self.inspect() else { return self.context().is_forked() };
        let op = engine.node.ops().at(id);
        if op.is_done() {
            op.take_age();
        }
        op.is_done()
    }

    /// Ends an operation that only waits, and gives back what one has matched.
    pub(super) fn abandon(&self, id: OpId) {
        let Ok(mut engine) = self.enter() else { return };
        let Engine { node, connector, .. } = &mut *engine;
        node.ops().note_orphan(id);
        let op = node.ops().at(id);
        if op.age() == 0 {
            if let Stage::Posted { .. } | Stage::Waiting | Stage::Opening = op.stage() {
                node.cancel(id, false);
            }
        } else if let Some(client) = op.product().take_if(|product| product.is::<Client>()) {
            let client = client.downcast().into_iter();
            client.for_each(|client| connector.listeners.give_back(*client, node.ops()));
        } else if self.space == Space::User {
            // The library drops a receive of its own only when it gives up that stream or job.
            node.give_back(self.space, id);
        }
    }

    pub(super) fn give_back(&self, info: Received, age: u64, message: Result<Kept>) {
        if let (Ok(mut engine), Space::User) = (self.enter(), self.space) {
            engine.node.put_back(self.space, info, age, message);
        }
    }

    /// The ticket of a receive that is done and about to be released.
    pub(super) fn ticket(&self, id: OpId) -> Option<Ticket> {
        let mut engine = self.inspect().ok()?;
        let op = Some(engine.node.ops().at(id))
            .filter(|op| op.age() != 0 && self.space == Space::User)?;
        Some(Ticket { info: op.info(), age: op.age(), remains: salvage::remains(op) })
    }

    /// Gives back the message of a released receive, by copying it out of that one's buffer.
    pub(crate) fn redeem(&self, ticket: Ticket, buffer: &mut impl RecvBuffer) {
        let Ticket { info, age, remains } = ticket;
        let bytes = remains.unwrap_or_else(|| {
            // A vector's length leaves out the last bytes, if they are no whole item.
            let whole = buffer.as_bytes().get(..info.len).map(|bytes| &raw const *bytes);
            let bytes = whole.unwrap_or_else(|| buffer.room());
            // SAFETY: the message has filled these bytes, and the buffer has left them as they were.
            copy_of(&unsafe { Memory::new(bytes.cast(), info.len.min(bytes.len())) })
        });
        self.give_back(info, age, bytes.map(Kept::from));
    }

    /// Does the same without a copy, for a receive that has succeeded with a vector of its own.
    pub(crate) fn redeem_vector<T: Plain>(&self, ticket: Ticket, items: Vec<T>) {
        self.give_back(ticket.info, ticket.age, Ok(items.into()));
    }
}
